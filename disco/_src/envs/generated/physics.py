"""Generated tasks with continuous dynamics: a mass in a plane, pushed in one of four directions."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from disco._src.core.spaces import Box
from disco._src.core.types import Array, Key
from disco._src.envs.base import ReferenceScores, Step
from disco._src.envs.generated.task_set import TaskSet

FAMILIES = ("balance", "reach")
_OBSERVATION_SIZE = 8
_MAX_HORIZON = 200
_TIME_STEP = 0.1


class PhysicsTask(NamedTuple):
    """The plane ends at a distance of 1 from its centre. To leave it ends the episode."""

    slope: np.ndarray  # [2, 2]: the acceleration for each unit of distance from the centre.
    drag: float
    pushes: np.ndarray  # [4, 2]: each action's acceleration.
    gusts: float  # The largest random acceleration.
    start_spread: float  # The start lies this near the centre in each direction.
    goal: np.ndarray  # [2]
    goal_radius: float  # 0 where there is no goal.
    step_reward: float
    goal_reward: float
    horizon: int
    sensors: np.ndarray  # [4, D]: mixes the position and the velocity into the observation.
    family: int


class PhysicsState(NamedTuple):
    position: Array  # [2]
    velocity: Array  # [2]
    time: Array  # [] int


def draw_task(family: str, rng: np.random.Generator, family_index: int) -> PhysicsTask:
    """`balance` pays for each step on top of a hill. `reach` pays once, high up a bowl's side."""

    def direction(angle: np.ndarray | float) -> np.ndarray:
        return np.stack([np.cos(angle), np.sin(angle)], axis=-1)

    on_hill, scale = family == "balance", np.exp(rng.uniform(np.log(0.3), np.log(3.0)))
    axes = direction(rng.uniform(0, np.pi) + np.array([0, np.pi / 2]))
    steepness = rng.uniform(0.5, 2.0, 2) if on_hill else -rng.uniform(0.5, 1.0, 2)
    angles = rng.uniform(0, 2 * np.pi) + rng.permutation(4) * np.pi / 2
    return PhysicsTask(
        slope=axes.T @ np.diag(steepness) @ axes,
        drag=rng.uniform(0.0, 0.3) if on_hill else rng.uniform(0.3, 0.8),
        pushes=direction(angles) * (rng.uniform(1.5, 3.0) if on_hill else rng.uniform(0.7, 1.0)),
        gusts=rng.uniform(0.0, 0.3),
        start_spread=0.1,
        goal=direction(rng.uniform(0, 2 * np.pi)) * rng.uniform(0.55, 0.8),
        goal_radius=0.0 if on_hill else rng.uniform(0.12, 0.2),
        step_reward=0.3 * scale * on_hill,
        goal_reward=scale * (not on_hill),
        horizon=int(rng.integers(100, _MAX_HORIZON, endpoint=True) // (1 if on_hill else 2)),
        sensors=rng.normal(size=(4, _OBSERVATION_SIZE)) * rng.uniform(0.3, 2.0, (4, 1)),
        family=family_index,
    )


class Physics(TaskSet):
    num_actions = 4

    def reset(self, task: PhysicsTask, key: Key) -> tuple[PhysicsState, Array]:
        position = task.start_spread * jax.random.uniform(key, (2,), minval=-1)
        state = PhysicsState(position, jnp.zeros(2), jnp.int32(0))
        return state, _observe(task, state)

    def step(self, task: PhysicsTask, state: PhysicsState, action: Array, key: Key) -> Step:
        acceleration = (
            jnp.sum(task.slope * state.position, axis=-1)
            - task.drag * state.velocity
            + self._push(task, action)
            + task.gusts * jax.random.uniform(key, (2,), minval=-1)
        )
        velocity = state.velocity + _TIME_STEP * acceleration
        state = PhysicsState(state.position + _TIME_STEP * velocity, velocity, state.time + 1)
        arrived = jnp.sum((state.position - task.goal) ** 2) < task.goal_radius**2
        return Step(
            state,
            _observe(task, state),
            task.step_reward + task.goal_reward * arrived,
            terminated=arrived | (jnp.sum(state.position**2) > 1),
            truncated=state.time >= task.horizon,
        )

    def reference_scores(self, task: PhysicsTask) -> ReferenceScores:
        never_failing = task.step_reward * task.horizon + task.goal_reward
        return ReferenceScores(self.random_score(task, _MAX_HORIZON), never_failing)

    def _push(self, task: PhysicsTask, action: Array) -> Array:
        """[2]"""
        return jnp.asarray(task.pushes)[action]


class ContinuousPhysics(Physics):
    """An action mixes one of the task's pushes with the push at a right angle to it."""

    action_space = Box([-1, -1], [1, 1])

    def _push(self, task: PhysicsTask, action: Array) -> Array:
        x, y = task.pushes[0]
        return action[0] * jnp.stack([x, y]) + action[1] * jnp.stack([-y, x])


def _observe(task: PhysicsTask, state: PhysicsState) -> Array:
    """[D]"""
    return jnp.sum(jnp.concatenate([state.position, state.velocity])[:, None] * task.sensors, 0)
