"""Maps a function over agents, in the ways that suit both a CPU and an accelerator."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp

from disco._src.core import trees
from disco._src.core.types import Tree


def each(function: Callable[..., Tree]) -> Callable[..., Tree]:
    """`vmap`, except that a lone agent is computed plainly, which keeps its branches cheap."""

    def mapped(*agents: Tree) -> Tree:
        if len(jax.tree.leaves(agents)[0]) > 1:
            return jax.vmap(function)(*agents)
        return jax.tree.map(lambda x: jnp.asarray(x)[None], function(*trees.index(agents, 0)))

    return mapped


def even_part(total: int, at_most: int) -> int:
    """The size of the fewest equal parts that hold `total`. Another size would compile again."""
    return math.ceil(total / math.ceil(total / at_most))
