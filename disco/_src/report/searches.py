"""What searches for hyperparameters found, as rows and lines of text."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from disco._src.evaluation.search import Search
from disco._src.evaluation.search_space import importances
from disco._src.report.summary import number, printable
from disco._src.report.table import layout

MERIT_NOTE = (
    "A trial's merit is its mean over environments and tuning seeds, normalised where that is "
    "possible. The best of many is too high by its luck, so compare rules by their fresh scores."
)


def label(search: Search, searches: Sequence[Search]) -> str:
    several = sum(other.rule == search.rule for other in searches) > 1
    return f"{search.rule} on {', '.join(search.envs)}" if several else search.rule


def shared_merits(search: Search, searches: Sequence[Search]) -> np.ndarray:
    """[trials], on one scale for all of `searches` that have the same environments."""
    rivals = [x for other in searches if set(other.envs) == set(search.envs) for x in other.counted]
    return search.merits(search.counted, rivals)


def standings(searches: Sequence[Search]) -> str:
    def best(search: Search) -> str:
        merit = number(shared_merits(search, searches)[search.best])
        return f"{label(search, searches)} {merit} of {len(search.counted)} trials"

    return printable("Best merit so far: " + "; ".join(map(best, searches)))


def budget_rows(searches: Sequence[Search]) -> list[dict[str, Any]]:
    rows = []
    for search in searches:
        merits = shared_merits(search, searches)
        rows.append(
            {
                "rule": label(search, searches),
                "trials": f"{len(merits)}, after {search.evolved} spent on evolution"
                if search.evolved
                else len(merits),
                "seconds": round(sum(trial.seconds for trial in search.counted)),
                "merit of the first trial": number(merits[0]),
                "of the median": number(np.median(merits)),
                "of the best": number(merits[search.best]),
            }
        )
    return rows


def sensitivity_rows(searches: Sequence[Search]) -> list[dict[str, Any]]:
    rows = []
    for search in searches:
        trials, best = search.counted, search.trials[search.best].values
        tried = list(zip((x.values for x in trials), search.merits(trials), strict=True))
        shares = importances(search.space, tried)
        rows += [
            {
                "rule": label(search, searches),
                "hyperparameter": key,
                "searched": str(search.space[key]),
                "first trial": str(trials[0].values.get(key, "by suite")),
                "best": str(best.get(key, "by suite")),
                "importance": f"{shares[key]:.0%}" if key in shares else "",
            }
            for key in sorted(search.space, key=lambda key: -shares.get(key, 0))
        ]
    return rows


def winners_table(searches: Sequence[Search]) -> str:
    return "\n\n".join(
        [layout(sensitivity_rows(searches)), layout(budget_rows(searches)), MERIT_NOTE]
    )
