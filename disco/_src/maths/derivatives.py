"""Ways to differentiate that save work in a meta-gradient."""

from collections.abc import Callable
from typing import Any

import jax
from jax.custom_derivatives import SymbolicZero

from disco._src.core import trees
from disco._src.core.types import Array, Heads, Tree


def recalled(computed: Heads, recorded: Heads) -> Heads:
    """`computed`, whose derivatives it keeps, with the values that are `recorded` already.

    The compiler then drops the work that served only those values. It can be differentiated once.
    """
    return {**computed, **{name: _recalled(computed[name], x) for name, x in recorded.items()}}


def replayed(function: Callable[..., Heads], recorded: Heads, *arguments: Tree) -> Heads:
    """`function(*arguments)`. If its result is `recorded`, only a backward pass runs it."""
    return recalled((jax.checkpoint(function) if recorded else function)(*arguments), recorded)


@jax.custom_jvp
def _recalled(computed: Array, recorded: Array) -> Array:
    return recorded


_recalled.defjvp(lambda primals, tangents: (primals[1], tangents[0]))


def differentiable_if(
    needed: Array | bool, function: Callable[..., Tree], x: Tree, *fixed: Tree
) -> Tree:
    """`function(x, *fixed)`, whose backward pass runs only if `needed` [] holds, and else gives 0.

    Outputs that get no gradient cost that pass nothing, as they would under plain `jax.grad`.
    Only `x` is differentiated.
    """
    if needed is False:
        return jax.lax.stop_gradient(function(x, *fixed))
    shapes = jax.eval_shape(lambda: x)

    @jax.custom_vjp
    def call(needed: Array, x: Tree, fixed: Tree) -> Tree:
        return function(x, *fixed)

    def forward(*arguments: Tree) -> Tree:
        needed, x, fixed = jax.custom_derivatives.custom_vjp_primal_tree_values(arguments)
        result, linear = jax.linearize(lambda x: function(x, *fixed), x)
        return result, (needed, linear)

    def backward(kept: Tree, cotangents: Tree) -> Tree:
        needed, linear = kept
        leaves = jax.tree.leaves(cotangents)
        used = [place for place, leaf in enumerate(leaves) if not isinstance(leaf, SymbolicZero)]

        def used_outputs(tangent: Tree) -> list[Array]:
            outputs = jax.tree.leaves(linear(tangent))
            return [outputs[place] for place in used]

        def pull_back() -> Tree:
            return jax.linear_transpose(used_outputs, shapes)([leaves[place] for place in used])[0]

        return None, jax.lax.cond(needed, pull_back, lambda: trees.zeros(shapes)), None

    call.defvjp(forward, backward, symbolic_zeros=True)
    return call(needed, x, fixed)


def mixed_mode_grad(loss: Callable[..., Array]) -> Callable[..., Tree]:
    """`jax.grad(loss)`, whose own backward pass is forward-over-reverse (Kemaev et al. 2025).

    A Hessian is symmetric, so its product with a cotangent is a `jvp` of the gradient, and only
    the arguments need be kept until then. `loss` must take all its arrays as arguments.
    """

    @jax.custom_vjp
    def gradient(params: Tree, *others: Tree) -> Tree:
        return jax.grad(loss)(params, *others)

    def forward(*arguments: Tree) -> Tree:
        return jax.grad(loss)(*arguments), arguments

    def backward(arguments: tuple[Any, ...], direction: Tree) -> Tree:
        params, *others = arguments
        whole = jax.grad(loss, tuple(range(len(arguments))), allow_int=True)
        return jax.jvp(lambda params: whole(params, *others), (params,), (direction,))[1]

    gradient.defvjp(forward, backward)
    return gradient
