"""Summaries of scores over seeds and environments, after Agarwal et al. (2021).

`scores` is one array [seeds] of normalised scores for each environment.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import scipy.stats

CONFIDENCE = 0.95
_RESAMPLES = 2000


class Estimate(NamedTuple):
    """`low` and `high` are NaN where there are too few seeds for an interval."""

    value: np.ndarray
    low: np.ndarray
    high: np.ndarray


def mean_over_seeds(values: np.ndarray) -> Estimate:
    """[...]: the mean of `values` [seeds, ...], with Student's interval. NaN counts as missing."""
    count = np.sum(~np.isnan(values), axis=0)
    with np.errstate(invalid="ignore", divide="ignore"):
        mean = np.nansum(values, axis=0) / count
        variance = np.nansum((values - mean) ** 2, axis=0) / (count - 1)
        margin = scipy.stats.t.ppf((1 + CONFIDENCE) / 2, count - 1) * np.sqrt(variance / count)
    return Estimate(mean, mean - margin, mean + margin)


def interquartile_mean(scores: Sequence[np.ndarray]) -> Estimate:
    """[]: the mean of the middle half of all runs, with a bootstrap over each one's seeds."""
    rng = np.random.default_rng(0)
    value = scipy.stats.trim_mean(np.concatenate(scores), 0.25)
    if max(map(len, scores)) < 2:
        return Estimate(value, np.array(np.nan), np.array(np.nan))
    # scipy's own bootstrap refuses an environment that has a single seed.
    resampled = np.concatenate([rng.choice(x, (_RESAMPLES, len(x))) for x in scores], axis=1)
    tails = [(1 - CONFIDENCE) / 2, (1 + CONFIDENCE) / 2]
    return Estimate(value, *np.quantile(scipy.stats.trim_mean(resampled, 0.25, axis=1), tails))


def performance_profile(scores: Sequence[np.ndarray], thresholds: np.ndarray) -> np.ndarray:
    """[N]: the share of runs above each of `thresholds` [N]. Environments weigh the same."""
    return np.mean([np.mean(x[:, None] > thresholds, axis=0) for x in scores], axis=0)
