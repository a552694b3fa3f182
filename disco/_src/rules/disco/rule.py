"""The DiscoRL rule behind the Rule interface."""

import functools
from collections.abc import Mapping, Sequence
from typing import ClassVar, NamedTuple

import haiku as hk
import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from disco._src.core.packing import pack
from disco._src.core.types import Array, Head, Heads, Key, Outputs, Rollout, Tree
from disco._src.maths import categorical
from disco._src.maths.categorical import dense_kl, kl, mask_logits
from disco._src.maths.linear import in_precision
from disco._src.maths.statistics import masked_mean
from disco._src.rules.action_values import drift, target_heads, value_loss
from disco._src.rules.base import RETURN_SPACE, Rule
from disco._src.rules.disco.encoder import MetaInputs, published_inputs
from disco._src.rules.disco.layers import backward_lstm
from disco._src.rules.disco.network import Proposal, is_wide, propose
from disco._src.rules.disco.settings import DiscoSettings
from disco._src.rules.disco.values import Statistics, Values, compute_values
from disco._src.rules.known_terms import HAND_WRITTEN, known_terms, mix
from disco._src.rules.optional import Advantages
from disco._src.runtime.precision import full_precision, tensor_cores


class DiscoState(NamedTuple):
    lifetime: hk.LSTMState  # [L], [L]
    statistics: Tree  # What the values are normalised by.


class DiscoTargets(NamedTuple):
    policy: Array  # [T, B, A] logits
    next_policy: Array  # [T, B, A] logits: the online policy one step later.
    proposal: Proposal  # What the meta-network gave. It holds the targets for y and z.
    values: Values


class DiscoRule(Rule):
    """DiscoRL (Oh et al. 2025): a meta-network gives targets for the policy and predictions.

    To change the meta-network, subclass this and override `inputs` or `trajectory_network`.
    """

    settings_type: ClassVar[type[DiscoSettings]] = DiscoSettings
    settings: DiscoSettings
    traced_settings = True
    samples_actions = True

    @property
    def target_decay(self) -> float:
        return self.settings.target_decay

    @property
    def ignores_reward_scale(self) -> bool:
        return self.settings.reward_size is not None

    @property
    def _network(self) -> hk.Transformed:
        parts = self.settings, self.inputs, self.trajectory_network
        return hk.transform(functools.partial(propose, *parts))

    @property
    def _term_weights(self) -> ArrayLike:
        """[4, 2]: those of `hand_written_policy`."""
        return HAND_WRITTEN

    def search_space(self) -> Mapping[str, str | None]:
        space = {**super().search_space(), "rule.target_decay": "logit 0.7..0.99"}
        if self.settings.action_values:
            cost = self.settings.value_cost or 1
            space |= RETURN_SPACE | {"rule.value_cost": f"log {cost / 5:g}..{cost * 5:g}"}
        return space

    def evolution_space(self) -> tuple[Sequence[str], float] | None:
        is_mixed = self.settings.known_terms and not self.settings.hand_written_policy
        return (["mixture/*"], 0.2) if is_mixed else None

    def heads(self, num_actions: int) -> Mapping[str, Head]:
        settings, heads = self.settings, {}
        if settings.predictions:
            heads["y"] = Head((settings.prediction_size,))
            heads["z"] = Head((settings.prediction_size,), per_action=True)
        if settings.aux_policy:
            heads["aux_pi"] = Head((num_actions,), per_action=True)
        if settings.action_values:
            heads["q"] = Head((settings.num_bins,), per_action=True)
        return heads

    def inputs(self, rollout: Rollout, values: Values, outputs: Outputs) -> MetaInputs:
        """What the meta-network reads. Add to those of `super()`, or give others.

        Their number must not depend on the environment. Haiku modules may be made here.

        Args:
            rollout: The batch.
            values: Its `reward`, `returns` and `advantage` [T, B], `v` [T+1, B], `mu` [T, B, A],
                and `pi`, `target_pi`, `target_q` and `q_advantage` [T+1, B, A]. No meta-gradient
                passes through them.
            outputs: The heads. With predictions they also hold `embedded_y` [T+1, B] and
                `embedded_z` [T+1, B, A], the one number that the encoder makes of each.
        """
        return published_inputs(self.settings, rollout, values, outputs)

    def trajectory_network(self, x: Array, continues: Array) -> Array:
        """[T, B, H]: what the targets are read from. By default an LSTM that runs backwards.

        Make Haiku modules here. Their parameters are discovered with the rest.

        Args:
            x: [T, B, F]: the encoded inputs.
            continues: [T, B] bool: step t + 1 is a real step of the same episode.
        """
        return backward_lstm("trajectory_lstm", self.settings.trajectory_size, x, continues)

    def init_params(self, key: Key) -> Tree:
        # No parameter's shape depends on the batch, so one step with one action will do.
        flags, logits = jnp.zeros((2, 1), bool), jnp.zeros((2, 1, 1))
        rollout = Rollout(
            observation=logits,
            first=flags,
            action=jnp.zeros((1, 1), jnp.int32),
            reward=jnp.zeros((1, 1)),
            terminated=flags[1:],
            truncated=flags[1:],
            valid=flags[1:],
            behaviour_logits=logits[1:],
        )
        heads = {name: jnp.zeros((2, 1, *shape)) for name, shape in self.output_shapes(1).items()}
        state = self.init_state()
        outputs = Outputs(heads, heads)
        values, _ = self._values({}, state, rollout, outputs)
        return self._network.init(key, state.lifetime, rollout, values, outputs)

    def init_state(self) -> DiscoState:
        hidden, cell = jnp.zeros((2, self.settings.lifetime_size))
        return DiscoState(hk.LSTMState(hidden, cell), Statistics.zero(self.settings))

    @full_precision
    def constants(self, state: DiscoState, rollout: Rollout, outputs: Outputs) -> Tree:
        """The values, and the next statistics."""
        online, target = outputs.online, target_heads(outputs)
        return pack(compute_values(self.settings, state.statistics, rollout, online, target))

    @full_precision
    def targets(
        self, params: Tree, state: DiscoState, rollout: Rollout, outputs: Outputs
    ) -> tuple[DiscoTargets, DiscoState]:
        """(π̂, ŷ, ẑ) = meta-network(inputs; η), and q̂ is the Retrace return (Munos et al. 2016).

        With `residual_policy`, the logits of π̂ are the agent's plus the meta-network's.
        """
        online, target = outputs.online, target_heads(outputs)
        values, statistics = self._values(params, state, rollout, outputs)
        proposal, lifetime = self._propose(params, state.lifetime, rollout, values, outputs)
        policy = proposal.policy
        if self.settings.hand_written_policy:
            terms = known_terms(rollout, values, online, target)
            policy = online["logits"][:-1] + mix(terms, self._term_weights, outputs.rate_share)
        elif self.settings.residual_policy:
            # No stop here: the meta-gradient would see a pull toward the old logits that the
            # agent never feels, and discovery would end below random.
            policy += online["logits"][:-1]
        targets = DiscoTargets(
            policy=mask_logits(policy, rollout.legal_actions),
            next_policy=jax.lax.stop_gradient(online["logits"][1:]),
            proposal=proposal,
            values=values,
        )
        return targets, DiscoState(lifetime, statistics)

    def _values(
        self, params: Tree, state: DiscoState, rollout: Rollout, outputs: Outputs
    ) -> tuple[Values, Tree]:
        """The values, and the next statistics."""
        constants = outputs.constants or self.constants(state, rollout, outputs)
        if outputs.constants_are_stale(rollout):
            constants = DiscoRule.constants(self, state, rollout, outputs)
        return constants.unpack()

    @tensor_cores
    def _propose(
        self,
        params: Tree,
        lifetime: hk.LSTMState,
        rollout: Rollout,
        values: Values,
        outputs: Outputs,
    ) -> tuple[Proposal, hk.LSTMState]:
        """The meta-network's outputs, and its next lifetime state."""
        params = in_precision(params, self.settings.precision, is_wide)
        return self._network.apply(params, None, lifetime, rollout, values, outputs)

    def loss(self, params: Tree, targets: DiscoTargets, rollout: Rollout, heads: Heads) -> Array:
        """KL(π̂ ‖ π) + KL(ŷ ‖ y) + KL(ẑ ‖ z) + KL(π(s′) ‖ p) + CE(q̂, q), each times its cost.

        z, p and q are at the action taken. p predicts the policy at the next step.
        """
        settings = self.settings
        _, y, z = targets.proposal
        logits = mask_logits(heads["logits"], rollout.legal_actions)
        loss = settings.policy_cost * kl(targets.policy, logits)
        if y is not None and z is not None:
            loss += settings.y_cost * dense_kl(y, heads["y"])
            loss += settings.z_cost * dense_kl(z, heads["z"])
        if settings.aux_policy:
            legal = None if rollout.action_mask is None else rollout.action_mask[1:]
            error = kl(mask_logits(targets.next_policy, legal), mask_logits(heads["aux_pi"], legal))
            loss += settings.aux_policy_cost * jnp.where(rollout.terminated, 0, error)
        if settings.action_values:
            loss += settings.value_cost * self._value_loss(targets.values, heads)
        return loss

    def _value_loss(self, values: Values, heads: Heads) -> Array:
        """[T, B]"""
        return value_loss(self.settings, values.returns, heads["q"])

    def update_penalty(self, targets: DiscoTargets, rollout: Rollout, outputs: Outputs) -> Array:
        # A softmax ignores the mean of its logits, so nothing else holds that mean in place.
        policy, *predictions = targets.proposal
        means = [masked_mean(policy, rollout.legal_actions, axis=-1)]
        means += [logits.mean(axis=-1) for logits in predictions if logits is not None]
        squared_means = sum(masked_mean(mean, rollout.valid) ** 2 for mean in means)
        return (
            self.settings.target_kl_penalty * drift(targets.policy, rollout, outputs)
            + self.settings.target_mean_penalty * squared_means
        )

    def validation_penalty(self, rollout: Rollout, heads: Heads) -> Array:
        if not self.settings.predictions:
            return jnp.zeros(())
        entropies = categorical.entropy(heads["y"]) + categorical.entropy(heads["z"])
        return -self.settings.prediction_entropy_bonus * masked_mean(entropies, rollout.valid)

    def advantages(self, targets: DiscoTargets) -> Advantages | None:
        if not self.settings.action_values:
            return None
        values = targets.values
        return Advantages(
            values.advantage / values.deviation, values.q_advantage[:-1] / values.deviation
        )
