"""Runs a traced function in stages, so that the outputs which are not needed cost nothing."""

import functools
from collections.abc import Callable, Container, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Jaxpr, JaxprEqn, Literal

from disco._src.core.types import Array, Tree

_COSTLY = {"dot_general", "conv_general_dilated", "scan", "while"}

Stage = tuple[Array | bool, Sequence[int]]  # Whether [] it is needed, and its outputs' places.


class Staged:
    """`function`, traced for such `arguments`. Inputs and outputs are counted by their leaves."""

    def __init__(self, function: Callable[..., Tree], *arguments: Tree):
        self._closed, shapes = jax.make_jaxpr(function, return_shape=True)(*arguments)
        self._shapes, self._structure = jax.tree.flatten(shapes)

    def inputs_of_outputs(self) -> list[set[int]]:
        """For each output, the places of the inputs that it may depend on."""
        jaxpr = self._closed.jaxpr
        reads = {variable: {place} for place, variable in enumerate(jaxpr.invars)}
        for equation in jaxpr.eqns:
            read = set[int]().union(*(reads.get(x, ()) for x in _variables(equation.invars)))
            reads.update(dict.fromkeys(equation.outvars, read))
        return [set() if isinstance(x, Literal) else reads.get(x, set()) for x in jaxpr.outvars]

    def run(self, stages: Sequence[Stage], *arguments: Tree) -> Tree:
        """The outputs. Those of no stage are zeros, and so may be those of one that is not needed.

        A stage is needed only if those before it are. It reuses all that they have computed.
        """
        jaxpr = self._closed.jaxpr
        known = dict(zip(jaxpr.constvars, self._closed.consts, strict=True))
        known.update(zip(jaxpr.invars, jax.tree.leaves(arguments), strict=True))
        outputs = self._zeros(range(len(self._shapes))) | self._run(known, stages)
        return jax.tree.unflatten(self._structure, [outputs[place] for place in sorted(outputs)])

    def _run(self, known: dict[Any, Array], stages: Sequence[Stage]) -> dict[int, Array]:
        if not stages:
            return {}
        (needed, places), *later = stages

        def compute() -> dict[int, Array]:
            found, values = self._outputs(known, places)
            return found | self._run(values, later)

        if needed is True:
            return compute()
        # A branch must store all that it reads and gives, which costs more than a cheap output.
        cheap = [place for place in places if self._is_cheap(known, place)]
        places = [place for place in places if place not in cheap]
        every = [*places, *(place for _, its in later for place in its)]
        skipped = functools.partial(self._zeros, every)
        return self._outputs(known, cheap)[0] | jax.lax.cond(needed, compute, skipped)

    def _outputs(
        self, known: dict[Any, Array], places: Sequence[int]
    ) -> tuple[dict[int, Array], dict[Any, Array]]:
        """Those at `places`, and every variable that is known by then."""
        jaxpr = self._closed.jaxpr
        wanted = {place: jaxpr.outvars[place] for place in places}
        equations = _between(jaxpr, known, wanted.values())
        made = [x for equation in equations for x in equation.outvars]
        part = jaxpr.replace(constvars=[], invars=list(known), eqns=equations, outvars=made)
        values = known | dict(
            zip(made, jax.core.eval_jaxpr(part, [], *known.values()), strict=True)
        )
        found = {k: x.val if isinstance(x, Literal) else values[x] for k, x in wanted.items()}
        return found, values

    def _is_cheap(self, known: dict[Any, Array], place: int) -> bool:
        jaxpr = self._closed.jaxpr
        equations = _between(jaxpr, known, [jaxpr.outvars[place]])
        return not any(x.primitive.name in _COSTLY for x in equations)

    def _zeros(self, places: Iterable[int]) -> dict[int, Array]:
        return {place: jnp.zeros_like(self._shapes[place]) for place in places}


def _between(jaxpr: Jaxpr, known: Container[Any], wanted: Iterable[Any]) -> list[JaxprEqn]:
    """The equations that lead from the `known` variables to the `wanted`, in order."""
    missing = {x for x in _variables(wanted) if x not in known}
    equations = []
    for equation in reversed(jaxpr.eqns):
        if missing.intersection(equation.outvars):
            equations.append(equation)
            missing.update(x for x in _variables(equation.invars) if x not in known)
    return equations[::-1]


def _variables(atoms: Iterable[Any]) -> list[Any]:
    return [x for x in atoms if not isinstance(x, Literal)]
