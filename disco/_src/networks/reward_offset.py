"""Finds a constant in the rewards that no policy can change, so that the rule need not learn it.

A constant in each reward changes which policy is best only if the policy can change an episode's
length. An agent's copies begin together. So while they have always terminated together, or never,
nothing says that it can. The first copy to terminate alone ends the correction for good.
"""

from typing import NamedTuple

import jax.numpy as jnp

from disco._src.core.types import Array, Rollout

_USUAL = 0.75  # This quantile of the first rollout counts as 0, so small costs stay costs.
_FAR = 3.0  # Standard deviations from 0. A nearer offset does little harm, and may be meant.


class Offset(NamedTuple):
    """Each is []. Zeros are the state of an agent that has seen nothing."""

    usual: Array
    is_far: Array  # Once true, it stays so, or values would have to be learned again.
    lengths_differ: Array


def after(old: Array, count: Array, variance: Array, fresh: Rollout) -> Array:
    """[3], as `Offset`, with a rollout taken in.

    `count` [] is of the rewards before it, and `variance` [] of those with it.
    """
    usual, is_far, lengths_differ = Offset(*old)
    first = jnp.nanquantile(jnp.where(fresh.valid, fresh.reward, jnp.nan), _USUAL, method="higher")
    usual = jnp.where(count > 0, usual, first)
    ends = fresh.terminated & fresh.valid
    is_alone = ends.any(axis=1) & (~ends.all(axis=1) | (ends.shape[1] == 1))
    is_far = (is_far > 0) | (usual**2 > _FAR**2 * variance)
    return jnp.stack(Offset(usual, is_far, (lengths_differ > 0) | is_alone.any()))


def of(state: Array) -> Array:
    """[]: what is taken from each reward."""
    usual, is_far, lengths_differ = Offset(*state)
    return usual * is_far * (1 - lengths_differ)
