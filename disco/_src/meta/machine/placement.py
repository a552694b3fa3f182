"""How many agents of each cohort each device takes.

There are C cohorts and D devices, and a placement is an array [C, D] of counts.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

# Every device reserves as much as the fullest needs. In all, that may be this much of the least.
_MOST_MEMORY = 1.25


class Load(NamedTuple):
    """What one cohort asks of the devices."""

    agents: int
    num_bytes: Sequence[int]  # [K]: that one agent keeps between meta-steps, in each of K arrays.
    rollouts: float  # That one agent goes through in a meta-step.
    batch: int  # So many agents take a device little longer than one.


def place(loads: Sequence[Load], devices: int) -> np.ndarray:
    """The fastest of a few placements that leave no device idle, and waste little memory.

    Dealing agents out like cards evens out the environments' costs. But each device then goes
    through every environment in turn, so where a batch is nearly free, cohorts are kept together.
    """
    options = [_dealt(loads, devices), _dealt_by_size(loads, devices)]
    if any(load.batch > 1 for load in loads):
        options += [_apart(loads, devices), _in_a_row(loads, devices)]
    busy = min(devices, sum(load.agents for load in loads))
    options = [counts for counts in options if counts.any(axis=0).sum() == busy]
    least = _memory(loads, np.array([[load.agents] for load in loads]))
    allowed = max(_MOST_MEMORY * least, min(_memory(loads, counts) for counts in options))
    options = [counts for counts in options if _memory(loads, counts) <= allowed]
    return min(options, key=lambda counts: _duration(loads, counts))


def _memory(loads: Sequence[Load], counts: np.ndarray) -> int:
    """The bytes of the whole state."""
    held = counts.T @ np.array([load.num_bytes for load in loads], np.int64)  # [D, K]
    return int(held.max(axis=0).sum()) * len(held)


def _duration(loads: Sequence[Load], counts: np.ndarray) -> float:
    """The rollouts that the slowest device goes through, one after another."""
    batches = np.ceil(counts / np.array([[load.batch] for load in loads]))
    return float((np.array([load.rollouts for load in loads]) @ batches).max())


def _dealt(loads: Sequence[Load], devices: int) -> np.ndarray:
    """Equal shares of each cohort. The agents left over go to the devices with the least work."""
    counts = np.array([[load.agents // devices] * devices for load in loads])
    rollouts = np.array([load.rollouts for load in loads])
    sizes = _sizes(loads)
    for cohort in np.lexsort((-sizes, -rollouts)):
        emptiest = np.lexsort((sizes @ counts, rollouts @ counts))
        counts[cohort, emptiest[: loads[cohort].agents % devices]] += 1
    return counts


def _dealt_by_size(loads: Sequence[Load], devices: int) -> np.ndarray:
    """The largest agents first, and each to the device that holds the fewest bytes."""
    counts = np.zeros((len(loads), devices), int)
    sizes = _sizes(loads)
    for cohort in np.argsort(-sizes, kind="stable"):
        for _ in range(loads[cohort].agents):
            counts[cohort, np.argmin(sizes @ counts)] += 1
    return counts


def _apart(loads: Sequence[Load], devices: int) -> np.ndarray:
    """Each cohort on devices of its own. With too few of those, the shortest cohorts share."""
    agents = np.array([load.agents for load in loads])
    rollouts = np.array([load.rollouts for load in loads])
    pieces = np.ones(len(loads), int)
    while pieces.sum() < min(devices, agents.sum()):
        pieces[np.argmax(rollouts * agents / pieces * (pieces < agents))] += 1
    counts = np.zeros((len(loads), devices), int)
    for cohort in np.argsort(-rollouts, kind="stable"):
        for piece in np.array_split(np.arange(agents[cohort]), pieces[cohort]):
            counts[cohort, np.argmin(rollouts @ (counts > 0))] += len(piece)
    return counts


def _in_a_row(loads: Sequence[Load], devices: int) -> np.ndarray:
    """The agents in order, cut into stretches of equal bytes."""
    cohorts = np.repeat(np.arange(len(loads)), [load.agents for load in loads])
    sizes = _sizes(loads)[cohorts]
    middles = (np.cumsum(sizes) - sizes / 2) / sizes.sum()
    counts = np.zeros((len(loads), devices), int)
    np.add.at(counts, (cohorts, (middles * devices).astype(int)), 1)
    return counts


def _sizes(loads: Sequence[Load]) -> np.ndarray:
    """[C]: an agent's bytes, and never 0."""
    return np.array([max(sum(load.num_bytes), 1) for load in loads], np.int64)
