"""Several rules on several environments, as records for results.json."""

import dataclasses
import functools
from collections.abc import Callable, Generator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from disco._src.agents.settings import AgentSettings
from disco._src.core.errors import InputError
from disco._src.core.settings import differences, merge
from disco._src.core.trees import digest
from disco._src.core.types import Tree
from disco._src.envs import suites
from disco._src.envs.base import AnyEnvironment
from disco._src.evaluation.evaluator import Callback, Evaluator, Result, ScoringSettings, sized_for
from disco._src.evaluation.resuming import Store
from disco._src.rules.base import Rule
from disco._src.runtime.threads import Progress, one_of, side_by_side

Record: TypeAlias = dict[str, Any]


class EvaluationJob(NamedTuple):
    """One rule on one environment."""

    rule_name: str
    env_name: str
    rule: Rule
    params: Tree
    env: AnyEnvironment
    agent: AgentSettings
    steps: int
    scoring: ScoringSettings
    notes: Record  # Fields for its records that do not decide their raw scores.


class _PreparedJob(NamedTuple):
    spec: EvaluationJob
    evaluator: Evaluator
    hyperparameters: dict[str, float]
    about: Record  # The fields that its records share: all that decides their scores.
    callback: Callback | None

    def owns(self, record: Record) -> bool:
        return all(record[field] == self.about[field] for field in ("rule", "env"))

    def record(self, result: Result) -> Record:
        names = {field: self.about[field] for field in ("rule", "env")}
        return names | as_record(self.spec.env_name, result) | self.about | self.spec.notes


class Comparison:
    """Every job, once for each of `seeds`."""

    def __init__(
        self,
        jobs: Sequence[EvaluationJob],
        seeds: Sequence[int],
        callback: Callable[[EvaluationJob, Record], Callback] | None = None,
        evaluators: dict[Any, Evaluator] | None = None,
    ):
        """`callback` makes one for each job, from that and the fields that decide its scores.

        Comparisons that are given one dictionary of `evaluators` share their compiled programs.
        """
        self._seeds, self._jobs = seeds, []
        evaluators = {} if evaluators is None else evaluators
        for spec in jobs:
            rule, agent, scoring = spec.rule, spec.agent, spec.scoring
            own = Evaluator(spec.env, rule, agent, scoring)
            # Rules that differ only in what is traced share their compiled programs.
            evaluator = evaluators.setdefault((spec.env_name, own.design), own)
            about = {
                "rule": spec.rule_name,
                "env": spec.env_name,
                "steps": evaluator.real_steps(spec.steps),
                **scoring.model_dump(),
                "agent": agent.model_dump(),
                "rule_settings": rule.settings.model_dump(),
                "rule_digest": digest(spec.params),
            }
            its_callback = callback(spec, about) if callback else None
            self._jobs.append(
                _PreparedJob(spec, evaluator, own.hyperparameters, about, its_callback)
            )

    @property
    def num_runs(self) -> int:
        """With those that are done, so that a resumed run takes the programs that it would have."""
        return len(self._jobs) * len(self._seeds)

    def evaluators(self) -> list[tuple[EvaluationJob, Evaluator]]:
        return [(job.spec, job.evaluator) for job in map(self._sized, self._jobs)]

    def check_agrees_with(self, earlier: Sequence[Record]) -> None:
        """Refuses records that share a rule's and an environment's name but not their settings."""
        for job in self._jobs:
            rule_defaults = job.spec.rule.settings.defaults()
            defaults = {"agent": AgentSettings.defaults(), "rule_settings": rule_defaults}
            for record in filter(job.owns, earlier):
                stated = merge(defaults, {key: record.get(key) for key in job.about})
                scale = {"reference_scores": job.spec.notes.get("reference_scores")}
                stated["reference_scores"] = record.get("reference_scores")
                if changed := differences(stated, job.about | scale):
                    names = f"{record['rule']} on {record['env']}"
                    raise InputError(f"its {names} differs in {', '.join(changed)}")

    def select(self, records: Sequence[Record]) -> list[Record]:
        """Those of `records` that this comparison asks for, in its order."""
        asked = sorted((r for r in records if r["seed"] in self._seeds), key=lambda r: r["seed"])
        return [record for job in self._jobs for record in filter(job.owns, asked)]

    def updates_left(self, earlier: Sequence[Record] = ()) -> int | None:
        """What the calls of `on_progress` will add up to, or None if no run is missing."""
        missing = self._missing(earlier)
        counts = [job.evaluator.num_updates(len(seeds), job.spec.steps) for job, seeds in missing]
        return sum(counts) if counts else None

    def run(
        self,
        on_progress: Progress,
        earlier: Sequence[Record] = (),
        checkpoints: Callable[[Record, list[int]], Store] | None = None,
    ) -> Generator[list[Record]]:
        """Does the runs that `earlier` lacks. Whenever some end, yields every record so far.

        `checkpoints` gives the store for a job's settings and seeds. It is emptied after the yield.
        """

        @one_of(self.num_runs)
        def run_seeds(
            job: _PreparedJob, seeds: list[int], store: Store | None, report: Progress
        ) -> list[Record]:
            params, steps, values = job.spec.params, job.spec.steps, job.hyperparameters
            results = job.evaluator.run(
                params,
                seeds,
                steps,
                report,
                job.callback,
                hyperparameters=values,
                checkpoints=store,
            )
            return [job.record(result) for result in results]

        # Seed by seed, so that the first threads compile different programs.
        missing = sorted(self._missing(earlier), key=lambda part: part[1][0])
        threads = min((job.evaluator.threads for job, _ in missing), default=1)
        stores = [checkpoints(job.about, seeds) if checkpoints else None for job, seeds in missing]
        parts = [functools.partial(run_seeds, *x, y) for x, y in zip(missing, stores, strict=True)]
        new: list[Record] = []
        for place, records in side_by_side(parts, threads, on_progress):
            new = self.select([*new, *records])
            redone = set(map(_run_name, new))
            yield [*(record for record in earlier if _run_name(record) not in redone), *new]
            if store := stores[place]:
                store.discard()

    def _missing(self, earlier: Sequence[Record]) -> list[tuple[_PreparedJob, list[int]]]:
        """The seeds still to run, in the smallest groups that keep the devices busy."""
        missing = []
        for job in self._jobs:
            done = {record["seed"] for record in filter(job.owns, earlier)}
            done = {seed for seed in done if job.callback is None or job.callback.has_seen(seed)}
            if not done.issuperset(self._seeds):
                job = self._sized(job)
                # Grouped as if none were done, so that a resumed run finds its checkpoints.
                size = job.evaluator.seeds_at_once(len(self._seeds))
                groups = (self._seeds[i : i + size] for i in range(0, len(self._seeds), size))
                missing += [(job, x) for group in groups if (x := sorted(set(group) - done))]
        return missing

    def _sized(self, job: _PreparedJob) -> _PreparedJob:
        """It may trace an agent's whole step, so it is left until the job has work to do."""
        return job._replace(evaluator=sized_for(job.evaluator, len(self._seeds), job.spec.steps))


def _run_name(record: Record) -> tuple[str, str, int]:
    return record["rule"], record["env"], record["seed"]


def as_record(env_name: str, result: Result) -> Record:
    """Where the environment knows no reference scores, its suite's normalise the score."""
    record = dataclasses.asdict(result)
    if result.normalized_score is None:
        record["normalized_score"] = suites.normalize(env_name, result.score)
        record["normalized_area"] = suites.normalize(env_name, result.area)
    return record


def mean_score(runs: Sequence[Mapping[str, Any]]) -> float:
    """Over one environment's runs: normalised if they all are, and otherwise raw."""
    normalized = [run["normalized_score"] for run in runs]
    return float(np.mean([run["score"] for run in runs] if None in normalized else normalized))
