"""The part of `benchmarks.coverage` that simulates studies, in which discoveries differ too.

A discovery draws an effect, which it adds to all its runs. Every rule of a trial is scored on the
same seeds and tasks, which have effects of their own. The truth is the IQM of endless runs.

| measure | what counts |
|---|---|
| covered | A condition's interval holds the truth. |
| false pair | Two conditions that are the same are called different. |
| false baseline | A condition is called different from a fixed rule with the same true score. |
| false baselines | Two fixed rules that are the same are called different. |
| false among many | Any two of eight conditions that are the same are called different. |
| found | A true lead of 0.3 is called clear. |
"""

import collections
import functools
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import scipy.stats

from disco._src.evaluation.summary.discoveries import Sample, difference, mean_iqm, sample_of

MANY = 8
LEAD = 0.3
RARE_FAILURE = "one discovery in five fails"
_DEVIATION = 0.15  # Of a discovery's effect and a run's noise together.
_SHARED_DEVIATION = 0.05  # Of a seed's effect, which all rules have.
_POPULATION = 400_000

# Each draws values with mean 0 and variance 1.
Shape = Callable[[np.random.Generator, tuple[int, ...]], np.ndarray]
SHAPES: dict[str, Shape] = {
    "normal": lambda rng, size: rng.normal(size=size),
    "skewed up": lambda rng, size: rng.exponential(size=size) - 1,
    "skewed down": lambda rng, size: 1 - rng.exponential(size=size),
    "heavy-tailed": lambda rng, size: rng.standard_t(3, size) / 3**0.5,
    RARE_FAILURE: lambda rng, size: np.where(rng.random(size) < 0.2, -2, 0.5),
}
# Environments, seeds and tasks.
LAYOUTS = {"1 environment": (1, 4, 1), "3 environments": (3, 8, 1), "20 tasks": (1, 2, 20)}


class Case(NamedTuple):
    shape: str  # Of the discoveries' effects, and of the runs' noise.
    ratio: float  # The variance between discoveries, over that between one rule's runs.
    discoveries: int
    layout: str

    def levels(self, rng: np.random.Generator, envs: int, seeds: int, tasks: int) -> np.ndarray:
        """[environments, seeds, tasks]: what all rules of a trial share."""
        by_env = np.linspace(0.3, 0.7, envs + 2)[1:-1, None, None]
        by_task = rng.uniform(-0.3, 0.3, tasks) * (tasks > 1)
        by_seed = rng.normal(0, _SHARED_DEVIATION, (envs, seeds, tasks))
        return by_env + by_task + by_seed

    def runs(self, rng: np.random.Generator, levels: np.ndarray, rules: int) -> np.ndarray:
        """[rules, environments, seeds, tasks], without the discoveries' effects."""
        noise = SHAPES[self.shape](rng, (rules, *levels.shape))
        return levels + noise * _DEVIATION / (1 + self.ratio) ** 0.5

    def condition(self, rng: np.random.Generator, levels: np.ndarray, discoveries: int) -> Sample:
        deviation = _DEVIATION * (self.ratio / (1 + self.ratio)) ** 0.5
        effects = deviation * SHAPES[self.shape](rng, (discoveries, 1, 1, 1))
        return sample_of([[*x] for x in self.runs(rng, levels, discoveries) + effects])


def rates(case: Case, trials: int) -> dict[str, float]:
    """Each measure's share of `trials`. Some take only every second or fourth."""
    rng = np.random.default_rng([trials, *repr(case).encode()])
    truth = _truth(case._replace(discoveries=0))
    found: dict[str, list[Any]] = collections.defaultdict(list)
    for trial in range(trials):
        levels = case.levels(rng, *LAYOUTS[case.layout])
        ours = case.condition(rng, levels, case.discoveries)
        # Every other one has three discoveries, as when some have failed or have been added.
        theirs = case.condition(rng, levels, 3 if trial % 2 else case.discoveries)
        baseline, twin = (sample_of([[*x]], is_fixed=True) for x in case.runs(rng, levels, 2))
        _, low, high = mean_iqm(ours)
        found["covered"].append(low <= truth <= high)
        found["false pair"].append(_are_different(ours, theirs))
        found["false baseline"].append(_are_different(ours, baseline))
        found["false baselines"].append(_are_different(baseline, twin))
        if trial % 2 == 0:
            found["found"].append(difference(ours, theirs).low + LEAD > 0)
        if trial % 4 == 0:
            more = (case.condition(rng, levels, case.discoveries) for _ in range(MANY - 2))
            pairs = list(itertools.combinations([ours, theirs, *more], 2))
            found["false among many"].append(any(_are_different(*x, len(pairs)) for x in pairs))
    return {measure: float(np.mean(x)) for measure, x in found.items()}


def _are_different(ours: Sample, theirs: Sample, pairs: int = 1) -> bool:
    _, low, high = difference(ours, theirs, pairs)
    return bool(low > 0 or high < 0)


@functools.cache
def _truth(case: Case) -> float:
    """An effect shifts its rule's IQM, and the effects' mean is 0."""
    rng = np.random.default_rng(0)
    envs, _, tasks = LAYOUTS[case.layout]
    endless = (1, _POPULATION) if tasks > 1 else (_POPULATION // envs, 1)
    return scipy.stats.trim_mean(case.runs(rng, case.levels(rng, envs, *endless), 1), 0.25, None)
