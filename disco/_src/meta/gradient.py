"""The meta-gradient of one agent: a pure function of its recorded updates."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from disco._src.agents.agent import Agent, Updates
from disco._src.agents.learner import LearnerState
from disco._src.core import trees
from disco._src.core.packing import Packed, pack
from disco._src.core.types import Array, Rollout, Tree
from disco._src.maths.distributions import Distribution, policy_of
from disco._src.maths.statistics import masked_mean
from disco._src.meta.backward import floats, pull_back
from disco._src.meta.settings import MetaGradientSettings, Mode


class Validation(NamedTuple):
    """A rollout of the updated policy, with the outer critic's advantages."""

    rollout: Rollout
    advantage: Array  # [T, B]


class MetaLoss(NamedTuple):
    total: Array  # []
    entropy: Array  # []: of the updated policy on the validation rollout.


def validation_loss(
    agent: Agent,
    params: Tree,
    validation: Validation,
    entropy_cost: float,
    target: Distribution | None = None,
) -> MetaLoss:
    """The policy-gradient loss of the agent's `params`, with its regularisers.

    Given a `target` policy [T, B], it is the distance from that, which already holds that loss.
    """
    rollout, advantage = validation
    heads = agent.learner.taken_heads(params, rollout)
    policy = policy_of(heads, rollout)
    gain = masked_mean(advantage * policy.log_prob(rollout.action), rollout.valid)
    entropy = masked_mean(policy.entropy(), rollout.valid)
    penalty = agent.learner.rule.validation_penalty(rollout, heads)
    if target is not None:
        return MetaLoss(penalty + masked_mean(target.kl(policy), rollout.valid), entropy)
    return MetaLoss(penalty - gain - entropy_cost * entropy, entropy)


def bootstrap_target(
    agent: Agent, params: Tree, validation: Validation, settings: MetaGradientSettings
) -> Distribution:
    """[T, B]: the policy of `params` after one more step, down the validation loss.

    That step is all that tells a bootstrapped meta-gradient which way is better.
    """
    gradient = jax.grad(lambda p: validation_loss(agent, p, validation, settings.entropy_cost)[0])
    improved = optax.tree.add_scale(params, -settings.bootstrap_step, gradient(params))
    heads = agent.learner.taken_heads(improved, validation.rollout)
    return policy_of(heads, validation.rollout)


def meta_gradient(
    agent: Agent,
    rule_params: Tree,
    updates: Updates,
    final: LearnerState,
    validation: Validation,
    entropy_cost: float,
    mode: Mode = "auto",
    target: Distribution | None = None,
) -> tuple[Packed, MetaLoss]:
    """Differentiates the validation loss, plus the updates' mean penalty, by `rule_params`.

    `updates` [K, ...] led to `final`. The backward pass takes them one at a time, from last to
    first, so memory holds one update's activations whatever K is, and neither
    acting nor replay is ever differentiated.
    """
    num_updates = len(updates.batch.action)
    weight = 1 / num_updates

    def final_loss(params: Tree) -> tuple[Array, MetaLoss]:
        loss = validation_loss(agent, params, validation, entropy_cost, target)
        return loss.total, loss

    def step_back(carry: Tree, step: tuple[Updates, Array]) -> tuple[Tree, Array]:
        (gradient, after), (update, position) = carry, step
        pulled = pull_back(
            agent.learner, rule_params, update, after, weight, position, num_updates, mode
        )
        gradient = optax.tree.add(gradient, pack(pulled.rule_gradient))
        return (gradient, pulled.before), pulled.penalty

    with jax.named_scope("validation_loss"):
        by_params, loss = jax.grad(final_loss, has_aux=True)(final.params)
    start = trees.zeros(pack(rule_params)), trees.zeros(floats(final))._replace(params=by_params)
    steps = (updates, jnp.arange(num_updates))
    (gradient, _), penalties = jax.lax.scan(step_back, start, steps, reverse=True)
    return gradient, loss._replace(total=loss.total + penalties.sum())
