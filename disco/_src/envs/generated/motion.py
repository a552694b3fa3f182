"""Generated control tasks of graded difficulty: a mass in a plane, with nine ways to push it."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from disco._src.core.spaces import Box
from disco._src.core.types import Array, Key
from disco._src.envs.base import ReferenceScores, Step
from disco._src.envs.generated.task_set import TaskSet

FAMILIES = ("track", "orbit", "escape", "hover")
_OBSERVATION_SIZE, _MAX_HORIZON = 10, 300
_MIN_SCORE_GAP = 0.5  # The reference controller fails on a few of the hardest tasks.
_PUSHES = np.array([(x, y) for x in (-1.0, 0.0, 1.0) for y in (-1.0, 0.0, 1.0)])


class MotionTask(NamedTuple):
    stiffness: float  # The acceleration toward the centre, for each unit of distance from it.
    drag: float
    pushes: np.ndarray  # [9, 2]: each action's acceleration, at the centre.
    swirl: np.ndarray  # [2]: radians that a push is turned by, for each unit of position.
    gusts: float  # The largest random acceleration.
    start_spread: float  # The start lies this near the centre in each direction.
    goal_spread: float  # So does each episode's goal.
    rim: float  # To be farther than this from the centre ends the episode. Walls stand at ±1.
    # [6]: the pay for a step, the distance to the goal, nearness to it, spin, effort and the rim.
    pay: np.ndarray
    gains: np.ndarray  # [3]: of the reference controller, on the error, the velocity and the spin.
    time_step: float  # The smaller it is, the farther ahead an agent must look.
    horizon: int
    sensors: np.ndarray  # [6, D]: mixes the position, the velocity and the goal.
    family: int


class MotionState(NamedTuple):
    position: Array  # [2]
    velocity: Array  # [2]
    goal: Array  # [2]
    time: Array  # [] int


def draw_task(family: str, rng: np.random.Generator, family_index: int) -> MotionTask:
    """`track` pays near a goal, and `orbit` for circling the centre. In `escape` a weak push must
    be pumped up a bowl's side, with no hint on the way. `hover` is a stay on top of a hill.
    """
    between, coin = rng.uniform, rng.random() < 0.5
    drag, stiffness, swirl, gusts = between((0.2, 0, 0, 0), (1, 0.5, 2.5, 0.5))
    push, start_spread, goal_spread, rim = between(0.5, 2.0), 0.8, 0.0, 2.0
    pay: tuple[float, ...]
    gains: tuple[float, ...]
    if family == "track":
        pay, gains, goal_spread = (between(-1, 1), -coin, not coin, 0, 0.02, 0), (1, -0.6, 0), 0.7
    elif family == "orbit":
        pay, gains, stiffness = (between(0, 1), -0.3, 0, 1, 0, 0), (0.3, 0, 1), between(1, 4)
        push, start_spread = between(0.5, 1.2) * drag, 0.3
    elif family == "escape":
        effort = rng.choice([0, 0.001])
        pay, gains = (-0.01, 0, 0, 0, 0, 0) if coin else (0, 0, 0, 0, effort, 1), (0, 1, 0)
        drag, stiffness, swirl = between(0, 0.1), between(1, 3), 0
        push, start_spread, rim = between(0.1, 0.3) * np.sqrt(stiffness), 0.1, 0.95
    else:
        pay, gains = (0.01, 0, 0, 0, 0, 0) if coin else (0, 0, 0, 0, 0, -1), (1, -0.7, 0)
        drag, stiffness = between(0, 0.2), -between(1, 4)
        push, start_spread, rim = -stiffness * between(0.25, 0.5), 0.25, 0.95
        gusts, swirl = between(0.5, 1.3), between(0, 6)
    turn, axis = (np.exp(1j * between(0, 2 * np.pi)) for _ in range(2))
    pushes = push * turn * (rng.permutation(_PUSHES) @ (1, 1j))
    time_step = np.exp(between(np.log(0.035), np.log(0.1)))
    return MotionTask(
        stiffness=stiffness,
        drag=drag,
        pushes=np.stack([pushes.real, pushes.imag], axis=-1),
        swirl=swirl * np.array([axis.real, axis.imag]),
        gusts=gusts * push,
        start_spread=start_spread,
        goal_spread=goal_spread,
        rim=rim,
        pay=np.array(pay, float) * (1, 1, 1, 1, -1, 1),
        gains=np.array(gains, float),
        time_step=time_step,
        horizon=min(int(between(10, 20) / time_step), _MAX_HORIZON),
        sensors=rng.normal(size=(6, _OBSERVATION_SIZE)) * between(0.3, 2.0, (6, 1)),
        family=family_index,
    )


class Motion(TaskSet):
    num_actions = len(_PUSHES)

    def reset(self, task: MotionTask, key: Key) -> tuple[MotionState, Array]:
        start, goal = jax.random.uniform(key, (2, 2), minval=-1)
        start, goal = task.start_spread * start, task.goal_spread * goal
        state = MotionState(start, jnp.zeros(2), goal, jnp.int32(0))
        return state, _observe(task, state)

    def step(self, task: MotionTask, state: MotionState, action: Array, key: Key) -> Step:
        push, effort = self._push(task, action)
        acceleration = (
            _turned(push, jnp.sum(task.swirl * state.position))
            - task.stiffness * state.position
            - task.drag * state.velocity
            + task.gusts * jax.random.uniform(key, (2,), minval=-1)
        )
        velocity = state.velocity + task.time_step * acceleration
        position = state.position + task.time_step * velocity
        velocity, position = jnp.where(abs(position) < 1, velocity, 0), jnp.clip(position, -1, 1)
        distance = jnp.linalg.norm(position - state.goal)
        out = jnp.linalg.norm(position) > task.rim
        spin, nearness = jnp.sum(_across(position) * velocity), jnp.exp(-16 * distance**2)
        paid = jnp.stack([1.0, distance, nearness, spin, effort, out])
        state = MotionState(position, velocity, state.goal, state.time + 1)
        reward = jnp.sum(task.pay * paid)
        return Step(state, _observe(task, state), reward, out, state.time >= task.horizon)

    def reference_scores(self, task: MotionTask) -> ReferenceScores:
        """1 is a linear controller that knows the dynamics. An agent can beat it."""

        def controller(state: MotionState, key: Key) -> Array:
            cues = state.goal - state.position, state.velocity, _across(state.position)
            wanted = jnp.sum(task.gains[:, None] * jnp.stack(cues), axis=0)
            wanted = _turned(wanted, -jnp.sum(task.swirl * state.position))
            return self._toward(task, wanted)

        random, steered = self.scores_beside(controller, task, _MAX_HORIZON)
        return ReferenceScores(random, jnp.maximum(steered, random + _MIN_SCORE_GAP))

    def _push(self, task: MotionTask, action: Array) -> tuple[Array, Array]:
        """The acceleration [2], and the effort [], which is at most 1."""
        push = jnp.asarray(task.pushes)[action]
        return push, push.any()

    def _toward(self, task: MotionTask, direction: Array) -> Array:
        """The action that pushes hardest in a `direction` [2]."""
        return jnp.argmax(jnp.sum(task.pushes * direction, axis=-1))


class ContinuousMotion(Motion):
    """Any push in the square whose corners, edges and centre are the nine."""

    action_space = Box([-1, -1], [1, 1])

    def _push(self, task: MotionTask, action: Array) -> tuple[Array, Array]:
        return jnp.sum(action[:, None] * _axes(task), axis=0), jnp.mean(action**2)

    def _toward(self, task: MotionTask, direction: Array) -> Array:
        return jnp.sign(jnp.sum(_axes(task) * direction, axis=-1))


def _axes(task: MotionTask) -> Array:
    """[2, 2]: a push toward an edge of the square, and the one at a right angle to it."""
    length = jnp.sum(task.pushes**2, axis=-1)
    is_edge = (length > 0) & (length < 0.75 * length.max())
    push = jnp.asarray(task.pushes)[jnp.argmax(is_edge)]
    return jnp.stack([push, _across(push)])


def _across(vector: Array) -> Array:
    """[2]: turned by a right angle."""
    return jnp.stack([-vector[1], vector[0]])


def _turned(vector: Array, angle: Array) -> Array:
    """[2]"""
    return jnp.cos(angle) * vector + jnp.sin(angle) * _across(vector)


def _observe(task: MotionTask, state: MotionState) -> Array:
    """[D]"""
    return jnp.sum(jnp.concatenate(state[:3])[:, None] * task.sensors, axis=0)
