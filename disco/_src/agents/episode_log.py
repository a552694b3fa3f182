"""Counts a life in episodes, over all of an agent's copies of the environment."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import jax.numpy as jnp

from disco._src.core.types import Array


class EpisodeLog(NamedTuple):
    """Episodes are numbered as they end, and those that end together by their copy.

    The fields' names are those of a checkpoint's arrays.
    """

    marks: Array  # [K] int: rising counts of episodes. The last is the budget.
    totals: Array  # [K]: the sum of the returns of the first so many episodes.
    best: Array  # []: the highest return within the budget.
    episodes: Array  # [] int. The last rollout may take it past the budget.
    rollouts: Array  # [] int

    @classmethod
    def empty(cls, marks: Sequence[int]) -> Self:
        none = jnp.zeros((), int)
        return cls(
            jnp.array(marks), jnp.zeros(len(marks)), jnp.full((), -jnp.inf, float), none, none
        )

    def add(self, returns: Array, ended: Array) -> Self:
        """Takes in a rollout, in which episodes with `returns` [T, B] have `ended` [T, B]."""
        returns = returns.reshape(-1, 1)
        ended = ended.reshape(-1, 1)
        numbers = self.episodes + jnp.cumsum(ended, axis=0)
        counts = ended & (numbers <= self.marks)  # [T * B, K]
        return self._replace(
            totals=self.totals + jnp.where(counts, returns, 0).sum(axis=0),
            best=jnp.maximum(self.best, jnp.where(counts[:, -1:], returns, -jnp.inf).max()),
            episodes=numbers[-1, 0],
            rollouts=self.rollouts + 1,
        )
