"""The intervals of methods that were discovered several times."""

import numpy as np
import pytest
import scipy.stats

from benchmarks.study_coverage import Case, rates
from disco._src.evaluation.summary.discoveries import difference, mean_iqm, sample_of
from disco._src.evaluation.summary.statistics import probability_of_improvement


def steady(*scores, tasks=0.0):
    """Discoveries whose 40 runs differ only by what `tasks` [40] adds."""
    return sample_of([[np.full((1, 40), x) + tasks] for x in scores])


def test_with_runs_that_agree_it_is_students_interval_and_two_thirds_more():
    value, low, high = mean_iqm(steady(0.4, 0.5, 0.6))
    margin = scipy.stats.t.ppf(0.975, 2) * 0.1 / 3**0.5 * 5 / 3
    assert (value, low, high) == pytest.approx((0.5, 0.5 - margin, 0.5 + margin), abs=1e-3)


@pytest.mark.parametrize("pairs", [1, 10])
def test_a_difference_of_equal_spreads_has_welchs_interval_at_bonferronis_level(pairs):
    ours, theirs = [0.6, 0.7, 0.8], [0.1, 0.2, 0.3]
    test = scipy.stats.ttest_ind(ours, theirs, equal_var=False)
    _, *ends = difference(steady(*ours), steady(*theirs), pairs)
    assert ends == pytest.approx(test.confidence_interval(1 - 0.05 / pairs), abs=2e-3)


def test_a_task_that_is_hard_for_both_widens_each_score_and_not_their_difference():
    tasks = np.linspace(-0.3, 0.3, 40)
    ours, theirs = steady(0.59, 0.6, 0.61, tasks=tasks), steady(0.52, 0.53, 0.54, tasks=tasks)
    assert mean_iqm(ours).low < mean_iqm(theirs).value
    assert difference(ours, theirs).low > 0
    assert difference(ours, steady(0.52, 0.53, 0.54, tasks=tasks[::-1])).low < 0


def test_one_discovery_has_no_interval_and_a_fixed_rule_can_be_compared():
    runs = [[np.linspace(0.1, 0.2, 40)]]
    assert np.isnan(mean_iqm(sample_of(runs)).low)
    assert np.isnan(difference(steady(0.8, 0.81, 0.82), sample_of(runs)).low)
    assert difference(steady(0.8, 0.81, 0.82), sample_of(runs, is_fixed=True)).low > 0


def test_many_runs_of_three_discoveries_count_as_three_trials():
    wins = probability_of_improvement([np.ones(3000)], [np.zeros(3000)], discoveries=3)
    assert wins.low == pytest.approx(0.025 ** (1 / 3), abs=1e-3)


@pytest.mark.parametrize(
    "case",
    [
        Case("normal", 1, 2, "20 tasks"),
        Case("normal", 100, 3, "3 environments"),
        Case("skewed down", 10, 3, "20 tasks"),
        Case("heavy-tailed", 0, 5, "1 environment"),
    ],
    ids=str,
)
def test_the_intervals_cover_the_truth_and_equal_conditions_are_seldom_called_different(case):
    found = rates(case, trials=300)
    assert found.pop("covered") >= 0.93
    assert found.pop("found") > 0.05
    assert max(found.values()) <= 0.07
