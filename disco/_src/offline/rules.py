"""Three rules for data that some other policy made."""

from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp

from disco._src.core.settings import Fraction, Positive, Settings
from disco._src.core.spaces import ALL_KINDS
from disco._src.core.types import Array, Head, Heads, Outputs, Rollout, Tree
from disco._src.maths import returns, transforms
from disco._src.maths.distributions import behaviour_policy, policy_of
from disco._src.maths.statistics import Moments
from disco._src.rules.base import Rule

_MOMENT_DECAY = 0.99


class Imitation(Rule):
    """Raises the likelihood of the stored actions."""

    action_kinds = ALL_KINDS

    def heads(self, num_actions: int) -> Mapping[str, Head]:
        return {}

    def targets(self, params: Tree, state: None, rollout: Rollout, outputs: Outputs) -> Tree:
        return None, None

    def loss(self, params: Tree, targets: None, rollout: Rollout, heads: Heads) -> Array:
        policy = policy_of(heads, rollout)
        return -policy.log_prob(rollout.action)


class Distillation(Imitation):
    """Matches the whole stored distribution, and not just the action drawn from it."""

    def loss(self, params: Tree, targets: None, rollout: Rollout, heads: Heads) -> Array:
        return behaviour_policy(rollout).kl(policy_of(heads, rollout))


class AWRSettings(Settings):
    discount: Fraction = 0.99
    """The discount γ."""
    trace_decay: Fraction = 0.5
    """The λ of the returns."""
    temperature: Positive = 0.25
    """An action whose advantage is this many standard deviations weighs e times as much."""
    max_weight: Positive = 20.0
    """No action weighs more."""


class AWRTargets(NamedTuple):
    value: Array  # [T, B], squashed.
    weight: Array  # [T, B]


class AWR(Rule):
    """Advantage-weighted regression (Peng et al. 2019): imitation that favours the better actions.

    It never values an action that the data lacks, so it cannot be drawn to one by mistake.
    """

    settings_type = AWRSettings
    settings: AWRSettings
    action_kinds = ALL_KINDS

    def heads(self, num_actions: int) -> Mapping[str, Head]:
        return {"value": Head()}

    def init_state(self) -> Moments:
        return Moments.zero()

    def targets(
        self, params: Tree, state: Moments, rollout: Rollout, outputs: Outputs
    ) -> tuple[AWRTargets, Moments]:
        settings = self.settings
        value = transforms.unsquash(jax.lax.stop_gradient(outputs.online["value"]))
        target = returns.lambda_returns(rollout, value, settings.discount, settings.trace_decay)
        advantage = target - value[:-1]
        state = state.update(advantage, rollout.valid, _MOMENT_DECAY)
        exponent = advantage / (settings.temperature * state.deviation)
        weight = jnp.exp(jnp.minimum(exponent, jnp.log(settings.max_weight)))
        return AWRTargets(transforms.squash(target), weight), state

    def loss(self, params: Tree, targets: AWRTargets, rollout: Rollout, heads: Heads) -> Array:
        policy = policy_of(heads, rollout)
        error = heads["value"] - targets.value
        return 0.5 * error**2 - targets.weight * policy.log_prob(rollout.action)


METHODS: dict[str, type[Rule]] = {"imitation": Imitation, "distillation": Distillation, "awr": AWR}
