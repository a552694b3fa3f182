"""The estimator that differentiates through an agent's last few updates."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from disco._src.agents import rollout
from disco._src.agents.agent import Agent, AgentState, Experience
from disco._src.agents.rollout import ActorState
from disco._src.core import trees
from disco._src.core.errors import InputError
from disco._src.core.imports import is_import_path
from disco._src.core.types import Array, Key, Tree
from disco._src.meta.critic import Critic, CriticState
from disco._src.meta.estimator import Clock, Estimate, Estimator
from disco._src.meta.gradient import Validation, bootstrap_target, meta_gradient
from disco._src.meta.settings import MetaGradientSettings
from disco._src.runtime.limits import check_fits

_LEAST_BYTES_OF_A_STEP = 16  # Its action, reward, flags and one logit.


class ValidationState(NamedTuple):
    """What plays an agent's validation rollouts, and values them."""

    actor: ActorState
    critic: CriticState


class Differentiation(Estimator):
    rollouts: int

    def __init__(self, agent: Agent, settings: MetaGradientSettings):
        super().__init__(agent)
        # Known at once, where the compiler would take a minute to say so.
        inner = agent.settings
        batches = settings.rollouts * inner.updates_per_rollout
        steps = batches * inner.trajectories_per_batch * inner.rollout_length
        check_fits(steps * _LEAST_BYTES_OF_A_STEP, "the batches of one meta-gradient")
        if is_import_path(inner.optimizer) and not agent.learner.shapes_step:
            _refuse_if_flat(agent)
        self._settings = settings
        self._critic = Critic(settings.critic, inner.network.correct_units)
        self.rollouts = settings.rollouts + (settings.bootstrap_rollouts or 0)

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
        settings = self._settings
        train_key, later_key, validation_key = jax.random.split(key, 3)

        def act_and_learn(carry: Tree, key: Key) -> tuple[Tree, Experience]:
            agent, experience = self.agent.step(rule_params, task, carry[0], key, clock.age)
            return (agent, self._critic.update(carry[1], experience.rollout)[0]), experience

        keys = jax.random.split(train_key, settings.rollouts)
        (agent, critic), experience = jax.lax.scan(act_and_learn, (agent, state.critic), keys)
        differentiated = agent.learner
        if settings.bootstrap_rollouts:
            keys = jax.random.split(later_key, settings.bootstrap_rollouts)
            (agent, critic), _ = jax.lax.scan(act_and_learn, (agent, critic), keys)

        with jax.named_scope("validation_rollout"):
            policy, length = self.agent.policy(agent.learner.params), settings.validation_length
            actor, held_out, _ = rollout.collect(
                self.agent.env, task, policy, state.actor, length, validation_key
            )
        critic, advantage = self._critic.update(critic, held_out)
        validation, target = Validation(held_out, advantage), None
        if settings.bootstrap_rollouts is not None:
            target = bootstrap_target(self.agent, agent.learner.params, validation, settings)

        gradient, (loss, entropy) = meta_gradient(
            self.agent,
            rule_params,
            jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2), experience.updates),
            differentiated,
            validation,
            settings.entropy_cost,
            settings.mode,
            target,
        )
        return Estimate(
            agent=agent,
            state=ValidationState(actor, critic),
            rollouts=self.rollouts,
            direction=gradient,
            fitness=-loss[None],
            loss=loss,
            entropy=entropy,
            episodes=jax.tree.map(jnp.sum, experience.episodes),
            played=settings.rollouts,
            scalars=jax.tree.map(jnp.mean, experience.updates.scalars),
            finite=trees.all_finite(critic.params),
        )

    def stop(self, state: ValidationState, condition: Array) -> None:
        rollout.stop(self.agent.env, state.actor, condition)


def _refuse_if_flat(agent: Agent) -> None:
    """An optimiser that steps by signs, as Lion does, has a derivative of 0 almost everywhere."""

    def sensitivity(key: Key) -> Array:
        optimizer, observation = agent.learner.optimizer, rollout.observation_shapes(agent.env)
        params = agent.network.init(key, trees.zeros(observation, 1))
        first, second = (optax.tree.random_like(k, params) for k in jax.random.split(key))

        def third_step(gradient: Tree) -> Array:
            state = optimizer.init(params)
            for its in (first, gradient, gradient):
                step, state = optimizer.update(its, state, params)
            return optax.tree.vdot(step, first)

        return optax.tree.norm(jax.grad(third_step)(second))

    if agent.settings.learning_rate and jax.jit(sensitivity)(jax.random.key(0)) == 0:
        raise InputError(
            f"the step of {agent.settings.optimizer} has no derivative by the gradient, so no "
            "meta-gradient reaches the rule through it; choose another agent.optimizer, or "
            "estimator=evolution, which needs none"
        )
