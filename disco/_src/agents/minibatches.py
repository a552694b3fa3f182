"""Shuffles one batch, with its targets, into minibatches.

A feed-forward network learns from single steps, and a recurrent one from whole trajectories.
So does any network if `whole` is true, for a rule that reads whole episodes.
"""

import dataclasses

import jax
import jax.numpy as jnp

from disco._src.core.errors import InputError
from disco._src.core.types import Array, Key, Rollout, Tree

# Beyond log2(count). Each halves the chance that two neighbours have moved as one in every round.
_SPARE_ROUNDS = 12


def shuffle(key: Key, batch: Rollout, epochs: int, minibatches: int, whole: bool = False) -> Array:
    """[epochs * minibatches, N] int: what each minibatch holds. An epoch drops its remainder."""
    count = batch.valid.shape[1] if whole or batch.memory is not None else batch.valid.size
    if not (size := count // minibatches):
        raise InputError(f"minibatches is {minibatches}, but a batch has {count} trajectories")
    return _permutations(key, epochs, count)[:, : size * minibatches].reshape(-1, size)


def _permutations(key: Key, number: int, count: int) -> Array:
    """[number, count] int, by the swap-or-not shuffle (Hoang et al. 2012). XLA's sort is slow.

    A round pairs each place with its mirror image about a pivot, and swaps a pair on a coin's toss.
    """

    def swap_or_not(places: Array, draws: Array) -> tuple[Array, None]:
        pivot, scale, shift = draws[0] % count, draws[1], draws[2]
        partners = jnp.where(places > pivot, pivot + count, pivot) - places
        coins = (jnp.maximum(places, partners) * scale + shift) >> 31  # A hash of the pair.
        return jnp.where(coins, partners, places), None

    draws = jax.random.bits(key, (count.bit_length() + _SPARE_ROUNDS, 3, number, 1), jnp.uint32)
    places = jnp.broadcast_to(jnp.arange(count, dtype=jnp.uint32), (number, count))
    return jax.lax.scan(swap_or_not, places, draws)[0].astype(jnp.int32)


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
