"""Our scores of bsuite are those of its own analysis, and the tables and figures show them."""

import csv
import json
import warnings

import bsuite_peer
import numpy as np
import pytest

from disco import InputError
from disco.__main__ import main
from disco._src.envs.bsuite.experiments import CATEGORIES, EXPERIMENTS, SETTINGS
from disco._src.envs.bsuite.game import logged_episodes
from disco._src.evaluation.bsuite.published import PUBLISHED
from disco._src.evaluation.bsuite.scores import experiment_scores, summary_scores
from disco._src.evaluation.bsuite.summary import boards
from disco._src.evaluation.evaluate import EvaluationResult
from disco._src.evaluation.results import read_results, write_results

# The returns of a failure and of a success.
RETURNS = {
    "simple_bandit": (0.3, 1),
    "cartpole": (60, 1001),
    "cartpole_swingup": (-60, 800),
    "deep_sea": (0, 1),
    "discounting_chain": (1, 1.1),
    "mountain_car": (-1000, -90),
}


def as_log(returns):
    marks = logged_episodes(len(returns))
    totals = np.cumsum(returns)[np.array(marks) - 1]
    return {"episodes": marks, "total_return": totals.tolist(), "best_return": max(returns)}


def made_up_life(experiment, rng):
    """The returns of an agent that learns something, at some time."""
    count = experiment.episodes
    learns_at = count ** rng.uniform(0.2, 1.05)
    chance = np.where(np.arange(count) < learns_at, rng.uniform(0, 0.3), rng.uniform(0.1, 1.3))
    low, high = RETURNS.get(experiment.game, (-1, 1))
    if experiment.game.startswith("cartpole"):
        high *= rng.uniform(0.05, 1)
    return np.where(rng.random(count) < chance, high, low).astype(float)


def their_rows(returns):
    """With every column that one of the package's environments logs."""
    for episode in logged_episodes(len(returns)):
        so_far = returns[:episode]
        yield {
            "episode": episode,
            "total_return": so_far.sum(),
            "raw_return": so_far.sum(),
            "best_episode": max(so_far.max(), 0),
            "total_regret": (1 - so_far).sum(),
            "total_perfect": (so_far == 1).sum(),
            "total_bad_episodes": (so_far == 0).sum(),
        }


@pytest.mark.parametrize(("seed", "share"), [(0, 1), (1, 0.4)])
def test_the_scores_of_stored_logs_are_the_packages(tmp_path, monkeypatch, seed, share):
    analysis = bsuite_peer.module("experiments.summary_analysis")
    pandas = pytest.importorskip("pandas")
    # The package's Deep Sea calls this, which pandas 2 removed.
    monkeypatch.setattr(pandas.Series, "append", lambda *x: pandas.concat(x), raising=False)
    rng = np.random.default_rng(seed)
    kept = [name for name in SETTINGS if rng.random() < share]
    lives = {name: made_up_life(SETTINGS[name].experiment, rng) for name in kept}
    write_results(tmp_path, [record("rule", name, returns) for name, returns in lives.items()])
    rows = [
        {"bsuite_id": name, **x} for name, returns in lives.items() for x in their_rows(returns)
    ]

    with warnings.catch_warnings(action="ignore"):
        table = bsuite_peer.module("logging.logging_utils").join_metadata(pandas.DataFrame(rows))
        scores = analysis.bsuite_score(table)
        by_tag = analysis.ave_score_by_tag(scores, None)
    expected = dict(zip(scores.bsuite_env, scores.score, strict=True))
    assert len(expected) == 23 and sum(0 < x < 1 for x in expected.values()) > 20
    expected |= dict(zip(by_tag.tag, by_tag.score, strict=True)) | {"total": scores.score.mean()}
    assert EvaluationResult(read_results(tmp_path)).bsuite()["rule"] == pytest.approx(expected)


def record(rule, bsuite_id, returns, seed=0, **more):
    returns = np.broadcast_to(returns, SETTINGS[bsuite_id].experiment.episodes).tolist()
    names = {"rule": rule, "env": f"bsuite/{bsuite_id}", "bsuite_id": bsuite_id, "seed": seed}
    budget = {"steps": 10_000 + 256 * seed, "episode_budget": len(returns)}
    return names | budget | {"score": returns[-1], "episode_log": as_log(returns), **more}


def test_scores_by_arithmetic():
    def score(**returns):
        records = [record("", name.replace("__", "/"), x) for name, x in returns.items()]
        [value] = experiment_scores({x["bsuite_id"]: x["episode_log"] for x in records}).values()
        return value

    assert score(bandit__0=0.9, bandit__1=0.3) == pytest.approx(
        0.2
    )  # The mean is clipped, not each.
    assert score(bandit_noise__0=1, bandit_noise__4=0.75) == pytest.approx((0.75 + 0.5) / 2)
    assert score(cartpole__0=500) == 0.25 and score(cartpole__0=502) == pytest.approx(0.751)
    assert score(memory_len__0=0.25, memory_len__1=0.26) == 0.5
    assert score(umbrella_length__0=0.5, umbrella_length__1=0.51) == 0.5
    # At size 10 a tenth of the episodes must be good by the 1,000th, the last logged before 1,124.
    good_from = np.arange(10_000)
    assert [score(deep_sea__0=1.0 * (good_from >= x)) for x in (899, 900)] == [1, 0]
    assert score(deep_sea__2=1.0 * (good_from >= 900)) == 1
    assert [score(deep_sea_stochastic__0=1.0 * (good_from < x)) for x in (20, 21)] == [0, 1]


def test_the_published_scores_add_up_to_the_papers_means():
    totals = {agent: round(summary_scores(x)["total"], 2) for agent, x in PUBLISHED.items()}
    assert [totals[x] for x in ("PPO", "DQN", "Boot DQN", "DreamerV3")] == [0.49, 0.54, 0.6, 0.66]
    assert all(x.keys() == EXPERIMENTS.keys() for x in PUBLISHED.values())


def test_rules_meet_on_the_settings_that_they_share_and_an_unfinished_seed_is_left_out():
    records = [
        *(record("a", "bandit/0", x, seed) for seed, x in enumerate([0.9, 0.8, 0.5])),
        *(record("a", "catch/0", x, seed, seen="tuning") for seed, x in enumerate([1, 0.2])),
        record("b", "bandit/0", 1),
    ]
    wide, narrow = boards(records, "rule")
    expected = {"total": 0.725, "basic": 0.725, "credit_assignment": 0.75, "bandit": 0.7}
    assert wide.means() == {"a": pytest.approx(expected | {"catch": 0.75})}
    assert wide.verdict() == [
        "a scores 0.725 on 2 of bsuite's 468 settings, with 2 seeds from 0.550 to 0.900.",
        "The best published score on the same experiments is Boot DQN's, 0.985.",
    ]
    assert [row["met by"] for row in wide.details()] == ["", "a †"]
    totals = {rule: x["total"] for rule, x in narrow.means().items()}
    assert totals == pytest.approx({"a": 1.4 / 3, "b": 1})
    assert EvaluationResult(records).bsuite() == wide.means() | {"b": narrow.means()["b"]}


def test_the_radar_has_each_category_at_its_label_and_the_published_agents():
    rng = np.random.default_rng(0)
    names = [name for name in SETTINGS if not name.startswith("mnist")]
    result = EvaluationResult(
        [record("a", name, made_up_life(SETTINGS[name].experiment, rng)) for name in names]
    )
    [axes] = result.figure("bsuite").axes
    labels = [x.get_text().replace("\n", "_") for x in axes.get_xticklabels()]
    angles, radii = axes.lines[0].get_data()
    assert labels == list(CATEGORIES) and list(angles[:-1]) == list(axes.get_xticks())
    assert list(radii[:-1]) == [result.bsuite()["a"][x] for x in labels]
    assert axes.lines[1].get_label() == "0.68  DreamerV3 (published)"
    assert "on all of bsuite but MNIST" in repr(result) and ":mnist=FOLDER" in repr(result)
    with pytest.raises(InputError, match="none of these runs is of bsuite"):
        EvaluationResult([]).figure("bsuite")


def test_a_report_pools_seeds_of_unequal_steps_and_keeps_bsuite_out_of_the_iqm(tmp_path):
    other = {"rule": "a", "env": "catch", "seed": 0, "steps": 9, "score": 0.5}
    for seed, mean in enumerate([0.9, 0.8]):
        (folder := tmp_path / f"run{seed}").mkdir()
        records = [record("a", "bandit/0", mean, seed), other]
        write_results(folder, [x | {"rule_digest": "same"} for x in records])
    page, export = tmp_path / "page.html", tmp_path / "export"
    assert main(["report", str(tmp_path), f"--output={page}", f"--export={export}"]) == 0
    assert "with 2 seeds from 0.600 to 0.800" in page.read_text("utf-8")

    def rows(name):
        return list(csv.DictReader((export / name).read_text("utf-8").splitlines()))

    total = rows("bsuite.csv")[0]
    assert (float(total["a"]), float(total["DreamerV3"])) == pytest.approx((0.7, 0.96))
    assert [row["environment"] for row in rows("scores.csv")] == ["catch"]
    assert (export / "bsuite.pdf").is_file()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"bsuite_id": "catch/20"}, "bsuite has no setting 'catch/20'"),
        ({"episode_log": None}, "needs bsuite's 49 rows"),
        ({"episode_log": as_log([1.0] * 1000)}, "needs bsuite's 49 rows, up to 10,000"),
    ],
)
def test_a_damaged_log_is_refused(tmp_path, change, message):
    (tmp_path / "results.json").write_text(json.dumps([record("a", "catch/0", 1) | change]))
    with pytest.raises(InputError, match=message):
        read_results(tmp_path)
