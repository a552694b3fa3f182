"""Tabular tasks in which the present shows too little: they need a memory, or a long horizon."""

from typing import NamedTuple

import numpy as np

from disco._src.envs.generated import graded
from disco._src.envs.generated.graded import ACTIONS, STATES, GradedTask
from disco._src.envs.generated.tabular import Process


class Masked(NamedTuple):
    process: Process
    looks: np.ndarray  # [S] int: the state whose code each one shows.


def signpost(rng: np.random.Generator) -> Masked:
    """A road forks at its end, and only a sign near its start tells which way pays.

    Each stretch of the road has one action that leads on.
    """
    next_state, reward, terminal, start = graded.blank_tables()
    ways, length = int(rng.integers(2, ACTIONS + 1)), int(np.exp(rng.uniform(1.1, 3.2)))
    road = np.arange(ways * length).reshape(ways, length)
    next_state[road] = road[..., None]
    next_state[road[:, :-1], rng.integers(ways, size=length - 1)] = road[:, 1:]
    terminal[road[:, -1]], reward[road[:, -1], np.arange(ways)] = True, 1
    start[road[:, 0]] = 1 / ways
    looks, sign = np.arange(STATES) % length, road[:, rng.integers(1 + length // 3)]
    looks[sign] = sign
    return Masked(Process(next_state, reward, terminal, start, ways, 2 * ways * length), looks)


def fog(rng: np.random.Generator) -> Masked:
    """A maze in which a cell shows only which moves are blocked, and one of a few colours."""
    process = graded.maze(rng)
    blocked = (process.next_state == np.arange(STATES)[:, None]) @ 2 ** np.arange(ACTIONS)
    colours = rng.integers(rng.integers(1, 5), size=STATES)
    return Masked(process, blocked + 2**ACTIONS * colours)


def harvest(rng: np.random.Generator) -> Masked:
    """Two to four times, sow one of several crops and wait for it. Slow ones tend to pay more."""
    next_state, reward, terminal, start = graded.blank_tables()
    seasons, crops = int(rng.integers(2, 5)), int(rng.integers(2, ACTIONS + 1))
    field = 0
    for season in range(seasons):
        shares = rng.dirichlet(np.full(crops, 0.5))
        waits = 1 + (shares * (STATES // seasons - crops - 2)).astype(int)
        ends = field + np.cumsum(waits)
        between = np.arange(field + 1, ends[-1] + 1)
        next_state[field], next_state[between] = (
            np.resize(ends - waits + 1, ACTIONS),
            between[:, None] + 1,
        )
        field = ends[-1] + 1
        pay = 1 + 0.6 * shares + 0.1 * rng.normal(size=crops)
        next_state[ends], reward[ends], terminal[ends] = field, pay[:, None], season == seasons - 1
    noise = rng.choice([0, 0, 0.2])
    process = Process(next_state, reward, terminal, start, crops, STATES, 0.0, noise)
    return Masked(process, np.arange(STATES))


FAMILIES = {draw.__name__: draw for draw in (signpost, fog, harvest)}


def draw_task(family: str, rng: np.random.Generator, family_index: int) -> GradedTask:
    """Its optimal score is that of an agent that sees the true state."""
    while True:
        process, looks = FAMILIES[family](rng)
        if scores := graded.clear_scores(process):
            break
    task = graded.shown(process, scores, rng, 0.15, family_index)
    return task._replace(observation=task.observation[looks])
