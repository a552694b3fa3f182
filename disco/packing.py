"""Holds a tree of parameters as one vector.

An optimiser, a target network or a record then takes one kernel in place of one for each layer.
Such kernels would be most of what a meta-step has to compile.
"""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp

from disco.types import Array, Tree


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Packed:
    """A pytree with one leaf, which knows the tree that it stands for."""

    vector: Array  # [..., P]: that tree's leaves, flattened, in JAX's order.
    structure: Any = dataclasses.field(metadata={"static": True})
    shapes: tuple[tuple[int, ...], ...] = dataclasses.field(metadata={"static": True})

    def unpack(self) -> Tree:
        """The tree. Leading axes of the vector lead in every leaf."""
        sizes, leading = [math.prod(shape) for shape in self.shapes], self.vector.shape[:-1]
        parts = jax.lax.split(self.vector, sizes, len(leading))
        leaves = [x.reshape(leading + shape) for x, shape in zip(parts, self.shapes, strict=True)]
        return jax.tree.unflatten(self.structure, leaves)


def pack(tree: Tree) -> Packed:
    """`tree` must have at least one leaf, and floats alone."""
    leaves, structure = jax.tree.flatten(tree)
    vector = jnp.concatenate([jnp.ravel(leaf) for leaf in leaves])
    return Packed(vector, structure, tuple(jnp.shape(leaf) for leaf in leaves))


def unpacked(tree: Tree) -> Tree:
    """`tree` itself, unless it is packed."""
    return tree.unpack() if isinstance(tree, Packed) else tree
