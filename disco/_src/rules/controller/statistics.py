"""What the lifetime network knows of an agent's life. None of it depends on the reward's unit."""

from typing import Generic, NamedTuple, Self, TypeVar

import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from disco._src.core.types import Array


class Experienced(NamedTuple):
    """What the environment gave. Its means are slow, as values are relearned when they move."""

    reward: Array
    reward_size: Array
    squared_reward: Array
    is_rewarded: Array
    terminated: Array


class Estimated(NamedTuple):
    """What the agent made of it."""

    advantage: Array
    squared_advantage: Array
    value: Array
    squared_value: Array
    squared_gap: Array  # Between the legal actions' values and their mean.
    entropy: Array  # As a fraction of the most that the legal actions allow.
    squared_novelty_advantage: Array


class Visited(NamedTuple):
    novelty: Array
    squared_novelty: Array
    familiarity: Array  # The log of a step's visits, over those that chance would give it.


Record = TypeVar("Record", Experienced, Estimated, Visited)


class Averages(NamedTuple, Generic[Record]):
    """Moving averages of a record's N fields, in one vector. The last entry is their weight."""

    sums: Array  # [N + 1]

    @classmethod
    def zero(cls, kind: type[Record]) -> Self:
        return cls(jnp.zeros(len(kind._fields) + 1))

    def add(self, steps: Record, valid: Array, decay: float) -> Self:
        """Takes in the mean of `steps` [T, B] where `valid` [T, B] holds."""
        columns = jnp.where(valid, jnp.stack([*steps, valid]), 0).reshape(len(self.sums), -1)
        totals = columns.sum(axis=1)
        rate = jnp.where(totals[-1] > 0, 1 - decay, 0)
        return type(self)(self.sums + rate * (totals / jnp.maximum(totals[-1], 1) - self.sums))

    def means(self, kind: type[Record]) -> Record:
        return kind(*(self.sums[:-1] / jnp.maximum(self.sums[-1], 1e-12)))


def variance(mean: Array, mean_square: Array) -> Array:
    return jnp.maximum(mean_square - mean**2, 0)


# For each input, a usual value and the distance from it that counts as 1. Both are on a log scale
# where the name says so.
_USUAL = {
    "age": (0.5, 0.3),
    "log_updates": (5.5, 1.5),
    "log_reward_density": (-2.5, 2.5),
    "reward_sign": (0.3, 0.8),
    "reward_variability": (0.6, 0.4),
    "log_termination_rate": (-4.5, 2.0),
    "log_noise": (-1.5, 2.0),
    "log_action_gap": (-1.5, 2.0),
    "entropy": (0.4, 0.3),
    "log_novelty_spread": (-1.2, 1.2),
    "familiarity": (2.5, 2.0),
}
INPUTS, NUM_CLOCKS = tuple(_USUAL), 2
LENGTH, _USUAL_LENGTH = "log_length", (6.7, 1.5)
_WARM_UP = 8  # Updates before the statistics count in full.


class Life(NamedTuple):
    updates: Array  # []
    experienced: Averages[Experienced]
    estimated: Averages[Estimated]
    visited: Averages[Visited]

    @classmethod
    def new(cls) -> Self:
        zero = Averages.zero
        return cls(jnp.zeros(()), zero(Experienced), zero(Estimated), zero(Visited))

    @property
    def reward_sign(self) -> Array:
        """[], within ±1: the mean reward over its mean size."""
        got = self.experienced.means(Experienced)
        return got.reward / (got.reward_size + 1e-20)

    def inputs(self, rate_share: ArrayLike) -> Array:
        """[11], as in `INPUTS`. Each lies within ±1, however far a task is from the usual."""
        got, made = self.experienced.means(Experienced), self.estimated.means(Estimated)
        seen, noise = self.visited.means(Visited), variance(made.advantage, made.squared_advantage)
        ratios = {
            "age": (1 - jnp.asarray(rate_share), 1),
            "log_updates": (self.updates + 1, 1),
            "log_reward_density": (got.is_rewarded, 1),
            "reward_sign": (self.reward_sign, 1),
            "reward_variability": (variance(got.reward, got.squared_reward), got.squared_reward),
            "log_termination_rate": (got.terminated, 1),
            "log_noise": (noise, variance(made.value, made.squared_value)),
            "log_action_gap": (made.squared_gap, noise),
            "entropy": (made.entropy, 1),
            "log_novelty_spread": (variance(seen.novelty, seen.squared_novelty), seen.novelty**2),
            "familiarity": (seen.familiarity, 1),
        }
        top, bottom = jnp.array([ratios[name] for name in INPUTS], float).T
        x, is_log = top / (bottom + 1e-20), np.char.startswith(INPUTS, "log_")
        x = jnp.where(is_log, jnp.log(jnp.maximum(x, 1e-6)), x)
        centre, unit = np.array([*_USUAL.values()]).T
        trust = jnp.minimum(self.updates / _WARM_UP + (np.arange(len(x)) < NUM_CLOCKS), 1)
        return trust * jnp.tanh((x - centre) / unit)

    def length(self, rate_share: ArrayLike) -> Array:
        """[], within ±1: the updates of the whole lifetime, as told by the learning rate's fall.

        A rate that does not fall tells of an endless life. In the first updates, nothing is known.
        """
        updates = jnp.maximum(self.updates, 1) / jnp.maximum(1 - jnp.asarray(rate_share), 1e-6)
        centre, unit = _USUAL_LENGTH
        return (self.updates >= _WARM_UP) * jnp.tanh((jnp.log(updates) - centre) / unit)
