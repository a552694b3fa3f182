"""One update of a network by a rule. It knows nothing of where the batch came from."""

from typing import NamedTuple

import jax
import optax
from jax.typing import ArrayLike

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
        params = self.network.init(key, observation)
        target_params = None if self.rule.target_decay is None else params
        return LearnerState(
            params, target_params, self.optimizer.init(params), self.rule.init_state()
        )

    def update(
        self, rule_params: Tree, state: LearnerState, batch: Rollout, rate_share: ArrayLike = 1.0
    ) -> tuple[LearnerState, Array]:
        """The next state, and the rule's meta-loss penalty [] for this update.

        `rate_share` [] scales the optimiser's step.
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

        def mean_loss(params: Tree, features: Features) -> Array:
            heads = self.heads_at_actions(params, features, batch)
            return masked_mean(rule.loss(rule_params, targets, batch, heads), batch.valid)

        direct, through_features = jax.grad(mean_loss, argnums=(0, 1))(state.params, features)
        gradient = optax.tree.add(direct, *pull_back(through_features))
        step, optimizer_state = self.optimizer.update(gradient, state.optimizer_state, state.params)

        target_params = None
        if rule.target_decay is not None:
            target_params = optax.incremental_update(
                state.params, state.target_params, 1 - rule.target_decay
            )
        params = optax.tree.add_scale(state.params, rate_share, step)
        state = LearnerState(params, target_params, optimizer_state, rule_state)
        return state, rule.update_penalty(targets, batch, outputs)

    def heads_at_actions(self, params: Tree, features: Features, rollout: Rollout) -> Heads:
        """The heads [T, B, ...] that a loss reads, from `features` [T+1, B, ...].

        Only the taken action gets a gradient, so the other actions' heads are never finished.
        """
        per_state, per_action = jax.tree.map(lambda x: x[:-1], features)
        taken = jax.tree.map(lambda x: at_action(x, rollout.action), per_action)
        return self.network.read(params, Features(per_state, taken))
