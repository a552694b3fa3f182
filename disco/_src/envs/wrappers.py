"""Environments made from other environments."""

import dataclasses
from collections.abc import Callable, Sequence

import jax.numpy as jnp
import numpy as np

from disco._src.core.conversation import Conversation
from disco._src.core.types import Array, Key, Tree
from disco._src.envs.base import Environment, ReferenceScores, Step, action_space_of, set_actions


class Wrapper(Environment):
    """Is `env` in all that a subclass does not change."""

    def __init__(self, env: Environment):
        self._env = env
        set_actions(self, action_space_of(env))
        self.families, self.costly_reset = env.families, env.costly_reset
        self.frames_per_second = env.frames_per_second

    def step(self, task: Tree, state: Tree, action: Array, key: Key) -> Step:
        return self._env.step(task, state, action, key)

    def reset(self, task: Tree, key: Key) -> tuple[Tree, Tree]:
        return self._env.reset(task, key)

    def sample_task(self, key: Key) -> Tree:
        return self._env.sample_task(key)

    def evaluation_tasks(self, key: Key) -> Tree:
        return self._env.evaluation_tasks(key)

    def action_mask(self, task: Tree, state: Tree) -> Array | None:
        return self._env.action_mask(task, state)

    def render(self, task: Tree, state: Tree) -> np.ndarray | None:
        return self._env.render(task, state)

    def family(self, task: Tree) -> Array:
        return self._env.family(task)

    def reference_scores(self, task: Tree) -> ReferenceScores | None:
        return self._env.reference_scores(task)

    def narrator(self, task: Tree, state: Tree) -> Callable[[Sequence[int]], Conversation] | None:
        return self._env.narrator(task, state)


class TerminalTimeLimit(Wrapper):
    """For a task whose time limit is its real end: truncations become terminations."""

    def step(self, task: Tree, state: Tree, action: Array, key: Key) -> Step:
        step = super().step(task, state, action, key)
        ended = jnp.logical_or(step.terminated, step.truncated)
        return dataclasses.replace(step, terminated=ended, truncated=False)
