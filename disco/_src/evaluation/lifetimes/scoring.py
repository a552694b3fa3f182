"""The score of a policy: its mean raw return over whole episodes."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from disco._src.agents import rollout
from disco._src.agents.rollout import ActorState, Policy
from disco._src.core import trees
from disco._src.core.types import Array, Key, Tree
from disco._src.envs.base import AnyEnvironment, Environment
from disco._src.maths.loops import largest_in_batch
from disco._src.runtime import cpu

# Steps between two looks at which episodes are still running. An accelerator waits for each look.
_STRETCH = 16
# The longest of many episodes is far longer than most. So a CPU, whose time goes with the episodes
# that it steps, gathers the running ones into blocks.
_MANY_EPISODES = 129
_BLOCK = 32


class Score(NamedTuple):
    mean_return: Array  # []
    unfinished: Array  # [] int: episodes that the cap ended. Each counts with its return so far.


class _Episodes(NamedTuple):
    actor: ActorState
    running: Array  # [B] bool
    returns: Array  # [B]


def score_episodes(
    env: AnyEnvironment,
    task: Tree,
    policy: Policy,
    memory: Tree,
    episodes: int,
    max_steps: int,
    key: Key,
    greedy: bool = False,
    handle: Array | None = None,
) -> Score:
    """Opens so many episodes and plays them.

    `memory` [episodes, ...] is the policy's first, and `handle` is as for `rollout.start`.
    """
    start_key, play_key = jax.random.split(key)
    # No episode follows one of a group, so no reset is compiled into the loop, or run there.
    group_size = 1 if isinstance(env, Environment) else None
    actor = rollout.start(env, task, episodes, start_key, memory, group_size, handle)
    in_blocks = group_size is not None and cpu.in_use() and episodes >= _MANY_EPISODES
    return score_policy(
        env, task, policy, actor, max_steps, play_key, greedy, group_size, in_blocks
    )


def score_policy(
    env: AnyEnvironment,
    task: Tree,
    policy: Policy,
    actor: ActorState,
    max_steps: int,
    key: Key,
    greedy: bool = False,
    group_size: int | None = None,
    in_blocks: bool = False,
) -> Score:
    """Plays the one episode that each environment of `actor` has just opened.

    Taking instead the first episodes to finish would favour the short ones. To be played
    `in_blocks`, the policy must treat every episode alike.
    """
    count = len(actor.first)
    stretch = 1 if cpu.in_use() and not in_blocks else min(_STRETCH, max_steps)
    take_steps = functools.partial(
        rollout.play, env, task, policy, greedy=greedy, group_size=group_size, scored=True
    )

    def draw(time: Array) -> Tree:
        """[B, ...]: one step's, which so depend neither on the stretch nor on the blocks."""
        step_key = jax.random.fold_in(key, time)
        return trees.index(rollout.draw(env, task, 1, count, step_key, group_size), 0)

    def play(times: Array, episodes: _Episodes, draws: Tree) -> _Episodes:
        actor, steps, _ = take_steps(episodes.actor, draws)

        def add(sums: Tree, step: Tree) -> tuple[Tree, None]:
            running, returns = sums
            reward, continues, is_allowed = step
            returns += jnp.where(running & is_allowed, reward, 0)
            return (running & (continues | ~is_allowed), returns), None

        seen = steps.reward, steps.continues, times < max_steps
        return _Episodes(actor, *jax.lax.scan(add, episodes[1:], seen)[0])

    def play_stretch(carry: tuple[Array, _Episodes]) -> tuple[Array, _Episodes]:
        time, episodes = carry
        times = time + jnp.arange(stretch)
        play_these = functools.partial(play, times)
        if in_blocks:
            play_these = functools.partial(_in_blocks, play_these)
        return time + stretch, play_these(episodes, jax.vmap(draw)(times))

    def goes_on(carry: tuple[Array, _Episodes]) -> Array:
        time, (_, running, returns) = carry
        return largest_in_batch(running.any() & ~jnp.isnan(returns).any()) & (time < max_steps)

    opened = rollout.resume(env, task, actor, jax.random.fold_in(key, 0), group_size)
    start = _Episodes(opened, actor.first, jnp.zeros_like(actor.episode_return))
    _, (actor, running, returns) = jax.lax.while_loop(goes_on, play_stretch, (jnp.int32(0), start))
    rollout.stop(env, actor)
    mean = returns.mean()
    return Score(mean, jnp.where(jnp.isnan(mean), 0, running.sum()))


def _in_blocks(
    play: Callable[[_Episodes, Tree], _Episodes], episodes: _Episodes, draws: Tree
) -> _Episodes:
    """`play` on those of `episodes` [B, ...] that are running, with their `draws` [T, B, ...]."""
    count = len(episodes.running)
    # Spare rows lie past the end, where a write is dropped.
    size = math.ceil(count / _BLOCK) * _BLOCK
    blocks = jnp.nonzero(episodes.running, size=size, fill_value=count)[0].reshape(-1, _BLOCK)

    def play_block(number: Array, episodes: _Episodes) -> _Episodes:
        rows = blocks[number]
        read = rows % count
        played = play(trees.index(episodes, read), jax.tree.map(lambda x: x[:, read], draws))
        return jax.tree.map(lambda x, new: x.at[rows].set(new, mode="drop"), episodes, played)

    needed = largest_in_batch(-(-episodes.running.sum() // _BLOCK))
    return jax.lax.fori_loop(0, needed, play_block, episodes)
