"""Running statistics of observations and rewards.

They lie among the network's parameters, so whatever copies or saves an agent takes them along.
No gradient reaches them, and they are written anew after each rollout's updates.
"""

import dataclasses

import haiku as hk
import jax
import jax.numpy as jnp
import optax

from disco._src.core.packing import Packed, packed_like, unpacked
from disco._src.core.types import Array, Rollout, Tree
from disco._src.maths.statistics import masked_mean
from disco._src.networks import reward_offset
from disco._src.networks.units import Units, as_floats, corrected, extreme_reward_unit
from disco._src.networks.units import of as units_of

_LAYER, _REWARD, _OFFSET = "statistics", "reward", "reward_offset"
_LIMIT, _SOFT_LIMIT = 10.0, 3.0  # Standard deviations.


def standardized(
    observation: Tree, units: Units, wanted: bool | str, scale: bool, offset: bool
) -> Tree:
    """Floats [N, ...] in `units`, or standardised if `wanted`. Call it once in `hk.transform`.

    It also makes room for the `scale` and the `offset` of rewards, where those are kept.
    """
    raw, structure = jax.tree.flatten(observation)
    leaves, sizes = corrected(raw, units)
    with hk.name_scope(_LAYER):
        if scale:
            _statistics(_REWARD, ())
        if offset:
            _statistics(_OFFSET, (2,))  # The rewards' statistics, beside an `Offset`.
        for number, x in enumerate(raw if wanted else ()):
            count, mean, variance = _statistics(f"observation_{number}", x.shape[1:])
            unit = jnp.minimum(sizes[number], 1)  # Or the floor would drown a tiny variance.
            z = (x - mean) / unit * jax.lax.rsqrt(variance / unit / unit + 1e-8)
            if wanted == "soft":
                z /= 1 + abs(z) / _SOFT_LIMIT
            leaves[number] = jnp.where(count > 0, jnp.clip(z, -_LIMIT, _LIMIT), leaves[number])
    return jax.tree.unflatten(structure, leaves)


def _statistics(name: str, shape: tuple[int, ...]) -> Array:
    """[3, *shape]: the count, the mean and the variance."""
    kept = hk.get_parameter(name, (3, *shape), jnp.result_type(float), jnp.zeros)
    return jax.lax.stop_gradient(kept)


def after(params: Tree, fresh: Rollout) -> dict[str, Array] | None:
    """The statistics in `params`, with a rollout taken in. None if the network keeps none."""
    if _LAYER not in (params.shapes() if isinstance(params, Packed) else params):
        return None
    leaves = as_floats([x[:-1] for x in jax.tree.leaves(fresh.observation)], units_of(params))
    seen = {f"observation_{i}": x for i, x in enumerate(leaves)}
    seen[_REWARD] = fresh.reward.ravel()
    kept = unpacked(params)[_LAYER]
    valid = fresh.valid.ravel()
    new = {name: _merged(kept[name], x, valid) for name, x in seen.items() if name in kept}
    if _OFFSET in kept:
        old, offset = kept[_OFFSET].T
        moments = _merged(old, seen[_REWARD], valid)
        offset = reward_offset.after(offset, old[0], moments[2], fresh)
        new[_OFFSET] = jnp.stack([moments, offset], axis=1)
    return new


def _merged(old: Array, x: Array, valid: Array) -> Array:
    """[3, ...], with the rows of `x` [N, ...] where `valid` [N] holds (Chan et al. 1979)."""
    (count, mean, variance), mask = old, valid.reshape(-1, *[1] * (x.ndim - 1))
    new_mean = masked_mean(x, mask, axis=0)
    new_variance, gap = masked_mean((x - new_mean) ** 2, mask, axis=0), new_mean - mean
    share = valid.sum() / jnp.maximum(count + valid.sum(), 1)
    variance += share * (new_variance - variance + (1 - share) * gap**2)
    return jnp.stack([count + valid.sum(), mean + share * gap, variance])


def sparing(optimizer: optax.GradientTransformation) -> optax.GradientTransformation:
    """`optimizer`, with no step for the statistics. Weight decay would move a large mean far."""

    def update(gradient: Tree, state: Tree, params: Tree = None) -> tuple[Tree, Tree]:
        step, state = optimizer.update(gradient, state, params)
        layers = step.shapes() if isinstance(step, Packed) else step
        if _LAYER not in layers:
            return step, state
        if not isinstance(step, Packed):
            return step | {_LAYER: optax.tree.zeros_like(step[_LAYER])}, state
        sizes = {name: sum(x.size for x in layer.values()) for name, layer in layers.items()}
        start = sum(size for name, size in sizes.items() if name < _LAYER)  # JAX sorts the names.
        place = jnp.arange(len(step.vector)) - start
        is_kept = (place >= 0) & (place < sizes[_LAYER])
        return dataclasses.replace(step, vector=jnp.where(is_kept, 0, step.vector)), state

    return optax.GradientTransformation(optimizer.init, update)


def holding(params: Tree, statistics: dict[str, Array] | None) -> Tree:
    if params is None or statistics is None:
        return params
    return packed_like(params, unpacked(params) | {_LAYER: statistics})


def reward(raw: Array, statistics: dict[str, Array] | None, units: Units | None = None) -> Array:
    """Less their offset, and over their root mean square, where those are kept."""
    statistics = statistics or {}
    offset = reward_offset.of(statistics[_OFFSET][:, 1]) if _OFFSET in statistics else 0.0
    if _REWARD not in statistics:
        return raw - offset
    _, mean, variance = statistics[_REWARD]
    raw, mean = raw - offset, mean - offset
    unit = extreme_reward_unit(units or {})
    return raw / unit * jax.lax.rsqrt((mean / unit) ** 2 + variance / unit / unit + 1e-20)
