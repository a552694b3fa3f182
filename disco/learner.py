"""One update of a network by a rule. It knows nothing of where the batch came from."""

from typing import NamedTuple

import jax
import optax
from jax.typing import ArrayLike

from disco import minibatches
from disco.maths.categorical import at_action
from disco.maths.statistics import masked_mean
from disco.networks.network import Features, Network
from disco.rules.base import Rule
from disco.types import Array, Heads, Key, Outputs, Rollout, Tree


class LearnerState(NamedTuple):
    params: Tree
    target_params: Tree  # None if the rule keeps no target network.
    optimizer_state: Tree
    rule_state: Tree


class Learner:
    def __init__(self, network: Network, rule: Rule, optimizer: optax.GradientTransformation):
        self.network, self.rule, self.optimizer = network, rule, optimizer

    def init(self, key: Key, observation: Tree) -> LearnerState:
        """A newborn learner for observations like `observation` [B, ...]."""
        return self.start(self.network.init(key, observation))

    def start(self, params: Tree) -> LearnerState:
        target_params = None if self.rule.target_decay is None else params
        return LearnerState(
            params, target_params, self.optimizer.init(params), self.rule.init_state()
        )

    def update(
        self,
        rule_params: Tree,
        state: LearnerState,
        batch: Rollout,
        rate_share: ArrayLike = 1.0,
        order: Array | None = None,
    ) -> tuple[LearnerState, Array]:
        """The next state, and the rule's meta-loss penalty [] for this update.

        The targets are computed once. The optimiser then takes one step on the whole batch, or
        one on each minibatch of `order` [M, N]. `rate_share` [] scales its steps.
        """
        network, rule = self.network, self.rule
        inputs = (batch.observation, batch.first, batch.memory)

        # One forward pass serves both the rule's inputs and the gradient.
        features, pull_back = jax.vjp(lambda p: network.features(p, *inputs), state.params)
        outputs = Outputs(
            online=network.read(state.params, features),
            target=None
            if rule.target_decay is None
            else network.unroll(state.target_params, *inputs),
        )
        targets, rule_state = rule.targets(rule_params, state.rule_state, batch, outputs)

        def batch_loss(params: Tree, features: Features) -> Array:
            steps = jax.tree.map(lambda x: x[:-1], features)
            return self._loss(rule_params, targets, batch, params, steps)

        def minibatch_loss(params: Tree, chosen: Array) -> Array:
            part, its_targets = minibatches.take(batch, targets, chosen)
            steps = self.step_features(params, part)
            return self._loss(rule_params, its_targets, part, params, steps)

        def descend(carry: Tree, gradient: Tree) -> Tree:
            step, optimizer_state = self.optimizer.update(gradient, carry[1], carry[0])
            return optax.tree.add_scale(carry[0], rate_share, step), optimizer_state

        start = (state.params, state.optimizer_state)
        if order is None:
            direct, indirect = jax.grad(batch_loss, argnums=(0, 1))(state.params, features)
            params, optimizer_state = descend(start, optax.tree.add(direct, *pull_back(indirect)))
        else:
            (params, optimizer_state), _ = jax.lax.scan(
                lambda carry, row: (descend(carry, jax.grad(minibatch_loss)(carry[0], row)), None),
                start,
                order,
            )

        target_params = None
        if rule.target_decay is not None:
            target_params = optax.incremental_update(
                state.params, state.target_params, 1 - rule.target_decay
            )
        state = LearnerState(params, target_params, optimizer_state, rule_state)
        return state, rule.update_penalty(targets, batch, outputs)

    def step_features(self, params: Tree, rollout: Rollout) -> Features:
        """[T, B, ...]: the features of the observations that were acted on."""
        observation, first = jax.tree.map(lambda x: x[:-1], (rollout.observation, rollout.first))
        return self.network.features(params, observation, first, rollout.memory)

    def heads_at_actions(self, params: Tree, features: Features, action: Array) -> Heads:
        """The heads [T, B, ...] that a loss reads, from `features` and `action`, both [T, B, ...].

        Only the taken action gets a gradient, so the other actions' heads are never finished.
        """
        taken = jax.tree.map(lambda x: at_action(x, action), features.per_action)
        return self.network.read(params, features._replace(per_action=taken))

    def _loss(
        self, rule_params: Tree, targets: Tree, batch: Rollout, params: Tree, features: Features
    ) -> Array:
        heads = self.heads_at_actions(params, features, batch.action)
        return masked_mean(self.rule.loss(rule_params, targets, batch, heads), batch.valid)
