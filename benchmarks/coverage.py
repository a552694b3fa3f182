"""How often the 95% intervals cover the truth, on simulated scores.

    python -m benchmarks.coverage [runs] [studies]

It prints every case, and writes the lowest coverage into docs/results.md. study_coverage.py
describes the part for studies, and this the part for runs of fixed rules.

| interval | where it is shown | its truth |
|---|---|---|
| IQM | Of final scores and of areas | The IQM of endless seeds, and of a family's endless tasks |
| raw IQM | One environment with no reference scores | The same |
| improvement | The verdict, and its table | The chance that one rule's run beats the other's |
| mean | A final score, and each point of a band | The mean of endless seeds on these tasks |

Nothing else has an interval: not performance profiles, merits of trials, plain sweeps, analyses,
discovery curves or a language model's held-out score.

One case falls short. Where one seed in twenty learns, a sample often has no success, and raw scores
do not say what one would score. The mean's interval is then too low.
"""

import collections
import functools
import itertools
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import scipy.stats

from benchmarks import pages, study_coverage
from benchmarks.transfer.rivals import STORED
from disco._src.evaluation.results import read_results
from disco._src.evaluation.summary import statistics
from disco._src.evaluation.summary.scores import Records, group_by

SEEDS = (1, 2, 3, 4, 5, 10, 16, 30)
TRIALS = 3000
DISCOVERIES = (2, 3, 5, 10)
RATIOS = (0, 1, 10, 100)
_SCREENING_TRIALS = 400
_SURELY_ENOUGH = 0.96  # A case that covers less in screening is simulated afresh, with TRIALS.
_SURELY_TOO_OFTEN = 0.2
_POPULATION = 400_000  # Draws that stand for the truth.
_LEAD = 0.15
_UNTRAINED = 0  # The score that a learning curve starts from.

_RARE_SUCCESS = "bimodal: one in twenty learns"
_FALSE_DIFFERENCES = {
    "false: two conditions": ["false pair"],
    "any of eight": ["false among many"],
    "with a baseline": ["false baseline", "false baselines"],
}

# From a generator and each run's level, between 0 and 1: its normalised score.
Noise = Callable[[np.random.Generator, np.ndarray], np.ndarray]


def _learns(chance: float, deviation: float) -> Noise:
    """A run that learns scores its level, and any other 0."""
    return lambda rng, x: rng.normal(x * (rng.random(x.shape) < chance), deviation)


@functools.cache
def _stored_scores() -> np.ndarray:
    """[games, seeds]: control2's on transfer/test, worst game first."""
    games = group_by(read_results(STORED / "test" / "control2"), "env").values()
    return np.array(sorted(([x["normalized_score"] for x in runs] for runs in games), key=np.mean))


def _stored(rng: np.random.Generator, levels: np.ndarray) -> np.ndarray:
    """The level chooses the game."""
    games, seeds = _stored_scores().shape
    game = (levels * games).astype(int).clip(0, games - 1)
    return _stored_scores()[game, rng.integers(seeds, size=levels.shape)]


NOISES: dict[str, Noise] = {
    "normal": lambda rng, x: rng.normal(x, 0.15),
    "skewed: exponential": lambda rng, x: rng.exponential(np.abs(x)),
    "skewed: log-normal": lambda rng, x: x * rng.lognormal(-0.5, 1, x.shape),
    "heavy-tailed: Student's, 3 degrees": lambda rng, x: x + 0.15 * rng.standard_t(3, x.shape),
    "bounded: cut off at 0 and 1": lambda rng, x: rng.normal(x + 0.3, 0.3).clip(0, 1),
    "bimodal: a fifth fail, in noise": _learns(0.8, 0.15),
    "bimodal: a seventh fail": _learns(6 / 7, 0.02),
    "bimodal: a third fail": _learns(2 / 3, 0.02),
    "bimodal: half fail": _learns(0.5, 0.02),
    "bimodal: a fifth learn": _learns(0.2, 0.02),
    "bimodal: one in twenty fails": _learns(0.95, 0.02),
    _RARE_SUCCESS: _learns(0.05, 0.02),
    "control2's stored runs": _stored,
}


class Layout(NamedTuple):
    envs: int
    tasks: int = 1
    new_tasks: bool = False  # Whether each seed has its own.

    def levels(self, rng: np.random.Generator, seeds: int) -> np.ndarray:
        """[environments, seeds, tasks]"""
        shape = self.envs, seeds, self.tasks
        if self.tasks > 1:
            drawn = rng.random(shape if self.new_tasks else (self.envs, 1, self.tasks))
            return np.broadcast_to(drawn, shape)
        by_env = np.linspace(0.3, 1, self.envs) if self.envs > 1 else np.array([0.6])
        return np.broadcast_to(by_env[:, None, None], shape)


LAYOUTS = {
    "1 environment": Layout(1),
    "2 environments": Layout(2),
    "6 environments": Layout(6),
    "21 environments": Layout(21),
    "4 tasks": Layout(1, 4),
    "10 tasks": Layout(1, 10),
    "16 tasks": Layout(1, 16),
    "4 new tasks for each seed": Layout(1, 4, new_tasks=True),
}


class Coverage(NamedTuple):
    share: float  # Of the intervals that were given, those that held the truth.
    width: float  # The median.


def coverage(noise: str, layout: str, seeds: int, trials: int) -> dict[str, Coverage]:
    """For each kind of interval that is given with so many seeds."""
    found = collections.defaultdict(list)
    for kind, (_, low, high), truth in _experiments(noise, layout, seeds, trials):
        if not np.isnan(low):
            found[kind].append((low - 1e-9 <= truth <= high + 1e-9, high - low))
    return {
        kind: Coverage(float(np.mean(np.array(x)[:, 0])), float(np.median(np.array(x)[:, 1])))
        for kind, x in found.items()
    }


def _experiments(
    noise: str, layout: str, seeds: int, trials: int
) -> Iterator[tuple[str, statistics.Interval, float]]:
    """Each interval of each trial, with its kind and its truth."""
    score, shape = NOISES[noise], LAYOUTS[layout]
    rng = np.random.default_rng([seeds, trials, *shape, *noise.encode()])
    truth = _truths(noise, layout)
    for _ in range(trials):
        levels = shape.levels(rng, seeds)
        ours = score(rng, levels)
        theirs = score(rng, levels - _LEAD)
        yield "IQM", statistics.interquartile_mean([*ours]), truth["IQM"]
        chance = statistics.probability_of_improvement([*ours], [*theirs])
        yield "improvement", chance, truth["improvement"]
        if shape.envs > 1:
            continue
        yield "raw IQM", statistics.interquartile_mean([*ours], normalized=False), truth["IQM"]
        mean = statistics.mean_over_seeds(ours[0].mean(axis=1), shape.tasks, _UNTRAINED)
        if shape.tasks == 1 or shape.new_tasks:
            yield "mean", mean, truth["mean"]
        else:
            yield "mean", mean, _mean_by_level(noise)[(levels[0, 0] * 1000).astype(int)].mean()


@functools.cache
def _truths(noise: str, layout: str) -> dict[str, float]:
    rng = np.random.default_rng(0)
    endless = LAYOUTS[layout]._replace(new_tasks=True)
    levels = endless.levels(rng, _POPULATION // endless.envs // endless.tasks)
    ours = NOISES[noise](rng, levels)
    if LAYOUTS[layout].new_tasks:
        levels = endless.levels(rng, levels.shape[1])  # Runs with other seeds have other tasks.
    theirs = NOISES[noise](rng, levels - _LEAD)
    return {
        "IQM": scipy.stats.trim_mean(ours, 0.25, axis=None),
        "improvement": np.mean(ours > theirs) + np.mean(ours == theirs) / 2,
        "mean": ours.mean(),
    }


@functools.cache
def _mean_by_level(noise: str) -> np.ndarray:
    """[1000]: the mean score of a task, for each thousandth of the levels."""
    rng = np.random.default_rng(0)
    levels = (np.arange(1000) + 0.5) / 1000
    return np.array([NOISES[noise](rng, np.full(20_000, x)).mean() for x in levels])


def _measured(noise: str, layout: str, seeds: int) -> dict[str, Coverage]:
    found = coverage(noise, layout, seeds, _SCREENING_TRIALS)
    if all(x.share >= _SURELY_ENOUGH for x in found.values()):
        return found
    return coverage(noise, layout, seeds, TRIALS)


def _lowest(cases: Records, rows: str, columns: str) -> str:
    """A table of the lowest coverage, for each value of two fields."""
    titles = sorted(group_by(cases, columns), key=lambda x: x if isinstance(x, int) else 0)
    table = []
    for name, own in group_by(cases, rows).items():
        cells = group_by(own, columns).items()
        lowest = {title: f"{min(case['share'] for case in its):.1%}" for title, its in cells}
        table.append({rows: name} | {str(title): lowest.get(title, "") for title in titles})
    return pages.markdown(table)


def _summary(cases: Records) -> str:
    groups = {True: "One seed in twenty learns", False: "The other distributions"}
    grouped = [{**case, "scores": groups[case["scores"] == _RARE_SUCCESS]} for case in cases]
    return _lowest(grouped, "scores", "kind")


def _study_rates(case: study_coverage.Case) -> dict[str, float]:
    """A case that comes near a limit in screening is simulated afresh."""
    found = study_coverage.rates(case, _SCREENING_TRIALS)
    errors = [1 - found["covered"], *(x for measure, x in found.items() if "false" in measure)]
    is_settled = max(errors) <= 1 - _SURELY_ENOUGH or max(errors) > _SURELY_TOO_OFTEN
    return found if is_settled else study_coverage.rates(case, TRIALS)


def _of_studies() -> str:
    """A table of the worst of each measure, for each shape of the scores."""
    table = []
    for shape in study_coverage.SHAPES:
        cases = []
        for sizes in itertools.product(RATIOS, DISCOVERIES, study_coverage.LAYOUTS):
            cases.append(_study_rates(case := study_coverage.Case(shape, *sizes)))
            print(case, ", ".join(f"{key} {x:.1%}" for key, x in cases[-1].items()), flush=True)
        row = {"discoveries": shape, "coverage": f"{min(x['covered'] for x in cases):.1%}"}
        for title, measures in _FALSE_DIFFERENCES.items():
            row[title] = f"{max(x[measure] for x in cases for measure in measures):.1%}"
        table.append(row)
    return pages.markdown(table)


def _of_runs() -> str:
    cases: list[dict[str, Any]] = []
    for noise, layout, seeds in itertools.product(NOISES, LAYOUTS, SEEDS):
        for kind, (share, width) in _measured(noise, layout, seeds).items():
            print(f"{kind}, {noise}, {layout}, {seeds} seeds: {share:.1%}, {width:.3f} wide")
            case = {"kind": kind, "scores": noise, "IQM over": layout, "seeds": seeds}
            cases.append(case | {"share": share})
    print(_lowest(cases, "scores", "kind"), end="\n\n")
    print(_lowest([case for case in cases if case["kind"] == "IQM"], "IQM over", "seeds"))
    return _summary(cases)


def main() -> None:
    parts = {"runs": ("coverage", _of_runs), "studies": ("study coverage", _of_studies)}
    for name in sys.argv[1:] or parts:
        block, simulate = parts[name]
        pages.rewrite(pages.RESULTS, {block: simulate()})


if __name__ == "__main__":
    main()
