"""Scores over all environments, as the printed table and the report both give them."""

import itertools
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from disco._src.envs import suites
from disco._src.evaluation.statistics import (
    Interval,
    area_under_curve,
    interquartile_mean,
    probability_of_improvement,
)

Records: TypeAlias = Sequence[Mapping[str, Any]]
# By method, [seeds] or [seeds, tasks] for each environment.
Scores: TypeAlias = Mapping[str, Sequence[np.ndarray]]

SEEN_MARKS = {"training": "*", "tuning": "†"}
SEEN_KEY = {
    "training": "* The rule was discovered on this environment.",
    "tuning": "† The rule, or its default hyperparameters, was tuned on this environment.",
}
_MAX_METHODS_PAIRED = 5
_ENOUGH_SEEDS = 10
_UNEQUAL_STEPS = 1.2  # A smaller ratio may come from rounding up to whole rollouts.
_UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]")


class SharedScores(NamedTuple):
    """Some methods' normalised scores, on the environments that all of them have run on."""

    envs: list[str]
    scores: Scores
    caveats: list[str]  # Sentences on how far the summaries can be trusted.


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
    normalized = [record["normalized_score"] for record in on_env if np.isfinite(record["score"])]
    return _has_one_scale(on_env) and bool(np.isfinite(np.array(normalized, float)).all())


def _has_one_scale(on_env: Records) -> bool:
    return len({str(record.get("reference_scores")) for record in on_env}) == 1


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
    # Records of 0.1.0 hold no area.
    normalized = record.get("normalized_area", suites.normalize(record["env"], area))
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


def normalized_scores(records: Records, field: str = "method") -> Scores:
    """For each value of `field`, on the environments that all of them have run on.

    Where an environment has no reference scores, its worst run here is 0 and its best 1. An agent
    that turned non-finite counts as 0, or as the worst run if that is lower.
    """
    scores: dict[str, list[np.ndarray]] = {method: [] for method in group_by(records, field)}
    for on_env in group_by(records, "env").values():
        if group_by(on_env, field).keys() != scores.keys():
            continue
        values = run_scores(on_env, referenced := has_references(on_env))
        finite = np.isfinite(values)
        if not referenced and finite.any():
            values = (values - values[finite].min()) / (np.ptp(values[finite]) or 1)
        values = np.where(finite, values, values[finite].min(initial=0))
        for method, arrays in scores.items():
            arrays.append(values[[record[field] == method for record in on_env]])
    return scores if all(scores.values()) else {}


def shared_scores(records: Records, field: str = "method") -> list[SharedScores]:
    """One for each set of methods that met on an environment. If none met, one for each method."""
    on_envs = group_by(records, "env")
    methods_on = {env: frozenset(group_by(runs, field)) for env, runs in on_envs.items()}
    sets = dict.fromkeys(methods_on.values())
    found = []
    for methods in [methods for methods in sets if len(methods) > 1] or sets:
        envs = [env for env in on_envs if methods <= methods_on[env]]
        shared = [record for env in envs for record in on_envs[env] if record[field] in methods]
        scores = normalized_scores(shared, field)
        caveats = [
            f"The records of {env} lack a score for some task, so its tasks are averaged first "
            "and the intervals leave out how they differ. Evaluate it again to include that."
            for env, values in zip(envs, scores[shared[0][field]], strict=True)
            if values.ndim == 1 and any(len(r.get("task_scores") or ()) > 1 for r in on_envs[env])
        ]
        if min(x.shape[-1] for arrays in scores.values() for x in arrays) < _ENOUGH_SEEDS:
            caveats.append(
                f"With fewer than {_ENOUGH_SEEDS} seeds, or tasks of a family, the IQM's interval "
                "is too narrow. It is left out below 3, and where it would have no width."
            )
        found.append(SharedScores(envs, scores, [*caveats, *_unequal_terms(shared)]))
    return found


def _unequal_terms(records: Records) -> Iterator[str]:
    """Sentences on the environments where runs differ in their budgets, or in their scales."""
    budgets, scales = [], []
    for env, runs in group_by(records, "env").items():
        least, most = min(x["steps"] for x in runs), max(x["steps"] for x in runs)
        if most > _UNEQUAL_STEPS * least:
            budgets.append(f"{env} ({least:,} to {most:,})")
        if not _has_one_scale(runs):
            scales.append(env)
    if budgets:
        yield f"The runs trained for unequal numbers of steps on {', '.join(budgets)}."
    if scales:
        yield (
            f"The runs do not share reference scores on {', '.join(scales)}, "
            "so there 0 is the worst of them and 1 the best."
        )


def iqm_estimates(scores: Scores) -> Records:
    return [{"method": method, "IQM": interquartile_mean(x)} for method, x in scores.items()]


def overview(records: Records, shared: SharedScores, field: str = "method") -> Records:
    """The IQM of final scores. Beside it, where all runs have them, that of areas and the time."""
    runs = [x for x in records if x["env"] in shared.envs and x[field] in shared.scores]
    areas, rows = by_area(runs), [dict(row) for row in iqm_estimates(shared.scores)]
    area_scores = normalized_scores(areas, field) if len(areas) == len(runs) else {}
    for row in rows:
        if area_scores:
            row["IQM of areas"] = interquartile_mean(area_scores[row["method"]])
        if np.isfinite(mean_seconds(runs)):
            row["seconds a seed"] = f"{mean_seconds(group_by(runs, field)[row['method']]):,.1f}"
    return rows


def improvement_estimates(scores: Scores) -> Records:
    """Every pair of a few methods. Of many, the one with the best IQM against each of the rest."""
    pairs = list(itertools.combinations(scores, 2))
    if len(scores) > _MAX_METHODS_PAIRED:
        best = max(scores, key=lambda method: float(interquartile_mean(scores[method]).value))
        pairs = [(best, other) for other in scores if other != best]
    return [
        {
            "method": one,
            "beats": other,
            "with probability": probability_of_improvement(scores[one], scores[other]),
        }
        for one, other in pairs
    ]


def iqm_rows(scores: Scores) -> list[dict[str, str]]:
    return as_text(iqm_estimates(scores))


def improvement_rows(scores: Scores) -> list[dict[str, str]]:
    return as_text(improvement_estimates(scores))


def as_text(rows: Records) -> list[dict[str, str]]:
    def cell(value: Any) -> str:
        if isinstance(value, Interval):
            return with_interval(value)
        return f"{value:,}" if type(value) is int else printable(value)

    return [{printable(column): cell(value) for column, value in row.items()} for row in rows]


def printable(value: Any) -> str:
    """Spells out as escapes the characters that break XML, LaTeX or a terminal."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], str(value))


def number(value: Any, min_decimals: int = 0) -> str:
    if value is None or np.isnan(value):
        return ""
    return f"{value:z.{max(min_decimals, 2 if abs(value) >= 10 else 3)}f}"


def with_interval(estimate: Interval) -> str:
    """With as many decimals as it takes to tell the two ends apart."""
    width = estimate.high - estimate.low
    decimals = math.ceil(-math.log10(width)) if 0 < width < 1 else 0
    value, low, high = (number(x, decimals) for x in estimate)
    return f"{value} [{low}, {high}]" if low else value
