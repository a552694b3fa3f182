"""The benchmarks' bookkeeping. Their timings are not tested."""

import json
import re
import subprocess
import sys
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import pytest

import disco
from benchmarks import command, second_run
from benchmarks.sides import process
from benchmarks.transfer import first, fresh, games, ladder, page, rivals, scores
from benchmarks.transfer.ladder import LADDER
from benchmarks.transfer.rivals import HARDER
from disco._src.envs.names import same_environment
from disco._src.evaluation.evaluate import EvaluationRun
from disco._src.evaluation.summary import scores as summary
from disco._src.evaluation.summary.statistics import interquartile_mean
from disco._src.meta.run.discovery_run import DiscoveryRun
from disco._src.rules.controller import network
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


def test_time_that_two_spans_share_counts_once():
    assert second_run.covered([(5, 6), (0, 3), (1, 2), (2, 4)]) == 5


@pytest.mark.slow
def test_the_accelerator_benchmark_runs_on_any_device_and_keeps_other_devices_tables(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        "A\n<!-- accelerator -->\n### CPU\n\nstale\n\n### X1\n\nkept\n\n<!-- end -->\nB\n"
    )
    run = [sys.executable, "-m", "benchmarks.accelerator", "--tiny", f"--page={page}"]
    done = subprocess.run(run, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    text = page.read_text()
    assert ("stale" in text) == (jax.default_backend() != "cpu")
    assert re.fullmatch(r"A\n.*### X1\n\nkept\n.*lifetimes a second.*\n\| 4 \| .*\nB\n", text, re.S)
    assert 0 < float(re.search(r"(\S+) in the meta-gradient", text)[1]) < 1e-4


@pytest.mark.slow
def test_lifetimes_reports_a_ratio_and_a_fraction_of_the_peak():
    code = (
        "import json; from benchmarks.lifetimes import *;"
        "print(json.dumps(as_json(Figure([1, 2, 9], [5, 6, 7], 100, {}), peak=200)))"
    )
    found = json.loads(subprocess.check_output([sys.executable, "-c", code], cwd=ROOT))
    assert [found[key] for key in ("ours", "peer", "ratio", "fraction_of_peak")] == [2, 6, 3, 0.25]


@pytest.mark.parametrize(
    ("suite", "candidates"),
    [("transfer", games.CANDIDATES), (str(fresh.SUITE), games.FRESH_CANDIDATES)],
    ids=["transfer", "fresh"],
)
def test_the_transfer_games_are_those_that_the_rivals_runs_keep(suite, candidates):
    kept = {x.env: (x, y) for x in candidates for y in x.attempts() if games.is_kept(y)}
    listed = read_suite(suite).splits["test"]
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


def test_no_fresh_game_is_in_another_split_or_has_shaped_a_rule():
    suites = "transfer", str(HARDER), str(first.SUITE)
    others = [split for suite in suites for split in read_suite(suite).splits.values()]
    rules = [disco.load_rule(x) for x in ("minidisco2", *LADDER.glob("*.npz"))]
    for game in read_suite(str(fresh.SUITE)).splits["test"]:
        assert not any(same_environment(game.env, x.env) for split in others for x in split)
        assert not any(rule.has_seen(game.env) for rule in rules)


@pytest.mark.parametrize(
    ("suite", "folder", "rules", "with_more_seeds"),
    [
        ("transfer", "test", scores.COMPLETE, ()),
        (str(first.SUITE), "first", first.RULES, first.REFERENCES),
        (str(fresh.SUITE), "fresh", fresh.RULES, fresh.CLOSE),
    ],
    ids=["transfer", "first", "fresh"],
)
def test_the_stored_runs_follow_the_protocol(suite, folder, rules, with_more_seeds):
    listed = read_suite(suite).splits["test"]
    for rule in rules:
        records = page.stored_records(rule, folder=folder)
        seeds = 30 if rule in with_more_seeds else 10
        assert [(x["env"], x["seed"]) for x in records] == [
            (game.env, seed) for game in listed for seed in range(seeds)
        ]
        for game, x in zip(listed, records[::seeds], strict=True):
            assert 0 <= x["steps"] - game.steps < 1024
            assert (x["episodes"], *x["reference_scores"]) == (game.episodes, *game.references)


def test_the_stored_runs_are_those_of_the_stored_rivals():
    for suite, folder, names in (
        ("transfer", "test", rivals.BETTER),
        (first.SUITE, "first", rivals.ALL),
    ):
        for name in names:
            run = EvaluationRun({name: rivals.tuned(name)}, f"{suite}/test/short")
            assert run.is_finished(rivals.STORED / folder / name)


def stored_iqms(*rules, folder):
    found = summary.normalized_scores(page.stored_records(*rules, folder=folder))
    return found, {name: interquartile_mean(x) for name, x in found.items()}


def test_each_rival_plays_the_test_split_in_its_better_tuning():
    _, iqms = stored_iqms(*rivals.ALL, folder="first")
    pairs = zip(rivals.RIVALS, rivals.RETUNED, strict=True)
    assert {max(pair, key=lambda x: iqms[x].value) for pair in pairs} == set(rivals.BETTER)


def test_the_test_split_has_room_above_its_best_rival_and_narrow_intervals():
    by_game, iqms = stored_iqms(*scores.COMPLETE, folder="test")
    best = max(iqms, key=lambda name: iqms[name].value)
    assert 0.3 < iqms[best].value < 0.7
    assert sum(game.mean() > 0.9 for game in by_game[best]) <= 2
    for value, low, high in iqms.values():
        assert max(value - low, high - value) <= 0.04


def test_each_round_gave_its_rivals_equal_searches_on_no_test_game():
    searches = {x.rule: x for x in read_searches(rivals.STORED / "rivals")}
    suites = "transfer", str(first.SUITE), str(fresh.SUITE)
    held_out = [x.env for suite in suites for x in read_suite(suite).splits["test"]]
    for names, trials in (rivals.RIVALS, 32), (rivals.RETUNED, 128):
        one = searches[next(iter(names))]
        assert not any(same_environment(x, y) for x in one.envs for y in held_out)
        for search in map(searches.get, names):
            assert (len(search.counted), search.envs, search.seeds) == (
                trials,
                one.envs,
                one.seeds,
            )
            best = search.trials[search.best].values
            rule = rivals.tuned(search.rule)
            assert with_values(rule, best).agent == rule.agent
            assert with_values(rule, best).rule.settings == rule.rule.settings


def test_the_two_stage_config_is_the_recipe_of_the_ladders_rungs():
    run = DiscoveryRun("minidisco2")
    for stage, name in zip(run.stages, ("broad", "patient"), strict=True):
        stored = disco.load_rule(LADDER / f"{name}.npz")
        found = stage.stored(stored.params, stage.config.meta_steps)
        assert (found.rule.settings, found.agent) == (stored.rule.settings, stored.agent)
        assert list(found.provenance["training_envs"]) == stored.provenance["training_envs"]
        assert found.provenance["meta_steps"] == stored.provenance["meta_steps"]


def test_the_shipped_rule_is_the_mean_of_three_stored_discoveries_with_no_say_in_the_horizon():
    shipped, made = disco.load_rule("minidisco2"), ladder.rule(ladder.SHIPPED)
    assert (shipped.rule.settings, shipped.agent) == (made.rule.settings, made.agent)
    assert shipped.provenance == made.provenance
    assert shipped.has_seen("gymnasium/Hopper-v5:discretize=3") == "tuning"
    seeds = [disco.load_rule(LADDER / f"patient{x}.npz") for x in ("", "-1", "-2")]
    expected = sum(np.array(network.linear_map(x.params["controller"])) for x in seeds) / 3
    names = network.coefficient_names(shipped.rule.settings)
    expected[:, [names.index(x) for x in ("discount", "trace_decay", "correction")]] = 0
    for rule in shipped, made:
        assert network.linear_map(rule.params["controller"]) == pytest.approx(expected, abs=1e-6)
