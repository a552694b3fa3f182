"""The score of a policy: its mean raw return over whole episodes."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from disco._src.agents import rollout
from disco._src.agents.rollout import ActorState, Policy
from disco._src.core.types import Array, Key, Tree
from disco._src.envs.base import AnyEnvironment, Environment


class Score(NamedTuple):
    mean_return: Array  # []
    unfinished: Array  # [] int: episodes that the cap ended. Each counts with its return so far.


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
    return score_policy(env, task, policy, actor, max_steps, play_key, greedy, group_size)


def score_policy(
    env: AnyEnvironment,
    task: Tree,
    policy: Policy,
    actor: ActorState,
    max_steps: int,
    key: Key,
    greedy: bool = False,
    group_size: int | None = None,
) -> Score:
    """Plays the one episode that each environment of `actor` has just opened.

    Taking instead the first episodes to finish would favour the short ones.
    """

    def play(carry: Tree) -> Tree:
        time, actor, running, returns = carry
        step_key = jax.random.fold_in(key, time)
        actor, step, _ = rollout.collect(
            env, task, policy, actor, 1, step_key, greedy=greedy, group_size=group_size, scored=True
        )
        returns += jnp.where(running, step.reward[0], 0)
        return time + 1, actor, running & step.continues[0], returns

    def unfinished(carry: Tree) -> Array:
        time, _, running, returns = carry
        return running.any() & (time < max_steps) & ~jnp.isnan(returns).any()

    start = (0, actor, actor.first, jnp.zeros_like(actor.episode_return))
    _, actor, running, returns = jax.lax.while_loop(unfinished, play, start)
    rollout.stop(env, actor)
    return Score(returns.mean(), running.sum())
