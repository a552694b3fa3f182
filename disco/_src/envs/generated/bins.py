"""Generated tasks of online bin packing, with masks, chance, and states that seldom repeat."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from disco._src.core.types import Array, Key
from disco._src.envs.base import ReferenceScores, Step
from disco._src.envs.generated.task_set import TaskSet

FAMILIES = ("ship", "stack")
_BINS, _MAX_CAPACITY, _HORIZON = 6, 9, 100


class BinsTask(NamedTuple):
    is_open: np.ndarray  # [6] bool: the bins that are in use.
    capacity: int
    sizes: np.ndarray  # [8]: the chance that an item is no larger than 1, 2, and so on.
    pay: np.ndarray  # [2]: for an item that is placed, and for a bin that is filled.
    code: np.ndarray  # [9, 9]: how a load or a size shows.
    family: int


class BinsState(NamedTuple):
    loads: Array  # [6] int
    item: Array  # [] int: its size.
    time: Array  # [] int


def draw_task(family: str, rng: np.random.Generator, family_index: int) -> BinsTask:
    """`ship` pays for each bin that is filled exactly, and `stack` for each item placed."""
    capacity = int(rng.integers(6, _MAX_CAPACITY, endpoint=True))
    sizes = np.arange(1, _MAX_CAPACITY)
    chances = rng.uniform(0.5, 1.5, len(sizes)) * (sizes <= rng.integers(4, capacity))
    code = rng.choice([np.eye(_MAX_CAPACITY), np.tri(_MAX_CAPACITY, k=-1)])
    return BinsTask(
        is_open=np.arange(_BINS) < rng.integers(4, _BINS, endpoint=True),
        capacity=capacity,
        sizes=np.cumsum(chances) / chances.sum(),
        pay=np.exp(rng.uniform(-2, 2)) * np.array([family == "stack", family == "ship"]),
        code=code,
        family=family_index,
    )


class Bins(TaskSet):
    """Each item goes into a bin with room for it, or the episode ends. A full bin is emptied."""

    num_actions = _BINS

    def reset(self, task: BinsTask, key: Key) -> tuple[BinsState, Array]:
        state = BinsState(jnp.zeros(_BINS, jnp.int32), _item(task, key), jnp.int32(0))
        return state, _observe(task, state)

    def step(self, task: BinsTask, state: BinsState, action: Array, key: Key) -> Step:
        loads = state.loads + state.item * (jnp.arange(_BINS) == action)
        full = loads >= task.capacity
        state = BinsState(jnp.where(full, 0, loads), _item(task, key), state.time + 1)
        reward, stuck = task.pay[0] + task.pay[1] * full.any(), ~self.action_mask(task, state).any()
        return Step(state, _observe(task, state), reward, stuck, state.time >= _HORIZON)

    def action_mask(self, task: BinsTask, state: BinsState) -> Array:
        return task.is_open & (state.loads + state.item <= task.capacity)

    def reference_scores(self, task: BinsTask) -> ReferenceScores:
        """1 is best fit, which takes the fullest bin that has room. An agent can beat it."""

        def best_fit(state: BinsState, key: Key) -> Array:
            return jnp.argmax(jnp.where(self.action_mask(task, state), state.loads, -1))

        return self.scores_beside(best_fit, task, _HORIZON)


def _item(task: BinsTask, key: Key) -> Array:
    return 1 + jnp.sum(task.sizes[:-1] < jax.random.uniform(key), dtype=jnp.int32)


def _observe(task: BinsTask, state: BinsState) -> Array:
    """[63]"""
    return jnp.asarray(task.code)[jnp.append(state.loads, state.item)].ravel()
