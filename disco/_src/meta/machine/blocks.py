"""Keeps agents of any shape in the same few arrays.

All devices run one program, so their arrays have one shape. If each cohort had arrays of its own,
every device would have room for every cohort. So an agent is flattened into a block of lines for
each type of number, and a device's blocks lie end to end in one array for that type.
"""

import math
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from disco._src.core import trees
from disco._src.core.types import Array, Tree

# The numbers in a line. A device may hold more numbers than an int32 can count, but fewer lines.
WIDTH = 128

Lines: TypeAlias = dict[str, Any]  # [L, WIDTH] by type of number.


class Blocks:
    """Turns trees that have these `shapes` into lines, and back."""

    def __init__(self, shapes: Tree):
        self._shapes = shapes
        self.plain_shapes = jax.eval_shape(trees.without_keys, shapes)
        self._leaves, self._structure = jax.tree.flatten(self.plain_shapes)
        self._places: dict[str, list[int]] = {}
        for place, like in enumerate(self._leaves):
            if like.size:
                self._places.setdefault(like.dtype.name, []).append(place)
        self.heights = {kind: math.ceil(sum(self._sizes(kind)) / WIDTH) for kind in self._places}

    def pack(self, tree: Tree) -> Lines:
        return self.pack_plain(trees.without_keys(tree), jnp)

    def unpack(self, block: Lines) -> Tree:
        return trees.with_keys(self.unpack_plain(block, jnp), self._shapes)

    def pack_plain(self, tree: Tree, xp: Any = np) -> Lines:
        """From a tree like `plain_shapes`, whose random keys are numbers."""
        leaves = jax.tree.leaves(tree)
        for leaf, like in zip(leaves, self._leaves, strict=True):
            if np.shape(leaf) != like.shape:
                raise TypeError(f"an agent's array of shape {like.shape} became {np.shape(leaf)}")
        block = {}
        for kind, places in self._places.items():
            parts = [xp.asarray(leaves[place], kind).reshape(-1) for place in places]
            spare = xp.zeros(-sum(self._sizes(kind)) % WIDTH, kind)
            block[kind] = xp.concatenate([*parts, spare]).reshape(-1, WIDTH)
        return block

    def unpack_plain(self, block: Lines, xp: Any = np) -> Tree:
        """The inverse of `pack_plain`. NumPy's arrays are views of `block`."""
        parts: dict[int, Any] = {}
        for kind, places in self._places.items():
            *own, _ = xp.split(block[kind].reshape(-1), np.cumsum(self._sizes(kind)))
            parts |= dict(zip(places, own, strict=True))
        leaves = [
            parts[place].reshape(like.shape) if like.size else xp.zeros(like.shape, like.dtype)
            for place, like in enumerate(self._leaves)
        ]
        return jax.tree.unflatten(self._structure, leaves)

    def _sizes(self, kind: str) -> list[int]:
        return [self._leaves[place].size for place in self._places[kind]]


def read(lines: Array, starts: Array, height: int) -> Array:
    """[N, height, WIDTH]: the blocks that begin at `starts` [N]."""

    def one(start: Array) -> Array:
        return jax.lax.dynamic_slice_in_dim(lines, start, height, allow_negative_indices=False)

    return one(starts[0])[None] if len(starts) == 1 else jax.vmap(one)(starts)


def write(lines: Array, starts: Array, blocks: Array, wanted: Array) -> Array:
    """`lines` with `blocks` [N, H, WIDTH] at `starts` [N], where `wanted` [N] holds.

    A lone block is written in any case, as that is one plain copy.
    """
    if len(starts) == 1:
        return jax.lax.dynamic_update_slice_in_dim(
            lines, blocks[0], starts[0], 0, allow_negative_indices=False
        )
    starts = jnp.where(wanted, starts, len(lines) + jnp.arange(len(starts), dtype=starts.dtype))
    axes = jax.lax.ScatterDimensionNumbers((1, 2), (), (0,))
    return jax.lax.scatter(lines, starts[:, None], blocks, axes, unique_indices=True, mode="drop")
