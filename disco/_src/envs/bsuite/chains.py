"""bsuite's games of exploration, memory and credit assignment, whose episodes have a set length."""

import dataclasses
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from disco._src.core.types import Array
from disco._src.envs.base import Step
from disco._src.envs.bsuite.game import Draws, Game, below, row

_COST_OF_GOING_RIGHT = 0.01  # All the way.
_MAPPING_SEED = 42
_DELAYS = (1, 3, 10, 30, 100)
_BEST_PAY = 1.1


class Sea(NamedTuple):
    right: ArrayLike  # [N, N] int: the action that goes right in each cell.
    is_stochastic: ArrayLike  # [] bool


class Diver(NamedTuple):
    depth: Array  # [] int
    column: Array  # [] int
    has_strayed: Array  # [] bool: it has gone left from the diagonal.


@dataclasses.dataclass(frozen=True)
class DeepSea(Game):
    """A diver sinks through a grid [N, N]. Only N moves to the right reach the treasure.

    In a stochastic sea one in N of those moves fails, and the bottom's corners pay noise. The score
    is 0 for what bsuite calls a bad episode, which goes left from the diagonal, and otherwise 1.
    """

    size: int
    num_actions = 2

    @property
    def uniforms(self) -> tuple[int, int]:
        return 0, 1

    def sea(self, is_stochastic: bool) -> Sea:
        """The task that bsuite has at this size."""
        right = np.random.RandomState(_MAPPING_SEED).binomial(1, 0.5, (self.size, self.size))
        return Sea(right.astype(np.int32), np.bool_(is_stochastic))

    def blank(self) -> Sea:
        return Sea(jnp.zeros((self.size, self.size), jnp.int32), jnp.zeros((), bool))

    def longest(self, own: Sea) -> int:
        return self.size

    def begin(self, own: Sea, uniform: Array) -> tuple[Diver, Array]:
        diver = Diver(jnp.int32(0), jnp.int32(0), jnp.zeros((), bool))
        return diver, self._grid(diver)

    def move(self, own: Sea, state: Diver, action: Array, draws: Draws) -> Step:
        depth, column, has_strayed = state
        last = self.size - 1
        goes_right = action == jnp.asarray(own.right)[depth, column]
        reward = goes_right * ((column == last) - _COST_OF_GOING_RIGHT / self.size)
        is_in_corner = (depth == last) & ((column == 0) | (column == last))
        reward += (is_in_corner & own.is_stochastic) * draws.normal

        slips = (draws.uniform[0] <= 1 / self.size) & own.is_stochastic
        shift = jnp.where(goes_right, (~slips).astype(jnp.int32), -1)
        has_strayed |= ~goes_right & (depth == column)
        diver = Diver(depth + 1, jnp.clip(column + shift, 0, last), has_strayed)
        is_over = depth == last
        return Step(diver, self._grid(diver), reward, is_over, score=is_over & ~has_strayed)

    def _grid(self, diver: Diver) -> Array:
        """[N, N]. It is empty once the diver has left the bottom row."""
        places = jnp.arange(self.size)
        return ((places[:, None] == diver.depth) & (places == diver.column)).astype(jnp.float32)


class Recall(NamedTuple):
    time: Array  # [] int
    bits: Array  # [N] bool
    query: Array  # [] int


@dataclasses.dataclass(frozen=True)
class MemoryChain(Game):
    """It shows N bits, and later asks for one of them. The task is the delay [] int.

    The observation [1, 2 + N] is the time left, the query and the bits. As in bsuite it lags by a
    step, so the first is shown twice.
    """

    bits: int
    num_actions = 2

    @property
    def uniforms(self) -> tuple[int, int]:
        return self.bits + 1, 0

    def blank(self) -> Array:
        return jnp.int32(0)

    def longest(self, own: Array) -> int:
        return int(own) + 1

    def begin(self, own: Array, uniform: Array) -> tuple[Recall, Array]:
        state = Recall(jnp.int32(0), uniform[:-1] < 0.5, below(self.bits, uniform[-1]))
        return state, self._observe(own, state)

    def move(self, own: Array, state: Recall, action: Array, draws: Draws) -> Step:
        is_over = state.time == own
        reward = is_over * jnp.where(action == state.bits[state.query], 1.0, -1.0)
        return Step(state._replace(time=state.time + 1), self._observe(own, state), reward, is_over)

    def _observe(self, delay: Array, state: Recall) -> Array:
        query = (state.time == delay - 1) * state.query
        bits = (state.time == 0) * jnp.where(state.bits, 1, -1)
        return row(1 - state.time / delay, query, bits)


class Walk(NamedTuple):
    time: Array  # [] int
    needs_umbrella: Array  # [] bool
    has_umbrella: Array  # [] bool


@dataclasses.dataclass(frozen=True)
class UmbrellaChain(Game):
    """The first action takes an umbrella or leaves it. The task is the length [] int.

    The last step pays 1 if that choice was right, and otherwise -1. Every other step pays 1 or -1
    at random, which the score leaves out. The observation [1, 3 + N] ends in N random bits.
    """

    distractors: int
    num_actions = 2

    @property
    def uniforms(self) -> tuple[int, int]:
        return 2 + self.distractors, 1 + self.distractors

    def blank(self) -> Array:
        return jnp.int32(0)

    def longest(self, own: Array) -> int:
        return int(own)

    def begin(self, own: Array, uniform: Array) -> tuple[Walk, Array]:
        coins = uniform < 0.5
        state = Walk(jnp.int32(0), coins[0], coins[1])
        return state, self._observe(own, state, coins[2:])

    def move(self, own: Array, state: Walk, action: Array, draws: Draws) -> Step:
        coins = draws.uniform < 0.5
        has_umbrella = jnp.where(state.time == 0, action == 1, state.has_umbrella)
        state = Walk(state.time + 1, state.needs_umbrella, has_umbrella)
        is_over = state.time == own
        wins = jnp.where(is_over, has_umbrella == state.needs_umbrella, coins[0])
        reward = jnp.where(wins, 1.0, -1.0)
        observation = self._observe(own, state, coins[1:])
        return Step(state, observation, reward, is_over, score=is_over * reward)

    def _observe(self, length: Array, state: Walk, distractors: Array) -> Array:
        return row(state.needs_umbrella, state.has_umbrella, 1 - state.time / length, distractors)


class Wait(NamedTuple):
    time: Array  # [] int
    choice: Array  # [] int: -1 before the first action.


@dataclasses.dataclass(frozen=True)
class DiscountingChain(Game):
    """The first action chooses to be paid 1 after 1, 3, 10, 30 or 100 steps.

    The task is the choice [] int that pays a tenth more.
    """

    episodes = 1000
    num_actions = len(_DELAYS)

    def blank(self) -> Array:
        return jnp.int32(0)

    def longest(self, own: Array) -> int:
        return _DELAYS[-1]

    def begin(self, own: Array, uniform: Array) -> tuple[Wait, Array]:
        return Wait(jnp.int32(0), jnp.int32(-1)), row(-1, 0)

    def move(self, own: Array, state: Wait, action: Array, draws: Draws) -> Step:
        choice = jnp.where(state.time == 0, action, state.choice).astype(jnp.int32)
        time = state.time + 1
        reward = (time == jnp.array(_DELAYS)[choice]) * jnp.where(choice == own, _BEST_PAY, 1.0)
        observation = row(choice, time / _DELAYS[-1])
        return Step(Wait(time, choice), observation, reward, time == _DELAYS[-1])
