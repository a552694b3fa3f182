"""Summaries of scores over seeds and environments, after Agarwal et al. (2021).

`scores` holds one array of normalised scores for each environment: [seeds], or [seeds, tasks] for
a family of tasks. Every environment weighs the same, whatever its numbers of seeds and tasks.
"""

import math
from collections.abc import Sequence
from statistics import harmonic_mean
from typing import NamedTuple

import numpy as np
import scipy.special

CONFIDENCE = 0.95
_UPPER_TAIL = (1 + CONFIDENCE) / 2
_RESAMPLES = 2000
_MIN_RESAMPLED = 3  # A bootstrap of two runs spans just those two, and so misses half the time.


class Interval(NamedTuple):
    """`low` and `high` are NaN where the runs are too few, or too alike, to give an interval."""

    value: np.ndarray
    low: np.ndarray
    high: np.ndarray


def mean_over_seeds(values: np.ndarray) -> Interval:
    """[...]: the mean of `values` [seeds, ...], with Student's interval. NaN counts as missing."""
    count = np.sum(~np.isnan(values), axis=0)
    with np.errstate(invalid="ignore", divide="ignore"):
        mean = np.nansum(values, axis=0) / count
        variance = np.nansum((values - mean) ** 2, axis=0) / (count - 1)
        margin = scipy.special.stdtrit(count - 1, _UPPER_TAIL) * np.sqrt(variance / count)
    return _unless_empty(mean, mean - margin, mean + margin)


def mean_over_seeds_and_tasks(values: np.ndarray) -> Interval:
    """[]: the mean of `values` [seeds] or [seeds, tasks], without the seeds that have a NaN.

    The interval is the wider of Student's over the seeds' means and over the tasks' means.
    """
    values = _by_task(values)
    values = values[~np.isnan(values).any(axis=1)]
    seeds = mean_over_seeds(values.mean(axis=1))
    tasks = mean_over_seeds(mean_over_seeds(values).value)
    return Interval(seeds.value, np.fmin(seeds.low, tasks.low), np.fmax(seeds.high, tasks.high))


def interquartile_mean(scores: Sequence[np.ndarray]) -> Interval:
    """[]: the mean of the middle half of all runs, with a stratified percentile bootstrap.

    This is rliable's IQM, once each environment's runs are repeated until all have as many. The
    bootstrap draws a family's tasks and then each task's seeds, as its `task_bootstrap` does.
    """
    strata = [_by_task(x) for x in scores]
    weights = np.concatenate([np.full(x.size, 1 / (x.size * len(strata))) for x in strata])
    repeated = len(strata) * math.lcm(*(x.size for x in strata))
    cut = repeated // 4 / repeated  # rliable cuts whole runs, rounding down.

    def statistic(runs: np.ndarray) -> np.ndarray:
        """[...] from [..., runs]. A run counts by the part of its weight between the cuts."""
        order = np.argsort(runs, axis=-1)
        edges = np.cumsum(weights[order], axis=-1).clip(cut, 1 - cut)
        inside = np.diff(edges, axis=-1, prepend=cut)
        return np.average(np.take_along_axis(runs, order, axis=-1), axis=-1, weights=inside)

    def resample(x: np.ndarray) -> np.ndarray:
        """[resamples, seeds * tasks]"""
        seeds = rng.integers(x.shape[0], size=(_RESAMPLES, *x.shape))
        tasks = rng.integers(x.shape[1], size=(_RESAMPLES, 1, x.shape[1]))
        return x[seeds, tasks].reshape(_RESAMPLES, -1)

    value, rng = statistic(np.concatenate(strata, axis=None)), np.random.default_rng(0)
    if min(max(x.shape) for x in strata) < _MIN_RESAMPLED:
        return _unless_empty(value, value, value)
    resampled = statistic(np.hstack([resample(x) for x in strata]))
    return _unless_empty(value, *np.quantile(resampled, [1 - _UPPER_TAIL, _UPPER_TAIL]))


def probability_of_improvement(
    ours: Sequence[np.ndarray], theirs: Sequence[np.ndarray]
) -> Interval:
    """[]: the chance that a run of ours beats one of theirs, on an environment drawn at random.

    Runs meet task by task, and a tie counts half. The interval is Wilson's, since a bootstrap has
    no width once every run of one side beats every run of the other. An environment's estimate has
    a variance of at most p(1 - p) / n, where n counts a family's tasks, or else the smaller side's
    seeds.
    """
    chances, sizes = [], []
    for x, y in zip(map(_by_task, ours), map(_by_task, theirs), strict=True):
        chances.append(np.mean(1 + np.sign(x[:, None] - y)) / 2)
        sizes.append(x.shape[1] if x.shape[1] > 1 else min(len(x), len(y)))
    chance = np.mean(chances)
    k = scipy.special.ndtri(_UPPER_TAIL) ** 2 / (len(sizes) * harmonic_mean(sizes))  # z² / n
    margin = np.sqrt(k * chance * (1 - chance) + k**2 / 4)
    return Interval(chance, *np.clip((chance + k / 2 + margin * np.array([-1, 1])) / (1 + k), 0, 1))


def performance_profile(scores: Sequence[np.ndarray], thresholds: np.ndarray) -> np.ndarray:
    """[N]: the fraction of runs above each of `thresholds` [N]."""
    return np.mean([np.mean(x.reshape(-1, 1) > thresholds, axis=0) for x in scores], axis=0)


def area_under_curve(steps: Sequence[int], returns: Sequence[float] | np.ndarray) -> float:
    """The mean over a lifetime of `returns` [P], each of the episodes that ended by `steps` [P]."""
    if np.isnan(filled := _without_gaps(np.asarray(returns, float))).all():
        return math.nan
    return float(np.average(filled, weights=np.diff(steps, prepend=0)))


def mean_curve(returns: np.ndarray) -> np.ndarray:
    """[P]: the mean over tasks of `returns` [P, tasks], and NaN where no task's episode ended."""
    filled = np.mean([_without_gaps(of_task) for of_task in returns.T], axis=0)
    return np.where(np.isnan(returns).all(axis=1), np.nan, filled)


def _without_gaps(returns: np.ndarray) -> np.ndarray:
    """[P]: a stretch in which no episode ended takes the return of the next to end, which were then
    being played. One at the very end takes that of the last.
    """
    if not (known := np.flatnonzero(~np.isnan(returns))).size:
        return returns
    return returns[known[np.searchsorted(known, np.arange(len(returns))).clip(max=len(known) - 1)]]


def _by_task(scores: np.ndarray) -> np.ndarray:
    """[seeds, tasks]"""
    return np.reshape(scores, (len(scores), -1))


def _unless_empty(value: np.ndarray, low: np.ndarray, high: np.ndarray) -> Interval:
    """Runs that agree to within rounding do not show that the next one would."""
    empty = np.isclose(low, high, rtol=1e-6, atol=1e-12)
    return Interval(value, np.where(empty, np.nan, low)[()], np.where(empty, np.nan, high)[()])
