"""The agents of one environment: their resets, their lifetimes and their estimates."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from disco._src.agents import rollout
from disco._src.agents.agent import Agent, AgentState
from disco._src.agents.rollout import Episodes
from disco._src.core import trees
from disco._src.core.packing import Packed, pack
from disco._src.core.types import Array, Key, Tree
from disco._src.envs import suites
from disco._src.maths.mapping import map_in_place
from disco._src.meta.curriculum import BaselineState, Curriculum, Regrets
from disco._src.meta.differentiation import Differentiation
from disco._src.meta.estimator import Clock, Estimator
from disco._src.meta.evolution import Evolution
from disco._src.meta.optimizer import per_agent_normalizer
from disco._src.meta.placement import Placement
from disco._src.meta.settings import DiscoverySettings
from disco._src.runtime.devices import AXIS

_GOLDEN_RATIO = (5**0.5 - 1) / 2


class Member(NamedTuple):
    """One agent, with all that the outer loop keeps about it."""

    task: Tree
    agent: AgentState
    estimator: Tree
    normalizer_state: Tree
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

    Each device has N slots for them. Those that are left over are padding.
    """

    def __init__(
        self,
        env_name: str,
        agent: Agent,
        indices: range,
        placement: Placement,
        lifetimes: Sequence[int],
        settings: DiscoverySettings,
        trained: Callable[[Packed], Packed],
    ):
        """`trained` zeroes the parameters that stay fixed."""
        self.agent = agent
        self.indices = indices  # Each agent's place in the whole population.
        self._env_name, self.placement, self._lifetimes = env_name, placement, lifetimes
        self._settings, self._trained = settings, trained
        self._normalizer = per_agent_normalizer(settings.meta_optimizer)
        at_once = settings.population.agents_at_once
        self.estimator: Estimator = (
            Evolution(agent, settings.evolution, trained, self._score_range, at_once)
            if settings.estimator == "evolution"
            else Differentiation(agent, settings.meta_gradient)
        )
        self._curriculum = None
        if settings.curriculum.baseline is not None:
            self._curriculum = Curriculum(agent, settings.curriculum, self._score_range)

    def blank(self, rule_params: Tree) -> tuple[Member, Regrets | None]:
        """[N, ...] blanks whose lifetime is over, so that only `step` compiles a reset."""
        known = self._curriculum.empty() if self._curriculum else None
        shapes = jax.eval_shape(self._reset, rule_params, known, 0, jnp.int32(0), jax.random.key(0))
        return trees.zeros(shapes, self.placement.per_device), known

    def local_indices(self) -> Array:
        """[N] int: this device's agents' places in the population. Padding lies past the cohort."""
        first_device, per_device, *_ = self.placement
        rank = (jax.lax.axis_index(AXIS) - first_device) % jax.lax.axis_size(AXIS)
        return self.indices.start + rank * per_device + jnp.arange(per_device)

    def gathered(self, reports: Report) -> Report:
        """Those of the whole cohort, in order, from each device's [N]."""
        first_device, per_device, *_ = self.placement
        slots = first_device * per_device + np.arange(len(self.indices))
        everyone = jax.lax.all_gather(reports, AXIS, tiled=True)
        return trees.index(everyone, slots % len(everyone.finite))

    def rotated(self, members: Member, direction: int) -> Member:
        """-1 moves the cohort's first agents to the first device, and 1 moves them back."""
        count, shift = jax.lax.axis_size(AXIS), direction * self.placement.first_device
        return jax.lax.ppermute(members, AXIS, [(i, (i + shift) % count) for i in range(count)])

    def step(
        self, rule_params: Tree, members: Member, known: Regrets | None, key: Key
    ) -> tuple[Member, Packed, Report]:
        """Trains this device's agents. Gives them, their directions and their reports, [N, ...]."""

        def step_one(member: Member, index: Array) -> Tree:
            its_key = jax.random.fold_in(key, index)
            member, *results = self._step(rule_params, known, member, index, its_key)
            return member, results

        indices, (_, per_device, at_once, computed) = self.local_indices(), self.placement
        skips = computed < per_device * jax.lax.axis_size(AXIS)
        wanted = indices < self.indices.stop if skips else None
        members, results = map_in_place(step_one, members, indices, at_once, wanted)
        return members, *results

    def check_groups(self, reports: Report) -> None:
        """On the host: refuses groups whose episodes were cut. `reports` are [N]."""
        settings = self.agent.settings
        if settings.group_size is not None:
            ended = int(reports.episodes.number[reports.finite].sum())
            played = int(reports.played[reports.finite].sum()) * settings.num_envs
            rollout.check_groups_ended(ended, played, settings.rollout_length)

    def normalize(self, members: Member, gradients: Packed) -> tuple[Member, Packed]:
        normalized, state = jax.vmap(self._normalizer.update)(gradients, members.normalizer_state)
        return members._replace(normalizer_state=state), normalized

    def _step(
        self, rule_params: Tree, known: Regrets | None, member: Member, index: Array, key: Key
    ) -> tuple[Member, Packed, Report]:
        reset_key, estimate_key, baseline_key = jax.random.split(key, 3)
        due = member.clock.is_over
        reset = functools.partial(self._reset, rule_params, known, index, member.births, reset_key)
        member = jax.lax.cond(due, lambda _: reset(), lambda member: member, member)
        task, trial, regret = member.task, member.trial, None

        found = self.estimator.estimate(
            rule_params, task, member.agent, member.estimator, member.clock, estimate_key
        )
        direction = self._trained(found.direction)
        norm = optax.tree.norm(direction)
        finite = found.finite & trees.all_finite((norm, found.loss, found.agent.learner.params))

        clock = member.clock._replace(lived=member.clock.lived + found.rollouts)
        if self._curriculum is not None and trial is not None:
            trial, regret = self._curriculum.follow(
                trial, task, member.clock, clock, found.episodes, baseline_key
            )
            self._curriculum.stop(trial, clock.is_over | ~finite)
        clock = clock._replace(lived=jnp.where(finite, clock.lived, clock.lifetime))
        rollout.stop(self.agent.env, found.agent.actor, clock.is_over)
        self.estimator.stop(found.state, clock.is_over)

        report = Report(
            family=self.agent.env.family(task),
            was_reset=due & (member.births > 1),
            finite=finite,
            loss=found.loss,
            entropy=found.entropy,
            gradient_norm=norm,
            fitness=found.fitness,
            scalars=found.scalars,
            episodes=found.episodes,
            played=jnp.asarray(found.played),
            regret=regret,
        )
        member = member._replace(agent=found.agent, estimator=found.state, trial=trial, clock=clock)
        return member, direction, report

    @jax.named_scope("reset")
    def _reset(
        self, rule_params: Tree, known: Regrets | None, index: Array, resets: Array, key: Key
    ) -> Member:
        task_key, agent_key, estimator_key, baseline_key, lifetime_key = jax.random.split(key, 5)
        if self._curriculum is not None and known is not None:
            task_key = self._curriculum.draw(known, task_key)
        task = self.agent.env.sample_task(task_key)
        state = self.agent.init(task, agent_key)
        return Member(
            task=task,
            agent=state,
            estimator=self.estimator.init(rule_params, task, state, estimator_key),
            normalizer_state=self._normalizer.init(pack(rule_params)),
            trial=self._curriculum.init(task, task_key, baseline_key) if self._curriculum else None,
            clock=Clock(jnp.int32(0), self._lifetime(index, resets, lifetime_key)),
            births=resets + 1,
        )

    def _lifetime(self, index: Array, resets: Array, key: Key) -> Array:
        """[] int, in rollouts. Each length fills the same fraction of the population's time."""
        population, per_step = self._settings.population, self.estimator.rollouts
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
