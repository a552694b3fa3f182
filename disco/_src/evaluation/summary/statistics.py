"""Summaries of scores over seeds and environments, after Agarwal et al. (2021).

`scores` holds one array of normalised scores for each environment: [seeds], or [seeds, tasks] for
a family of tasks. Every environment weighs the same, whatever its numbers of seeds and tasks.

A few seeds often all learn where one in five would not, and then their spread says nothing of the
error. So beside Student's margin, an interval allows for the largest share of runs that the sample
could have missed, as failures at one end and as successes at the other.
benchmarks/coverage.py measures how often each interval holds the truth.
"""

import math
from collections.abc import Sequence
from statistics import harmonic_mean
from typing import NamedTuple

import numpy as np
import scipy

CONFIDENCE = 0.95
MIN_SEEDS = 3
# Where no scale says what success scores, the runs must show it. This many seeds miss an outcome
# that one in five has 3% of the time.
MIN_RAW_SEEDS = 16
MIN_RAW_AGENTS = 40  # Fewer seeds do on a family of tasks, if they train this many agents.
_MAX_QUARTILES_TRIED = 32
_NEARLY_ALL = 0.9
_TAIL = (1 - CONFIDENCE) / 2


class Interval(NamedTuple):
    """`low` and `high` are NaN where the runs are too few, or too alike, to give an interval."""

    value: np.ndarray
    low: np.ndarray
    high: np.ndarray


def mean_over_seeds(values: np.ndarray, tasks: int = 1, failure: float = math.inf) -> Interval:
    """[...]: the mean of `values` [seeds, ...], each the mean of an agent on each of `tasks`.

    The interval is for the mean of endless seeds on the same tasks. A missed seed scores as the
    worst or the best did. A missed agent scores `failure`, if that is known and reaches lower.
    """
    seeds = len(values)
    mean = values.mean(axis=0)
    if seeds < (MIN_SEEDS if seeds * tasks >= MIN_RAW_AGENTS else MIN_RAW_SEEDS):
        return unless_empty(mean, mean, mean)
    margin = scipy.special.stdtrit(seeds - 1, 1 - _TAIL) * values.std(axis=0, ddof=1) / seeds**0.5
    below = margin + _missed_share(seeds) * (mean - values.min(axis=0))
    above = margin + _missed_share(seeds) * (values.max(axis=0) - mean)
    unseen = _missed_share(seeds * tasks) * np.maximum(mean - failure, 0)
    return unless_empty(mean, mean - np.maximum(below, np.hypot(margin, unseen)), mean + above)


def interquartile_mean(scores: Sequence[np.ndarray], normalized: bool = True) -> Interval:
    """[]: the mean of the middle half of all runs.

    This is rliable's IQM, once each environment's runs are repeated until all have as many. The
    interval is for the IQM of endless seeds on these environments, and of endless tasks of a
    family. A missed run scores 0 or 1 if the scores are `normalized`, or what the worst or the best
    run did if that is further out.
    """
    strata = [_by_task(x) for x in scores]
    cut = _cut(strata)
    value = _trimmed_mean(*_pooled(strata), cut)
    if not has_enough_runs(strata, normalized):
        return unless_empty(value, value, value)
    failure, success = (0, 1) if normalized else (math.inf, -math.inf)
    below = _margin_below(strata, cut, failure)
    above = _margin_below([-x for x in strata], cut, -success)
    return (Interval if normalized else unless_empty)(value, value - below, value + above)


def has_enough_runs(scores: Sequence[np.ndarray], normalized: bool) -> bool:
    """Whether their IQM has an interval."""
    return min(max(x.shape) for x in scores) >= (MIN_SEEDS if normalized else MIN_RAW_SEEDS)


def influences(scores: Sequence[np.ndarray]) -> tuple[float, list[np.ndarray]]:
    """The IQM, and for each environment [draws]: values whose mean it moves with, to first order.

    A draw is a family's task, or else a seed. The values are Tukey and McLaughlin's: the runs
    clipped to the quartiles, over the share of runs that lies between those.
    """
    strata = [_by_task(x) for x in scores]
    cut = _cut(strata)
    runs, weights = _pooled(strata)
    middle = runs[_inside(weights, cut) > 1e-12]
    clipped = [_draws(x.clip(middle[0], middle[-1])) / (1 - 2 * cut) for x in strata]
    return float(_trimmed_mean(runs, weights, cut)), clipped


def missed_runs_margins(scores: Sequence[np.ndarray], normalized: bool) -> np.ndarray:
    """[2]: how far the runs that `scores` may have missed could lower their IQM, and raise it."""
    runs, weights = _pooled(scores)
    value = _trimmed_mean(runs, weights, 0.25)
    count = len(scores) * harmonic_mean([x.size for x in scores])
    failure, success = (0, 1) if normalized else (math.inf, -math.inf)
    lowest = _with_missed_runs(runs, weights, count, failure)
    highest = -_with_missed_runs(-runs[::-1], weights[::-1], count, -success)
    return np.array([value - lowest, highest - value])


def _cut(strata: Sequence[np.ndarray]) -> float:
    """The share that the IQM leaves out at each end. rliable cuts whole runs, rounding down."""
    repeated = len(strata) * math.lcm(*(x.size for x in strata))
    return repeated // 4 / repeated


def _margin_below(strata: Sequence[np.ndarray], cut: float, failure: float) -> np.ndarray:
    """[]: how far below the trimmed mean of `strata`, each [seeds, tasks], the truth may lie.

    With the runs clipped to [a, b], (mean - cut * (a + b)) / (1 - 2 * cut) is the trimmed mean if a
    and b are the quartiles, and any other a gives more. The clipped runs' mean has Student's
    margin, with Satterthwaite's degrees of freedom. That is Tukey and McLaughlin's interval, which
    fails where the true quartile lies across a gap from the sample's, as between runs that learn
    and runs that do not. So every lower run is tried as a, and the lowest bound counts. One more
    run is counted at a, since a sample with too few failures also has too small a variance.
    """
    runs, weights = _pooled(strata)
    value = _trimmed_mean(runs, weights, cut)
    first, *_, last = np.flatnonzero(_inside(weights, cut) > 1e-12).tolist()
    a = runs[np.linspace(0, first, min(first + 1, _MAX_QUARTILES_TRIED)).round().astype(int)]
    b = runs[last]
    draws = [_draws(x.clip(a[:, None, None], b)) for x in strata]  # Each is [A, n].
    sizes = np.array([x.shape[1] for x in draws])
    variances = np.transpose([x.var(axis=1, ddof=1) for x in draws]) / sizes  # [A, environments]
    shares = variances + np.finfo(float).tiny  # All may be 0.
    shares /= shares.sum(axis=1, keepdims=True)
    freedom = 1 / np.sum(shares**2 / (sizes - 1), axis=1)
    errors = np.sqrt(variances.sum(axis=1)) / len(strata)
    count = len(strata) * harmonic_mean(sizes.tolist())
    means = (runs.clip(a[:, None], b) @ weights * count + a) / (count + 1)
    lowest = means - scipy.special.stdtrit(freedom, 1 - _TAIL) * errors
    margin = value - np.min(lowest - cut * (a + b)) / (1 - 2 * cut)
    return np.max([margin, value - _with_missed_runs(runs, weights, count, failure), 0])


def _with_missed_runs(
    ascending: np.ndarray, weights: np.ndarray, count: float, failure: float
) -> np.ndarray:
    """[]: the IQM with as many failures as `count` draws may have missed.

    They may all be where the best runs are, so they take the weight of those.
    """
    runs = np.append(min(ascending[0], failure), ascending)
    return _trimmed_mean(runs, np.append(_missed_share(count), weights), 0.25)


def probability_of_improvement(
    ours: Sequence[np.ndarray], theirs: Sequence[np.ndarray], discoveries: float = math.inf
) -> Interval:
    """[]: the chance that a run of ours beats one of theirs, on an environment drawn at random.

    Only the order of the scores matters. Runs meet task by task, and a tie counts half. An
    environment's estimate has a variance of at most p(1 - p) / n, where n counts a family's tasks,
    or else the smaller side's seeds. The interval is Clopper and Pearson's for that many trials.
    Where the runs are of a sample of `discoveries`, that adds at most p(1 - p) / `discoveries`.
    """
    chances, sizes = [], []
    for x, y in zip(map(_by_task, ours), map(_by_task, theirs), strict=True):
        chances.append((np.mean(x[:, None] > y) + np.mean(x[:, None] >= y)) / 2)
        sizes.append(min(len(_draws(x)), len(_draws(y))))
    chance = np.mean(chances)
    trials = len(sizes) * harmonic_mean(sizes)
    trials /= 1 + trials / discoveries
    wins = chance * trials
    low = scipy.special.betaincinv(wins, trials - wins + 1, _TAIL) if chance > 0 else 0
    high = scipy.special.betaincinv(wins + 1, trials - wins, 1 - _TAIL) if chance < 1 else 1
    return Interval(chance, *np.array([low, high], float))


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


def common_points(
    returns: np.ndarray, rounds: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """The points [K] of `returns` [seeds, P] that make a fair curve, and returns [seeds, K] there.

    The first episodes to end are those of the lucky, where success ends one early, or else of the
    unlucky. So points merge until every seed has ended a round: as many episodes as it plays at
    once. `rounds` [seeds, P] counts them. Without it, each seed's latest return counts once all
    have one, and the curve starts where nearly all end an episode together, as at a time limit.
    """
    ended = ~np.isnan(returns)
    first = np.argmax(ended.mean(axis=0) >= _NEARLY_ALL) if rounds is None and ended.size else 0
    weights = ended * (1 if rounds is None else rounds)
    points, rows = [], []
    start = 0
    for point in range(first, returns.shape[1]):
        span = slice(start, point + 1)
        if (weights[:, span].sum(axis=1) < 1 - 1e-6).any():
            continue
        if rounds is None:
            rows.append(np.array([row[~np.isnan(row)][-1] for row in returns[:, span]]))
        else:
            rows.append(np.average(np.nan_to_num(returns[:, span]), 1, weights[:, span]))
        points.append(point)
        start = point + 1
    return np.array(points, int), np.reshape(rows, (len(points), len(returns))).T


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


def _draws(scores: np.ndarray) -> np.ndarray:
    """[..., n] from [..., seeds, tasks]: what is independent, a family's tasks or else seeds."""
    return scores.mean(axis=-2) if scores.shape[-1] > 1 else scores[..., 0]


def _pooled(strata: Sequence[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """[N]: all runs in ascending order, and [N]: weights that make the `strata` count alike."""
    runs = np.concatenate(strata, axis=None)
    weights = np.concatenate([np.full(x.size, 1 / (x.size * len(strata))) for x in strata])
    order = np.argsort(runs)
    return runs[order], weights[order]


def _missed_share(draws: float) -> float:
    """The share of a population that so many draws miss altogether, one time in twenty."""
    return 1 - (1 - CONFIDENCE) ** (1 / draws)


def _trimmed_mean(ascending: np.ndarray, weights: np.ndarray, cut: float) -> np.ndarray:
    """[]: the mean where the running sum of `weights` [N] is between `cut` and 1 - `cut`."""
    middle = ascending[len(ascending) // 2]  # Runs that agree then give their score exactly.
    return middle + (ascending - middle) @ _inside(weights, cut) / (1 - 2 * cut)


def _inside(weights: np.ndarray, cut: float) -> np.ndarray:
    """[N]: the part of each of `weights` [N] that lies between the cuts."""
    edges = np.cumsum(weights)
    return edges.clip(cut, 1 - cut) - (edges - weights).clip(cut, 1 - cut)


def unless_empty(value: np.ndarray, low: np.ndarray, high: np.ndarray) -> Interval:
    """Runs that agree to within rounding do not show that the next one would."""
    empty = np.isclose(low, high, rtol=1e-6, atol=1e-12)
    return Interval(value, np.where(empty, np.nan, low)[()], np.where(empty, np.nan, high)[()])
