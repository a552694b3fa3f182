"""A step of a language model, as a rule sees it: a choice among K tokens and all the rest.

The first of the K is the token that was taken, so the action is always 0. The others are the
likeliest when it was drawn. Its probability is exact. An entropy or a KL over these K + 1 is a
lower bound on the vocabulary's, and they are few enough to store.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from disco._src.core.types import Array, Key, Tree
from disco._src.language import llama
from disco._src.language.llama import Architecture

NUM_CHOICES = 8
_BUCKET = 128  # Tokens.
_CHUNK = 128  # Rows. It divides every padded size from 256 on.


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
    rows = jnp.arange(len(tokens))[:, None]
    rest = jax.nn.logsumexp(logits.at[rows, tokens].set(-1e9), axis=1, keepdims=True)
    return jax.nn.log_softmax(jnp.hstack([logits[rows, tokens], rest]))


def choices_of(logits: Array, likeliest: Array, taken: Array) -> tuple[Array, Array]:
    """Tokens [S, K] and log-probabilities [S, K + 1], where the tokens `taken` [S] came first."""
    order = jnp.argsort(likeliest == taken[:, None], axis=1, stable=True)
    others = jnp.take_along_axis(likeliest, order[:, :-1], axis=1)
    tokens = jnp.hstack([taken[:, None], others])
    return tokens, _among(logits, tokens)


def likeliest_of(logits: Array) -> Array:
    """[S, K], from `logits` [S, V]."""
    return jax.lax.top_k(logits, NUM_CHOICES)[1]


def draw(key: Key, logits: Array) -> Array:
    """[]: a sample of `logits` [V]. A bucket and then a token take fewer random numbers."""
    buckets = jnp.pad(logits, (0, -len(logits) % _BUCKET), constant_values=-1e9)
    buckets = buckets.reshape(-1, _BUCKET)
    first, second = jax.random.split(key)
    bucket = jax.random.categorical(first, jax.nn.logsumexp(buckets, axis=1))
    return bucket * _BUCKET + jax.random.categorical(second, buckets[bucket])


def _in_chunks(function: Callable[..., Tree], *rows: Array) -> Tree:
    """So that the logits of only one chunk exist at a time, in the backward pass too."""
    count = len(rows[0]) // _CHUNK if len(rows[0]) % _CHUNK == 0 else 1
    chunks = [x.reshape(count, -1, *x.shape[1:]) for x in rows]
    found = jax.lax.map(jax.checkpoint(lambda x: function(*x), prevent_cse=False), chunks)
    return jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), found)


@llama.compiled
def log_probs_of(
    model: Architecture, output: Tree, hidden: Array, tokens: Array, temperature: float
) -> Array:
    """[S, K + 1]: for the choices `tokens` [S, K], after the last layer's `hidden` [S, D]."""

    def of_chunk(hidden: Array, tokens: Array) -> Array:
        return _among(llama.logits(model, output, hidden) / temperature, tokens)

    return _in_chunks(of_chunk, hidden, tokens)


@llama.compiled
def choices_after(
    model: Architecture, output: Tree, hidden: Array, taken: Array, temperature: float
) -> tuple[Array, Array]:
    """As `choices_of`, after the last layer's `hidden` [S, D]."""

    def of_chunk(hidden: Array, taken: Array) -> Tree:
        logits = llama.logits(model, output, hidden) / temperature
        return choices_of(logits, likeliest_of(logits), taken)

    return _in_chunks(of_chunk, hidden, taken)
