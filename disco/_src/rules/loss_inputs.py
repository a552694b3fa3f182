"""What a function under `loss_for` may take, by the names of its arguments."""

import dataclasses
import functools
from collections.abc import Set
from typing import Any

import jax.numpy as jnp

from disco._src.core.types import Array, Heads, Rollout, Tree
from disco._src.maths.categorical import at_action
from disco._src.maths.distributions import Distribution, behaviour_log_prob, policy_of
from disco._src.rules.base import Rule
from disco._src.rules.baselines.actor_critic import ActorCritic
from disco._src.rules.baselines.ppo import PPO, log_ratio_of
from disco._src.rules.baselines.ppo_rnd import PPOWithRND
from disco._src.rules.baselines.q_lambda import QLambda
from disco._src.rules.groups.grpo import GroupRule

# Each group of inputs, and the bases that have it.
_OFFERED: dict[str, tuple[type[Rule], ...]] = {
    "ratio log_ratio log_prob entropy policy advantage": (PPO, ActorCritic, GroupRule),
    "value value_target": (PPO, ActorCritic, QLambda),
    "novelty_value novelty_value_target": (PPOWithRND,),
    "step_weight": (GroupRule,),
    "base_loss heads targets rollout": (Rule,),
}
# The settings that act only through a base's loss. Those of a reference policy act through
# `targets` too, if the function reads that.
_OF_LOSS = {"alpha", "beta", "clip", "clip_high", "max_ratio", "entropy_cost", "value_cost"}
_OF_LOSS |= {"forward_kl"}
_OF_REFERENCE = {"kl_cost", "reference_decay"}


def offered(base: type[Rule]) -> list[str]:
    return [
        x for names, bases in _OFFERED.items() if issubclass(base, bases) for x in names.split()
    ]


def unread_settings(untaken: Set[str], inputs: Set[str]) -> frozenset[str]:
    """Those of a base's `untaken` settings that cannot act on a function with these `inputs`."""
    if "base_loss" in inputs:
        return frozenset()
    return frozenset(untaken & (_OF_LOSS if "targets" in inputs else _OF_LOSS | _OF_REFERENCE))


@dataclasses.dataclass
class Steps:
    """Each array is [T, B]. `heads`, `targets` and `rollout` are those of `Rule.loss`."""

    base: Any
    targets: Tree
    rollout: Rollout
    heads: Heads

    @functools.cached_property
    def policy(self) -> Distribution:
        return policy_of(self.heads, self.rollout)

    @property
    def log_prob(self) -> Array:
        return jnp.where(self.rollout.valid, self.policy.log_prob(self.rollout.action), 0)

    @functools.cached_property
    def log_ratio(self) -> Array:
        known = getattr(self.targets, "behaviour_log_prob", None)
        log_mu = behaviour_log_prob(self.rollout) if known is None else known
        return log_ratio_of(self.policy, log_mu, self.rollout)

    @property
    def ratio(self) -> Array:
        return jnp.exp(self.log_ratio)

    @property
    def entropy(self) -> Array:
        return self.policy.entropy()

    @property
    def advantage(self) -> Array:
        return self.targets.advantage

    @property
    def value(self) -> Array:
        if "value" in self.heads:
            return self.heads["value"]
        return at_action(self.heads["logits"], self.rollout.action)  # They are action values.

    @property
    def value_target(self) -> Array:
        return self.targets.value if "value" in self.heads else self.targets

    @property
    def novelty_value(self) -> Array:
        return self.heads["novelty_value"]

    @property
    def novelty_value_target(self) -> Array:
        return self.targets.novelty_value

    @property
    def step_weight(self) -> Array:
        return self.targets.weight

    @property
    def base_loss(self) -> Array:
        return self.base.loss({}, self.targets, self.rollout, self.heads)
