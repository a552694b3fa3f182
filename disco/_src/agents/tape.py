"""Values that an update computed once, and that its backward pass need not compute again."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from disco._src.core import trees
from disco._src.core.types import Array, Tree


class Record(NamedTuple):
    """What one update has kept, in the order of its calls."""

    values: list[Tree]
    heads: list[Tree] | None  # None if they would take too much memory.


class Tape:
    """Without a `record`, it notes what it is given. With one, it gives back the noted values.

    Derivatives pass through unchanged either way, so keeping a value never changes a gradient.
    The compiler only drops the work that served nothing but that value.
    """

    def __init__(self, record: Record | None = None):
        self._replayed = record
        self._values: list[Tree] = []
        self._heads: list[Tree] = []

    def keep(self, value: Tree) -> Tree:
        """Call it outside any `scan`, `cond` or `grad` of the update's own."""
        return _kept(value, self._values, self._replayed and self._replayed.values)

    def keep_heads(self, heads: Tree) -> Tree:
        """As `keep`, for a network's outputs, which may be too large to be worth keeping."""
        return _kept(heads, self._heads, self._replayed and self._replayed.heads)

    def record(self, most_bytes: int) -> Record:
        """It holds the heads only if they take at most so many bytes."""
        fits = trees.num_bytes(self._heads) <= most_bytes
        return Record(self._values, self._heads if fits else None)


def _kept(value: Tree, noted: list[Tree], recorded: list[Tree] | None) -> Tree:
    leaves, structure = jax.tree.flatten(value)
    noted.append(leaves)
    if recorded is not None:
        leaves = list(map(_recalled_leaf, leaves, recorded[len(noted) - 1]))
    return jax.tree.unflatten(structure, leaves)


def _recalled_leaf(computed: Array, recorded: Array) -> Array:
    is_float = jnp.issubdtype(recorded.dtype, jnp.floating)
    return _recalled(computed, recorded) if is_float else recorded


@jax.custom_jvp
def _recalled(computed: Array, recorded: Array) -> Array:
    return recorded


_recalled.defjvp(lambda primals, tangents: (primals[1], tangents[0]))
