"""Generated tasks that are seen as pixels, and pay long after the move that earned it.

A hand on the bottom row throws balls at a row of lamps, and is paid for each that it puts out. They
are lit again only when few are left, so most flights pay nothing, and only keep the game going.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from disco._src.core.types import Array, Key
from disco._src.envs.base import ReferenceScores, Step
from disco._src.envs.generated.task_set import TaskSet

FAMILIES = ("solo", "pair")
_SIDE, _HORIZON = 8, 300


class JuggleTask(NamedTuple):
    moves: np.ndarray  # [3] int: what each action does to the hand.
    width: int
    height: int  # A flight is so many steps up, and as many down.
    reach: int  # The hand also covers so many cells to its right.
    in_play: np.ndarray  # [2] bool
    spared: int  # With so many lamps left, all are lit again.
    prize: float
    family: int


class JuggleState(NamedTuple):
    hand: Array  # [] int
    courses: Array  # [2] int: each ball's column, on a ring that unfolds its bounces off the walls.
    flights: Array  # [2] int: steps since each was thrown.
    lamps: Array  # [side] bool
    time: Array  # [] int


def draw_task(family: str, rng: np.random.Generator, family_index: int) -> JuggleTask:
    """`solo` has one ball. In `pair` one rises as the other falls."""
    height = int(rng.integers(5, _SIDE - 1, endpoint=True))
    return JuggleTask(
        moves=rng.permutation([-1, 0, 1]),
        width=int(rng.integers(5, _SIDE if family == "solo" else height + 1, endpoint=True)),
        height=height,
        reach=int(family == "pair" and rng.random() < 0.5),
        in_play=np.array([True, family == "pair"]),
        spared=int(rng.integers(0, 2, endpoint=True)),
        prize=np.exp(rng.uniform(np.log(0.3), np.log(3.0))),
        family=family_index,
    )


class Juggle(TaskSet):
    """A dropped ball ends the episode. A hand that moves as it throws shifts the ball's course."""

    num_actions = 3

    def reset(self, task: JuggleTask, key: Key) -> tuple[JuggleState, Array]:
        draws = jax.random.uniform(key, (2,))
        courses = (draws * _ring(task)).astype(jnp.int32)
        flights = jnp.array([1, 0]) * task.height
        hand = jnp.asarray(task.width // 2, jnp.int32)
        state = JuggleState(hand, courses, flights, jnp.arange(_SIDE) < task.width, jnp.int32(0))
        return state, _observe(task, state)

    def step(self, task: JuggleTask, state: JuggleState, action: Array, key: Key) -> Step:
        move = jnp.asarray(task.moves)[action]
        hand = jnp.clip(state.hand + move, 0, task.width - 1)
        flights = (state.flights + 1) % (2 * task.height)
        columns, _ = _cells(task, state.courses + 1, flights)
        landed, at_top = (task.in_play & (flights == at) for at in (0, task.height))
        dropped = (landed & ((columns < hand) | (columns > hand + task.reach))).any()
        hit = state.lamps & (at_top & (jnp.arange(_SIDE)[:, None] == columns)).any(axis=-1)
        lamps = state.lamps & ~hit
        lamps = jnp.where(lamps.sum() > task.spared, lamps, jnp.arange(_SIDE) < task.width)
        courses = (state.courses + 1 + landed * move) % _ring(task)
        state = JuggleState(hand, courses, flights, lamps, state.time + 1)
        reward = task.prize * hit.sum()
        return Step(state, _observe(task, state), reward, dropped, state.time >= _HORIZON)

    def reference_scores(self, task: JuggleTask) -> ReferenceScores:
        """1 never drops a ball, and hits a lamp with every throw."""
        tops = _HORIZON // (2 * task.height), (_HORIZON + task.height) // (2 * task.height)
        perfect = task.prize * jnp.sum(task.in_play * jnp.stack(tops))
        return ReferenceScores(self.random_score(task, _HORIZON, episodes=64), perfect)


def _ring(task: JuggleTask) -> int:
    return 2 * (task.width - 1)


def _cells(task: JuggleTask, courses: Array, flights: Array) -> tuple[Array, Array]:
    """The balls' columns [2] and rows [2]."""
    courses, flights = courses % _ring(task), flights % (2 * task.height)
    columns = jnp.minimum(courses, _ring(task) - courses)
    return columns, jnp.minimum(flights, 2 * task.height - flights)


def _observe(task: JuggleTask, state: JuggleState) -> Array:
    """[side, side, 2] bool: the balls and the hand, then the balls' trails and the lamps."""
    row, column = np.indices((_SIDE, _SIDE))

    def balls(ago: int) -> Array:
        columns, rows = _cells(task, state.courses - ago, state.flights - ago)
        return (task.in_play & (row[..., None] == rows) & (column[..., None] == columns)).any(-1)

    hand, lamps = (row == 0) & (column == state.hand), (row == _SIDE - 1) & state.lamps
    return jnp.stack([balls(0) | hand, balls(1) | lamps], axis=-1)
