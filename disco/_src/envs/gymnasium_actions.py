"""Gymnasium's action spaces as ours, and our actions as Gymnasium's."""

import copy
import math
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
from gymnasium import spaces

from disco._src.core.errors import InputError
from disco._src.core.spaces import ActionSpace, Box, Discrete, MultiDiscrete
from disco._src.envs import actions

Decode: TypeAlias = Callable[[np.ndarray], Any]  # It gives a new object, which a step may change.


def translate(space: Any, discretize: int | None, factored: Any) -> tuple[ActionSpace, Decode]:
    """Several discrete parts are numbered as one choice, unless `factored` or they are too many."""
    if not isinstance(factored, int | None):
        raise InputError(f"factored is True or False, not {factored!r}")
    is_box = isinstance(space, spaces.Box)
    if is_box and discretize is None and np.issubdtype(space.dtype, np.integer):
        if not space.is_bounded():
            raise InputError("its actions are whole numbers without bounds; give them bounds")
        sizes = [int(x) for x in np.ravel(space.high.astype(float) - space.low + 1)]
        return _parts(space, sizes, space.low, factored)
    if not is_box:
        actions.refuse_needless(discretize)
    if isinstance(space, spaces.MultiBinary):
        space = spaces.MultiDiscrete(np.full(space.shape, 2), np.int8)
    if isinstance(space, spaces.MultiDiscrete):
        return _parts(space, space.nvec.ravel().tolist(), space.start, factored)
    if factored:
        raise InputError("factored is for actions of several discrete parts, so leave it out")
    if isinstance(space, spaces.Discrete):
        return _listed((actions.combinations([int(space.n)])[:, 0] + space.start).tolist())
    if not is_box:
        raise InputError(
            f"its actions are a {type(space).__name__}, which is not supported; "
            "offer a Box, Discrete or MultiDiscrete through a gymnasium.ActionWrapper"
        )
    if discretize is not None:
        grid = actions.discretized(space.low, space.high, space.shape, discretize)
        return _listed(list(grid.astype(space.dtype)))

    def decode(action: np.ndarray) -> np.ndarray:
        # In float32, a bound may lie just outside the space's own.
        return action.reshape(space.shape).astype(space.dtype).clip(space.low, space.high)

    return Box(space.low, space.high), decode


def _parts(space: Any, sizes: list[int], start: Any, factored: Any) -> tuple[ActionSpace, Decode]:
    def decode(action: np.ndarray) -> np.ndarray:
        return (action.reshape(space.shape) + start).astype(space.dtype)

    if factored or (factored is None and math.prod(sizes) > actions.MAX_ACTIONS):
        return MultiDiscrete(sizes), decode
    return _listed([*map(decode, actions.combinations(sizes))])


def _listed(own: list[Any]) -> tuple[Discrete, Decode]:
    return Discrete(len(own)), lambda action: copy.copy(own[action])
