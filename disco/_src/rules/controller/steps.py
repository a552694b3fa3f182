"""What a controller does to the optimiser's step, layer by layer."""

from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import optax

from disco._src.core.types import Array, Tree

_FIRST_LAYERS, _POLICY_HEAD, _HEADS = ("torso_0", "policy_torso_0"), "head_logits", "head_"
_MAX_WHITENED_INPUTS = 64  # The cost grows with their cube.


class Shaping(NamedTuple):
    """Each is [] or None, and ControllerSettings says what it does."""

    policy_step: Array | None
    value_step: Array | None
    shrinkage: Array | None
    whitening: Array | None

    @classmethod
    def of(cls, source: Any) -> Self:
        """From settings or coefficients."""
        values = cls(*(getattr(source, name) for name in cls._fields))
        return jax.tree.map(lambda x: jnp.asarray(x, float), values)


def shaped(step: Tree, params: Tree, step_size: Array, shaping: Shaping) -> Tree:
    """`step` and `params` are by layer."""

    def of_layer(name: str, x: Tree) -> Tree:
        if name.startswith(_HEADS):
            factor = shaping.policy_step if name == _POLICY_HEAD else shaping.value_step
            return x if factor is None else optax.tree.scale(factor, x)
        is_narrow = name in _FIRST_LAYERS and len(x["w"]) <= _MAX_WHITENED_INPUTS
        if shaping.whitening is not None and is_narrow:
            joined = _whitened(jnp.concatenate([x["w"], x["b"][None]]), shaping.whitening)
            x = {"w": joined[:-1], "b": joined[-1]}
        if (shrinkage := shaping.shrinkage) is None:
            return x
        return jax.tree.map(lambda x, w: _shrunk(x, w, shrinkage), x, params[name])

    return optax.tree.scale(step_size, {name: of_layer(name, x) for name, x in step.items()})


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
