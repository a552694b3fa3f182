"""The collector: runs a policy in a batch of environments and returns a Rollout."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple, Self, TypeAlias

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from disco._src.agents.episode_log import EpisodeLog
from disco._src.core import trees
from disco._src.core.errors import InputError
from disco._src.core.spaces import unless_discrete
from disco._src.core.types import Array, Key, Rollout, Tree
from disco._src.envs.base import AnyEnvironment, Environment, action_space_of
from disco._src.envs.batch import Batch, GroupedBatch, JittedBatch
from disco._src.envs.host import HostBatch, HostEnvironment
from disco._src.maths import categorical, loops
from disco._src.maths.distributions import policy_distribution
from disco._src.maths.groups import with_groups
from disco._src.networks import images
from disco._src.runtime import cpu
from disco._src.runtime.caching import memo
from disco._src.runtime.gpu.launches import ROLLOUT
from disco._src.runtime.precision import full_precision

# (observation [B, ...], first [B], memory [B, ...]) -> (logits [B, A], memory [B, ...])
Policy: TypeAlias = Callable[[Tree, Array, Tree], tuple[Array, Tree]]
# (masked logits [B, A], legal [B, A] or None) -> the logits [B, A] that actions are drawn from
Behaviour: TypeAlias = Callable[[Array, Array | None], Array]


class ActorState(NamedTuple):
    """Where B environments stand between two steps."""

    env_state: Tree
    observation: Tree  # [B, ...]
    first: Array  # [B] bool
    final: Array  # [B] bool: the observation is an episode's last, so a padding step comes next.
    memory: Tree  # [B, ...]: the recurrent state before it reads the observation.
    episode_return: Array  # [B]: the rewards of the running episode so far.
    log: EpisodeLog | None = None  # Of all B together, where a life is counted in episodes.


class Episodes(NamedTuple):
    """The episodes that ended in some span. Sums, so that spans add up without bias."""

    total_return: Array  # []
    number: Array  # [] int

    @classmethod
    def none(cls) -> Self:
        return cls(jnp.zeros(()), jnp.zeros((), int))


@full_precision
def start(
    env: AnyEnvironment,
    task: Tree,
    num_envs: int,
    key: Key,
    memory: Tree = None,
    group_size: int | None = None,
    handle: ArrayLike | None = None,
) -> ActorState:
    """Opens an episode in each of `num_envs` environments.

    Host ones open at the first step, with any statistics that were handed on to `handle` [2].
    """
    env_state, observation = _batch(env, task, group_size).start(num_envs, key)
    if handle is not None:
        env_state = env_state._replace(handle=handle)
    first = jnp.ones(num_envs, bool)
    return ActorState(env_state, observation, first, ~first, memory, jnp.zeros(num_envs))


def observation_shapes(env: AnyEnvironment) -> Tree:
    """Of one observation."""

    def observe() -> Tree:
        key = jax.random.key(0)
        return trees.index(start(env, env.sample_task(key), 1, key).observation, 0)

    recipe = memo.recipe_of(env) if isinstance(env, Environment) else None
    return memo.remembered_shapes(recipe, "an observation", observe)


def stop(env: AnyEnvironment, actor: ActorState, condition: ArrayLike = True) -> None:
    """Closes the actor's host environments, if it has any and `condition` [] holds."""
    _batch(env, None).stop(actor.env_state, jnp.asarray(condition))


@full_precision
def collect(
    env: AnyEnvironment,
    task: Tree,
    policy: Policy,
    actor: ActorState,
    length: int,
    key: Key,
    *,
    behaviour: Behaviour = lambda logits, legal: logits,
    greedy: bool = False,
    group_size: int | None = None,
    scored: bool = False,
) -> tuple[ActorState, Rollout, Episodes]:
    """Takes `length` steps in every environment. The next call goes on from the returned state.

    With the `group_size` that the actor was started with, only padding steps follow an episode.
    The episodes' returns are the game's own, beneath any reward wrapper. If `scored`, so are the
    rollout's rewards.
    """
    actor = resume(env, task, actor, key, group_size)
    draws = draw(env, task, length, len(actor.first), key, group_size)
    options: dict[str, Any] = {"greedy": greedy, "group_size": group_size, "scored": scored}
    return play(env, task, policy, actor, draws, behaviour=behaviour, **options)


def resume(
    env: AnyEnvironment, task: Tree, actor: ActorState, key: Key, group_size: int | None
) -> ActorState:
    """Episodes whose environments are gone, as after a checkpoint, are dropped uncounted."""
    *_, reset_key = jax.random.split(key, 3)
    batch = _batch(env, task, group_size)
    env_state, observation, afresh = batch.resume(actor.env_state, actor.observation, reset_key)
    episode_return = trees.where(afresh, jnp.zeros_like(actor.episode_return), actor.episode_return)
    first = actor.first | afresh
    final = actor.final & ~afresh
    return ActorState(env_state, observation, first, final, actor.memory, episode_return, actor.log)


@full_precision
def draw(
    env: AnyEnvironment, task: Tree, length: int, num_envs: int, key: Key, group_size: int | None
) -> Tree:
    """[T, B, ...]: what does not depend on the actions. To draw it all at once is much faster."""
    action_key, step_key, reset_key = jax.random.split(key, 3)
    space = action_space_of(env)
    blank = policy_distribution({"logits": jnp.zeros((num_envs, space.policy_size))}, None, space)
    of_env = _batch(env, task, group_size).draw(length, num_envs, step_key, reset_key)
    return blank.noise(action_key, (length,)), of_env


@full_precision
def play(
    env: AnyEnvironment,
    task: Tree,
    policy: Policy,
    actor: ActorState,
    draws: Tree,
    *,
    behaviour: Behaviour = lambda logits, legal: logits,
    greedy: bool = False,
    group_size: int | None = None,
    scored: bool = False,
) -> tuple[ActorState, Rollout, Episodes]:
    """The steps of `collect`, from an `actor` that has been resumed."""
    batch = _batch(env, task, group_size)
    space = action_space_of(env)

    def advance(actor: ActorState, draws: Tree) -> tuple[ActorState, Tree]:
        noise, env_draws = draws
        mask = batch.action_mask(actor.env_state, len(actor.first))
        logits, memory = policy(actor.observation, actor.first, actor.memory)
        logits = behaviour(categorical.mask_logits(logits, mask), mask)
        acting = policy_distribution({"logits": logits}, None, space)
        action = acting.mode() if greedy else acting.sample_with(noise)
        step = batch.step(actor.env_state, action, actor.final, env_draws)

        valid = ~actor.final
        reward = jnp.where(valid, step.reward, 0)
        score = reward if step.score is None else jnp.where(valid, step.score, 0)
        terminated = valid & step.terminated
        truncated = valid & ~terminated & step.truncated
        first = (actor.final | terminated) & ~step.final
        episode_return = actor.episode_return + score
        running_return = jnp.where(terminated | truncated, 0, episode_return)

        row = Rollout(
            actor.observation,
            actor.first,
            action,
            score if scored else reward,
            terminated,
            truncated,
            valid,
            logits,
            mask,
            action_space=unless_discrete(space),
        )
        actor = ActorState(step.state, step.observation, first, step.final, memory, running_return)
        return actor, (row, episode_return - running_return)

    with jax.named_scope(ROLLOUT):
        last, (rows, returns) = loops.scan(advance, actor._replace(log=None), draws)

    observation, first, action_mask = jax.tree.map(
        _with_last,
        (rows.observation, rows.first, rows.action_mask),
        (last.observation, last.first, batch.action_mask(last.env_state, len(last.first))),
    )
    rollout = dataclasses.replace(
        rows, observation=observation, first=first, action_mask=action_mask, memory=actor.memory
    )
    if actor.log is not None:
        last = last._replace(log=actor.log.add(returns, rows.terminated | rows.truncated))
    return last, rollout, Episodes(returns.sum(), jnp.sum(rows.terminated | rows.truncated))


def _with_last(steps: Array, last: Array) -> Array:
    """[T + 1, B, ...], from `steps` [T, B, ...] and `last` [B, ...]."""

    def join(steps: Array, last: Array) -> Array:
        return jnp.concatenate([steps, last[None]])

    # Fused with the flattening of images, it takes a CPU ten times as long.
    is_image = cpu.in_use() and images.is_image(last.shape[1:])
    return (cpu.unfused(join) if is_image else join)(steps, last)


def collect_groups(
    env: AnyEnvironment,
    task: Tree,
    policy: Policy,
    key: Key,
    *,
    length: int,
    num_groups: int = 1,
    group_size: int = 8,
    memory: Tree = None,
    behaviour: Behaviour = lambda logits, legal: logits,
) -> Rollout:
    """Plays groups of whole episodes that share a start, as GRPO needs (Shao et al. 2024).

    Args:
        env: A jittable environment.
        task: From `env.sample_task`.
        policy: From `(observation, first, memory)` to logits [B, A] and the next memory.
        key: Decides the starts and the actions.
        length: T. A longer episode is truncated, and padding steps follow a shorter one.
        num_groups: Starts to draw.
        group_size: Episodes from each, so B is `num_groups * group_size`.
        memory: [B, ...]: the policy's at a start.
        behaviour: From masked logits and the legal actions to the logits to act by.

    Returns:
        A rollout [T, B], with each episode's group-relative advantage in its `extras`.
    """
    return play_groups(env, task, policy, key, length, num_groups, group_size, memory, behaviour)[0]


def play_groups(
    env: AnyEnvironment,
    task: Tree,
    policy: Policy,
    key: Key,
    length: int,
    num_groups: int,
    group_size: int,
    memory: Tree,
    behaviour: Behaviour,
    log: EpisodeLog | None = None,
) -> tuple[Rollout, Episodes, EpisodeLog | None]:
    """As `collect_groups`, and also the episodes that ended, and the `log` with those in it.

    One that `length` cut has not ended.
    """
    start_key, play_key = jax.random.split(key)
    size = num_groups * group_size
    actor = start(env, task, size, start_key, memory, group_size)._replace(log=log)
    actor, rollout, episodes = collect(
        env, task, policy, actor, length, play_key, behaviour=behaviour, group_size=group_size
    )
    truncated = rollout.truncated.at[-1].set(rollout.valid[-1] & ~rollout.terminated[-1])
    rollout = dataclasses.replace(rollout, truncated=truncated)
    return with_groups(rollout, jnp.arange(size) // group_size), episodes, actor.log


def check_groups_ended(ended: int, played: int, length: int) -> None:
    """Refuses groups with a cut episode, whose return would pass for a whole one's."""
    if ended < played:
        raise InputError(
            f"a group needs whole episodes, and {played - ended:,} of {played:,} lasted over "
            f"agent.rollout_length = {length} steps; set it to the length of the longest episode, "
            "as in --config.agent.rollout_length=1000"
        )


def check_has_groups(env: AnyEnvironment) -> None:
    if isinstance(env, HostEnvironment):
        raise InputError(
            "groups (agent.group_size) need a jittable environment, whose start can be copied; "
            "Gymnasium's and Atari's run on the host"
        )


def _batch(env: AnyEnvironment, task: Tree, group_size: int | None = None) -> Batch:
    if group_size is not None:
        check_has_groups(env)
    if isinstance(env, HostEnvironment):
        return HostBatch(env)
    assert isinstance(env, Environment)
    return JittedBatch(env, task) if group_size is None else GroupedBatch(env, task, group_size)
