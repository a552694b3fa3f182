"""What a run comes to: its scores and its learning curve."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from disco._src.agents.episode_log import EpisodeLog
from disco._src.agents.lifetime import Curve
from disco._src.core.types import Array
from disco._src.evaluation.lifetimes.scoring import Score
from disco._src.evaluation.summary.statistics import area_under_curve, mean_curve


class FinalScore(NamedTuple):
    """Of one lifetime. The fields' names are those of a checkpoint's arrays."""

    score: Score
    references: Array | None  # [2]: the scores that count as 0 and as 1.
    family: Array  # [] int
    log: EpisodeLog | None = None


@dataclasses.dataclass(frozen=True)
class Result:
    """One seed's run. Where an environment has several evaluation tasks, the mean over them."""

    seed: int
    steps: int  # Environment steps of each agent's training, padding steps included.
    score: float  # Mean raw return of the final policy. NaN if an agent turned non-finite.
    normalized_score: float | None  # 0 is random and 1 optimal, where those are known.
    task_scores: list[float]  # The score on each task.
    normalized_task_scores: list[float] | None
    family_scores: dict[str, float]  # The normalised score on each family of tasks.
    unfinished_episodes: int
    curve_steps: list[int]
    curve_returns: list[float]  # Of training episodes since the last point. NaN if none ended.
    curve_scalars: dict[str, list[float]]  # The means of those that the rule logs.
    seconds: float  # Of training, without compiling. Agents that train together share the time.
    area: float = math.nan  # Under the learning curve, over its length: the mean training return.
    normalized_area: float | None = None
    # How many training episodes each of `curve_returns` is the mean of.
    curve_episodes: list[float] = dataclasses.field(default_factory=list)
    # Where the budget is in episodes: the `total_return` after so many `episodes`, each a list, and
    # the `best_return`.
    episode_log: dict[str, Any] | None = None


def result_of(
    seed: int,
    families: Sequence[str],
    curve_steps: list[int],
    final: FinalScore,
    curve: Curve | None,
    seconds: np.ndarray,
) -> Result:
    """One seed's result, from arrays [tasks, ...]. An empty lifetime has no `curve`."""
    score, references, family, log = final
    normalized = normalized_area = None
    scalars = {name: x / curve.rollouts for name, x in curve.scalars.items()} if curve else {}
    with np.errstate(invalid="ignore", divide="ignore"):
        returns = np.transpose(curve.returns) if curve else np.empty((0, len(family)))
        areas = np.array([area_under_curve(curve_steps, of_task) for of_task in returns.T])
        areas[np.isnan(score.mean_return)] = np.nan
        if references is not None:
            random, span = references[:, 0], references[:, 1] - references[:, 0]
            normalized = (score.mean_return - random) / span
            normalized_area = float(np.mean((areas - random) / span))
    return Result(
        seed=seed,
        steps=curve_steps[-1] if curve_steps else 0,
        score=float(score.mean_return.mean()),
        normalized_score=None if normalized is None else float(normalized.mean()),
        task_scores=score.mean_return.tolist(),
        normalized_task_scores=None if normalized is None else normalized.tolist(),
        family_scores={
            name: float(normalized[family == index].mean())
            for index, name in enumerate(families)
            if normalized is not None and index in family
        },
        unfinished_episodes=int(score.unfinished.sum()),
        curve_steps=curve_steps,
        curve_returns=mean_curve(returns).tolist(),
        curve_scalars={name: x.mean(axis=0).tolist() for name, x in scalars.items()},
        seconds=float(seconds.sum()),
        area=float(areas.mean()),
        normalized_area=normalized_area,
        curve_episodes=np.mean(curve.episodes.number, axis=0).tolist() if curve else [],
        episode_log=None if log is None else _as_plain(log),
    )


def _as_plain(log: EpisodeLog) -> dict[str, Any]:
    """From the `log` [1, ...] of a run's one task."""
    return {
        "episodes": log.marks[0].tolist(),
        "total_return": log.totals[0].tolist(),
        "best_return": float(log.best[0]),
    }
