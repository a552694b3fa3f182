"""The outer objective: what a meta-gradient improves."""

from collections.abc import Sequence

from disco._src.core.imports import import_subclass
from disco._src.core.types import Array, Heads, Rollout
from disco._src.maths.distributions import policy_of
from disco._src.meta.settings import MetaGradientSettings


class Objective:
    """Subclass this, and name the class in `meta_gradient.objective`.

    The meta-loss is Σₖ wₖ L(θₖ), plus the rule's penalties. θₖ are the agent's parameters after
    update k, `weights` gives the wₖ, and L is the mean of `loss` over a validation rollout.

    Args:
        entropy_cost: The config's `meta_gradient.entropy_cost`.
    """

    def __init__(self, entropy_cost: float):
        self.entropy_cost = entropy_cost

    def loss(self, heads: Heads, rollout: Rollout, advantage: Array) -> Array:
        """[T, B]: the policy-gradient loss with an entropy bonus, −A log π(a | s) − β H(π(· | s)).

        Args:
            heads: [T, B, ...]: an updated agent's, as `Rule.loss` gets them.
            rollout: Played by the agent after the last update, which has not learned from it.
            advantage: [T, B]: the outer critic's, centred and scaled.
        """
        policy = policy_of(heads, rollout)
        return -advantage * policy.log_prob(rollout.action) - self.entropy_cost * policy.entropy()

    def weights(self, num_updates: int) -> Sequence[float]:
        """[K] plain numbers: the weight of the loss after each update. Only the last counts."""
        return [0.0] * (num_updates - 1) + [1.0]


def make_objective(settings: MetaGradientSettings) -> Objective:
    kind = (
        Objective if settings.objective is None else import_subclass(settings.objective, Objective)
    )
    return kind(settings.entropy_cost)
