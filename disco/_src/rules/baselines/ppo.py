"""Proximal policy optimisation (Schulman et al. 2017)."""

from collections.abc import Mapping
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp

from disco._src.core.settings import Fraction, NonNegative, Positive, Settings
from disco._src.core.spaces import ALL_KINDS
from disco._src.core.types import Array, Head, Heads, Outputs, Rollout, Tree
from disco._src.maths import returns, transforms
from disco._src.maths.distributions import Distribution, behaviour_log_prob, policy_of
from disco._src.maths.statistics import standardize
from disco._src.rules.base import RETURN_SPACE, ROLLOUT_SPACE, Rule
from disco._src.rules.optional import Advantages

_MAX_LOG_RATIO = 20.0
ADVANTAGE_SPACE = (
    RETURN_SPACE
    | ROLLOUT_SPACE
    | {
        "rule.entropy_cost": "log 1e-3..0.2",
        "rule.value_cost": "log 0.1..10",
    }
)


class AdvantageSettings(Settings):
    discount: Fraction = 0.99
    """The discount γ."""
    trace_decay: Fraction = 0.95
    """The λ of the advantages: GAE's for PPO, and V-trace's for the actor-critic."""
    value_cost: NonNegative = 0.5
    """Weight of the value loss."""
    entropy_cost: NonNegative = 0.01
    """Weight of the entropy bonus."""


class PPOSettings(AdvantageSettings):
    clip: Positive = 0.2
    """The policy gains nothing from moving an action's probability by more than this fraction."""


class PPOTargets(NamedTuple):
    value: Array  # [T, B], squashed.
    advantage: Array  # [T, B], standardised over the batch.
    behaviour_log_prob: Array  # [T, B]


def log_ratio_of(policy: Distribution, behaviour_log_prob: Array, rollout: Rollout) -> Array:
    """[T, B]: log π(a) - log μ(a), kept where its exponential is finite."""
    log_ratio = policy.log_prob(rollout.action) - behaviour_log_prob
    # No mask takes a NaN out of a gradient. A density's ratio can overflow on real steps too.
    return jnp.where(rollout.valid, jnp.minimum(log_ratio, _MAX_LOG_RATIO), 0)


def clipping_drift(log_ratio: Array, advantage: Array, clip: Array | float) -> Array:
    """[...]: what PPO's clipped objective lacks of the ratio times the advantage."""
    ratio = jnp.exp(log_ratio)
    return jax.nn.relu((ratio - jnp.clip(ratio, 1 - clip, 1 + clip)) * advantage)


class PPO(Rule):
    """The clipped objective. The epochs and minibatches that go with it are the agent's settings.

    Values are squashed, which stands in for the usual running normalisation of rewards.
    """

    settings_type: ClassVar[type[AdvantageSettings]] = PPOSettings
    settings: PPOSettings
    traced_settings = True
    action_kinds = ALL_KINDS

    def search_space(self) -> Mapping[str, str | None]:
        clip = {"rule.clip": "log 0.05..0.6"} if isinstance(self.settings, PPOSettings) else {}
        return {**super().search_space(), **ADVANTAGE_SPACE, **clip}

    def heads(self, num_actions: int) -> Mapping[str, Head]:
        return {"value": Head()}

    def targets(
        self, params: Tree, state: None, rollout: Rollout, outputs: Outputs
    ) -> tuple[PPOTargets, None]:
        settings = self.settings
        value = transforms.unsquash(jax.lax.stop_gradient(outputs.online["value"]))
        target = returns.lambda_returns(rollout, value, settings.discount, settings.trace_decay)
        targets = PPOTargets(
            value=transforms.squash(target),
            advantage=standardize(target - value[:-1], rollout.valid),
            behaviour_log_prob=behaviour_log_prob(rollout),
        )
        return targets, None

    def loss(self, params: Tree, targets: PPOTargets, rollout: Rollout, heads: Heads) -> Array:
        settings = self.settings
        policy = policy_of(heads, rollout)
        log_ratio = log_ratio_of(policy, targets.behaviour_log_prob, rollout)
        return (
            self.drift(params, log_ratio, targets.advantage)
            - jnp.exp(log_ratio) * targets.advantage
            - settings.entropy_cost * policy.entropy()
            + settings.value_cost * 0.5 * (heads["value"] - targets.value) ** 2
        )

    def drift(self, params: Tree, log_ratio: Array, advantage: Array) -> Array:
        """[T, B]: what the policy pays for straying from the one that acted."""
        return clipping_drift(log_ratio, advantage, self.settings.clip)

    def advantages(self, targets: PPOTargets) -> Advantages:
        return Advantages(targets.advantage)
