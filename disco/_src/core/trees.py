"""Small operations on pytrees."""

import hashlib
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from disco._src.core.types import Array, Tree


def where(condition: Array, if_true: Tree, if_false: Tree) -> Tree:
    """Chooses leaf by leaf. The shape of `condition` is a prefix of every leaf's."""

    def choose(a: Array, b: Array) -> Array:
        trailing = (1,) * (jnp.ndim(a) - jnp.ndim(condition))
        return jnp.where(jnp.reshape(condition, jnp.shape(condition) + trailing), a, b)

    return jax.tree.map(choose, if_true, if_false)


def index(tree: Tree, at: int | slice | ArrayLike) -> Tree:
    """Indexes the leading axis of every leaf."""
    return jax.tree.map(lambda leaf: jnp.asarray(leaf)[at], tree)


def concatenated(parts: Sequence[Tree]) -> Tree:
    """Joins trees of one structure along the leading axis of every leaf."""
    return jax.tree.map(lambda *leaves: jnp.concatenate(leaves), *parts)


def zeros(shapes: Tree, *leading: int) -> Tree:
    """Zeros like a tree of arrays or of shapes, with extra leading axes."""
    return jax.tree.map(lambda leaf: jnp.zeros((*leading, *leaf.shape), leaf.dtype), shapes)


def named_leaves(tree: Tree, separator: str = "/") -> dict[str, Any]:
    """The leaves in order, each by its path."""
    return {
        jax.tree_util.keystr(path, simple=True, separator=separator): leaf
        for path, leaf in jax.tree.leaves_with_path(tree)
    }


def layout(tree: Tree) -> tuple[object, ...]:
    """Structure and shapes, to compare by: a node's own `==` may fail on an array, or be `is`."""
    return jax.tree.structure(tree), *map(np.shape, jax.tree.leaves(tree))


def is_key(leaf: Any) -> bool:
    """Whether an array or a shape holds random keys, as an environment's state may."""
    return jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def without_keys(tree: Tree) -> Tree:
    """`tree`, with its random keys as plain numbers."""
    return jax.tree.map(lambda x: jax.random.key_data(x) if is_key(jax.typeof(x)) else x, tree)


def with_keys(plain: Tree, shapes: Tree) -> Tree:
    """The inverse of `without_keys`, for a tree that had these `shapes`."""

    def restored(x: Array, like: Any) -> Array:
        return jax.random.wrap_key_data(x, dtype=like.dtype) if is_key(like) else x

    return jax.tree.map(restored, plain, shapes)


def all_finite(tree: Tree) -> Array:
    """[] bool: no leaf holds a NaN or an infinity."""
    return jnp.array([jnp.isfinite(x).all() for x in jax.tree.leaves(tree)]).all()


def num_bytes(shapes: Tree) -> int:
    """The memory that a tree of arrays or of shapes takes."""
    return sum(math.prod(x.shape) * x.dtype.itemsize for x in jax.tree.leaves(shapes))


def split_floats(tree: Tree) -> tuple[list[Array], Callable[[list[Array]], Tree]]:
    """The leaves that can be differentiated, and a function that puts new ones in their place."""
    leaves, structure = jax.tree.flatten(tree)
    is_float = [jnp.issubdtype(leaf.dtype, jnp.floating) for leaf in leaves]

    def join(floats: list[Array]) -> Tree:
        supply = iter(floats)
        return jax.tree.unflatten(
            structure,
            [next(supply) if swap else leaf for leaf, swap in zip(leaves, is_float, strict=True)],
        )

    return [leaf for leaf, keep in zip(leaves, is_float, strict=True) if keep], join


def digest(params: Tree) -> str:
    """Tells one set of parameters from another that has taken its file's name."""
    content = b"".join(np.asarray(leaf).tobytes() for leaf in jax.tree.leaves(params))
    return hashlib.sha256(content).hexdigest()[:16]
