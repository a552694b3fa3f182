"""The original MiniGrid (Chevalier-Boisvert et al. 2023), stepped on the host."""

import functools
from typing import Any

import gymnasium
import numpy as np
from minigrid.wrappers import FlatObsWrapper  # Importing the package registers its ids.

from disco._src.envs.adapters.gymnasium.adapter import Gymnasium
from disco._src.envs.host import GYMNASIUM_OPTIONS


def names() -> list[str]:
    return [name for name in gymnasium.registry if name.startswith("MiniGrid-")]


def make(name: str, /, **options: Any) -> Gymnasium:
    """Any `options` but GYMNASIUM_OPTIONS go to `gymnasium.make`."""
    ours = {key: options.pop(key) for key in GYMNASIUM_OPTIONS if key in options}
    build = functools.partial(_flat, name, **{"disable_env_checker": True, **options})
    return Gymnasium(f"minigrid/{name}", build, **{"check_state": False, **ours})


def _flat(name: str, /, **options: Any) -> gymnasium.Env:
    """The view and the mission's letters in one vector, as RL Baselines3 Zoo has them."""
    env = gymnasium.make(name, **options)
    flat = FlatObsWrapper(env)

    def as_floats(observation: Any) -> np.ndarray:
        return flat.observation(observation).astype(np.float32)  # Bytes would pass for pixels.

    space = gymnasium.spaces.Box(0, 255, flat.observation_space.shape, np.float32)
    return gymnasium.wrappers.TransformObservation(env, as_floats, space)
