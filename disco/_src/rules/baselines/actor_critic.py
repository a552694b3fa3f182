"""A hand-written actor-critic with V-trace: the first yardstick for a discovered rule."""

from collections.abc import Mapping
from typing import NamedTuple

import jax

from disco._src.core.settings import Decay
from disco._src.core.spaces import ALL_KINDS
from disco._src.core.types import Array, Head, Heads, Outputs, Rollout, Tree
from disco._src.maths import returns, transforms
from disco._src.maths.distributions import policy_at_steps, policy_of
from disco._src.maths.statistics import Moments
from disco._src.rules.base import Rule
from disco._src.rules.baselines.ppo import ADVANTAGE_SPACE, AdvantageSettings
from disco._src.rules.optional import Advantages


class ActorCriticSettings(AdvantageSettings):
    moment_decay: Decay = 0.99
    """Decay of the running standard deviation that advantages are divided by."""


class ActorCriticTargets(NamedTuple):
    value: Array  # [T, B], squashed.
    advantage: Array  # [T, B]


class ActorCritic(Rule):
    """A policy gradient on V-trace advantages. Values are squashed, to suit any reward scale."""

    settings_type = ActorCriticSettings
    settings: ActorCriticSettings
    traced_settings = True
    action_kinds = ALL_KINDS

    def search_space(self) -> Mapping[str, str | None]:
        return {**super().search_space(), **ADVANTAGE_SPACE}

    def heads(self, num_actions: int) -> Mapping[str, Head]:
        return {"value": Head()}

    def init_state(self) -> Moments:
        return Moments.zero()

    def targets(
        self, params: Tree, state: Moments, rollout: Rollout, outputs: Outputs
    ) -> tuple[ActorCriticTargets, Moments]:
        settings = self.settings
        online = jax.lax.stop_gradient(outputs.online)
        value = transforms.unsquash(online["value"])
        policy = policy_at_steps(online, rollout)
        value_target, advantage = returns.vtrace(
            rollout, policy, value, settings.discount, settings.trace_decay
        )
        state = state.update(advantage, rollout.valid, settings.moment_decay)
        targets = ActorCriticTargets(transforms.squash(value_target), advantage / state.deviation)
        return targets, state

    def loss(
        self, params: Tree, targets: ActorCriticTargets, rollout: Rollout, heads: Heads
    ) -> Array:
        policy = policy_of(heads, rollout)
        return (
            -targets.advantage * policy.log_prob(rollout.action)
            - self.settings.entropy_cost * policy.entropy()
            + self.settings.value_cost * 0.5 * (heads["value"] - targets.value) ** 2
        )

    def advantages(self, targets: ActorCriticTargets) -> Advantages:
        return Advantages(targets.advantage)
