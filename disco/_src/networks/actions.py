"""What a network needs for actions that are not discrete. Call these inside `hk.transform`."""

import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np

from disco._src.core.spaces import ActionSpace, Box, Mixed, MultiDiscrete, box_of
from disco._src.core.types import Array

_MAX_LOG_STD = 2.0


def head_size(space: ActionSpace, state_dependent_std: bool) -> int:
    """The outputs of the policy's head. A deviation that all states share needs none."""
    box = box_of(space)
    return space.policy_size - (0 if box is None or state_dependent_std else len(box.low))


def gaussian_logits(head: Array, space: Box | Mixed, initial_std: float, min_std: float) -> Array:
    """[N, A]: any discrete parts' logits, the means and the log deviations, from `head` [N, H]."""
    size = len((space.box if isinstance(space, Mixed) else space).low)
    mean, change = jnp.split(head, [space.policy_size - size], axis=-1)
    with hk.name_scope("policy"):
        shared = hk.get_parameter("log_std", (size,), mean.dtype, jnp.zeros)
    change = shared + change if change.size else jnp.broadcast_to(shared, (len(head), size))
    # A floor that is added keeps its gradient, where one that clips would trap the deviation.
    above_floor = jnp.maximum(initial_std - min_std, 0) * jnp.exp(jnp.minimum(change, _MAX_LOG_STD))
    return jnp.concatenate([mean, jnp.log(min_std + above_floor)], axis=-1)


def as_features(action: Array, space: ActionSpace) -> Array:
    """[..., F]: an action as a layer's input."""
    if isinstance(space, Mixed):
        choices, values = space.split(action)
        features = as_features(choices, space.parts), as_features(values, space.box)
        return jnp.concatenate(features, axis=-1)
    if isinstance(space, Box):
        return (action - space.centre) / space.scale
    if isinstance(space, MultiDiscrete):
        part = np.repeat(np.arange(len(space.sizes)), space.sizes)
        choice = np.concatenate([*map(np.arange, space.sizes)])
        return (action[..., part] == choice).astype(float)
    return jax.nn.one_hot(action, space.size)
