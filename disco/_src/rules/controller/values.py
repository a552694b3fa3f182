"""Action values of reward and of novelty, and their returns.

The first axis, of size K, holds reward, novelty, and then reward at each further discount.
"""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from disco._src.core.types import Array, Heads, Rollout
from disco._src.maths import categorical, transforms
from disco._src.maths.distributions import behaviour_log_prob, behaviour_logits
from disco._src.maths.returns import traced_returns
from disco._src.maths.statistics import masked_mean
from disco._src.rules.action_values import REWARD_DECAY, Bins, value_of
from disco._src.rules.controller.counts import TABLE_SIZE, Counts
from disco._src.rules.controller.statistics import Estimated, Experienced, Life, Visited, variance

_NOVELTY_SIZE, _NOVELTY_DECAY, _NOVELTY_FLOOR = 0.25, 0.9, 0.1


class ValueSettings(Bins, Protocol):
    @property
    def moment_decay(self) -> float: ...


class ValueCoefficients(NamedTuple):
    """Each is [], and ControllerSettings says what it does."""

    reward_size: ArrayLike
    discount: ArrayLike
    trace_decay: ArrayLike
    correction: ArrayLike
    greed: ArrayLike
    centring: ArrayLike
    freshness: ArrayLike | None
    novelty_discount: ArrayLike
    advantage_floor: ArrayLike


class Estimates(NamedTuple):
    reward: Array  # [T, B]: in the unit of the values.
    novelty: Array  # [T, B]: the other reward, which is centred.
    offset: Array  # []: the part of the reward's action values that the network need not learn.
    pi: Array  # [T+1, B, A]: the online policy's probabilities.
    q: Array  # [K, T+1, B, A]: the target network's, with some of the online one's.
    v: Array  # [K, T+1, B]: their mean under that policy.
    returns: Array  # [K, T, B]
    deviation: Array  # [K]: what advantages are divided by.


class Combined(NamedTuple):
    """Advantages of reward and novelty together, as the known terms read them."""

    mu: Array  # [T, B, A]: the behaviour policy's probabilities.
    advantage: Array  # [T, B]
    q_advantage: Array  # [T+1, B, A]
    deviation: float = 1.0  # They are normalised already.


def combined(found: Estimates, bonus: Array, rollout: Rollout) -> Combined:
    """A(reward) + `bonus` [] · A(novelty), each over its own deviation."""
    weights = jnp.stack([1.0, bonus, *[0.0] * (len(found.q) - 2)]) / found.deviation
    advantage = jnp.sum(weights[:, None, None] * (found.returns - found.v[:, :-1]), axis=0)
    q_advantage = jnp.sum(weights[:, None, None, None] * (found.q - found.v[..., None]), axis=0)
    return Combined(jax.nn.softmax(behaviour_logits(rollout)), advantage, q_advantage)


def estimate(
    settings: ValueSettings,
    c: ValueCoefficients,
    life: Life,
    counts: Counts,
    rollout: Rollout,
    online: Heads,
    target: Heads,
    discounts: Sequence[ArrayLike] = (),
) -> tuple[Estimates, Life, Counts]:
    """The estimates, and the statistics with this batch taken in.

    The head "horizons" [T+1, B, A, H] holds the squashed values at H further `discounts`.
    """
    online, target = jax.lax.stop_gradient((online, target))
    if c.freshness is not None:
        target = {name: x + c.freshness * (online[name] - x) for name, x in target.items()}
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
    rewards = jnp.where(valid, jnp.stack([scale * raw, bonus, *[scale * raw] * len(discounts)]), 0)

    log_pi = categorical.log_probs(categorical.mask_logits(online["logits"], rollout.action_mask))
    pi = jnp.exp(log_pi)
    others = [target["novelty"], *(target["horizons"][..., i] for i in range(len(discounts)))]
    q = jnp.stack([value_of(settings, target["q"]) + offset, *map(transforms.unsquash, others)])
    v = jnp.sum(pi * q, axis=-1)
    returns = _returns(c, discounts, rollout, log_pi, q, v, rewards)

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
    if discounts:  # They share the first one's, so that their sizes can be compared.
        deviation = deviation[np.array([0, 1] + [0] * len(discounts))]
    estimates = Estimates(rewards[0], rewards[1], offset, pi, q, v, returns, deviation)
    return estimates, Life(life.updates + 1, experienced, estimated, visited), counts


def _returns(
    c: ValueCoefficients,
    further: Sequence[ArrayLike],
    rollout: Rollout,
    log_pi: Array,
    q: Array,
    v: Array,
    rewards: Array,
) -> Array:
    """[K, T, B]: Retrace (Munos et al. 2016), with some greed and with softer cuts."""
    best = jnp.max(categorical.mask_logits(q, rollout.action_mask), axis=-1)
    v += c.greed * jnp.where(best > -1e8, best - v, 0)  # At a dead end no action is legal.
    log_ratio = categorical.at_action(log_pi[:-1], rollout.action) - behaviour_log_prob(rollout)
    cut = 1 - c.correction * (1 - jnp.exp(jnp.minimum(log_ratio, 0)))
    traces = jnp.where(rollout.continues[:-1], c.trace_decay * cut[1:], 0)
    # If an ending cost the novelty to come, the agent would shun every goal. But an ending
    # that padding follows leads to an observation whose value is never learned.
    endless = jnp.where(rollout.terminated & ~rollout.first[1:], 0, c.novelty_discount)
    first, *others = (jnp.where(rollout.terminated, 0, x) for x in (c.discount, *further))
    discounts = jnp.stack([first, endless, *others])
    taken = jax.vmap(categorical.at_action, (0, None))(q[:, 1:-1], rollout.action[1:])
    return jax.vmap(traced_returns, (0, 0, 0, 0, None))(taken, v[:, 1:], rewards, discounts, traces)
