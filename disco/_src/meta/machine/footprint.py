"""Estimates a program's memory from its jaxpr, without the minutes that compiling takes."""

from collections.abc import Iterable
from typing import Any

from jax.extend import core
from jax.interpreters import partial_eval

from disco._src.core import trees


def peak_bytes(jaxpr: core.Jaxpr) -> int:
    """The most bytes that are live at once, with the inputs.

    The operations run in the order written, and none is fused. So the compiler mostly needs less.
    """
    live, _ = partial_eval.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars), instantiate=True)
    return _peak(live)


def _peak(jaxpr: core.Jaxpr) -> int:
    live = _variables(jaxpr.outvars)
    now = peak = _bytes(live)
    for equation in reversed(jaxpr.eqns):
        made, read = _variables(equation.outvars), _variables(equation.invars)
        untouched = now - _bytes(made & live)
        live -= made
        now = untouched + _bytes(read - live)
        live |= read
        # An inner program's peak holds its own inputs, which are counted here already.
        inner = (_peak(x) - _bytes(x.invars) for x in core.jaxprs_in_params(equation.params))
        results = _bytes(made)
        if equation.primitive.name == "scan":  # It fills its results while its body runs.
            peak = max(peak, now + results + max(inner))
        else:
            peak = max(peak, now + max([results, *inner]))
    return peak


def _variables(atoms: Iterable[Any]) -> set[core.Var]:
    return {atom for atom in atoms if isinstance(atom, core.Var)}


def _bytes(variables: Iterable[core.Var]) -> int:
    return trees.num_bytes([x.aval for x in variables if hasattr(x.aval, "shape")])
