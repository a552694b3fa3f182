"""Learning curves where episodes are long, and titles where names are."""

from pathlib import Path

import numpy as np
import pytest
from records import record

import disco
from disco._src.evaluation.results import read_results
from disco._src.evaluation.summary import plots

STORED = Path(__file__).parents[2] / "benchmarks/transfer/results/test"


def panel(*curves, **more):
    """Of one method, with a seed for each curve of returns."""
    steps = {"curve_steps": list(range(1, len(curves[0]) + 1)), "method": "r"}
    records = [record("r", "e", i, 0) | steps | {"curve_returns": x} for i, x in enumerate(curves)]
    [axes] = plots.learning_curves([x | more for x in records]).axes
    return axes


def mean_line(axes):
    return axes.lines[0].get_xydata().tolist()


def test_episodes_of_one_length_make_an_unbroken_line():
    axes = panel([None, 1, None, None, 3], [None, 3, None, None, 5])
    assert mean_line(axes) == [[2, 2], [5, 4]]


def test_a_curve_does_not_start_with_the_seeds_that_finished_early():
    lucky, unlucky = [1, None, 0, None, 0.5], [None, None, 0, None, 0.5]
    assert mean_line(panel(lucky, unlucky)) == [[3, 0], [5, 0.5]]
    assert mean_line(panel(lucky, [None, 1, *unlucky[2:]])) == [[3, 0], [5, 0.5]]


def test_seeds_that_never_end_episodes_together_still_have_a_curve():
    assert mean_line(panel([1, None, 3, None], [None, 1, None, 5])) == [[2, 1], [4, 4]]


def test_a_point_waits_for_as_many_episodes_as_an_agent_plays_at_once():
    # Two of eight copies find the goal early, and the other six run out of time.
    counts = {"curve_episodes": [1, 1, 0, 6, 8], "agent": {"num_envs": 8}}
    assert mean_line(panel([1, 1, None, 0, 0.5], **counts)) == [[4, 0.25], [5, 0.5]]


def test_a_record_counts_the_episodes_of_each_point():
    agent = {"num_envs": 4, "rollout_length": 4, "network": {"torso": [4]}}
    options = {"steps": 320, "seeds": 1, "config": {"agent": agent, "episodes": 2}}
    [run] = disco.evaluate("actor_critic", "catch/3x3", **options).records
    assert run["curve_episodes"] == [8] * 20  # An episode takes two steps.


def test_a_seed_that_diverged_does_not_end_the_others_curve():
    records = [record("r", "e", 0, 2.0), record("r", "e", 1, np.nan)]
    [axes] = plots.learning_curves([x | {"method": "r"} for x in records]).axes
    assert mean_line(axes) == [[100, 2]]


def test_a_panel_with_no_curve_says_why():
    assert "episodes ended" in panel([None, None]).texts[0].get_text()


def test_too_few_seeds_for_a_band_are_each_drawn():
    axes = panel([0, 1], [2, 5])
    assert [list(line.get_ydata()) for line in axes.lines] == [[1, 3], [0, 1], [2, 5]]
    assert not axes.collections


@pytest.mark.parametrize("rule", ["ppo", "actor_critic_retuned"])
def test_the_stored_benchmark_has_whole_curves_that_start_low(rule):
    records = [x | {"method": rule} for x in read_results(STORED / rule)]
    for game, most in (("Freeway", 5), ("Pendulum", -1000), ("FourRooms", 0.6), ("DoorKey", 0.2)):
        [axes] = plots.learning_curves([x for x in records if game in x["env"]]).axes
        returns = axes.lines[0].get_ydata()
        assert np.isfinite(returns).all()
        assert returns[0] < most


def test_titles_are_whole_and_never_read_alike():
    names = [f"gymnax/UmbrellaChain-bsuite:chain_length={n},n_distractor=20,a=1" for n in (20, 30)]
    endless = [f"{'x' * 500}{middle}{'y' * 500}" for middle in "ab"]
    with plots.styled():
        figure = plots.learning_curves([record("r", x, 0, 1, method="r") for x in names + endless])
        figure.draw_without_rendering()
    assert max(axes.title.get_window_extent().x1 for axes in figure.axes) <= figure.bbox.x1
    titles = [axes.get_title().replace("\n", "") for axes in figure.axes]
    assert titles[:2] == names
    assert len(set(titles)) == 4
