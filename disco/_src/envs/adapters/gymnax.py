"""gymnax's environments behind the Environment interface."""

import dataclasses
import inspect
from typing import Any

import gymnax
import jax
import jax.numpy as jnp
import numpy as np
from gymnax.environments import spaces

from disco._src.core.errors import check_known
from disco._src.core.imports import import_extra
from disco._src.core.spaces import Box
from disco._src.core.types import Array, Key, Tree
from disco._src.envs.adapters import actions, seaquest
from disco._src.envs.base import Environment, Step
from disco._src.maths import loops

_LONGEST_LOOPS = {"Asterix-MinAtar": 7}  # In a step. It looks through its rows for a free one.


def names() -> list[str]:
    return list(gymnax.registered_envs)


class Gymnax(Environment):
    """One gymnax environment. `options` go to its constructor or to its parameters, by name."""

    def __init__(self, name: str, /, discretize: int | None = None, **options: Any):
        env, params = gymnax.make(name)
        arguments = list(inspect.signature(type(env)).parameters)
        fields = [field.name for field in dataclasses.fields(params)]
        check_known("option", options, [*arguments, *fields, "discretize"])
        self._env, params = gymnax.make(name, **{k: options[k] for k in options if k in arguments})
        self._params = params.replace(**{k: options[k] for k in options if k in fields})
        self._longest_loop = _LONGEST_LOOPS.get(name)
        self._branches_by_batch = name == "Snake-misc"  # On whether any apple has been eaten.
        if name == "Seaquest-MinAtar":
            seaquest.speed_up(self._env)

        space, self._grid = self._env.action_space(self._params), None
        if isinstance(space, spaces.Discrete):
            actions.refuse_needless(discretize)
            self.num_actions = int(space.n)
        elif discretize is None:
            self.action_space = Box(np.broadcast_to(space.low, space.shape), space.high)
        else:
            self._grid = actions.discretized(space.low, space.high, space.shape, discretize)
            self.num_actions = len(self._grid)

    def reset(self, task: Tree, key: Key) -> tuple[Tree, Tree]:
        observation, state = self._env.reset_env(key, self._params)
        return state, self._encode(observation)

    def step(self, task: Tree, state: Tree, action: Array, key: Key) -> Step:
        if self._grid is not None:
            action = jnp.asarray(self._grid, float)[action]
        elif self.action_space is not None:
            action = action.reshape(self._env.action_space(self._params).shape)
        # Unlike `step`, `step_env` does not reset, so the final observation survives.
        step = loops.bounded(lambda *x: self._env.step_env(*x, self._params), self._longest_loop)
        if self._branches_by_batch:
            step = loops.plainly_mapped(step)
        observation, state, reward, terminated, _ = step(key, state, action)
        truncated = self._env.is_truncated(state, self._params)
        return Step(state, self._encode(observation), reward, terminated, truncated)

    def render(self, task: Tree, state: Tree) -> np.ndarray | None:
        from gymnax.visualize import vis_gym, visualizer  # They import pyplot, which is slow.

        if self._env.name in vis_gym.SUPPORTED_GYM_ENVS:
            import_extra("pygame", "video", "videos")
            return vis_gym.render_gym_frame(self._env.name, state, self._params)
        drawing = visualizer.Visualizer(self._env, self._params, [state])
        drawing.init()
        drawing.fig.canvas.draw()
        frame = np.array(drawing.fig.canvas.buffer_rgba())[..., :3]
        visualizer.plt.close(drawing.fig)
        return frame if hasattr(drawing, "im") else None

    def _encode(self, observation: Tree) -> Tree:
        """The number of a state means nothing as a magnitude, so it becomes one-hot."""
        space = self._env.observation_space(self._params)
        if isinstance(space, spaces.Discrete):
            return jax.nn.one_hot(jnp.squeeze(observation), space.n)
        return observation
