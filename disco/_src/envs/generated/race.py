"""Generated tasks where haste pays now and costs later: a car with momentum on a winding road."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from disco._src.core.types import Array, Key
from disco._src.envs.base import ReferenceScores, Step
from disco._src.envs.generated.task_set import TaskSet

FAMILIES = ("sprint", "gates", "cruise")
_OBSERVATION_SIZE, _HORIZON = 12, 300
_CONTROLS = np.array([(steer, pedal) for steer in (-1.0, 0.0, 1.0) for pedal in (-1.0, 0.0, 1.0)])
_LOOKOUTS = np.array([0.0, 0.5, 1.0])  # How far ahead the road's bend is seen.


class RaceTask(NamedTuple):
    """The road's edges are at ±1. At a speed of 1, the sharpest bend takes all of the grip."""

    waves: np.ndarray  # [2]: the bend is the mean of two sines of these frequencies.
    controls: np.ndarray  # [9, 2]: each action's steering and pedal.
    grip: float  # The sideways acceleration at full steering.
    power: float  # The forward acceleration at full pedal.
    top_speed: float
    gate_gap: float
    pay: np.ndarray  # [3]: for a step, for a unit of distance, and for a gate.
    time_step: float
    sensors: np.ndarray  # [6, D]: mixes the offset, the drift, the speed and the bends.
    family: int


class RaceState(NamedTuple):
    distance: Array  # []: along the road.
    speed: Array  # []
    offset: Array  # []: from the middle of the road.
    drift: Array  # []: the offset's rate of change.
    time: Array  # [] int


def draw_task(family: str, rng: np.random.Generator, family_index: int) -> RaceTask:
    """`sprint` pays for distance, and `gates` only at each gate. `cruise` adds a wage to distance,
    so that standing still pays too.
    """
    time_step = np.exp(rng.uniform(np.log(0.05), np.log(0.15)))
    pay = {"sprint": (0, 1, 0), "gates": (0, 0, 1), "cruise": (time_step / 2, 1, 0)}[family]
    return RaceTask(
        waves=rng.uniform((0.4, 1.0), (1.0, 2.0)),
        controls=rng.permutation(_CONTROLS),
        grip=rng.uniform(1.0, 3.0),
        power=rng.uniform(0.5, 1.5),
        top_speed=rng.uniform(2.0, 4.0),
        gate_gap=rng.uniform(0.3, 1.5),
        pay=np.array(pay, float),
        time_step=time_step,
        sensors=rng.normal(size=(6, _OBSERVATION_SIZE)) * rng.uniform(0.3, 1.5, (6, 1)),
        family=family_index,
    )


class Race(TaskSet):
    """To leave the road ends the episode. Only the start is random."""

    num_actions = len(_CONTROLS)

    def reset(self, task: RaceTask, key: Key) -> tuple[RaceState, Array]:
        distance, zero = 100 * jax.random.uniform(key), jnp.zeros(())
        state = RaceState(distance, zero + 0.5, zero, zero, jnp.int32(0))
        return state, _observe(task, state)

    def step(self, task: RaceTask, state: RaceState, action: Array, key: Key) -> Step:
        (steer, pedal), dt = jnp.asarray(task.controls)[action], task.time_step
        speed = state.speed + dt * task.power * (pedal - state.speed / task.top_speed)
        speed = jnp.maximum(speed, 0)
        pull = task.grip * (steer - _bends(task, state)[0] * speed**2)
        drift = state.drift + dt * (pull - state.drift / 2)
        distance, offset = state.distance + dt * speed, state.offset + dt * drift
        gates = distance // task.gate_gap - state.distance // task.gate_gap
        reward = jnp.sum(task.pay * jnp.stack([1.0, dt * speed, gates]))
        state = RaceState(distance, speed, offset, drift, state.time + 1)
        return Step(state, _observe(task, state), reward, abs(offset) > 1, state.time >= _HORIZON)

    def reference_scores(self, task: RaceTask) -> ReferenceScores:
        """1 steers to the middle, at a speed that suits every bend. An agent can beat it."""

        def careful(state: RaceState, key: Key) -> Array:
            steer = _bends(task, state)[0] * state.speed**2 - 2 * (state.offset + state.drift)
            wanted = jnp.stack([steer, 4 * (1.1 - state.speed)])
            return jnp.argmin(jnp.sum((task.controls - wanted) ** 2, axis=-1))

        return self.scores_beside(careful, task, _HORIZON)


def _bends(task: RaceTask, state: RaceState) -> Array:
    """[3], within ±1: here and further on."""
    return jnp.sin((state.distance + _LOOKOUTS)[:, None] * task.waves).mean(axis=-1)


def _observe(task: RaceTask, state: RaceState) -> Array:
    """[D]"""
    car = jnp.stack([state.offset, state.drift, state.speed - 1])
    return jnp.sum(jnp.concatenate([car, _bends(task, state)])[:, None] * task.sensors, axis=0)
