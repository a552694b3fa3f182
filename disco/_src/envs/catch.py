"""Catch, at any size."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from disco._src.core.errors import InputError
from disco._src.core.types import Array, Key, Tree
from disco._src.envs.base import Environment, ReferenceScores, Step

_MAX_SIDE = 1000


class CatchState(NamedTuple):
    ball_row: Array  # [] int
    ball_column: Array  # [] int
    paddle_column: Array  # [] int


class Catch(Environment):
    """A ball falls one row a step from a random column. The paddle goes left, stays or goes right.

    The last step pays 1 for a catch and -1 for a miss. The observation is the board,
    [rows, columns], with ones at the ball and the paddle.
    """

    num_actions = 3

    def __init__(self, rows: int = 10, columns: int = 5):
        if not (2 <= rows <= _MAX_SIDE and 1 <= columns <= _MAX_SIDE):
            raise InputError(
                f"Catch has 2 to {_MAX_SIDE} rows and 1 to {_MAX_SIDE} columns, "
                f"not {rows}x{columns}"
            )
        self.rows, self.columns = rows, columns

    def reset(self, task: Tree, key: Key) -> tuple[CatchState, Array]:
        return self.drop(jax.random.randint(key, (), 0, self.columns, jnp.int32))

    def drop(self, ball_column: Array) -> tuple[CatchState, Array]:
        """As `reset`, with the ball in this column []."""
        state = CatchState(jnp.int32(0), ball_column, jnp.int32(self.columns // 2))
        return state, self._board(state)

    def step(self, task: Tree, state: CatchState, action: Array, key: Key) -> Step:
        return self.move(state, action)

    def move(self, state: CatchState, action: Array) -> Step:
        """As `step`, which draws nothing."""
        paddle_column = jnp.clip(state.paddle_column + action - 1, 0, self.columns - 1)
        state = CatchState(state.ball_row + 1, state.ball_column, paddle_column)
        landed = state.ball_row == self.rows - 1
        reward = landed * jnp.where(paddle_column == state.ball_column, 1.0, -1.0)
        return Step(state, self._board(state), reward, terminated=landed)

    def reference_scores(self, task: Tree) -> ReferenceScores:
        # On a wide, low board some balls land out of the paddle's reach.
        distances = (abs(column - self.columns // 2) for column in range(self.columns))
        reachable = sum(distance < self.rows for distance in distances)
        return ReferenceScores(2 / self.columns - 1, 2 * reachable / self.columns - 1)

    def _board(self, state: CatchState) -> Array:
        row, column = jnp.arange(self.rows)[:, None], jnp.arange(self.columns)
        ball = (row == state.ball_row) & (column == state.ball_column)
        paddle = (row == self.rows - 1) & (column == state.paddle_column)
        return (ball | paddle).astype(float)
