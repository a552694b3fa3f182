"""Settings have one order in every command. Each is used and stored, or else refused."""

import json
from pathlib import Path

import jax
import pytest
import tiny
from hypothesis import given
from hypothesis import strategies as st

import disco
from disco.__main__ import main
from disco._src.core.settings import flatten, nested
from disco._src.envs.identity import env_identity
from disco._src.evaluation.evaluate import EvaluationRun
from disco._src.meta.run.discovery_run import DiscoveryRun
from disco._src.migrations.settings import _LATER_SETTINGS
from disco._src.runs.config import bundled_configs, load_config
from disco._src.runs.suite_file import read_suite
from disco._src.search.tuning import space as search_space
from disco._src.search.tuning.plan import TuningPlan, TuningSettings

pytestmark = pytest.mark.usefixtures("shared_runs")
SUITE = 'steps = 256\nepisodes = 4\ntrain = ["catch/3x3"]\nvalidation = ["catch/4x3"]\n'
SUITE += 'test = ["catch/5x3"]\n'
RATE = "agent.learning_rate"


@pytest.fixture(autouse=True)
def empty_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


class Mine(type(disco.make_rule("disco"))):
    pass


def plan(rules, envs, config=None, space=None, **settings):
    budget = TuningSettings.from_dict(settings)
    return TuningPlan(rules, envs, None, None, space or {}, budget, load_config(config), False)


def test_a_subclass_takes_every_rule_setting_of_the_config():
    plain = DiscoveryRun("minidisco").rule
    mine = DiscoveryRun("minidisco", {"rule.kind": "test_precedence:Mine"}).rule
    assert type(mine) is Mine
    assert mine.settings == plain.settings != type(plain.settings)()


def test_another_kind_takes_the_keys_that_it_has_and_names_the_rest(capsys):
    config = tiny.get_config() | {"rule": {"discount": 0.5, "num_bins": 11}}
    assert DiscoveryRun(config, {"rule.kind": "lpg"}).rule.settings.discount == 0.5
    assert "lpg has no rule.num_bins" in capsys.readouterr().err


@pytest.mark.parametrize("layers", range(8))
def test_flags_beat_the_config_and_that_beats_the_suite_and_the_rule(layers):
    in_suite, in_config, in_flags = (layers >> bit & 1 for bit in range(3))
    rule, agent = tiny.Reinforce(), disco.AgentSettings(learning_rate=0.1)
    stored = disco.StoredRule(tiny.RULE, rule, rule.init_params(None), agent)
    Path("s.toml").write_text(SUITE + f"{RATE} = 0.2" * in_suite)
    config, flags = {RATE: 0.3} if in_config else {}, {RATE: "0.4"} if in_flags else {}
    expected = 0.4 if in_flags else 0.3 if in_config else 0.2 if in_suite else 0.1

    evaluation = EvaluationRun(stored, "s.toml", config=config, overrides=flags)
    tuning = plan({"a": stored}, "s.toml", load_config(config, flags), {"agent.epochs": [1, 2]})
    scoring = tuning.evaluation(tuning.rules, tuning.scoring)
    jobs = [x.comparison.evaluators()[0][0] for x in (evaluation, scoring)]
    jobs += tuning.searches[0][1].jobs
    discovery = DiscoveryRun(config | {"init_rule": stored, "envs": "s.toml"}, flags)
    assert [x.agent.learning_rate for x in (*jobs, discovery.config)] == [expected] * 4
    again = DiscoveryRun(discovery.config.model_dump() | {"init_rule": stored})
    for run in (discovery, again):
        assert run._validators["catch/4x3"].hyperparameters[RATE] == expected


def test_a_suite_that_a_flag_names_replaces_only_the_limits_that_it_sets():
    Path("s.toml").write_text(SUITE.replace("episodes = 4", ""))
    config = {"rule": {"kind": tiny.RULE}, "validation": {"steps": 512, "episodes": 3}}
    validation = DiscoveryRun(config, {"envs": "s.toml"}).config.validation
    assert (validation.steps, validation.episodes) == (None, 3)


def test_a_name_of_ones_own_does_not_hide_a_test_split():
    Path("s.toml").write_text('test = ["catch/5x3"]')
    renamed = {"mine": "generated/test/bandit"}
    with pytest.raises(disco.InputError, match="generated/test/bandit is a test split"):
        plan("ppo", renamed)
    with pytest.raises(disco.InputError, match="generated/test/bandit is a test split"):
        plan("ppo", [disco.make_env("generated/test/bandit")])
    with pytest.raises(disco.InputError, match="generated/test/bandit is a test split"):
        DiscoveryRun(tiny.get_config() | {"envs": renamed})
    with pytest.raises(disco.InputError, match="catch/5x3 is in the test split"):
        disco.tune("ppo", {"mine": "catch/5x3"}, test_envs="s.toml")


def test_the_rule_that_lacks_a_key_is_named():
    with pytest.raises(disco.InputError, match=r"for q_lambda: unknown .*rule\.clip"):
        EvaluationRun(["ppo", "q_lambda"], "catch", overrides={"rule.clip": 0.1})


@pytest.mark.filterwarnings("ignore:.*has no effect")
@pytest.mark.parametrize(
    "command",
    [
        ["--rule=actor_critic", "--env=catch/3x3", "--steps=0", "--seeds=1"],
        [f"--config={tiny.__file__}", "--config.meta_steps=1", "--config.validation.envs=()"],
    ],
    ids=["evaluate", "meta_train"],
)
def test_a_sweep_keeps_a_control_in_which_a_setting_is_idle(command, monkeypatch):
    def run_here(jobs, slots):
        for job in jobs:
            if "--config.agent.fresh_share=1" in job.arguments:
                main(job.arguments)
            yield job

    monkeypatch.setattr("disco._src.search.sweeps.launchers.run_locally", run_here)
    swept = "--sweep=agent.fresh_share=1,0.5", "--config.agent.replay_capacity=64"
    main(["sweep", *command, *swept, "--workdir=w", "--writers=none"])
    assert json.loads(Path("w/sweep.json").read_text())["points"][0]["status"] == "finished"


def test_a_tuning_takes_an_environments_identity_once_and_before_any_trial(monkeypatch):
    taken = []

    def identity(env):
        taken.append(Path("w/tuning.json").exists())
        return env_identity(env)

    monkeypatch.setattr("disco._src.evaluation.comparison.env_identity", identity)
    small = {"trials": 1, "seeds": 1, "steps": 0, "workdir": "w", "writers": ()}
    assert disco.tune("actor_critic", "catch/3x3", test_envs="catch/4x3", **small).records
    assert taken == [False, False]


def test_the_winner_is_scored_with_the_settings_of_its_trials():
    Path("s.toml").write_text(SUITE + f"{RATE} = 0.0")
    flags = ["--rule=actor_critic", "--env=s.toml", f"--config.{RATE}=0.01", "--trials=1"]
    assert main(["tune", *flags, "--seeds=1", "--workdir=w", "--writers=none"]) == 0
    [search] = json.loads(Path("w/tuning.json").read_text())["searches"]
    [record] = json.loads(Path("w/results.json").read_text())
    assert search["fixed"]["catch/4x3"][RATE] == record["agent"]["learning_rate"] == 0.01
    tuned = search["fixed"]["catch/4x3"] | search["trials"][0]["values"]
    scored = flatten({"agent": record["agent"], "rule": record["rule_settings"]})
    assert scored.items() <= tuned.items()
    assert scored.keys() >= disco.AgentSettings.fields_by_key("agent.").keys()


def test_a_key_that_only_the_test_split_sets_is_not_searched():
    Path("s.toml").write_text(SUITE.replace('["catch/5x3"]', f'[{{env = "catch", {RATE} = 0}}]'))
    assert RATE not in plan("ppo", "s.toml").searches[0][0].space


def test_a_discovery_refuses_a_suite_that_asks_for_two_agents():
    games = (f'{{env = "catch/{n}x3", {RATE} = 0.{n}}}' for n in (3, 4))
    Path("s.toml").write_text(f"train = [{', '.join(games)}]")
    config = {"rule": {"kind": tiny.RULE}, "envs": "s.toml", "validation": {"envs": ()}}
    with pytest.raises(disco.InputError, match=f"choose one with --config.{RATE}"):
        DiscoveryRun(config)
    assert DiscoveryRun(config, {RATE: 0.5}).config.agent.learning_rate == 0.5


def test_every_setting_is_stored_even_at_its_default():
    run = DiscoveryRun(tiny.get_config() | {"rule": {"kind": "controller"}})
    wanted = type(run.config).fields_by_key() | run.rule.settings.fields_by_key("rule.")
    stored = flatten(run.config.model_dump())
    assert wanted.keys() - stored.keys() == {"rule", "earlier_stage", "evaluation_agent"}


def test_a_default_still_means_what_the_files_that_leave_it_out_meant():
    kinds = [disco.make_rule(kind).settings for kind in ("controller", "grpo")]
    defaults = {"agent": disco.AgentSettings().model_dump(), **disco.ScoringSettings().model_dump()}
    defaults["rule_settings"] = kinds[0].model_dump() | kinds[1].model_dump()
    assert _LATER_SETTINGS.items() <= flatten(defaults).items()


class Narrow(tiny.Reinforce):
    own = {"agent.epochs": "1, 2"}  # noqa: RUF012

    def search_space(self):
        return self.own


def test_a_rules_own_space_adds_to_the_learning_rate_unless_it_switches_that_off(monkeypatch):
    rules = {"a": disco.StoredRule("test_precedence:Narrow", Narrow(), {}, disco.AgentSettings())}
    assert list(plan(rules, "catch").searches[0][0].space) == [RATE, "agent.epochs"]
    monkeypatch.setattr(Narrow, "own", Narrow.own | {RATE: None})
    assert list(plan(rules, "catch").searches[0][0].space) == ["agent.epochs"]


TRAIN = ["--rule=ppo", "--env=catch"]
DISCOVER = ["meta_train", f"--config={tiny.__file__}"]


@pytest.mark.parametrize(
    ("command", "message"),
    [
        (["evaluate", *TRAIN, "--config.agent.replay_capacity=99"], "none is replayed"),
        (["evaluate", *TRAIN, "--config.agent.network.initial_std=2"], "not real-valued"),
        (["tune", *TRAIN, "--config.agent.network.dueling=0.5"], "no per-action head"),
        (["tune", *TRAIN, "--space=agent.replay_capacity=99,999"], "cannot search agent.replay"),
        (["analyze", *TRAIN, "--config.agent.replay_capacity=99"], "none is replayed"),
        (["sweep", *TRAIN, "--sweep=agent.replay_capacity=98,99"], "none is replayed"),
        ([*DISCOVER, "--config.evolution.deviation=1"], "estimator is not evolution"),
        (
            [*DISCOVER, "--config.estimator=evolution", "--config.meta_gradient.rollouts=9"],
            "estimator is evolution",
        ),
        (["meta_train", "--config=idle.json"], "estimator is not evolution"),
        (["meta_train", "--config=idle.json", "--config.seed=1"], "estimator is not evolution"),
        ([*DISCOVER, "--config.envs=graded/test"], "take graded/validation"),
        ([*DISCOVER, "--config.validation.envs=generated/test"], "is a test split"),
        ([*DISCOVER, "--config.envs=catch", "--config.envs=catch/3x3"], "=catch,catch/3x3"),
        (["evaluate", "--rule=ppo", "--env=catch:rows=3,rows=4"], "gives rows twice"),
        (["tune", *TRAIN, "--seconds=9", "--trials_at_once=1000000"], "at most 1,024"),
        (["evaluate", "--rule=~typo/rule.npz", "--env=catch"], "no user's home directory"),
        (["evaluate", "--rule=ppo", "--env=~typo/s.toml"], "no user's home directory"),
        (["evaluate", "--rule=ppo", "--env=~typo/e.py:E"], "no user's home directory"),
        (["meta_train", "--config=~typo/c.py"], "no user's home directory"),
        (["meta_train", "--flagfile=~typo/flags"], "no user's home directory"),
        (["evaluate", "--rule=ppo", "--env=long.toml"], "long.toml is not valid TOML"),
        (["meta_train", "--config=long.json"], "long.json is not valid JSON"),
        (["evaluate", *TRAIN, f"--steps={'9' * 5000}"], "--steps"),
        (["evaluate", *TRAIN, f"--steps=0x{'f' * 5000}"], "--steps"),
        (["evaluate", "--rule=ppo", "--env=hex.toml"], "steps"),
    ],
    ids=lambda x: " ".join(x)[-50:] if isinstance(x, list) else "",
)
def test_what_cannot_be_used_is_refused_before_anything_is_written(command, message, capsys):
    Path("idle.json").write_text(json.dumps(tiny.get_config() | {"evolution": {"deviation": 1}}))
    Path("long.toml").write_text(f"steps = {'9' * 5000}")
    Path("hex.toml").write_text(f"steps = 0x{'f' * 5000}")
    Path("long.json").write_text(f'{{"seed": {"9" * 5000}}}')
    assert main([*command, "--workdir=w"]) == 2
    said = capsys.readouterr().err
    assert message in said
    assert len(said) < 500
    assert not Path("w").exists()


@pytest.mark.filterwarnings("ignore:.*has no effect")
def test_a_setting_is_taken_if_it_acts_anywhere_or_a_flag_has_switched_it_off():
    EvaluationRun(["ppo", "minidisco"], "catch", overrides={"agent.network.dueling": 0.5})
    plan("ppo", "catch", space={"agent.replay_capacity": [99, 999], "agent.fresh_share": [0.5, 1]})
    run = DiscoveryRun(tiny.get_config(), {"agent.fresh_share": 1})
    assert DiscoveryRun(run.config.model_dump()).config == run.config


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", sorted(bundled_configs().keys() - {"shell", "sums", "finetune", "paper"})
)
def test_no_bundled_discovery_holds_a_setting_that_cannot_act(name):
    if "meta_steps" in load_config(name):
        assert jax.tree.leaves(DiscoveryRun(name).discovery.state_shapes().rule_params)
    else:
        assert EvaluationRun("grpo", "tools/find_word", config=name).comparison.num_runs


def test_a_round_draws_no_more_trials_than_the_budget(monkeypatch):
    search, contender = plan("ppo", "catch", trials=2, trials_at_once=10**6).searches[0]

    def suggest(space, tried, count, seed):
        assert count == 2
        return search_space.suggest(space, tried, count, seed)

    monkeypatch.setattr("disco._src.search.tuning.search.suggest", suggest)
    assert list(contender.waiting(search)) == [0, 1]


def test_a_suite_may_lie_in_a_folder_with_an_equals_sign_and_quote_its_keys():
    Path("lr=0.1").mkdir()
    Path("lr=0.1/e.py").write_text("import disco\ndef make(): return disco.make_env('catch')")
    Path("lr=0.1/s.toml").write_text(f'"{RATE}" = 0.25\ntest = ["e.py:make"]')
    [(job, _)] = EvaluationRun("ppo", "lr=0.1/s.toml").comparison.evaluators()
    assert (job.env_name, job.agent.learning_rate) == ("lr=0.1/e.py:make", 0.25)
    with pytest.raises(disco.InputError, match=r"'network\.torso' is one key here"):
        disco.AgentSettings.from_dict({"network.torso": 3})


def test_a_suite_parses_each_name_a_bounded_number_of_times(monkeypatch):
    from disco._src.envs import names

    calls, parse = [], names.parse_options
    monkeypatch.setattr(names, "parse_options", lambda text: calls.append(text) or parse(text))
    entries = [f'"gymnax/CartPole-v1:gravity={n}"' for n in range(200)]
    halves = ", ".join(entries[:100]), ", ".join(entries[100:])
    Path("s.toml").write_text("train = [{}]\ntest = [{}]".format(*halves))
    assert len(read_suite("s.toml").splits["test"]) == 100
    assert len(calls) <= 4 * len(entries)


@given(st.dictionaries(st.from_regex(r"[ab]\.[ab]\.[ab]", fullmatch=True), st.integers()))
def test_nesting_undoes_flattening(values):
    assert flatten(nested(values)) == values
