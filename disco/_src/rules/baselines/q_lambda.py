"""Peng's Q(λ), with neither replay nor a target network, as in PQN (Gallici et al. 2025)."""

from collections.abc import Mapping

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from disco._src.core.settings import Fraction, Idle, Settings
from disco._src.core.types import Array, Head, Heads, Outputs, Rollout, Tree
from disco._src.maths import categorical, returns
from disco._src.rules.base import RETURN_SPACE, ROLLOUT_SPACE, Rule


class QLambdaSettings(Settings):
    discount: Fraction = 0.99
    """The discount γ."""
    trace_decay: Fraction = 0.65
    """Q(λ)'s λ."""
    initial_epsilon: Fraction = 1.0
    """The chance of a random action at the start of a lifetime."""
    final_epsilon: Fraction = 0.05
    """That chance falls in a line to this."""
    exploration_share: Fraction = 0.1
    """The fraction of the lifetime that the fall takes."""

    def _idle(self) -> Idle:
        is_level = self.initial_epsilon == self.final_epsilon
        return [
            ("initial_epsilon", self.exploration_share == 0, "rule.exploration_share is 0"),
            ("exploration_share", is_level, "rule.initial_epsilon is rule.final_epsilon"),
        ]


class QLambda(Rule):
    """The agent's "logits" are its action values. It needs layer normalisation to be stable."""

    settings_type = QLambdaSettings
    settings: QLambdaSettings
    greedy = True
    traced_settings = True

    def search_space(self) -> Mapping[str, str | None]:
        own = {
            "rule.final_epsilon": "log 0.005..0.2",
            "rule.exploration_share": "log 0.03..0.8",
            "agent.reward_scale": "log 0.03..10",
        }
        return {**super().search_space(), **RETURN_SPACE, **ROLLOUT_SPACE, **own}

    def heads(self, num_actions: int) -> Mapping[str, Head]:
        return {}

    def behaviour(self, logits: Array, legal: Array | None, age: ArrayLike) -> Array:
        settings = self.settings
        left = jnp.maximum(1 - jnp.asarray(age) / jnp.maximum(settings.exploration_share, 1e-9), 0)
        epsilon = left * settings.initial_epsilon + (1 - left) * settings.final_epsilon
        best = jax.nn.one_hot(jnp.argmax(logits, axis=-1), logits.shape[-1])
        uniform = jax.nn.softmax(categorical.mask_logits(jnp.zeros_like(logits), legal))
        return categorical.log_probs(jnp.log((1 - epsilon) * best + epsilon * uniform))

    def targets(
        self, params: Tree, state: None, rollout: Rollout, outputs: Outputs
    ) -> tuple[Array, None]:
        settings, q = self.settings, jax.lax.stop_gradient(outputs.online["logits"])
        best = jnp.max(categorical.mask_logits(q, rollout.action_mask), axis=-1)
        if rollout.action_mask is not None:
            best = jnp.where(rollout.action_mask.any(axis=-1), best, 0)  # As at a dead end.
        return returns.lambda_returns(rollout, best, settings.discount, settings.trace_decay), None

    def loss(self, params: Tree, targets: Array, rollout: Rollout, heads: Heads) -> Array:
        return 0.5 * (categorical.at_action(heads["logits"], rollout.action) - targets) ** 2
