"""Learned and Discovered Policy Optimisation (Lu et al. 2022): PPO with another drift function.

A drift is what the agent pays for moving an action's probability by the ratio r, given its
advantage A. It is never negative, and it and its derivative are 0 at r = 1.
"""

import math
from collections.abc import Mapping

import jax
import jax.numpy as jnp

from disco._src.core.settings import NonNegative, Positive, Size
from disco._src.core.types import Array, Key, Tree
from disco._src.maths.linear import product
from disco._src.rules.baselines.ppo import PPO, AdvantageSettings, PPOSettings, clipping_drift

_FEATURES = 8


class LPOSettings(PPOSettings):
    hidden_size: Size = 128
    """Units of the drift network's one hidden layer."""
    dead_zone: NonNegative = 1e-4
    """Taken off the drift before its floor at 0, so that its derivative is 0 at a ratio of 1."""


class LPO(PPO):
    """A network without biases adds to PPO's drift. Its output starts at 0, so it starts as PPO."""

    settings_type = LPOSettings
    settings: LPOSettings
    traced_settings = True

    def init_params(self, key: Key) -> Tree:
        size = self.settings.hidden_size
        hidden = jax.random.normal(key, (_FEATURES, size)) / math.sqrt(_FEATURES)
        return {"drift_hidden": {"w": hidden}, "drift_output": {"w": jnp.zeros((size, 1))}}

    def drift(self, params: Tree, log_ratio: Array, advantage: Array) -> Array:
        change = 1 - jnp.exp(log_ratio)
        plain = [change, change**2, log_ratio, log_ratio**2]
        features = jnp.stack([*plain, *(x * advantage for x in plain)], axis=-1)
        hidden = jnp.tanh(product(features, params["drift_hidden"]["w"]))
        learned = product(hidden, params["drift_output"]["w"])[..., 0]
        clipping = clipping_drift(log_ratio, advantage, self.settings.clip)
        return jax.nn.relu(clipping + learned - self.settings.dead_zone)


class DPOSettings(AdvantageSettings):
    alpha: Positive = 2.0
    """How far a good action's probability may rise before the drift bites."""
    beta: Positive = 0.6
    """The same for a bad action's fall."""


class DPO(PPO):
    """The closed form that the paper fitted to its learned drift."""

    settings_type = DPOSettings
    settings: DPOSettings  # type: ignore[assignment]
    traced_settings = True

    def search_space(self) -> Mapping[str, str | None]:
        return {**super().search_space(), "rule.alpha": "log 0.5..8", "rule.beta": "log 0.15..2.4"}

    def drift(self, params: Tree, log_ratio: Array, advantage: Array) -> Array:
        good = advantage >= 0
        gain = advantage * jnp.where(good, jnp.expm1(log_ratio), log_ratio)
        scale = jnp.where(good, self.settings.alpha, self.settings.beta)
        return jax.nn.relu(gain - scale * jnp.tanh(gain / scale))
