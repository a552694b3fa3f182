"""Four familiar ways to change a policy's logits, which a policy target may add up."""

from typing import Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from disco._src.core.types import Array, Heads, Rollout
from disco._src.maths import categorical
from disco._src.maths.distributions import logits_at_steps
from disco._src.maths.statistics import masked_mean

NAMES = ("policy_gradient", "q_values", "entropy", "target_pull")
# The control's weights, early and late in a lifetime, as set by hand on Breakout and Acrobot.
HAND_WRITTEN = np.array([(0.5, 0.5), (0.6, 0.6), (0.5, 0.1), (0.3, 0.3)])

_MAX_ADVANTAGE = 3.0  # In standard deviations.
_MIN_PROBABILITY = 0.25  # Bounds the importance weight of a rare action.
_MIN_LOG_PROBABILITY = -20.0
_ENTROPY_UNIT = 0.1  # So that good weights for all four are of one size.


class Advantaged(Protocol):
    """What the terms read of a rule's values."""

    @property
    def mu(self) -> Array:
        """[T, B, A]: the behaviour policy's probabilities."""

    @property
    def advantage(self) -> Array:
        """[T, B]: of the action taken."""

    @property
    def q_advantage(self) -> Array:
        """[T+1, B, A]: of every action."""

    @property
    def deviation(self) -> ArrayLike:
        """[]: what both are divided by."""


def known_terms(
    rollout: Rollout,
    values: Advantaged,
    online: Heads,
    target: Heads,
    negative_weight: Array | None = None,
) -> Array:
    """[T, B, A, 4], from the online and the target network's heads [T+1, B, ...].

    `negative_weight` [] scales the first term where the action taken did worse than usual.
    """

    def clipped(advantage: Array) -> Array:
        return jnp.clip(advantage / values.deviation, -_MAX_ADVANTAGE, _MAX_ADVANTAGE)

    def log_policy(heads: Heads) -> Array:
        log_probs = categorical.log_probs(logits_at_steps(heads, rollout))
        return jnp.maximum(log_probs, _MIN_LOG_PROBABILITY)

    taken = jax.nn.one_hot(rollout.action, values.mu.shape[-1])
    log_pi = log_policy(online)
    centred = values.advantage - masked_mean(values.advantage, rollout.valid)
    if negative_weight is not None:
        centred *= jnp.where(centred < 0, negative_weight, 1)
    terms = (
        taken * clipped(centred)[..., None] / jnp.maximum(values.mu, _MIN_PROBABILITY),
        clipped(values.q_advantage[:-1]),
        -_ENTROPY_UNIT * (log_pi + log_proposal(rollout)),
        log_policy(target) - log_pi,
    )
    return jnp.stack(terms, axis=-1)


def log_proposal(rollout: Rollout) -> ArrayLike:
    """[T, B, K]. Over its own samples any policy looks uniform, and so at its most random."""
    if rollout.candidates is None:
        return 0.0
    log_q = rollout.candidates.log_proposal[:-1]
    return jnp.maximum(log_q - log_q.max(axis=-1, keepdims=True), _MIN_LOG_PROBABILITY)


def mix(terms: Array, weights: ArrayLike, rate_share: ArrayLike) -> Array:
    """[T, B, A]: the sum of `terms` [T, B, A, N], by `weights` [N, 2].

    Each weight goes from its first value to its second as the agent's learning rate falls to 0.
    """
    early, late = jnp.asarray(weights).T
    return jnp.sum(terms * (late + rate_share * (early - late)), axis=-1)
