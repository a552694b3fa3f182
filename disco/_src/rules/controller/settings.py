"""The controller's hyperparameters. Those that it sets are its starting values."""

from typing import Annotated

from disco._src.core.settings import (
    ONE_OR_MORE,
    Decay,
    Fraction,
    Idle,
    NonNegative,
    Positive,
    Settings,
    Size,
)


class ControllerSettings(Settings):
    """The defaults are the control's, as tuned on transfer/validation, with a little of each of
    the new terms so that evolution can feel them.
    """

    advantage_weight: NonNegative = 0.123
    """Weight in the policy target of the advantage of the action taken."""
    q_weight: NonNegative = 1.52
    """Weight of every action's value, less the state's."""
    entropy_weight: NonNegative = 0.515
    """Weight of the entropy term at the start of a lifetime."""
    final_entropy_weight: NonNegative = 0.031
    """That weight once the learning rate has fallen to 0."""
    target_pull_weight: Fraction = 0.549
    """Weight of the pull toward the target network's policy."""
    negative_weight: NonNegative = 1.0
    """How much a negative advantage counts beside a positive one."""
    advantage_floor: NonNegative = 0.02
    """Added to the deviation that divides advantages, so that mere noise is not scaled up."""

    discount: Decay = 0.9814
    """The discount γ."""
    trace_decay: Fraction = 0.776
    """Retrace's λ."""
    correction: Fraction = 0.8
    """How much of Retrace's cut of a trace is made. At 0 no trace is cut."""
    greed: Fraction = 0.1
    """The fraction of the best action's value in a state's, beside the policy's mean."""
    optimism: Fraction = 0.5
    """The expectile that values learn. Above 0.5, good surprises count more than bad ones."""
    centring: Fraction = 0.2
    """The fraction of the mean reward's value that is taken out of what the network learns."""
    reward_size: Positive = 0.25
    """Rewards are scaled to have this root mean square."""
    value_cost: NonNegative = 42.7
    """Weight of the action values in the agent's loss."""

    bonus: NonNegative = 0.3
    """Weight of the advantage in novelty, beside that in reward. It falls with the learning
    rate."""
    novelty_discount: Decay = 0.9
    """The discount of novelty, whose return runs on across the ends of episodes."""
    novelty_cost: NonNegative = 0.2
    """Weight of novelty's action values in the agent's loss, beside those of reward."""
    step_size: NonNegative = 1.0
    """Multiplies the optimiser's step."""

    # With None, the term is left out, and the lifetime network has no weights for it.
    policy_step: NonNegative | None = None
    """Multiplies the step of the policy's head again."""
    value_step: NonNegative | None = None
    """Likewise for the other heads."""
    shrinkage: NonNegative | None = None
    """Weight decay: the torso's matrices shrink by this times their step's root mean square."""
    whitening: NonNegative | None = None
    """Damps the step of an MLP's first layer along the inputs that dominate it, if it has at most
    64 inputs."""
    freshness: Fraction | None = None
    """The online network's fraction in action values, beside the target network's."""
    history_step: NonNegative | None = None
    """Multiplies the step of the weights that read `agent.network.history` again."""
    frontier_weight: NonNegative | None = None
    """Weight in the policy target of a table's way to untried actions, where observations recur."""
    exact_weight: NonNegative | None = None
    """Weight of that table's undiscounted action values, where outcomes are certain."""

    settling: Positive | None = None
    """The step, the bonus and the entropy weight also fall as 1 / √(1 + updates / this), so an
    agent settles even if the length of its life is not known."""
    patience: NonNegative | None = None
    """The horizon 1 / (1 - γ) is at least this times the square root of the updates so far, until
    that reaches 333. Discovery's lifetimes are too short to show what a short horizon costs."""
    wide: Annotated[tuple[str, ...], ONE_OR_MORE] = ()
    """Coefficients that the lifetime network moves twice as far, so that evolution tries them
    over a wider range."""
    constant: Annotated[tuple[str, ...], ONE_OR_MORE] = ()
    """Coefficients that keep their starting values, whatever the weights. Evolution leaves those
    weights alone. `patience` still applies."""
    reads_length: bool = False
    """Whether the lifetime network also reads how many updates the whole lifetime will have."""
    hidden_size: Size | None = None
    """Units of a hidden layer beside the lifetime network's linear map, or None for none."""

    # The lifetime network does not set these.
    target_decay: Fraction = 0.9
    """How much of itself the target network keeps at each update."""
    moment_decay: Decay = 0.99
    """Decay of the moving averages that normalise advantages."""
    num_bins: Size = 1
    """Bins of the action-value head. With 1, it is the squashed value, learned by least squares."""
    value_limit: Positive = 300.0
    """The bins span plus and minus this, in squashed units."""
    policy_cost: NonNegative = 1.0
    """Weight of the policy target in the agent's loss."""
    target_kl_penalty: NonNegative = 0.0
    """Weight in the meta-loss of KL(target network's policy ‖ policy target)."""

    @property
    def has_table(self) -> bool:
        return self.frontier_weight is not None or self.exact_weight is not None

    def _idle(self) -> Idle:
        return [("value_limit", self.num_bins == 1, "rule.num_bins is 1")]
