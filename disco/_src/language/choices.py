"""A step of a language model, as a rule sees it: a choice among K tokens and all the rest.

The first of the K is the token that was taken, so the action is always 0. The others are the
likeliest when it was drawn. Its probability is exact. An entropy or a KL over these K + 1 is a
lower bound on the vocabulary's, and they are few enough to store.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy

from disco._src.core.errors import InputError
from disco._src.core.types import Array, Tree
from disco._src.language import llama
from disco._src.language.llama import Architecture
from disco._src.maths.categorical import mask_logits

NUM_CHOICES = 8


class Choice(NamedTuple):
    tokens: np.ndarray  # [K] int
    log_probs: np.ndarray  # [K + 1]

    @classmethod
    def certain(cls, token: int) -> "Choice":
        """With K = 1, for a token whose probability is not known."""
        return cls(np.array([token]), np.array([0, -1e9], np.float32))


def _among(logits: Array, tokens: Array) -> Array:
    """[S, K + 1]: log-probabilities of `tokens` [S, K] and the rest, from `logits` [S, V]."""
    # Not 1 less their sum, which rounds to 0 once the model is sure.
    listed = (jnp.arange(logits.shape[1]) == tokens.T[..., None]).any(axis=0)
    rest = jax.nn.logsumexp(mask_logits(logits, ~listed), axis=1, keepdims=True)
    return jax.nn.log_softmax(jnp.hstack([jnp.take_along_axis(logits, tokens, axis=1), rest]))


def _log_probs_of(
    output: Tree, model: Architecture, hidden: Array, tokens: Array, temperature: float
) -> Array:
    """[S, K + 1]: for the choices `tokens` [S, K], after the last layer's `hidden` [S, D]."""
    return _among(llama.logits(output, model, hidden) / temperature, tokens)


def _likeliest(output: Tree, model: Architecture, hidden: Array, temperature: float) -> Tree:
    logits = llama.logits(output, model, hidden) / temperature
    tokens = jax.lax.top_k(logits, NUM_CHOICES)[1]
    return logits, tokens, _among(logits, tokens)


log_probs_of, likeliest = llama.compiled(_log_probs_of, 1), llama.compiled(_likeliest, 1)


class NextTokens:
    """The distributions after S rows of the last layer's `hidden` [S, D]."""

    def __init__(self, output: Tree, model: Architecture, hidden: np.ndarray, temperature: float):
        self._logits, *small = likeliest(output, model, hidden, temperature)
        self._tokens, self._log_probs = jax.device_get(small)
        if not np.isfinite(self._log_probs).all():
            raise InputError("the model's logits are not finite; is a learning rate too high?")

    def likeliest(self, row: int) -> int:
        return int(self._tokens[row, 0])

    def sample(self, row: int, rng: np.random.Generator) -> int:
        """Exact, and it seldom needs the whole row."""
        place = np.argmax(self._log_probs[row] + rng.gumbel(size=NUM_CHOICES + 1))
        if place < NUM_CHOICES:
            return int(self._tokens[row, place])
        logits = self._row(row)
        logits[self._tokens[row]] = -np.inf
        return int(np.argmax(logits + rng.gumbel(size=len(logits))))

    def choice(self, row: int, taken: int) -> Choice:
        tokens, log_probs = self._tokens[row].copy(), self._log_probs[row].copy()
        if taken not in tokens:
            logits, tokens[-1] = self._row(row), taken
            listed, logits[tokens] = logits[tokens], -np.inf
            every = np.append(listed, scipy.special.logsumexp(logits))
            log_probs = scipy.special.log_softmax(every).astype(np.float32)
        order = np.argsort(np.append(tokens != taken, True), stable=True)
        return Choice(tokens[order[:-1]], log_probs[order])

    def _row(self, row: int) -> np.ndarray:
        return np.asarray(self._logits)[row].astype(float)
