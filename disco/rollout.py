"""The collector: runs a policy in a batch of environments and returns a Rollout."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp

from disco import trees
from disco.envs.base import Environment, Step
from disco.maths import categorical
from disco.types import Array, Key, Rollout, Tree

# (observation [B, ...], first [B], memory [B, ...]) -> (logits [B, A], memory [B, ...])
Policy: TypeAlias = Callable[[Tree, Array, Tree], tuple[Array, Tree]]


class ActorState(NamedTuple):
    """Where B environments stand between two steps."""

    env_state: Tree  # [B, ...]
    observation: Tree  # [B, ...]
    first: Array  # [B] bool
    final: Array  # [B] bool: the observation ends a truncated episode, so a filler comes next.
    memory: Tree  # [B, ...]: the recurrent state before it reads the observation.
    episode_return: Array  # [B]: the rewards of the running episode so far.


class Episodes(NamedTuple):
    """The episodes that ended in some span. Sums, so that spans add up without bias."""

    total_return: Array  # []
    number: Array  # [] int


def start(env: Environment, task: Tree, num_envs: int, key: Key, memory: Tree = None) -> ActorState:
    """Opens an episode in each of `num_envs` environments."""

    def reset(key: Key) -> tuple[Tree, Tree]:
        opening = env.reset(task, key)
        # A reset often holds Python numbers, and a loop's carry must keep one type.
        step = jax.eval_shape(env.step, task, opening[0], jnp.int32(0), key)
        return jax.tree.map(
            lambda x, like: jnp.asarray(x, jnp.result_type(x, like.dtype)),
            opening,
            (step.state, step.observation),
        )

    env_state, observation = jax.vmap(reset)(jax.random.split(key, num_envs))
    first = jnp.ones(num_envs, bool)
    return ActorState(env_state, observation, first, ~first, memory, jnp.zeros(num_envs))


def collect(
    env: Environment,
    task: Tree,
    policy: Policy,
    actor: ActorState,
    length: int,
    key: Key,
    *,
    greedy: bool = False,
) -> tuple[ActorState, Rollout, Episodes]:
    """Takes `length` steps in every environment. The next call goes on from the returned state."""
    num_envs = len(actor.first)

    def legal_actions(actor: ActorState) -> Array | None:
        mask = jax.vmap(lambda state: env.action_mask(task, state))(actor.env_state)
        return None if mask is None else mask.astype(bool)

    def step_one(state: Tree, action: Array, key: Key) -> Step:
        step = env.step(task, state, action, key)
        return Step(
            step.state,
            step.observation,
            jnp.reshape(step.reward, ()).astype(float),
            jnp.reshape(step.terminated, ()).astype(bool),
            jnp.reshape(step.truncated, ()).astype(bool),
        )

    def advance(actor: ActorState, draws: Tree) -> tuple[ActorState, Tree]:
        gumbel, step_keys, opening = draws
        mask = legal_actions(actor)
        logits, memory = policy(actor.observation, actor.first, actor.memory)
        logits = categorical.mask_logits(logits, mask)
        action = jnp.argmax(logits if greedy else logits + gumbel, axis=-1).astype(jnp.int32)
        step = jax.vmap(step_one)(actor.env_state, action, step_keys)

        valid = ~actor.final
        reward = jnp.where(valid, step.reward, 0)
        terminated = valid & step.terminated
        truncated = valid & ~terminated & step.truncated
        restart = terminated | actor.final
        env_state, observation = trees.where(restart, opening, (step.state, step.observation))
        episode_return = actor.episode_return + reward
        running_return = jnp.where(terminated | truncated, 0, episode_return)

        row = Rollout(
            actor.observation,
            actor.first,
            action,
            reward,
            terminated,
            truncated,
            valid,
            logits,
            mask,
        )
        actor = ActorState(env_state, observation, restart, truncated, memory, running_return)
        return actor, (row, episode_return - running_return)

    # What does not depend on the actions is drawn for all steps at once, which is much faster.
    action_key, step_key, reset_key = jax.random.split(key, 3)
    draws: Tree = (
        jax.random.gumbel(action_key, (length, num_envs, env.num_actions)),
        jax.random.split(step_key, (length, num_envs)),
        jax.vmap(jax.vmap(lambda key: env.reset(task, key)))(
            jax.random.split(reset_key, (length, num_envs))
        ),
    )
    last, (rows, returns) = jax.lax.scan(advance, actor, draws)

    observation, first, action_mask = jax.tree.map(
        lambda steps, end: jnp.concatenate([steps, end[None]]),
        (rows.observation, rows.first, rows.action_mask),
        (last.observation, last.first, legal_actions(last)),
    )
    rollout = dataclasses.replace(
        rows, observation=observation, first=first, action_mask=action_mask, memory=actor.memory
    )
    return last, rollout, Episodes(returns.sum(), jnp.sum(rows.terminated | rows.truncated))
