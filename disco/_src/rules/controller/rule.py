"""A hand-written update, whose coefficients are set at each update from the agent's life so far."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from disco._src.core.types import Array, Head, Heads, Key, Outputs, Rollout, Tree
from disco._src.maths import transforms
from disco._src.maths.categorical import kl, mask_logits
from disco._src.rules import known_terms
from disco._src.rules.action_values import drift, target_heads, value_loss, value_of
from disco._src.rules.base import Rule
from disco._src.rules.controller import network
from disco._src.rules.controller.counts import Counts
from disco._src.rules.controller.network import Coefficients
from disco._src.rules.controller.settings import ControllerSettings
from disco._src.rules.controller.statistics import Life
from disco._src.rules.controller.steps import Shaping, shaped
from disco._src.rules.controller.table import Table
from disco._src.rules.controller.values import Estimates, ValueCoefficients, combined, estimate
from disco._src.rules.optional import Advantages, StepInputs
from disco._src.runtime.precision import full_precision

_CONTROLLER = "controller"


class ControllerState(NamedTuple):
    life: Life
    counts: Counts
    step_size: Array  # []: of the latest update.
    input_products: Array  # [I + 1, I + 1]: the sum of the outer products of the network's inputs.
    shaping: Shaping  # Of the latest update.
    lifetime: Tree = None  # The meta-network's, in a DiscoController.
    table: Table | None = None


class ControllerTargets(NamedTuple):
    policy: Array  # [T, B, A] logits
    returns: Array  # [T, B]: less the offset.
    novelty_returns: Array  # [T, B], squashed.
    advantages: Advantages
    coefficients: Coefficients
    calm: ArrayLike  # []
    inputs: tuple[Array, ...]  # Each [], so that minibatches leave them whole.


class Controller(Rule):
    """Retrace, a regularised policy target and a count bonus, under a small lifetime network."""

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
        return {
            "q": Head((self.settings.num_bins,), per_action=True),
            "novelty": Head(per_action=True),
        }

    def init_params(self, key: Key) -> Tree:
        return {_CONTROLLER: network.init_params(self.settings, jax.random.fold_in(key, 1))}

    def without(self, params: Tree, coefficients: Sequence[str]) -> Tree:
        """`params`, with these coefficients back at the values of the settings."""
        own = network.without(self.settings, params[_CONTROLLER], coefficients)
        return params | {_CONTROLLER: own}

    def adopted(self, former: "Controller", params: Tree) -> Tree:
        """The `params` of a `former` rule with other terms. A new one starts as a constant."""
        own = network.adopted(self.settings, former.settings, params[_CONTROLLER])
        return params | {_CONTROLLER: own}

    def init_state(self) -> ControllerState:
        products = jnp.zeros((1 + len(network.input_names(self.settings)),) * 2)
        shaping = Shaping.of(self.settings)
        state = ControllerState(Life.new(), Counts.zero(), jnp.ones(()), products, shaping)
        return state._replace(table=Table.empty()) if self.settings.has_table else state

    @full_precision
    def targets(
        self, params: Tree, state: ControllerState, rollout: Rollout, outputs: Outputs
    ) -> tuple[ControllerTargets, ControllerState]:
        """The coefficients c, the returns G, and a step of regularised policy improvement π̂.

            c = c₀ exp(W x), for the lifetime's statistics x. A fraction is scaled by its odds.
            G = Retrace (Munos et al. 2016), of the reward and of the novelty 1 / √visits
                (Tang et al. 2017).
            A = A(reward) + bonus · A(novelty), each over its running deviation.
            log π̂ = log π + c₁ 1[a] (G − V) / μ + c₂ (Q − V) − c₃ log π + c₄ log (π̄ / π),

        where G − V and Q − V are such sums A, μ acted, and π̄ is the target network's policy.
        The terms are a sampled policy gradient, MPO's exponentiated advantage as Muesli clips it
        (Hessel et al. 2021), an entropy bonus, and a trust region. `known_terms` has their bounds.
        A rule with a `Table` adds its two kinds of advice.
        """
        return self._targets(params, state, rollout, outputs)[:2]

    def _targets(
        self, params: Tree, state: ControllerState, rollout: Rollout, outputs: Outputs
    ) -> tuple[ControllerTargets, ControllerState, Estimates]:
        settings = self.settings
        online = outputs.online
        target = target_heads(outputs)

        # The coefficients.
        inputs = state.life.inputs(outputs.rate_share)
        if settings.reads_length:
            inputs = jnp.append(inputs, state.life.length(outputs.rate_share))
        inputs = jax.lax.stop_gradient(inputs)
        x = network.with_bias(inputs)
        c = network.coefficients(settings, params[_CONTROLLER], x)
        c = network.with_patience(c, settings.patience, state.life.updates)
        calm = network.calm(settings.settling, state.life.updates)
        share = outputs.rate_share * calm

        # The returns and the advantages.
        of_values = ValueCoefficients(*(getattr(c, name) for name in ValueCoefficients._fields))
        found, life, counts = estimate(settings, of_values, *state[:2], rollout, online, target)
        both = combined(found, c.bonus * share, rollout)

        # The policy target.
        entropy_weights = c.entropy_weight, c.final_entropy_weight
        weights = c.advantage_weight, c.q_weight, entropy_weights, c.target_pull_weight
        weights_by_age = jnp.stack([jnp.broadcast_to(jnp.asarray(w), 2) for w in weights])
        terms = known_terms.known_terms(rollout, both, online, target, c.negative_weight)
        policy = online["logits"][:-1] + known_terms.mix(terms, weights_by_age, share)
        if (table := state.table) is not None:
            need = jnp.clip(1 - 2 * life.reward_sign, 0, 1)  # Gains show the way themselves.
            advice, table = table.advise(rollout, policy.shape[-1], need)
            if c.frontier_weight is not None:  # Late in life, a find would come too late.
                policy += c.frontier_weight * outputs.rate_share**2 * advice.frontier
            if c.exact_weight is not None:
                policy += c.exact_weight * advice.exact

        targets = ControllerTargets(
            policy=mask_logits(policy, rollout.legal_actions),
            returns=found.returns[0] - found.offset,
            novelty_returns=transforms.squash(found.returns[1]),
            advantages=Advantages(both.advantage, both.q_advantage[:-1]),
            coefficients=c,
            calm=calm,
            inputs=tuple(inputs),
        )
        products = state.input_products + jnp.outer(x, x)
        after = ControllerState(
            life, counts, c.step_size * calm, products, Shaping.of(c), state.lifetime, table
        )
        return targets, after, found

    def loss(
        self, params: Tree, targets: ControllerTargets, rollout: Rollout, heads: Heads
    ) -> Array:
        """KL(π̂ ‖ π) + value_cost · (w (h(G) − q)² + novelty_cost · (h(G′) − q′)²) / 2.

        q and q′ are the heads of reward and of novelty, at the action taken. h squashes a value
        (Pohlen et al. 2018). w is 2 · optimism where G is above the value, and otherwise
        2 (1 − optimism), which is expectile regression (Newey and Powell 1987). With bins, a
        cross-entropy takes the place of the first square.
        """
        c = targets.coefficients
        settings = self.settings
        of_policy = kl(targets.policy, mask_logits(heads["logits"], rollout.legal_actions))
        is_better = targets.returns > value_of(settings, heads["q"])
        weight = 2 * jnp.where(is_better, c.optimism, 1 - c.optimism)
        of_reward = weight * value_loss(settings, targets.returns, heads["q"])
        of_novelty = c.novelty_cost * 0.5 * (heads["novelty"] - targets.novelty_returns) ** 2
        return settings.policy_cost * of_policy + c.value_cost * (of_reward + of_novelty)

    def shape_step(self, params: Tree, inputs: StepInputs) -> tuple[Tree, Tree]:
        state = inputs.rule_state
        step = shaped(inputs.step, inputs.params, state.step_size, state.shaping, inputs.layers)
        return step, inputs.step_state

    def effective_noise(self, noise: Tree, state: ControllerState) -> Tree:
        products = state.input_products / jnp.maximum(state.life.updates, 1)
        own = self.without(noise, self.settings.constant)[_CONTROLLER]
        return noise | {_CONTROLLER: network.along_inputs(own, products)}

    def logged_scalars(
        self, params: Tree, targets: ControllerTargets, rollout: Rollout, outputs: Outputs
    ) -> Mapping[str, ArrayLike]:
        """The coefficients as they act, and what the lifetime network read."""
        c = {name: x for name, x in targets.coefficients._asdict().items() if x is not None}
        share, names = outputs.rate_share * targets.calm, network.input_names(self.settings)
        c["entropy_weight"] = share * c["entropy_weight"] + (1 - share) * c.pop(
            "final_entropy_weight"
        )
        c["bonus"] *= share
        c["step_size"] *= targets.calm
        return c | {f"input/{name}": x for name, x in zip(names, targets.inputs, strict=True)}

    def update_penalty(
        self, targets: ControllerTargets, rollout: Rollout, outputs: Outputs
    ) -> Array:
        return self.settings.target_kl_penalty * drift(targets.policy, rollout, outputs)

    def advantages(self, targets: ControllerTargets) -> Advantages:
        return targets.advantages
