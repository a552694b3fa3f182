"""The numbers that a report states and draws, and what it exports for a paper."""

import base64
import csv
import html
import itertools
import re
from pathlib import Path
from types import SimpleNamespace
from xml.etree import ElementTree

import numpy as np
import pytest
import scipy.stats
from records import record, write_run

from disco._src.analysis import figures as analysis
from disco._src.core.errors import InputError
from disco._src.evaluation.evaluate import EvaluationResult
from disco._src.evaluation.results import read_results
from disco._src.evaluation.summary import plots
from disco._src.evaluation.summary.statistics import interquartile_mean
from disco._src.evaluation.summary.table import results_table, success_table
from disco._src.search.sweeps.sweep_file import PointStatus
from disco._src.search.sweeps.table import sweep_table
from experiments import report


def runs(rule, env, scores):
    return [record(rule, env, seed, x, normalized_score=x) for seed, x in enumerate(scores)]


def family(rule, tasks, seeds=3, **more):
    """Its normalised scores are the raw ones over 100."""
    by_seed = np.add.outer(np.arange(seeds) / 10, tasks)
    return [
        record(rule, "family", seed, x.mean(), normalized_score=x.mean() / 100)
        | {"task_scores": x.tolist(), "normalized_task_scores": (x / 100).tolist(), **more}
        for seed, x in enumerate(by_seed)
    ]


@pytest.fixture
def make(tmp_path, monkeypatch):
    """Gives the page and the printed table of some records."""
    monkeypatch.chdir(tmp_path)

    def make(records, *flags):
        write_run(tmp_path / "run", records)
        assert report.main(["run", *flags]) == 0
        page = (tmp_path / "report.html").read_text("utf-8")
        return page, results_table(read_results(tmp_path / "run"))

    return make


def rows(page, title):
    section = page.partition(f"<h2>{title}</h2>")[2].partition("</section>")[0]
    cells = [re.findall("<td>(.*?)</td>", row) for row in section.split("<tr>")]
    return [[html.unescape(cell) for cell in row] for row in cells if row]


def read_csv(path):
    return list(csv.DictReader(path.read_text("utf-8").splitlines()))


def test_an_environment_weighs_the_same_whatever_its_seeds(make):
    page, table = make(runs("r", "won", [1] * 10) + runs("r", "lost", [0] * 3))
    assert rows(page, "IQM") == [["r", re.search(r"^r +(0.500 .*)$", table, re.M)[1]]]
    assert [row[2] for row in rows(page, "Final scores")] == ["1.000", "0.000"]


@pytest.mark.parametrize(("seeds", "low"), [(2, "0.158"), (4, "0.398"), (6, "0.541")])
def test_a_few_seeds_that_never_overlap_leave_the_order_in_doubt(make, seeds, low):
    # After n wins in n trials, the exact bound is 0.025^(1/n).
    page, table = make(runs("a", "e", range(seeds)) + runs("b", "e", range(9, 9 + seeds)))
    assert rows(page, "Probability of improvement") == [["b", "a", f"1.000 [{low}, 1.000]"]]
    verdict = "b is best: it clearly beats a." if seeds == 6 else "runs cannot tell b from a."
    for text in (page, table):
        assert f"a run of b beats one of a with probability 1.000 [{low}, 1.000]." in text
        assert verdict in text


def test_the_verdict_comes_first_and_methods_are_sorted_by_score(make):
    levels = {"middling": 0.5, "poor": 0.1, "good": 0.9}
    page, table = make([x for k, y in levels.items() for e in "ef" for x in runs(k, e, [y] * 4)])
    assert re.search("<h2>(.*)</h2>", page)[1] == "Verdict"
    assert "good is best: it clearly beats middling and poor." in table
    best_first = ["good", "middling", "poor"]
    assert [row[0] for row in rows(page, "IQM")] == best_first
    assert [row[1] for row in rows(page, "Final scores")] == best_first * 2
    assert re.findall(r"(?m)^(\w+) +0.\d00 \[", table) == best_first


def test_of_many_methods_with_no_iqm_the_one_that_wins_most_leads():
    more = {"normalized_score": None, "unfinished_episodes": 0}
    records = [record(f"r{i}", env, 0, i, **more) for i in range(120) for env in "ef"]
    assert "r119 wins the most runs." in results_table(records)


def test_a_higher_iqm_that_loses_run_against_run_is_not_called_best(make):
    records = runs("a", "e", [0.9] * 9) + runs("b", "e", [0.1] * 9)
    for rule, env, seed in itertools.product("ab", "fghijk", range(9)):
        records.append(record(rule, env, seed, int(rule == "b")))
    for text in make(records):
        assert "No method is best by both measures: run against run, a loses to b." in text


@pytest.mark.parametrize("absent", ["b", "c", "d"])
def test_a_rule_has_one_iqm_everywhere_whichever_others_are_there(make, tmp_path, absent):
    rng = np.random.default_rng(0)
    records = []
    for rule, level in {"a": 0, "b": 5, "c": -5}.items():
        records += runs(rule, "scaled", [*rng.normal(level, 0.1, 3), None])
        records += family(rule, rng.random(8) * 100, seeds=4)
        records += [record(rule, "raw", seed, level + seed) for seed in range(4)]
    records += runs("d", "scaled", [0, 1, 2])
    page, table = make([x for x in records if x["rule"] != absent], "--export=out")

    own = [x for x in read_results(tmp_path / "run") if x["rule"] == "a"]
    scaled = [x["normalized_score"] for x in own if x["env"] == "scaled"]
    scaled[-1] = min(0, *scaled[:-1])
    tasks = [y for x in own if x["env"] == "family" for y in x["normalized_task_scores"]]
    alone = EvaluationResult(own).iqm()["a"]
    assert alone.value == pytest.approx(scipy.stats.trim_mean(scaled * 8 + tasks, 0.25))
    text = "{:.3f} [{:.3f}, {:.3f}]".format(*alone)
    assert ["a", text] in rows(page, "IQM")
    assert re.search(rf"(?m)^a +{re.escape(text)}", table)
    [row] = [x for x in read_csv(tmp_path / "out" / "iqm.csv") if x["method"] == "a"]
    assert [float(row[key]) for key in ("IQM", "low", "high")] == pytest.approx(alone)
    assert "The IQM leaves out raw, for want of reference scores." in page


def test_without_reference_scores_only_one_environment_has_an_iqm(make):
    def raw(env):
        return [record(x, env, i, i + 10 * (x == "b")) for x in "ab" for i in range(4)]

    unscaled = [x | {"normalized_score": None, "unfinished_episodes": 0} for x in raw("e")]
    assert re.search(r"raw scores on e.*b +11.50.*a +1.500", results_table(unscaled), re.S)
    assert EvaluationResult(unscaled).iqm()["b"].value == 11.5
    assert EvaluationResult(unscaled).figure("iqm").axes[0].get_xlabel().endswith("raw scores")
    page, _ = make(raw("e") + raw("f"))
    both = EvaluationResult(read_results(Path("run")))
    assert np.isnan(both.iqm()["b"]).all()
    with pytest.raises(InputError, match="give them reference scores"):
        both.figure("iqm")
    assert "<h2>IQM</h2>" not in page
    assert "b is best: it clearly beats a." in page
    assert "There is no IQM over e and f" in page


@pytest.mark.parametrize(
    ("score", "text"),
    [(0.0012, "0.00120"), (-3e-7, "-3.00e-07"), (0.0099999, "0.0100"), (2.5e9, "2.50e+09")],
)
def test_a_score_keeps_its_significant_digits_in_every_table(make, score, text):
    page, table = make(runs("r", "e", [score]))
    assert rows(page, "Final scores")[0][2] == text
    assert table.splitlines()[2].split()[3:] == [text] * 3
    point = PointStatus(name="x", values={}, status="finished", scores={"e": score})
    assert f" {text} " in sweep_table([point])
    assert success_table(runs("r", "e", [score])).endswith(text)


def test_scores_that_differ_late_can_be_told_apart(make):
    page, table = make(family("r", 1e5 + np.zeros(20), seeds=4))
    assert "100000.00 100000.10 100000.20 100000.30" in table
    assert rows(page, "Final scores")[0][2] == "100000.15 [99999.87, 100000.43]"


def test_a_familys_final_score_has_the_interval_that_its_band_has(make, tmp_path):
    # The tasks are 100 apart and the seeds 0.1, and the seeds alone make the band.
    records = family("a", np.arange(16) * 100, seeds=4)
    page, table = make(records, "--export=.")
    [row] = read_csv(tmp_path / "scores.csv")
    margin = 3.182 * np.std([0, 0.1, 0.2, 0.3], ddof=1) / 2 + 0.15 * (1 - 0.05**0.25)
    ends = [float(row["low"]), float(row["high"])]
    assert ends == pytest.approx([750.15 - margin, 750.15 + margin], abs=1e-3)
    [axes] = plots.learning_curves([x | {"method": "a"} for x in records]).axes
    heights = axes.collections[0].get_paths()[0].vertices[:, 1]
    assert [heights.min(), heights.max()] == pytest.approx(ends)
    assert rows(page, "IQM")[0][-1] in table
    tasks = read_csv(tmp_path / "task_scores.csv")
    assert len(tasks) == 64
    assert [tasks[3][key] for key in ("task", "score", "normalized_score")] == ["3", "300.0", "3.0"]


def test_a_familys_tasks_are_a_sample_in_the_summaries(make):
    page, _ = make(family("a", [5, 20, 50, 74]) + family("b", [6, 21, 51, 70]))
    low, high = map(float, re.search(r"\[(.*), (.*)\]", rows(page, "IQM")[0][-1]).groups())
    assert high - low > 0.5
    assert rows(page, "Probability of improvement") == [["b", "a", "0.750 [0.194, 0.994]"]]


def test_a_family_without_normalised_task_scores_says_what_is_left_out(make):
    for text in make(family("a", [5, 74], normalized_task_scores=None)):
        assert "its tasks are averaged first" in text


@pytest.mark.parametrize(("steps", "is_named"), [(110, False), (200, True)])
def test_a_comparison_at_unequal_budgets_says_so(make, steps, is_named):
    longer = [x | {"steps": steps} for x in family("b", [6, 21])]
    for text in make(family("a", [5, 20]) + longer):
        assert bool(re.search(r"unequal numbers of steps on \S+ \(100 to ", text)) == is_named


def test_a_rule_on_another_environment_leaves_the_rest_compared(make):
    records = runs("ppo", "catch", [1, 3]) + runs("actor_critic", "catch", [0, 2])
    page, table = make(records + runs("grpo", "tools", [1, 2]))
    [[*pair, chance]] = rows(page, "Probability of improvement")
    assert (pair, chance[:5]) == (["ppo", "actor_critic"], "0.750")
    assert re.search("ppo +actor_critic +0.750", table)
    assert "for not having run on all of these environments: grpo." in page


def test_each_set_of_rules_is_compared_on_all_that_it_shares(make):
    scores = {"a e": 1, "b e": 0, "c e": 2, "a f": 0, "b f": 1}
    page, _ = make([x for key, score in scores.items() for x in runs(*key.split(), [score])])
    assert rows(page, "IQM") == [["a", "0.500"], ["b", "0.500"]]
    assert rows(page, "IQM (2)") == [["c", "2.000"], ["a", "1.000"], ["b", "0.000"]]


def test_an_export_has_the_tables_and_fonts_for_a_paper(make, tmp_path):
    make(runs("[a]_%|", "e", [1, 2, 3]) + runs("\\input{b}", "e", [0, 0, 0]), "--export=.")
    first, second = read_csv(tmp_path / "scores.csv")
    assert [float(first[key]) for key in ("final score", "worst seed", "best seed")] == [2, 1, 3]
    assert second["low"] == ""
    for name in ("scores", "iqm", "probability_of_improvement"):
        assert read_csv(tmp_path / f"{name}.csv")[0]["method"] == "[a]_%|"
        assert r"\textbackslash{}input\{b\}" in (tmp_path / f"{name}.tex").read_text()
    assert r"{}[a]\_\allowbreak{}\%\textbar{} " in (tmp_path / "iqm.tex").read_text()
    assert (tmp_path / "iqm.tex").read_text().startswith("% Interquartile mean of normalised")
    figure = (tmp_path / "iqm.pdf").read_bytes()
    assert b"/FontFile2" in figure
    assert b"/Type3" not in figure


def test_a_control_character_in_a_name_is_spelled_out_everywhere(make, tmp_path):
    page, table = make(runs("a\x07\x00\n\uffff", "e\x1b[2J", [1, 2, 3]), "--export=out")
    images = [base64.b64decode(image) for image in re.findall('base64,([^"]*)', page)]
    assert len([ElementTree.fromstring(image) for image in images]) == 3
    exported = [(tmp_path / "out" / name).read_text() for name in ("iqm.tex", "results.csv")]
    for text in (page, table, *exported):
        assert "x07" in text
        assert not re.search("[\x00\x07\x1b\uffff]", text)


@pytest.mark.parametrize("value", [0.7, -200])
@pytest.mark.parametrize(("change", "spanned"), [(1e-7, 0.11), (1e-3, 1.1e-3)])
def test_an_axis_magnifies_a_small_change_but_not_a_constants_rounding(value, change, spanned):
    series = [value, value * (1 + change)]
    metrics = [{"step": step, "policy_entropy": x} for step, x in enumerate(series)]
    figures = (
        analysis.scalars_figure({"e": [SimpleNamespace(scalars={"discount": series})]}),
        plots.learning_curves([record("r", "e", 0, 0) | {"method": "r", "curve_returns": series}]),
        plots.discovery_curves({"r": metrics}),
    )
    for figure in figures:
        assert np.ptp(figure.axes[0].get_ylim()) == pytest.approx(spanned * abs(value), rel=0.01)


def test_a_bar_ends_where_its_interval_does():
    scores = [np.array([0.2, 0.5, 0.9])]
    figure = plots.interquartile_means({"r": interquartile_mean(scores)})
    figure.draw_without_rendering()
    [axes] = figure.axes
    drawn = [*axes.patches, *(line for line in axes.lines if len(line.get_xdata()) > 1)]
    [bar] = [x.get_window_extent().transformed(axes.transData.inverted()) for x in drawn]
    assert (bar.x0, bar.x1) == pytest.approx(interquartile_mean(scores)[1:])
    assert drawn[0].get_linewidth() == 0  # A stroke's cap would reach further.
