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
        low, high = (np.float32(end).reshape(x.shape[1:] if end[1:] else ()) for end in ends)
        return (x.astype(np.float32) - low) / np.maximum(high - low, 1)

    leaves, structure = jax.tree.flatten(observation)
    return structure.unflatten(scale(x, bounds.get(i, PIXELS)) for i, x in enumerate(leaves))


def as_pixels(observation: Tree) -> ByteBounds:
    """The bounds that leave each uint8 leaf of `observation` as it is."""
    leaves = jax.tree.leaves(observation)
    return {number: PIXELS for number, x in enumerate(leaves) if x.dtype == np.uint8}
