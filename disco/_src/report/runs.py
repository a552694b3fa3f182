"""Finds the runs under some directories, and tells their methods apart."""

import collections
import dataclasses
import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from disco._src.core.errors import InputError
from disco._src.core.settings import flatten
from disco._src.evaluation.comparison import Record
from disco._src.evaluation.search import Search
from disco._src.meta.metrics import Metrics
from disco._src.storage import workdir
from disco._src.storage.analysis_file import Findings, read_analyses
from disco._src.storage.metrics_log import read_metrics
from disco._src.storage.results import read_results
from disco._src.storage.run_record import Start, read_starts
from disco._src.storage.sweep_file import read_sweep
from disco._src.storage.tuning_file import read_searches

MAX_RUNS = 1000
_SIGNS = {workdir.METRICS, workdir.RESULTS, workdir.ANALYSIS, workdir.TUNING, workdir.RUN_RECORD}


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
            records=read_results(path),
            analyses=read_analyses(path),
            starts=read_starts(path),
            error=error,
            searches=read_searches(path),
        )
        for path, error in errors.items()
    ]


def _discovery_config(directory: Path) -> dict[str, Any]:
    path = directory / workdir.CONFIG
    is_one = path.exists() and not workdir.holds_language_model(directory)
    return workdir.read_config(path) if is_one else {}


def pooled_records(runs: Sequence[Run]) -> list[Record]:
    """Every evaluation record once, with its `run` and its `method`.

    A method is a rule with its meta-parameters and changed hyperparameters. Runs that differ only
    in seed or environment pool, unless one environment has had it with several lengths or defaults.
    Where one rule's name stands for several methods, the run's name is added.
    """
    records = [{**record, "run": run.name} for run in runs for record in run.records]
    designs = [_design(record) for record in records]
    variants = [(record["steps"], _as_text(method_settings(record))) for record in records]
    on_env, in_run = collections.defaultdict(set), collections.defaultdict(set)
    for design, variant, record in zip(designs, variants, records, strict=True):
        on_env[design, record["env"]].add(variant)
    for design, variant, record in zip(designs, variants, records, strict=True):
        if len(on_env[design, record["env"]]) > 1:
            in_run[design, record["run"]].add((record["env"], variant))

    # Steps and defaults follow the suite, so they tell two methods apart only where one design
    # has had several on one environment.
    identities = [
        (*design, frozenset(in_run[design, record["run"]]))
        for design, record in zip(designs, records, strict=True)
    ]
    first_runs: dict[tuple[Any, ...], str] = {}
    for key, record in zip(identities, records, strict=True):
        first_runs.setdefault(key, record["run"])
    namesakes = collections.Counter(rule for rule, *_ in first_runs)
    pooled: dict[tuple[Any, ...], Record] = {}
    for key, record in zip(identities, records, strict=True):
        rule = record["rule"]
        method = rule if namesakes[rule] == 1 else f"{rule} ({first_runs[key]})"
        # A seed that was run in two directories counts once.
        pooled.setdefault((key, record["env"], record["seed"]), {**record, "method": method})
    return list(pooled.values())


def _design(record: Record) -> tuple[str, str, str]:
    """Another library's record has no digest, and then only its run says what it is."""
    settings = method_settings(record) if record["changes"] is None else record["changes"]
    return record["rule"], record["rule_digest"] or record["run"], _as_text(settings)


def _as_text(settings: dict[str, Any]) -> str:
    return json.dumps(settings, sort_keys=True)


def method_settings(record: Record) -> dict[str, Any]:
    scoring = {k: v for k, v in record.items() if k in ("episodes", "max_episode_steps")}
    return flatten({"agent": record["agent"], "rule": record["rule_settings"], **scoring})
