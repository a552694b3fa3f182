"""Finds the runs under some directories."""

import dataclasses
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from disco._src.analysis.analysis_file import Findings, read_analyses
from disco._src.core.errors import InputError
from disco._src.evaluation.comparison import Record
from disco._src.evaluation.results import read_results
from disco._src.runs import workdir
from disco._src.runs.metrics_log import Metrics, read_metrics
from disco._src.runs.run_record import Start, read_starts
from disco._src.search.sweeps.study_file import Study, read_study
from disco._src.search.sweeps.sweep_file import read_sweep
from disco._src.search.tuning.search import Search
from disco._src.search.tuning.tuning_file import read_searches

MAX_RUNS = 1000
_MAX_SCORE = 1e100  # Its square, and an axis around it, are still finite.
_SCORES = ("score", "normalized_score", "task_scores", "normalized_task_scores", "curve_returns")
_SIGNS = {workdir.METRICS, workdir.RESULTS, workdir.ANALYSIS, workdir.TUNING, workdir.RUN_RECORD}
_SIGNS |= {workdir.STUDY}


@dataclasses.dataclass(frozen=True)
class Run:
    name: str
    path: Path
    config: dict[str, Any]  # Empty unless it is a discovery.
    metrics: list[Metrics]
    records: list[Record]
    analyses: list[Findings]
    starts: list[Start]
    error: str | None  # Why its sweep counts it as failed.
    searches: Sequence[Search] = ()
    study: Study | None = None  # If its records are a study's held-out scores.

    @property
    def progress(self) -> str:
        parts = [f"failed: {self.error}"] if self.error else []
        if self.metrics:
            total = self.config.get("meta_steps", "?")
            parts.append(f"meta-step {self.metrics[-1]['step']} of {total}")
        if self.searches:
            parts.append(f"{sum(len(search.counted) for search in self.searches)} trials")
        if self.records:
            parts.append(f"{len(self.records)} evaluation runs")
        if self.analyses:
            parts.append(f"{len(self.analyses)} analyses")
        return "; ".join(parts) or "no results yet"


def find_runs(directories: Sequence[Path]) -> list[Run]:
    """Every run in or under `directories`, finished or not, with the points that never began."""
    errors: dict[Path, str | None] = {}
    for top in directories:
        if not top.is_dir():
            hint = "is a file; give its directory" if top.exists() else "does not exist"
            raise InputError(f"{top} {hint}")
        found: dict[Path, str | None] = {}
        for parent, folders, names in os.walk(top.resolve()):
            folders[:] = sorted(f for f in folders if f != workdir.CHECKPOINTS and f[0] != ".")
            if workdir.holds_language_model(Path(parent)):
                folders[:] = [folder for folder in folders if folder != workdir.WARMUP]
            found |= {Path(parent, p.name): p.error for p in read_sweep(Path(parent))}
            if _SIGNS & set(names):
                found.setdefault(Path(parent), None)
        if not found:
            raise InputError(f"{top} holds no {workdir.METRICS} or {workdir.RESULTS}")
        errors |= found
    if len(errors) > MAX_RUNS:
        raise InputError(f"there are {len(errors):,} runs, and a report's limit is {MAX_RUNS:,}")

    common = os.path.commonpath([path.parent for path in errors])
    return [
        Run(
            name=os.fsencode(path.relative_to(common)).decode(errors="replace"),
            path=path,
            config=_discovery_config(path),
            metrics=[] if workdir.holds_language_model(path) else read_metrics(path),
            records=_records(path),
            analyses=read_analyses(path),
            starts=read_starts(path),
            error=error,
            searches=read_searches(path),
            study=read_study(path),
        )
        for path, error in errors.items()
    ]


def _records(directory: Path) -> list[Record]:
    records = read_results(directory)
    for number, record in enumerate(records, start=1):
        for field in _SCORES:
            if (np.abs(np.array(record[field], float)) > _MAX_SCORE).any():
                raise InputError(
                    f"record {number} of {directory / workdir.RESULTS} has {field} beyond "
                    f"{_MAX_SCORE:g}, which a report cannot draw; scale its rewards down"
                )
    return records


def _discovery_config(directory: Path) -> dict[str, Any]:
    path = directory / workdir.CONFIG
    is_one = path.exists() and not workdir.holds_language_model(directory)
    return workdir.read_config(path) if is_one else {}
