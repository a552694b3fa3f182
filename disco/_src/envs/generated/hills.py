"""Generated tasks with two raw sensors: a weak cart that must swing itself out of a valley."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from disco._src.core.types import Array, Key
from disco._src.envs.base import ReferenceScores, Step
from disco._src.envs.generated.task_set import TaskSet

FAMILIES = ("summit", "hurry", "toll")
_MAX_HORIZON, _GOAL = 400, 0.9


class HillsTask(NamedTuple):
    """Time is in radians of a small swing, so the valley pulls by about the position."""

    ripple: np.ndarray  # [3]: the size, frequency and phase of a wave in that pull.
    pushes: np.ndarray  # [3]: each action's acceleration.
    drag: float
    pay: np.ndarray  # [3]: for a step, for a push, and for the goal.
    time_step: float
    horizon: int
    sensors: np.ndarray  # [2]: what the position and the velocity are multiplied by.
    family: int


class HillsState(NamedTuple):
    position: Array  # []: a wall stands at -1.
    velocity: Array  # []
    time: Array  # [] int


def draw_task(family: str, rng: np.random.Generator, family_index: int) -> HillsTask:
    """`summit` pays only at the goal. In `hurry` each step costs, and in `toll` each push."""
    time_step, push = np.exp(rng.uniform(np.log((0.07, 0.14)), np.log((0.22, 0.4))))
    # A half swing takes π, and a well-timed push widens it by twice its own size.
    steps_to_goal = np.pi / time_step * (1 + _GOAL / (2 * push))
    horizon = min(int(rng.uniform(2, 5) * steps_to_goal), _MAX_HORIZON)
    toll = -rng.uniform(0.05, 0.5) / horizon
    pay = {"summit": (0, 0, 1), "hurry": (-2 / horizon, 0, 0), "toll": (0, toll, 1)}[family]
    frequency = rng.uniform(3, 8)
    return HillsTask(
        ripple=np.array([rng.uniform(0, 0.7) / frequency, frequency, rng.uniform(0, 2 * np.pi)]),
        pushes=push * rng.permutation([-1.0, 0.0, 1.0]),
        drag=rng.uniform(0, 0.2) * push,
        pay=np.array(pay, float),
        time_step=time_step,
        horizon=horizon,
        sensors=rng.choice([-1, 1], 2) * np.exp(rng.uniform(np.log((0.5, 0.1)), np.log((3, 5)))),
        family=family_index,
    )


class Hills(TaskSet):
    num_actions = 3

    def reset(self, task: HillsTask, key: Key) -> tuple[HillsState, Array]:
        position = 0.1 * jax.random.uniform(key, minval=-1)
        state = HillsState(position, jnp.zeros(()), jnp.int32(0))
        return state, _observe(task, state)

    def step(self, task: HillsTask, state: HillsState, action: Array, key: Key) -> Step:
        (size, frequency, phase), push = task.ripple, jnp.asarray(task.pushes)[action]
        pull = state.position + size * jnp.sin(frequency * state.position + phase)
        velocity = state.velocity + task.time_step * (push - pull - task.drag * state.velocity)
        position = state.position + task.time_step * velocity
        arrived, velocity = position > _GOAL, jnp.where(position > -1, velocity, 0)
        state = HillsState(jnp.maximum(position, -1), velocity, state.time + 1)
        reward = jnp.sum(task.pay * jnp.stack([1.0, push != 0, arrived]))
        return Step(state, _observe(task, state), reward, arrived, state.time >= task.horizon)

    def reference_scores(self, task: HillsTask) -> ReferenceScores:
        """1 always pushes the way that the cart rolls. An agent can beat it."""

        def pump(state: HillsState, key: Key) -> Array:
            return jnp.argmax(task.pushes * jnp.where(state.velocity < 0, -1, 1))

        return self.scores_beside(pump, task, _MAX_HORIZON)


def _observe(task: HillsTask, state: HillsState) -> Array:
    """[2]"""
    return task.sensors * jnp.stack([state.position, state.velocity])
