"""Holds a tree of parameters as one vector.

An optimiser, a target network or a record then takes one kernel in place of one for each layer.
Such kernels would be most of what a meta-step has to compile.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from disco._src.core.types import Array, Tree

# Beyond so many numbers, copying them in and out of the vector costs more than the kernels saved.
LARGE = 2**16


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Packed:
    """A vector that knows the tree that it stands for."""

    vector: Array  # [..., P]: that tree's leaves, flattened, in JAX's order.
    structure: Any = dataclasses.field(metadata={"static": True})
    leaves: tuple[jax.ShapeDtypeStruct, ...] = dataclasses.field(metadata={"static": True})
    # Further layers of that tree, which is then a dictionary. Nothing learns them.
    beside: dict[str, Tree] | None = None

    def unpack(self) -> Tree:
        """The tree. Leading axes of the vector lead in every leaf."""
        leading = self.vector.shape[:-1]
        parts = jax.lax.split(self.vector, [like.size for like in self.leaves], len(leading))
        leaves = [
            part.reshape(leading + like.shape).astype(like.dtype)
            for part, like in zip(parts, self.leaves, strict=True)
        ]
        return joined(jax.tree.unflatten(self.structure, leaves), self.beside)

    def shapes(self) -> Tree:
        """The shapes of what the vector holds, without leading axes."""
        return jax.tree.unflatten(self.structure, self.leaves)


def pack(tree: Tree) -> Packed:
    """`tree` must have at least one leaf, and floats alone."""
    leaves, structure = jax.tree.flatten(tree)
    like = tuple(jax.ShapeDtypeStruct(jnp.shape(x), jnp.result_type(x)) for x in leaves)
    return Packed(jnp.concatenate([jnp.ravel(leaf) for leaf in leaves]), structure, like)


def unpacked(tree: Tree) -> Tree:
    """`tree` itself, unless it is packed."""
    return tree.unpack() if isinstance(tree, Packed) else tree


def unpacking_large(function: Callable[[Tree], Tree], tree: Tree) -> Tree:
    """`function(tree)`, which is like `tree`. The function sees its large parts unpacked."""

    def is_large(part: Tree) -> bool:
        if not isinstance(part, Packed) or part.vector.size < LARGE:
            return False
        # Unpacking would round the vector to a layer's narrower type.
        return all(like.dtype == part.vector.dtype for like in part.leaves)

    result = function(jax.tree.map(unpacked, tree, is_leaf=is_large))
    return jax.tree.map(packed_like, tree, result, is_leaf=is_large)


def packed_like(like: Tree, tree: Tree) -> Tree:
    """`tree`, packed if `like` is."""
    if not isinstance(like, Packed):
        return tree
    if like.beside is None:
        return dataclasses.replace(like, vector=pack(tree).vector)
    learned = {name: x for name, x in tree.items() if name not in like.beside}
    beside = {name: tree[name] for name in like.beside}
    return dataclasses.replace(like, vector=pack(learned).vector, beside=beside)


def beside_of(tree: Tree) -> dict[str, Tree] | None:
    """The layers beside the vector, if `tree` is packed and has any."""
    return tree.beside if isinstance(tree, Packed) else None


def bare(tree: Tree) -> Tree:
    """`tree`, without the layers beside its vector."""
    return dataclasses.replace(tree, beside=None) if isinstance(tree, Packed) else tree


def joined(tree: Tree, beside: dict[str, Tree] | None) -> Tree:
    """`tree`, packed or by layer, with these layers that nothing learns."""
    if beside is None or tree is None:
        return tree
    return dataclasses.replace(tree, beside=beside) if isinstance(tree, Packed) else tree | beside
