"""Intervals, the interquartile mean and performance profiles."""

import itertools
import math

import numpy as np
import pytest
import scipy.stats

from benchmarks import coverage
from disco._src.evaluation.summary.statistics import (
    interquartile_mean,
    mean_over_seeds,
    performance_profile,
    probability_of_improvement,
)


def test_the_interquartile_mean_ignores_the_outer_quarters():
    assert interquartile_mean([np.array([0, 1, 2, 3]), np.array([4, 5, 6, 100])]).value == 3.5


def slow_iqm(scores):
    """Repeats each environment's runs until all have as many, and drops the outer quarters."""
    size = math.lcm(*(np.size(x) for x in scores))
    runs = sorted(run for x in scores for run in list(np.ravel(x)) * (size // np.size(x)))
    return np.mean(runs[len(runs) // 4 : len(runs) - len(runs) // 4])


@pytest.mark.parametrize(
    "shapes",
    [[5], [3, 3, 3], [8] * 6, [10, 3], [4, 6, 3], [(3, 4)], [(1, 7)], [(2, 5), 4]],
    ids=str,
)
def test_it_agrees_with_a_slow_implementation_in_any_order(shapes):
    rng = np.random.default_rng(1)
    scores = [rng.normal(i / 4, 0.3, shape) for i, shape in enumerate(shapes)]
    scores = [x + np.arange(x.shape[-1]) * (x.ndim - 1) / 4 for x in scores]
    value, low, high = estimate = interquartile_mean(scores)
    assert low < value == pytest.approx(slow_iqm(scores))
    assert value < high
    assert interquartile_mean([x[::-1] for x in scores[::-1]]) == pytest.approx(estimate)


def test_with_many_seeds_its_interval_is_as_narrow_as_scipys_for_a_trimmed_mean():
    scores = np.random.default_rng(0).normal(0.5, 0.1, 4000)
    low, high = scipy.stats.mstats.trimmed_mean_ci(scores, (0.25, 0.25))
    estimate = interquartile_mean([scores])
    assert estimate.high - estimate.low == pytest.approx(high - low, rel=0.05)


def test_four_seeds_that_all_learn_do_not_show_that_every_seed_would():
    # Four draws miss a share of 1 - 0.05^(1/4) one time in twenty. A quarter of it is trimmed.
    failing = 1 - 0.05**0.25
    assert interquartile_mean([np.ones(4)]) == pytest.approx((1, 1 - (failing - 0.25) / 0.5, 1))


def test_too_few_runs_or_raw_runs_that_agree_give_no_interval():
    for value, *interval in (
        interquartile_mean([np.array([0.5])] * 2),
        interquartile_mean([np.array([0, 1])]),
        interquartile_mean([np.linspace(0, 1, 10), np.array([0.5])]),
        interquartile_mean([np.linspace(0, 1, 15)], normalized=False),
        mean_over_seeds(np.linspace(0, 1, 15)),
        mean_over_seeds(np.linspace(0, 1, 4), tasks=9),
        mean_over_seeds(np.linspace(0, 1, 2), tasks=100),
        mean_over_seeds(np.full(20, 0.1) + 0.4),
    ):
        assert value == pytest.approx(0.5)
        assert np.isnan(interval).all()


def test_the_mean_has_students_margin_and_room_for_seeds_that_it_missed():
    # The deviation is 1, and Student's quantile with two degrees of freedom is 4.303.
    margin = 4.303 / np.sqrt(3) + (1 - 0.05 ** (1 / 3))
    estimate = mean_over_seeds(np.array([1, 2, 3]), tasks=20)
    assert estimate == pytest.approx((2, 2 - margin, 2 + margin), abs=1e-3)
    # Sixteen seeds that all score 500 may hide a sixth that stay at 20.
    low = 500 - 480 * (1 - 0.05 ** (1 / 16))
    assert mean_over_seeds(np.full(16, 500), failure=20) == pytest.approx((500, low, 500))


def test_a_profile_weighs_environments_alike_whatever_their_seeds():
    scores = [np.array([0.2, 0.4, 0.6, 0.8]), np.array([1.0])]
    assert performance_profile(scores, np.array([0, 0.5, 0.9, 1])).tolist() == [1, 0.75, 0.5, 0]


def test_the_probability_of_improvement_counts_ties_half_and_environments_alike():
    # On the first environment, 4.5 of the 6 pairs are won. On the second, none is.
    ours, theirs = [np.array([2, 3]), np.array([0.0])], [np.array([0, 1, 3]), np.array([5.0, 6.0])]
    assert probability_of_improvement(ours, theirs).value == pytest.approx(0.75 / 2)


def test_it_is_mann_and_whitneys_statistic_with_the_exact_binomial_interval():
    ours, theirs = np.random.default_rng(2).normal([[[0.7]], [[0]]], 1, (2, 3, 10)).round(1)
    wins = scipy.stats.mannwhitneyu(ours, theirs, axis=-1).statistic
    assert probability_of_improvement(list(ours), list(theirs)).value == pytest.approx(
        wins.mean() / 100
    )
    # Three environments of four seeds, or of four tasks, are 12 trials. Two thirds are won.
    exact = scipy.stats.binomtest(8, 12).proportion_ci(method="exact")
    for ours_shape, theirs_shape in ((4, 9), ((2, 4), (5, 4))):
        ours = [np.full(ours_shape, score) for score in (1, 1, -1)]
        estimate = probability_of_improvement(ours, [np.zeros(theirs_shape)] * 3)
        assert estimate == pytest.approx((2 / 3, *exact))


@pytest.mark.parametrize(
    ("noise", "layout", "seeds"),
    [
        ("normal", "1 environment", 3),
        ("normal", "6 environments", 4),
        ("skewed: log-normal", "1 environment", 16),
        ("heavy-tailed: Student's, 3 degrees", "2 environments", 4),
        ("bounded: cut off at 0 and 1", "16 tasks", 4),
        ("bimodal: a fifth fail, in noise", "6 environments", 4),
    ],
)
def test_every_interval_that_is_given_covers_the_truth(noise, layout, seeds):
    found = coverage.coverage(noise, layout, seeds, trials=300)
    assert {"IQM", "improvement"} <= found.keys()
    assert min(x.share for x in found.values()) >= 0.93


@pytest.mark.parametrize("levels", [[1], [0.3, 1], [0.8, 1]], ids=str)
@pytest.mark.parametrize("seeds", [3, 4, 5, 10])
def test_the_iqms_interval_covers_it_whatever_share_of_seeds_learn(levels, seeds):
    """Exactly, over every count of seeds that learn on each environment."""
    chances = np.linspace(0.05, 0.95, 19)
    learns = np.arange(1000) < 1000 * chances[:, None]
    truths = np.array([scipy.stats.trim_mean(np.outer(levels, x), 0.25, None) for x in learns])
    covered = np.zeros(len(chances))
    for counts in itertools.product(range(seeds + 1), repeat=len(levels)):
        scores = [x * (np.arange(seeds) < count) for x, count in zip(levels, counts, strict=True)]
        _, low, high = interquartile_mean(scores)
        likelihood = np.prod([scipy.stats.binom.pmf(k, seeds, chances) for k in counts], axis=0)
        covered += likelihood * ((low - 1e-9 <= truths) & (truths <= high + 1e-9))
    assert covered.min() >= 0.93


@pytest.mark.parametrize("seeds", [1, 2, 3, 4, 10])
def test_the_chances_interval_covers_it_against_a_rule_that_always_scores_alike(seeds):
    chances = np.linspace(0.01, 0.99, 99)
    covered = np.zeros(len(chances))
    for wins in range(seeds + 1):
        ours = 1.0 * (np.arange(seeds) < wins)
        _, low, high = probability_of_improvement([ours], [np.full(seeds, 0.5)])
        is_inside = (low <= chances) & (chances <= high)
        covered += scipy.stats.binom.pmf(wins, seeds, chances) * is_inside
    assert covered.min() >= 0.95
