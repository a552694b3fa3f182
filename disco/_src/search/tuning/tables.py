"""What searches for hyperparameters found, as rows and lines of text."""

import collections
from collections.abc import Sequence
from typing import Any

import numpy as np

from disco._src.evaluation.lifetimes.programs import ScoringSettings
from disco._src.evaluation.summary.differences import differences, keys_of
from disco._src.evaluation.summary.scores import number, printable
from disco._src.evaluation.summary.table import layout
from disco._src.search.tuning.search import Search
from disco._src.search.tuning.space import importances

MERIT_NOTE = (
    "A trial's merit is its mean over environments and tuning seeds, normalised where that is "
    "possible. Where one of several environments has no reference scores, the worst run of all "
    "these searches counts as 0 there, and the best as 1. "
    "The best of many is too high by its luck, so compare rules by their fresh scores."
)
DIFFERING_NOTE = (
    "The rules also differ in these settings, which were not searched for all, so a lead may come "
    "from them. Give the rules one value with --config.KEY, or search it with --space."
)
_SHOWN = ("agent.", "rule.", "steps", *ScoringSettings.model_fields)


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


def differing_rows(searches: Sequence[Search]) -> list[dict[str, str]]:
    """The settings that the rules' best trials do not share, and that some rule did not search.

    A setting that only one rule has is part of that rule, and is left out.
    """
    settings: dict[str, dict[str, dict[str, Any]]] = {}
    held = set()
    for search in searches:
        best = search.trials[search.best].values
        tuned = {key: f"{best[key]} (tuned)" for key in search.space if key in best}
        for env, fixed in search.fixed.items():
            shown = {key: x for key, x in fixed.items() if key.startswith(_SHOWN)}
            settings.setdefault(search.rule, {})[env] = shown | tuned
            held |= shown.keys() - tuned.keys()
    owners = collections.Counter(key for its in settings.values() for key in keys_of(its))
    rows = differences(settings)
    return [row for row in rows if (key := next(iter(row.values()))) in held and owners[key] > 1]


def winners_table(searches: Sequence[Search]) -> str:
    parts = [layout(sensitivity_rows(searches)), layout(budget_rows(searches)), MERIT_NOTE]
    if rows := differing_rows(searches):
        parts += [DIFFERING_NOTE, layout(rows)]
    return "\n\n".join(parts)
