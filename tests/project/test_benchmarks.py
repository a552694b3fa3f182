"""The benchmarks' bookkeeping. Their timings are not tested."""

import contextlib
import json
import re
import subprocess
import sys
from pathlib import Path
from unittest import mock

import jax
import psutil
import pytest
from tiny_models import needs_sandbox, write_model

from benchmarks import command
from benchmarks.sides import process
from benchmarks.transfer import games, page, rivals, scores
from disco._src.envs.names import same_environment
from disco._src.evaluation.evaluate import EvaluationRun
from disco._src.evaluation.summary import scores as summary
from disco._src.evaluation.summary.statistics import interquartile_mean
from disco._src.runs.suite_file import read_suite
from disco._src.search.tuning.contenders import with_values
from disco._src.search.tuning.tuning_file import read_searches

ROOT = Path(__file__).parents[2]


def release(*flags):
    run = [sys.executable, "-m", "benchmarks.release", *flags]
    return subprocess.run(run, cwd=ROOT, capture_output=True, text=True)


def test_a_side_hands_over_only_once_it_is_idle_and_is_not_charged_for_the_wait(monkeypatch):
    busy_twice_then_idle = [0, 1, 1, 2, 2, 2]
    clock = mock.Mock(**{"process_time.side_effect": busy_twice_then_idle})
    monkeypatch.setattr(process, "time", clock)
    monkeypatch.setitem(process._held, "work", mock.Mock(**{"run.return_value": 7.0}))
    assert (process._run(), clock.sleep.call_count) == (7.0, 3)


@pytest.mark.slow
def test_without_a_peer_ours_is_timed_alone(tmp_path):
    done = release("--only=actor", "--repeats=3", f"--json={tmp_path / 'out.json'}")
    assert done.returncode == 0, done.stderr
    ((name, figure),) = json.loads((tmp_path / "out.json").read_text()).items()
    assert (name, figure["peer"], figure["ratio"]) == ("actor", None, None)
    assert figure["ours"] == sorted(figure["ours_samples"])[1] > 0
    assert "| actor" in done.stdout


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--peer=docs", "--peer=docs is not a checkout of disco_rl"),
        ("--only=actr", "did you mean 'actor'"),
        ("--json=no/such/out.json", "a directory that exists"),
    ],
)
def test_a_bad_flag_is_one_line(flag, message):
    done = release(flag)
    assert (done.returncode, done.stderr.count("\n")) == (2, 1)
    assert message in done.stderr


def test_a_spread_is_the_median_and_the_ends_to_three_figures():
    assert command.spread([0.3, 0.1234, 0.1], 1e3) == "123 (100 to 300)"
    assert command.spread([0.01234]) == "0.0123"
    assert command.spread([1596.3]) == "1,596"


def accelerator(page, *flags):
    """What it printed, and the page that it wrote."""
    page.write_text(
        "A\n<!-- accelerator -->\n### CPU\n\nstale\n\n### X1\n\nkept\n\n<!-- end -->\nB\n"
    )
    run = [sys.executable, "-m", "benchmarks.accelerator", "--tiny", f"--page={page}", *flags]
    return subprocess.run(run, cwd=ROOT, capture_output=True, text=True), page.read_text()


@pytest.mark.slow
def test_the_accelerator_benchmark_outlives_a_failure_and_keeps_other_devices_tables(tmp_path):
    flags = "--only=accuracy,language_model,release", f"--model={tmp_path}"
    done, text = accelerator(tmp_path / "page.md", *flags)
    assert done.returncode == 2
    assert "these did not end: language_model;" in done.stderr
    assert ("stale" in text) == (jax.default_backend() != "cpu")
    assert re.fullmatch(
        r"A\n.*### X1\n\nkept\n.*language_model` \| failed: .*peer.*\nB\n", text, re.S
    )
    assert 0 < float(re.search(r"(\S+) in the meta-gradient", text)[1]) < 1e-4


@pytest.mark.benchmarks
@needs_sandbox
def test_every_part_of_the_accelerator_benchmark_runs(tmp_path):
    model = write_model(tmp_path / "tiny")
    done, text = accelerator(tmp_path / "page.md", f"--model={model}", "--minutes=60")
    assert done.returncode == 0, done.stderr
    for word in (
        "2 environments",
        "checkpoint",
        "generation",
        "tune",
        "gymnasium",
        "GRPO",
        "rejax",
    ):
        assert word in text


def test_a_command_that_overruns_is_ended_with_its_children(tmp_path):
    script = f"sleep 600 & echo $! > {tmp_path}/child; wait"
    assert process.run_within(["bash", "-c", script], seconds=1) is None
    with contextlib.suppress(psutil.NoSuchProcess):
        child = psutil.Process(int((tmp_path / "child").read_text()))
        psutil.wait_procs([child], timeout=1)
        assert child.status() == psutil.STATUS_ZOMBIE
    assert process.run_within(["bash", "-c", "exit 3"], seconds=60) == 3


@pytest.mark.slow
def test_lifetimes_reports_a_ratio_and_a_fraction_of_the_peak():
    code = (
        "import json; from benchmarks.lifetimes import *;"
        "print(json.dumps(as_json(Figure([1, 2, 9], [5, 6, 7], 100, {}), peak=200)))"
    )
    found = json.loads(subprocess.check_output([sys.executable, "-c", code], cwd=ROOT))
    assert [found[key] for key in ("ours", "peer", "ratio", "fraction_of_peak")] == [2, 6, 3, 0.25]


def test_the_transfer_games_are_those_that_the_rivals_runs_keep():
    kept = {x.env: (x, y) for x in games.CANDIDATES for y in x.attempts() if games.is_kept(y)}
    listed = read_suite("transfer").splits["test"]
    assert [game.env for game in listed] == list(kept)
    for game in listed:
        candidate, attempt = kept[game.env]
        reference = candidate.optimum or max(attempt["long_scores"].values())
        assert game.steps == attempt["steps"]
        random = 0 if candidate.is_fair else attempt["random"]
        assert abs(attempt["random"] - random) <= attempt.get("random_deviation", 0) * 1.5
        assert game.references == pytest.approx((random, reference), rel=5e-3, abs=0.02)


@pytest.mark.parametrize(
    ("shares", "steps"),
    [
        ({}, 10_000),
        ({10_000: 0.5}, None),
        ({10_000: 0.1}, 20_000),
        ({10_000: 0.1, 20_000: 0.1}, None),  # The next is more than it can afford.
        ({10_000: 0.9}, 5000),
        ({10_000: 0.9, 5000: 0.1}, 7500),
        ({10_000: 0.9, 5000: 0.1, 7500: 0.1, 8750: 0.9}, None),
        ({10_000: 0.9, 5000: 0.9, 2500: 0.9}, None),
    ],
)
def test_a_games_budget_moves_toward_one_where_its_best_rival_is_midway(shares, steps):
    attempts = [
        {"steps": k, "random": 0, "optimum": 1, "scores": {"weak": [0], "best": [x]}}
        for k, x in shares.items()
    ]
    assert games.next_budget(games.Candidate("game", 10_000, 20_000), attempts) == steps


@pytest.mark.parametrize(("deviation", "share"), [(0.1, 0.25), (1, 0)])
def test_a_gain_within_the_noise_of_random_play_keeps_no_game(deviation, share):
    attempt = {"random": 1, "scores": {"best": [1, 3]}, "long_scores": {"best": 5}}
    assert games.share(attempt | {"random_deviation": deviation}) == share


@pytest.mark.parametrize("rule", scores.COMPLETE)
def test_the_stored_runs_follow_the_protocol(rule):
    listed = read_suite("transfer").splits["test"]
    records = page.stored_records(rule)
    assert [(x["env"], x["seed"]) for x in records] == [
        (game.env, seed) for game in listed for seed in range(10)
    ]
    for game, x in zip(listed, records[::10], strict=True):
        assert 0 <= x["steps"] - game.steps < 1024
        assert (x["episodes"], *x["reference_scores"]) == (game.episodes, *game.references)


def test_the_stored_runs_are_those_of_the_stored_rivals():
    for name in rivals.TUNED:
        run = EvaluationRun({name: rivals.load(name)}, "transfer/test/short")
        assert run.is_finished(rivals.STORED / "test" / name)


def test_every_stored_rule_can_be_run_and_has_met_only_the_test_games_that_the_page_names():
    listed = read_suite("transfer").splits["test"]
    assert {x.name for x in (rivals.STORED / "test").iterdir()} == set(scores.RULES)
    for name in scores.COMPLETE:
        rule = rivals.load(name)
        met = {
            x.env.partition("-")[0]: rule.has_seen(x.env) for x in listed if rule.has_seen(x.env)
        }
        in_view = ("gymnax/DeepSea", "gymnax/UmbrellaChain", "gymnax/FourRooms")
        assert met == dict.fromkeys(in_view if name == "minidisco3" else (), "tuning")


def test_the_test_split_has_room_above_its_best_rival_and_narrow_intervals():
    by_game = summary.normalized_scores(page.stored_records(*games.PANEL))
    iqms = {name: interquartile_mean(x) for name, x in by_game.items()}
    best = max(iqms, key=lambda name: iqms[name].value)
    assert 0.3 < iqms[best].value < 0.7
    assert sum(game.mean() > 0.9 for game in by_game[best]) <= 2
    for value, low, high in iqms.values():
        assert max(value - low, high - value) <= 0.04


def test_each_rival_is_the_winner_of_a_stored_search_on_no_test_game():
    searches = read_searches(rivals.STORED / "rivals")
    held_out = [x.env for x in read_suite("transfer").splits["test"]]
    assert {x.rule for x in searches} == set(rivals.TUNED)
    for search in searches:
        assert not any(same_environment(x, y) for x in search.envs for y in held_out)
        assert len(search.counted) == (128 if search.rule.endswith("_retuned") else 32)
        best = search.trials[search.best].values
        rule = rivals.load(search.rule)
        assert with_values(rule, best).agent == rule.agent
        assert with_values(rule, best).rule.settings == rule.rule.settings
