"""Craftax's symbolic environments behind the Environment interface."""

import dataclasses
from typing import Any

import jax.numpy as jnp
from craftax.craftax_env import make_craftax_env_from_name

from disco._src.core.errors import check_known
from disco._src.core.types import Array, Key, Tree
from disco._src.envs.base import Environment, Step


def names() -> list[str]:
    return ["Craftax-Classic-Symbolic-v1", "Craftax-Symbolic-v1"]


class Craftax(Environment):
    """`options` change its parameters, such as max_timesteps."""

    costly_reset = True

    def __init__(self, name: str, /, **options: Any):
        self._env = make_craftax_env_from_name(name, auto_reset=False)
        fields = [field.name for field in dataclasses.fields(self._env.default_params)]
        check_known("option", options, fields)
        params = self._env.default_params.replace(**options)
        # Craftax has one flag for both endings, so the time limit is kept from it.
        self._time_limit = params.max_timesteps
        self._params = params.replace(max_timesteps=jnp.iinfo(jnp.int32).max)
        self.num_actions = int(self._env.action_space(params).n)

    def reset(self, task: Tree, key: Key) -> tuple[Tree, Tree]:
        observation, state = self._env.reset_env(key, self._params)
        return state, observation

    def step(self, task: Tree, state: Tree, action: Array, key: Key) -> Step:
        observation, state, reward, over, _ = self._env.step_env(key, state, action, self._params)
        return Step(state, observation, reward, over, state.timestep >= self._time_limit)
