"""Searches find what was planted, spend equal budgets, resume, and keep their seeds apart."""

import json
import math
import shutil
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import disco
from disco.__main__ import main
from disco._src.core.errors import InputWarning
from disco._src.evaluation import comparison
from disco._src.evaluation.results import read_results
from disco._src.maths import categorical
from disco._src.maths.ranges import Range
from disco._src.rules.table import KINDS
from disco._src.search.tuning.contenders import known_keys, with_values
from disco._src.search.tuning.plan import file_names
from disco._src.search.tuning.search import Search, Trial, TrialRun, merits
from disco._src.search.tuning.space import Choices, importances, parse_dimension, suggest
from disco._src.search.tuning.tables import sensitivity_rows
from disco._src.search.tuning.tuning_file import read_searches

pytestmark = pytest.mark.usefixtures("shared_runs")


class Dial(disco.Environment):
    """Episodes of 200 steps, which pay best if action 1 is taken `best` of the time."""

    num_actions = 2

    def __init__(self, best=0.7):
        self.best = best

    def reset(self, task, key):
        return jnp.zeros(2), jnp.ones(1)

    def step(self, task, state, action, key):
        state += jnp.array([1, action])
        over = state[0] == 200
        return disco.Step(state, jnp.ones(1), -1.0 * over * abs(state[1] / 200 - self.best), over)


class AimSettings(disco.Settings):
    chance: float = 0.05
    decoy: float = 0.5


class Aim(disco.Rule):
    """Teaches the policy to take action 1 with a set chance, whatever the rewards."""

    settings_type = AimSettings
    traced_settings = True

    def search_space(self):
        return {"rule.chance": "0..1", "rule.decoy": "log 0.01..1"}

    def heads(self, num_actions):
        return {}

    def targets(self, params, state, rollout, outputs):
        return None, state

    def loss(self, params, targets, rollout, heads):
        wanted = jnp.array([1 - self.settings.chance, self.settings.chance])
        return -categorical.log_probs(heads["logits"]) @ wanted


AIM, DIAL = f"{__file__}:Aim", f"{__file__}:Dial"
AGENT = {"network": {"torso": ()}, "num_envs": 1, "rollout_length": 4, "learning_rate": 0.2}
SMALL = {"config": {"agent": AGENT, "episodes": 8}, "steps": 200, "writers": ()}


def tune(workdir=None, rules=AIM, envs=DIAL, **options):
    return disco.tune(rules, envs, workdir=workdir, **SMALL | {"seeds": 1} | options)


def outcomes(search):
    return [(x.values, [run.score for run in x.runs]) for x in search.trials]


@pytest.fixture(scope="module")
def planted(tmp_path_factory):
    directory = tmp_path_factory.mktemp("planted")
    return directory, tune(directory, trials=32, test_seeds=3)


def test_it_finds_the_planted_value_and_tells_it_from_the_decoy(planted):
    _, result = planted
    assert result.rules["Aim"].rule.settings.chance == pytest.approx(0.7, abs=0.04)
    [search] = result.searches
    assert search.trials[0].values == {"rule.chance": 0.05, "rule.decoy": 0.5}
    misses = [abs(trial.values["rule.chance"] - 0.7) for trial in search.trials]
    assert np.median(misses[16:]) < 0.15  # Random draws would miss by 0.25.
    tried = list(zip((x.values for x in search.trials), search.merits(search.trials), strict=True))
    assert importances(search.space, tried)["rule.chance"] > 0.6


def test_the_reported_scores_are_the_saved_rules_on_seeds_that_no_trial_had(planted):
    directory, result = planted
    records = read_results(directory)
    assert [(x["rule"], x["seed"], x["seen"]) for x in records] == [
        ("Aim", seed, "tuning") for seed in range(3)
    ]
    assert not {run.seed for x in result.searches[0].trials for run in x.runs} & {0, 1, 2}
    again = disco.evaluate(
        directory / "Aim.npz", DIAL, steps=200, seeds=3, config={"episodes": 8}, allow_import=True
    )
    assert [x["score"] for x in again.records] == [x["score"] for x in records]


def test_a_stopped_and_a_lengthened_search_end_as_one_that_ran_through(
    planted, tmp_path, monkeypatch
):
    as_record, calls = comparison.as_record, iter(range(99))

    def stop_at_the_third(*arguments):
        if next(calls) >= 2:
            raise KeyboardInterrupt
        return as_record(*arguments)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(comparison, "as_record", stop_at_the_third)
        tune(tmp_path, trials=6)
    assert not (tmp_path / "Aim.npz").exists()
    first = tune(tmp_path, trials=1, test_seeds=3)
    longer = tune(tmp_path, trials=32, test_seeds=3)
    assert outcomes(longer.searches[0]) == outcomes(planted[1].searches[0])
    assert first.records[0]["score"] < -0.5  # The defaults' scores have made way for the winner's.
    assert [x["score"] for x in read_results(tmp_path)] == [x["score"] for x in planted[1].records]


def test_each_environment_can_have_its_own_setting(tmp_path):
    envs = [f"{DIAL}:best=0.2", f"{DIAL}:best=0.8"]
    space = {"rule.chance": [0.2, 0.8], "Aim:rule.decoy": None}
    tune(tmp_path, envs=envs, per_env=True, trials=8, space=space, test_seeds=0)
    saved = disco.load_rule(tmp_path / "Aim.npz", allow_import=True)
    names = [*envs, "elsewhere/test_tune.py:Dial: best = 0.8"]
    assert [saved.for_env(x).rule.settings.chance for x in names] == [0.2, 0.8, 0.8]
    with pytest.warns(InputWarning, match="is untuned on"):
        assert saved.for_env(DIAL).rule.settings.chance == 0.05
    for search in read_searches(tmp_path):
        assert {trial.values["rule.chance"] for trial in search.trials} == {0.2, 0.8}
        assert sum(trial.seconds > 0 for trial in search.trials) == 2  # The others repeat them.
    assert not (tmp_path / "results.json").exists()


def test_the_command_spends_seconds_scores_elsewhere_and_is_reported(tmp_path, capsys):
    flags = [f"--rule={AIM}", f"--env={DIAL}", f"--test_env={DIAL}:best=0.6", "--steps=200"]
    flags += ["--seeds=1", "--seconds=1e-9", "--config.episodes=8", f"--workdir={tmp_path}"]
    flags += [f"--config.agent.{key}={value}" for key, value in AGENT.items()]
    assert main(["tune", *flags, "--space=rule.decoy=off", "--space=rule.chance=0.5,0.6"]) == 0
    [search] = read_searches(tmp_path)
    assert (len(search.trials), len(search.counted), list(search.space)) == (4, 1, ["rule.chance"])
    assert [(x["env"], x["rule"]) for x in read_results(tmp_path)] == [(f"{DIAL}:best=0.6", "Aim")]
    assert "merit of the first trial" in capsys.readouterr().out
    assert main(["report", str(tmp_path), f"--output={tmp_path / 'report.html'}"]) == 0
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert all(title in page for title in ("Tuning", "Sensitivity", "Areas and seconds"))


def test_the_figures_hold_every_trial(planted):
    _, result = planted
    merit = result.searches[0].merits(result.searches[0].trials)
    [line] = result.figure().axes[0].lines
    assert list(line.get_ydata()) == [max(merit[: n + 1]) for n in range(32)]
    chance, decoy = result.figure("sensitivity").axes
    assert [line.get_ydata()[0] for line in chance.lines] == list(merit)
    assert decoy.get_xscale() == "log"


def test_a_trial_whose_values_do_not_go_together_fails_alone():
    space = {"agent.minibatches": [1, 99], "rule.chance": None, "rule.decoy": None}
    with pytest.warns(InputWarning, match="counts as failed: .*minibatches is 99"):
        [search] = tune(trials=8, space=space, test_seeds=0).searches
    assert [bool(x.error) for x in search.trials] == [
        x.values["agent.minibatches"] == 99 for x in search.trials
    ]
    assert search.best == 0


@pytest.mark.parametrize(
    ("flag", "words"),
    [
        ("--space=rule.clip", "give each key once"),
        ("--space=rule.clpi=0.1..0.3", "did you mean 'rule.clip'"),
        ("--space=pop:rule.clip=0.1..0.3", "unknown rule"),
        ("--space=rule.clip=0.3..0.1", "lower end"),
        ("--space=rule.clip=log:0..1", "above 0"),
        ("--space=rule.clip=0,1..0,3", "write a range as"),
        ("--space=rule.clip=0.1-0.3", "valid number"),
        ("--space=rule.discount=0.9..1.1", "less than or equal to 1"),
        ("--space=agent.epochs=0..4", "greater than or equal to 1"),
        ("--trials=0", "--trials"),
        ("--objective=best", "--objective"),
        ("--test_env=catsh", "did you mean 'catch'"),
        ("--test_env=catch/4x4 --per_env", "setting of its own"),
    ],
)
def test_mistakes_are_named_before_anything_is_written(flag, words, tmp_path, capsys):
    flags = ["--rule=ppo", "--env=catch", f"--workdir={tmp_path / 'run'}", *flag.split()]
    assert main(["tune", *flags]) == 2
    assert words in capsys.readouterr().err
    assert not (tmp_path / "run").exists()


def test_nothing_of_another_run_is_replaced(planted, tmp_path):
    directory, result = planted
    with pytest.raises(disco.InputError, match=r"differs in .*steps \(200 there, 400 here\)"):
        tune(directory, steps=400)
    with pytest.raises(disco.InputError, match=r"space.rule.chance \(0..1 there"):
        tune(directory, space={"rule.chance": "0..0.5"})
    with pytest.raises(disco.InputError, match="search for Aim that differs in objective"):
        tune(directory, {"other": AIM}, objective="area")
    with pytest.raises(disco.InputError, match="would replace"):
        tune(directory, directory / "Aim.npz", allow_import=True, overwrite=True)
    disco.save_rule(tmp_path / "Aim.npz", result.rules["Aim"])
    with pytest.raises(disco.InputError, match="that no tuning made"):
        tune(tmp_path)
    assert json.loads((directory / "tuning.json").read_text())["format_version"] == 1


def test_overwriting_one_rule_keeps_the_others(planted, tmp_path):
    shutil.copytree(planted[0], tmp_path, dirs_exist_ok=True)
    with pytest.raises(disco.InputError, match="Aim had another budget"):
        tune(tmp_path, {"other": AIM}, trials=1, test_seeds=0, overwrite=True)
    tune(tmp_path, {"other": AIM}, test_seeds=0, overwrite=True)
    trials = [(x.rule, len(x.trials)) for x in read_searches(tmp_path)]
    assert trials == [("Aim", 32), ("other", 32)]
    assert len(read_results(tmp_path)) == 3


def test_a_range_that_leaves_out_the_default_is_kept_from_the_first_trial_on():
    result = tune(trials=1, test_seeds=0, space={"rule.chance": "0.5..0.6"})
    first = {x["hyperparameter"]: x["first trial"] for x in sensitivity_rows(result.searches)}
    assert 0.5 <= float(first["rule.chance"]) <= 0.6
    assert first["rule.decoy"] == "0.5"


def test_the_first_trial_has_a_default_that_the_rule_never_set():
    key = "agent.network.head_deviation"
    [search] = tune(trials=1, test_seeds=0, space={key: "0.001..0.3"}).searches
    assert search.trials[0].values[key] == disco.AgentSettings().network.head_deviation


def test_defaults_outside_the_space_do_not_delay_the_model():
    space = {"x": parse_dimension("0..1")}
    tried = [({"x": x}, x) for x in (5, 0.1, 0.2, 0.3, 0.5, 0.7, 0.8, 0.9)]
    assert suggest(space, tried, 4, seed=0) != suggest(
        space, [(x, -y) for x, y in tried], 4, seed=0
    )


def test_rules_files_are_named_apart():
    assert list(file_names(["ppo", "s/rate=0.1/ppo.npz"])) == ["ppo", "rate=0.1_ppo"]
    given = ["ppo", "a/rule.npz", "b/rule.npz", Path("c/mine.npz"), "rules.py:Mine2"]
    assert list(file_names(given)) == ["ppo", "a_rule", "b_rule", "mine", "Mine2"]
    with pytest.raises(disco.InputError, match="cannot name"):
        file_names({"../up": "ppo"})


@pytest.mark.parametrize("kind", KINDS)
def test_every_rules_own_space_is_within_its_bounds(kind):
    rule = disco.make_rule(kind)
    stored = disco.StoredRule(kind, rule, {}, disco.AgentSettings())
    fields = known_keys(stored)
    for key, text in ((key, x) for key, x in rule.search_space().items() if x is not None):
        for value in parse_dimension(text, fields[key].annotation is int).extremes:
            group, _, name = key.partition(".")
            changed = (rule.settings if group == "rule" else stored.agent).updated({name: value})
            assert getattr(changed, name) == value
    assert with_values(stored, {"agent.learning_rate": 0.5}).agent.learning_rate == 0.5


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (" log 1e-4 .. 1e-2", Range(1e-4, 1e-2, "log", False)),
        ("logit:0.9..0.999", Range(0.9, 0.999, "logit", False)),
        ("-1..1", Range(-1, 1, "linear", False)),
        ("(64, 64), (128,)", Choices(([64, 64], [128]))),
        ("relu, tanh,relu", Choices(("relu", "tanh"))),
        (0.3, Choices((0.3,))),
        ("uniform(0.5, 1)", Range(0.5, 1, "linear", False)),
        ("loguniform(1e-4,1e-2)", Range(1e-4, 1e-2, "log", False)),
    ],
)
def test_the_ways_to_write_a_dimension(text, expected):
    assert parse_dimension(text) == expected


@given(st.sampled_from(["2e-4..3", "log 2e-4..3", "logit 0.5..0.9999"]), st.floats(0, 1))
def test_a_value_lies_in_its_range_and_leads_back_to_its_position(text, position):
    dimension = parse_dimension(text)
    assert dimension.position(dimension.value(position)) == pytest.approx(position, abs=0.005)


def trial(seconds=1.0, normalized=False, **scores):
    about = {"seed": 0, "area": 0, "normalized": normalized, "seconds": seconds}
    return Trial(values={}, runs=[TrialRun(env=k, score=x, **about) for k, x in scores.items()])


def test_environments_weigh_alike_and_a_failure_counts_as_the_worst():
    trials = [trial(a=1000, b=1), trial(a=900, b=3), trial(a=600, b=math.nan)]
    assert list(merits(trials, "score")) == [(1 + 0) / 2, (0.75 + 1) / 2, 0]
    trials = [trial(normalized=True, a=x) for x in (0.5, math.nan, 0.2)]
    assert list(merits(trials, "score")) == [0.5, 0, 0.2]
    assert list(merits(trials, "both")) == [0.25, 0, 0.1]


def test_a_trial_that_ends_past_the_seconds_cannot_win():
    about = {"rule": "r", "envs": ["a"], "seeds": [0], "space": {}, "fixed": {}}
    trials = [trial(4, a=1), trial(5, a=2), trial(2, a=3)]
    search = Search(**about, objective="score", trials_at_once=4, max_seconds=10, trials=trials)
    assert (search.best, search.waiting({})) == (1, {})
    search.trials = [trial(a=math.nan), trial(a=0), trial(a=0)]
    assert search.best == 1  # Nor does one that diverged win a tie.
