"""Generated tasks that are seen as pixels: a player among prizes and hazards on a small board.

Objects appear at random, so no table could hold the states, and an agent must generalise.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from disco._src.core.types import Array, Key
from disco._src.envs.base import ReferenceScores, Step
from disco._src.envs.generated.task_set import TaskSet

FAMILIES = ("forage", "rain")
_SIDE = 6
_OBJECTS = 6
_HORIZON = 100
_MOVES = np.array([(0, 0), (0, 1), (1, 0), (0, -1), (-1, 0)])


class ArcadeTask(NamedTuple):
    moves: np.ndarray  # [5, 2] int: what each action does.
    kind: np.ndarray  # [O] int: 1 is a prize, 2 a hazard, and 3 an object that is not in play.
    drift: np.ndarray  # [O, 2] int: how each object moves. It enters at the edge that it leaves.
    period: int  # Steps between two moves of the objects.
    channels: np.ndarray  # [3] int: what each channel shows. 0 is the player.
    prize: float
    ideal_prizes: float  # In one episode.
    family: int


class ArcadeState(NamedTuple):
    player: Array  # [2] int
    objects: Array  # [O, 2] int
    time: Array  # [] int


def draw_task(family: str, rng: np.random.Generator, family_index: int) -> ArcadeTask:
    """In `forage` objects lie still until they are taken. In `rain` they cross the board."""
    prizes, hazards = rng.integers(1, 2, endpoint=True), rng.integers(1, 4, endpoint=True)
    kind = np.repeat([1, 2, 3], [prizes, hazards, _OBJECTS - prizes - hazards])
    drift_of_kind = _MOVES[rng.integers(1, len(_MOVES), 4)] * (family == "rain")
    # The mean number of moves from one random cell to the nearest of so many others.
    cells = np.stack(np.divmod(np.arange(_SIDE**2), _SIDE), axis=-1)
    distances = np.abs(cells[:, None] - cells).sum(axis=-1)
    nearest = sum(np.mean((distances > d).mean(axis=1) ** prizes) for d in range(2 * _SIDE))
    return ArcadeTask(
        moves=rng.permutation(_MOVES),
        kind=kind,
        drift=drift_of_kind[kind],
        period=int(rng.integers(2, 4, endpoint=True)),
        channels=rng.permutation(3),
        prize=np.exp(rng.uniform(np.log(0.3), np.log(3.0))),
        ideal_prizes=_HORIZON / nearest,
        family=family_index,
    )


class Arcade(TaskSet):
    """A prize pays, and comes back elsewhere. A hazard ends the episode."""

    num_actions = len(_MOVES)

    def reset(self, task: ArcadeTask, key: Key) -> tuple[ArcadeState, Array]:
        cells = _random_cells(key, _OBJECTS + 1)
        state = ArcadeState(cells[0], cells[1:], jnp.int32(0))
        return state, _observe(task, state)

    def step(self, task: ArcadeTask, state: ArcadeState, action: Array, key: Key) -> Step:
        player = jnp.clip(state.player + jnp.asarray(task.moves)[action], 0, _SIDE - 1)
        touched = (state.objects == player).all(axis=-1)
        taken, time = touched & (task.kind == 1), state.time + 1
        objects = state.objects + task.drift * (time % task.period == 0)
        gone = taken | ((objects < 0) | (objects >= _SIDE)).any(axis=-1)
        edge = jnp.where(task.drift > 0, 0, _SIDE - 1)
        fresh = jnp.where(task.drift == 0, _random_cells(key, _OBJECTS), edge)
        state = ArcadeState(player, jnp.where(gone[:, None], fresh, objects), time)
        # A prize that lands on a hazard covers it, or it could never be taken.
        hit = (touched & (task.kind == 2)).any() & ~taken.any()
        return Step(state, _observe(task, state), task.prize * taken.sum(), hit, time >= _HORIZON)

    def reference_scores(self, task: ArcadeTask) -> ReferenceScores:
        """1 is a player who walks straight to the nearest of fresh prizes, and meets no hazard."""
        return ReferenceScores(self.random_score(task, _HORIZON), task.prize * task.ideal_prizes)


def _random_cells(key: Key, count: int) -> Array:
    """[count, 2] int"""
    return (jax.random.uniform(key, (count, 2)) * _SIDE).astype(jnp.int32)


def _observe(task: ArcadeTask, state: ArcadeState) -> Array:
    """[side, side, 3] bool"""
    cells = jnp.concatenate([state.player[None], state.objects])
    kind = jnp.concatenate([jnp.zeros(1, int), task.kind])
    channel = jnp.argmax(kind[:, None] == task.channels, axis=-1)
    pixel = jnp.where(kind < 3, (cells[:, 0] * _SIDE + cells[:, 1]) * 3 + channel, -1)
    return (pixel[:, None] == jnp.arange(3 * _SIDE**2)).any(axis=0).reshape(_SIDE, _SIDE, 3)
