"""What a network needs for actions that are not discrete. Call these inside `hk.transform`."""

import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np

from disco._src.core.spaces import ActionSpace, Box, MultiDiscrete
from disco._src.core.types import Array

_MAX_LOG_STD = 2.0


def gaussian_logits(head: Array, box: Box, initial_std: float, min_std: float) -> Array:
    """[N, 2D]: means and log deviations, from a `head` that gives both, or [N, D] the means."""
    mean, change = jnp.split(head, [size := len(box.low)], axis=-1)
    with hk.name_scope("policy"):
        shared = hk.get_parameter("log_std", (size,), mean.dtype, jnp.zeros)
    change = shared + change if change.size else jnp.broadcast_to(shared, mean.shape)
    # A floor that is added keeps its gradient, where one that clips would trap the deviation.
    above_floor = jnp.maximum(initial_std - min_std, 0) * jnp.exp(jnp.minimum(change, _MAX_LOG_STD))
    return jnp.concatenate([mean, jnp.log(min_std + above_floor)], axis=-1)


def as_features(action: Array, space: ActionSpace) -> Array:
    """[..., F]: an action as a layer's input."""
    if isinstance(space, Box):
        return (action - space.centre) / space.scale
    if isinstance(space, MultiDiscrete):
        part = np.repeat(np.arange(len(space.sizes)), space.sizes)
        choice = np.concatenate([*map(np.arange, space.sizes)])
        return (action[..., part] == choice).astype(float)
    return jax.nn.one_hot(action, space.size)
