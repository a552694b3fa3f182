"""The outer loop: lifetimes, rebirth, the critic, and that the meta-step compiles anywhere."""

import functools
from collections import Counter as Tally
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from builders import KEY, RULES, assert_close, play
from games import Counter, CuedBandit
from tiny import Reinforce

import disco
from disco import AgentSettings, Discovery, DiscoverySettings, InputError
from disco._src.cli import quickstart
from disco._src.core.settings import merge
from disco._src.maths import transforms
from disco._src.meta import step
from disco._src.meta.critic import Critic
from disco._src.meta.gradient import meta_gradient
from disco._src.meta.population import Cohort
from disco._src.meta.run.config import MetaTrainConfig
from disco._src.meta.run.discovery_run import DiscoveryRun
from disco._src.meta.settings import CriticSettings
from disco._src.runs.config import bundled_configs, load_config

AGENT = AgentSettings().updated({"network": {"torso": (8,)}, "num_envs": 8, "rollout_length": 4})
STEPS_PER_META_STEP = 2 * AGENT.steps_per_rollout
SETTINGS = DiscoverySettings().updated(
    {
        "population": {"size": 4, "lifetimes": 4 * STEPS_PER_META_STEP},
        "meta_gradient": {"rollouts": 2, "validation_length": 4, "critic": {"torso": (8,)}},
    }
)


def run(discovery, steps):
    state, history = discovery.init(KEY), []
    for _ in range(steps):
        state, metrics = discovery.step(state)
        history.append(metrics)
    return state, history


def reinforce(envs, changes=None):
    changes = merge({"meta_optimizer": {"learning_rate": 0.05}}, changes or {})
    agent = AGENT.updated({"optimizer": "sgd", "learning_rate": 1.0})
    return Discovery(Reinforce(), envs, agent, SETTINGS.updated(changes))


bandit_discovery = functools.cache(lambda: reinforce({"bandit": CuedBandit()}))


def test_discovery_finds_the_sign_of_the_policy_gradient():
    state, history = run(bandit_discovery(), 60)
    assert state.rule_params["weight"] > 1
    assert history[0]["episode_return/bandit"] < 0.4 < 0.55 < history[-1]["episode_return/bandit"]
    assert np.mean([metrics["gradient_agreement"] for metrics in history[:20]]) > 0.5


def test_lifetimes_are_staggered():
    _, history = run(bandit_discovery(), 13)
    # Four agents live four meta-steps each, so they take turns.
    assert [metrics["rebirths"] for metrics in history] == [0] + [1] * 12


@pytest.mark.slow
def test_agents_under_vmap_give_the_same_rule_as_one_at_a_time():
    together = reinforce({"bandit": CuedBandit()}, {"population": {"agents_at_once": 3}})
    (a, history_a), (b, history_b) = run(together, 5), run(bandit_discovery(), 5)
    assert_close(a.rule_params, b.rule_params)
    assert_close(history_a[-1]["gradient_norm"], history_b[-1]["gradient_norm"], 1e-4)


def test_an_environment_that_returns_nan_is_named_and_harms_nothing():
    envs = {"healthy": Counter(terminate_at=9, bonus=1.0), "sick": Counter(reward=np.nan)}
    discovery = reinforce(envs)
    with mock.patch.object(step, "agent_step", side_effect=step.agent_step) as traced:
        state, history = run(discovery, 12)

    assert traced.call_count == len(envs)  # However many rebirths there were.
    assert sum(metrics["rebirths"] for metrics in history) > 24
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(state.rule_params))
    assert state.rule_params["weight"] > -0.2  # It began at -0.3.
    for metrics in history:
        assert (metrics["non_finite_agents"], metrics["non_finite_envs"]) == (2, ["sick"])
        assert metrics["gradient_norm/healthy"] > 0
        assert metrics["gradient_norm/sick"] is None
    assert history[0]["episode_return/healthy"] is None  # No episode has ended yet.


def test_the_rule_stands_still_while_every_agent_is_non_finite():
    state, history = run(reinforce({"sick": Counter(reward=np.nan)}), 3)
    assert state.rule_params["weight"] == pytest.approx(-0.3)
    assert history[-1]["meta_loss"] is None


def test_each_length_of_life_fills_the_same_share_of_time():
    lifetimes = (2 * STEPS_PER_META_STEP, 8 * STEPS_PER_META_STEP)
    settings = SETTINGS.updated({"population": {"lifetimes": lifetimes}})
    agent = disco.Agent(CuedBandit(), Reinforce(), AGENT)
    cohort = Cohort("bandit", agent, None, lifetimes, settings, disco.MetaGradient)
    lengths = jax.vmap(lambda key: cohort._lifetime(0, 1, key))(jax.random.split(KEY, 4000))
    tally = Tally(lengths.tolist())
    assert set(tally) == {4, 16}  # In rollouts.
    assert 4 * tally[4] / (16 * tally[16]) == pytest.approx(1, abs=0.1)


def test_agents_in_lockstep_share_each_lifetime_and_each_length_fills_the_same_time():
    lifetimes = tuple(x * STEPS_PER_META_STEP for x in (2, 4, 8))
    settings = SETTINGS.updated({"population": {"lockstep": True}, "estimator": "evolution"})
    agent = disco.Agent(CuedBandit(), Reinforce(), AGENT)
    cohort = Cohort("bandit", agent, None, lifetimes, settings, disco.Evolution)
    first, second = (
        [int(cohort._lifetime(index, births, jax.random.key(index))) for births in range(70)]
        for index in (0, 3)
    )
    assert first == second
    assert Tally(first) == pytest.approx({4: 40, 8: 20, 16: 10}, abs=1)


def test_the_critic_credits_each_reward_to_its_own_step():
    env = Counter(terminate_at=2, reward=0.0, bonus=1.0)
    critic = Critic(CriticSettings(discount=0.5, trace_decay=0.0))
    _, batch, _ = play(env, 20, 64)
    state, advantages = jax.lax.scan(
        lambda state, _: critic.update(state, batch),
        critic.init(KEY, batch.observation[0]),
        length=400,
    )
    # Actions pay 0, 1 or 2 and change nothing later, so an advantage is its reward, standardised.
    expected = (batch.reward - batch.reward.mean()) / batch.reward.std()
    assert np.abs(advantages[-1] - expected).max() < 0.2
    value = critic._network.unroll(state.params, batch.observation, batch.first, None)["value"]
    assert_close(transforms.unsquash(value[:2, 0]), np.array([1.5, 1.0]), 0.15)


@pytest.mark.parametrize(
    ("rule", "envs", "message"),
    [
        (RULES["actor_critic"], {"a": Counter()}, "has no parameters to discover"),
        (Reinforce(), {}, "needs 1 to 4 environments, and there are 0"),
        (Reinforce(), dict.fromkeys("abcde", Counter()), "and there are 5"),
    ],
)
def test_an_impossible_discovery_is_refused(rule, envs, message):
    with pytest.raises(InputError, match=message):
        Discovery(rule, envs, AGENT, SETTINGS)


def configured(name, **overrides):
    config = MetaTrainConfig.from_dict(load_config(name, overrides))
    discovery = DiscoveryRun(config).discovery
    return config, discovery, discovery.state_shapes()


@pytest.mark.slow
@pytest.mark.parametrize("platform", ["tpu", "cuda"])
def test_the_meta_step_lowers_for_accelerators(platform):
    _, discovery, state = configured("smoke", **{"population.agents_at_once": "4"})
    exported = jax.export.export(jax.jit(discovery.meta_step), platforms=[platform])(state)
    assert exported.platforms == (platform,)
    program = exported.mlir_module()
    assert "stablehlo.while" in program
    assert "callback" not in program  # Nothing goes back to the host.


@pytest.mark.slow
def test_the_papers_config_has_the_papers_shapes():
    config, discovery, state = configured("paper")
    assert sum(leaf.size for leaf in jax.tree.leaves(state.rule_params)) == 754_778
    assert discovery.layout.num_computed == 128

    with mock.patch("disco._src.meta.step.meta_gradient", autospec=True) as spy:
        spy.side_effect = meta_gradient
        after, _ = jax.eval_shape(discovery.meta_step, state)
    assert jax.tree.map(jnp.shape, after) == jax.tree.map(jnp.shape, state)
    assert spy.call_count == len(config.envs)
    for call in spy.call_args_list:
        _, _, updates, _, validation, *_ = call.args
        assert updates.batch.first.shape == (20, 29, 96)
        assert validation.rollout.first.shape == (29, 48)
    assert config.agent.fresh_per_batch == 10
    assert load_config("paper:disco103", {})["population"]["size"] == 206


def test_the_notebook_config_has_the_notebooks_sizes():
    config, discovery, state = configured("notebook")
    assert discovery.member_shapes[0].agent.actor.observation.shape == (32, 5, 5)
    assert config.population.size == 2
    assert (config.meta_steps, config.meta_gradient.rollouts) == (800, 2)
    assert sum(leaf.size for leaf in jax.tree.leaves(state.rule_params)) == 754_778


def test_the_quickstart_trains_on_generated_tasks_alone():
    assert load_config("quickstart", {})["envs"] == ("graded/train",)
    assert load_config("laptop", {})["envs"] == ("graded/train", "motion/train")


def test_the_laptop_recipe_is_the_quickstarts_with_ten_times_the_work_in_each_stage():
    def work(config):
        return config.meta_steps * config.population.size

    small, large = DiscoveryRun("quickstart"), DiscoveryRun("laptop")
    small_evolution = DiscoveryRun("laptop", quickstart.EVOLUTION)
    first = large.earlier
    assert work(first.config) == 10 * work(small.config)
    assert work(large.config) == 10 * work(small_evolution.config)
    assert dict(first.rule.settings) == dict(small.rule.settings)
    for key in ("envs", "agent", "evaluation_agent", "meta_gradient", "meta_optimizer"):
        assert getattr(first.config, key) == getattr(small.config, key)
    assert first.config.population.lifetimes == small.config.population.lifetimes


def test_the_smoke_config_has_a_constant_rate_and_a_population_that_four_divide():
    config = MetaTrainConfig.from_dict(load_config("smoke", {}))
    assert config.meta_optimizer.final_rate_share == 1
    assert config.population.size % 4 == 0
    assert set(bundled_configs()) >= {"smoke", "quickstart", "catch", "paper"}
