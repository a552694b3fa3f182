"""The values and advantages that the rule reads. Meta-gradients stop at all of them."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from disco.maths import categorical, returns, transforms
from disco.maths.statistics import Moments
from disco.rules.disco.settings import DiscoSettings
from disco.types import Array, Heads, Rollout


class Values(NamedTuple):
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


def compute_values(
    settings: DiscoSettings, moments: Moments, rollout: Rollout, online: Heads, target: Heads
) -> tuple[Values, Moments]:
    """The values, and the moments with this batch's advantages taken in."""
    online, target = jax.lax.stop_gradient((online, target))

    def policy(logits: Array, mask: Array | None) -> Array:
        return jax.nn.softmax(categorical.mask_logits(logits, mask))

    pi = policy(online["logits"], rollout.action_mask)
    q = transforms.value_from_bins(online["q"], settings.value_limit)
    target_q = transforms.value_from_bins(target["q"], settings.value_limit)
    v, target_v = jnp.sum(pi * q, axis=-1), jnp.sum(pi * target_q, axis=-1)
    retrace = returns.retrace(
        rollout, online["logits"][:-1], target_q, target_v, settings.discount, settings.trace_decay
    )
    advantage = retrace - target_v[:-1]
    q_advantage = target_q - target_v[..., None]
    moments = moments.update(advantage, rollout.valid, settings.moment_decay)
    values = Values(
        pi=pi,
        target_pi=policy(target["logits"], rollout.action_mask),
        mu=policy(rollout.behaviour_logits, rollout.step_mask),
        v=v,
        target_q=target_q,
        returns=retrace,
        advantage=advantage,
        normalized_advantage=moments.normalize(advantage),
        q_advantage=q_advantage,
        normalized_q_advantage=moments.normalize(q_advantage),
    )
    return values, moments
