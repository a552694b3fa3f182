"""XLand-MiniGrid's ports of MiniGrid (Nikulin et al. 2024)."""

import contextlib
from typing import Any

import jax
import jax.numpy as jnp
import xminigrid
from xminigrid.core.constants import LOS_BLOCKING, NUM_COLORS, NUM_TILES, Tiles

from disco._src.core.errors import InputError, check_known
from disco._src.core.types import Array, Key, Tree
from disco._src.envs.base import Environment, Step

_OPTIONS = {"view_size": 3, "max_steps": 1}  # With their least values.
_DIRECTIONS = 4


def names() -> list[str]:
    return list(xminigrid.registered_environments())


class XMiniGrid(Environment):
    """The agent sees the tiles ahead of it, the way that it faces, and what it carries.

    The library shows every tile. Here walls and shut doors hide those behind them, as in MiniGrid.
    """

    costly_reset = True

    def __init__(self, name: str, /, **options: Any):
        if name.startswith("XLand"):
            raise InputError(
                "its goals come from rule sets that are pickles, which are never loaded; "
                "choose one of the MiniGrid-* games"
            )
        check_known("option", options, [*_OPTIONS, "see_through_walls"])
        # MiniGrid's own empty rooms hide nothing.
        self._sees_through = options.pop("see_through_walls", name.startswith("MiniGrid-Empty"))
        if not isinstance(self._sees_through, int):
            raise InputError(f"see_through_walls is True or False, not {self._sees_through!r}")
        for key, value in options.items():
            if type(value) is not int or value < _OPTIONS[key]:
                raise InputError(f"{key} is a whole number from {_OPTIONS[key]}, not {value!r}")
        self._env, self._params = xminigrid.make(name, **options)
        if self._params.view_size % 2 == 0:
            raise InputError("view_size must be odd, so that the agent stands in the middle")
        self.num_actions = int(self._env.num_actions(self._params))
        self._constants = [x for x in ("rule_encoding", "goal_encoding") if self._is_constant(x)]

    def reset(self, task: Tree, key: Key) -> tuple[Tree, Tree]:
        timestep = self._env.reset(self._params, key)
        return timestep.state, _observe(timestep, self._sees_through)

    def step(self, task: Tree, state: Tree, action: Array, key: Key) -> Step:
        # Under `vmap`, a rule or goal that is read from the state runs the code of every kind.
        blank = self._env.reset(self._params, jax.random.key(0))
        state = state.replace(**{name: getattr(blank.state, name) for name in self._constants})
        timestep = self._env.step(self._params, blank.replace(state=state), action)
        terminated = timestep.discount == 0
        return Step(
            timestep.state,
            _observe(timestep, self._sees_through),
            timestep.reward,
            terminated,
            timestep.last(),
        )

    def _is_constant(self, name: str) -> bool:
        """Whether this part of the state is the same in every episode."""

        def part(key: Key) -> Array:
            return getattr(self._env.reset(self._params, key).state, name)

        with contextlib.suppress(ValueError):
            jax.eval_shape(jax.vmap(part, out_axes=None), jax.random.split(jax.random.key(0)))
            return True
        return False


def _observe(timestep: Any, sees_through: bool) -> dict[str, Array]:
    agent = timestep.state.agent
    tiles = timestep.observation
    if not sees_through:
        is_clear = ~jnp.isin(tiles[..., 0], LOS_BLOCKING)
        tiles = jnp.where(_visible(is_clear)[..., None], tiles, Tiles.EMPTY)
    return {
        "view": _one_hot(tiles),  # [V, V, 25] bool
        "direction": agent.direction == jnp.arange(_DIRECTIONS),  # [4] bool
        "pocket": _one_hot(agent.pocket),  # [25] bool
    }


def _visible(is_clear: Array) -> Array:
    """[V, V] bool: what is seen from the middle of the last row, past tiles that are `is_clear`.

    Light spreads along a row as far as a wall, and from each clear tile to the three ahead of it.
    The library's own version takes one tile at a time.
    """

    def widened(x: Array, sides: Array) -> Array:
        padded = jnp.pad(sides, 1)
        return x | padded[:-2] | padded[2:]

    lit, rows = jnp.arange(len(is_clear)) == len(is_clear) // 2, []
    for clear in is_clear[::-1]:
        stretch = jnp.cumsum(~clear)  # [V]: equal for clear tiles with no wall between them.
        through = clear & ((stretch[:, None] == stretch) & lit & clear).any(axis=1)
        rows.append(widened(lit | through, through))
        lit = widened(through, through)
    return jnp.stack(rows[::-1])


def _one_hot(tiles: Array) -> Array:
    """[..., 25] bool, from the numbers [..., 2] of a tile's kind and its colour."""
    channel = jnp.arange(NUM_TILES + NUM_COLORS)
    return (tiles[..., :1] == channel) | (tiles[..., 1:] + NUM_TILES == channel)
