"""Random network distillation (Burda et al. 2019): what is hard to predict is new."""

import math
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.typing import ArrayLike

from disco._src.core.types import Array, Tree
from disco._src.maths.linear import product
from disco._src.maths.statistics import masked_mean

# A rule's state is made before any observation is seen, so larger ones are folded to this size.
MAX_INPUTS, _HIDDEN, _FEATURES = 256, 64, 32
_CLIP = 5.0  # In standard deviations.
_ADAM = optax.scale_by_adam()


class Novelty(NamedTuple):
    """A network that learns to give the outputs of a fixed random one."""

    predictor: Tree
    optimizer_state: Tree
    mean: Array  # [I]: of all inputs so far.
    variance: Array  # [I]
    batches: Array  # []

    @classmethod
    def untrained(cls) -> Self:
        predictor, zeros = _random_network(seed=0), jnp.zeros(MAX_INPUTS)
        return cls(predictor, _ADAM.init(predictor), zeros, zeros, jnp.zeros(()))

    def measure(self, observation: Tree, valid: Array, rate: ArrayLike) -> tuple[Array, Self]:
        """The error [T, B] on `observation` [T, B, ...], and the state after a step on it."""
        x, seen = folded(observation), valid.reshape(-1, 1)
        width, share = x.shape[1], 1 / (self.batches + 1)
        old_mean, old_variance = self.mean[:width], self.variance[:width]
        # About the first row and then the batch's own mean, so that an offset costs no digits.
        batch_mean = x[0] + masked_mean(x - x[0], seen, 0)
        gap = batch_mean - old_mean
        mean = old_mean + share * gap
        spread = masked_mean((x - batch_mean) ** 2, seen, 0) + (1 - share) * gap**2
        variance = old_variance + share * (spread - old_variance)
        floor = jnp.clip(1e-4 * variance.max(), 1e-37, 1e-8)  # Tiny inputs must not drown in it.
        x = jnp.clip((x - mean) * jax.lax.rsqrt(jnp.abs(variance) + floor), -_CLIP, _CLIP)
        wanted = _apply(_random_network(seed=1), x)

        def loss(predictor: Tree) -> tuple[Array, Array]:
            error = jnp.mean((_apply(predictor, x) - wanted) ** 2, -1).reshape(valid.shape)
            return masked_mean(error, valid), error

        gradient, error = jax.grad(loss, has_aux=True)(self.predictor)
        step, optimizer_state = _ADAM.update(gradient, self.optimizer_state)
        return error, self._replace(
            predictor=optax.tree.add_scale(self.predictor, -jnp.asarray(rate), step),
            optimizer_state=optimizer_state,
            mean=self.mean.at[:width].set(mean),
            variance=self.variance.at[:width].set(variance),
            batches=self.batches + 1,
        )


def folded(observation: Tree) -> Array:
    """[T * B, at most I]. Numbers I apart are added up, each with a fixed random sign."""
    leaves = [x.reshape(math.prod(x.shape[:2]), -1) for x in jax.tree.leaves(observation)]
    x = jnp.concatenate([leaf.astype(float) for leaf in leaves], axis=1)
    if x.shape[1] <= MAX_INPUTS:
        return x
    x *= jax.random.rademacher(jax.random.key(0), x.shape[1:], float)
    x = jnp.pad(x, [(0, 0), (0, -x.shape[1] % MAX_INPUTS)])
    return sum(jnp.split(x, x.shape[1] // MAX_INPUTS, axis=1), jnp.zeros(()))


def _random_network(seed: int) -> dict[str, Array]:
    shapes = {"w_in": (MAX_INPUTS, _HIDDEN), "b": (_HIDDEN,), "w_out": (_HIDDEN, _FEATURES)}
    rng = np.random.default_rng(seed)
    return {
        name: jnp.asarray(rng.normal(size=x) / math.sqrt(_HIDDEN)) for name, x in shapes.items()
    }


def _apply(network: Tree, x: Array) -> Array:
    """[N, F], from `x` [N, at most I]."""
    width = x.shape[1]
    hidden = product(x, network["w_in"][:width]) * math.sqrt(_HIDDEN / width) + network["b"]
    return product(jax.nn.relu(hidden), network["w_out"])
