"""bsuite's score of each experiment, from 0 to 1 (Osband et al. 2020, and its package 0.3.6).

Each reads only the returns of training episodes, without the noise and the scale of the rewards.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from disco._src.envs.bsuite.experiments import CATEGORIES, EXPERIMENTS, SETTINGS, Row

TOTAL = "total"
_GRACE = 100  # Episodes that an agent may take in Deep Sea, beyond the 2 ** size of dithering.


class Log(NamedTuple):
    """Of one agent's life."""

    row: Row
    episodes: np.ndarray  # [K] int
    totals: np.ndarray  # [K]: the sum of the returns of the first so many episodes.
    best: float

    @property
    def mean(self) -> float:
        return self.totals[-1] / self.episodes[-1]


def experiment_scores(logs: Mapping[str, Mapping[str, Any]]) -> dict[str, float]:
    """From records' `episode_log`s by their `bsuite_id`. An experiment may lack some settings."""
    return {name: float(_SCORES[name](its)) for name, its in by_experiment(logs).items()}


def by_experiment(logs: Mapping[str, Mapping[str, Any]]) -> dict[str, list[Log]]:
    """In bsuite's order."""
    found: dict[str, list[Log]] = {}
    for setting, place in SETTINGS.items():
        if log := logs.get(setting):
            arrays = np.array(log["episodes"]), np.array(log["total_return"], float)
            found.setdefault(place.name, []).append(Log(place.row, *arrays, log["best_return"]))
    return found


def summary_scores(by_name: Mapping[str, float]) -> dict[str, float]:
    """The mean of the experiments' scores in all, and in each category that has any."""
    groups = {TOTAL: list(by_name)}
    for category in CATEGORIES:
        groups[category] = [x for x in by_name if category in EXPERIMENTS[x].categories]
    return {key: float(np.mean([by_name[x] for x in its])) for key, its in groups.items() if its}


def _regret(best: float, worst_regret: float, logs: Sequence[Log]) -> float:
    """1 - regret / `worst_regret`, where the regret is how far the mean return is below `best`."""
    regret = best - np.mean([log.mean for log in logs])
    return float(np.clip(1 - regret / worst_regret, 0, 1))


def _pole(best: float, good: float, logs: Sequence[Log]) -> float:
    """Half is for the regret, and half for ever having had a `good` episode."""
    return (_regret(best, best, logs) + float(np.mean([log.best > good for log in logs]))) / 2


def _mnist(logs: Sequence[Log]) -> float:
    """Half is for the regret, and half for the accuracy in the last tenth of the life."""
    last = [np.diff(log.totals)[-1] / np.diff(log.episodes)[-1] for log in logs]
    return (_regret(1, 1.8, logs) + float(np.mean(last) + 1) / 2) / 2


def _explores(most_bad: float, earliest: int, logs: Sequence[Log]) -> float:
    """1 if the fraction of bad episodes falls below `most_bad` sooner than dithering would do."""
    [log] = logs
    in_time = (log.episodes >= earliest) & (log.episodes < 2**log.row.value + _GRACE)
    return float((in_time & ((log.episodes - log.totals) / log.episodes < most_bad)).any())


def _passes(least: float, logs: Sequence[Log]) -> float:
    [log] = logs
    return float(log.mean > least)


_Score = Callable[[Sequence[Log]], float]


def _each_setting(score: _Score) -> _Score:
    return lambda logs: float(np.mean([score([log]) for log in logs]))


def _each_level(score: _Score) -> _Score:
    """Over the levels of noise or scale: halfway from their mean to a deviation below it."""

    def over_levels(logs: Sequence[Log]) -> float:
        levels: dict[tuple[float, float], list[Log]] = {}
        for log in logs:
            levels.setdefault((log.row.scale, log.row.noise), []).append(log)
        scores = [*map(score, levels.values())]
        mean = float(np.mean(scores))
        return (mean + max(mean - float(np.std(scores)), 0)) / 2

    return over_levels


_BASIC: dict[str, _Score] = {
    "bandit": functools.partial(_regret, 1, 0.5),
    "cartpole": functools.partial(_pole, 1000, 500),
    "catch": functools.partial(_regret, 1, 1.6),
    "mnist": _mnist,
    "mountain_car": functools.partial(_regret, -100, 1000),
}
_REMEMBERS = _each_setting(functools.partial(_passes, 0.25))  # Right in over 62.5% of episodes.
_ASSIGNS_CREDIT = _each_setting(functools.partial(_passes, 0.5))  # In over 75%.
_SCORES: dict[str, _Score] = {
    **_BASIC,
    **{f"{x}_{kind}": _each_level(_BASIC[x]) for x in _BASIC for kind in ("noise", "scale")},
    "cartpole_swingup": _each_setting(functools.partial(_pole, 700, 100)),
    "deep_sea": _each_setting(functools.partial(_explores, 0.9, 1)),
    "deep_sea_stochastic": _each_setting(functools.partial(_explores, 0.8, 100)),
    "discounting_chain": functools.partial(_regret, 1.1, 0.1),
    "memory_len": _REMEMBERS,
    "memory_size": _REMEMBERS,
    "umbrella_distract": _ASSIGNS_CREDIT,
    "umbrella_length": _ASSIGNS_CREDIT,
}
