"""Loops for an accelerator, which waits for the host in each round of a loop of unknown length."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_batching import custom_vmap
from jax.extend import core
from jax.flatten_util import ravel_pytree

from disco._src.core import trees
from disco._src.core.types import Array, Tree
from disco._src.maths.rewriting import rewritten
from disco._src.runtime import cpu

_MOST_UNROLLED = 8  # Rounds of a loop over a few numbers, which then fuse into one kernel.
_FEW_NUMBERS = 64
_MOST_JOINED = 1024  # Numbers in a result of one round.


@custom_vmap
def largest_in_batch(x: Array) -> Array:
    """`x` [], or under `vmap` the largest of the batch, which is then not batched.

    A loop that it bounds is the same for all, and so selects nothing from its carry.
    """
    return x


@largest_in_batch.def_vmap
def _largest_of_all(size: int, is_batched: Tree, x: Array) -> tuple[Array, bool]:
    return largest_in_batch(x.max(axis=0)), False


def scan(
    body: Callable[[Tree, Tree], tuple[Tree, Tree]], carry: Tree, xs: Tree
) -> tuple[Tree, Tree]:
    """`lax.scan`. An accelerator takes a kernel to write each result, so small ones are joined."""
    if cpu.in_use():
        return jax.lax.scan(body, carry, xs)
    separate: Callable[[Tree], Tree]

    def joining(carry: Tree, x: Tree) -> tuple[Tree, Tree]:
        nonlocal separate
        carry, results = body(carry, x)
        joined, separate = _joined(results)
        return carry, joined

    carry, joined = jax.lax.scan(joining, carry, xs)
    return carry, jax.vmap(separate)(joined)


def _joined(tree: Tree) -> tuple[list[Array], Callable[[list[Array]], Tree]]:
    """A vector for the small leaves of each type and for each other leaf, and the way back."""
    leaves, structure = jax.tree.flatten(tree)
    groups: dict[object, dict[int, Array]] = {}
    for place, leaf in enumerate(leaves):
        groups.setdefault(leaf.dtype.name if leaf.size <= _MOST_JOINED else place, {})[place] = leaf
    vectors, unravels = zip(*map(ravel_pytree, groups.values()), strict=True)

    def separate(vectors: list[Array]) -> Tree:
        pairs = zip(unravels, vectors, strict=True)
        found = {place: x for unravel, vector in pairs for place, x in unravel(vector).items()}
        return jax.tree.unflatten(structure, [found[place] for place in sorted(found)])

    return list(vectors), separate


def while_loop(
    condition: Callable[[Tree], Array], body: Callable[[Tree], Tree], carry: Tree, most: int | None
) -> Tree:
    """`lax.while_loop`, for one that is known to end within `most` rounds.

    An accelerator takes all those rounds, and drops the needless ones' results.
    """
    if most is None or cpu.in_use():
        return jax.lax.while_loop(condition, body, carry)

    def one_round(carry: Tree, _: None) -> tuple[Tree, None]:
        return trees.where(condition(carry), body(carry), carry), None

    is_small = sum(map(jnp.size, jax.tree.leaves(carry))) <= _FEW_NUMBERS
    unroll = is_small and most <= _MOST_UNROLLED
    return jax.lax.scan(one_round, carry, length=most, unroll=unroll)[0]


def bounded(function: Callable[..., Tree], most: int | None) -> Callable[..., Tree]:
    """`function` of arrays, with each `lax.while_loop` inside it replaced by ours."""

    def replacement(equation: core.JaxprEqn) -> Callable[..., Tree] | None:
        is_loop = equation.primitive is core.primitives.while_p
        return functools.partial(_run_loop, equation.params, most) if is_loop else None

    def run(*arguments: Tree) -> Tree:
        is_kept = most is None or cpu.in_use()
        return (function if is_kept else rewritten(function, replacement))(*arguments)

    return run


def plainly_mapped(function: Callable[..., Tree]) -> Callable[..., Tree]:
    """`function` of arrays. On an accelerator it loses its own rules for `vmap`, by which it may
    keep one branch for a whole batch.
    """

    def replacement(equation: core.JaxprEqn) -> Callable[..., Tree] | None:
        has_own_rule = equation.primitive.name == "custom_vmap_call"
        return core.jaxpr_as_fun(equation.params["call"]) if has_own_rule else None

    return function if cpu.in_use() else rewritten(function, replacement)


def _run_loop(parameters: dict[str, Any], most: int | None, *operands: Array) -> Tree:
    """The operands are the condition's constants, the body's, and then the carry."""
    first = parameters["cond_nconsts"]
    second = first + parameters["body_nconsts"]
    condition = functools.partial(core.jaxpr_as_fun(parameters["cond_jaxpr"]), *operands[:first])
    body = functools.partial(core.jaxpr_as_fun(parameters["body_jaxpr"]), *operands[first:second])
    return while_loop(lambda x: condition(*x)[0], lambda x: body(*x), list(operands[second:]), most)
