"""A setting is called idle where the compiled program does not depend on it, and only there."""

import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from builders import KEY, SMALL_DISCO, assert_close

import disco
from disco._src.agents.idle import idle_settings
from disco._src.core.settings import merge
from disco._src.runs.config import load_config

pytestmark = pytest.mark.filterwarnings("ignore:.*has no effect")


class Blank(disco.Environment):
    num_actions = 2

    def __init__(self, shape=(3,), action_space=None):
        self.shape, self.action_space = shape, action_space

    def reset(self, task, key):
        return 0, jax.random.normal(key, self.shape)

    def step(self, task, state, action, key):
        return disco.Step(state, jax.random.normal(key, self.shape), jnp.sum(action) * 1.0, False)


class Torso(hk.Module):
    def __call__(self, observation):
        return hk.Linear(3)(observation)


VECTOR, GRID, BOX = Blank(), Blank((5, 5)), Blank(action_space=disco.Box([-1], [1]))
NET = "agent.network."
BASE = {"agent": {"network": {"torso": (3,)}, "num_envs": 2, "rollout_length": 2}}
FEW = {f"rule.{key}": x for key, x in SMALL_DISCO.items()}


def built(kind, env, values):
    config = merge(BASE, load_config(values))
    rule = disco.make_rule(kind, config.get("rule", {}))
    return env, rule, disco.AgentSettings.from_dict(config["agent"])


def stepper(env, rule, settings):
    """From the rule's parameters to the agent's, after one rollout."""
    agent = disco.Agent(env, rule, settings)
    return jax.jit(
        lambda x: agent.step(x, None, agent.init(None, KEY), KEY)[0].learner.params.vector
    )


def program(env, rule, settings):
    return stepper(env, rule, settings).lower(jax.eval_shape(rule.init_params, KEY)).as_text()


@pytest.mark.parametrize(
    ("kind", "env", "others", "key", "value", "is_idle"),
    [
        ("ppo", VECTOR, {}, NET + "image_encoder", "conv", True),
        ("ppo", GRID, {}, NET + "image_encoder", "conv", False),
        ("ppo", GRID, {}, NET + "channels", (2,), True),
        ("ppo", VECTOR, {NET + "module": Torso}, NET + "torso", (9,), True),
        ("ppo", VECTOR, {NET + "module": Torso}, NET + "layer_norm", True, True),
        ("ppo", VECTOR, {NET + "memory_size": 2}, NET + "separate_policy", True, True),
        ("ppo", VECTOR, {NET + "activate_torso": False}, NET + "activation", "tanh", True),
        ("ppo", VECTOR, {}, NET + "initial_std", 0.1, True),
        ("ppo", BOX, {}, NET + "initial_std", 0.1, False),
        ("q_lambda", VECTOR, {}, "rule.initial_epsilon", 0.5, False),
        ("controller", VECTOR, {}, "agent.candidates", 3, True),
        (
            "disco_controller",
            VECTOR,
            {"rule.trajectory_network": False},
            "rule.precision",
            "bfloat16",
            True,
        ),
        ("controller", BOX, {}, NET + "dueling", 0.5, True),
        ("control", VECTOR, FEW, "rule.q_weight", 0.1, True),
        ("lpg", VECTOR, {}, "rule.output_penalty", 0.5, True),
    ],
)
def test_a_setting_is_idle_if_the_program_is_the_same(kind, env, others, key, value, is_idle):
    changed = built(kind, env, others | {key: value})
    assert (key in idle_settings(*changed)) == is_idle
    assert (program(*changed) == program(*built(kind, env, others))) == is_idle


@pytest.mark.parametrize("epochs", [1, 3])
def test_a_clip_acts_only_from_the_second_step_on_a_batch(epochs):
    others = {"agent.epochs": epochs, "agent.learning_rate": 0.1}
    changed = built("ppo", VECTOR, others | {"rule.clip": 0.001})
    gap = stepper(*changed)({}) - stepper(*built("ppo", VECTOR, others))({})
    assert ("rule.clip" in idle_settings(*changed)) == (np.abs(gap).max() < 1e-6) == (epochs == 1)


def test_a_first_deviation_under_the_floor_is_named():
    env, rule, settings = built("controller", BOX, {NET + "initial_std": 0.1})
    network = disco.Agent(env, rule, settings).network
    x = jnp.zeros((1, 3))
    logits, _ = jax.jit(lambda: network.policy(network.init(KEY, x), x, jnp.ones(1, bool), None))()
    assert_close(np.exp(logits[0, 1]), 0.2)
    assert "min_std is 0.2" in idle_settings(env, rule, settings)[NET + "initial_std"]


def test_discovery_reads_its_own_settings_and_keeps_its_agent_for_other_environments():
    values = {"rule.output_penalty": 0.5, NET + "image_encoder": "conv"}
    assert idle_settings(*built("lpg", VECTOR, values)).keys() == values.keys()
    assert not idle_settings(*built("lpg", VECTOR, values), discovering=True)


@pytest.mark.parametrize("name", ["minidisco2", "control2", "minidisco", "control", "ppo"])
def test_what_a_shipped_rule_brings_is_never_warned_of(name, recwarn):
    for env in (VECTOR, GRID, BOX):
        stored = disco.load_rule(name).for_env("mine", env)
        disco.Agent(env, stored.rule, stored.agent)
    assert not recwarn.list


def test_a_head_cannot_take_the_policys_name():
    class Clash(type(disco.make_rule("ppo"))):
        def heads(self, num_actions):
            return {"value": disco.Head(), "logits": disco.Head((num_actions,))}

    with pytest.raises(disco.InputError, match="the policy's own name"):
        disco.Agent(VECTOR, Clash(), disco.AgentSettings())
