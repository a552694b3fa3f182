"""Larger tabular tasks that disagree about the best hyperparameters.

Each family runs from tasks that a few thousand steps solve to ones that few rules do, so a better
rule scores higher at any length of lifetime.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from disco._src.core.types import Array, Key, Tree
from disco._src.envs.base import ReferenceScores, Step
from disco._src.envs.generated.tabular import Process, Tabular, TabularState, exact_scores

_SIDE, ACTIONS, _DISTRACTORS = 12, 4, 8
STATES, _CODE_SIZE = _SIDE**2, 2 * _SIDE
_MOVES = np.array([(0, 1), (1, 0), (0, -1), (-1, 0)])
_MIN_SCORE_GAP = 0.3
_Draw: TypeAlias = Callable[[np.random.Generator], Process]


class GradedTask(NamedTuple):
    process: Process
    observation: np.ndarray  # [S, D]
    distraction: np.ndarray  # [8]: the size of each coin flip that follows the state's code.
    scores: ReferenceScores
    family: int


def blank_tables() -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Blank next-state, reward and terminal tables [S, A], and a start [S] in state 0."""
    shape = (STATES, ACTIONS)
    return np.zeros(shape, np.int16), np.zeros(shape), np.zeros(shape, bool), np.eye(STATES)[0]


def _grid(rng: np.random.Generator, walls: float, pits: float, decoy: bool) -> Process:
    """A walk to the cell that is farthest from the start. `walls` and `pits` are densities."""
    next_state, reward, terminal, start = blank_tables()
    inside = np.stack(np.divmod(np.arange(STATES), _SIDE), axis=-1)
    size, draw = rng.integers(6, _SIDE, 2, endpoint=True), rng.random(STATES)
    is_open = (inside < size).all(axis=-1) & (draw >= walls)
    is_pit = is_open & (draw < walls + pits)
    reached = np.clip(inside[:, None] + rng.permutation(_MOVES), 0, _SIDE - 1) @ (_SIDE, 1)
    next_state[:] = np.where(is_open[reached], reached, np.arange(STATES)[:, None])

    distance = np.full(STATES, np.inf)
    distance[rng.choice(np.flatnonzero(is_open & ~is_pit))] = 0
    for steps in range(STATES):
        found = next_state[distance == steps].ravel()
        distance[found[np.isinf(distance[found]) & ~is_pit[found]]] = steps + 1
    farthest = int(distance[np.isfinite(distance)].max())
    near = distance <= rng.choice([0, farthest // 3])
    goal, lure = (rng.choice(np.flatnonzero(distance == x)) for x in (farthest, farthest // 2))
    horizon = int(max(farthest, 2) * rng.uniform(2, 6))

    in_pit, at_goal, at_lure = is_pit[next_state], next_state == goal, decoy & (next_state == lure)
    prizes = 1.0, -rng.choice([0.0, 0.3]) * bool(pits), rng.uniform(0.05, 0.3)
    reward[:] = np.select([at_goal, in_pit, at_lure], prizes, -rng.choice([0, 0, 0.3]) / horizon)
    terminal[:], start[:] = at_goal | in_pit | at_lure, near / near.sum()
    slip = rng.uniform(0.1, 0.5) if pits else 0.0
    return Process(next_state, reward, terminal, start, ACTIONS, horizon, slip)


def maze(rng: np.random.Generator) -> Process:
    """Only a far goal pays. In half of the tasks a small prize on the way ends the episode."""
    return _grid(rng, walls=rng.uniform(0.1, 0.35), pits=0, decoy=bool(rng.integers(2)))


def cliff(rng: np.random.Generator) -> Process:
    """A far goal among pits, with moves that slip."""
    return _grid(rng, walls=rng.uniform(0, 0.15), pits=rng.uniform(0.04, 0.15), decoy=False)


def vault(rng: np.random.Generator) -> Process:
    """One long run of right actions pays. A wrong one ends the episode, or sets it back.

    A random policy finds it once in 2^6 to 2^21 tries. Often each wrong action pays a little.
    """
    next_state, reward, terminal, start = blank_tables()
    num_actions = int(rng.integers(2, ACTIONS, endpoint=True))
    length = int(rng.uniform(7, 22) / np.log2(num_actions))
    states, right = np.arange(length), rng.integers(num_actions, size=length)
    ends, horizon = rng.random() < 0.5, 2 * length
    terminal[states], next_state[states] = ends, (states * rng.uniform(0, 0.5)).astype(int)[:, None]
    reward[states] = rng.choice([0, 0.05]) / (1 if ends else horizon)
    next_state[states, right], reward[states, right] = states + 1, 0
    terminal[states, right] = states == length - 1
    reward[length - 1, right[-1]] = 1
    return Process(next_state, reward, terminal, start, num_actions, horizon)


def delay(rng: np.random.Generator) -> Process:
    """The first action picks one of two corridors, whose ends pay differently, up to 60 steps on.

    In half of the tasks every step on the way pays or costs by chance.
    """
    next_state, reward, terminal, start = blank_tables()
    length, contexts = int(np.exp(rng.uniform(np.log(6), np.log(60)))), int(rng.integers(2, 9))
    num_actions = int(rng.integers(2, ACTIONS, endpoint=True))
    good, bad = contexts + np.arange(2 * length).reshape(2, length)
    next_state[:contexts] = bad[0]
    next_state[np.arange(contexts), rng.integers(num_actions, size=contexts)] = good[0]
    start[:contexts], noise = 1 / contexts, rng.choice([0, rng.uniform(0.1, 0.6)])
    for corridor, prize in ((good, 0.5), (bad, -0.5)):
        next_state[corridor[:-1]] = corridor[1:, None]
        reward[corridor] = 1e-3 * bool(noise)  # Only a reward that is not 0 is noisy.
        reward[corridor[-1]], terminal[corridor[-1]] = prize, True
    return Process(next_state, reward, terminal, start, num_actions, length + 1, 0.0, noise)


def market(rng: np.random.Generator) -> Process:
    """Every step pays, with noise. Higher levels pay more, and the moves up cost something."""
    next_state, reward, terminal, start = blank_tables()
    levels, width = rng.integers(3, _SIDE, endpoint=True), rng.integers(2, _SIDE, endpoint=True)
    level = np.arange(STATES)[:, None] // _SIDE
    climb = rng.choice([-1, 0, 1], reward.shape, p=(0.3, 0.35, 0.35))
    above = np.clip(level + climb, 0, levels - 1)
    next_state[:] = above * _SIDE + rng.integers(width, size=reward.shape)
    pay = level / levels - rng.uniform(0, 0.6) * climb + 0.2 * rng.normal(size=reward.shape)
    reward[:] = 0.1 * (pay + rng.uniform(-1, 1))
    horizon, slip, noise = int(rng.integers(40, 200)), rng.choice([0, 0.1]), rng.uniform(0, 0.15)
    return Process(next_state, reward, terminal, start, ACTIONS, horizon, slip, noise)


def _with_toll(draw: _Draw, rng: np.random.Generator) -> Process:
    """All actions but one cost a little, so until the prize is found it seems best not to try."""
    process = draw(rng)
    is_charged = np.arange(ACTIONS) != rng.integers(process.num_actions)
    toll = is_charged * rng.uniform(0.01, 0.2) / process.horizon
    return process._replace(reward=process.reward - toll)


FAMILIES = {draw.__name__: draw for draw in (maze, cliff, vault, delay, market)}
TOLLS = {f"toll_{draw.__name__}": functools.partial(_with_toll, draw) for draw in (maze, vault)}


def draw_task(family: str, rng: np.random.Generator, family_index: int) -> GradedTask:
    while True:
        process = (FAMILIES | TOLLS)[family](rng)
        if scores := clear_scores(process):
            break
    return shown(process, scores, rng, 0.6 if family in ("delay", "market") else 0.1, family_index)


def clear_scores(process: Process) -> ReferenceScores | None:
    """None if they are too close for a normalised score to be more than noise."""
    scores = exact_scores(process)
    return scores if np.subtract(scores[1], scores[0]) >= _MIN_SCORE_GAP else None


def shown(
    process: Process,
    scores: ReferenceScores,
    rng: np.random.Generator,
    distracted: float,
    family: int,
) -> GradedTask:
    """A state shows as its row and column in a table of 12 by 12, or as a dense random code.

    `distracted` is the probability that some coin flips follow it.
    """
    codes = np.concatenate(np.eye(_SIDE)[np.stack(np.divmod(np.arange(STATES), _SIDE))], axis=1)
    if rng.random() < 0.4:
        codes = 0.3 * rng.normal(size=(STATES, _CODE_SIZE))
    is_distracted = rng.random() < distracted
    distraction = is_distracted * (np.arange(_DISTRACTORS) <= rng.integers(_DISTRACTORS))
    process = process._replace(reward=process.reward.astype(np.float32))
    return GradedTask(process, codes.astype(np.float32), 1.0 * distraction, scores, family)


class Graded(Tabular):
    def reset(self, task: Tree, key: Key) -> tuple[TabularState, Array]:
        state, code = super().reset(task, key)
        return state, _distracted(task, code, key)

    def step(self, task: Tree, state: TabularState, action: Array, key: Key) -> Step:
        step = super().step(task, state, action, key)
        observation = _distracted(task, step.observation, key)
        return Step(step.state, observation, step.reward, step.terminated, step.truncated)


def _distracted(task: GradedTask, code: Array, key: Key) -> Array:
    """[D + 8]. The coins are low bits, which a uniform draw from the same key does not read."""
    coins = (jax.random.bits(key, dtype=jnp.uint32) >> jnp.arange(_DISTRACTORS, dtype="uint32")) & 1
    return jnp.concatenate([code, task.distraction * coins])
