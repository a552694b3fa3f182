"""A user's network in the place of the built-in torso and linear heads.

All that lies around those is the built-in network's: units, normalisation, dueling, a Gaussian's
deviation, and the layers that read an action.
"""

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Self

import haiku as hk
import jax
import jax.numpy as jnp

from disco._src.core import trees
from disco._src.core.errors import InputError
from disco._src.core.imports import blaming
from disco._src.core.layers import FirstLayer, Layers
from disco._src.core.packing import Packed, pack, unpacked
from disco._src.core.spaces import ActionSpace
from disco._src.core.types import Array, Head, Heads, Key, Tree
from disco._src.networks import torso, units
from disco._src.networks.network import Network, NetworkSettings
from disco._src.networks.wiring import find_layers

_LAYER = "torso/own"  # So the built-in network leaves these parameters as they are.
_CELL = "action_features"


class Like(NamedTuple):
    """The structure, shapes and types of a tree, in a form that can be hashed."""

    structure: Any
    leaves: tuple[jax.ShapeDtypeStruct, ...]

    @classmethod
    def of(cls, tree: Tree, skipped_axes: int = 0) -> Self:
        leaves, structure = jax.tree.flatten(jax.eval_shape(lambda x: x, tree))
        like = (jax.ShapeDtypeStruct(x.shape[skipped_axes:], x.dtype) for x in leaves)
        return cls(structure, tuple(like))

    def shapes(self, *leading: int) -> Tree:
        leaves = [jax.ShapeDtypeStruct((*leading, *x.shape), x.dtype) for x in self.leaves]
        return jax.tree.unflatten(self.structure, leaves)


@dataclasses.dataclass(frozen=True)
class Wiring:
    """All of a user's network but the values of its parameters."""

    # (params, observation [N, ...]) -> outputs [N, size]. With memory [N, ...], which follows the
    # observation, it gives the next memory too.
    apply: Callable[..., Any]
    params: Like
    observation: Like  # Of one environment.
    memory: Like  # Likewise.
    layers: Layers = Layers(frozenset(), frozenset(), ())  # noqa: RUF009 (it is immutable)

    @property
    def names(self) -> list[str]:
        """Of the parameters, in the order of their leaves."""
        return list(trees.named_leaves(self.params.shapes(), "."))


def output_sizes(network: Network, dueling: float | None) -> dict[str, int]:
    """By name, the width of each linear layer that a user's network must end in."""
    per_state, per_action, cell_size = network.linear_shapes
    shared = {f"{name}_shared": shape[1:] for name, shape in per_action.items() if dueling}
    sizes = {name: math.prod(shape) for name, shape in (per_state | per_action | shared).items()}
    return sizes | ({_CELL: cell_size} if cell_size else {})


class OwnNetwork(Network):
    def __init__(
        self,
        settings: NetworkSettings,
        heads: Mapping[str, Head],
        space: ActionSpace,
        wiring: Wiring,
    ):
        super().__init__(settings.model_copy(update={"module": None}), heads, space)
        self._wiring = wiring

    def traced_layers(self) -> Layers:
        """The parts that the user's parameters play. It checks the network's outputs too."""

        def heads(params: Tree, observation: Tree, memory: Tree) -> Heads:
            outputs, _ = self._call(params, observation, memory)
            return without_cell(outputs)

        return find_layers(heads, self._wiring.params.shapes(), *self.blank_inputs())

    def blank_inputs(self) -> tuple[Tree, Tree]:
        """The shapes of a few observations and their memory, as the user's network gets them."""
        count = 7  # Unlike most sizes, so that an output with its axes swapped is noticed.
        observation = self._wiring.observation.shapes(1, count)
        floats = jax.eval_shape(lambda x: units.as_floats(x, {}), observation)
        return floats, self._wiring.memory.shapes(count)

    def start(self, key: Key, params: Tree, keep_heads: bool) -> Packed:
        """The user's `params`, with heads as small as the built-in ones, and the other layers."""
        own_key, head_key = jax.random.split(key)
        leaves = [jnp.asarray(x) for x in jax.tree.leaves(params)]
        layers = self._wiring.layers
        for place in () if keep_heads else sorted(layers.policy_head | layers.other_heads):
            old = leaves[place]
            deviation = self._settings.head_deviation * (old.ndim > 1)  # A bias starts at 0.
            draw = jax.random.truncated_normal(
                jax.random.fold_in(head_key, place), -2, 2, old.shape
            )
            leaves[place] = (deviation * draw).astype(old.dtype)
        others = self.init(own_key, trees.zeros(self._wiring.observation.shapes(1))).unpack()
        return pack(others | {_LAYER: dict(zip(self._wiring.names, leaves, strict=True))})

    def own_params(self, params: Tree) -> Tree:
        """The user's part of `params`, as the user gave it."""
        layer = unpacked(params)[_LAYER]
        leaves = [layer[name] for name in self._wiring.names]
        return jax.tree.unflatten(self._wiring.params.structure, leaves)

    def inputs(self, params: Tree, observation: Tree) -> Tree:
        """Floats [B, ...]: what the user's network reads of `observation` [B, ...]."""
        one_step = jax.tree.map(lambda x: x[None], observation)
        return self._apply(self._inputs, params, one_step, units.of(params))

    def initial_memory(self, batch_size: int) -> Tree:
        return trees.zeros(self._wiring.memory.shapes(batch_size))

    def layers(self, params: Tree, *inputs: Tree) -> Layers:
        places = {name: place for place, name in enumerate(trees.named_leaves(params))}
        moved = [places[f"{_LAYER}/{name}"] for name in self._wiring.names]
        own = self._wiring.layers
        policy_head = frozenset(moved[place] for place in own.policy_head)
        other_heads = frozenset(moved[place] for place in own.other_heads)
        other_heads |= {place for name, place in places.items() if name.startswith("head_")}
        first = tuple(
            FirstLayer(moved[weights], None if bias is None else moved[bias], is_transposed)
            for weights, bias, is_transposed in own.first
        )
        return Layers(policy_head, other_heads, first)

    def _outputs(
        self, inputs: Tree, first: Array, memory: Tree
    ) -> tuple[dict[str, Array], Array | None, Tree]:
        outputs, after = self._unroll(inputs, first, memory)
        per_state, per_action, _ = self.linear_shapes
        for name in per_action if self._settings.dueling else ():
            outputs[name] = self._dueling(outputs[name], outputs[f"{name}_shared"])
        shapes = per_state | per_action
        heads = {name: outputs[name].reshape(-1, *shape) for name, shape in shapes.items()}
        return heads, outputs.get(_CELL), after

    def _policy_output(self, inputs: Tree, first: Array, memory: Tree) -> tuple[Array, Tree]:
        outputs, after = self._unroll(inputs, first, memory)
        return outputs["logits"], after

    def _unroll(self, inputs: Tree, first: Array, memory: Tree) -> tuple[dict[str, Array], Tree]:
        """The outputs [T * B, size], and the last memory. Call it inside `hk.transform`."""
        wiring = self._wiring
        with hk.name_scope(_LAYER):
            pairs = zip(wiring.names, wiring.params.leaves, strict=True)
            leaves = [hk.get_parameter(name, x.shape, x.dtype, jnp.zeros) for name, x in pairs]
        params = jax.tree.unflatten(wiring.params.structure, leaves)
        if not wiring.memory.leaves:
            return self._call(params, inputs, None)
        core = _Core(lambda x, memory: self._call(params, x, memory), self.initial_memory)
        return torso.unroll(core, inputs, first, memory)

    def _call(self, params: Tree, inputs: Tree, memory: Tree) -> tuple[dict[str, Array], Tree]:
        """The outputs [N, size] and the next memory, from one step's `inputs` [N, ...]."""
        count = len(jax.tree.leaves(inputs)[0])
        with blaming("your network"):
            if memory is None:
                outputs, after = self._wiring.apply(params, inputs), None
            else:
                outputs, after = self._wiring.apply(params, inputs, memory)
        if trees.layout(after) != trees.layout(memory):
            raise InputError("your network's next memory must have the shapes of its last")
        sizes = output_sizes(self, self._settings.dueling)
        if not isinstance(outputs, Mapping) or outputs.keys() != sizes.keys():
            given = list(outputs) if isinstance(outputs, Mapping) else type(outputs).__name__
            raise InputError(
                f"your network must give a dictionary with the keys of coach.output_sizes, "
                f"{list(sizes)}, and gave {given}"
            )
        for name, size in sizes.items():
            if (shape := jnp.shape(outputs[name])) != (count, size):
                raise InputError(
                    f"your network's output {name!r} must be [N, {size}], and for N = {count} it "
                    f"is {list(shape)}"
                )
        return {name: x.astype(float) for name, x in outputs.items()}, after


class _Core(NamedTuple):
    """What `torso.unroll` takes."""

    step: Callable[[Tree, Tree], tuple[Tree, Tree]]
    initial_state: Callable[[int], Tree]

    def __call__(self, x: Tree, memory: Tree) -> tuple[Tree, Tree]:
        return self.step(x, memory)


def without_cell(outputs: Mapping[str, Any]) -> dict[str, Any]:
    """Those that are heads. Further layers read the other."""
    return {name: x for name, x in outputs.items() if name != _CELL}
