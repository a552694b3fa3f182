"""Calls from a compiled program to the host: one for all the agents of a batch."""

from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_batching import custom_vmap

from disco._src.core.types import Array, Tree
from disco._src.runtime import cpu

# From each agent's arguments to each agent's results, or to None for zeros. It must not raise.
ForAll: TypeAlias = Callable[[list[tuple[np.ndarray, ...]]], list[Tree | None]]


def call(function: ForAll, shapes: Tree, *arguments: Array, batch: tuple[int, ...] = ()) -> Tree:
    """One agent's results, of these `shapes`. Under `vmap`, `function` gets all agents at once.

    `batch` holds the axes that have been mapped so far, which lead in every array.
    """

    @custom_vmap
    def mappable(*arguments: Array) -> Tree:
        return _call(function, shapes, batch, arguments)

    @mappable.def_vmap
    def mapped(size: int, is_batched: list[bool], *arguments: Array) -> tuple[Tree, Tree]:
        each = [
            x if has_axis else jnp.broadcast_to(x, (size, *x.shape))
            for x, has_axis in zip(arguments, is_batched, strict=True)
        ]
        results = call(function, shapes, *each, batch=(size, *batch))
        return results, jax.tree.map(lambda _: True, results)

    return mappable(*arguments)


def _call(function: ForAll, shapes: Tree, batch: tuple[int, ...], arguments: Tree) -> Tree:
    of_one, structure = jax.tree.flatten(shapes)
    of_all = [jax.ShapeDtypeStruct(batch + x.shape, x.dtype) for x in of_one]
    places = list(np.ndindex(batch))

    def fill(buffers: list[np.ndarray], arguments: list[np.ndarray]) -> list[np.ndarray]:
        results = function([tuple(x[*place, ...] for x in arguments) for place in places])
        for place, result in zip(places, results, strict=True):
            leaves: list[Any] = [0] * len(buffers) if result is None else jax.tree.leaves(result)
            for buffer, leaf in zip(buffers, leaves, strict=True):
                buffer[place] = leaf
        return buffers

    def returning(*arguments: Array) -> list[np.ndarray]:
        return fill([np.empty(x.shape, x.dtype) for x in of_all], [*map(np.asarray, arguments)])

    def in_place(context: object, buffers: Tree, *arguments: Array) -> None:
        own = [np.asarray(x).copy() for x in arguments]  # XLA reuses its buffers.
        fill([*map(np.asarray, buffers)], own)

    if cpu.in_use():
        from jax.experimental.buffer_callback import buffer_callback

        # io_callback makes a device array of each argument, which takes longer than many a step.
        leaves = buffer_callback(in_place, of_all, has_side_effect=True)(*arguments)
    else:
        from jax.experimental import io_callback

        leaves = io_callback(returning, of_all, *arguments)
    return jax.tree.unflatten(structure, leaves)
