"""The Estimator interface: how one member of the population finds a gradient for the rule."""

import abc
from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import NamedTuple

import jax.numpy as jnp
from jax.typing import ArrayLike

from disco._src.agents.agent import Agent, AgentState
from disco._src.agents.rollout import Episodes
from disco._src.core.types import Array, Key, Tree
from disco._src.meta.settings import DiscoverySettings


class Clock(NamedTuple):
    """Where an agent stands in its lifetime, in rollouts."""

    lived: Array  # [] int
    lifetime: Array  # [] int

    @property
    def age(self) -> Array:
        """[]: the fraction of the lifetime gone by."""
        return self.lived / self.lifetime

    @property
    def is_over(self) -> Array:
        return self.lived >= self.lifetime


class Estimate(NamedTuple):
    """What one member of the population did in one meta-step.

    Args:
        agent: Its state afterwards.
        rollouts: [] int: how many it has trained for.
        direction: Like the meta-parameters. Times its weight, it is the meta-loss's gradient.
        loss: []: the meta-loss, which is logged.
        episodes: Those that ended: the `episodes` of `Agent.step`, summed.
        state: The estimator's own, like that from `Estimator.init`.
        fitness: [F]: what `Estimator.weights` reads of this member.
        entropy: []: of the agent's policy, which is logged.
        scalars: []: the means of those that the rule logs.
        played: [] int: the rollouts that `episodes` are from, if that is not `rollouts`.
        finite: [] bool: whether `state` is. If not, the member is left out and reset.
    """

    agent: AgentState
    rollouts: ArrayLike
    direction: Tree
    loss: Array
    episodes: Episodes
    state: Tree = None
    fitness: Array | None = None
    entropy: ArrayLike = float("nan")
    scalars: Mapping[str, Array] = MappingProxyType({})
    played: ArrayLike | None = None
    finite: ArrayLike = True


class Estimator(abc.ABC):
    """Finds one agent's gradient for the rule. Subclass it, and name the class in `estimator`.

    Each environment has an instance. Its methods must be pure, as they are mapped over agents.

    Args:
        agent: The inner loop.
        settings: The discovery's.
        score_range: From a task to the gap [] between its random and its reference score, or 1.
    """

    # Rollouts that a member trains for in one meta-step. None means its whole lifetime.
    rollouts: int | None = 1

    def __init__(
        self, agent: Agent, settings: DiscoverySettings, score_range: Callable[[Tree], Array]
    ):
        self.agent = agent
        self.settings = settings
        self.score_range = score_range

    def init(self, rule_params: Tree, task: Tree, agent: AgentState, key: Key) -> Tree:
        """The state that it keeps beside a freshly initialised `agent`."""
        return None

    @abc.abstractmethod
    def estimate(
        self, rule_params: Tree, task: Tree, agent: AgentState, state: Tree, clock: Clock, key: Key
    ) -> Estimate:
        """Trains one member for `rollouts`, and finds a direction for the meta-parameters.

        `clock` has the rollouts that the agent has `lived`, its `lifetime`, and their ratio `age`.
        """

    def weights(self, fitness: Array, counted: Array) -> Array:
        """[N]: the weight of each member's direction, from the whole population's `fitness` [N, F].

        It covers every environment and device. `counted` [N] is false for non-finite members.
        """
        return jnp.ones(len(counted))

    def stop(self, state: Tree, condition: Array) -> None:
        """If `condition` [] holds, closes the host environments of its own state."""
        return None
