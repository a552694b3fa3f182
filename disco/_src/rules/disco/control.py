"""The control for a discovered rule: the same agent, with a hand-written policy target."""

from collections.abc import Mapping

import jax.numpy as jnp
from jax.typing import ArrayLike

from disco._src.core.settings import NonNegative
from disco._src.rules.disco.rule import DiscoRule
from disco._src.rules.disco.settings import DiscoSettings
from disco._src.rules.known_terms import HAND_WRITTEN

_ADVANTAGE, _Q_VALUES, _ENTROPY, _TARGET_PULL = HAND_WRITTEN.tolist()


class ControlSettings(DiscoSettings):
    advantage_weight: NonNegative = _ADVANTAGE[0]
    """Weight in the policy target of the advantage of the action taken."""
    q_weight: NonNegative = _Q_VALUES[0]
    """Weight of every action's value, less the state's."""
    entropy_weight: NonNegative = _ENTROPY[0]
    """Weight of the entropy term at the start of a lifetime."""
    final_entropy_weight: NonNegative = _ENTROPY[1]
    """That weight once the learning rate has fallen to 0."""
    target_pull_weight: NonNegative = _TARGET_PULL[0]
    """Weight of the pull toward the target network's policy."""


class Control(DiscoRule):
    """`hand_written_policy`, with its weights as hyperparameters."""

    settings_type = ControlSettings
    settings: ControlSettings
    traced_settings = True

    def search_space(self) -> Mapping[str, str | None]:
        weights = ("advantage", "q", "entropy", "final_entropy", "target_pull")
        ranges = ("log 0.1..2", "log 0.1..2", "log 0.1..4", "log 0.02..1", "0..0.9")
        own = {f"rule.{name}_weight": x for name, x in zip(weights, ranges, strict=True)}
        return {**super().search_space(), **own}

    @property
    def _term_weights(self) -> ArrayLike:
        x = self.settings
        early = [x.advantage_weight, x.q_weight, x.entropy_weight, x.target_pull_weight]
        late = [x.advantage_weight, x.q_weight, x.final_entropy_weight, x.target_pull_weight]
        return jnp.array([early, late]).T
