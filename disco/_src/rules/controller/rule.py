"""The control's update, with its coefficients set at each update from the agent's life so far."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import haiku as hk
import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from disco._src.core.types import Array, Head, Heads, Key, Outputs, Rollout, Tree
from disco._src.maths import transforms
from disco._src.maths.categorical import mask_logits
from disco._src.maths.distributions import behaviour_logits
from disco._src.rules import known_terms
from disco._src.rules.base import Advantages, Rule, StepInputs
from disco._src.rules.controller import network
from disco._src.rules.controller.counts import Counts
from disco._src.rules.controller.network import Coefficients
from disco._src.rules.controller.settings import ControllerSettings
from disco._src.rules.controller.statistics import Life
from disco._src.rules.controller.steps import Shaping, shaped
from disco._src.rules.controller.values import Estimates, estimate
from disco._src.rules.disco.network import Proposal
from disco._src.rules.disco.rule import DiscoRule, DiscoTargets, target_heads
from disco._src.rules.disco.values import Values, value_loss, value_of
from disco._src.runtime.precision import full_precision

_CONTROLLER = "controller"


class ControllerState(NamedTuple):
    life: Life
    counts: Counts
    step_size: Array  # []: of the latest update.
    input_products: Array  # [I + 1, I + 1]: the sum of the outer products of the network's inputs.
    lifetime: hk.LSTMState  # The meta-network's.
    shaping: Shaping  # Of the latest update.


class ControllerTargets(NamedTuple):
    disco: DiscoTargets
    returns: Array  # [T, B]: less the offset.
    novelty_returns: Array  # [T, B], squashed.
    coefficients: Coefficients
    inputs: tuple[Array, ...]  # Each [], so that minibatches leave them whole.


class Controller(Rule):
    """Retrace, a regularised policy target and a count bonus, under a small lifetime network.

    With `trajectory_network`, DiscoRL's meta-network adds to the policy target.
    """

    settings_type = ControllerSettings
    settings: ControllerSettings
    traced_settings = True
    samples_actions = True

    @property
    def target_decay(self) -> float:
        return self.settings.target_decay

    @property
    def ignores_reward_scale(self) -> bool:
        return True

    @property
    def _disco(self) -> DiscoRule:
        """It holds the meta-network, and the parts of the loss that the controller leaves alone."""
        changes = {"predictions": self.settings.has_predictions, "action_values": False}
        return DiscoRule(self.settings.model_copy(update=changes))

    def search_space(self) -> Mapping[str, str | None]:
        """Each multiplies what the network sets. `step_size` stands for the learning rate."""
        keys = "step_size", "bonus", "entropy_weight", "q_weight", "value_cost"
        starts = {key: getattr(self.settings, key) or 0.1 for key in keys}
        space = {f"rule.{key}": f"log {x / 4:g}..{x * 4:g}" for key, x in starts.items()}
        returns = {"rule.discount": "logit 0.9..0.998", "rule.trace_decay": "logit 0.4..0.97"}
        return {"agent.learning_rate": None, **space, **returns}

    def evolution_space(self) -> tuple[Sequence[str], float]:
        """A few tasks vary most statistics too little to learn from."""
        return [f"{_CONTROLLER}/constants", f"{_CONTROLLER}/age"], 0.35

    def heads(self, num_actions: int) -> Mapping[str, Head]:
        q, novelty = Head((self.settings.num_bins,), per_action=True), Head(per_action=True)
        return {**self._disco.heads(num_actions), "q": q, "novelty": novelty}

    def init_params(self, key: Key) -> Tree:
        """The meta-network's are always there, so that a later stage can switch it on."""
        own = network.init_params(self.settings, jax.random.fold_in(key, 1))
        return DiscoRule(self.settings).init_params(key) | {_CONTROLLER: own}

    def init_state(self) -> ControllerState:
        products = jnp.zeros((1 + len(network.input_names(self.settings)),) * 2)
        lifetime, shaping = self._disco.init_state().lifetime, Shaping.of(self.settings)
        return ControllerState(Life.new(), Counts.zero(), jnp.ones(()), products, lifetime, shaping)

    @full_precision
    def targets(
        self, params: Tree, state: ControllerState, rollout: Rollout, outputs: Outputs
    ) -> tuple[ControllerTargets, ControllerState]:
        settings, online, target = self.settings, outputs.online, target_heads(outputs)
        inputs = state.life.inputs(outputs.rate_share)
        if settings.reads_length:
            inputs = jnp.append(inputs, state.life.length(outputs.rate_share))
        inputs = jax.lax.stop_gradient(inputs)
        x = network.with_bias(inputs)
        c = network.coefficients(settings, params[_CONTROLLER], x)
        c = network.with_patience(c, settings.patience, state.life.updates)
        found, life, counts = estimate(settings, c, *state[:2], rollout, online, target)

        values = self._values(found, c, rollout, outputs)
        entropy_weights = c.entropy_weight, c.final_entropy_weight
        weights = c.advantage_weight, c.q_weight, entropy_weights, c.target_pull_weight
        weights_by_age = jnp.stack([jnp.broadcast_to(jnp.asarray(w), 2) for w in weights])
        terms = known_terms.known_terms(rollout, values, online, target, c.negative_weight)
        policy = online["logits"][:-1] + known_terms.mix(terms, weights_by_age, outputs.rate_share)
        proposal, lifetime = Proposal(jnp.zeros_like(policy), None, None), state.lifetime
        if settings.trajectory_network:
            proposal, lifetime = self._disco._propose(params, lifetime, rollout, values, outputs)
        targets = ControllerTargets(
            disco=DiscoTargets(
                policy=mask_logits(policy + proposal.policy, rollout.legal_actions),
                next_policy=jax.lax.stop_gradient(online["logits"][1:]),
                proposal=proposal,
                values=values,
            ),
            returns=found.returns[0] - found.offset,
            novelty_returns=transforms.squash(found.returns[1]),
            coefficients=c,
            inputs=tuple(inputs),
        )
        products = state.input_products + jnp.outer(x, x)
        return targets, ControllerState(
            life, counts, c.step_size, products, lifetime, Shaping.of(c)
        )

    def _values(
        self, found: Estimates, c: Coefficients, rollout: Rollout, outputs: Outputs
    ) -> Values:
        """As the meta-network reads them. Advantages are of reward and novelty together."""
        weights = jnp.stack([1.0, c.bonus * outputs.rate_share]) / found.deviation
        advantage = jnp.sum(weights[:, None, None] * (found.returns - found.v[:, :-1]), axis=0)
        q_advantage = jnp.sum(weights[:, None, None, None] * (found.q - found.v[..., None]), axis=0)
        online, target = jax.lax.stop_gradient((outputs.online, target_heads(outputs)))
        return Values(
            reward=found.reward,
            pi=found.pi,
            target_pi=jax.nn.softmax(mask_logits(target["logits"], rollout.action_mask)),
            mu=jax.nn.softmax(behaviour_logits(rollout)),
            v=jnp.sum(found.pi * value_of(self.settings, online["q"]), axis=-1) + found.offset,
            target_q=found.q[0],
            returns=found.returns[0],
            advantage=advantage,
            normalized_advantage=advantage,
            q_advantage=q_advantage,
            normalized_q_advantage=q_advantage,
            deviation=jnp.ones(()),
        )

    def loss(
        self, params: Tree, targets: ControllerTargets, rollout: Rollout, heads: Heads
    ) -> Array:
        c, settings = targets.coefficients, self.settings
        is_better = targets.returns > value_of(settings, heads["q"])
        weight = 2 * jnp.where(is_better, c.optimism, 1 - c.optimism)
        of_reward = weight * value_loss(settings, targets.returns, heads["q"])
        of_novelty = c.novelty_cost * 0.5 * (heads["novelty"] - targets.novelty_returns) ** 2
        rest = self._disco.loss(params, targets.disco, rollout, heads)
        return rest + c.value_cost * (of_reward + of_novelty)

    def shape_step(self, params: Tree, inputs: StepInputs) -> tuple[Tree, Tree]:
        state = inputs.rule_state
        step = shaped(inputs.step, inputs.params, state.step_size, state.shaping, inputs.layers)
        return step, inputs.step_state

    def effective_noise(self, noise: Tree, state: ControllerState) -> Tree:
        products = state.input_products / jnp.maximum(state.life.updates, 1)
        own = network.without(self.settings, noise[_CONTROLLER], self.settings.constant)
        return noise | {_CONTROLLER: network.along_inputs(own, products)}

    def logged_scalars(
        self, params: Tree, targets: ControllerTargets, rollout: Rollout, outputs: Outputs
    ) -> Mapping[str, ArrayLike]:
        """The coefficients as they act, and what the lifetime network read."""
        c = {name: x for name, x in targets.coefficients._asdict().items() if x is not None}
        share, names = outputs.rate_share, network.input_names(self.settings)
        c["entropy_weight"] = share * c["entropy_weight"] + (1 - share) * c.pop(
            "final_entropy_weight"
        )
        c["bonus"] *= share
        return c | {f"input/{name}": x for name, x in zip(names, targets.inputs, strict=True)}

    def update_penalty(
        self, targets: ControllerTargets, rollout: Rollout, outputs: Outputs
    ) -> Array:
        return self._disco.update_penalty(targets.disco, rollout, outputs)

    def validation_penalty(self, rollout: Rollout, heads: Heads) -> Array:
        return self._disco.validation_penalty(rollout, heads)

    def advantages(self, targets: ControllerTargets) -> Advantages:
        values = targets.disco.values
        return Advantages(values.advantage, values.q_advantage[:-1])
