"""Small decision processes held in tables, and their exact scores."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from disco._src.core.types import Array, Key, Tree
from disco._src.envs.base import ReferenceScores, Step
from disco._src.envs.generated.task_set import TaskSet


class Process(NamedTuple):
    """The rules of a task with S states. The first `num_actions` of its A actions are legal."""

    next_state: np.ndarray  # [S, A] int
    reward: np.ndarray  # [S, A]: the mean reward.
    terminal: np.ndarray  # [S, A] bool: this move ends the episode.
    start: np.ndarray  # [S]: the probability of starting in each state.
    num_actions: int
    horizon: int  # Episodes are truncated after this many steps.
    slip: float = 0.0  # The probability that a random legal action replaces the chosen one.
    reward_noise: float = 0.0  # σ of the normal noise on each reward that is not 0.


class TabularTask(NamedTuple):
    process: Process
    observation: np.ndarray  # [S, D]
    scores: ReferenceScores
    family: int


class TabularState(NamedTuple):
    position: Array  # [] int
    time: Array  # [] int


def exact_scores(process: Process) -> ReferenceScores:
    """Backward induction over the horizon. The optimal policy may depend on the time left."""
    legal = slice(process.num_actions)
    # All [A, S], since NumPy is far slower to reduce a short last axis.
    tables = process.reward, process.next_state, 1.0 - process.terminal
    reward, next_state, goes_on = (np.ascontiguousarray(x[:, legal].T) for x in tables)
    random = optimal = np.zeros(len(process.start))
    for _ in range(process.horizon):
        random = np.add.reduce(reward + goes_on * random[next_state]) / len(reward)
        q = reward + goes_on * optimal[next_state]
        optimal = np.maximum.reduce(q)
        if process.slip:
            optimal = (1 - process.slip) * optimal + process.slip * (np.add.reduce(q) / len(q))
    return ReferenceScores(float(process.start @ random), float(process.start @ optimal))


class Tabular(TaskSet):
    def __init__(self, tasks: Sequence[TabularTask], families: tuple[str, ...]):
        super().__init__(tasks, families)
        self.num_actions = tasks[0].process.reward.shape[1]

    def reset(self, task: Tree, key: Key) -> tuple[TabularState, Array]:
        cumulative = jnp.cumsum(task.process.start)
        position = jnp.sum(cumulative <= jax.random.uniform(key) * cumulative[-1], dtype=jnp.int32)
        return TabularState(position, jnp.int32(0)), task.observation[position]

    def step(self, task: Tree, state: TabularState, action: Array, key: Key) -> Step:
        process = task.process
        # One draw for all three, because random bits are the costliest part of this step.
        slip, other_action, noise = jax.random.uniform(key, (3,), minval=1e-6)
        action = jnp.where(
            slip < process.slip, (other_action * process.num_actions).astype(action.dtype), action
        )
        move = (state.position, action)
        normal = np.sqrt(2) * jax.lax.erf_inv(2 * noise - 1)
        reward = process.reward[move] + (process.reward[move] != 0) * process.reward_noise * normal
        state = TabularState(process.next_state[move].astype(jnp.int32), state.time + 1)
        return Step(
            state,
            task.observation[state.position],
            reward,
            terminated=process.terminal[move],
            truncated=state.time >= process.horizon,
        )

    def action_mask(self, task: Tree, state: TabularState) -> Array:
        return jnp.arange(self.num_actions) < task.process.num_actions

    def reference_scores(self, task: Tree) -> ReferenceScores:
        return task.scores
