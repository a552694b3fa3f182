"""Scales uint8 observations by the bounds of their space. A network takes any others for pixels."""

from typing import Any, TypeAlias

import jax
import numpy as np

from disco._src.core.types import Tree

# By the number of a uint8 leaf: its least and greatest values, flat. One number stands for all.
ByteBounds: TypeAlias = dict[int, tuple[list[int], list[int]]]
PIXELS = [0], [255]


def scaled(observation: Tree, bounds: ByteBounds) -> Tree:
    """`observation` [B, ...], where uint8 leaves that are not pixels are floats from 0 to 1."""
    if all(ends == PIXELS for ends in bounds.values()):
        return observation

    def scale(x: Any, ends: tuple[list[int], list[int]]) -> Any:
        if x.dtype != np.uint8 or ends == PIXELS:
            return x
        flat = (np.array(end, np.float32) for end in ends)
        low, high = (end.reshape(x.shape[1:] if end.size > 1 else ()) for end in flat)
        return (x.astype(np.float32) - low) / np.maximum(high - low, 1)

    leaves, structure = jax.tree.flatten(observation)
    leaves = [scale(x, bounds.get(number, PIXELS)) for number, x in enumerate(leaves)]
    return jax.tree.unflatten(structure, leaves)


def as_pixels(observation: Tree) -> ByteBounds:
    """The bounds that leave each uint8 leaf of `observation` as it is."""
    leaves = jax.tree.leaves(observation)
    return {number: PIXELS for number, x in enumerate(leaves) if x.dtype == np.uint8}
