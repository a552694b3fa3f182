"""A hash table that gives each distinct observation a row of its own, until it is full."""

import math

import jax
import jax.numpy as jnp
import numpy as np

from disco._src.core.types import Array, Tree

_BITS = 13
ROWS = 2**_BITS
_PROBES = 4  # The rows in which an observation may be kept.


def no_tags() -> Array:
    """[ROWS] uint32: the hash of the observation in each row, which is 0 where there is none."""
    return jnp.zeros(ROWS, jnp.uint32)


def place(tags: Array, observation: Tree) -> tuple[Array, Array]:
    """The row [T, B] of each `observation` [T, B, ...], and `tags` with the new ones among them.

    An observation for which there is no room has the row ROWS. So has one whose row another took
    in the same call, until the next.
    """
    tag = _hashed(observation)
    rows = ((tag[..., None] * _odd_numbers(_PROBES)) >> (32 - _BITS)).astype(int)
    held = tags[rows]
    fit = 2 * (held == tag[..., None]) + (held == 0)
    row = jnp.take_along_axis(rows, fit.argmax(axis=-1)[..., None], axis=-1)[..., 0]
    tags = tags.at[jnp.where(fit.max(axis=-1) == 1, row, ROWS)].max(tag, mode="drop")
    return jnp.where(tags[row] == tag, row, ROWS), tags


def _hashed(observation: Tree) -> Array:
    """[T, B] uint32, never 0."""
    leaves = [x.reshape(*x.shape[:2], math.prod(x.shape[2:])) for x in jax.tree.leaves(observation)]
    x = jnp.concatenate([x.astype(jnp.float32) for x in leaves], axis=-1)
    bits = jax.lax.bitcast_convert_type(x, jnp.uint32)
    # Whole numbers differ only in a float's high bits, and a product carries only upward.
    total = jnp.sum((bits ^ (bits >> 16)) * _odd_numbers(x.shape[-1]), axis=-1, dtype=jnp.uint32)
    return jnp.maximum(total ^ (total >> 15), 1)


def _odd_numbers(count: int) -> np.ndarray:
    """[count] uint32. NumPy promises that this generator's stream never changes."""
    return np.random.RandomState(count).randint(2**32, size=count, dtype=np.uint32) | np.uint32(1)
