"""Spreads a batch of independent agents over every device of every process."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from disco._src.core.types import Tree
from disco._src.runtime.gpu import cards

AXIS = "agents"
SPLIT = PartitionSpec(AXIS)  # Each device holds its part of the leading axis.
COPIED = PartitionSpec()  # Each device holds it all.


def visible_devices() -> list[Any]:
    """`jax.devices()`, or the cards that a dry run compiles for."""
    return target.devices if (target := cards.target()) else jax.devices()


class Devices:
    """A one-dimensional mesh. With several processes, each must make the same calls in order."""

    def __init__(self, devices: Sequence[Any] | None = None):
        self._mesh = Mesh(np.array(visible_devices() if devices is None else devices), (AXIS,))
        self.count, self.local_count = self._mesh.size, len(self._mesh.local_devices)

    @property
    def members(self) -> list[Any]:
        return list(self._mesh.devices)

    def padded(self, size: int) -> int:
        """The smallest batch that holds `size` and divides among the devices."""
        return math.ceil(size / self.count) * self.count

    def map(self, function: Callable[..., Any], inputs: Tree, outputs: Tree) -> Callable[..., Any]:
        """Runs `function` on each device's part. The layouts are trees of SPLIT and COPIED."""
        # With the check on, a gradient by a copied input would be summed over the devices.
        return jax.shard_map(
            function, mesh=self._mesh, in_specs=inputs, out_specs=outputs, check_vma=False
        )

    def put(self, tree: Tree, layout: PartitionSpec) -> Tree:
        """Places host arrays that every process holds alike."""

        def place(leaf: Any) -> jax.Array:
            array = np.asarray(leaf)
            sharding = NamedSharding(self._mesh, layout)
            return jax.make_array_from_callback(array.shape, sharding, array.__getitem__)

        return jax.tree.map(place, tree)

    def shapes(self, tree: Tree, layouts: Tree) -> Tree:
        """The shapes of `tree`, marked with where each array would live."""

        def mark(layout: PartitionSpec, leaf: Any) -> jax.ShapeDtypeStruct:
            sharding = NamedSharding(self._mesh, layout)
            return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding)

        return jax.tree.map(mark, jax.tree.broadcast(layouts, tree), tree)


def gather(tree: Tree) -> Tree:
    """Whole host arrays in every process, from arrays that are split over the devices."""
    if jax.process_count() == 1:
        return jax.device_get(tree)
    return _from_every_process(tree, tiled=True)


def in_any_process(condition: bool) -> bool:
    """Whether `condition` holds in at least one process, so that all can act alike."""
    if jax.process_count() == 1:
        return condition
    return bool(_from_every_process(np.array(condition), tiled=False).any())


def _from_every_process(tree: Tree, tiled: bool) -> Tree:
    from jax.experimental import multihost_utils

    return multihost_utils.process_allgather(tree, tiled=tiled)


def wait_for_all_processes() -> None:
    in_any_process(True)


def is_leader() -> bool:
    """Whether this is the one process that writes logs and results."""
    return jax.process_index() == 0
