"""A PyTorch module as a function that JAX can compile and differentiate.

JAX holds the parameters, and calls back to a private copy of the module for each forward and
backward pass. So the rule, the optimiser and replay are the same code as for any other network.
"""

import copy
import threading
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch

from disco._src.core.errors import InputError
from disco._src.core.layers import FirstLayer, Layers
from disco._src.core.types import Array, Tree
from disco._src.own_loop.network import without_cell
from disco._src.runtime import cpu


class TorchFunction:
    """`module(observation, *memory)` as `function(params, observation, *memory)`."""

    def __init__(self, module: torch.nn.Module):
        self._module = copy.deepcopy(module).eval()
        learned = {name: x for name, x in self._module.named_parameters() if x.requires_grad}
        if not learned:
            raise InputError("your network has no parameter that requires a gradient")
        self._names = sorted(learned)  # As JAX orders a dictionary's leaves.
        self._weights = [learned[name] for name in self._names]
        self._lock = threading.Lock()  # XLA may call back from several threads at once.

    def params(self) -> dict[str, np.ndarray]:
        return dict(zip(self._names, map(_as_array, self._weights), strict=True))

    def state_dict(self, params: Mapping[str, Array]) -> dict[str, torch.Tensor]:
        params = jax.device_get(params)  # Before the lock, which an unfinished update needs.
        with self._lock:
            self._load(params)
            return copy.deepcopy(self._module.state_dict())

    def __call__(self, params: Tree, observation: Tree, *memory: Tree) -> Tree:
        with self._lock, torch.no_grad():
            blank = self._module(*self._zeros((observation, *memory)))
        shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, jnp.float32), blank)

        @jax.custom_vjp
        def call(*arguments: Tree) -> Tree:
            return _call_back(self._forward, shapes, arguments)

        def backward(arguments: Tree, by_outputs: Tree) -> Tree:
            params, _, memory = arguments
            like = jax.eval_shape(lambda: (params, memory))
            by_params, by_memory = _call_back(self._backward, like, (*arguments, by_outputs))
            return by_params, None, by_memory

        call.defvjp(lambda *arguments: (call(*arguments), arguments), backward)
        return call(params, observation, memory)

    def layers(self, observation: Tree, memory: Tree) -> Layers:
        """As `find_layers`, by PyTorch's own graph. The arguments are shapes [N, ...]."""
        linear = [x for x in self._module.modules() if isinstance(x, torch.nn.Linear)]
        read: list[tuple[torch.nn.Linear, torch.Tensor]] = []
        hooks = [x.register_forward_pre_hook(lambda x, its: read.append((x, *its))) for x in linear]
        observation, memory = self._zeros((observation, memory))
        state = [x.requires_grad_() for x in jax.tree.leaves(memory)]
        with torch.enable_grad():
            outputs = self._module(observation, memory)[0] if state else self._module(observation)
        for hook in hooks:
            hook.remove()

        sources = [*self._weights, *state]
        places = {id(x): place for place, x in enumerate(self._weights)}
        matrices = {place for place, x in enumerate(self._weights) if x.ndim > 1}
        dense = {place for place in matrices if self._weights[place].ndim == 2}
        deep = dense | set(range(len(self._weights), len(sources)))
        of_linear = {places.get(id(x)) for layer in linear for x in (layer.weight, layer.bias)}
        before = [(layer, _reached([x], sources)) for layer, x in read]
        hidden = set[int]().union(*(reached for _, reached in before))

        def head(tensors: list[torch.Tensor]) -> frozenset[int]:
            last = _reached(tensors, self._weights) - hidden
            return frozenset(() if last & matrices - of_linear else last & of_linear)

        first = {
            FirstLayer(places[id(layer.weight)], places.get(id(layer.bias)), is_transposed=True)
            for layer, reached in before
            if places.get(id(layer.weight)) in hidden and not reached & deep
        }
        heads = without_cell(outputs)
        policy_head = head([heads.pop("logits")])
        return Layers(policy_head, head(list(heads.values())), tuple(sorted(first)))

    def _forward(self, params: Tree, observation: Tree, memory: Tree) -> Tree:
        with self._lock, torch.no_grad():
            self._load(params)
            return jax.tree.map(_as_array, self._module(*self._tensors((observation, *memory))))

    def _backward(self, params: Tree, observation: Tree, memory: Tree, by_outputs: Tree) -> Tree:
        """It computes the forward pass again, since a compiled program cannot hold its graph."""
        with self._lock, torch.inference_mode(False), torch.enable_grad():
            self._load(params)
            memory = jax.tree.map(torch.Tensor.requires_grad_, self._tensors(memory))
            outputs = jax.tree.leaves(self._module(self._tensors(observation), *memory))
            pairs = zip(outputs, self._tensors(jax.tree.leaves(by_outputs)), strict=True)
            live, by_live = zip(*((x, by) for x, by in pairs if x.requires_grad), strict=True)
            sources = [*self._weights, *jax.tree.leaves(memory)]
            found = torch.autograd.grad(live, sources, by_live, materialize_grads=True)
        return jax.tree.unflatten(jax.tree.structure((params, memory)), map(_as_array, found))

    def _load(self, params: Mapping[str, Any]) -> None:
        for name, weights in zip(self._names, self._weights, strict=True):
            weights.data.copy_(torch.from_numpy(np.array(params[name])))

    def _tensors(self, tree: Tree) -> Tree:
        """Copies, since XLA reuses its buffers."""
        return jax.tree.map(lambda x: torch.from_numpy(np.array(x)).to(self._weights[0]), tree)

    def _zeros(self, shapes: Tree) -> Tree:
        return jax.tree.map(lambda x: self._weights[0].new_zeros(x.shape), shapes)


def _as_array(x: torch.Tensor) -> np.ndarray:
    return x.detach().to("cpu", torch.float32, copy=True).numpy()


def _reached(tensors: list[torch.Tensor], sources: list[torch.Tensor]) -> set[int]:
    """The places of the `sources` that any of `tensors` is computed from."""
    if not (live := [x for x in tensors if x.requires_grad]):
        return set()
    ones = list(map(torch.ones_like, live))
    found = torch.autograd.grad(live, sources, ones, retain_graph=True, allow_unused=True)
    return {place for place, gradient in enumerate(found) if gradient is not None}


def _call_back(function: Callable[..., Tree], shapes: Tree, arguments: Tree) -> Tree:
    if not cpu.in_use():
        return jax.pure_callback(function, shapes, *arguments, vmap_method="sequential")
    from jax.experimental.buffer_callback import buffer_callback

    def in_place(context: object, buffers: Tree, *arguments: Tree) -> None:
        results = function(*jax.tree.map(np.asarray, arguments))
        jax.tree.map(lambda buffer, x: np.copyto(np.asarray(buffer), x), buffers, results)

    # pure_callback makes a device array of each argument, which takes longer than a small pass.
    return buffer_callback(in_place, shapes, vmap_method="sequential")(*arguments)
