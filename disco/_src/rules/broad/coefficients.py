"""The parts of the broad rule whose worth shows only over a lifetime, so that evolution sets them.

Each has one meta-parameter, `coefficients/NAME`, and does nothing while that is 0.
"""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from disco._src.core.types import Array, Tree
from disco._src.rules.broad.settings import BroadSettings
from disco._src.rules.controller.steps import Shaping
from disco._src.rules.controller.values import ValueCoefficients

GROUP = "coefficients"
_ADVANTAGE_FLOOR = 0.02  # Of the rewards' size, so that mere noise is not scaled up.


class Coefficients(NamedTuple):
    """Each is []. A gain or a step is a factor's logarithm. The rest are as in a controller."""

    # The value target. The first two add to the settings' log odds.
    discount: Array
    trace_decay: Array
    greed: Array
    centring: Array
    freshness: Array
    # The intrinsic reward: its weight in the advantages, and what adds to its discount's log odds.
    bonus: Array
    novelty_discount: Array
    # The step size: of every layer, and again of the policy's head and of the other heads.
    step: Array
    policy_step: Array
    value_step: Array
    value_gain: Array  # Of the values' loss.
    # The torso's step. They act only above 0, and the second is log(1 + the whitening).
    shrinkage: Array
    whitening: Array
    # Of three of the meta-network's inputs.
    advantage_gain: Array
    log_policy_gain: Array
    drift_gain: Array

    @classmethod
    def of(cls, params: Tree) -> Self:
        """No meta-gradient reaches them, as a few updates would always favour a short horizon."""
        own = jax.lax.stop_gradient(params.get(GROUP) or neutral())
        return cls(*(_UNITS.get(name, 1.0) * own[name] for name in cls._fields))

    def of_values(self, settings: BroadSettings) -> ValueCoefficients:
        return ValueCoefficients(
            reward_size=settings.reward_size,
            discount=_shifted(settings.discount, self.discount),
            trace_decay=_shifted(settings.trace_decay, self.trace_decay),
            correction=1.0,
            greed=jnp.clip(self.greed, -1, 1),
            centring=jnp.clip(self.centring, -1, 1),
            freshness=jnp.clip(self.freshness, -0.2, 1),
            novelty_discount=_shifted(settings.novelty_discount, self.novelty_discount),
            advantage_floor=_ADVANTAGE_FLOOR,
        )

    def of_steps(self) -> Shaping:
        return Shaping(
            policy_step=jnp.exp(self.policy_step),
            value_step=jnp.exp(self.value_step),
            shrinkage=jnp.maximum(self.shrinkage, 0),
            whitening=jnp.expm1(jnp.maximum(self.whitening, 0)),
        )


# What a meta-parameter of 1 stands for, if not 1. One σ then suits them all.
_UNITS = {"greed": 0.4, "centring": 0.6, "shrinkage": 4.0, "whitening": 6.0}
_UNITS |= dict.fromkeys(("trace_decay", "bonus", "value_gain", "log_policy_gain"), 1.5)


def neutral() -> dict[str, Array]:
    return {name: jnp.zeros(()) for name in Coefficients._fields}


def _shifted(fraction: ArrayLike, log_odds: Array) -> Array:
    factor = jnp.exp(log_odds)
    return fraction * factor / (1 + fraction * (factor - 1))
