"""The meta-gradient of one agent: a pure function of its recorded updates."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from disco import trees
from disco.agent import Agent, Updates
from disco.learner import LearnerState
from disco.maths import categorical
from disco.maths.statistics import masked_mean
from disco.types import Array, Rollout, Tree


class Validation(NamedTuple):
    """A rollout of the updated policy, judged by the outer critic."""

    rollout: Rollout
    advantage: Array  # [T, B]


class MetaLoss(NamedTuple):
    total: Array  # []
    entropy: Array  # []: of the updated policy on the validation rollout.


def validation_loss(
    agent: Agent, params: Tree, validation: Validation, entropy_cost: float
) -> MetaLoss:
    """The policy-gradient loss of the agent's `params`, with its regularisers."""
    rollout, advantage = validation
    features = agent.learner.step_features(params, rollout)
    heads = agent.learner.heads_at_actions(params, features, rollout.action)
    logits = categorical.mask_logits(heads["logits"], rollout.step_mask)
    gain = masked_mean(advantage * categorical.log_prob(logits, rollout.action), rollout.valid)
    entropy = masked_mean(categorical.entropy(logits), rollout.valid)
    penalty = agent.learner.rule.validation_penalty(rollout, heads)
    return MetaLoss(penalty - gain - entropy_cost * entropy, entropy)


def meta_gradient(
    agent: Agent,
    rule_params: Tree,
    updates: Updates,
    final: LearnerState,
    validation: Validation,
    entropy_cost: float,
) -> tuple[Tree, MetaLoss]:
    """Differentiates the validation loss, plus the updates' mean penalty, by `rule_params`.

    `updates` [K, ...] led to `final`. The backward pass takes them from last to first and
    recomputes each one, so memory holds one update's activations whatever K is, and neither
    acting nor replay is ever differentiated.
    """
    num_updates = len(updates.batch.action)
    final_floats, join_final = trees.split_floats(final)

    def final_loss(floats: list[Array]) -> tuple[Array, MetaLoss]:
        loss = validation_loss(agent, join_final(floats).params, validation, entropy_cost)
        return loss.total, loss

    def step_back(carry: Tree, update: Updates) -> tuple[Tree, Array]:
        gradient, sensitivity = carry
        floats, join = trees.split_floats(update.learner)

        def redo(rule_params: Tree, floats: list[Array]) -> tuple[list[Array], Array]:
            after, penalty = agent.apply(rule_params, update._replace(learner=join(floats)))
            return trees.split_floats(after)[0], penalty / num_updates

        (_, penalty), pull_back = jax.vjp(redo, rule_params, floats)
        contribution, sensitivity = pull_back((sensitivity, jnp.ones_like(penalty)))
        return (optax.tree.add(gradient, contribution), sensitivity), penalty

    sensitivity, loss = jax.grad(final_loss, has_aux=True)(final_floats)
    start = (trees.zeros(rule_params), sensitivity)
    (gradient, _), penalties = jax.lax.scan(step_back, start, updates, reverse=True)
    return gradient, loss._replace(total=loss.total + penalties.sum())
