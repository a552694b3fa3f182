"""Shuffles one batch, with its targets, into minibatches.

A feed-forward network learns from single steps, and a recurrent one from whole trajectories.
So does any network if `whole` is true, for a rule that reads whole episodes.
"""

import dataclasses

import jax
import jax.numpy as jnp

from disco._src.core.errors import InputError
from disco._src.core.types import Array, Key, Rollout, Tree

# It leaves 18 random bits, so two steps tie, and keep their order, once in 262,144 pairs.
_INDEX_MASK = 2**14 - 1


def shuffle(key: Key, batch: Rollout, epochs: int, minibatches: int, whole: bool = False) -> Array:
    """[epochs * minibatches, N] int: what each minibatch holds. An epoch drops its remainder."""
    count = batch.valid.shape[1] if whole or batch.memory is not None else batch.valid.size
    if not (size := count // minibatches):
        raise InputError(f"minibatches is {minibatches}, but a batch has {count} trajectories")
    return _permutations(key, epochs, count)[:, : size * minibatches].reshape(-1, size)


def _permutations(key: Key, number: int, count: int) -> Array:
    """[number, count] int"""
    if count > _INDEX_MASK + 1:
        return jax.vmap(lambda k: jax.random.permutation(k, count))(jax.random.split(key, number))
    # Random high bits over each index: XLA sorts one array far faster than two that go together.
    high = jax.random.bits(key, (number, count), jnp.uint32) & ~jnp.uint32(_INDEX_MASK)
    tagged = jnp.sort(high | jnp.arange(count, dtype=jnp.uint32), stable=False)
    return (tagged & _INDEX_MASK).astype(jnp.int32)


def take(batch: Rollout, targets: Tree, chosen: Array, whole: bool = False) -> tuple[Rollout, Tree]:
    """The minibatch that one row [N] of `shuffle` names: [1, N] steps or [T, N] trajectories."""
    length, width = batch.valid.shape
    column = chosen % width

    def take_timed(x: Array) -> Array:
        if jnp.ndim(x) == 0:
            return x
        if x.shape[:2] not in ((length, width), (length + 1, width)):
            raise InputError(
                "with epochs or minibatches, each of a rule's targets must be a scalar or begin "
                f"with the axes [T, B] = [{length}, {width}], and one has shape {list(x.shape)}"
            )
        if whole or batch.memory is not None:
            return x[:, column]
        steps = jax.lax.collapse(x, 0, 2)
        # What has T + 1 entries brings the entry after each step too.
        return jnp.stack([steps[chosen + later * width] for later in range(len(x) - length + 1)])

    timed = dataclasses.replace(batch, memory=None, extras=None)
    minibatch, targets = jax.tree.map(take_timed, (timed, targets))
    memory, extras = jax.tree.map(lambda x: x[column], (batch.memory, batch.extras))
    return dataclasses.replace(minibatch, memory=memory, extras=extras), targets
