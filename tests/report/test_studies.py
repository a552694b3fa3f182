"""Discoveries as one method, and a study's section, from records that are written by hand."""

import csv
import dataclasses
import html
import re
from pathlib import Path

import numpy as np
import pytest
from matplotlib.figure import Figure
from records import record, write_run

import disco
from disco._src.evaluation.summary import plots
from disco._src.evaluation.summary.scores import final_score, group_by
from disco._src.report.conditions import conditions_of
from disco._src.report.pooling import pool
from disco._src.report.runs import find_runs
from disco._src.report.study import StudyScores
from disco._src.report.study_figure import study_figure
from disco._src.search.sweeps.points import make_points, parse_axes
from disco._src.search.sweeps.study_file import Study, write_study
from disco._src.search.sweeps.sweep_file import PointStatus
from experiments import report

NOISE = np.linspace(-0.01, 0.01, 20)


@pytest.fixture(autouse=True)
def inside(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(Figure, "savefig", lambda *_, **__: None)  # Drawing takes all the time.


def runs(rule, level, env="e", **more):
    fields = {"rule_digest": rule, "changes": {}} | more
    return [
        record(rule, env, seed, x, **{"normalized_score": x} | fields)
        for seed, x in enumerate((level + NOISE).tolist())
    ]


def discovered(rule, level, seed, recipe="r", **more):
    return runs(rule, level, discovery={"recipe": recipe, "seeds": [seed]}, **more)


def methods(*names):
    return list(group_by(pool(find_runs([*map(Path, names)])).records, "method"))


def page_of(*arguments):
    assert report.main(list(arguments)) == 0
    return Path("report.html").read_text("utf-8")


def study_of(axes, baselines=(), envs=("e",)):
    points = [
        PointStatus(name=x.name, values=x.values, status="finished")
        for x in make_points(parse_axes(axes))
    ]
    return Study(points=points, baselines=baselines, envs=envs, seeds=len(NOISE))


def save(study, records, name="s"):
    write_run(folder := Path(name, "held_out"), records)
    write_study(folder, study)
    return StudyScores(find_runs([folder])[0])


def test_two_seeds_of_one_discovery_are_one_method_whose_interval_holds_both():
    records = discovered("w/seed=0/rule.npz", -0.08, 0) + discovered("w/seed=1/rule.npz", 0.12, 1)
    write_run(Path("a"), records + runs("ppo", 0.5))
    page = page_of("a", "--export=out")
    assert "w/seed=*/rule.npz is one method: 2 discoveries that differ only in their seed." in page
    assert "No method is clearly best" in page
    assert "Probability of improvement" not in page
    _, row = csv.DictReader(Path("out/iqm.csv").read_text().splitlines())
    assert float(row["IQM"]) == pytest.approx(0.02)
    assert float(row["low"]) < -0.08 < 0.12 < float(row["high"])
    ours = group_by(pool(find_runs([Path("a")])).records, "method")[row["method"]]
    assert np.isnan(final_score(ours).low)  # Its 40 runs are not 40 draws.


@pytest.mark.parametrize(
    "other",
    [
        discovered("y", 0.2, 1, recipe="another"),
        discovered("y", 0.2, 0),
        discovered("y", 0.2, 1, steps=200),
        discovered("y", 0.2, 1, agent={"rate": 2}),
        discovered("y", 0.2, 1, env="f"),
        runs("y", 0.2, discovery={"recipe": "r", "seeds": [1, 2]}),
        runs("y", 0.2),
    ],
)
def test_rules_that_differ_in_more_than_their_seed_stay_apart(other):
    write_run(Path("a"), discovered("x", 0.1, 0) + other)
    assert methods("a") == ["x", "y"]


def test_a_lone_discovery_is_judged_as_a_rule_and_the_page_says_so():
    write_run(Path("a"), discovered("x", 0.9, 0) + runs("ppo", 0.1))
    page = page_of("a")
    assert "x is best: it clearly beats ppo." in page
    assert "The intervals of x are for one discovered rule each." in page


def test_rules_that_do_not_name_their_recipe_pool_by_their_discoveries_configs():
    shipped, records = disco.load_rule("minidisco2"), []
    for name, seed, rate in (("a", 0, 1), ("b", 1, 1), ("c", 2, 5)):
        write_run(Path("w", name), None, [{"step": 0}], {"seed": seed, "rate": rate})
        params = {"controller": {k: x + seed for k, x in shipped.params["controller"].items()}}
        rule = dataclasses.replace(shipped, params=params, provenance={"seed": seed})
        disco.save_rule(Path("w", name, "rule.npz"), rule)
        records += runs(name, seed / 10, rule_digest=rule.digest)
    write_run(Path("w/test"), records)
    assert methods("w") == ["a + b", "c"]


def test_a_study_answers_first_and_draws_its_conditions_against_the_key():
    study = study_of(["num_training_envs=1,2,4,8", "seed=0,1,2"], ["ppo"])
    levels = {"1": 0.1, "2": 0.5, "4": 0.51, "8": 0.9}
    records = runs("ppo", 0.505)
    for point in study.points:
        count, seed = point.values.values()
        records += runs(point.name, levels[count] + 0.01 * (int(seed) - 1))
    scores = save(study, records)
    page = page_of("s", "--export=out")
    assert re.findall("<h2>(.*)</h2>", page)[:3] == [
        "Held-out score",
        "Differences",
        "Learning curves",
    ]
    assert "num_training_envs=8 is best: it clearly beats each of the other 4." in page
    assert "Clear differences: 7 of 10." in page
    rows = csv.DictReader(Path("out/differences.csv").read_text().splitlines())
    unclear = {x[side] for x in rows if x["clear"] == "no" for side in ("method", "leads")}
    assert unclear == {"num_training_envs=2", "num_training_envs=4", "ppo"}
    assert {"held_out_score.pdf", "held_out_score.tex"} <= {x.name for x in Path("out").iterdir()}

    with plots.styled():
        [panel] = study_figure(scores, scores.standing()).axes
    lines = {line.get_label(): line for line in panel.lines}
    drawn = lines["mean of discoveries"].get_xydata()
    np.testing.assert_allclose(drawn, np.transpose([np.arange(4) / 3, [*levels.values()]]))
    assert [x.get_text() for x in panel.get_xticklabels()] == [*levels]
    assert lines["ppo"].get_ydata() == pytest.approx([0.505] * 2)


def test_a_stopped_study_says_what_it_lacks_and_its_text_stays_text():
    study = study_of(["k=<b>", "seed=0,1,2,3"], ["ppo"], ["e", "f"])
    study.points[2].status, study.points[2].error = "failed", "<script>"
    study.error = "killed"
    whole = [x for point in study.points[:3] for env in "ef" for x in runs(point.name, 0.5, env)]
    save(study, whole[1:] + runs(study.points[3].name, 0.9))
    page = page_of("s")
    for sentence in (
        "1 of 4 discoveries failed.",
        "1 of 4 discoveries have no held-out score yet.",
        "There is no held-out score yet for ppo.",
        "The rules shown have only 79 of 80 runs.",
        "The scoring failed: killed",
        "60 of the records in held_out are left out",
        html.escape("failed: <script>"),
        "<td>2 of 4</td>",
    ):
        assert sentence in page
    assert not re.search("<script|<b>", page)


def test_a_study_with_no_scores_has_a_page():
    save(study_of(["seed=0,1"]), None)
    assert "2 of 2 discoveries have no held-out score yet." in page_of("s")


def test_an_environment_with_no_scale_has_its_own_figure_and_a_diverged_rule_counts():
    study = study_of(["seed=0,1"], envs=["e", "raw"])
    records = runs("seed=0", 0.5) + runs("seed=0", 100, "raw", normalized_score=None)
    for env in ("e", "raw"):
        records += [x | {"score": None} for x in runs("seed=1", 0, env)]
    scaled, raw = save(study, records).standings
    assert scaled.iqms_by_discovery("discovered") == pytest.approx([0.5, 0])
    assert raw.iqms_by_discovery("discovered") == pytest.approx([100, 99.99])
    assert "<h2>Held-out score on raw</h2>" in page_of("s")


def test_two_studies_keep_their_conditions_apart_and_share_their_baseline():
    for name in "ab":
        study = study_of(["seed=0,1"], ["ppo"])
        own = [x for point in study.points for x in runs(point.name, 0.5)]
        save(study, own + runs("ppo", 0.1), name)
    assert methods("a", "b") == ["discovered (a/held_out)", "ppo", "discovered (b/held_out)"]
    assert "<h2>Held-out score in b/held_out</h2>" in page_of("a", "b")


@pytest.mark.parametrize(
    ("axes", "labels"),
    [
        (["meta_optimizer.learning_rate=1e-3,1"], ["learning_rate=1e-3", "learning_rate=1"]),
        (["population.size=4,8", "meta_steps=5"], ["population.size=4", "population.size=8"]),
        (["envs=(gymnax/CartPole-v1),(catch,graded/train)"], ["envs=1", "envs=2"]),
        (["envs=generated/train/grid,generated/train/graph"], ["envs=grid", "envs=graph"]),
        (
            ["a.max_rate=1,2", "b.max_rate=3,4"],
            [f"a.max_rate={a},b.max_rate={b}" for a in "12" for b in "34"],
        ),
    ],
)
def test_labels_are_short_and_distinct(axes, labels):
    assert [x.label for x in conditions_of(study_of([*axes, "seed=0,1"]))] == labels
