"""The agents of one environment: their births and their lifetimes."""

import statistics
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from disco._src.agents import rollout
from disco._src.agents.agent import Agent, AgentState
from disco._src.agents.rollout import Episodes
from disco._src.core.types import Array, Key, Tree
from disco._src.envs import suites
from disco._src.meta.curriculum import BaselineState, Curriculum, Regrets
from disco._src.meta.estimator import Clock, Estimator
from disco._src.meta.settings import DiscoverySettings

_GOLDEN_RATIO = (5**0.5 - 1) / 2


class Member(NamedTuple):
    """One agent, with all that the outer loop keeps about it."""

    task: Tree
    agent: AgentState
    estimator: Tree
    trial: BaselineState | None  # With a curriculum.
    clock: Clock
    births: Array  # [] int: how often it has been initialised.


class Report(NamedTuple):
    """What one agent did in one meta-step. Leaves are [] unless they say otherwise."""

    family: Array
    was_reset: Array  # It began a new lifetime at this step, and not its first.
    finite: Array
    loss: Array
    entropy: Array
    gradient_norm: Array  # Before normalisation.
    fitness: Array  # [F]
    scalars: dict[str, Array]
    episodes: Episodes
    played: Array  # int: the rollouts that those episodes are from.
    regret: Regrets | None  # With a curriculum.


class Cohort:
    """Agents that share an environment, hence a shape, and are mapped as one.

    `indices` are their places in the population.
    """

    def __init__(
        self,
        env_name: str,
        agent: Agent,
        indices: range,
        lifetimes: Sequence[int],
        settings: DiscoverySettings,
        estimator_type: type[Estimator],
    ):
        self.agent = agent
        self.indices = indices
        self.settings = settings
        self._env_name = env_name
        self._lifetimes = lifetimes
        self.estimator = estimator_type(agent, settings, self._score_range)
        self.curriculum = None
        if settings.curriculum.baseline is not None:
            self.curriculum = Curriculum(agent, settings.curriculum, self._score_range)

    @property
    def keeps_members(self) -> bool:
        """Whether an agent outlives a meta-step. If not, nothing of it is stored."""
        return self.estimator.rollouts is not None

    @property
    def rollouts_per_step(self) -> float:
        """The mean number that a batch trains for in one meta-step."""
        population = self.settings.population
        waits = not population.lockstep and self.agent.at_once(2, population.agents_at_once) > 1
        lifetime = max(self._lifetimes) if waits else statistics.harmonic_mean(self._lifetimes)
        return self.estimator.rollouts or lifetime / self.agent.settings.steps_per_rollout

    def no_regrets(self) -> Regrets | None:
        return self.curriculum.empty() if self.curriculum else None

    def member_shapes(self, rule_params: Tree) -> Member:
        """Zeros of these are an agent whose lifetime is over, so only a meta-step has a reset."""

        def born(rule_params: Tree) -> Member:
            zero = jnp.int32(0)
            return self.born(rule_params, self.no_regrets(), zero, zero, jax.random.key(0))

        return jax.eval_shape(born, rule_params)

    @jax.named_scope("reset")
    def born(
        self, rule_params: Tree, known: Regrets | None, index: Array, resets: Array, key: Key
    ) -> Member:
        """A new agent on a new task, in place `index` [], which has had so many `resets` []."""
        task_key, agent_key, estimator_key, baseline_key, lifetime_key = jax.random.split(key, 5)
        if self.curriculum is not None and known is not None:
            task_key = self.curriculum.draw(known, task_key)
        task = self.agent.env.sample_task(task_key)
        state = self.agent.init(task, agent_key)
        return Member(
            task=task,
            agent=state,
            estimator=self.estimator.init(rule_params, task, state, estimator_key),
            trial=self.curriculum.init(task, task_key, baseline_key) if self.curriculum else None,
            clock=Clock(jnp.int32(0), self._lifetime(index, resets, lifetime_key)),
            births=resets + 1,
        )

    def stop(self, member: Member) -> None:
        """Closes its host environments, if its lifetime is over."""
        rollout.stop(self.agent.env, member.agent.actor, member.clock.is_over)
        self.estimator.stop(member.estimator, member.clock.is_over)
        if self.curriculum is not None and member.trial is not None:
            self.curriculum.stop(member.trial, member.clock.is_over)

    def check_groups(self, reports: Report) -> None:
        """On the host: refuses groups whose episodes were cut. `reports` are [N]."""
        settings = self.agent.settings
        if settings.group_size is not None:
            ended = int(reports.episodes.number[reports.finite].sum())
            played = int(reports.played[reports.finite].sum()) * settings.num_envs
            rollout.check_groups_ended(ended, played, settings.rollout_length)

    def _lifetime(self, index: Array, resets: Array, key: Key) -> Array:
        """[] int, in rollouts. Each length fills the same fraction of the population's time."""
        population, per_step = self.settings.population, self.estimator.rollouts
        rollouts = np.array(self._lifetimes) / self.agent.settings.steps_per_rollout
        chances = (1 / rollouts) / np.sum(1 / rollouts)
        if population.lockstep:  # Multiples of the golden ratio fill [0, 1) evenly at any count.
            turn = resets * _GOLDEN_RATIO % 1
            length = jnp.asarray(rollouts)[jnp.sum(turn >= np.cumsum(chances)[:-1])]
        else:
            length = jax.random.choice(key, rollouts, p=chances)
        if per_step is None:
            return jnp.ceil(length).astype(jnp.int32)
        # First lifetimes are cut short by different amounts, so that ages stay spread out.
        fraction = jnp.where(resets == 0, (index + 1) / population.size, 1)
        return jnp.ceil(fraction * length / per_step).astype(jnp.int32) * per_step

    def _score_range(self, task: Tree) -> Array:
        """[]: from the random score to the reference one, or 1 where those are not known."""
        random, best = (
            self.agent.env.reference_scores(task)
            or suites.reference_scores(self._env_name)
            or (0.0, 1.0)
        )
        return jnp.asarray(best) - random
