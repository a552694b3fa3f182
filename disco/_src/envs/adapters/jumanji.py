"""Jumanji's single-agent environments, with their action masks."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import jumanji
import numpy as np

from disco._src.core.errors import InputError
from disco._src.core.types import Array, Key, Tree
from disco._src.envs.adapters import actions
from disco._src.envs.base import Environment, Step
from disco._src.maths import loops

_NEVER = np.iinfo(np.int32).max


def names() -> list[str]:
    return sorted(jumanji.registered_environments())


class JumanjiState(NamedTuple):
    game: Tree
    action_mask: Array | None  # [A] bool
    time: Array  # [] int


class Jumanji(Environment):
    """`options` go to its constructor. An action of several parts is one of a grid."""

    costly_reset = True

    def __init__(self, name: str, /, **options: Any):
        env: Any = jumanji.make(name, **options)
        self._env = env
        _, opening = jax.eval_shape(env.reset, jax.random.key(0))
        sizes = tuple(np.ravel(getattr(env.action_spec, "num_values", ())).tolist())
        mask = getattr(opening.observation, "action_mask", None)
        if not sizes or opening.reward.shape or (mask is not None and mask.shape != sizes):
            raise InputError("it moves several agents or machines at once, which is not supported")
        self._actions = actions.combinations(sizes).reshape(-1, *env.action_spec.shape)
        self.num_actions = len(self._actions)

        # Jumanji reports its time limit as a real end, so the limit is kept from it.
        self._time_limit = options.get("time_limit") or getattr(env, "time_limit", _NEVER)
        env.time_limit = _NEVER

        # Each round of 2048's loops takes one of two indices further along a row.
        longest_loop = 2 * env.board_size if name.startswith("Game2048") else None
        self._step = loops.bounded(env.step, longest_loop)
        self._reset = loops.bounded(env.reset, longest_loop)

    def reset(self, task: Tree, key: Key) -> tuple[JumanjiState, Tree]:
        game, timestep = self._reset(key)
        return _convert(game, timestep.observation, jnp.int32(0))

    def step(self, task: Tree, state: JumanjiState, action: Array, key: Key) -> Step:
        game, timestep = self._step(state.game, jnp.asarray(self._actions)[action])
        state, observation = _convert(game, timestep.observation, state.time + 1)
        truncated = state.time >= self._time_limit
        return Step(state, observation, timestep.reward, timestep.last(), truncated)

    def action_mask(self, task: Tree, state: JumanjiState) -> Array | None:
        return state.action_mask


def _convert(game: Tree, observation: Any, time: Array) -> tuple[JumanjiState, Tree]:
    parts = observation._asdict()
    parts.pop("step_count", None)  # It reaches thousands, and would drown the other inputs.
    mask = parts["action_mask"].ravel() if "action_mask" in parts else None
    return JumanjiState(game, mask, time), parts
