"""GRPO (Shao et al. 2024) and its successors, which learn from groups with no value function."""

from collections.abc import Collection, Mapping
from typing import ClassVar, Literal, NamedTuple

import jax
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
from disco._src.rules.base import Rule
from disco._src.rules.baselines.ppo import clipping_drift, log_ratio_of
from disco._src.rules.optional import Advantages


class GroupSettings(Settings):
    kl_cost: NonNegative = 0.0
    """Weight of KL(policy ‖ reference policy). At 0 no reference is kept."""
    forward_kl: bool = False
    """Use KL(reference ‖ policy) instead. Its gradient does not fade with an action's probability,
    so it brings back an action that the policy has dropped."""
    reference_decay: Fraction = 1.0
    """How much of itself the reference keeps at each update. At 1 it is the first policy."""
    entropy_cost: NonNegative = 0.01
    """Weight of the entropy bonus, which the paper does not have."""

    def _idle(self) -> Idle:
        return [("reference_decay forward_kl", not self.kl_cost, "rule.kl_cost is 0")]


class GroupTargets(NamedTuple):
    advantage: Array  # [T, B]: the same at every step of an episode.
    weight: Array  # [T, B]: turns the agent's mean over real steps into the objective's mean.
    behaviour_log_prob: Array  # [T, B]
    reference: Distribution | None  # [T, B]
    group_mean: Array  # [T, B]: of the returns.


class GroupRule(Rule):
    """What the objectives share. Each has its own advantage, mean and surrogate."""

    settings_type: ClassVar[type[GroupSettings]] = GroupSettings
    settings: GroupSettings
    needs_groups = True
    action_kinds = ALL_KINDS
    _own_space: ClassVar[Mapping[str, str]] = {}

    @property
    def target_decay(self) -> float | None:
        return None if is_off(self.settings.kl_cost) else self.settings.reference_decay

    def search_space(self) -> Mapping[str, str | None]:
        shared = {"rule.entropy_cost": "log 1e-3..0.2", "agent.epochs": "1, 2, 4"}
        return {**super().search_space(), **self._own_space, **shared}

    def fixed_settings(self) -> Collection[str]:
        return ["rule.kl_cost"] * (self.target_decay is None)  # At 0 there is no reference.

    @property
    def ignores_reward_scale(self) -> bool:
        return True

    def heads(self, num_actions: int) -> Mapping[str, Head]:
        return {}

    def targets(
        self, params: Tree, state: None, rollout: Rollout, outputs: Outputs
    ) -> tuple[GroupTargets, None]:
        if not isinstance(groups := rollout.extras, GroupStatistics):
            raise InputError(
                f"{type(self).__name__} learns from groups of whole episodes: collect the batch "
                "with disco.collect_groups, and keep its `extras`"
            )
        shape, returns = rollout.valid.shape, rollout.reward.sum(axis=0, where=rollout.valid)
        targets = GroupTargets(
            advantage=jnp.broadcast_to(self._advantage(groups), shape),
            weight=jnp.broadcast_to(self._weight(rollout.valid, groups), shape),
            behaviour_log_prob=behaviour_log_prob(rollout),
            reference=None if outputs.target is None else policy_at_steps(outputs.target, rollout),
            group_mean=jnp.broadcast_to(returns - groups.margin, shape),
        )
        return targets, None

    def loss(self, params: Tree, targets: GroupTargets, rollout: Rollout, heads: Heads) -> Array:
        settings, policy = self.settings, policy_of(heads, rollout)
        log_ratio = log_ratio_of(policy, targets.behaviour_log_prob, rollout)
        surrogate = self._surrogate(params, log_ratio, targets, rollout)
        penalty = -settings.entropy_cost * policy.entropy()
        if (reference := targets.reference) is not None:
            divergence = reference.kl(policy) if settings.forward_kl else policy.kl(reference)
            penalty += settings.kl_cost * divergence
        return self._penalty_weight(targets) * penalty - targets.weight * surrogate

    def advantages(self, targets: GroupTargets) -> Advantages:
        return Advantages(targets.advantage)

    def _advantage(self, groups: GroupStatistics) -> Array:
        """[B]"""
        return groups.advantage

    def _weight(self, valid: Array, groups: GroupStatistics) -> Array:
        """[B]: of each of an episode's steps. Unless overridden, all episodes count alike."""
        lengths = valid.sum(axis=0)
        return lengths.mean() / jnp.maximum(lengths, 1)

    def _penalty_weight(self, targets: GroupTargets) -> Array:
        """[T, B] or []: of each step's KL and entropy bonus. Unless overridden, the surrogate's."""
        return targets.weight

    def _surrogate(
        self, params: Tree, log_ratio: Array, targets: GroupTargets, rollout: Rollout
    ) -> Array:
        """[T, B]: what the policy maximises."""
        raise NotImplementedError


def episode_mean(x: Array, valid: Array) -> Array:
    """[T, B]: at every step, the mean of `x` [T, B] over the episode's real steps."""
    return jnp.broadcast_to(x.sum(axis=0, where=valid) / jnp.maximum(valid.sum(axis=0), 1), x.shape)


def _clipped(log_ratio: Array, advantage: Array, fall: float, rise: float) -> Array:
    """[...]: PPO's objective, with the ratio clipped to [1 - fall, 1 + rise]."""
    clip = jnp.where(advantage > 0, rise, fall)
    return jnp.exp(log_ratio) * advantage - clipping_drift(log_ratio, advantage, clip)


class GRPOSettings(GroupSettings):
    variant: Literal["grpo", "dr_grpo", "leave_one_out"] = "grpo"
    """grpo divides an episode's centred return by its group's standard deviation, and its loss by
    its length. dr_grpo does neither. leave_one_out is dr_grpo, centred on the other episodes."""
    clip: Positive = 0.2
    """The policy gains nothing from moving an action's probability by more than this fraction."""


class GRPO(GroupRule):
    """PPO's clipped objective, where an episode's advantage is its return beside its group's."""

    settings_type: ClassVar[type[GRPOSettings]] = GRPOSettings
    settings: GRPOSettings
    traced_settings = True
    _own_space: ClassVar = {"rule.clip": "log 0.05..0.6"}

    @property
    def ignores_reward_scale(self) -> bool:
        return self.settings.variant == "grpo"

    def _advantage(self, groups: GroupStatistics) -> Array:
        return {
            "grpo": groups.advantage,
            "dr_grpo": groups.margin,
            "leave_one_out": groups.margin * groups.size / jnp.maximum(groups.size - 1, 1),
        }[self.settings.variant]

    def _weight(self, valid: Array, groups: GroupStatistics) -> Array:
        return super()._weight(valid, groups) if self.settings.variant == "grpo" else valid.mean()

    def _surrogate(
        self, params: Tree, log_ratio: Array, targets: GroupTargets, rollout: Rollout
    ) -> Array:
        return _clipped(log_ratio, targets.advantage, self.settings.clip, self.settings.clip)


class DrGRPOSettings(GRPOSettings):
    variant: Literal["dr_grpo"] = "dr_grpo"
    """As for grpo."""


class DrGRPO(GRPO):
    """GRPO without its two divisions (Liu et al. 2025)."""

    settings_type = DrGRPOSettings
    traced_settings = True


class DAPOSettings(GroupSettings):
    clip: Positive = 0.2
    """The policy gains nothing from lowering an action's probability by more than this fraction."""
    clip_high: Positive = 0.28
    """The same for raising it."""


class DAPO(GroupRule):
    """A wider upper clip, and a mean over the steps of the groups that do not tie (Yu et al. 2025).

    The paper samples until its batch is full of such groups. Here the others are only left out.
    The KL and the entropy bonus are means over all steps, so they still move a group that ties.
    """

    settings_type = DAPOSettings
    settings: DAPOSettings
    traced_settings = True
    _own_space: ClassVar = {"rule.clip": "log 0.05..0.6", "rule.clip_high": "log 0.05..2"}

    def _weight(self, valid: Array, groups: GroupStatistics) -> Array:
        kept = groups.deviation > 0
        return kept * valid.sum() / jnp.maximum((valid & kept).sum(), 1)

    def _penalty_weight(self, targets: GroupTargets) -> Array:
        return jnp.ones(())

    def _surrogate(
        self, params: Tree, log_ratio: Array, targets: GroupTargets, rollout: Rollout
    ) -> Array:
        return _clipped(log_ratio, targets.advantage, self.settings.clip, self.settings.clip_high)


class CISPOSettings(GroupSettings):
    max_ratio: Positive = 5.0
    """A step's importance weight is cut off here."""


class CISPO(GroupRule):
    """REINFORCE with a truncated importance weight, so every step has a gradient (MiniMax 2025)."""

    settings_type = CISPOSettings
    settings: CISPOSettings
    traced_settings = True
    _own_space: ClassVar = {"rule.max_ratio": "log 1..8"}

    def _weight(self, valid: Array, groups: GroupStatistics) -> Array:
        return jnp.ones(())

    def _surrogate(
        self, params: Tree, log_ratio: Array, targets: GroupTargets, rollout: Rollout
    ) -> Array:
        ratio = jnp.minimum(jnp.exp(jax.lax.stop_gradient(log_ratio)), self.settings.max_ratio)
        log_prob = jnp.where(rollout.valid, log_ratio + targets.behaviour_log_prob, 0)
        return ratio * targets.advantage * log_prob


class GSPOSettings(GroupSettings):
    clip: Positive = 0.05
    """The policy gains nothing from lowering an episode's ratio by more than this fraction. The
    paper has 3e-4, for episodes of thousands of tokens."""
    clip_high: Positive = 0.07
    """The same for raising it. The paper has 4e-4."""


class GSPO(GroupRule):
    """GRPO on an episode's ratio, the geometric mean of its steps' (Zheng et al. 2025)."""

    settings_type = GSPOSettings
    settings: GSPOSettings
    traced_settings = True
    reads_whole_episodes = True
    _own_space: ClassVar = {"rule.clip": "log 0.005..0.6", "rule.clip_high": "log 0.005..0.6"}

    def _surrogate(
        self, params: Tree, log_ratio: Array, targets: GroupTargets, rollout: Rollout
    ) -> Array:
        whole = episode_mean(log_ratio, rollout.valid)
        return _clipped(whole, targets.advantage, self.settings.clip, self.settings.clip_high)
