"""Intervals for a method that was discovered several times, each with another seed.

The method's score is the mean over discoveries of each rule's IQM. Two things are sampled: the
discoveries, and the seeds or tasks on which all their rules are scored. Each has Student's margin,
and the two add in squares (Banerjee 1961). Resampling both would be too narrow, as three values
resample to little of their population's spread.

No interval allows for a kind of discovery that the sample lacks.
benchmarks/coverage.py measures what that costs, and how often each interval holds the truth.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import scipy

from disco._src.evaluation.summary import statistics
from disco._src.evaluation.summary.statistics import CONFIDENCE, Interval

# Where scores have an exponential tail, Student's interval for three holds the mean 88% of the
# time. With this much more of its margin, that is 94%.
_FOR_SKEW = 2 / 3


class Sample(NamedTuple):
    """What one method's runs say of its score. A fixed rule is one discovery that cannot vary."""

    iqms: np.ndarray  # [discoveries]
    influences: Sequence[np.ndarray]  # For each environment, [draws]: the mean over discoveries.
    missed_runs: np.ndarray  # [2]: how far runs that it missed could lower the score, and raise it.
    is_enough: bool  # For an interval.


def sample_of(
    discoveries: Sequence[Sequence[np.ndarray]], normalized: bool = True, is_fixed: bool = False
) -> Sample:
    """Each of `discoveries` is one rule's `scores`, as in statistics.py."""
    iqms, by_discovery = zip(*map(statistics.influences, discoveries), strict=True)
    influences = [np.mean(_paired(on_env), axis=0) for on_env in zip(*by_discovery, strict=True)]
    pooled = [np.concatenate(on_env, axis=None) for on_env in zip(*discoveries, strict=True)]
    missed_runs = statistics.missed_runs_margins(pooled, normalized)
    is_enough = all(statistics.has_enough_runs(x, normalized) for x in discoveries)
    is_enough &= is_fixed or len(iqms) > 1
    return Sample(np.array(iqms), influences, missed_runs, is_enough)


def mean_iqm(sample: Sample) -> Interval:
    """[]: the interval is for endless discoveries, each scored on endless seeds or tasks."""
    return _interval(sample.iqms.mean(), [sample], sample.influences, sample.missed_runs, 1)


def difference(ours: Sample, theirs: Sample, pairs: int = 1) -> Interval:
    """[]: our score less theirs. The intervals of so many `pairs` all hold at once, by Bonferroni.

    The runs meet draw by draw, so a task that is hard for both widens nothing.
    """
    value = ours.iqms.mean() - theirs.iqms.mean()
    on_envs = zip(ours.influences, theirs.influences, strict=True)
    influences = [np.subtract(*_paired(both)) for both in on_envs]
    missed_runs = np.hypot(ours.missed_runs, theirs.missed_runs[::-1])
    return _interval(value, [ours, theirs], influences, missed_runs, pairs)


def _interval(
    value: np.ndarray,
    samples: Sequence[Sample],
    influences: Sequence[np.ndarray],
    missed_runs: np.ndarray,
    count: int,
) -> Interval:
    """One of `count` that hold at once. `missed_runs` [2] is as in a `Sample`."""
    if not all(x.is_enough for x in samples):
        return Interval(value, *np.full(2, np.nan))
    tail = (1 - CONFIDENCE) / 2 / count
    varying = [x.iqms for x in samples if len(x.iqms) > 1]
    between = _margin(varying, tail) * (1 + _FOR_SKEW * _imbalance(varying) ** 2)
    within = np.maximum(_margin(influences, tail) / len(influences), missed_runs)
    below, above = np.hypot(between, within)
    return statistics.unless_empty(value, value - below, value + above)


def _margin(samples: Sequence[np.ndarray], tail: float) -> float:
    """Student's, for the sum of the means of `samples`, with Satterthwaite's degrees of freedom."""
    sizes = np.array([len(x) for x in samples])
    if not (variances := _variances(samples)).any():
        return 0
    freedom = 1 / np.sum((variances / variances.sum()) ** 2 / (sizes - 1))
    # The formula trusts a small sample that happens to agree, so each counts as the smallest.
    freedom = min(freedom, len(sizes) * (sizes.min() - 1))
    return scipy.special.stdtrit(freedom, 1 - tail) * math.sqrt(variances.sum())


def _imbalance(samples: Sequence[np.ndarray]) -> float:
    """1 if one of two `samples` has all the variance, and 0 if half. Then their skews cancel."""
    if not (variances := _variances(samples)).any():
        return 0
    return 2 * variances.max() / variances.sum() - 1


def _variances(samples: Sequence[np.ndarray]) -> np.ndarray:
    """[samples]: of each one's mean."""
    return np.array([x.var(ddof=1) / len(x) for x in samples])


def _paired(draws: Sequence[np.ndarray]) -> list[np.ndarray]:
    """The draws that all have. Leaving out the rest overstates the variance."""
    common = min(map(len, draws))
    return [x[:common] for x in draws]
