"""Scores are raw, unbiased and honest about what did not finish."""

import jax.numpy as jnp
import numpy as np
import pytest
from builders import KEY, RULES, uniform_policy
from games import Counter, CuedBandit, Scripted

from disco import AgentSettings, Evaluator, InputError, ScoringSettings
from disco._src.agents import rollout
from disco._src.evaluation.lifetimes.scoring import score_policy
from disco._src.evaluation.summary.table import results_table

AGENT = AgentSettings().updated({"network": {"torso": (8,)}, "num_envs": 2, "rollout_length": 2})


def evaluator(env, agent=AGENT, **scoring):
    return Evaluator(env, RULES["actor_critic"], agent, ScoringSettings(**scoring))


def test_short_episodes_are_not_favoured():
    env = Scripted()
    state = {"left": jnp.array([1, 9]), "pay": jnp.ones(2)}
    actor = rollout.start(env, None, 2, KEY)._replace(env_state=state)
    assert score_policy(env, None, uniform_policy(env), actor, 100, KEY) == (5, 0)


def test_scoring_samples_actions_unless_it_is_greedy():
    def policy(observation, first, memory):
        return jnp.tile(jnp.log(jnp.array([0.2, 0.2, 0.6])), (len(first), 1)), memory

    env = Counter(truncate_at=1, reward=0.0, bonus=1.0)
    arguments = env, None, policy, rollout.start(env, None, 4000, KEY), 10, KEY
    assert score_policy(*arguments).mean_return == pytest.approx(1.4, abs=0.05)
    assert score_policy(*arguments, greedy=True).mean_return == 2


def test_returns_are_raw_and_missing_until_an_episode_ends():
    # The rule learns on squashed values, in which this reward would be about 32.
    [result] = evaluator(Counter(terminate_at=3, reward=1000.0)).run({}, [0], steps=9)
    assert result.steps == 12
    assert result.curve_steps == [4, 8, 12]
    np.testing.assert_array_equal(result.curve_returns, [np.nan, 3000, 3000])
    assert (result.score, result.normalized_score, result.unfinished_episodes) == (3000, None, 0)


def test_an_episode_that_never_ends_is_scored_at_the_cap_and_the_table_says_so():
    [result] = evaluator(Counter(), episodes=3, max_episode_steps=50).run({}, [0], steps=4)
    assert (result.score, result.unfinished_episodes) == (50, 3)
    record = {"rule": "r", "env": "e", "max_episode_steps": 50, **vars(result)}
    assert "3 scoring episodes were stopped at the cap of 50 steps" in results_table([record])


def test_an_agent_that_turned_non_finite_has_no_score():
    class Poisoned(CuedBandit):
        def reset(self, task, key):
            cue, observation = super().reset(task, key)
            return cue, observation * jnp.nan

    [result] = evaluator(Poisoned()).run({}, [0], steps=4)
    assert np.isnan(result.score)
    assert "1 of 1 seeds turned non-finite" in results_table(
        [{"rule": "r", "env": "e", **vars(result)}]
    )


def test_a_seed_gives_the_same_run_whatever_runs_beside_it():
    bandit = evaluator(CuedBandit())
    together, [alone] = bandit.run({}, [5, 6, 7], 400), bandit.run({}, [6], 400)
    assert [result.seed for result in together] == [5, 6, 7]
    assert together[1].curve_returns == pytest.approx(alone.curve_returns)
    assert together[0].curve_returns != pytest.approx(alone.curve_returns)
    assert alone.normalized_score == pytest.approx((alone.score - 1 / 3) / (2 / 3), abs=1e-6)


def test_progress_adds_up_to_the_announced_updates():
    bandit, reported = evaluator(CuedBandit(), AGENT.updated({"updates_per_rollout": 3})), []
    bandit.run({}, [0, 1], 101, reported.append)
    assert sum(reported) == bandit.num_updates(2, 101) == 2 * 26 * 3


def test_a_long_run_reports_often_and_its_curve_counts_every_episode():
    agent, reported = AGENT.updated({"num_envs": 64, "rollout_length": 256}), []
    # A point of the curve is two rollouts, and the only episodes end in the last but one.
    [result] = evaluator(
        Counter(terminate_at=512 * 20 - 300), agent.updated({"network": {"torso": ()}}), episodes=1
    ).run({}, [0], 40 * 64 * 256, reported.append)
    assert reported == [1] * 40
    assert result.curve_returns[-1] == 512 * 20 - 300


def test_agents_that_cannot_fit_in_memory_are_refused():
    huge = AGENT.updated({"network": {"torso": (2**20, 2**20)}})
    with pytest.raises(InputError, match=r"would take at least [\d,.]+ GB, and the device has"):
        evaluator(CuedBandit(), huge).run({}, [0], 4)
