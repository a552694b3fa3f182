"""Records as arrays of scores, and numbers as text."""

import itertools
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from disco._src.envs import suites
from disco._src.evaluation.summary.statistics import (
    Interval,
    area_under_curve,
    common_points,
    interquartile_mean,
    mean_over_seeds,
    probability_of_improvement,
)
from disco._src.migrations.records import normalized_area

Records: TypeAlias = Sequence[Mapping[str, Any]]
# By method, [seeds] or [seeds, tasks] for each environment.
Scores: TypeAlias = Mapping[str, Sequence[np.ndarray]]

SEEN_MARKS = {"training": "*", "tuning": "†"}
SEEN_KEY = {
    "training": "* The rule was discovered on this environment.",
    "tuning": "† The rule, or its default hyperparameters, was tuned on this environment.",
}
_MAX_METHODS_PAIRED = 5
_SIGNIFICANT_DIGITS = 3
_MAX_DECIMALS = 7
_UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]")


class UnitScore(float):
    """A number from 0 to 1, which tables show to three decimals."""


def group_by(records: Records, field: str) -> dict[str, Records]:
    """The records for each value of `field`, in order of first appearance."""
    groups: dict[str, list[Mapping[str, Any]]] = {}
    for record in records:
        groups.setdefault(record[field], []).append(record)
    return dict(groups)


def marked(name: str, runs: Records) -> str:
    """`name`, with a mark if the rule of `runs` has seen their environment."""
    return f"{name} {SEEN_MARKS.get(runs[0].get('seen') or '', '')}".rstrip()


def seen_key(records: Records) -> list[str]:
    return [line for how, line in SEEN_KEY.items() if any(r.get("seen") == how for r in records)]


def has_references(on_env: Records) -> bool:
    """Whether all are normalised, and by the same scores: two suites may disagree."""
    if len({str(record.get("reference_scores")) for record in on_env}) > 1:
        return False
    if normalized := [x["normalized_score"] for x in on_env if np.isfinite(x["score"])]:
        return bool(np.isfinite(np.array(normalized, float)).all())
    first = on_env[0]  # Every agent diverged, so none has a normalised score.
    signs = first.get("normalized_task_scores"), first.get("reference_scores")
    return any(signs) or suites.reference_scores(first["env"]) is not None


def by_area(records: Records) -> Records:
    """The records with the area under each learning curve in place of its final score.

    An environment is left out if a run of it has no curve, or ended no episode in training, or
    if its areas cannot be put on the scale of its scores.
    """
    kept = []
    for on_env in group_by(records, "env").values():
        areas = [_as_area(record) for record in on_env]
        pairs = zip(on_env, areas, strict=True)
        known = all(np.isfinite(x["score"]) or not np.isfinite(old["score"]) for old, x in pairs)
        if known and has_references(areas) == has_references(on_env):
            kept += areas
    return kept


def _as_area(record: Mapping[str, Any]) -> dict[str, Any]:
    area = area_under_curve(record.get("curve_steps", ()), record.get("curve_returns", ()))
    area = area if np.isfinite(record["score"]) else math.nan
    normalized = normalized_area(record, area)
    tasks: dict[str, Any] = {"task_scores": [], "normalized_task_scores": None}
    return {**record, **tasks, "score": area, "normalized_score": normalized}


def mean_seconds(records: Records) -> float:
    """Of training, for one seed on every environment. NaN if a record does not say."""
    on_envs = group_by(records, "env").values()
    return float(sum(np.mean([_seconds(record) for record in runs]) for runs in on_envs))


def _seconds(record: Mapping[str, Any]) -> float:
    return x if isinstance(x := record.get("seconds"), int | float) else math.nan


def run_scores(runs: Records, normalized: bool = False) -> np.ndarray:
    """[runs, tasks] if all have a score for each of several tasks, and otherwise [runs]."""
    prefix = "normalized_" * normalized
    tasks = [run.get(f"{prefix}task_scores") or [] for run in runs]
    by_task = len(set(map(len, tasks))) == 1 and len(tasks[0]) > 1
    return np.array(tasks if by_task else [run[f"{prefix}score"] for run in runs], float)


def counted_scores(runs: Records, normalized: bool = True) -> np.ndarray:
    """The `run_scores` of one method on one environment, as they count in its IQM.

    An agent that turned non-finite counts as the worst of these runs, or as 0 on the normalised
    scale if that is lower.
    """
    values = run_scores(runs, normalized)
    finite = np.isfinite(values)
    worst = min([*values[finite], *[0.0] * normalized], default=math.nan)
    return np.where(finite, values, worst)


def normalized_scores(records: Records, field: str = "method") -> Scores:
    """For each value of `field`, on the environments with reference scores that all have run on."""
    scores: dict[str, list[np.ndarray]] = {method: [] for method in group_by(records, field)}
    for on_env in group_by(records, "env").values():
        by_method = group_by(on_env, field)
        if by_method.keys() == scores.keys() and has_references(on_env):
            for method, runs in by_method.items():
                scores[method].append(counted_scores(runs))
    return scores if all(scores.values()) else {}


def finite_runs(runs: Records) -> Records:
    return [run for run in runs if np.isfinite(run["score"])]


def by_discovery(runs: Records, values: np.ndarray) -> list[np.ndarray]:
    """`values` [runs, ...] in parts, one for each discovery. A fixed rule has one part."""
    seeds = np.array([str(run.get("discovery_seed")) for run in runs])
    return [values[seeds == seed] for seed in dict.fromkeys(seeds)]


def num_discoveries(runs: Records) -> int:
    """0 for a fixed rule, whose runs have no `discovery_seed`."""
    return len({run["discovery_seed"] for run in runs if "discovery_seed" in run})


def _mean_of_runs(runs: Records, values: np.ndarray) -> tuple[np.ndarray, Interval]:
    """From `values` [runs, ...]: those of each seed, or else of each discovery, and their mean."""
    if not num_discoveries(runs):
        return values, mean_over_seeds(values, num_tasks(runs), _lowest_return(runs))
    means = np.array([part.mean(axis=0) for part in by_discovery(runs, values)])
    return means, mean_over_seeds(means, 1, _lowest_return(runs))


def num_tasks(runs: Records) -> int:
    """The agents that each seed of `runs` has."""
    return min(len(run.get("task_scores") or ()) for run in runs) or 1


def final_score(runs: Records) -> Interval:
    """[]: the mean over the seeds that stayed finite, of one method on one environment."""
    if not (finite := finite_runs(runs)):
        return Interval(*np.full(3, np.nan))
    return _mean_of_runs(finite, np.array([run["score"] for run in finite], float))[1]


def learning_curve(runs: Records) -> tuple[np.ndarray, np.ndarray, Interval]:
    """Steps [K], the returns [N, K] of each seed or else each discovery, and their mean [K]."""
    runs = [run for run in finite_runs(runs) or runs if run["curve_steps"]] or runs
    steps = sorted({step for run in runs for step in run["curve_steps"]})

    def aligned(field: str) -> np.ndarray:
        """[seeds, P]"""
        curves = [dict(zip(run["curve_steps"], run[field], strict=True)) for run in runs]
        return np.array([[curve.get(step) for step in steps] for curve in curves], float)

    rounds = None
    if all(run.get("curve_episodes") for run in runs):
        rounds = np.nan_to_num(aligned("curve_episodes")) / runs[0]["agent"].get("num_envs", 1)
    points, returns = common_points(aligned("curve_returns"), rounds)
    return np.array(steps)[points], *_mean_of_runs(runs, returns)


def _lowest_return(runs: Records) -> float:
    """Of training. It stands for what an agent scores if it does not learn."""
    returns = np.array([x for run in runs for x in run["curve_returns"]], float)
    return np.fmin.reduce(returns, initial=math.inf)


def pairs_to_compare(best_first: Sequence[str]) -> list[tuple[str, str]]:
    """Every pair of a few methods. Of many, the best against each of the rest."""
    if len(best_first) > _MAX_METHODS_PAIRED:
        return [(best_first[0], other) for other in best_first[1:]]
    return list(itertools.combinations(best_first, 2))


def iqm_estimates(scores: Scores) -> Records:
    return [{"method": method, "IQM": interquartile_mean(x)} for method, x in scores.items()]


def iqm_rows(scores: Scores) -> list[dict[str, str]]:
    return as_text(iqm_estimates(scores))


def improvement_rows(scores: Scores) -> list[dict[str, str]]:
    best_first = sorted(scores, key=lambda method: -float(interquartile_mean(scores[method]).value))
    rows = [
        {
            "method": one,
            "beats": other,
            "with probability": probability_of_improvement(scores[one], scores[other]),
        }
        for one, other in pairs_to_compare(best_first)
    ]
    return as_text(rows)


def as_text(rows: Records) -> list[dict[str, str]]:
    def cell(value: Any) -> str:
        if isinstance(value, Interval):
            return with_interval(value)
        if isinstance(value, UnitScore):
            return f"{value:.3f}"
        if isinstance(value, float):
            return number(value)
        return f"{value:,}" if type(value) is int else printable(value)

    return [{printable(column): cell(value) for column, value in row.items()} for row in rows]


def printable(value: Any) -> str:
    """Spells out as escapes the characters that break XML, LaTeX or a terminal."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], str(value))


def listed(names: Sequence[str], kind: str = "environments") -> str:
    """A few by name, and many by their number."""
    if len(names) > 3:
        return f"{len(names)} {kind}"
    return " and ".join(filter(None, [", ".join(names[:-1]), *names[-1:]]))


def number(value: Any, resolution: float = math.nan) -> str:
    """With three significant digits or more, and with enough to show a change of `resolution`."""
    if value is None or np.isnan(value):
        return ""
    if value == 0 or np.isinf(value):
        return f"{value:z.3f}"
    magnitude = int(f"{value:.{_SIGNIFICANT_DIGITS - 1}e}".partition("e")[2])
    decimals = _SIGNIFICANT_DIGITS - 1 - magnitude
    if 0 < resolution < math.inf:
        decimals = max(decimals, math.ceil(-math.log10(resolution)))
    if magnitude < -4 or magnitude > 6 or decimals > _MAX_DECIMALS:
        return f"{value:.{min(decimals + magnitude, 16)}e}"
    return f"{value:z.{max(decimals, 2 if magnitude > 0 else 3)}f}"


def with_interval(estimate: Interval) -> str:
    """The ends have two digits of the interval's width, or more."""
    width = float(estimate.high - estimate.low)
    if width <= 1e-12 * abs(estimate.value):  # The ends differ by rounding alone.
        width = 0
    value = number(estimate.value, width)
    if math.isnan(width):
        return value
    if not 1e-4 <= width < 1e6:
        return f"{value} [{number(estimate.low, width)}, {number(estimate.high, width)}]"
    decimals = max(2 if abs(estimate.value) >= 10 else 3, 1 + math.ceil(-math.log10(width)))
    return f"{value} [{estimate.low:z.{decimals}f}, {estimate.high:z.{decimals}f}]"
