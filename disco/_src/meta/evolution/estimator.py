"""The estimator that needs no derivative: antithetic evolution strategies.

A pair of agents share a task, their initial parameters and every random number. One learns by the
meta-parameters plus noise, and the other by them minus it. If a lifetime takes several meta-steps,
each has new noise, and the gap in fitness is credited to the sum of all the noise so far. That is
persistent evolution strategies (Vicol et al. 2021), whose estimates add up without bias.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.scipy.stats import rankdata

from disco._src.agents import rollout
from disco._src.agents.agent import Agent, AgentState
from disco._src.agents.batching import is_small
from disco._src.agents.lifetime import Lifetime, train_lifetime
from disco._src.core import trees
from disco._src.core.packing import Packed, pack
from disco._src.core.types import Array, Key, Tree
from disco._src.meta.estimator import Clock, Estimate, Estimator
from disco._src.meta.evolution.fitness import Fitness, LastEnding
from disco._src.meta.optimizer import only_trained
from disco._src.meta.settings import DiscoverySettings
from disco._src.networks import units


class AntitheticState(NamedTuple):
    agent: AgentState  # It learns by the meta-parameters minus the noise.
    noise: Packed  # The sum over this lifetime.
    last_ending: LastEnding  # [2, B]


class Evolution(Estimator):
    """ε (F₋ − F₊) / 2σ², where F± is the fitness of an agent that learns by η ± ε."""

    def __init__(
        self, agent: Agent, settings: DiscoverySettings, score_range: Callable[[Tree], Array]
    ):
        super().__init__(agent, settings, score_range)
        self._settings = settings.evolution
        self.rollouts = settings.evolution.rollouts

    @functools.cached_property
    def _batches_pair(self) -> bool:
        may_batch = self.settings.population.agents_at_once != 1
        return self.agent.at_once(2) > 1 or (may_batch and is_small(self.agent))

    def init(self, rule_params: Tree, task: Tree, agent: AgentState, key: Key) -> AntitheticState:
        last = LastEnding.none(2, self.agent.settings.num_envs)
        return AntitheticState(agent, trees.zeros(pack(rule_params)), last)

    def estimate(
        self, rule_params: Tree, task: Tree, agent: AgentState, state: Tree, clock: Clock, key: Key
    ) -> Estimate:
        sigma, centre = self._settings.deviation, pack(rule_params)
        noise_key, lifetime_key = jax.random.split(key)
        trained = only_trained(rule_params, self.settings.trained)
        noise = optax.tree.scale(sigma, trained(optax.tree.random_like(noise_key, centre)))
        count = clock.lifetime if self.rollouts is None else self.rollouts

        def train(one: tuple[Array, AgentState, LastEnding]) -> Lifetime:
            sign, agent, last = one
            return train_lifetime(
                self.agent,
                optax.tree.add_scale(centre, sign, noise).unpack(),
                {},
                task,
                lifetime_key,
                clock.lifetime,
                points=1,
                resume=(agent, clock.lived, clock.lived + count),
                tracker=Fitness(self._settings.lateness, last, jnp.zeros(()), jnp.zeros(())),
            )

        both = jax.tree.map(lambda *pair: jnp.stack(pair), agent, state.agent)
        pair = jnp.array([1.0, -1.0]), both, state.last_ending
        done = jax.vmap(train)(pair) if self._batches_pair else jax.lax.map(train, pair)

        plus, minus = (trees.index(done.state, sign) for sign in (0, 1))
        # Without reference scores the range is 1, and rewards in odd units need their own.
        known = self.score_range(task)
        unit = units.reward_unit(units.of(plus.learner.params))
        fitness = done.tracker.value / jnp.where(known == 1, unit, known)
        state = AntitheticState(minus, optax.tree.add(state.noise, noise), done.tracker.last)

        def effective(agent: AgentState) -> Packed:
            rule, its_state = self.agent.learner.rule, agent.learner.rule_state
            return pack(rule.effective_noise(state.noise.unpack(), its_state))

        return Estimate(
            agent=plus,
            state=state,
            rollouts=count,
            direction=optax.tree.scale(0.5, optax.tree.add(*map(effective, (plus, minus)))),
            fitness=fitness,
            loss=-fitness.mean(),
            entropy=done.tracker.entropy.mean() / count,
            episodes=jax.tree.map(jnp.sum, done.curve.episodes),
            played=2 * count,
            scalars={name: x.mean() / count for name, x in done.curve.scalars.items()},
            finite=trees.all_finite(minus.learner.params),
        )

    def weights(self, fitness: Array, counted: Array) -> Array:
        if self._settings.fitness_shaping == "ranks":  # As in Salimans et al. (2017).
            ranks = rankdata(jnp.where(counted[:, None], fitness, jnp.inf)).reshape(-1, 2)
            fitness = ranks / jnp.maximum(2 * counted.sum() - 1, 1)
        gap = fitness[:, 1] - fitness[:, 0]
        if self._settings.fitness_shaping == "pair_ranks":
            gap = jnp.tanh(gap / self._settings.tie_width)
        return gap / (2 * self._settings.deviation**2)

    def stop(self, state: AntitheticState, condition: Array) -> None:
        rollout.stop(self.agent.env, state.agent.actor, condition)
