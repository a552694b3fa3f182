"""Pgx's board and card games (Koyamada et al. 2023), against opponents that move at random."""

from typing import Any

import jax
import jax.numpy as jnp
import pgx

from disco._src.core.errors import InputError
from disco._src.core.types import Array, Key, Tree
from disco._src.envs.base import Environment, Step
from disco._src.maths import loops

_AGENT = 0  # Pgx draws which player opens, so a fixed id takes every seat.
# Pgx cuts these games short with no result. At Go's limit the board is counted, which ends it.
_MOVE_LIMITS = {
    "animal_shogi": 256,
    "chess": 512,
    "gardner_chess": 256,
    "shogi": 512,
}
# The most moves that the others make between two of the agent's. Elsewhere two players alternate.
_OTHERS_MOVES = {"backgammon": 4, "bridge_bidding": 3, "leduc_holdem": 2, "sparrow_mahjong": 2}
_ENDS_UNPLAYED = "sparrow_mahjong"  # Now and then, before the agent's first move.
# Go floods its board to count territory. On the large board, all 361 rounds would cost an
# accelerator more than its waits for the few that are needed.
_LONGEST_LOOPS = {"go_9x9": 81}


def names() -> list[str]:
    return list(pgx.available_envs())


class Pgx(Environment):
    """A step is the agent's move, and all that the others do before its next."""

    costly_reset = True

    def __init__(self, name: Any, /, **options: Any):
        if name == "2048" or name.startswith("minatar"):
            raise InputError(
                "it has no opponent; use jumanji/Game2048-v1 or gymnax's MinAtar, "
                "such as gymnax/Breakout-MinAtar"
            )
        if options:
            raise InputError(f"Pgx's games have no options, so leave out {', '.join(options)}")
        self._env = pgx.make(name)
        self._move = loops.bounded(self._env.step, _LONGEST_LOOPS.get(name))
        self._move_limit = _MOVE_LIMITS.get(name)
        self._others_moves = _OTHERS_MOVES.get(name, 1)
        self._most_deals = None if name == _ENDS_UNPLAYED else 1
        self.num_actions = jax.eval_shape(self._env.init, jax.random.key(0)).legal_action_mask.size

    def reset(self, task: Tree, key: Key) -> tuple[Tree, Tree]:
        def deal(carry: tuple[Tree, Key]) -> tuple[Tree, Key]:
            key, deal_key, others_key = jax.random.split(carry[1], 3)
            return self._others_move(self._env.init(deal_key), others_key)[0], key

        undealt = self._env.init(key).replace(terminated=jnp.bool_(True))
        start = undealt, key
        game, _ = loops.while_loop(lambda carry: carry[0].terminated, deal, start, self._most_deals)
        return game, game.observation

    def step(self, task: Tree, state: Tree, action: Array, key: Key) -> Step:
        chance_key, others_key = jax.random.split(key)
        game, reward = self._others_move(self._move(state, action, chance_key), others_key)
        if self._move_limit is None:
            return Step(game, game.observation, reward, game.terminated)
        is_cut = (game._step_count >= self._move_limit) & (reward == 0)
        # The limit may fall at the opponent's turn, and a value is read from the agent's side.
        observation = self._env._observe(game, jnp.int32(_AGENT))
        return Step(game, observation, reward, game.terminated & ~is_cut, is_cut)

    def action_mask(self, task: Tree, state: Tree) -> Array:
        return state.legal_action_mask

    def _others_move(self, game: Tree, key: Key) -> tuple[Tree, Array]:
        """The game at the agent's turn or its end, and the agent's reward [] from `game` on."""

        def is_theirs(carry: tuple[Tree, Array, Key]) -> Array:
            return ~carry[0].terminated & (carry[0].current_player != _AGENT)

        def move(carry: tuple[Tree, Array, Key]) -> tuple[Tree, Array, Key]:
            game, reward, key = carry
            key, action_key, chance_key = jax.random.split(key, 3)
            legal = game.legal_action_mask  # [A] bool
            action = jax.random.choice(action_key, legal.size, p=legal / legal.sum())
            game = self._move(game, action, chance_key)
            return game, reward + game.rewards[_AGENT], key

        start = game, game.rewards[_AGENT], key
        return loops.while_loop(is_theirs, move, start, self._others_moves)[:2]
