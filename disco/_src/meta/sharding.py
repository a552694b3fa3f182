"""Where a population's agents are computed. Nothing here changes a result but by rounding.

A meta-step runs once on every device, which sees its own N slots of each cohort.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from disco._src.core import trees
from disco._src.core.types import Array, Tree
from disco._src.maths.mapping import even_part, map_in_place
from disco._src.runtime.devices import AXIS


class Placement(NamedTuple):
    """Every device has `per_device` slots. Agents fill them from `first_device` on, in a ring."""

    first_device: int
    per_device: int
    at_once: int  # It divides `per_device`.
    computed: int  # Over all devices: the agents, and the padding that shares a batch with some.


def place(sizes: Sequence[int], limits: Sequence[int], devices: int) -> list[Placement]:
    """For cohorts of these `sizes`, of which a device may batch up to `limits`.

    Agents that run in a loop spread over all the devices, which evens out the environments' costs.
    A batch costs an accelerator little more than one agent, so there each has devices of its own.
    """
    placements, load = [], np.zeros(devices, int)
    own_devices = max(devices // len(sizes), 1)
    for size, limit in zip(sizes, limits, strict=True):
        needed = max(math.ceil(size / devices), min(math.ceil(size / own_devices), limit))
        at_once = even_part(needed, limit)
        per_device = math.ceil(needed / at_once) * at_once
        held = np.clip(size - per_device * np.arange(devices), 0, per_device)
        batches = -(-held // at_once)
        first = int(np.argmin([load @ np.roll(batches, shift) for shift in range(devices)]))
        load += np.roll(batches, first)
        placements.append(Placement(first, per_device, at_once, int(batches.sum()) * at_once))
    return placements


class Shard(NamedTuple):
    """One device's part of a cohort. Slots that no agent fills are padding."""

    indices: range  # Each agent's place in the whole population.
    placement: Placement

    def local_indices(self) -> Array:
        """[N] int: this device's agents' places in the population. Padding lies past the cohort."""
        first_device, per_device, *_ = self.placement
        rank = (jax.lax.axis_index(AXIS) - first_device) % jax.lax.axis_size(AXIS)
        return self.indices.start + rank * per_device + jnp.arange(per_device)

    def is_real(self) -> Array:
        """[N] bool: false for padding."""
        return self.local_indices() < self.indices.stop

    def own(self, everyone: Array) -> Array:
        """[N]: this device's entries of an array over the whole population."""
        return everyone.at[self.local_indices()].get(mode="clip")

    def map(
        self, step: Callable[[Tree, Array], tuple[Tree, Tree]], members: Tree
    ) -> tuple[Tree, Tree]:
        """The new members and the results, all [N, ...], of `step(member, its index)`."""
        _, per_device, at_once, computed = self.placement
        skips = computed < per_device * jax.lax.axis_size(AXIS)
        wanted = self.is_real() if skips else None
        return map_in_place(step, members, self.local_indices(), at_once, wanted)

    def rotated(self, members: Tree, direction: int) -> Tree:
        """-1 moves the cohort's first agents to the first device, and 1 moves them back."""
        count = jax.lax.axis_size(AXIS)
        shift = direction * self.placement.first_device
        return jax.lax.ppermute(members, AXIS, [(i, (i + shift) % count) for i in range(count)])


def gathered(shards: Sequence[Shard], own: Sequence[Tree]) -> list[Tree]:
    """For each cohort, the values of all its agents in order, from each device's `own` [N, ...]."""

    def whole(shard: Shard, values: Tree) -> Tree:
        first_device, per_device, *_ = shard.placement
        slots = first_device * per_device + np.arange(len(shard.indices))
        everyone = jax.lax.all_gather(values, AXIS, tiled=True)
        return trees.index(everyone, slots % (per_device * jax.lax.axis_size(AXIS)))

    # A device that gathered one cohort's values early would wait there for the others.
    return list(map(whole, shards, jax.lax.optimization_barrier(list(own))))


def count_agents(counted: Array) -> Array:
    """[] int: over every device's `counted` [N]."""
    return jax.lax.psum(counted.sum(), AXIS)


def mean_over_agents(values: Tree, counted: Array) -> Tree:
    """The mean of every device's `values` [N, ...], over the agents where `counted` [N] holds."""
    kept = trees.where(counted, values, trees.zeros(values))
    # On a CPU a product is far faster than a sum over a short leading axis.
    weights = jnp.ones(len(counted)) / jnp.maximum(count_agents(counted), 1)
    mean = jax.tree.map(lambda x: jnp.tensordot(weights, x, 1, precision="highest"), kept)
    return jax.lax.psum(mean, AXIS)
