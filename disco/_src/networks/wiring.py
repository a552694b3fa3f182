"""Finds the heads and the first layers of a user's network, from what it computes.

Names would not do: each library has its own, and a tuple has none. A layer is a product of
parameters with something that depends on the inputs, and a head is a layer that no other reads.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
from jax.extend import core

from disco._src.core.layers import FirstLayer, Layers
from disco._src.core.types import Heads, Tree

_PRODUCTS = ("dot_general", "conv_general_dilated", "gather")
_REARRANGEMENTS = ("reshape", "transpose", "squeeze", "broadcast_in_dim", "convert_element_type")


class _Flow(NamedTuple):
    """What an array is made from."""

    # Places of parameters: those of the layers before it, if it depends on the inputs.
    leaves: frozenset[int] = frozenset()
    is_data: bool = False  # It depends on the inputs.
    is_deep: bool = False  # It does so through a dense layer, or is no observation.
    is_transposed: bool = False  # Of a matrix of parameters.
    output_of: frozenset[int] = frozenset()  # The weights whose bare product it is.


def find_layers(
    apply: Callable[..., Heads], params: Tree, observation: Tree, *rest: Tree
) -> Layers:
    """Of the network `apply(params, observation, *rest)`, which is traced and not run."""
    arguments = params, observation, rest
    traced, outputs = jax.make_jaxpr(lambda p, x, y: apply(p, x, *y), return_shape=True)(*arguments)
    leaves = jax.tree.leaves(params)
    flows = [_Flow(frozenset({place})) for place in range(len(leaves))]
    flows += [_Flow(is_data=True)] * len(jax.tree.leaves(observation))
    flows += [_Flow(is_data=True, is_deep=True)] * len(jax.tree.leaves(rest))
    walk = _Walk()
    ends = dict(jax.tree.unflatten(jax.tree.structure(outputs), walk.through(traced.jaxpr, flows)))

    def head(flows: Tree) -> frozenset[int]:
        reached = _joined(jax.tree.leaves(flows, lambda x: isinstance(x, _Flow)))
        weights = reached.leaves - walk.hidden if reached.is_data else frozenset()
        return weights | {walk.biases[place] for place in weights if place in walk.biases}

    first = [
        FirstLayer(place, walk.biases.get(place), is_transposed)
        for place, is_transposed in walk.shallow.items()
        if place in walk.hidden and leaves[place].ndim == 2
    ]
    policy_head = head(ends.pop("logits"))
    return Layers(policy_head, head(ends), tuple(first))


class _Walk:
    """Follows a program once, and notes what it learns of the weights, by their places."""

    def __init__(self) -> None:
        self.hidden: set[int] = set()  # Another layer reads their output.
        self.biases: dict[int, int] = {}
        self.shallow: dict[int, bool] = {}  # No dense layer is before them. True if transposed.

    def through(self, jaxpr: core.Jaxpr, inputs: Sequence[_Flow]) -> list[_Flow]:
        known = dict(zip(jaxpr.invars, inputs, strict=True))

        def read(variables: Sequence[object]) -> list[_Flow]:
            return [
                known.get(x, _Flow()) if isinstance(x, core.Var) else _Flow() for x in variables
            ]

        for equation in jaxpr.eqns:
            results = self._results(equation, read(equation.invars))
            known.update(zip(equation.outvars, results, strict=True))
        return read(jaxpr.outvars)

    def _results(self, equation: core.JaxprEqn, given: list[_Flow]) -> list[_Flow]:
        name, count = equation.primitive.name, len(equation.outvars)
        # A call, a scan or a branch hands its last arguments to each program in it.
        inner = [x for x in core.jaxprs_in_params(equation.params) if len(x.outvars) == count]
        if inner and all(len(x.invars) <= len(given) for x in inner):
            each = [self.through(x, given[len(given) - len(x.invars) :]) for x in inner]
            return each[0] if len(each) == 1 else [_joined(x) for x in zip(*each, strict=True)]
        if name in _REARRANGEMENTS:
            flips = name == "transpose" and equation.params["permutation"] == (1, 0)
            return [given[0]._replace(is_transposed=given[0].is_transposed != flips)]
        if len(given) == 2 and given[0].is_data != given[1].is_data:
            side = int(given[0].is_data)  # That of the parameters, if they are any.
            weights, data = given[side], given[1 - side]
            if name in _PRODUCTS and weights.leaves:
                return [self._layer(equation, side, weights, data)]
            if name == "add" and len(weights.leaves) == 1:
                self.biases |= dict.fromkeys(data.output_of, min(weights.leaves))
        return [_joined(given)] * count

    def _layer(self, equation: core.JaxprEqn, side: int, weights: _Flow, data: _Flow) -> _Flow:
        is_dense = equation.primitive.name == "dot_general"
        self.hidden |= data.leaves
        if is_dense and not data.is_deep and len(weights.leaves) == 1:
            summed = tuple(equation.params["dimension_numbers"][0][side])
            self.shallow[min(weights.leaves)] = (summed == (1,)) != weights.is_transposed
        leaves = data.leaves | weights.leaves
        return _Flow(leaves, True, data.is_deep or is_dense, output_of=weights.leaves)


def _joined(flows: Sequence[_Flow]) -> _Flow:
    """Parameters that meet the data outside a product, such as a norm's gain, are no layer."""
    data = [flow for flow in flows if flow.is_data]
    leaves = frozenset[int]().union(*(flow.leaves for flow in data or flows))
    is_transposed = any(flow.is_transposed for flow in flows)
    return _Flow(leaves, bool(data), any(flow.is_deep for flow in data), is_transposed)
