"""One meta-step of DiscoRL (Oh et al. 2025), in the order of the paper's steps.

η are the rule's meta-parameters, and θᵢ the parameters of agent i of the population.

1. An agent whose lifetime is over is reset, on a new task.                  `agent_step`
2. It acts, and updates θᵢ by the rule, K times.                             `MetaGradient.estimate`
3. It plays a validation rollout, and the outer critic gives advantages A.
4. gᵢ = ∇η L(θᵢ(η)), back through the updates, with L = −A log π(a | s; θᵢ) − β H(π).
5. Each gᵢ is normalised, so that no environment dominates.                  `meta_step`
6. η takes one step of the optimiser on their mean.

Steps 2 to 4 are the estimator's. Evolution, or one of the user's, may take their place.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from disco._src.agents import rollout
from disco._src.agents.agent import Agent, AgentState, Experience
from disco._src.agents.rollout import ActorState
from disco._src.core import trees
from disco._src.core.errors import InputError
from disco._src.core.packing import Packed, pack, unpacked
from disco._src.core.types import Array, Key, Tree
from disco._src.meta.critic import Critic, CriticState
from disco._src.meta.curriculum import Regrets, remember
from disco._src.meta.estimator import Clock, Estimate, Estimator
from disco._src.meta.gradient import Validation, bootstrap_target, meta_gradient
from disco._src.meta.health import check_differentiable
from disco._src.meta.machine.layout import Layout, count_agents, mean_over_agents
from disco._src.meta.objective import make_objective
from disco._src.meta.optimizer import agreement, only_trained, per_agent_normalizer
from disco._src.meta.population import Cohort, Member, Report
from disco._src.meta.settings import DiscoverySettings
from disco._src.meta.signal import Halves, halves


class DiscoveryState(NamedTuple):
    step: Array  # [] int: meta-steps taken.
    key_data: Array  # Never changes: each draw folds in the step and the agent's index.
    rule_params: Tree
    optimizer_state: Tree
    members: Tree  # Each agent's Member, flattened: `Discovery.agents` reads them.
    normalizers: Tree  # [S, ...] on each device: what normalises each agent's meta-gradient.
    regrets: Tree  # For each environment, its curriculum's tasks or None.


class StepReport(NamedTuple):
    step: Array  # [] int: meta-steps taken, with this one.
    agents: tuple[Report, ...]  # [N] for each environment.
    gradient: Packed  # The mean of the agents' normalised meta-gradients.
    agreement: Array  # []
    halves: Halves  # Of the normalised meta-gradients.


def meta_step(
    cohorts: Sequence[Cohort],
    layout: Layout,
    optimizer: optax.GradientTransformation,
    state: DiscoveryState,
) -> tuple[DiscoveryState, StepReport]:
    """Steps 5 and 6: η ← η + optimiser(meanᵢ normalise(uᵢ dᵢ)), over the finite agents.

    dᵢ is agent i's direction, and uᵢ its weight, which is 1 for a meta-gradient. This runs on each
    device. It has every agent's report [N], and the directions [S] of its own agents.
    """
    key = jax.random.fold_in(jax.random.wrap_key_data(state.key_data), state.step)
    steps = [
        functools.partial(agent_step, cohort, state.rule_params, known, state.step, key)
        for cohort, known in zip(cohorts, state.regrets, strict=True)
    ]
    members, (directions, is_new), reports = layout.map(steps, state.members)
    fitness, finite = trees.concatenated([(report.fitness, report.finite) for report in reports])
    weights = cohorts[0].estimator.weights(fitness, finite)
    counted = layout.own(finite) & layout.is_real()

    raw = jax.vmap(optax.tree.scale)(layout.own(weights), directions)
    normalizer = per_agent_normalizer(cohorts[0].settings.meta_optimizer)
    normalizers = jax.vmap(normalizer.init)(raw)
    if state.normalizers is not None:
        normalizers = trees.where(is_new, normalizers, state.normalizers)
    normalized, normalizers = jax.vmap(normalizer.update)(raw, normalizers)

    with jax.named_scope("meta_optimizer"):
        mean = mean_over_agents(normalized, counted)
        before = pack(state.rule_params)
        change, optimizer_state = optimizer.update(mean, state.optimizer_state)
        after, optimizer_state = trees.where(
            count_agents(counted) > 0,  # Or momentum alone would move the rule.
            (optax.apply_updates(before, change), optimizer_state),
            (before, state.optimizer_state),
        )

    regrets = [
        known and report.regret and remember(known, report.regret)
        for known, report in zip(state.regrets, reports, strict=True)
    ]
    state = state._replace(
        step=state.step + 1,
        rule_params=after.unpack(),
        optimizer_state=optimizer_state,
        members=members,
        normalizers=None if state.normalizers is None else normalizers,
        regrets=tuple(regrets),
    )
    weighted = tuple(
        report._replace(gradient_norm=report.gradient_norm * abs(weights[np.array(x.indices)]))
        for x, report in zip(cohorts, reports, strict=True)
    )
    split = halves(layout, normalized, counted)
    return state, StepReport(state.step, weighted, mean, agreement(raw, counted), split)


def agent_step(
    cohort: Cohort,
    rule_params: Tree,
    known: Regrets | None,
    step: Array,
    key: Key,
    member: Member | None,
    index: Array,
) -> tuple[Member | None, tuple[tuple[Packed, Array], Report]]:
    """Steps 1 to 4: resets one agent if it is due, trains it, and gives its direction for η.

    `index` [] is its place in the population. An agent that turns non-finite ends its lifetime.
    `member` is None if each meta-step is a whole lifetime. Beside the direction is whether the
    agent was reset [].
    """
    reset_key, estimate_key, baseline_key = jax.random.split(jax.random.fold_in(key, index), 3)
    born = functools.partial(cohort.born, rule_params, known, index, key=reset_key)
    if member is None:
        due = jnp.ones((), bool)
        member = born(step)
    else:
        due = member.clock.is_over
        member = jax.lax.cond(due, lambda old: born(old.births), lambda old: old, member)
    assert member is not None

    found = cohort.estimator.estimate(
        rule_params, member.task, member.agent, member.estimator, member.clock, estimate_key
    )
    trained = only_trained(rule_params, cohort.settings.trained)
    direction = trained(_like(rule_params, found.direction))
    norm = optax.tree.norm(direction)
    finite = found.finite & trees.all_finite((norm, found.loss, found.agent.learner.params))

    clock = member.clock._replace(lived=member.clock.lived + found.rollouts)
    trial = member.trial
    regret = None
    if cohort.curriculum is not None and trial is not None:
        trial, regret = cohort.curriculum.follow(
            trial, member.task, member.clock, clock, found.episodes, baseline_key
        )
    lives_on = finite & (index < cohort.indices.stop)  # Padding must close its host environments.
    clock = clock._replace(lived=jnp.where(lives_on, clock.lived, clock.lifetime))
    member = member._replace(agent=found.agent, estimator=found.state, trial=trial, clock=clock)
    cohort.stop(member)

    report = Report(
        family=cohort.agent.env.family(member.task),
        was_reset=due & (member.births > 1),
        finite=jnp.asarray(finite),
        loss=found.loss,
        entropy=jnp.asarray(found.entropy),
        gradient_norm=norm,
        fitness=-found.loss[None] if found.fitness is None else found.fitness,
        scalars=dict(found.scalars),
        episodes=found.episodes,
        played=jnp.asarray(found.rollouts if found.played is None else found.played),
        regret=regret,
    )
    return member if cohort.keeps_members else None, ((direction, due), report)


class ValidationState(NamedTuple):
    """What plays an agent's validation rollouts, and values them."""

    actor: ActorState
    critic: CriticState


class MetaGradient(Estimator):
    """The default estimator: ∇η of the objective, back through an agent's last few updates."""

    rollouts: int

    def __init__(
        self, agent: Agent, settings: DiscoverySettings, score_range: Callable[[Tree], Array]
    ):
        super().__init__(agent, settings, score_range)
        self._settings = own = settings.meta_gradient
        check_differentiable(agent, own)
        self._critic = Critic(own.critic, agent.settings.network.correct_units)
        self._objective = make_objective(own)
        self.rollouts = own.rollouts + (own.bootstrap_rollouts or 0)

    def init(self, rule_params: Tree, task: Tree, agent: AgentState, key: Key) -> ValidationState:
        actor_key, critic_key = jax.random.split(key)
        actor = self.agent.start_actor(task, self._settings.validation_trajectories, actor_key)
        return ValidationState(actor, self._critic.init(critic_key, agent.actor.observation))

    def estimate(
        self,
        rule_params: Tree,
        task: Tree,
        agent: AgentState,
        state: ValidationState,
        clock: Clock,
        key: Key,
    ) -> Estimate:
        """θₖ = update(θₖ₋₁, batchₖ; η) for k = 1 … K, and then g = ∇η Σₖ wₖ L(θₖ).

        These are steps 2 to 4. K is `rollouts` times the agent's updates for each.
        """
        settings = self._settings
        train_key, later_key, validation_key = jax.random.split(key, 3)

        def act_and_learn(carry: Tree, key: Key) -> tuple[Tree, Experience]:
            agent, critic = carry
            agent, experience = self.agent.step(rule_params, task, agent, key, clock.age)
            return (agent, self._critic.update(critic, experience.rollout)[0]), experience

        keys = jax.random.split(train_key, settings.rollouts)
        (agent, critic), experience = jax.lax.scan(act_and_learn, (agent, state.critic), keys)
        updates = jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2), experience.updates)
        updated = agent.learner
        if settings.bootstrap_rollouts:
            keys = jax.random.split(later_key, settings.bootstrap_rollouts)
            (agent, critic), _ = jax.lax.scan(act_and_learn, (agent, critic), keys)

        params = agent.learner.params
        with jax.named_scope("validation_rollout"):
            policy = self.agent.policy(params)
            length = settings.validation_length
            actor, held_out, _ = rollout.collect(
                self.agent.env, task, policy, state.actor, length, validation_key
            )
        critic, advantage = self._critic.update(critic, held_out)
        validation = Validation(held_out, advantage)

        objective = self._objective
        target = None
        if settings.bootstrap_rollouts is not None:
            rate = settings.bootstrap_step
            target = bootstrap_target(self.agent, params, validation, objective, rate)
        gradient, (loss, entropy) = meta_gradient(
            self.agent, rule_params, updates, updated, validation, objective, settings.mode, target
        )
        return Estimate(
            agent=agent,
            rollouts=self.rollouts,
            direction=gradient,
            loss=loss,
            episodes=jax.tree.map(jnp.sum, experience.episodes),
            state=ValidationState(actor, critic),
            entropy=entropy,
            scalars=jax.tree.map(jnp.mean, experience.updates.scalars),
            played=settings.rollouts,
            finite=trees.all_finite(critic.params),
        )

    def stop(self, state: ValidationState, condition: Array) -> None:
        rollout.stop(self.agent.env, state.actor, condition)


def _like(rule_params: Tree, direction: Tree) -> Packed:
    if trees.layout(unpacked(direction)) != trees.layout(rule_params):
        raise InputError("an estimator's direction must be a tree like the meta-parameters")
    return direction if isinstance(direction, Packed) else pack(direction)
