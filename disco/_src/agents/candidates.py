"""Shows a rule any kind of action as a discrete choice among K candidates at each step.

The first is the action taken, and the rest are drawn from the current policy. A policy's logits
over them are its log importance weights, as in Sampled MuZero (Hubert et al. 2021). The gradient of
a KL toward a target is then MPO's weighted likelihood (Abdolmaleki et al. 2018), less a baseline.
"""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

from disco._src.core.types import Array, Candidates, Key, Rollout
from disco._src.maths.distributions import behaviour_logits, log_probs_of, policy_distribution


def among_candidates(batch: Rollout, logits: Array, count: int, key: Key) -> Rollout:
    """`batch` with `count` discrete actions, from the current policy's `logits` [T+1, B, A]."""
    space, legal, logits = batch.action_space, batch.action_mask, jax.lax.stop_gradient(logits)
    policy = policy_distribution({"logits": logits}, legal, space)
    drawn = jnp.moveaxis(jax.vmap(policy.sample_with)(policy.noise(key, (count,))), 0, 2)
    # No action was taken at the last observation, so there the first is a draw too.
    taken = jnp.concatenate([batch.action.astype(drawn.dtype), drawn[-1:, :, 0]])
    action = jnp.concatenate([taken[:, :, None], drawn[:, :, 1:]], axis=2)
    behaviour = jnp.concatenate([behaviour_logits(batch), logits[-1:]])
    log_pi, log_mu = (log_probs_of(action, x, legal, space) for x in (logits, behaviour))
    # As draws from one mixture (Veach and Guibas 1995), which bounds every weight.
    log_proposal = jnp.logaddexp(log_mu, log_pi + np.log(count - 1)) - np.log(count)
    return dataclasses.replace(
        batch,
        action=jnp.zeros(batch.valid.shape, jnp.int32),
        behaviour_logits=(log_mu - log_proposal)[:-1],
        behaviour_log_prob=None,
        action_mask=None,
        action_space=None,
        candidates=Candidates(action, log_proposal, legal),
    )
