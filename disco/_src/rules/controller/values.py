"""Action values of reward and of novelty, and their returns. Axis 0 of a pair holds the two."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from disco._src.core.types import Array, Heads, Rollout
from disco._src.maths import categorical, transforms
from disco._src.maths.distributions import behaviour_log_prob, behaviour_logits
from disco._src.maths.returns import traced_returns
from disco._src.maths.statistics import masked_mean
from disco._src.rules.action_values import REWARD_DECAY, value_of
from disco._src.rules.controller.counts import TABLE_SIZE, Counts
from disco._src.rules.controller.network import Coefficients
from disco._src.rules.controller.settings import ControllerSettings
from disco._src.rules.controller.statistics import Estimated, Experienced, Life, Visited, variance

_NOVELTY_SIZE, _NOVELTY_DECAY, _NOVELTY_FLOOR = 0.25, 0.9, 0.1


class Estimates(NamedTuple):
    reward: Array  # [T, B]: in the unit of the values.
    offset: Array  # []: the part of every action value that the network need not learn.
    pi: Array  # [T+1, B, A]: the online policy's probabilities.
    q: Array  # [2, T+1, B, A]: the target network's, with some of the online one's.
    v: Array  # [2, T+1, B]: their mean under that policy.
    returns: Array  # [2, T, B]
    deviation: Array  # [2]: what advantages are divided by.


class Combined(NamedTuple):
    """Advantages of reward and novelty together, as the known terms read them."""

    mu: Array  # [T, B, A]: the behaviour policy's probabilities.
    advantage: Array  # [T, B]
    q_advantage: Array  # [T+1, B, A]
    deviation: float = 1.0  # They are normalised already.


def combined(found: Estimates, bonus: Array, rollout: Rollout) -> Combined:
    """A(reward) + `bonus` [] · A(novelty), each over its own deviation."""
    weights = jnp.stack([1.0, bonus]) / found.deviation
    advantage = jnp.sum(weights[:, None, None] * (found.returns - found.v[:, :-1]), axis=0)
    q_advantage = jnp.sum(weights[:, None, None, None] * (found.q - found.v[..., None]), axis=0)
    return Combined(jax.nn.softmax(behaviour_logits(rollout)), advantage, q_advantage)


def estimate(
    settings: ControllerSettings,
    c: Coefficients,
    life: Life,
    counts: Counts,
    rollout: Rollout,
    online: Heads,
    target: Heads,
) -> tuple[Estimates, Life, Counts]:
    """The estimates, and the statistics with this batch taken in."""
    online, target = jax.lax.stop_gradient((online, target))
    if c.freshness is not None:
        target = {x: target[x] + c.freshness * (online[x] - target[x]) for x in ("q", "novelty")}
    raw, valid = rollout.reward, rollout.valid
    steps = Experienced(raw, abs(raw), raw**2, raw != 0, rollout.terminated)
    experienced = life.experienced.add(steps, valid, REWARD_DECAY)
    got = experienced.means(Experienced)
    scale = c.reward_size * jax.lax.rsqrt(got.squared_reward + 1e-20)
    offset = c.centring * scale * got.reward / (1 - c.discount * (1 - got.terminated) + 1e-6)

    visits, counts = counts.add(rollout)
    by_chance = 2 + (life.updates + 1) * valid.size / TABLE_SIZE
    novelty = jax.lax.rsqrt(visits.astype(float))
    steps_seen = Visited(novelty, novelty**2, jnp.log(visits / by_chance))
    visited = life.visited.add(steps_seen, valid, _NOVELTY_DECAY)
    # Centred, or its differences would drown in the noise of learning its large mean return.
    bonus = _NOVELTY_SIZE * (novelty / (visited.means(Visited).novelty + 1e-12) - 1)
    rewards = jnp.where(valid, jnp.stack([scale * raw, bonus]), 0)

    log_pi = categorical.log_probs(categorical.mask_logits(online["logits"], rollout.action_mask))
    pi = jnp.exp(log_pi)
    q = jnp.stack(
        [value_of(settings, target["q"]) + offset, transforms.unsquash(target["novelty"])]
    )
    v = jnp.sum(pi * q, axis=-1)
    returns = _returns(c, rollout, log_pi, q, v, rewards)

    advantage, legal = returns - v[:, :-1], rollout.legal_actions
    gap = q[0, :-1] - masked_mean(q[0, :-1], legal, -1, keepdims=True)
    choices = pi.shape[-1] if legal is None else legal.sum(axis=-1)
    made = Estimated(
        advantage=advantage[0],
        squared_advantage=advantage[0] ** 2,
        value=v[0, :-1],
        squared_value=v[0, :-1] ** 2,
        squared_gap=masked_mean(gap**2, legal, -1),
        entropy=-jnp.sum(pi * log_pi, axis=-1)[:-1] / jnp.log(jnp.maximum(choices, 2)),
        squared_novelty_advantage=advantage[1] ** 2,
    )
    estimated = life.estimated.add(made, valid, settings.moment_decay)
    made = estimated.means(Estimated)
    noise = variance(made.advantage, made.squared_advantage), made.squared_novelty_advantage
    floor = c.advantage_floor * c.reward_size + 1e-6, _NOVELTY_FLOOR
    deviation = jnp.sqrt(jnp.stack(noise) + 1e-12) + jnp.stack(floor)
    estimates = Estimates(rewards[0], offset, pi, q, v, returns, deviation)
    return estimates, Life(life.updates + 1, experienced, estimated, visited), counts


def _returns(
    c: Coefficients, rollout: Rollout, log_pi: Array, q: Array, v: Array, rewards: Array
) -> Array:
    """[2, T, B]: Retrace (Munos et al. 2016), with some greed and with softer cuts."""
    best = jnp.max(categorical.mask_logits(q, rollout.action_mask), axis=-1)
    v += c.greed * jnp.where(best > -1e8, best - v, 0)  # At a dead end no action is legal.
    log_ratio = categorical.at_action(log_pi[:-1], rollout.action) - behaviour_log_prob(rollout)
    cut = 1 - c.correction * (1 - jnp.exp(jnp.minimum(log_ratio, 0)))
    traces = jnp.where(rollout.continues[:-1], c.trace_decay * cut[1:], 0)
    # If an ending cost the novelty to come, the agent would shun every goal. But an ending
    # that padding follows leads to an observation whose value is never learned.
    endless = jnp.where(rollout.terminated & ~rollout.first[1:], 0, c.novelty_discount)
    discounts = jnp.stack([jnp.where(rollout.terminated, 0, c.discount), endless])
    taken = jax.vmap(categorical.at_action, (0, None))(q[:, 1:-1], rollout.action[1:])
    return jax.vmap(traced_returns, (0, 0, 0, 0, None))(taken, v[:, 1:], rewards, discounts, traces)
