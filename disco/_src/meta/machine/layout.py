"""The population on its devices.

A meta-step runs once on every device. Of the population's N agents, a device has up to S, each in
a *slot*. Slots that no agent fills are padding.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from disco._src.core import trees
from disco._src.core.types import Array, Tree
from disco._src.maths.mapping import each, even_part
from disco._src.meta.machine import blocks, footprint
from disco._src.meta.machine.blocks import WIDTH, Blocks, Lines
from disco._src.meta.machine.placement import Load, place
from disco._src.runtime import flops
from disco._src.runtime.devices import AXIS, Devices
from disco._src.runtime.limits import device_memory

# (an agent's state, its place [] in the population) -> (its next state, a result).
# Padding has the place after its cohort's last.
Step: TypeAlias = Callable[[Tree, Array], tuple[Tree, Tree]]

_USABLE_MEMORY = 0.8  # Of what the state leaves. The rest is for validation, and for error.


class Demand(NamedTuple):
    """What the machine needs to know of a cohort."""

    indices: range  # Its agents' places in the population.
    shapes: Tree  # Of what one agent keeps between meta-steps.
    rollouts: float  # That one agent goes through in a meta-step.
    at_once: int  # The most agents that a device may batch.
    must_fit: bool  # Whether memory may lower that.
    nearly_free: int  # So many agents take an accelerator little longer than one.


class Address(NamedTuple):
    device: int
    slot: int
    lines: dict[str, range]  # Its block, among that device's lines.


class Layout:
    """`slot_bytes` are those that each slot holds beside its agent's block."""

    def __init__(self, demands: Sequence[Demand], slot_bytes: int, devices: Devices):
        self.demands = demands
        self.blocks = [Blocks(demand.shapes) for demand in demands]
        self._devices = devices
        self._kinds = sorted({kind for its in self.blocks for kind in its.heights})
        line_bytes = np.array([WIDTH * jnp.dtype(kind).itemsize for kind in self._kinds], int)
        # [C, K], for C cohorts and K types of number.
        heights = np.array([[x.heights.get(k, 0) for k in self._kinds] for x in self.blocks], int)
        loads = [
            Load(len(x.indices), [*its, slot_bytes], x.rollouts, min(x.at_once, x.nearly_free))
            for x, its in zip(demands, heights * line_bytes, strict=True)
        ]
        self.counts = counts = place(loads, devices.count)  # [C, D], for D devices.
        self.num_slots = int(counts.sum(axis=0).max())
        self._first_agent = np.cumsum(counts, axis=1) - counts  # [C, D], within the cohort.
        self._first_slot = np.cumsum(counts, axis=0) - counts  # [C, D]
        lines = counts[:, :, None] * heights[:, None]
        self._first_line = np.cumsum(lines, axis=0) - lines  # [C, D, K]
        self._num_lines = lines.sum(axis=0).max(axis=0)  # [K]
        self._state_bytes = int(self._num_lines @ line_bytes) + self.num_slots * slot_bytes

    def address(self, cohort: int, number: int) -> Address:
        """Of the agent with this `number` in its cohort."""
        device = int(np.searchsorted(np.cumsum(self.counts[cohort]), number, side="right"))
        rank = number - int(self._first_agent[cohort, device])
        lines = {}
        for kind, height in self.blocks[cohort].heights.items():
            start = self._first_line[cohort, device, self._kinds.index(kind)] + rank * height
            lines[kind] = range(start, start + height)
        return Address(device, int(self._first_slot[cohort, device]) + rank, lines)

    @property
    def num_computed(self) -> int:
        """The agents, and the padding that shares a batch with some, if memory is no limit."""
        total = 0
        for counts, demand in zip(self.counts, self.demands, strict=True):
            size = even_part(counts.max(), demand.at_once)
            total += int(np.ceil(counts / size).sum()) * size
        return total

    def blank(self) -> Lines:
        """One device's agents, all zeros."""
        pairs = zip(self._kinds, self._num_lines, strict=True)
        return {kind: jnp.zeros((count, WIDTH), kind) for kind, count in pairs}

    def is_real(self) -> Array:
        """[S] bool: false for this device's padding."""
        return jnp.arange(self.num_slots) < _mine(self.counts.sum(axis=0))

    def own(self, everyone: Array) -> Array:
        """[S, ...]: this device's entries of an array [N, ...] over the whole population."""
        starts = np.array([[demand.indices.start] for demand in self.demands])
        return everyone[self._by_slot(starts + self._first_agent)]

    def map(self, steps: Sequence[Step], members: Lines) -> tuple[Lines, Tree, list[Tree]]:
        """Takes every agent through its cohort's step, whose result must be a pair.

        Gives the new `members`, the first of each pair for this device's slots [S, ...], and for
        each cohort the second for all its agents, from every device.
        """
        results = []
        for cohort, step in enumerate(steps):
            with jax.named_scope(scope_of(cohort)):
                members, its = self._map_cohort(cohort, step, members)
            results.append(its)
        kept, shared = zip(*results, strict=True)
        widths = np.array([len(jax.tree.leaves(x)[0]) for x in kept])
        own = trees.concatenated(kept)
        if self._devices.count > 1 or widths.sum() > self.num_slots:
            starts = np.broadcast_to((np.cumsum(widths) - widths)[:, None], self.counts.shape)
            own = trees.index(own, self._by_slot(starts))
        # A device that gathered one cohort's values early would wait there for the others.
        shared = jax.lax.optimization_barrier(shared)
        return members, own, list(map(_gathered, shared, self.counts, widths))

    def _by_slot(self, starts: np.ndarray) -> Array:
        """[S] int: for each cohort's slots, the numbers from its entry of `starts` [C, D] on."""
        table = np.zeros((self._devices.count, self.num_slots), np.int32)
        for (cohort, device), count in np.ndenumerate(self.counts):
            first = self._first_slot[cohort, device]
            table[device, first : first + count] = starts[cohort, device] + np.arange(count)
        return _mine(table)

    def _map_cohort(self, cohort: int, step: Step, members: Lines) -> tuple[Lines, Tree]:
        """In parts of equal size, each of which is written over its old self."""
        demand, counts = self.demands[cohort], self.counts[cohort]
        packing = self.blocks[cohort]
        first_index = demand.indices.start + _mine(self._first_agent[cohort])
        first_line = dict(zip(self._kinds, _mine(self._first_line[cohort]), strict=True))

        @jax.jit  # So that it is traced once.
        def step_one(block: Lines, index: Array) -> tuple[Lines, Tree]:
            # The barriers keep the compiler from reading old lines late, which takes a copy of all.
            member, result = step(jax.lax.optimization_barrier(packing.unpack(block)), index)
            return packing.pack(member), result

        def starts(kind: str, ranks: Array) -> Array:
            return first_line[kind] + ranks * packing.heights[kind]

        def read(members: Lines, ranks: Array) -> Lines:
            heights = packing.heights.items()
            return {k: blocks.read(members[k], starts(k, ranks), height) for k, height in heights}

        limit = demand.at_once
        if demand.must_fit and min(limit, counts.max()) > 1:
            example = trees.index(read(members, jnp.zeros(1, jnp.int32)), 0), first_index
            limit = min(limit, self._room(jax.make_jaxpr(step_one)(*example)))
        size = even_part(counts.max(), limit)
        parts = -(-counts // size)  # [D]

        def advance(members: Lines, ranks: Array) -> tuple[Lines, Tree]:
            is_real = ranks < _mine(counts)
            before = read(members, ranks)
            if (counts % size).any():  # Zeros stand for an agent that is yet to be born.
                before = trees.where(is_real, before, trees.zeros(before))
            indices = jnp.where(is_real, first_index + ranks, demand.indices.stop)
            work = functools.partial(each(step_one), before, indices)
            if parts.min() == parts.max():
                after, results = work()
            else:
                skipped = before, trees.zeros(jax.eval_shape(work)[1])
                share = flops.taken(parts.sum(), parts.max() * len(parts))
                with share, jax.named_scope("skip_padding"):
                    after, results = jax.lax.cond(is_real[0], work, lambda: skipped)
            for kind, block in jax.lax.optimization_barrier(after).items():
                lines = blocks.write(members[kind], starts(kind, ranks), block, is_real)
                members = members | {kind: lines}
            return members, results

        ranks = jnp.arange(parts.max() * size, dtype=jnp.int32).reshape(-1, size)
        members, results = jax.lax.scan(advance, members, ranks)
        return members, jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2), results)

    def _room(self, step: Tree) -> int:
        """How many agents' `step`, a closed jaxpr, a device's memory holds beside the state."""
        free = device_memory(self._devices.local_count) - self._state_bytes
        return max(int(_USABLE_MEMORY * free / footprint.peak_bytes(step.jaxpr)), 1)


def scope_of(cohort: int) -> str:
    """What a profile, or a compiled program, calls the work of a cohort."""
    return f"environment_{cohort}"


def _mine(table: np.ndarray) -> Array:
    """This device's entry of `table` [D, ...]."""
    if len(table) == 1:
        return jnp.asarray(table[0], jnp.int32)
    return jnp.asarray(table, jnp.int32)[jax.lax.axis_index(AXIS)]


def _gathered(own: Tree, counts: np.ndarray, width: int) -> Tree:
    """A cohort's values in order, from the first `counts` [D] of each device's [width, ...]."""
    filled = np.flatnonzero(np.arange(width) < counts[:, None])
    return trees.index(jax.lax.all_gather(own, AXIS, tiled=True), filled)


def count_agents(counted: Array) -> Array:
    """[] int: over every device's `counted` [S]."""
    return jax.lax.psum(counted.sum(), AXIS)


def mean_over_agents(values: Tree, counted: Array) -> Tree:
    """The mean of every device's `values` [S, ...], over the agents where `counted` [S] holds."""
    kept = trees.where(counted, values, trees.zeros(values))
    return sum_over_agents(kept, jnp.ones(len(counted)) / jnp.maximum(count_agents(counted), 1))


def sum_over_agents(values: Tree, weights: Array) -> Tree:
    """[G..., ...]: sums of every device's `values` [S, ...], by its `weights` [G..., S]."""
    # On a CPU a product is far faster than a sum over a short leading axis.
    sums = jax.tree.map(lambda x: jnp.tensordot(weights, x, 1, precision="highest"), values)
    return jax.lax.psum(sums, AXIS)
