"""A setting changes what is learned, or the user is told that it cannot."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from builders import KEY, SMALL_DISCO, assert_close, spell

import disco

GROUPS = {"network": {"torso": ()}, "optimizer": "sgd", "num_envs": 8, "rollout_length": 1}
GROUPS |= {"group_size": 4, "learning_rate": 0.1, "max_update": 1e9}


class TwoArms(disco.Environment):
    num_actions = 2

    def __init__(self, prize=4.0):
        self.prize = prize

    def reset(self, task, key):
        return 0, jnp.ones(1)

    def step(self, task, state, action, key):
        return disco.Step(state, jnp.ones(1), self.prize * action, True)


def first_step(env, rule, settings):
    agent = disco.Agent(env, rule, disco.AgentSettings.from_dict(settings))

    def change():
        before = agent.init(None, KEY)
        after, _ = agent.step({}, None, before, KEY)
        return after.learner.params.vector - before.learner.params.vector

    return jax.jit(change)()


@pytest.mark.parametrize(
    ("changes", "prize"),
    [({"reward_scale": 0.25}, 1.0), ({"reward_limit": 2.0, "fresh_share": 0.5}, 2.0)],
)
def test_groups_are_compared_on_the_rewards_that_the_rule_sees(changes, prize):
    rule = disco.make_rule("grpo", {"variant": "dr_grpo"})
    plain = GROUPS | {key: x for key, x in changes.items() if not key.startswith("reward")}
    expected = first_step(TwoArms(prize), rule, plain)
    assert np.abs(expected).max() > 1e-3
    assert_close(first_step(TwoArms(), rule, GROUPS | changes), expected)


@pytest.mark.parametrize(
    ("kind", "rule", "agent", "message"),
    [
        ("grpo", {}, {"group_size": 4, "reward_scale": 0.1}, "reward_scale = 0.1 .* normalises"),
        ("grpo", {"reference_decay": 0.9}, {"group_size": 4}, "rule.reference_decay .*kl_cost"),
        ("disco", {"reward_size": 1.0}, {"reward_scale": 2.0}, "reward_scale = 2.0 .* normalises"),
        ("disco", {"group_advantage": True}, {}, "group_advantage .* agent.group_size"),
        ("disco", {"num_bins": 1, "value_limit": 3.0}, {}, "rule.value_limit .*num_bins"),
        ("ppo", {}, {"network": {"dueling": 0.2}}, "agent.network.dueling .* no per-action head"),
        ("ppo", {}, {"replay_capacity": 9999}, "replay_capacity .*fresh_share"),
        ("ppo", {}, {"rate_schedule": "cosine"}, "rate_schedule .*final_rate_share"),
        ("ppo", {}, {"optimizer": "sgd", "adam_epsilon": 1e-5}, "adam_epsilon .* not adam"),
    ],
)
def test_a_setting_that_cannot_act_is_named(kind, rule, agent, message):
    with pytest.warns(UserWarning, match=message):
        disco.Agent(TwoArms(), disco.make_rule(kind, rule), disco.AgentSettings.from_dict(agent))


def test_evolutions_settings_under_another_estimator_are_named():
    settings = disco.DiscoverySettings.from_dict({"evolution": {"deviation": 0.5}})
    with pytest.warns(UserWarning, match=r"evolution\.deviation = 0\.5 has no effect"):
        disco.Discovery(disco.make_rule("lpo"), {"a": TwoArms()}, disco.AgentSettings(), settings)


@pytest.mark.parametrize("name", ["minidisco", "ppo", "dpo", "grpo", "actor_critic", "q_lambda"])
def test_every_default_can_act(name, recwarn):
    stored = disco.load_rule(name)
    for env in ("catch", "gymnax/CartPole-v1", "gymnax/Freeway-MinAtar", "tools/x", "atari/pong"):
        disco.Agent(TwoArms(), stored.for_env(env).rule, stored.for_env(env).agent)
    assert not recwarn.list


def test_grpo_without_groups_advises_only_what_is_exported():
    batch = spell("T", "T")
    trainer = disco.Trainer(disco.make_rule("grpo"), {}, lambda p, *_: p, optax.sgd(1.0))
    with pytest.raises(disco.InputError, match=r"disco\.collect_groups") as raised:
        trainer.update(trainer.init({"logits": jnp.zeros((2, 2, 2))}), batch)
    assert "with_groups" not in str(raised.value)


DISCO = SMALL_DISCO | {"predictions": False, "aux_policy": False, "lifetime_network": False}


class LearnedReward(type(disco.make_rule("disco"))):
    """Pays a learned bonus for the second arm, and leaves the rest to the DiscoRL rule."""

    def init_params(self, key):
        return {"inner": super().init_params(key), "bonus": jnp.array(4.0)}

    def targets(self, params, state, rollout, outputs):
        reward = rollout.reward + params["bonus"] * rollout.action
        rollout = dataclasses.replace(rollout, reward=reward)
        return super().targets(params["inner"], state, rollout, outputs)


@pytest.mark.slow
def test_a_reward_that_a_wrapping_rule_adds_is_learned_from_and_gets_a_meta_gradient():
    plain = disco.make_rule("disco", DISCO)
    rule, settings = LearnedReward(plain.settings), GROUPS | {"group_size": None}
    params = jax.jit(rule.init_params)(KEY)

    def after_one_step(env, rule, params):
        agent = disco.Agent(env, rule, disco.AgentSettings.from_dict(settings))
        return jax.jit(lambda: agent.step(params, None, agent.init(None, KEY), KEY)[0].learner)()

    shaped = after_one_step(TwoArms(1.0), rule, params)
    assert_close(shaped.params, after_one_step(TwoArms(5.0), plain, params["inner"]).params)

    outer = {"trained": "bonus", "population": {"size": 1}}
    outer |= {"meta_gradient": {"rollouts": 1, "validation_length": 2, "critic": {"torso": ()}}}
    agent, outer = disco.AgentSettings.from_dict(settings), disco.DiscoverySettings.from_dict(outer)
    discovery = disco.Discovery(rule, {"arms": TwoArms(1.0)}, agent, outer)
    assert discovery.step(discovery.init(KEY, params))[1]["gradient_norm"] > 0
