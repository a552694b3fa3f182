"""The action spaces in the agent files and traces of an earlier release."""

import numpy as np

from disco._src.core.spaces import ActionSpace, Box, Mixed, VectorSpace
from disco._src.envs.base import AnyEnvironment
from disco._src.envs.host import HostEnvironment

_WIDE = 1e6  # In files of 0.2.0, a policy's unit in a box of this width or more is 1.


def upgraded_space(space: VectorSpace | None, version: int) -> VectorSpace | None:
    """The space that an agent file or a shard of this format `version` means."""
    return _as_in_0_2(space) if isinstance(space, Box) and version < 4 else space


def is_after_0_2(space: ActionSpace | None) -> bool:
    """Whether 0.2.0 had no such space, or acted otherwise in it."""
    return isinstance(space, Mixed) or (isinstance(space, Box) and space != _as_in_0_2(space))


def once_acted_in(box: Box, env: AnyEnvironment) -> bool:
    """Whether an agent of 0.2.0 had `box` there: it knew no wide bounds, nor ClipAction's."""
    if not isinstance(offered := env.action_space, Box):
        return False
    declared = getattr(env, "own_space", offered) if isinstance(env, HostEnvironment) else offered
    return box == _as_in_0_2(Box(declared.low, declared.high, offered.squashed))


def _as_in_0_2(box: Box) -> Box:
    """The box in which a policy of 0.2.0 acts as it did: a wide dimension loses its far bounds."""
    low, high = np.array([box.low, box.high])
    is_wide = high - low >= _WIDE
    centre = np.clip(0, low, high)
    return Box(
        np.where(is_wide & (centre - low >= _WIDE / 2), -np.inf, low),
        np.where(is_wide & (high - centre >= _WIDE / 2), np.inf, high),
        box.squashed,
    )
