"""Corrects observations and rewards whose units are far from those that rules are tuned for.

A feature is judged in the first rollout in which it varies, and rewards in the first that has one.
What is ordinary then passes exactly as it is. Anything else is brought to a size of 1, by a map
that later only widens, so that what has been learned stays valid.

The state lies beside the packed parameters, so whatever copies or saves an agent takes it along.
A state of zeros, or none, corrects nothing, and never will.
"""

import math
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from disco._src.core.packing import beside_of
from disco._src.core.types import Array, Rollout, Tree
from disco._src.maths.statistics import masked_mean
from disco._src.networks.images import is_image
from disco._src.runtime import cpu

LAYER = "units"
# "observation" is [4, F]: each feature's verdict, unit, shift, and origin, which is taken from
# integers before they become floats. "reward" is [2]: a verdict and a unit.
Units: TypeAlias = dict[str, Array]

_OPEN, _ORDINARY, _CORRECTED = 1.0, 2.0, 3.0  # The verdicts.
_HEADROOM = 4.0  # A unit widens to keep what it corrects within this.

# The ordinary range of observations. A feature's spread is its farthest distance from its mean.
_LARGEST, _LEAST_SPREAD = 20.0, 0.003
_FAINT = 1 / 32  # Some feature of an array has more spread than this.
_WIDEST_GAP, _GAP_IN_SPREADS = 1.0, 1.5  # Between 0 and a feature's values. One bound is enough.
_WIDEST_JOINT_GAP = 3.0  # The length of the vector of an array's gaps.
_ROUNDING = 4 * 2.0**-23  # A spread of this fraction of a feature's size is none.
_EXACT_INTEGERS = 2**20  # Beyond, float32 cannot hold their mean to a fraction of 1.
_LAST_AGE = 0.5  # Later, an agent has no time to learn an ordinary feature again in a new unit.

# The ordinary range of a rollout's largest reward, and of its root mean square.
_LEAST_REWARD, _LARGEST_REWARD, _LARGEST_TYPICAL_REWARD = 0.02, 100.0, 12.0
_LEAST_COST = 2e-4  # Small costs often come with an ordinary prize that is yet to be found.
_LARGEST_LATER_REWARD = 2000.0
_PENALTY = 1000.0  # A cost of so many times all ordinary rewards forbids a move, and is no unit.
_WIDEST_FACTOR = 100.0  # A larger `reward_scale`, or its inverse, is a change of unit.
_SQUARABLE = 1e-7, 1e15  # Rewards whose root mean square float32 can take, above a small floor.


class _Seen(NamedTuple):
    """[F]: of each feature, in one rollout."""

    low: Array
    mean: Array
    high: Array


def fresh(observation: Tree | None) -> dict[str, Units]:
    """The layer of an agent that has seen nothing. `observation` is [B, ...], or None to leave."""
    units = {"reward": jnp.array([_OPEN, 1.0])}
    if count := sum(math.prod(_features(x)) for x in jax.tree.leaves(observation)):
        units["observation"] = jnp.tile(jnp.array([[_OPEN], [1.0], [0.0], [0.0]]), count)
    return {LAYER: units}


def of(params: Tree) -> Units:
    """Those that `params`, packed or by layer, hold. Empty if they hold none."""
    layers = params if isinstance(params, dict) else beside_of(params)
    return jax.lax.stop_gradient((layers or {}).get(LAYER, {}))


def corrected(leaves: list[Array], units: Units) -> tuple[list[Array], list[Any]]:
    """An observation's `leaves` of floats [N, ...] as the network reads them, and their units."""
    if "observation" not in units:
        return list(leaves), [1.0] * len(leaves)
    verdict, unit, shift, _ = units["observation"]
    verdict = jnp.round(verdict)  # A moving average of parameters rounds it.
    unit = jnp.where(verdict == _CORRECTED, unit, 1)
    # A value that no rollout has shown yet must not swamp the rest.
    limit = jnp.where((verdict == _OPEN) | (verdict == _CORRECTED), _LARGEST, jnp.inf)
    shifts, sizes, limits = (_by_leaf(x, leaves) for x in (shift, unit, limit))
    parts = zip(leaves, shifts, sizes, limits, strict=True)
    return [_correct(*part) for part in parts], sizes


def _correct(x: Array, *by_feature: Array) -> Array:
    """`x` [N, ...], by its features' shifts, units and limits."""

    def correct(x: Array, shift: Array, unit: Array, most: Array) -> Array:
        return jnp.clip((x - shift) / unit, -most, most)

    if not (cpu.in_use() and is_image(x.shape[1:]) and x.shape[-1] > 1):
        return correct(x, *by_feature)
    # A loop over a few channels is not vectorised, and one over a whole image is.
    for_each_pixel = cpu.unfused(
        lambda *parts: [jnp.tile(y, math.prod(x.shape[1:3])) for y in parts]
    )
    return cpu.unfused(correct)(x.reshape(len(x), -1), *for_each_pixel(*by_feature)).reshape(
        x.shape
    )


def reward_unit(units: Units, reward_scale: ArrayLike = 1.0) -> Array:
    """[]: what rewards are divided by. It is 1 where `reward_scale` [] changes their unit."""
    if "reward" not in units:
        return jnp.ones(())
    verdict, unit = units["reward"]
    is_factor = jnp.maximum(reward_scale, 1 / reward_scale) <= _WIDEST_FACTOR
    scaled = unit * reward_scale
    does_the_job = (reward_scale != 1) & (scaled >= _LEAST_REWARD) & (scaled <= _LARGEST_REWARD)
    return jnp.where((verdict == _CORRECTED) & is_factor & ~does_the_job, unit, 1)


def extreme_reward_unit(units: Units) -> Array:
    """[]: as `reward_unit`, for what normalises rewards itself, and so seldom needs it."""
    unit = reward_unit(units)
    least, most = _SQUARABLE
    return jnp.where((unit < least) | (unit > most), unit, 1)


def after(params: Tree, rollout: Rollout, age: ArrayLike = 0.0) -> dict[str, Units] | None:
    """The layer beside packed `params`, with a `rollout` taken in. `age` [] runs from 0 to 1."""
    if not (units := of(params)):
        return None
    new = {"reward": _judge_rewards(units["reward"], rollout)}
    if "observation" in units:
        valid = jnp.concatenate([rollout.valid, rollout.valid[-1:]]).ravel()
        placed = _with_origins(units["observation"], rollout.observation)
        leaves = jax.tree.leaves(as_floats(rollout.observation, {"observation": placed}))
        seen = _Seen(*map(jnp.concatenate, zip(*(_summary(x, valid) for x in leaves), strict=True)))
        judged = _judge_features(placed, seen, leaves, age)
        new["observation"] = jnp.where(valid.any(), judged, units["observation"])
    return {LAYER: new}


def as_floats(observation: Tree, units: Units) -> Tree:
    """[T * B, ...], from `observation` [T, B, ...]. uint8 is taken for pixels, and scaled."""
    leaves, structure = jax.tree.flatten(observation)
    leaves = [jax.lax.collapse(jnp.asarray(x), 0, 2) for x in leaves]
    if "observation" in units:
        pairs = zip(leaves, _by_leaf(units["observation"][3], leaves), strict=True)
        leaves = [x - origin.astype(x.dtype) if _is_wide(x) else x for x, origin in pairs]
    floats = [x / 255 if x.dtype == jnp.uint8 else x.astype(float) for x in leaves]
    return jax.tree.unflatten(structure, floats)


def _is_wide(x: Array) -> bool:
    """Whether it holds integers that a float may round."""
    return x.dtype in (jnp.int32, jnp.int64)


def _with_origins(state: Array, observation: Tree) -> Array:
    """`state` [4, F], with its first value for the origin of each huge integer yet unjudged."""
    leaves = [x[0, :1] for x in jax.tree.leaves(observation)]
    if not any(map(_is_wide, leaves)):
        return state
    firsts = [x.ravel()[: math.prod(_features(x))].astype(float) * _is_wide(x) for x in leaves]
    first = jnp.concatenate(firsts)
    verdict, _, _, origin = state
    is_new = (verdict == _OPEN) & (origin == 0) & (abs(first) > _EXACT_INTEGERS)
    return state.at[3].set(jnp.where(is_new, first, origin))


def _judge_features(old: Array, seen: _Seen, leaves: list[Array], age: ArrayLike) -> Array:
    """[4, F], as `old` is."""
    verdict, unit, shift, origin = old
    is_open = verdict == _OPEN
    is_ordinary = verdict == _ORDINARY
    size = jnp.maximum(-seen.low, seen.high)
    spread = jnp.maximum(seen.high - seen.mean, seen.mean - seen.low)
    varies = spread > _ROUNDING * size
    gap = jnp.maximum(seen.low, -seen.high)

    is_far = gap > jnp.maximum(_WIDEST_GAP, _GAP_IN_SPREADS * spread)
    is_odd = (size > _LARGEST) | (varies & (is_far | (spread < _LEAST_SPREAD)))
    # An array's features mostly share their units, so one that is odd speaks for the unjudged.
    squared_gaps = jnp.where(varies, jnp.maximum(gap, 0) ** 2, 0)
    signs = is_odd | (verdict == _CORRECTED), is_ordinary, varies, spread >= _FAINT, squared_gaps
    odd, ordinary, varying, vivid, squared_gap = _sum_by_leaf(jnp.stack(signs), leaves)
    is_faint = (varying > 0) & (vivid == 0)
    is_odd |= (ordinary == 0) & ((odd > 0) | is_faint | (squared_gap > _WIDEST_JOINT_GAP**2))

    has_grown = is_ordinary & varies & (abs(seen.mean) > _LARGEST) & jnp.less(age, _LAST_AGE)
    is_moved = (is_open & (is_odd | (shift != 0))) | has_grown
    shift = jnp.where(is_moved, seen.mean, shift)
    reach = jnp.maximum(seen.high - shift, shift - seen.low)
    unit = jnp.where(verdict == _CORRECTED, jnp.maximum(unit, reach / _HEADROOM), unit)
    unit = jnp.where(is_moved & varies, spread, unit)
    verdict = jnp.where(is_open & varies, _ORDINARY, verdict)
    return jnp.stack([jnp.where(is_moved & varies, _CORRECTED, verdict), unit, shift, origin])


def _judge_rewards(old: Array, rollout: Rollout) -> Array:
    """[2], as `old` is. A shift would change which policy is best."""
    verdict, unit = old
    reward = jnp.where(rollout.valid, rollout.reward, 0)
    size = abs(reward).max()
    typical = jnp.sqrt(masked_mean(reward**2, rollout.valid))
    is_small = (size > 0) & (size < jnp.where(reward.max() > 0, _LEAST_REWARD, _LEAST_COST))
    is_large = (size > _LARGEST_REWARD) | (typical > _LARGEST_TYPICAL_REWARD)
    is_mild = abs(reward) <= _LARGEST_REWARD
    mild = abs(reward * is_mild).max()
    are_penalties = (mild >= _LEAST_REWARD) & (is_mild | (reward < -_PENALTY * mild)).all()
    is_large &= is_mild.all() | ~are_penalties
    is_odd = (verdict == _OPEN) & (is_small | is_large)
    is_odd |= (verdict == _ORDINARY) & (reward.max() > _LARGEST_LATER_REWARD)
    unit = jnp.where(verdict == _CORRECTED, jnp.maximum(unit, size / _HEADROOM), unit)
    verdict = jnp.where((verdict == _OPEN) & (size >= _LEAST_REWARD), _ORDINARY, verdict)
    return jnp.where(is_odd, jnp.stack([_CORRECTED, size]), jnp.stack([verdict, unit]))


def _summary(x: Array, valid: Array) -> _Seen:
    """Of the rows of `x` [N, ...] where `valid` [N] holds."""
    rows = x.reshape(len(x), -1)  # An image's pixels come after, which is several times faster.
    origin = rows[jnp.argmax(valid)]
    # About one of the rows, or a sum would round a small spread away. Padding counts as that row.
    change = jnp.where(valid[:, None], rows - origin, 0)
    columns = change.min(0), change.sum(0) / jnp.maximum(valid.sum(), 1), change.max(0)
    shape = x.shape[1] * x.shape[2] if is_image(x.shape[1:]) else 1, math.prod(_features(x))
    low, mean, high = ((origin + column).reshape(shape) for column in columns)
    return _Seen(low.min(0), mean[0] + (mean - mean[0]).mean(0), high.max(0))


def _features(x: Array) -> tuple[int, ...]:
    """The shape of the features of `x` [N, ...]. An image has one a channel, for all its pixels."""
    return x.shape[-1:] if is_image(x.shape[1:]) else x.shape[1:]


def _by_leaf(vector: Array, leaves: list[Array]) -> list[Array]:
    """`vector` [F] in parts that broadcast to `leaves` [N, ...]."""
    shapes = [_features(x) for x in leaves]
    parts = jax.lax.split(vector, [math.prod(shape) for shape in shapes])
    return [part.reshape(shape) for part, shape in zip(parts, shapes, strict=True)]


def _sum_by_leaf(x: Array, leaves: list[Array]) -> Array:
    """[K, F]: in each feature's place, the sum of `x` [K, F] over the features of its leaf."""
    parts = jax.lax.split(x, [math.prod(_features(leaf)) for leaf in leaves], axis=1)
    sums = [jnp.broadcast_to(part.sum(1, keepdims=True), part.shape) for part in parts]
    return jnp.concatenate(sums, axis=1)
