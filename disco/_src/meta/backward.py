"""The backward pass through one recorded update.

Plain reverse mode would recompute the agent's gradient g and differentiate that. But all that
the meta-gradient needs of g is v·g, where v is its cotangent, and v·g is the directional
derivative of the agent's loss along v. So g is recorded, and a JVP gives that derivative.
See docs/performance.md.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from disco._src.agents.agent import Updates
from disco._src.agents.learner import Learner, LearnerState
from disco._src.core import trees
from disco._src.core.packing import unpacked
from disco._src.core.types import Array, Heads, Outputs, Rollout, Tree
from disco._src.maths.derivatives import differentiable_if, mixed_mode_grad, recalled, replayed
from disco._src.meta.settings import Mode


class Sensitivity(NamedTuple):
    """The meta-loss's gradient by the floats of a LearnerState, field by field."""

    params: Tree
    target_params: Tree
    optimizer_state: list[Array]
    rule_state: list[Array]


class Pulled(NamedTuple):
    rule_gradient: Tree  # This update's part of the meta-gradient.
    before: Sensitivity
    penalty: Array  # []: this update's part of the meta-loss.


def floats(state: LearnerState) -> Sensitivity:
    """The parts of `state` that have a sensitivity."""
    others = (trees.split_floats(part)[0] for part in (state.optimizer_state, state.rule_state))
    return Sensitivity(state.params, state.target_params, *others)


def pull_back(
    learner: Learner,
    rule_params: Tree,
    update: Updates,
    after: Sensitivity,
    penalty_weight: float,
    position: Array,
    num_updates: int,
    mode: Mode,
) -> Pulled:
    """Carries the sensitivity `after` one update to before it.

    `position` [] int counts the earlier ones of this meta-step's `num_updates`. Sensitivities to
    what the meta-parameters have not yet touched are left incomplete, since nothing reads them.
    """
    if num_updates <= 2:  # No update reads a target network that the rule has touched.
        after = after._replace(target_params=trees.zeros(after.target_params))
    with jax.named_scope("update_backward"):
        if mode == "auto" and update.order is None and not learner.shapes_step:
            pulled = _by_jvp(
                learner, rule_params, update, after, penalty_weight, position, num_updates
            )
        else:
            pulled = _by_redoing(learner, rule_params, update, after, penalty_weight, mode)
    if update.applied is None:
        return pulled
    skipped = Pulled(trees.zeros(rule_params), after, jnp.zeros(()))
    return trees.where(update.applied, pulled, skipped)


def _by_redoing(
    learner: Learner,
    rule_params: Tree,
    update: Updates,
    after: Sensitivity,
    penalty_weight: float,
    mode: Mode,
) -> Pulled:
    """Works for any update. Minibatches have too many gradients to record, and a step that the
    rule shapes depends on its targets' state as well as on the gradient.
    """
    grad = mixed_mode_grad if mode == "forward_over_reverse" else None

    def redo(rule_params: Tree, before: Sensitivity) -> tuple[Sensitivity, Array]:
        state = _with_floats(update.learner, before)
        done = learner.update(
            rule_params, state, update.batch, update.rate_share, update.order, grad
        )
        return floats(done.state), penalty_weight * done.penalty

    (_, penalty), pull = jax.vjp(redo, rule_params, floats(update.learner))
    rule_gradient, before = pull((after, jnp.ones_like(penalty)))
    return Pulled(rule_gradient, before, penalty)


def _by_jvp(
    learner: Learner,
    rule_params: Tree,
    update: Updates,
    after: Sensitivity,
    penalty_weight: float,
    position: Array,
    num_updates: int,
) -> Pulled:
    network, rule, batch, passes = learner.network, learner.rule, update.batch, update.passes

    def descend(before: Sensitivity, gradient: Tree) -> Sensitivity:
        state = _with_floats(update.learner, before)
        after = learner.descend(rule_params, state, gradient, update.rate_share)
        state = learner.follow(state, after)
        return floats(state)._replace(rule_state=[])  # The rule writes that anew.

    _, pull = jax.vjp(descend, floats(update.learner), update.gradient)
    through_optimizer, direction = pull(after._replace(rule_state=[]))

    def online_pass(params: Tree, direction: Tree, batch: Rollout) -> tuple[Heads, Heads, Heads]:
        """Every head, the heads that the loss reads, and how those change along `direction`."""
        params, direction = unpacked(params), unpacked(direction)

        def taken_heads(params: Tree) -> Tree:
            features = network.features(params, *batch.network_inputs)
            return network.read(params, trees.index(features, slice(-1)), batch.action), features

        heads, change, features = jax.jvp(taken_heads, (params,), (direction,), has_aux=True)
        online = replayed(network.read, passes.online, params, features)
        # The heads that no action changes are read from one record, so the other is not kept.
        per_state = {name: online[name][:-1] for name in features.per_state}
        return online, {**recalled(heads, passes.taken), **per_state}, change

    def target_pass(params: Tree, batch: Rollout) -> Heads:
        return replayed(network.unroll, passes.target, params, *batch.network_inputs)

    def is_past(number: int) -> Array | bool:
        """Plainly False where no update is, so that its backward pass is not even compiled."""
        return num_updates > number + 1 and position > number

    def surrogate(rule_params: Tree, before: Sensitivity) -> tuple[Array, Array]:
        """[]: its gradient is the meta-loss's, along every path but the optimiser's own."""
        state = _with_floats(update.learner, before)
        # The rule first touches the parameters in update 0, and the target network in update 1.
        online, heads, change = differentiable_if(
            is_past(0), online_pass, state.params, direction, batch
        )
        target = None
        if rule.target_decay is not None:
            target = differentiable_if(is_past(1), target_pass, state.target_params, batch)
        outputs = Outputs(online, target, rate_share=update.rate_share)
        outputs = outputs.with_constants(update.constants, batch)
        with jax.named_scope("rule"):
            targets, rule_state = rule.targets(rule_params, state.rule_state, batch, outputs)
        by_heads = jax.grad(lambda heads: learner.loss(rule_params, targets, batch, heads))(heads)
        derivative = optax.tree.vdot(by_heads, change)
        carried = optax.tree.vdot(trees.split_floats(rule_state)[0], after.rule_state)
        penalty = penalty_weight * rule.update_penalty(targets, batch, outputs)
        return derivative + carried + penalty, penalty

    differentiate = jax.grad(surrogate, argnums=(0, 1), has_aux=True)
    (rule_gradient, through_rule), penalty = differentiate(rule_params, floats(update.learner))
    return Pulled(rule_gradient, optax.tree.add(through_optimizer, through_rule), penalty)


def _with_floats(state: LearnerState, parts: Sensitivity) -> LearnerState:
    return LearnerState(
        parts.params,
        parts.target_params,
        trees.split_floats(state.optimizer_state)[1](parts.optimizer_state),
        trees.split_floats(state.rule_state)[1](parts.rule_state),
    )
