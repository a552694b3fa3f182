"""Group Relative Policy Optimisation (Shao et al. 2024), which needs no value function."""

from collections.abc import Collection, Mapping
from typing import Literal, NamedTuple

import jax.numpy as jnp

from disco._src.core.errors import InputError
from disco._src.core.settings import Fraction, Idle, NonNegative, Positive, Settings, is_off
from disco._src.core.spaces import ALL_KINDS
from disco._src.core.types import Array, Head, Heads, Outputs, Rollout, Tree
from disco._src.maths.distributions import (
    Distribution,
    behaviour_log_prob,
    policy_at_steps,
    policy_of,
)
from disco._src.maths.groups import GroupStatistics
from disco._src.rules.base import Advantages, Rule
from disco._src.rules.ppo import clipping_drift, log_ratio_of


class GRPOSettings(Settings):
    variant: Literal["grpo", "dr_grpo", "leave_one_out"] = "grpo"
    """grpo divides an episode's centred return by its group's standard deviation, and its loss by
    its length. dr_grpo does neither. leave_one_out is dr_grpo, centred on the other episodes."""
    clip: Positive = 0.2
    """The policy gains nothing from moving an action's probability by more than this fraction."""
    kl_cost: NonNegative = 0.0
    """Weight of KL(policy ‖ reference policy). At 0 no reference is kept."""
    reference_decay: Fraction = 1.0
    """How much of itself the reference keeps at each update. At 1 it is the first policy."""
    entropy_cost: NonNegative = 0.01
    """Weight of the entropy bonus, which the paper does not have."""

    def _idle(self) -> Idle:
        return [("reference_decay", not self.kl_cost, "rule.kl_cost is 0")]


class GRPOTargets(NamedTuple):
    advantage: Array  # [T, B]: the same at every step of an episode.
    weight: Array  # [T, B]: turns the agent's mean over real steps into the variant's mean.
    behaviour_log_prob: Array  # [T, B]
    reference: Distribution | None  # [T, B]


class GRPO(Rule):
    """PPO's clipped objective, where an episode's advantage is its return beside its group's."""

    settings_type = GRPOSettings
    settings: GRPOSettings
    needs_groups = True
    action_kinds = ALL_KINDS
    traced_settings = True

    @property
    def target_decay(self) -> float | None:
        return None if is_off(self.settings.kl_cost) else self.settings.reference_decay

    def search_space(self) -> Mapping[str, str]:
        own = {"rule.clip": "log 0.05..0.6", "rule.entropy_cost": "log 1e-3..0.2"}
        return {**super().search_space(), **own, "agent.epochs": "1, 2, 4"}

    def fixed_settings(self) -> Collection[str]:
        return ["rule.kl_cost"] * (self.target_decay is None)  # At 0 there is no reference.

    @property
    def ignores_reward_scale(self) -> bool:
        return self.settings.variant == "grpo"

    def heads(self, num_actions: int) -> Mapping[str, Head]:
        return {}

    def targets(
        self, params: Tree, state: None, rollout: Rollout, outputs: Outputs
    ) -> tuple[GRPOTargets, None]:
        if not isinstance(groups := rollout.extras, GroupStatistics):
            raise InputError(
                "GRPO learns from groups of whole episodes: collect the batch with "
                "disco.collect_groups, and keep its `extras`"
            )
        advantage = {
            "grpo": groups.advantage,
            "dr_grpo": groups.margin,
            "leave_one_out": groups.margin * groups.size / jnp.maximum(groups.size - 1, 1),
        }[self.settings.variant]
        lengths = rollout.valid.sum(axis=0)
        divisor = jnp.maximum(lengths, 1) if self.settings.variant == "grpo" else len(rollout.valid)
        targets = GRPOTargets(
            advantage=jnp.broadcast_to(advantage, rollout.valid.shape),
            weight=jnp.broadcast_to(lengths.mean() / divisor, rollout.valid.shape),
            behaviour_log_prob=behaviour_log_prob(rollout),
            reference=None if outputs.target is None else policy_at_steps(outputs.target, rollout),
        )
        return targets, None

    def loss(self, params: Tree, targets: GRPOTargets, rollout: Rollout, heads: Heads) -> Array:
        settings, advantage = self.settings, targets.advantage
        policy = policy_of(heads, rollout)
        log_ratio = log_ratio_of(policy, targets.behaviour_log_prob, rollout)
        loss = clipping_drift(log_ratio, advantage, settings.clip) - jnp.exp(log_ratio) * advantage
        if targets.reference is not None:
            # With few actions the KL is exact, where a language model's must be estimated.
            loss += settings.kl_cost * policy.kl(targets.reference)
        return targets.weight * (loss - settings.entropy_cost * policy.entropy())

    def advantages(self, targets: GRPOTargets) -> Advantages:
        return Advantages(targets.advantage)
