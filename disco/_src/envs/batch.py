"""B episodes that step together, as the collector needs them."""

import math
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from disco._src.core import trees
from disco._src.core.spaces import Mixed
from disco._src.core.types import Array, Key, Tree
from disco._src.envs.base import Environment, action_space_of
from disco._src.maths.rewriting import rewritten
from disco._src.runtime import cpu

# A CPU makes costly resets in rounds of this fraction of the batch, until none is left to make.
_RESET_FRACTION = 1 / 32
# An accelerator would wait for the host in each round, so it makes a reset for every step. It makes
# a whole rollout's ahead, in parallel, if they take no more than this.
MOST_BYTES_AHEAD = 2**25


class Transition(NamedTuple):
    """What one action in each episode led to. On a padding step, reward and flags are void."""

    state: Tree
    observation: Tree  # [B, ...]: the next episode's first, if one has ended and is not `final`.
    reward: Array  # [B] float
    terminated: Array  # [B] bool
    truncated: Array  # [B] bool
    final: Array  # [B] bool: the observation is an episode's last, so a padding step comes next.
    score: Array | None = None  # [B] float: the game's own reward, where the agent's differs.


class Batch(Protocol):
    def start(self, num_envs: int, key: Key) -> tuple[Tree, Tree]:
        """The state, and the observations [B, ...]."""

    def resume(self, state: Tree, observation: Tree, key: Key) -> tuple[Tree, Tree, Array]:
        """Readies a state to be stepped. Also [] bool: all its episodes had to start afresh."""

    def draw(self, length: int, num_envs: int, key: Key, reset_key: Key) -> Tree:
        """[T, ...]: the randomness of each step."""

    def step(self, state: Tree, action: Array, padding: Array, draws: Tree) -> Transition:
        """Takes `action` [B, ...], but where `padding` [B] holds it opens the next episode."""

    def action_mask(self, state: Tree, num_envs: int) -> Array | None:
        """[B, A] bool"""

    def stop(self, state: Tree, condition: Array) -> None:
        """If `condition` [] holds, frees whatever the state holds outside the program."""


class JittedBatch:
    """A Batch of pure environments, under `vmap`."""

    def __init__(self, env: Environment, task: Tree):
        self._env, self._task = env, task

    def start(self, num_envs: int, key: Key) -> tuple[Tree, Tree]:
        return jax.vmap(self._reset)(jax.random.split(key, num_envs))

    def resume(self, state: Tree, observation: Tree, key: Key) -> tuple[Tree, Tree, Array]:
        return state, observation, jnp.zeros((), bool)

    def draw(self, length: int, num_envs: int, key: Key, reset_key: Key) -> Tree:
        # A reset for every step, needed or not, is much faster than a branch, if it is cheap.
        openings: Tree = jax.random.split(reset_key, (length, num_envs))
        if self._resets_ahead(length * num_envs):
            openings = jax.vmap(self._open_all)(openings)
        return jax.random.split(key, (length, num_envs)), openings

    def step(self, state: Tree, action: Array, padding: Array, draws: Tree) -> Transition:
        keys, openings = draws
        after, reward, score, terminated, truncated = self._step_all(state, action, keys)
        restart = terminated | padding
        if isinstance(openings, tuple):  # They were made ahead. Otherwise they are keys.
            state, observation = trees.where(restart, openings, after)
        elif cpu.in_use():
            state, observation = self._reset_where(restart, openings, after)
        else:
            state, observation = trees.where(restart, self._open_all(openings), after)
        final = truncated & ~restart
        return Transition(state, observation, reward, terminated, truncated, final, score)

    def action_mask(self, state: Tree, num_envs: int) -> Array | None:
        # A state may hold no array, as a bandit's does.
        mask = jax.vmap(lambda x: self._env.action_mask(self._task, x), axis_size=num_envs)(state)
        if mask is None:
            return None
        if isinstance(space := self._env.action_space, Mixed):
            mask = jnp.pad(mask, ((0, 0), (0, space.box.policy_size)), constant_values=1)
        return mask.astype(bool)

    def stop(self, state: Tree, condition: Array) -> None:
        pass

    def _step_all(self, state: Tree, action: Array, keys: Key) -> Tree:
        step = jax.vmap(self._step)
        if cpu.in_use() and not self._env.costly_reset:  # A large simulator would trace for longer.
            step = rewritten(step, cpu.unfused_in_step)
        return step(state, action, keys)

    def _step(self, state: Tree, action: Array, key: Key) -> Tree:
        step = self._env.step(self._task, state, action, key)
        reward = jnp.reshape(step.reward, ()).astype(float)
        score = None if step.score is None else jnp.reshape(step.score, ()).astype(float)
        flags = (jnp.reshape(x, ()).astype(bool) for x in (step.terminated, step.truncated))
        return (step.state, step.observation), reward, score, *flags

    def _reset(self, key: Key) -> tuple[Tree, Tree]:
        opening = self._env.reset(self._task, key)
        # A reset often holds Python numbers, and a loop's carry must keep one type.
        action = action_space_of(self._env).blank
        step = jax.eval_shape(self._env.step, self._task, opening[0], action, key)
        return jax.tree.map(_promoted, opening, (step.state, step.observation))

    def _open_all(self, keys: Key) -> tuple[Tree, Tree]:
        state, observation = jax.vmap(lambda key: self._env.reset(self._task, key))(keys)
        return state, observation

    def _resets_ahead(self, count: int) -> bool:
        if not self._env.costly_reset:
            return True
        if cpu.in_use():
            return False
        opening = jax.eval_shape(self._env.reset, self._task, jax.random.key(0))
        return count * trees.num_bytes(opening) <= MOST_BYTES_AHEAD

    def _reset_where(self, wanted: Array, keys: Key, episodes: Tree) -> Tree:
        """`episodes` [B, ...], with those where `wanted` [B] holds opened from their `keys` [B]."""
        size = len(wanted)

        def reset_some(carry: Tree) -> Tree:
            wanted, episodes = carry
            # Spare rows lie past the end, where a write is dropped.
            (rows,) = jnp.nonzero(wanted, size=math.ceil(size * _RESET_FRACTION), fill_value=size)
            openings = self._open_all(keys[rows % size])
            episodes = jax.tree.map(
                lambda old, new: old.at[rows].set(_promoted(new, old), mode="drop"),
                episodes,
                openings,
            )
            return wanted.at[rows].set(False, mode="drop"), episodes

        return jax.lax.while_loop(lambda carry: carry[0].any(), reset_some, (wanted, episodes))[1]


class GroupedBatch(JittedBatch):
    """Neighbouring episodes share their start, and none is followed by another.

    The state holds the observation too, which an episode that has ended goes on showing.
    """

    def __init__(self, env: Environment, task: Tree, group_size: int):
        super().__init__(env, task)
        self._group_size = group_size

    def start(self, num_envs: int, key: Key) -> tuple[Tree, Tree]:
        openings = super().start(num_envs // self._group_size, key)
        state = trees.index(openings, jnp.arange(num_envs) // self._group_size)
        return state, state[1]

    def draw(self, length: int, num_envs: int, key: Key, reset_key: Key) -> Tree:
        return jax.random.split(key, (length, num_envs))

    def step(self, state: Tree, action: Array, padding: Array, draws: Tree) -> Transition:
        after, reward, score, terminated, truncated = self._step_all(state[0], action, draws)
        state, over = trees.where(padding, state, after), padding | terminated | truncated
        return Transition(state, state[1], reward, terminated, truncated, over, score)

    def action_mask(self, state: Tree, num_envs: int) -> Array | None:
        return super().action_mask(state[0], num_envs)


def _promoted(x: ArrayLike, like: Array) -> ArrayLike:
    """`x` in a type that holds `like` too. A random key stays as it is."""
    return x if trees.is_key(like) else jnp.asarray(x, jnp.result_type(x, like.dtype))
