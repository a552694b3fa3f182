"""The DiscoRL rule behind the Rule interface."""

import functools
from collections.abc import Mapping
from typing import NamedTuple

import haiku as hk
import jax
import jax.numpy as jnp

from disco.maths import categorical, transforms
from disco.maths.categorical import cross_entropy, dense_kl, kl, mask_logits
from disco.maths.linear import in_precision
from disco.maths.statistics import Moments, masked_mean
from disco.packing import Packed, pack
from disco.rules.base import Rule
from disco.rules.disco.network import Proposal, is_wide, propose
from disco.rules.disco.settings import DiscoSettings
from disco.rules.disco.values import Values, compute_values
from disco.types import Array, Head, Heads, Key, Outputs, Rollout, Tree


class DiscoState(NamedTuple):
    lifetime: hk.LSTMState  # [L], [L]
    moments: Moments


class DiscoTargets(NamedTuple):
    policy: Array  # [T, B, A] logits
    next_policy: Array  # [T, B, A] logits: the online policy one step later.
    proposal: Proposal  # What the network gave. It holds the targets for y and z.
    values: Values


class DiscoRule(Rule):
    """A network reads the agent's experience and gives targets for its policy and predictions."""

    settings_type = DiscoSettings
    settings: DiscoSettings

    @property
    def target_decay(self) -> float:
        return self.settings.target_decay

    @property
    def _network(self) -> hk.Transformed:
        return hk.transform(functools.partial(propose, self.settings))

    def heads(self, num_actions: int) -> Mapping[str, Head]:
        prediction = (self.settings.prediction_size,)
        return {
            "y": Head(prediction),
            "z": Head(prediction, per_action=True),
            "aux_pi": Head((num_actions,), per_action=True),
            "q": Head((self.settings.num_bins,), per_action=True),
        }

    def init_params(self, key: Key) -> Tree:
        # No parameter's shape depends on the batch, so one step with one action will do.
        flags, logits = jnp.zeros((2, 1), bool), jnp.zeros((2, 1, 1))
        rollout = Rollout(
            observation=None,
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
        values, _ = compute_values(self.settings, state.moments, rollout, heads, heads)
        return self._network.init(key, state.lifetime, rollout, values, heads, heads)

    def init_state(self) -> DiscoState:
        hidden, cell = jnp.zeros((2, self.settings.lifetime_size))
        return DiscoState(hk.LSTMState(hidden, cell), Moments.zero())

    def constants(self, state: DiscoState, rollout: Rollout, outputs: Outputs) -> Packed:
        """The values, and the next moments."""
        online, target = outputs.online, _target_heads(outputs)
        return pack(compute_values(self.settings, state.moments, rollout, online, target))

    def targets(
        self, params: Tree, state: DiscoState, rollout: Rollout, outputs: Outputs
    ) -> tuple[DiscoTargets, DiscoState]:
        online, target = outputs.online, _target_heads(outputs)
        values, moments = (outputs.constants or self.constants(state, rollout, outputs)).unpack()
        params = in_precision(params, self.settings.precision, is_wide)
        proposal, lifetime = self._network.apply(
            params, None, state.lifetime, rollout, values, online, target
        )
        policy = proposal.policy
        if self.settings.residual_policy:
            # No stop here: the meta-gradient would see a pull toward the old logits that the
            # agent never feels, and discovery would end below random.
            policy += online["logits"][:-1]
        targets = DiscoTargets(
            policy=mask_logits(policy, rollout.step_mask),
            next_policy=jax.lax.stop_gradient(online["logits"][1:]),
            proposal=proposal,
            values=values,
        )
        return targets, DiscoState(lifetime, moments)

    def loss(self, params: Tree, targets: DiscoTargets, rollout: Rollout, heads: Heads) -> Array:
        settings = self.settings
        next_mask = None if rollout.action_mask is None else rollout.action_mask[1:]
        aux_policy = kl(
            mask_logits(targets.next_policy, next_mask), mask_logits(heads["aux_pi"], next_mask)
        )
        two_hot = transforms.value_to_bins(
            targets.values.returns, settings.value_limit, settings.num_bins
        )
        return (
            settings.policy_cost
            * kl(targets.policy, mask_logits(heads["logits"], rollout.step_mask))
            + settings.y_cost * dense_kl(targets.proposal.y, heads["y"])
            + settings.z_cost * dense_kl(targets.proposal.z, heads["z"])
            + settings.aux_policy_cost * jnp.where(rollout.terminated, 0, aux_policy)
            + settings.value_cost * cross_entropy(two_hot, heads["q"])
        )

    def update_penalty(self, targets: DiscoTargets, rollout: Rollout, outputs: Outputs) -> Array:
        slow_logits = jax.lax.stop_gradient(_target_heads(outputs)["logits"][:-1])
        drift = kl(mask_logits(slow_logits, rollout.step_mask), targets.policy)
        # A softmax ignores the mean of its logits, so nothing else holds that mean in place.
        means = (
            masked_mean(targets.proposal.policy, rollout.step_mask, axis=-1),
            targets.proposal.y.mean(axis=-1),
            targets.proposal.z.mean(axis=-1),
        )
        squared_means = sum(masked_mean(mean, rollout.valid) ** 2 for mean in means)
        return (
            self.settings.target_kl_penalty * masked_mean(drift, rollout.valid)
            + self.settings.target_mean_penalty * squared_means
        )

    def validation_penalty(self, rollout: Rollout, heads: Heads) -> Array:
        entropies = categorical.entropy(heads["y"]) + categorical.entropy(heads["z"])
        return -self.settings.prediction_entropy_bonus * masked_mean(entropies, rollout.valid)


def _target_heads(outputs: Outputs) -> Heads:
    if outputs.target is None:
        raise ValueError("the DiscoRL rule reads a target network, and outputs.target is None")
    return outputs.target
