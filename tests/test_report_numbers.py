"""The numbers that a report states and draws, and what it exports for a paper."""

import base64
import csv
import html
import re
from types import SimpleNamespace
from xml.etree import ElementTree

import numpy as np
import pytest
from records import record, write_run

from disco._src.report import analysis, plots
from disco._src.report.table import results_table
from disco._src.storage.results import read_results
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
    assert rows(page, "IQM") == [["r", "0.500"]]
    assert re.search(r"^r +0.500$", table, re.MULTILINE)
    assert [row[-1] for row in rows(page, "Learning curves")] == ["1.000", "0.000"]


@pytest.mark.parametrize(("seeds", "high"), [(2, "0.658"), (4, "0.490")])
def test_a_few_seeds_that_never_overlap_leave_the_order_in_doubt(make, seeds, high):
    # Wilson's bound after no success in n trials is 1.96² / (n + 1.96²).
    page, table = make(runs("a", "e", range(seeds)) + runs("b", "e", range(9, 9 + seeds)))
    assert rows(page, "Probability of improvement") == [["a", "b", f"0.000 [0.000, {high}]"]]
    assert f"0.000 [0.000, {high}]" in table
    assert "too narrow" in page


def test_the_ends_of_a_narrow_interval_can_be_told_apart(make):
    page, _ = make(runs("r", "e", [1e-5, 2e-5, 3e-5]))
    assert rows(page, "IQM") == [["r", "0.00002 [0.00001, 0.00003]"]]


def test_a_familys_intervals_include_its_tasks_and_the_csv_has_each(make, tmp_path):
    page, table = make(family("a", [5, 20, 50, 74]) + family("b", [6, 21, 51, 70]), "--export=.")
    for title, width in (("IQM", 0.5), ("Learning curves", 50)):
        low, high = map(float, re.search(r"\[(.*), (.*)\]", rows(page, title)[0][-1]).groups())
        assert high - low > width
    assert rows(page, "IQM")[0][-1] in table
    assert rows(page, "Probability of improvement")[0][-1] == "0.250 [0.046, 0.699]"  # 1 of 4.
    tasks = read_csv(tmp_path / "task_scores.csv")
    assert len(tasks) == 24
    assert [tasks[3][key] for key in ("task", "score", "normalized_score")] == ["3", "74.0", "0.74"]


def test_a_family_without_normalised_task_scores_says_what_is_left_out(make):
    for text in make(family("a", [5, 74], normalized_task_scores=None)):
        assert "its tasks are averaged first" in text


@pytest.mark.parametrize(("steps", "is_named"), [(110, False), (200, True)])
def test_a_comparison_at_unequal_budgets_says_so(make, steps, is_named):
    longer = [x | {"steps": steps} for x in family("b", [6, 21])]
    for text in make(family("a", [5, 20]) + longer):
        assert bool(re.search(r"unequal numbers of steps on \S+ \(100 to ", text)) == is_named


@pytest.mark.parametrize(("reference", "iqm"), [(10, "0.200"), (20, "0.000")])
def test_runs_on_two_scales_share_one_and_say_so(make, reference, iqm):
    def scored(rule, score, top):
        return record(rule, "e", 0, score, normalized_score=score / top, reference_scores=[0, top])

    page, _ = make([scored("a", 2, 10), scored("b", 4, reference)])
    assert rows(page, "IQM")[0] == ["a", iqm]
    assert ("do not share reference scores on e," in page) == (reference != 10)


def test_a_rule_on_another_environment_leaves_the_rest_compared(make):
    records = runs("ppo", "catch", [1, 3]) + runs("actor_critic", "catch", [0, 2])
    page, table = make(records + runs("grpo", "tools", [1, 2]))
    [[*pair, chance]] = rows(page, "Probability of improvement")
    assert (pair, chance[:5]) == (["ppo", "actor_critic"], "0.750")
    assert re.search("ppo +actor_critic +0.750", table)
    assert "no other method ran on their environments: grpo." in page


def test_each_set_of_rules_is_compared_on_all_that_it_shares(make):
    scores = {"a e": 1, "b e": 0, "c e": 2, "a f": 0, "b f": 1}
    page, _ = make([x for key, score in scores.items() for x in runs(*key.split(), [score])])
    assert rows(page, "IQM (1)") == [["a", "1.000"], ["b", "0.000"], ["c", "2.000"]]
    assert rows(page, "IQM (2)") == [["a", "0.500"], ["b", "0.500"]]


def test_an_export_has_the_tables_and_fonts_for_a_paper(make, tmp_path):
    make(runs("[a]_%|", "e", [1, 2, 3]) + runs("\\input{b}", "e", [0, 0, 0]), "--export=.")
    first, second = read_csv(tmp_path / "scores.csv")
    found = [float(first[key]) for key in ("final score", "low", "high")]
    assert found == pytest.approx([2, 2 - 4.303 / 3**0.5, 2 + 4.303 / 3**0.5], abs=1e-3)
    assert second["low"] == ""
    for name in ("scores", "iqm", "probability_of_improvement"):
        assert read_csv(tmp_path / f"{name}.csv")[0]["method"] == "[a]_%|"
        assert r"\textbackslash{}input\{b\}" in (tmp_path / f"{name}.tex").read_text()
    assert "\n {}[a]\\_\\%\\textbar{} " in (tmp_path / "iqm.tex").read_text()
    assert (tmp_path / "iqm.tex").read_text().startswith("% The interquartile mean over e.")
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


def test_a_band_is_students_whole_interval():
    records = [
        x | {"method": "r", "curve_returns": [0, x["score"]]} for x in runs("r", "e", [0, 1])
    ]
    [axes] = plots.learning_curves(records).axes
    heights = np.concatenate([path.vertices[:, 1] for path in axes.collections[0].get_paths()])
    assert (heights.min(), heights.max()) == pytest.approx((0.5 - 6.353, 0.5 + 6.353), abs=1e-3)
    assert axes.get_ylim()[1] >= heights.max()


def test_a_point_that_some_seeds_lack_does_not_flatten_the_curve():
    curves = zip(runs("r", "e", [0, 0, 0]), ([0, 0], [1, 0], [None, 0]), strict=True)
    [axes] = plots.learning_curves(
        [x | {"method": "r", "curve_returns": y} for x, y in curves]
    ).axes
    assert axes.get_ylim() == pytest.approx((0, 0.5), abs=0.05)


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
    # One resampling in 27 is all lowest, and one all highest.
    figure = plots.interquartile_means({"r": [np.array([0.2, 0.5, 0.9])]})
    figure.draw_without_rendering()
    [axes] = figure.axes
    drawn = [*axes.patches, *(line for line in axes.lines if len(line.get_xdata()) > 1)]
    [bar] = [x.get_window_extent().transformed(axes.transData.inverted()) for x in drawn]
    assert (bar.x0, bar.x1) == pytest.approx((0.2, 0.9))
    assert drawn[0].get_linewidth() == 0  # A stroke's cap would reach further.
