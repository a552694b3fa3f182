"""Generated tasks that no lifetime finishes: a hidden network grades each action in each context.

Contexts never repeat and do not depend on actions, so the best-graded action is optimal.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from disco._src.core.types import Array, Key
from disco._src.envs.base import ReferenceScores, Step
from disco._src.envs.generated.task_set import TaskSet

FAMILIES = ("wage", "savings", "stakes")
_CUES, _HIDDEN, _ACTIONS, _HORIZON = 31, 12, 12, 100


class QuizTask(NamedTuple):
    density: float  # The chance that a cue is 1 and not 0. At 0, cues are uniform within ±1.
    hidden: np.ndarray  # [31, 12]: the teacher's first layer, which ignores some cues.
    output: np.ndarray  # [12, A]
    is_open: np.ndarray  # [A] bool: the legal actions.
    leak: float  # The fraction of the balance that each step's grade replaces.
    pay: np.ndarray  # [3]: for a step, for the balance, and by chance.
    hazard: float  # The chance that the worst action ends the episode.
    family: int


class QuizState(NamedTuple):
    cues: Array  # [31]
    balance: Array  # []: a moving average of the grades.
    time: Array  # [] int


def draw_task(family: str, rng: np.random.Generator, family_index: int) -> QuizTask:
    """`wage` pays each grade at once, and `savings` slowly. In `stakes` a poor one may be fatal."""
    density, read = rng.choice([0, rng.uniform(0.1, 0.5)]), rng.integers(4, _CUES, endpoint=True)
    variance = density * (1 - density) or 1 / 3
    hidden = rng.normal(size=(_CUES, _HIDDEN)) * (np.arange(_CUES) < read)[:, None]
    pay = (1, 0, 0) if family == "stakes" else (rng.uniform(-1, 1), 1, rng.uniform(0, 2))
    return QuizTask(
        density=density,
        hidden=hidden * rng.uniform(0.5, 1.5) / np.sqrt(read * variance),
        output=rng.normal(size=(_HIDDEN, _ACTIONS)),
        is_open=np.arange(_ACTIONS) < rng.integers(2, _ACTIONS, endpoint=True),
        leak=np.exp(rng.uniform(np.log(0.02), np.log(0.3))) if family == "savings" else 1.0,
        pay=np.array(pay) / _HORIZON,
        hazard=rng.uniform(0.1, 0.6) * (family == "stakes"),
        family=family_index,
    )


class Quiz(TaskSet):
    num_actions = _ACTIONS

    def reset(self, task: QuizTask, key: Key) -> tuple[QuizState, Array]:
        cues = _cues(task, jax.random.uniform(key, (_CUES,)))
        state = QuizState(cues, jnp.zeros(()), jnp.int32(0))
        return state, _observe(state)

    def step(self, task: QuizTask, state: QuizState, action: Array, key: Key) -> Step:
        draws, grade = jax.random.uniform(key, (_CUES + 1,)), _grades(task, state.cues)[action]
        balance, luck = state.balance + task.leak * (grade - state.balance), draws[-1]
        reward = jnp.sum(task.pay * jnp.stack([1.0, balance, 2 * luck - 1]))
        failed = luck < task.hazard * (1 - grade) / 2
        state = QuizState(_cues(task, draws[:-1]), balance, state.time + 1)
        return Step(state, _observe(state), reward, failed, state.time >= _HORIZON)

    def action_mask(self, task: QuizTask, state: QuizState) -> Array:
        return jnp.asarray(task.is_open)

    def reference_scores(self, task: QuizTask) -> ReferenceScores:
        def best(state: QuizState, key: Key) -> Array:
            return jnp.argmax(jnp.where(task.is_open, _grades(task, state.cues), -2))

        return self.scores_beside(best, task, _HORIZON)


def _cues(task: QuizTask, draws: Array) -> Array:
    """[31], from uniform `draws` [31]."""
    return jnp.where(task.density > 0, draws < task.density, 2 * draws - 1)


def _grades(task: QuizTask, cues: Array) -> Array:
    """[A]: -1 for the worst legal action, and 1 for the best."""
    features = jnp.sin(jnp.sum((cues - task.density)[:, None] * task.hidden, axis=0))
    raw = jnp.sum(features[:, None] * task.output, axis=0)
    low = jnp.min(raw, where=task.is_open, initial=jnp.inf)
    high = jnp.max(raw, where=task.is_open, initial=-jnp.inf)
    return 2 * (raw - low) / (high - low + 1e-12) - 1


def _observe(state: QuizState) -> Array:
    """[32]"""
    return jnp.append(state.cues, state.balance)
