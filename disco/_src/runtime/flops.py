"""Counts the arithmetic of a program's matrix products and convolutions.

XLA's own cost analysis counts a loop's body once, and nearly all our work is in loops.
"""

import contextlib
import math
import re

import jax
from jax.extend import core
from jax.interpreters import partial_eval


def taken(times: int, out_of: int) -> contextlib.AbstractContextManager[object]:
    """Says how often a branch inside takes its dearest arm, over all rounds and devices."""
    return jax.named_scope(f"taken_{times}_of_{out_of}")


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
    if name == "cond":
        share = re.search(r"taken_(\d+)_of_(\d+)", str(equation.source_info.name_stack))
        return max(inner) * int(share[1]) // int(share[2]) if share else max(inner)
    return sum(inner)
