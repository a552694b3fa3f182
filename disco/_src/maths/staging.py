"""Runs a traced function in stages, so that the outputs which are not needed cost nothing."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Jaxpr, Literal

from disco._src.core.types import Array, Tree

Stage = tuple[Array | bool, Sequence[int]]  # Whether [] it is needed, and its outputs' places.


class Staged:
    """`function(*arguments)`, traced. Inputs and outputs are counted by their leaves."""

    def __init__(self, function: Callable[..., Tree], *arguments: Tree):
        self._closed, shapes = jax.make_jaxpr(function, return_shape=True)(*arguments)
        self._inputs = jax.tree.leaves(arguments)
        self._shapes, self._structure = jax.tree.flatten(shapes)

    def inputs_of_outputs(self) -> list[set[int]]:
        """For each output, the places of the inputs that it may depend on."""
        jaxpr = self._closed.jaxpr
        reads = {variable: {place} for place, variable in enumerate(jaxpr.invars)}
        for equation in jaxpr.eqns:
            read = set[int]().union(*(reads.get(x, ()) for x in _variables(equation.invars)))
            reads.update(dict.fromkeys(equation.outvars, read))
        return [set() if isinstance(x, Literal) else reads.get(x, set()) for x in jaxpr.outvars]

    def run(self, stages: Sequence[Stage]) -> Tree:
        """The outputs, with zeros for those of no stage, or of one that is not needed.

        A stage is needed only if those before it are. It reuses all that they have computed.
        """
        jaxpr = self._closed.jaxpr
        known = dict(zip(jaxpr.constvars, self._closed.consts, strict=True))
        known.update(zip(jaxpr.invars, self._inputs, strict=True))
        outputs = self._zeros(range(len(self._shapes))) | self._run(known, stages)
        return jax.tree.unflatten(self._structure, [outputs[place] for place in sorted(outputs)])

    def _run(self, known: dict[Any, Array], stages: Sequence[Stage]) -> dict[int, Array]:
        if not stages:
            return {}
        (needed, places), *later = stages
        jaxpr = self._closed.jaxpr

        def compute() -> dict[int, Array]:
            wanted = {place: jaxpr.outvars[place] for place in places}
            values = known | _computed(jaxpr, known, wanted.values())
            found = {k: x.val if isinstance(x, Literal) else values[x] for k, x in wanted.items()}
            return found | self._run(values, later)

        if needed is True:
            return compute()
        every = [place for _, its in stages for place in its]
        return jax.lax.cond(needed, compute, lambda: self._zeros(every))

    def _zeros(self, places: Iterable[int]) -> dict[int, Array]:
        return {place: jnp.zeros_like(self._shapes[place]) for place in places}


def _computed(jaxpr: Jaxpr, known: dict[Any, Array], wanted: Iterable[Any]) -> dict[Any, Array]:
    """The value of every variable that lies between the `known` ones and the `wanted`."""
    missing = set(_variables(wanted)) - known.keys()
    equations = []
    for equation in reversed(jaxpr.eqns):
        if missing.intersection(equation.outvars):
            equations.append(equation)
            missing.update(x for x in _variables(equation.invars) if x not in known)
    made = [x for equation in equations for x in equation.outvars]
    part = jaxpr.replace(constvars=[], invars=list(known), eqns=equations[::-1], outvars=made)
    return dict(zip(made, jax.core.eval_jaxpr(part, [], *known.values()), strict=True))


def _variables(atoms: Iterable[Any]) -> list[Any]:
    return [x for x in atoms if not isinstance(x, Literal)]
