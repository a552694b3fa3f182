"""What a study shows, as the terminal, the page and Python all give it."""

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np

from disco._src.core.errors import InputError
from disco._src.evaluation.summary.scores import Records, group_by, listed, number, printable
from disco._src.evaluation.summary.standings import Standing
from disco._src.evaluation.summary.statistics import Interval
from disco._src.evaluation.summary.table import layout
from disco._src.report.conditions import Condition, axes_of, conditions_of
from disco._src.report.pooling import pool
from disco._src.report.runs import Run
from disco._src.search.sweeps.sweep_file import PointStatus

_MAX_SHOWN = 10


class StudyScores:
    """Of the `run` that holds a study's held-out scores."""

    def __init__(self, run: Run):
        assert run.study is not None
        self._study = run.study
        self.error = run.study.error
        self.baselines = run.study.baselines
        self.axes = axes_of(run.study)
        self.conditions = conditions_of(run.study)
        self.records, self.remarks = pool([run])
        self._scored = set(group_by(self.records, "rule"))

    @functools.cached_property
    def standings(self) -> list[Standing]:
        """One over the environments that have reference scores, and one for each of the others."""
        if not self.records:
            return []
        envs = list(group_by(self.records, "env"))
        scaled = self._on(envs).scaled
        groups = [scaled, *([env] for env in envs if env not in scaled)]
        return [self._on(group) for group in groups if group]

    def standing(self) -> Standing:
        """The first."""
        if not self.standings:
            raise InputError(f"the study has no held-out scores. {' '.join(self.gaps())}")
        return self.standings[0]

    def missing(self, condition: Condition) -> list[PointStatus]:
        """Its discoveries that have no score."""
        return [point for point in condition.points if point.name not in self._scored]

    def gaps(self) -> list[str]:
        """Sentences on all that the scores lack."""
        sentences = []
        missing = [point for x in self.conditions for point in self.missing(x)]
        total = len(self._study.points)
        if failed := sum(point.status == "failed" for point in missing):
            sentences.append(
                f"{failed} of {total} discoveries failed. The scores are of the others, which may "
                "flatter their conditions."
            )
        if waiting := len(missing) - failed:
            sentences.append(f"{waiting} of {total} discoveries have no held-out score yet.")
        if absent := [name for name in self.baselines if name not in self._scored]:
            sentences.append(f"There is no held-out score yet for {listed(absent, 'baselines')}.")
        wanted = len(self._scored) * len(self._study.envs) * self._study.seeds
        if len(self.records) < wanted:
            sentences.append(f"The rules shown have only {len(self.records)} of {wanted} runs.")
        if self.error:
            sentences.append(f"The scoring failed: {self.error}")
        return sentences

    def failures(self) -> list[str]:
        return [f"{x.name} failed: {x.error}" for x in self._study.points if x.status == "failed"]

    def rows(self, standing: Standing) -> Records:
        """Every condition in the order given, also one with no score, and then the baselines."""
        unknown = Interval(*np.full(3, np.nan))
        rows: list[dict[str, Any]] = []
        for condition in self.conditions:
            total = len(condition.points)
            scored = total - len(self.missing(condition))
            each = [number(x) for x in standing.iqms_by_discovery(condition.label)]
            rows.append(
                {
                    "method": condition.label,
                    "score": standing.iqms.get(condition.label, unknown),
                    "discoveries": f"{scored}" if scored == total else f"{scored} of {total}",
                    "each discovery": " ".join(each[:_MAX_SHOWN] + ["..."] * (scored > _MAX_SHOWN)),
                }
            )
        return rows + [
            {"method": x, "score": standing.iqms.get(x, unknown)} for x in self.baselines
        ]

    def shortened(self) -> list[str]:
        """What each label stands for, where it is not the value as typed."""
        return [
            f"{axis.title}={label} is {axis.key}={value}"
            for axis in self.axes
            for value, label in axis.labels.items()
            if label != value
        ]

    def as_text(self) -> str:
        return "\n".join(self._lines()).strip()

    def _lines(self) -> Iterator[str]:
        for standing in self.standings:
            yield f"\n{printable(standing.iqm_title)}, with 95% intervals:\n"
            yield layout(self.rows(standing)) + "\n"
            yield from map(printable, [*standing.caveats(), *standing.verdict()])
        yield from map(printable, [*self.gaps(), *self.failures()])

    def _on(self, envs: list[str]) -> Standing:
        return Standing(envs, group_by([x for x in self.records if x["env"] in envs], "method"))
