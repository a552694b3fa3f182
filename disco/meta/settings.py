"""The settings of the outer loop."""

from typing import Annotated, Literal, TypeAlias

import pydantic

from disco.networks.images import Encoder
from disco.settings import (
    ONE_OR_MORE,
    Count,
    Decay,
    NonNegative,
    PositiveCount,
    Settings,
    Share,
    Size,
    Sizes,
)

Mode: TypeAlias = Literal["auto", "forward_over_reverse", "reverse_over_reverse"]


class PopulationSettings(Settings):
    size: Size = 8
    """Agents, shared evenly among the environments."""
    lifetimes: Annotated[tuple[PositiveCount, ...], ONE_OR_MORE, pydantic.Field(min_length=1)] = (
        16_384,
        32_768,
        49_152,
        65_536,
    )
    """Lengths of life in environment steps, drawn in inverse proportion to length."""
    agents_at_once: Size | None = None
    """The most agents that a device computes together, in parts of equal size. None means one on
    a CPU, and all elsewhere."""


class CriticSettings(Settings):
    image_encoder: Encoder = "auto"
    """What reads images before the critic's MLP, as for the agent."""
    torso: Sizes = (32, 32)
    """Widths of the outer critic's MLP."""
    learning_rate: NonNegative = 1e-2
    """The critic's learning rate."""
    discount: Share = 0.99
    """The discount of the return that discovery maximises."""
    trace_decay: Share = 0.95
    """V-trace's λ."""
    moment_decay: Decay = 0.9
    """Decay of the running deviation that advantages are divided by."""


class MetaGradientSettings(Settings):
    rollouts: Size = 3
    """Rollouts, each with its updates, that one meta-gradient looks through."""
    validation_envs: Size = 16
    """Trajectories of the validation rollout."""
    validation_length: Size = 32
    """Steps of each."""
    entropy_cost: NonNegative = 0.06
    """Weight in the meta-loss of the updated policy's entropy."""
    mode: Mode = "auto"
    """How updates are differentiated. It changes only time and memory, and auto is the fastest.
    With minibatches, forward_over_reverse takes less memory."""
    critic: CriticSettings = CriticSettings()


class MetaOptimizerSettings(Settings):
    per_agent: Literal["unit_norm", "adam", "none"] = "unit_norm"
    """How each agent's meta-gradient is normalised before the mean. "adam" is the paper's."""
    kind: Literal["adam", "sgd"] = "adam"
    """The optimiser that takes the mean."""
    learning_rate: NonNegative = 3e-3
    """The meta learning rate at the start."""
    final_rate_share: Share = 1.0
    """The rate falls along a cosine to this share of itself. At 1 it is constant."""


class DiscoverySettings(Settings):
    meta_steps: Count = 600
    """Updates of the rule."""
    population: PopulationSettings = PopulationSettings()
    meta_gradient: MetaGradientSettings = MetaGradientSettings()
    meta_optimizer: MetaOptimizerSettings = MetaOptimizerSettings()
