"""Replaces operations inside a function whose code is not ours to change, as an environment's."""

from collections.abc import Callable
from typing import Any, TypeAlias

import jax
from jax.extend import core

from disco._src.core.types import Tree

# For an operation, None, or a function from its operands to the list of its results.
Replacement: TypeAlias = Callable[[core.JaxprEqn], Callable[..., Tree] | None]


def rewritten(function: Callable[..., Tree], replacement: Replacement) -> Callable[..., Tree]:
    """`function` of arrays, with replacements made at any depth of loops and branches."""

    def run(*arguments: Tree) -> Tree:
        program, shapes = jax.make_jaxpr(function, return_shape=True)(*arguments)
        results = core.jaxpr_as_fun(_rewrite(program, replacement))(*jax.tree.leaves(arguments))
        return jax.tree.unflatten(jax.tree.structure(shapes), results)

    return run


def _rewrite(part: Any, replacement: Replacement) -> Any:
    """A program, or any parameter of an operation. What has not changed stays the same object,
    which JAX's caches know.
    """
    if type(part) is tuple:
        items = tuple(_rewrite(x, replacement) for x in part)
        return part if _are_same(items, part) else items
    if isinstance(part, core.Jaxpr):
        equations = [_rewrite_one(x, replacement) for x in part.eqns]
        return part if _are_same(equations, part.eqns) else part.replace(eqns=equations)
    if isinstance(part, core.ClosedJaxpr):
        inner = _rewrite(part.jaxpr, replacement)
        return part if inner is part.jaxpr else part.replace(jaxpr=inner)
    return part


def _rewrite_one(equation: core.JaxprEqn, replacement: Replacement) -> core.JaxprEqn:
    parameters = {name: _rewrite(x, replacement) for name, x in equation.params.items()}
    if not _are_same(parameters.values(), equation.params.values()):
        equation = equation.replace(params=parameters)
    if (function := replacement(equation)) is None:
        return equation
    [call] = jax.make_jaxpr(jax.jit(function))(*(x.aval for x in equation.invars)).eqns
    return equation.replace(primitive=call.primitive, params=call.params)


def _are_same(these: Any, those: Any) -> bool:
    return all(x is y for x, y in zip(these, those, strict=True))
