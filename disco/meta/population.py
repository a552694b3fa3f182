"""The agents of one environment: their births, their lives and their meta-gradients."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from disco import rollout, trees
from disco.agent import Agent, AgentState, Experience
from disco.devices import AXIS
from disco.maths.mapping import map_in_place
from disco.meta.critic import Critic, CriticState
from disco.meta.gradient import MetaLoss, Validation, meta_gradient
from disco.meta.optimizer import per_agent_normalizer
from disco.meta.settings import DiscoverySettings
from disco.packing import pack
from disco.rollout import ActorState, Episodes
from disco.types import Array, Key, Tree


class Member(NamedTuple):
    """One agent, with all that the outer loop keeps about it."""

    task: Tree
    agent: AgentState
    validation_actor: ActorState
    critic: CriticState
    normalizer_state: Tree
    lifetime: Array  # [] int: the length of this life, in meta-steps.
    steps_left: Array  # [] int: meta-steps until it is reborn.
    births: Array  # [] int


class Report(NamedTuple):
    """What one agent did in one meta-step. All leaves are []."""

    family: Array
    reborn: Array  # It began a new life at this step, and not its first.
    finite: Array
    loss: MetaLoss
    gradient_norm: Array  # Before normalisation.
    episodes: Episodes


class Group:
    """Agents that share an environment, hence a shape, and are mapped as one.

    Each device holds N of them. Where they do not divide evenly, the last ones are padding.
    """

    def __init__(self, agent: Agent, indices: range, per_device: int, settings: DiscoverySettings):
        self.agent = agent
        self.indices = indices  # Each agent's place in the whole population.
        self._per_device, self._settings = per_device, settings
        self._critic = Critic(settings.meta_gradient.critic)
        self._normalizer = per_agent_normalizer(settings.meta_optimizer)

    def unborn(self, rule_params: Tree) -> Member:
        """[N, ...] blanks with no life left. The first step bears them, so birth compiles once."""
        shapes = jax.eval_shape(self._birth, rule_params, 0, jnp.int32(0), jax.random.key(0))
        return trees.zeros(shapes, self._per_device)

    def local_indices(self) -> Array:
        """[N] int: this device's agents' places in the population. Padding lies past the group."""
        first = self.indices.start + jax.lax.axis_index(AXIS) * self._per_device
        return first + jnp.arange(self._per_device)

    def step(
        self, rule_params: Tree, members: Member, key: Key
    ) -> tuple[Member, tuple[Tree, Tree], Report]:
        """A meta-step of this device's agents: them, raw and normalised gradients, and reports."""

        def step_one(member: Member, index: Array) -> Tree:
            its_key = jax.random.fold_in(key, index)
            member, *results = self._step(rule_params, member, index, its_key)
            return member, results

        # XLA's batched matrix products are slow on a CPU, and an accelerator needs them.
        on_cpu = jax.default_backend() == "cpu"
        at_once = self._settings.population.agents_at_once or (1 if on_cpu else self._per_device)
        members, results = map_in_place(step_one, members, self.local_indices(), at_once)
        return members, *results

    def _step(
        self, rule_params: Tree, member: Member, index: Array, key: Key
    ) -> tuple[Member, tuple[Tree, Tree], Report]:
        settings, agent = self._settings.meta_gradient, self.agent
        birth_key, train_key, validation_key = jax.random.split(key, 3)
        due = member.steps_left <= 0
        bear = functools.partial(self._birth, rule_params, index, member.births, birth_key)
        member = jax.lax.cond(due, lambda _: bear(), lambda member: member, member)

        age = 1 - member.steps_left / member.lifetime

        def act_and_learn(carry: Tree, key: Key) -> tuple[Tree, Experience]:
            state, experience = agent.step(rule_params, member.task, carry[0], key, age)
            return (state, self._critic.update(carry[1], experience.rollout)[0]), experience

        (state, critic), experience = jax.lax.scan(
            act_and_learn,
            (member.agent, member.critic),
            jax.random.split(train_key, settings.rollouts),
        )
        with jax.named_scope("validation_rollout"):
            validation_actor, held_out, _ = rollout.collect(
                agent.env,
                member.task,
                agent.policy(state.learner.params),
                member.validation_actor,
                settings.validation_length,
                validation_key,
            )
        critic, advantage = self._critic.update(critic, held_out)

        updates = jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2), experience.updates)
        gradient, loss = meta_gradient(
            agent,
            rule_params,
            updates,
            state.learner,
            Validation(held_out, advantage),
            settings.entropy_cost,
            settings.mode,
        )
        normalized, normalizer_state = self._normalizer.update(gradient, member.normalizer_state)

        norm = optax.tree.norm(gradient)
        finite = trees.all_finite((norm, loss, state.learner.params, critic.params))
        report = Report(
            family=agent.env.family(member.task),
            reborn=due & (member.births > 1),
            finite=finite,
            loss=loss,
            gradient_norm=norm,
            episodes=jax.tree.map(jnp.sum, experience.episodes),
        )
        member = member._replace(
            agent=state,
            validation_actor=validation_actor,
            critic=critic,
            normalizer_state=normalizer_state,
            steps_left=jnp.where(finite, member.steps_left - 1, 0),
        )
        for actor in (state.actor, validation_actor):
            rollout.stop(agent.env, actor, member.steps_left <= 0)
        return member, (gradient, normalized), report

    @jax.named_scope("birth")
    def _birth(self, rule_params: Tree, index: Array, births: Array, key: Key) -> Member:
        task_key, agent_key, actor_key, critic_key, life_key = jax.random.split(key, 5)
        task = self.agent.env.sample_task(task_key)
        state = self.agent.init(task, agent_key)
        num_envs = self._settings.meta_gradient.validation_envs
        lifetime = self._lifetime(index, births, life_key)
        return Member(
            task=task,
            agent=state,
            validation_actor=self.agent.start_actor(task, num_envs, actor_key),
            critic=self._critic.init(critic_key, state.actor.observation),
            normalizer_state=self._normalizer.init(pack(rule_params)),
            lifetime=lifetime,
            steps_left=lifetime,
            births=births + 1,
        )

    def _lifetime(self, index: Array, births: Array, key: Key) -> Array:
        """[] int, in meta-steps. Each length fills the same share of the population's time."""
        settings = self._settings
        steps_per_meta_step = (
            settings.meta_gradient.rollouts * self.agent.settings.steps_per_rollout
        )
        lengths = np.array(settings.population.lifetimes) / steps_per_meta_step
        length = jax.random.choice(key, lengths, p=(1 / lengths) / np.sum(1 / lengths))
        # First lives are cut short by different amounts, so that ages stay spread out.
        share = jnp.where(births == 0, (index + 1) / settings.population.size, 1)
        return jnp.ceil(share * length).astype(jnp.int32)
