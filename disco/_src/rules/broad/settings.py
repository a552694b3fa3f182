"""The broad rule's hyperparameters. Those that discovery scales are its starting values."""

from typing import Annotated, Self

import pydantic

from disco._src.core.settings import (
    ONE_OR_MORE,
    Decay,
    Fraction,
    Idle,
    NonNegative,
    Positive,
    Size,
    Sizes,
)
from disco._src.rules.disco.settings import DiscoSettings


class BroadSettings(DiscoSettings):
    """Those of the DiscoRL rule, at a size for a few cores."""

    horizons: Annotated[tuple[Decay, ...], ONE_OR_MORE] = (0.8,)
    """Further discounts, at which the agent learns action values for the meta-network to read."""
    novelty_discount: Decay = 0.9
    """The discount of novelty, whose return runs on across the ends of episodes."""
    discount: Decay = 0.98
    """The discount γ."""
    trace_decay: Fraction = 0.8
    """Retrace's λ."""
    reward_size: Positive = 0.25
    """Rewards are scaled to have this root mean square."""
    num_bins: Size = 1
    """Bins of the action-value head. With 1, it is the squashed value, learned by least squares."""
    value_cost: NonNegative = 15.0
    """Weight of the action values in the agent's loss."""
    target_decay: Fraction = 0.8
    """How much of itself the target network keeps at each update."""

    prediction_size: Size = 8
    """Size of the predictions y and z, whose meaning the rule discovers."""
    embedding_size: Size = 8
    """Hidden width of the MLPs that turn y and z into one number each."""
    action_channels: Annotated[Sizes, pydantic.Field(min_length=1)] = (8,)
    """Channels of the encoder's action blocks."""
    trajectory_size: Size = 16
    """Units of the LSTM that reads a trajectory backwards."""
    policy_channels: Size = 8
    """Channels of the action block that makes the policy target."""
    residual_policy: bool = True
    """Whether the policy target is the agent's logits plus the meta-network's output."""
    policy_deviation: NonNegative = 0.0
    """Initial standard deviation of the weights that make the policy target. At 0 the rule leaves
    the policy alone. Adam would scale any other output up, to a policy gradient of either sign."""
    lifetime_network: bool = False
    """Whether the rule has the LSTM that takes one step per update. It reads the age anyway."""
    aux_policy: bool = False
    """Whether the agent predicts the next step's policy."""
    y_cost: NonNegative = 0.1
    """Weight of the y target in the loss. At 1 it crowds the policy out of a small torso."""
    z_cost: NonNegative = 0.1
    """Weight of the z target in the agent's loss."""
    target_kl_penalty: NonNegative = 0.03
    """Weight in the meta-loss of KL(target network's policy ‖ policy target)."""

    def _idle(self) -> Idle:
        no_values = not self.action_values
        own = "horizons novelty_discount", no_values, "rule.action_values is off"
        return [*super()._idle(), own]

    @pydantic.model_validator(mode="after")
    def _check_inputs(self) -> Self:
        if self.group_advantage:
            raise ValueError("this rule does not read group_advantage; rule.kind=disco does")
        return self
