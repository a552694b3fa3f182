"""Counts the arithmetic of a program's matrix products and convolutions.

XLA's own cost analysis counts a loop's body once, and nearly all our work is in loops.
"""

import math

from jax.extend import core
from jax.interpreters import partial_eval


def count(jaxpr: core.Jaxpr) -> int:
    """Over all devices, less dead code. A branch is its dearest arm, and a `while` one round."""
    live, _ = partial_eval.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))
    return sum(map(_count_equation, live.eqns))


def _count_equation(equation: core.JaxprEqn) -> int:
    name, params = equation.primitive.name, equation.params
    if name == "dot_general":
        (contracted, _), _ = params["dimension_numbers"]
        left, result = equation.invars[0].aval, equation.outvars[0].aval
        depth = math.prod(left.shape[axis] for axis in contracted)  # type: ignore[attr-defined]
        return 2 * depth * result.size  # type: ignore[attr-defined]
    if name == "conv_general_dilated":
        kernel, result = equation.invars[1].aval, equation.outvars[0].aval
        outputs = kernel.shape[params["dimension_numbers"].rhs_spec[0]]  # type: ignore[attr-defined]
        products = result.size * kernel.size // outputs  # type: ignore[attr-defined]
        return 2 * products // math.prod(params["lhs_dilation"])  # Less the zeros of a stride.
    inner = [sum(map(_count_equation, jaxpr.eqns)) for jaxpr in core.jaxprs_in_params(params)]
    if name == "scan":
        return params["length"] * sum(inner)
    if name == "shard_map":
        return params["mesh"].size * sum(inner)
    return max(inner) if name == "cond" else sum(inner)
