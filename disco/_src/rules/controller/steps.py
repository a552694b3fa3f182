"""What a controller does to the optimiser's step, layer by layer."""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import optax

from disco._src.core.errors import InputError
from disco._src.core.layers import FirstLayer, Layers
from disco._src.core.types import Array, Tree

MAX_WHITENED_INPUTS = 64  # The cost grows with their cube.


class Shaping(NamedTuple):
    """Each is [] or None, and ControllerSettings says what it does."""

    policy_step: Array | None
    value_step: Array | None
    shrinkage: Array | None
    whitening: Array | None
    history_step: Array | None = None

    @classmethod
    def of(cls, source: Any) -> Self:
        """From settings or coefficients."""
        values = cls(*(getattr(source, name) for name in cls._fields))
        return jax.tree.map(lambda x: jnp.asarray(x, float), values)


def shaped(
    step: Tree, params: Tree, step_size: Array, shaping: Shaping, find_layers: Callable[[], Layers]
) -> Tree:
    """`step` is a tree like `params`."""
    if not jax.tree.leaves(shaping):
        return optax.tree.scale(step_size, step)
    layers = find_layers()
    _check_heads(layers, shaping)
    leaves, structure = jax.tree.flatten(step)
    if shaping.whitening is not None:
        for layer in layers.first:
            for place, x in _whitened_layer(leaves, layer, shaping.whitening).items():
                leaves[place] = x

    def of_leaf(place: int, x: Array, weights: Array) -> Array:
        if place in layers.policy_head | layers.other_heads:
            factor = shaping.policy_step if place in layers.policy_head else shaping.value_step
            return x if factor is None else optax.tree.scale(factor, x)
        if place in layers.history and shaping.history_step is not None:
            x *= shaping.history_step
        return x if shaping.shrinkage is None else _shrunk(x, weights, shaping.shrinkage)

    leaves = list(map(of_leaf, range(len(leaves)), leaves, jax.tree.leaves(params)))
    return optax.tree.scale(step_size, jax.tree.unflatten(structure, leaves))


def _check_heads(layers: Layers, shaping: Shaping) -> None:
    if not (layers.policy_head and layers.other_heads):
        raise InputError(
            "this rule treats a network's heads apart from its torso, and cannot find them: end "
            "each output in a linear layer that no other layer reads, with arrays of its own"
        )
    has_steps = shaping.policy_step is not None or shaping.value_step is not None
    if has_steps and layers.policy_head & layers.other_heads:
        raise InputError(
            "this rule gives the policy's head another step than the other heads, and one layer "
            "makes both: give the logits a last layer of their own"
        )


def _whitened_layer(steps: list[Array], layer: FirstLayer, strength: Array) -> dict[int, Array]:
    """The new steps of its weights and bias, by place. A wide layer has none."""
    matrix = steps[layer.weights].T if layer.is_transposed else steps[layer.weights]
    if len(matrix) > MAX_WHITENED_INPUTS:
        return {}
    biases = [x for x in [layer.bias] if x is not None and steps[x].size == matrix.shape[1]]
    rows = [matrix, *(steps[place].reshape(1, -1) for place in biases)]
    joined = _whitened(jnp.concatenate(rows), strength)
    matrix = joined[: len(matrix)]
    new = {place: joined[-1].reshape(steps[place].shape) for place in biases}
    return new | {layer.weights: matrix.T if layer.is_transposed else matrix}


def _whitened(step: Array, strength: Array) -> Array:
    """[I, O]: as long as `step`, in which a direction with a fraction p of the energy is divided
    by 1 + `strength` p.
    """
    size = _root_mean_square(step)
    unit = step / size
    gram = jnp.eye(len(step)) + strength * (unit @ unit.T) / step.size
    damped = jax.scipy.linalg.cho_solve((jnp.linalg.cholesky(gram), True), unit)
    return damped * size / _root_mean_square(damped)


def _shrunk(step: Array, weights: Array, shrinkage: Array) -> Array:
    """The step's own size stands for the learning rate, so that this suits any optimiser."""
    if weights.ndim < 2:  # Biases and gains.
        return step
    return step - jnp.minimum(shrinkage * _root_mean_square(step), 1) * weights


def _root_mean_square(x: Array) -> Array:
    """[]: never 0, where its derivative is infinite."""
    return jnp.sqrt(jnp.mean(x**2) + 1e-20)
