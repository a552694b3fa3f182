"""The values and advantages that the rule reads. Meta-gradients stop at all of them."""

import dataclasses
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp

from disco._src.core.types import Array, Heads, Rollout, Tree
from disco._src.maths import categorical, returns
from disco._src.maths.distributions import behaviour_logits, policy_at_steps
from disco._src.maths.statistics import Moments
from disco._src.rules.action_values import REWARD_DECAY, value_of
from disco._src.rules.disco.settings import DiscoSettings


class Statistics(NamedTuple):
    """Running moments over an agent's lifetime."""

    advantage: Moments
    reward: Moments | None  # With `reward_size`.

    @classmethod
    def zero(cls, settings: DiscoSettings) -> Self:
        return cls(Moments.zero(), None if settings.reward_size is None else Moments.zero())


class Values(NamedTuple):
    reward: Array  # [T, B]: in the unit of the values.
    pi: Array  # [T+1, B, A]: the online policy's probabilities.
    target_pi: Array  # [T+1, B, A]: the target network's.
    mu: Array  # [T, B, A]: the behaviour policy's.
    v: Array  # [T+1, B]
    target_q: Array  # [T+1, B, A]
    returns: Array  # [T, B]
    advantage: Array  # [T, B]
    normalized_advantage: Array  # [T, B]
    q_advantage: Array  # [T+1, B, A]
    normalized_q_advantage: Array  # [T+1, B, A]
    deviation: Array  # []: the running standard deviation of `advantage`.
    more: Tree = None  # What a subclass of the rule adds.


def compute_values(
    settings: DiscoSettings, statistics: Statistics, rollout: Rollout, online: Heads, target: Heads
) -> tuple[Values, Statistics]:
    """The values, and the statistics with this batch taken in."""
    online, target = jax.lax.stop_gradient((online, target))
    moments, rewards = statistics
    if rewards is not None and settings.reward_size is not None:
        rewards = rewards.update(rollout.reward, rollout.valid, REWARD_DECAY)
        scale = settings.reward_size / rewards.root_mean_square
        rollout = dataclasses.replace(
            rollout, reward=jnp.where(rollout.valid, scale * rollout.reward, 0)
        )

    def policy(logits: Array, mask: Array | None) -> Array:
        return jax.nn.softmax(categorical.mask_logits(logits, mask))

    pi = policy(online["logits"], rollout.action_mask)
    if settings.action_values:
        q, target_q = value_of(settings, online["q"]), value_of(settings, target["q"])
    else:
        q = target_q = jnp.zeros_like(pi)
    v, target_v = jnp.sum(pi * q, axis=-1), jnp.sum(pi * target_q, axis=-1)
    current = policy_at_steps(online, rollout)
    retrace = returns.retrace(
        rollout, current, target_q, target_v, settings.discount, settings.trace_decay
    )
    if not settings.action_values:
        retrace = jnp.zeros_like(retrace)  # Or a hand-written return would stand in for them.
    advantage = retrace - target_v[:-1]
    q_advantage = target_q - target_v[..., None]
    moments = moments.update(advantage, rollout.valid, settings.moment_decay)
    values = Values(
        reward=rollout.reward,
        pi=pi,
        target_pi=policy(target["logits"], rollout.action_mask),
        mu=jax.nn.softmax(behaviour_logits(rollout)),
        v=v,
        target_q=target_q,
        returns=retrace,
        advantage=advantage,
        normalized_advantage=moments.normalize(advantage),
        q_advantage=q_advantage,
        normalized_q_advantage=moments.normalize(q_advantage),
        deviation=moments.deviation,
    )
    return values, Statistics(moments, rewards)
