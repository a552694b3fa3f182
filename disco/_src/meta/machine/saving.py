"""Moves agents between their devices and the host, one at a time.

On the host an agent is a dictionary: the fields of its `Member`, and its `normalizer_state`.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from disco._src.core import trees
from disco._src.core.types import Tree
from disco._src.meta.machine.layout import Layout
from disco._src.runtime import cpu
from disco._src.storage.rows import Rows


def agents_of(layout: Layout, members: Tree, normalizers: Tree) -> tuple[Rows, ...]:
    """For each cohort, the agents on this process's devices. None is read until it is asked for.

    `members` and `normalizers` may be shapes, which is enough to say what to restore.
    """
    slot = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[1:], x.dtype), normalizers)

    def get(cohort: int, number: int) -> dict[str, Any]:
        device, slot, lines = layout.address(cohort, number)
        block = {kind: _read(members[kind], device, its) for kind, its in lines.items()}
        own = jax.tree.map(lambda x: _read(x, device, range(slot, slot + 1))[0], normalizers)
        return layout.blocks[cohort].unpack_plain(block)._asdict() | {"normalizer_state": own}

    def rows(cohort: int) -> Rows:
        like = layout.blocks[cohort].plain_shapes._asdict() | {"normalizer_state": slot}
        count = len(layout.demands[cohort].indices)
        here = _local_shards(jax.tree.leaves(members)[0])
        numbers = [x for x in range(count) if layout.address(cohort, x).device in here]
        return Rows(like, count, numbers, functools.partial(get, cohort))

    return tuple(map(rows, range(len(layout.demands))))


def no_agents(member: Tree, normalizer: Tree) -> Rows:
    """For a cohort that keeps none. A checkpoint still records their shapes."""
    like = jax.eval_shape(trees.without_keys, member)._asdict() | {"normalizer_state": normalizer}
    return Rows(like, 0, [], [].__getitem__)


def placed(layout: Layout, agents: Sequence[Rows], shapes: Tree) -> Tree:
    """The inverse: `members` and `normalizers` with these `shapes`. Agents not given are zeros."""

    def on_host(device: int) -> Tree:
        members, normalizers = jax.tree.map(
            lambda x: np.zeros(x.sharding.shard_shape(x.shape), x.dtype), shapes
        )
        for cohort, (rows, packing) in enumerate(zip(agents, layout.blocks, strict=True)):
            for number in rows.numbers:
                if (address := layout.address(cohort, number)).device != device:
                    continue
                fields = dict(rows.get(number))
                own = jax.tree.leaves(fields.pop("normalizer_state"))
                for slots, value in zip(jax.tree.leaves(normalizers), own, strict=True):
                    slots[address.slot] = value
                block = packing.pack_plain(packing.plain_shapes._replace(**fields))
                for kind, lines in address.lines.items():
                    members[kind][lines.start : lines.stop] = block[kind]
        return members, normalizers

    if not (leaves := jax.tree.leaves(shapes)):
        return shapes
    parts = [jax.device_put(on_host(i), device) for i, device in _local_shards(leaves[0]).items()]
    return jax.tree.map(_joined, shapes, *parts)


def _joined(like: jax.ShapeDtypeStruct, *parts: jax.Array) -> jax.Array:
    return jax.make_array_from_single_device_arrays(like.shape, like.sharding, parts)


def _local_shards(array: Any) -> dict[int, Any]:
    """This process's devices, by their places in the mesh."""
    sharding = array.sharding
    places = enumerate(sharding.mesh.devices.flat)
    return {place: device for place, device in places if device in sharding.addressable_devices}


def _read(array: jax.Array, place: int, rows: range) -> np.ndarray:
    """A copy of these `rows` of one device's part of `array`, which the next step overwrites."""
    device = _local_shards(array)[place]
    [part] = (shard.data for shard in array.addressable_shards if shard.device == device)
    if cpu.in_use():  # Its memory is the host's, so NumPy reads it where it lies.
        return np.asarray(part)[rows.start : rows.stop].copy()
    return np.asarray(jax.lax.dynamic_slice_in_dim(part, rows.start, len(rows)))
