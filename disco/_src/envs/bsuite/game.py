"""What bsuite's environments share: their random draws, their rewards' scale and noise, a budget.

A *game* holds only what decides shapes, and all else is in its task. So equal games share their
compiled programs, and nothing is padded. A *setting* is a game with one task.
"""

import abc
import dataclasses
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from disco._src.core.types import Array, Key, Tree
from disco._src.envs.base import Environment, Step

_TENTHS_LOGGED = (10, 12, 14, 17, 20, 25, 30, 40, 50, 60, 70, 80, 90)  # Of each power of ten.


class Task(NamedTuple):
    own: Tree  # What the game itself reads.
    scale: ArrayLike  # []: of every reward.
    noise: ArrayLike  # []: the standard deviation of the noise on every reward.


class Draws(NamedTuple):
    """All the chance in one step."""

    uniform: Array  # [U], from 0 to 1.
    normal: Array  # []


class Game(Environment):
    """Each subclass is a frozen dataclass. As in bsuite, a time limit is a termination."""

    episodes: ClassVar[int] = 10_000  # Of an agent's life, over all of its copies.

    @property
    def uniforms(self) -> tuple[int, int]:
        """How many are drawn to open an episode, and how many for a step."""
        return 0, 0

    @abc.abstractmethod
    def blank(self) -> Tree:
        """Zeros in place of a task's `own`. They give a program its shapes."""

    @abc.abstractmethod
    def longest(self, own: Tree) -> int:
        """The most steps that an episode can have."""

    @abc.abstractmethod
    def begin(self, own: Tree, uniform: Array) -> tuple[Tree, Array]:
        """As `reset`, with `uniform` [U]."""

    @abc.abstractmethod
    def move(self, own: Tree, state: Tree, action: Array, draws: Draws) -> Step:
        """As `step`, before the reward is scaled and gets its noise."""

    def opening_draws(self, key: Key) -> Array:
        """[U], from 0 to 1."""
        return jax.random.uniform(key, self.uniforms[:1])

    def step_draws(self, key: Key) -> Draws:
        if not self.uniforms[1]:
            return Draws(jnp.zeros(0), jax.random.normal(key))
        key, normal_key = jax.random.split(key)
        return Draws(jax.random.uniform(key, self.uniforms[1:]), jax.random.normal(normal_key))

    def sample_task(self, key: Key) -> Task:
        return Task(self.blank(), jnp.float32(1), jnp.float32(0))

    def reset(self, task: Task, key: Key) -> tuple[Tree, Array]:
        return self.begin(task.own, self.opening_draws(key))

    def step(self, task: Task, state: Tree, action: Array, key: Key) -> Step:
        draws = self.step_draws(key)
        step = self.move(task.own, state, action, draws)
        reward = task.scale * step.reward + task.noise * draws.normal
        score = step.reward if step.score is None else step.score
        return dataclasses.replace(step, reward=reward, score=score)


class Setting(Environment):
    """One of bsuite's 468. Its `name` is bsuite's own, such as `catch_noise/3`."""

    def __init__(self, name: str, game: Game, task: Task):
        """`task` holds NumPy arrays."""
        self.name = name
        self.game = game
        self.task = task
        self.num_actions = game.num_actions

    @property
    def longest(self) -> int:
        """The most steps that an episode can have."""
        return self.game.longest(self.task.own)

    def sample_task(self, key: Key) -> Task:
        return self.task

    def reset(self, task: Task, key: Key) -> tuple[Tree, Array]:
        return self.game.reset(task, key)

    def step(self, task: Task, state: Tree, action: Array, key: Key) -> Step:
        return self.game.step(task, state, action, key)


def logged_episodes(budget: int) -> list[int]:
    """The counts of episodes at which bsuite writes its log. The last is the `budget`."""
    tenths = (x * 10**power for power in range(len(str(budget))) for x in _TENTHS_LOGGED)
    return [x // 10 for x in tenths if x % 10 == 0 and x // 10 <= budget]


def below(count: int, uniform: Array) -> Array:
    """Whole numbers from 0 to `count` - 1, in the shape of `uniform`."""
    return (uniform * count).astype(jnp.int32)


def row(*parts: ArrayLike) -> Array:
    """[1, F], from numbers [] and vectors. bsuite gives a vector as a table of one row."""
    return jnp.hstack([jnp.asarray(x, jnp.float32) for x in parts])[None]
