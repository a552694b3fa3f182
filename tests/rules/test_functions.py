"""A function under `loss_for` is a rule, on the agent and the search space of its base."""

import dataclasses
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from builders import KEY, assert_close, random_outputs, randomized, spell, taken_heads
from hypothesis import given, settings
from hypothesis import strategies as st

import disco
from disco.__main__ import main
from disco._src.core.identity import program_digest
from disco._src.evaluation.evaluate import EvaluationRun
from disco._src.maths.groups import with_groups
from disco._src.meta.run.discovery_run import DiscoveryRun
from disco._src.rules import loss_inputs
from disco._src.rules.table import BASELINES
from disco._src.runs.objects import as_stored_rule
from disco._src.search.tuning.tuning_file import read_searches

SOURCE = """
import jax.numpy as jnp
import disco

FACTOR = 0.5

@disco.loss_for("ppo", pull="0..2")
def mine(ratio, advantage, entropy, value, value_target, clip, entropy_cost, value_cost, pull=0.0):
    gain = jnp.minimum(ratio * advantage, jnp.clip(ratio, 1 - clip, 1 + clip) * advantage)
    penalty = pull * (ratio - 1) ** 2 - entropy_cost * entropy
    return penalty - gain + value_cost * FACTOR * (value - value_target) ** 2

def plain(ratio):
    return ratio
"""
MINE = "mine.py:mine"
ATARI, ROBOT = "atari/Pong", "gymnasium/Hopper-v5"
SMALL = {"network.torso": (8,), "num_envs": 4, "rollout_length": 8, "epochs": 2, "minibatches": 2}
SMALL = {f"agent.{key}": x for key, x in SMALL.items()}
RNG = np.random.default_rng(0)
BATCH = with_groups(randomized(spell("..T_", ".T__", "...T", "T___"), RNG), np.array([0, 0, 1, 1]))
BATCH = dataclasses.replace(BATCH, observation=RNG.normal(size=(5, 4, 3)).astype(np.float32))


@pytest.fixture(autouse=True)
def own_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("mine.py").write_text(SOURCE)


def loss_of(rule, params):
    """[T, B] on BATCH, and the gradient of its sum over real steps."""
    outputs = random_outputs(rule, BATCH, np.random.default_rng(1))

    def total(heads):
        targets, _ = rule.targets(params, rule.init_state(), BATCH, outputs)
        loss = rule.loss(params, targets, BATCH, heads) * BATCH.valid
        return loss.sum(), loss

    return jax.jit(jax.grad(total, has_aux=True))(taken_heads(rule, BATCH, outputs.online))


def actor_critic(log_prob, advantage, entropy, value, value_target, entropy_cost, value_cost):
    of_value = value_cost * 0.5 * (value - value_target) ** 2
    return of_value - advantage * log_prob - entropy_cost * entropy


def q_lambda(value, value_target):
    return 0.5 * (value - value_target) ** 2


def grpo(log_ratio, advantage, policy, step_weight, clip, entropy_cost):
    ratio = jnp.exp(log_ratio)
    gain = jnp.minimum(ratio * advantage, jnp.clip(ratio, 1 - clip, 1 + clip) * advantage)
    return -step_weight * (gain + entropy_cost * policy.entropy())


def ppo_rnd(base_loss, novelty_value, novelty_value_target, heads, targets):
    mine = (novelty_value - novelty_value_target) ** 2
    return base_loss + mine - (heads["novelty_value"] - targets.novelty_value) ** 2


@pytest.mark.parametrize("function", [actor_critic, q_lambda, grpo, ppo_rnd])
def test_a_restated_loss_has_its_bases_values_and_gradient(function):
    stored = as_stored_rule(disco.loss_for(function.__name__)(function), False)
    base = disco.load_rule(function.__name__)
    assert_close(loss_of(stored.rule, stored.params), loss_of(base.rule, {}))


def test_ppo_restated_gives_ppos_results_and_an_edit_never_returns_them():
    options = {"steps": 2048, "seeds": 2, "overrides": SMALL, "workdir": "run", "writers": "none"}
    records = disco.evaluate([MINE, "ppo"], "catch/4x3", **options).records
    mine, ppo = ([x for x in records if x["rule"] == name] for name in (MINE, "ppo"))
    assert [x["score"] for x in mine] == [x["score"] for x in ppo]
    assert [x["curve_returns"] for x in mine] == [x["curve_returns"] for x in ppo]
    assert mine[0]["score"] != mine[1]["score"]

    for edit in [("- gain", "+ gain"), ("FACTOR = 0.5", "FACTOR = 5"), ("pull=0.0", "pull=1.0")]:
        Path("mine.py").write_text(SOURCE.replace(*edit))
        with pytest.raises(disco.InputError, match="another --workdir"):
            disco.evaluate(MINE, "catch/4x3", **options)


def test_live_functions_that_differ_only_in_what_they_close_over_have_different_names():
    def made(weight):
        return disco.loss_for("ppo")(lambda base_loss: weight * base_loss)

    kinds = [as_stored_rule(made(weight), False).kind for weight in (1.0, 2.0, 1.0)]
    assert kinds[0] == kinds[2] != kinds[1]


@pytest.mark.parametrize(
    "env", ["catch", "gymnax/Breakout-MinAtar", "motion/validation:continuous=True"]
)
def test_it_has_the_agent_and_the_settings_of_its_base_on_every_suite(env):
    mine, ppo = EvaluationRun([MINE, "ppo"], env).jobs
    assert mine.agent == ppo.agent
    assert dict(mine.rule.settings) == dict(ppo.rule.settings) | {"pull": 0.0}
    assert mine.notes["seen"] == ppo.notes["seen"]


def test_a_default_of_the_functions_own_beats_the_bases_on_every_suite():
    rule = disco.loss_for("ppo")(lambda base_loss, entropy_cost=0.3: base_loss)
    on_robots = as_stored_rule(rule, False).for_env(ROBOT).rule.settings
    assert (on_robots.entropy_cost, on_robots.trace_decay) == (0.3, 0.95)
    assert disco.load_rule("ppo").for_env(ROBOT).rule.settings.entropy_cost == 0


def test_the_search_space_is_the_bases_with_its_numbers_and_without_what_it_leaves_unread():
    @disco.loss_for("ppo", mix="logit 0.1..0.9", held=None, value_cost=None)
    def loss(value, value_cost, up=2, down=-1.0, mix=0.5, held=1.0, terms: int = 2, on=True):
        return value

    expected = dict(disco.make_rule("ppo").search_space())
    for key in ("rule.clip", "rule.entropy_cost", "rule.value_cost"):
        del expected[key]
    expected |= {"rule.up": "log 0.5..8", "rule.down": "-4..-0.25", "rule.mix": "logit 0.1..0.9"}
    assert loss().search_space() == expected
    assert set(loss().init_params(KEY)["numbers"]) == {"up", "down", "mix"}
    assert [type(getattr(loss().settings, x)) for x in ("up", "terms", "on")] == [float, int, bool]
    with pytest.raises(disco.InputError, match=r"rule.clip = 0.1 has no effect.*does not take it"):
        disco.evaluate(loss, "catch", overrides={"rule.clip": 0.1})
    with pytest.raises(disco.InputError, match=r"did you mean 'rule.down'"):
        disco.evaluate(loss, "catch", overrides={"rule.dwn": 0.1})


@pytest.mark.parametrize("name", BASELINES)
def test_the_settings_that_count_as_unread_are_those_that_only_the_bases_loss_reads(name):
    def without_loss(changes):
        rule = disco.make_rule(name, changes)
        outputs = random_outputs(rule, BATCH, np.random.default_rng(1))

        def traced(logits):
            online = outputs.online | {"logits": logits}
            seen = dataclasses.replace(outputs, online=online)
            return rule.targets({}, rule.init_state(), BATCH, seen), rule.behaviour(
                logits[0], None, logits.sum()
            )

        return program_digest(traced, outputs.online["logits"]), rule.target_decay

    base = {"kl_cost": 0.1} if "kl_cost" in dict(disco.make_rule(name).settings) else {}
    values = {k: x for k, x in disco.make_rule(name, base).settings if isinstance(x, float)}
    usual = without_loss(base)
    unread = {k for k, x in values.items() if without_loss(base | {k: x * 0.9}) == usual}
    assert unread - {"kl_cost"} == loss_inputs.unread_settings(values.keys(), {"targets"})


@disco.loss_for("ppo", linear="-1..3", bounded="log 0.5..2")
def scales(base_loss, discount, free=1.5, linear=1.0, bounded=1.0):
    return base_loss


@settings(max_examples=20)
@given(st.floats(-4, 4, width=32))
def test_evolution_moves_each_number_along_its_scale_and_within_a_given_range(shift):
    rule = scales()
    found = rule.numbers(jax.tree.map(lambda x: x + shift, rule.init_params(KEY)))
    odds = 99 * np.exp(shift)
    expected = {
        "discount": odds / (1 + odds),
        "free": 1.5 * np.exp(shift),
        "linear": np.clip(1 + 4 * shift / np.log(16), -1, 3),  # As wide as a default range.
        "bounded": np.clip(np.exp(shift), 0.5, 2),
    }
    assert_close(found, expected, 1e-4)


def test_an_evolved_setting_of_the_base_acts_in_its_targets_too():
    params = scales().init_params(KEY)
    params["numbers"]["discount"] = jnp.log(1 / 99)  # Even odds.
    assert_close(loss_of(scales(), params), loss_of(disco.make_rule("ppo", {"discount": 0.5}), {}))


def test_tune_searches_its_numbers_and_the_winner_opens_again():
    options = {"steps": 64, "seeds": 1, "test_seeds": 0, "overrides": SMALL, "writers": "none"}
    disco.tune(MINE, "catch/4x3", trials=3, workdir="tuned", **options)
    [search] = read_searches(Path("tuned"))
    assert len({trial.values["rule.pull"] for trial in search.trials}) == 3
    winner = disco.load_rule("tuned/mine.npz", allow_import=True)
    assert winner.rule.settings.pull == search.trials[search.best].values["rule.pull"]


@pytest.mark.slow
def test_meta_train_evolves_a_number_toward_the_better_and_the_file_opens_again():
    """At `sign` 0 the agent learns nothing, and below it learns to lose."""
    Path("signed.py").write_text(
        "import disco\n"
        "@disco.loss_for('ppo', sign='-1..1')\n"
        "def signed(ratio, advantage, value, value_target, sign=0.0):\n"
        "    return (value - value_target) ** 2 - sign * ratio * advantage\n"
    )
    small = SMALL | {"agent.learning_rate": 0.02, "meta_steps": 4, "envs": "catch/3x3"}
    small |= {"population.size": 4, "population.lifetimes": 2048, "validation.envs": ()}
    flags = [f"--config.{key}={x}" for key, x in small.items()]
    chosen = "--config=own_loss", "--config.rule.kind=signed.py:signed", "--workdir=run"
    assert main(["meta_train", *chosen, *flags]) == 0
    with pytest.raises(disco.InputError, match="--allow_import"):
        disco.load_rule("run/rule.npz")
    evolved = disco.load_rule("run/rule.npz", allow_import=True)
    assert evolved.rule.numbers(evolved.params)["sign"] > 0.1
    assert main(["meta_train", "--config=run/config.json", "--workdir=run"]) == 0
    rule = "--rule=run/rule.npz", "--allow_import", "--env=catch/3x3", "--steps=2048", "--seeds=1"
    assert main(["evaluate", *rule, "--workdir=scored"]) == 0

    Path("signed.py").write_text(Path("signed.py").read_text().replace("- sign", "+ sign"))
    assert main(["meta_train", *chosen, *flags]) == 2
    assert main(["evaluate", *rule, "--workdir=scored"]) == 2


BOX = "motion/train:continuous=True"


@pytest.mark.parametrize(
    ("config", "key", "env"),
    [
        ("quickstart", "rule.kind", "catch"),
        ("own_loss", "init_rule", "catch"),
        ({}, "rule.kind", BOX),
        ({}, "init_rule", BOX),
    ],
)
def test_a_discovery_trains_the_bases_agent_and_its_file_keeps_that_of_every_suite(
    config, key, env
):
    chosen = {key: MINE, "envs": env, "validation.envs": (), "agent.epochs": 3, "rule.clip": 0.3}
    run = DiscoveryRun(config, chosen)
    ppo = disco.load_rule("ppo").updated({"clip": 0.3}, {"epochs": 3})

    def settings_of(stored):
        return stored.agent, dict(stored.rule.settings) | {"pull": 0.0}

    assert (run.config.agent, dict(run.rule.settings)) == settings_of(
        ppo.for_env(env, disco.make_env(env))
    )
    for again in (run, DiscoveryRun(run.config.model_dump())):
        disco.save_rule("rule.npz", again.stored(again.rule.init_params(KEY), 0))
        stored = disco.load_rule("rule.npz", allow_import=True)
        assert stored.has_seen("gymnax/CartPole-v1") == "tuning"
        for suite in ("catch", ATARI, ROBOT, "gymnax/Breakout-MinAtar"):
            assert settings_of(stored.for_env(suite)) == settings_of(ppo.for_env(suite))


class Declaring(disco.Rule):
    def heads(self, num_actions):
        return {}

    def targets(self, params, state, rollout, outputs):
        return None, state

    def loss(self, params, targets, rollout, heads):
        return heads["logits"][..., 0]


def declaring(agent, **members):
    return type("Declared", (Declaring,), {"default_agent": agent, **members})


def test_a_class_declares_its_agent():
    def agent(declared, suite="catch"):
        return as_stored_rule(declaring(declared), False).for_env(suite).agent

    assert agent(None) == disco.load_rule("actor_critic").agent
    assert agent("ppo", ATARI) == disco.load_rule("ppo").for_env(ATARI).agent != agent("ppo")
    assert agent("minidisco2") == disco.load_rule("minidisco2").agent
    wanted = disco.AgentSettings(epochs=7)
    assert agent({"epochs": 7}) == agent(wanted) == wanted
    learned = declaring({"epochs": 7}, init_params=lambda self, key: {"w": jnp.zeros(2)})
    config = {"rule": learned, "envs": "catch", "validation.envs": (), "agent.num_envs": 4}
    assert DiscoveryRun(config).config.agent == wanted.updated({"num_envs": 4})
    for declared, message in [
        ("pop", "rule in Declared.default_agent 'pop'"),
        ({"epoch": 7}, "did you mean 'Declared.default_agent.epochs'"),
        (7, "a rule's name, AgentSettings or a dictionary"),
    ]:
        with pytest.raises(disco.InputError, match=message):
            agent(declared)


@pytest.mark.parametrize(
    ("base", "ranges", "function", "message"),
    [
        ("minidisco2", {}, lambda base_loss: 0, "has meta-parameters.*take ppo, ppo_rnd"),
        ("lpo", {}, lambda base_loss: 0, "has meta-parameters"),
        ("pppo", {}, lambda base_loss: 0, "did you mean 'ppo'"),
        (q_lambda, {}, None, re.escape('write @disco.loss_for("ppo")')),
        ("ppo", {}, Declaring, "takes a function"),
        ("ppo", {}, lambda value, advantages: 0, "did you mean 'advantage'"),
        ("ppo", {}, lambda value, beta: 0, "'beta'.*your own numbers need defaults"),
        ("grpo", {}, lambda value: 0, "grpo has no input 'value', and has ratio"),
        ("ppo", {}, lambda ratio, advantage: 0, "the whole loss.*unless that trains value"),
        ("ppo", {}, lambda value, **rest: 0, "passed by its name"),
        ("ppo", {}, lambda value, w=(1, 2): 0, "must be a number"),
        ("ppo", {}, lambda value, w=np.inf: 0, "w = inf"),
        ("ppo", {}, lambda value, kind=1.0: 0, "cannot be called 'kind'"),
        ("ppo", {}, lambda value, clip=-1: 0, "clip = -1.0: should be greater than 0"),
        ("ppo", {}, lambda value, w=0: 0, "w is 0, so give loss_for its range"),
        ("ppo", {"bta": "0..1"}, lambda value, beta=1: 0, "number 'bta'; did you mean 'beta'"),
        ("ppo", {"w": (0, 1)}, lambda value, w=1: 0, "write it as 0.5..1"),
        ("ppo", {"w": "log 1..2"}, lambda value, w=-1: 0, "cannot hold the default"),
        ("ppo", {"discount": "0.5..2"}, lambda value, discount: 0, "less than or equal to 1"),
    ],
)
def test_a_mistake_in_the_definition_is_refused_at_once(base, ranges, function, message):
    with pytest.raises(disco.InputError, match=message):
        disco.loss_for(base, **ranges)(function)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda value: value.mean(), r"one float for each step.*\[4, 4\], and gave float32\[\]"),
        (lambda heads: heads["logits"], r"gave float32\[4, 4, 2\]"),
        (lambda value: None, "gave None"),
        (lambda value: (value, value), "one float for each step"),
        (lambda value: value > 0, "gave bool"),
        (lambda value, w=1: value if w > 0 else -value, "failed: TracerBoolConversionError"),
    ],
)
def test_a_mistake_in_the_body_is_refused_when_it_is_traced(function, message):
    rule = disco.loss_for("ppo")(function)()
    with pytest.raises(disco.InputError, match=message):
        loss_of(rule, rule.init_params(KEY))


@pytest.mark.parametrize("rule", ["mine.py:plain", q_lambda])
def test_a_function_that_names_no_base_is_told_how_to(rule):
    with pytest.raises(disco.InputError, match=r"put @disco.loss_for"):
        disco.evaluate(rule, "catch")
