"""The meta-gradient of one agent: a pure function of its recorded updates."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from disco._src.agents.agent import Agent, Updates
from disco._src.agents.learner import LearnerState
from disco._src.core import trees
from disco._src.core.errors import InputError
from disco._src.core.packing import Packed, pack
from disco._src.core.types import Array, Rollout, Tree
from disco._src.maths.distributions import Distribution, policy_of
from disco._src.maths.statistics import masked_mean
from disco._src.meta.backward import Sensitivity, floats, pull_back
from disco._src.meta.objective import Objective
from disco._src.meta.settings import Mode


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
    objective: Objective,
    target: Distribution | None = None,
) -> MetaLoss:
    """L(θ): the objective's loss at the agent's `params`, plus the rule's validation penalty.

    Given a `target` policy [T, B], it is KL(target ‖ π) in place of that loss.
    """
    rollout, advantage = validation
    heads = agent.learner.taken_heads(params, rollout)
    policy = policy_of(heads, rollout)
    loss = objective.loss(dict(heads), rollout, advantage) if target is None else target.kl(policy)
    if jnp.shape(loss) != rollout.valid.shape:  # The mean would broadcast, and hide it.
        raise InputError(
            f"{type(objective).__name__}.loss must give one number for each step, of shape "
            f"[T, B] = {list(rollout.valid.shape)}, and gave {list(jnp.shape(loss))}"
        )
    penalty = agent.learner.rule.validation_penalty(rollout, heads)
    entropy = masked_mean(policy.entropy(), rollout.valid)
    return MetaLoss(masked_mean(loss, rollout.valid) + penalty, entropy)


def bootstrap_target(
    agent: Agent, params: Tree, validation: Validation, objective: Objective, rate: float
) -> Distribution:
    """[T, B]: the policy of θ − rate ∇L(θ), as in Flennerhag et al. (2022).

    That step is all that tells a bootstrapped meta-gradient which way is better.
    """
    gradient = jax.grad(lambda x: validation_loss(agent, x, validation, objective).total)
    improved = optax.tree.add_scale(params, -rate, gradient(params))
    heads = agent.learner.taken_heads(improved, validation.rollout)
    return policy_of(heads, validation.rollout)


def meta_gradient(
    agent: Agent,
    rule_params: Tree,
    updates: Updates,
    final: LearnerState,
    validation: Validation,
    objective: Objective,
    mode: Mode = "auto",
    target: Distribution | None = None,
) -> tuple[Packed, MetaLoss]:
    """∇η [Σₖ wₖ L(θₖ(η)) + (1/K) Σₖ penaltyₖ(η)], where θₖ follows update k of K.

    `updates` [K, ...] led to `final`. The backward pass takes them one at a time, from last to
    first. So memory holds one update's activations whatever K is, and neither acting nor replay
    is ever differentiated.
    """
    num_updates = len(updates.batch.action)
    weights = _weights(objective, num_updates)

    def judge(state: LearnerState, weight: Array | float) -> tuple[Sensitivity, MetaLoss]:
        def weighted(params: Tree) -> tuple[Array, MetaLoss]:
            loss = validation_loss(agent, params, validation, objective, target)
            return weight * loss.total, loss._replace(total=weight * loss.total)

        with jax.named_scope("validation_loss"):
            by_params, loss = jax.grad(weighted, has_aux=True)(state.params)
        return floats(trees.zeros(state)._replace(params=by_params)), loss

    def step_back(carry: Tree, step: tuple[Updates, Array, Array]) -> tuple[Tree, Array]:
        gradient, after = carry
        update, position, weight_before = step
        before, by_rule, loss = pull_back(
            agent.learner, rule_params, update, after, 1 / num_updates, position, num_updates, mode
        )
        if weights[:-1].any():
            direct, earlier = judge(update.learner, weight_before)
            before = optax.tree.add(before, direct)
            loss += earlier.total
        return (optax.tree.add(gradient, pack(by_rule)), before), loss

    by_final, loss = judge(final, float(weights[-1]))
    start = trees.zeros(pack(rule_params)), by_final
    steps = updates, jnp.arange(num_updates), jnp.asarray([0.0, *weights[:-1].tolist()])
    (gradient, _), losses = jax.lax.scan(step_back, start, steps, reverse=True)
    return gradient, loss._replace(total=loss.total + losses.sum())


def _weights(objective: Objective, num_updates: int) -> np.ndarray:
    """[K]"""
    with jax.ensure_compile_time_eval():
        weights = np.asarray(objective.weights(num_updates), float)
    if weights.shape != (num_updates,) or not np.isfinite(weights).all():
        raise InputError(
            f"{type(objective).__name__}.weights must give {num_updates} finite numbers, one for "
            f"each update, and gave {weights.tolist()}"
        )
    return weights
