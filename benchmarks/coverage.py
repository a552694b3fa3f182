"""How often the 95% intervals cover the truth, on simulated scores. Rewrites docs/results.md.

python -m benchmarks.coverage
"""

from collections.abc import Callable

import numpy as np
import scipy.stats

from benchmarks import pages
from disco._src.evaluation import statistics

SEEDS = (3, 5, 10)
TRIALS = 1000
_POPULATION = 20_000  # Draws that stand for the truth.

# From a generator and a number of seeds: the levels of each environment's runs, [seeds, tasks].
Levels = Callable[[np.random.Generator, int], list[np.ndarray]]

# The levels, and the fraction of runs that fail to learn.
CASES: dict[str, tuple[Levels, float]] = {
    "1 environment": (lambda rng, n: [np.full((n, 1), 0.6)], 0),
    "6 environments": (lambda rng, n: [np.full((n, 1), x) for x in np.linspace(0.3, 1, 6)], 0),
    "6, and a fifth of runs fail": (lambda rng, n: CASES["6 environments"][0](rng, n), 0.2),
    "4 tasks, the same for all seeds": (lambda rng, n: [np.tile(rng.random(4), (n, 1))], 0),
    "16 tasks, the same for all seeds": (lambda rng, n: [np.tile(rng.random(16), (n, 1))], 0),
    "4 tasks, new for each seed": (lambda rng, n: [rng.random((n, 4))], 0),
}


def coverage(case: str, seeds: int, trials: int = TRIALS) -> np.ndarray:
    """[3]: for the IQM, the probability of improvement and the last environment's mean."""
    (levels, failures), rng = CASES[case], np.random.default_rng(0)

    def runs(level: np.ndarray, lead: float = 0) -> np.ndarray:
        return rng.normal((level + lead) * (rng.random(level.shape) >= failures), 0.15)

    # [environments, draws]. Each draw is of new tasks, and both rules meet the same ones.
    population = np.hstack([np.stack(levels(rng, 1))[:, 0] for _ in range(_POPULATION)])
    many, rivals = runs(population), runs(population, -0.15)
    truths = scipy.stats.trim_mean(many, 0.25, axis=None), np.mean(many > rivals), many[-1].mean()
    covered = []
    for _ in range(trials):
        drawn = levels(rng, seeds)
        ours, theirs = [runs(x) for x in drawn], [runs(x, -0.15) for x in drawn]
        estimates = (
            statistics.interquartile_mean(ours),
            statistics.probability_of_improvement(ours, theirs),
            statistics.mean_over_seeds_and_tasks(ours[-1]),
        )
        covered.append([x.low <= y <= x.high for x, y in zip(estimates, truths, strict=True)])
    return np.mean(covered, axis=0)


def main() -> None:
    rows = []
    for case in CASES:
        found = np.transpose([coverage(case, seeds) for seeds in SEEDS])  # [3, len(SEEDS)]
        cells = (", ".join(f"{x:.0%}" for x in row) for row in found)
        names = ("IQM", "probability of improvement", "mean score")
        rows.append({"scores from": case, **dict(zip(names, cells, strict=True))})
    print(table := pages.markdown(rows))
    pages.rewrite(pages.RESULTS, {"coverage": table})


if __name__ == "__main__":
    main()
