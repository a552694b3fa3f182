"""PPO with an exploration bonus from random network distillation (Burda et al. 2019)."""

import dataclasses
from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp

from disco._src.core.settings import Decay, NonNegative, Positive
from disco._src.core.types import Array, Head, Heads, Outputs, Rollout, Tree
from disco._src.maths import returns, transforms
from disco._src.maths.distributions import behaviour_log_prob
from disco._src.maths.statistics import Moments, standardize
from disco._src.rules.baselines.ppo import PPO, PPOSettings
from disco._src.rules.novelty import Novelty

_MOMENT_DECAY = 0.9  # The predictor's error falls fast, and its mean must keep up.
_NOVELTY_UNIT = 0.1


class RNDSettings(PPOSettings):
    bonus: NonNegative = 2.0
    """Weight of the advantage in novelty, beside the advantage in reward. A step with twice the
    usual novelty is worth a reward of a tenth of this."""
    novelty_discount: Decay = 0.97
    """The discount of novelty, whose return runs on across the ends of episodes."""
    predictor_rate: Positive = 1e-3
    """Learning rate of the network whose error is the novelty. It takes one step an update."""


class RNDState(NamedTuple):
    novelty: Novelty
    error: Moments


class RNDTargets(NamedTuple):
    value: Array  # [T, B], squashed.
    advantage: Array  # [T, B], standardised over the batch.
    behaviour_log_prob: Array  # [T, B]
    novelty_value: Array  # [T, B], squashed.


class PPOWithRND(PPO):
    """Reward and novelty each have a value head, and the policy follows both advantages."""

    settings_type = RNDSettings
    settings: RNDSettings
    traced_settings = True

    def search_space(self) -> Mapping[str, str | None]:
        return {
            **super().search_space(),
            "rule.bonus": "log 0.1..20",
            "rule.novelty_discount": "logit 0.8..0.995",
            "rule.predictor_rate": "log 1e-4..1e-2",
        }

    def heads(self, num_actions: int) -> Mapping[str, Head]:
        return {"value": Head(), "novelty_value": Head()}

    def init_state(self) -> RNDState:
        return RNDState(Novelty.untrained(), Moments.zero())

    def targets(
        self, params: Tree, state: Tree, rollout: Rollout, outputs: Outputs
    ) -> tuple[Tree, Tree]:
        settings, online = self.settings, jax.lax.stop_gradient(outputs.online)
        reached = jax.tree.map(lambda x: x[1:], rollout.observation)
        error, novelty = state.novelty.measure(reached, rollout.valid, settings.predictor_rate)
        moments = state.error.update(error, rollout.valid, _MOMENT_DECAY)
        # Centred, or its differences would drown in the noise of learning its large mean return.
        bonus = _NOVELTY_UNIT * (error / (moments.mean + 1e-12) - 1)
        # If an ending cost the novelty to come, the agent would shun every goal.
        endless = dataclasses.replace(
            rollout, reward=bonus, terminated=jnp.zeros_like(rollout.terminated)
        )
        value, novelty_value = (transforms.unsquash(online[x]) for x in ("value", "novelty_value"))
        target = returns.lambda_returns(rollout, value, settings.discount, settings.trace_decay)
        novelty_target = returns.lambda_returns(
            endless, novelty_value, settings.novelty_discount, settings.trace_decay
        )
        advantage = target - value[:-1] + settings.bonus * (novelty_target - novelty_value[:-1])
        targets = RNDTargets(
            transforms.squash(target),
            standardize(advantage, rollout.valid),
            behaviour_log_prob(rollout),
            transforms.squash(novelty_target),
        )
        return targets, RNDState(novelty, moments)

    def loss(self, params: Tree, targets: Tree, rollout: Rollout, heads: Heads) -> Array:
        error = heads["novelty_value"] - targets.novelty_value
        loss = super().loss(params, targets, rollout, heads)
        return loss + self.settings.value_cost * 0.5 * error**2
