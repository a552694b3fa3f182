"""The Rule interface: four members to implement. rules/optional.py has the rest."""

import abc
from collections.abc import Mapping
from typing import Any, ClassVar

from disco._src.core.errors import InputError
from disco._src.core.settings import Settings
from disco._src.core.spaces import ActionSpace, as_space
from disco._src.core.types import Array, Head, Heads, Key, Outputs, Rollout, Tree
from disco._src.rules.optional import (
    Acting,
    Memory,
    MetaLearning,
    Needs,
    Reporting,
    StepShaping,
    Tuning,
)

# Parts of several rules' search spaces.
RETURN_SPACE = {"rule.discount": "logit 0.9..0.999", "rule.trace_decay": "logit 0.5..0.98"}
ROLLOUT_SPACE = {"agent.num_envs": "8, 32", "agent.rollout_length": "16, 64"}


class Rule(Needs, Memory, Acting, StepShaping, Tuning, MetaLearning, Reporting, abc.ABC):
    """Turns an agent's experience and predictions into its loss.

    A rule knows nothing of observations, environments or optimisers, and works for any number
    of actions. Its meta-parameters, if it has any, are what the outer loop discovers. Its state
    lasts for one agent's lifetime.

    Implement `heads`, `targets` and `loss`, and `init_params` if there are meta-parameters. Every
    other member is optional.
    """

    # A subclass of Settings, whose fields become the keys under `rule`.
    settings_type: ClassVar[type[Settings]] = Settings
    # The agent that it trains: `AgentSettings`, a dictionary of them, or a name such as "ppo", for
    # that rule's on every suite. With None, `evaluate` takes actor_critic's.
    default_agent: ClassVar[str | Settings | Mapping[str, Any] | None] = None

    def __init__(self, settings: Settings | None = None):
        self.settings = self.settings_type() if settings is None else settings

    @abc.abstractmethod
    def heads(self, num_actions: int) -> Mapping[str, Head]:
        """What the agent's network must predict, beside its policy's "logits"."""

    def init_params(self, key: Key) -> Tree:
        """Fresh meta-parameters, as nested dictionaries of float arrays."""
        return {}

    @abc.abstractmethod
    def targets(
        self, params: Tree, state: Tree, rollout: Rollout, outputs: Outputs
    ) -> tuple[Tree, Tree]:
        """What the agent should move toward, and the rule's next state.

        Targets are constants to the agent's gradient, because they are computed outside it.
        They are variables to the meta-gradient, so do not stop their gradient. To be split into
        minibatches, each array must be [T, B, ...], [T+1, B, ...] or a scalar.
        """

    @abc.abstractmethod
    def loss(self, params: Tree, targets: Tree, rollout: Rollout, heads: Heads) -> Array:
        """[T, B]: the agent's loss. The agent leaves padding steps out when it takes the mean.

        `heads` are [T, B, ...], and per-action ones hold only the action that was taken.
        """

    def output_shapes(self, num_actions: int | ActionSpace) -> dict[str, tuple[int, ...]]:
        """Every output that `heads` asks of a network for one observation, with its whole shape.

        For actions that are not discrete, give their space.
        """
        num_actions = as_space(num_actions).policy_size
        return {"logits": (num_actions,)} | {
            name: (num_actions,) * head.per_action + head.shape
            for name, head in self.heads(num_actions).items()
        }


def needs_candidates(rule: Rule, space: ActionSpace) -> bool:
    """Whether `rule` trains such actions by sampling them. Refuses those that it cannot train."""
    if space.kind not in rule.action_kinds and not rule.samples_actions:
        advice = "add the environment's option discretize=N, or " * (space.kind in ("box", "mixed"))
        raise InputError(
            f"{type(rule).__name__} cannot train {space}; {advice}choose a rule such as ppo or "
            "minidisco3. A rule of your own says what it can train in `action_kinds`"
        )
    return space.kind not in rule.action_kinds
