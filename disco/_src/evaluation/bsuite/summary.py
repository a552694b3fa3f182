"""Sets methods' scores on bsuite beside each other's, and beside the published agents'."""

import collections
import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from disco._src.envs.bsuite.experiments import EXPERIMENTS, MNIST, SETTINGS
from disco._src.evaluation.bsuite.published import PUBLISHED, SOURCE
from disco._src.evaluation.bsuite.scores import TOTAL, experiment_scores, summary_scores
from disco._src.evaluation.summary import scores as summary
from disco._src.evaluation.summary.scores import Records, UnitScore, printable
from disco._src.evaluation.summary.table import layout

Pass: TypeAlias = Mapping[str, Mapping[str, Any]]  # One seed's records, by their `bsuite_id`.
Table: TypeAlias = dict[str, dict[str, float]]  # By method or agent, its scores by name.

_WITHOUT_MNIST = {name for name, x in SETTINGS.items() if x.experiment.game != MNIST}


def others(records: Records) -> Records:
    """Those that are not of bsuite's settings."""
    return [record for record in records if "bsuite_id" not in record]


@dataclasses.dataclass(frozen=True)
class Board:
    """Some settings, with each method's seeds that have run on all of them."""

    settings: frozenset[str]
    passes: Mapping[str, Sequence[Pass]]

    @functools.cached_property
    def experiments(self) -> dict[str, int]:
        """In bsuite's order, with the number of each one's settings that are here."""
        return collections.Counter(x.name for name, x in SETTINGS.items() if name in self.settings)

    @functools.cached_property
    def by_seed(self) -> dict[str, list[dict[str, float]]]:
        """By method, each seed's scores: the total, the categories' and the experiments'."""
        return {
            method: [_with_summary(experiment_scores(logs_of(x))) for x in passes]
            for method, passes in self.passes.items()
        }

    def means(self) -> Table:
        """Over each method's seeds."""
        return {
            method: {name: float(np.mean([x[name] for x in seeds])) for name in seeds[0]}
            for method, seeds in self.by_seed.items()
        }

    def published(self) -> Table:
        """Over these experiments, but on all of their settings. The best comes first."""
        table = {
            agent: _with_summary({name: scores[name] for name in self.experiments})
            for agent, scores in PUBLISHED.items()
        }
        return dict(sorted(table.items(), key=lambda item: -item[1][TOTAL]))

    def overview(self) -> list[dict[str, Any]]:
        """A row for the total, and one for each category."""
        names = summary_scores(dict.fromkeys(self.experiments, 0.0))
        return [{"score": name.replace("_", " "), **self._cells(name)} for name in names]

    def details(self) -> list[dict[str, Any]]:
        """A row for each experiment, which also names the rules that have met its game."""
        rows = []
        has_met = bool(self.seen_key())
        for name, count in self.experiments.items():
            met = []
            for method, (first, *_) in self.passes.items():
                runs = [run for setting, run in first.items() if SETTINGS[setting].name == name]
                met += [summary.marked(method, runs)] * bool(runs[0].get("seen"))
            settings = f"{count} of {len(EXPERIMENTS[name].rows)}"
            rows.append({"experiment": name, "settings": settings, **self._cells(name)})
            if has_met:
                rows[-1]["met by"] = ", ".join(met)
        return rows

    def verdict(self) -> list[str]:
        """Each method's total, best first, and then the best published one."""
        sentences = []
        for method, scores in sorted(self.means().items(), key=lambda item: -item[1][TOTAL]):
            totals = [x[TOTAL] for x in self.by_seed[method]]
            seeds = f"{len(totals)} seeds from {min(totals):.3f} to {max(totals):.3f}"
            seeds = seeds if len(totals) > 1 else "one seed"
            sentences.append(f"{method} scores {scores[TOTAL]:.3f} on {self._scope}, with {seeds}.")
        agent, scores = next(iter(self.published().items()))
        best = (
            f"The best published score on the same experiments is {agent}'s, {scores[TOTAL]:.3f}."
        )
        return [*sentences, best]

    def notes(self) -> list[str]:
        notes = [
            "Scores run from 0 to 1. The total and each category are means over experiments.",
            f"The published agents' scores are from {SOURCE}.",
        ]
        if any(count < len(EXPERIMENTS[name].rows) for name, count in self.experiments.items()):
            notes.append("They ran on every setting, so a sample compares with them only roughly.")
        if self.experiments.keys() == {SETTINGS[name].name for name in _WITHOUT_MNIST}:
            notes.append("MNIST is left out. To add it, end the suite's name in :mnist=FOLDER.")
        for method, passes in self.passes.items():
            if broken := sum(not np.isfinite(run["score"]) for x in passes for run in x.values()):
                notes.append(
                    f"{broken} of the agents of {method} turned non-finite, and played on."
                )
        return notes

    def seen_key(self) -> list[str]:
        return summary.seen_key([run for its in self.passes.values() for run in its[0].values()])

    def text(self) -> str:
        """As `evaluate` prints it."""
        sentences = [*self.seen_key(), *self.notes(), "", *self.verdict()]
        parts = (
            layout(self.details()),
            layout(self.overview()),
            "\n".join(map(printable, sentences)),
        )
        return "\n\n".join(parts)

    @property
    def _scope(self) -> str:
        if self.settings == SETTINGS.keys():
            return "all of bsuite"
        if self.settings == _WITHOUT_MNIST:
            return "all of bsuite but MNIST"
        return f"{len(self.settings)} of bsuite's {len(SETTINGS)} settings"

    def _cells(self, name: str) -> dict[str, float]:
        cells = {method: scores[name] for method, scores in self.means().items()}
        for agent, scores in self.published().items():
            cells[agent + " (published)" * (agent in cells)] = scores[name]
        return {column: UnitScore(score) for column, score in cells.items()}


def boards(records: Records, field: str) -> list[Board]:
    """One for each set of settings that some method has run on, the largest first.

    `field` names the method. A seed that has not yet ended all of a board's settings is left out.
    """
    passes: dict[str, dict[Any, dict[str, Mapping[str, Any]]]] = {}
    for record in (x for x in records if "bsuite_id" in x):
        seed = record.get("discovery_seed"), record["seed"]
        passes.setdefault(record[field], {}).setdefault(seed, {})[record["bsuite_id"]] = record
    widest = dict.fromkeys(max(map(frozenset, its.values()), key=len) for its in passes.values())
    found = []
    for settings in sorted(widest, key=len, reverse=True):
        complete = {
            method: [{name: x[name] for name in settings} for x in its.values() if settings <= {*x}]
            for method, its in passes.items()
        }
        found.append(Board(settings, {method: its for method, its in complete.items() if its}))
    return found


def logs_of(records: Pass) -> dict[str, Any]:
    return {setting: record["episode_log"] for setting, record in records.items()}


def _with_summary(by_experiment: dict[str, float]) -> dict[str, float]:
    return summary_scores(by_experiment) | by_experiment
