"""The Estimator interface: how one member of the population finds a gradient for the rule."""

import abc
from typing import NamedTuple

import jax.numpy as jnp
from jax.typing import ArrayLike

from disco._src.agents.agent import Agent, AgentState
from disco._src.agents.rollout import Episodes
from disco._src.core.packing import Packed
from disco._src.core.types import Array, Key, Tree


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
    agent: AgentState
    state: Tree  # The estimator's own.
    rollouts: Array | int  # [] int: how many the agent has just trained for.
    direction: Packed  # Times its weight, the loss's gradient by the meta-parameters.
    fitness: Array  # [F]: what `Estimator.weights` reads of this member.
    loss: Array  # []
    entropy: Array  # []: of the agent's policy.
    episodes: Episodes
    played: ArrayLike  # [] int: the rollouts that those episodes are from.
    scalars: dict[str, Array]  # []: the means of those that the rule logs.
    finite: Array  # [] bool: of the estimator's own state.


class Estimator(abc.ABC):
    """Pure functions. `population.Cohort` maps `estimate` over the members."""

    # Rollouts that a member trains for in one meta-step. None means its whole lifetime.
    rollouts: int | None

    def __init__(self, agent: Agent):
        self.agent = agent

    @abc.abstractmethod
    def init(self, rule_params: Tree, task: Tree, agent: AgentState, key: Key) -> Tree:
        """The state that it keeps beside a freshly initialised `agent`."""

    @abc.abstractmethod
    def estimate(
        self, rule_params: Tree, task: Tree, agent: AgentState, state: Tree, clock: Clock, key: Key
    ) -> Estimate:
        """Trains one member for `rollouts`, and finds a direction for the meta-parameters."""

    def weights(self, fitness: Array, counted: Array) -> Array:
        """[N]: the weight of each member's direction, from the whole population's `fitness` [N, F].

        It covers every environment and device. `counted` [N] is false for non-finite members.
        """
        return jnp.ones(len(counted))

    @abc.abstractmethod
    def stop(self, state: Tree, condition: Array) -> None:
        """If `condition` [] holds, closes the host environments of its own state."""
