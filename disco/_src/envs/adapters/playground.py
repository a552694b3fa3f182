"""MuJoCo Playground's environments, simulated by MJX."""

import contextlib
import io
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from mujoco_playground import registry

from disco._src.core.errors import InputError, check_known
from disco._src.core.spaces import Box
from disco._src.core.types import Array, Key, Tree
from disco._src.envs.base import Environment, Step
from disco._src.maths import loops

_FEW_ITERATIONS = 10  # Of the solver. With a higher limit it mostly ends early, which saves more.
_PYRAMIDAL = 0


def names() -> list[str]:
    return list(registry.ALL_ENVS)


class PlaygroundState(NamedTuple):
    world: Tree
    time: Array  # [] int


class Playground(Environment):
    """`options` change its config. Endings are as in the EpisodeWrapper that it trains under."""

    costly_reset = True

    def __init__(self, name: str, /, **options: Any):
        config = registry.get_default_config(name)
        check_known("option", options, config.keys())
        if options.get("vision") or options.get("impl", "jax") != "jax":
            raise InputError("only its JAX simulator is supported, and that has no vision")
        # Warp's contact buffers are shared by all worlds, so one world cannot be reset alone.
        config.update(options | {"impl": "jax"})
        with contextlib.redirect_stdout(io.StringIO()):  # It tells of each download.
            self._env = registry.load(name, config)
        self._repeats, self._time_limit = config.action_repeat, config.episode_length
        self.action_space = Box(-np.ones(self._env.action_size), 1)
        self.frames_per_second = 1 / (self._env.dt * self._repeats)
        solver = self._env.mj_model.opt
        # An elliptic cone brings further loops, with other limits.
        is_short = solver.iterations <= _FEW_ITERATIONS and solver.cone == _PYRAMIDAL
        self._step = loops.bounded(self._env.step, solver.iterations if is_short else None)
        self._reset = loops.bounded(self._env.reset, solver.iterations if is_short else None)

    def reset(self, task: Tree, key: Key) -> tuple[PlaygroundState, Tree]:
        world = self._reset(jax.random.key_data(key))  # Its states hold keys as plain arrays.
        return PlaygroundState(world, jnp.int32(0)), _observe(world)

    def step(self, task: Tree, state: PlaygroundState, action: Array, key: Key) -> Step:
        def advance(world: Tree, _: None) -> tuple[Tree, Array]:
            world = self._step(world, action)
            return world, world.reward

        world, rewards = jax.lax.scan(advance, state.world, length=self._repeats)
        state = PlaygroundState(world, state.time + self._repeats)
        # It ends an episode whose simulation has turned NaN, and that step must poison nothing.
        reward = jnp.nan_to_num(rewards.sum(), posinf=0, neginf=0)
        return Step(state, _observe(world), reward, world.done > 0, state.time >= self._time_limit)

    def render(self, task: Tree, state: PlaygroundState) -> np.ndarray:
        return self._env.render([state.world])[0]


def _observe(world: Tree) -> Tree:
    """A robot's "privileged_state" is for a critic in simulation, so the policy never sees it."""
    seen = world.obs["state"] if isinstance(world.obs, dict) else world.obs
    return jnp.nan_to_num(seen, posinf=0, neginf=0)
