"""A life that is counted in episodes, over all of an agent's copies."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from builders import KEY, assert_close
from tiny import Reinforce

import disco
from disco._src.agents.episode_log import EpisodeLog

PARAMS = {"weight": 1.0, "offset": 0.0}


def test_the_log_adds_up_the_first_episodes_in_the_order_of_their_ends():
    rng = np.random.default_rng(0)
    returns = rng.normal(size=(4, 5, 3)) + np.arange(60).reshape(4, 5, 3) / 10 - 9
    ended = rng.random((4, 5, 3)) < 0.5
    in_order = [returns[at] for at in np.ndindex(4, 5, 3) if ended[at]]
    assert max(in_order[:17]) < max(in_order) < 0

    log = EpisodeLog.empty([1, 2, 9, 17])
    for rollout in zip(returns, ended, strict=True):
        log = log.add(*map(jnp.asarray, rollout))
    assert_close(log.totals, np.array([sum(in_order[:count]) for count in (1, 2, 9, 17)]))
    assert log.best == pytest.approx(max(in_order[:17]))
    assert (log.episodes, log.rollouts) == (len(in_order), 4)


class Timer(disco.Environment):
    """The task is an episode's length. The agent's reward is noise, and each step scores 1."""

    num_actions = 2

    def sample_task(self, key):
        return jnp.int32(1)

    def reset(self, task, key):
        return jnp.int32(0), jnp.ones(1)

    def step(self, task, state, action, key):
        reward = action + jax.random.normal(key)
        return disco.Step(state + 1, jnp.ones(1), reward, state + 1 == task, score=1)


class TellsAge(Reinforce):
    """Its first action's logit, as it acts, is its age."""

    def behaviour(self, logits, legal, age):
        return logits - logits[:, :1] + age


class Ages(NamedTuple):
    """A tracker of the age at each rollout."""

    ages: jax.Array

    def add(self, seen, actor, number, rollouts):
        return Ages(self.ages.at[number].set(seen.rollout.behaviour_logits[0, 0, 0]))


def life(rule, task, *stops, tracker=None, **settings):
    """Of 20 episodes, in parts that end at `stops`. A rollout is 3 steps of 2 copies."""
    settings |= {"network": {"torso": ()}, "num_envs": 2, "rollout_length": 3}
    agent = disco.Agent(Timer(), rule, disco.AgentSettings.from_dict(settings))
    state = agent.init(task, KEY)
    state = state._replace(actor=state.actor._replace(log=EpisodeLog.empty([5, 20])))
    for stop in stops:
        options = {"points": 4, "resume": (state, 0, stop), "tracker": tracker}
        state, _, _ = lived = disco.train_lifetime(agent, PARAMS, {}, task, KEY, 20, **options)
    return lived


def test_the_age_is_the_fraction_of_episodes_played_and_returns_are_of_the_score():
    state, curve, [ages] = jax.jit(lambda: life(TellsAge(), 2, 20, tracker=Ages(-jnp.ones(8))))()
    # After r rollouts each copy has ended 3r // 2 episodes.
    assert_close(ages, np.array([0, 2, 6, 8, 12, 14, 18, -20]) / 20)
    assert curve.rollouts.tolist() == [2, 2, 2, 1]
    assert curve.returns.tolist() == [2] * 4
    assert state.actor.log.totals.tolist() == [10, 40]


def test_agents_that_wait_for_their_batch_end_as_they_would_alone():
    def final(task, *stops):
        state = life(Reinforce(), task, *stops, fresh_share=0.5, replay_capacity=6).state
        return state.learner.params.vector, state.actor.log

    tasks, alone = jnp.array([1, 5, 2]), jax.jit(lambda task: final(task, 20))
    together = jax.jit(jax.vmap(lambda task: final(task, 7, 20)))(tasks)
    assert together[1].rollouts.tolist() == [4, 17, 7]  # 10 episodes of each copy, rounded up.
    assert_close(together, jax.tree.map(lambda *x: np.stack(x), *map(alone, tasks)), 1e-4)


def test_groups_count_their_episodes_too():
    log = jax.jit(lambda: life(Reinforce(), 2, 20, group_size=2).state.actor.log)()
    assert (log.rollouts, log.totals.tolist()) == (10, [10, 40])
