"""Several rules on several environments, as records for results.json."""

import contextlib
import dataclasses
import time
from collections.abc import Callable, Collection, Generator, Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol, TypeAlias, TypeVar

import numpy as np

from disco._src.agents.agent import Agent
from disco._src.agents.idle import idle_settings
from disco._src.agents.settings import AgentSettings
from disco._src.core.settings import merge
from disco._src.core.types import Tree
from disco._src.envs import suites
from disco._src.envs.base import AnyEnvironment
from disco._src.envs.bsuite.game import Setting
from disco._src.envs.identity import env_identity, setting_identity
from disco._src.evaluation.identity import agent_identity, attributes
from disco._src.evaluation.lifetimes.batches import Batch, plan
from disco._src.evaluation.lifetimes.evaluator import Evaluator
from disco._src.evaluation.lifetimes.executor import execute_by_batch
from disco._src.evaluation.lifetimes.programs import ScoringSettings
from disco._src.evaluation.lifetimes.result import Result
from disco._src.evaluation.lifetimes.resuming import Store
from disco._src.evaluation.lifetimes.runs import Callback, Runs
from disco._src.evaluation.lifetimes.training import Algorithm
from disco._src.migrations.rules import recorded_digest, with_retired_settings
from disco._src.rules.base import Rule
from disco._src.runs.continuity import Stated
from disco._src.runtime.threads import Progress

Record: TypeAlias = dict[str, Any]
Value = TypeVar("Value")

# All records are written each time. With many, that gets only a fraction of the run's time.
_MANY_RECORDS = 100
_WRITING_SHARE = 0.02

IDENTITIES = ("identity", "env_identity")  # Fields of a record: see core/identity.py.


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
    notes: Record  # Further fields for its records, which are no settings.
    former_digests: Mapping[str, str] = {}  # The stored rule's.
    setting: Setting | None = None  # One of bsuite's. Then `env` is its game, which others share.

    @property
    def env_key(self) -> Hashable:
        """Equal for jobs whose environments have the same programs."""
        return self.setting.game if self.setting else self.env_name

    @property
    def rule_digest(self) -> str:
        return recorded_digest(self.params, self.former_digests)

    @property
    def names(self) -> tuple[str, str]:
        return self.rule_name, self.env_name

    @property
    def identities(self) -> dict[str, str]:
        return {field: self.notes[field] for field in IDENTITIES if field in self.notes}


def once_for_alike(find: Callable[[EvaluationJob], Value]) -> Callable[[EvaluationJob], Value]:
    """`find`, which may trace. Jobs that differ only in their `setting` share one call."""
    found: dict[Hashable, Value] = {}

    def shared(job: EvaluationJob) -> Value:
        if job.setting is None:
            return find(job)
        key = job.rule_name, job.env_key, job.agent, repr(job.rule.settings), job.scoring
        if key not in found:
            found[key] = find(job)
        return found[key]

    return shared


def idle_by_job(jobs: Sequence[EvaluationJob]) -> list[dict[str, str]]:
    return [*map(once_for_alike(lambda job: idle_settings(job.env, job.rule, job.agent)), jobs)]


def env_identities(jobs: Sequence[EvaluationJob]) -> dict[str, str]:
    envs = {job.env_key: job.env for job in jobs}
    found = {key: env_identity(env) for key, env in envs.items()}
    return {
        name: setting_identity(job.setting, found[job.env_key]) if job.setting else found[name]
        for name, job in {job.env_name: job for job in jobs}.items()
    }


def identified(
    jobs: Sequence[EvaluationJob], of_env: Mapping[str, str] | None = None
) -> list[EvaluationJob]:
    """With their identities among their notes. It traces each job's step.

    `of_env` holds their `env_identities`, if those were taken earlier.
    """
    of_env = of_env or env_identities(jobs)
    own = once_for_alike(lambda job: agent_identity(Agent(job.env, job.rule, job.agent)))

    def notes(job: EvaluationJob) -> Record:
        return job.notes | {"identity": own(job), "env_identity": of_env[job.env_name]}

    return [job._replace(notes=notes(job)) for job in jobs]


class Keeper(Callback, Protocol):
    def has_kept(self, record: Record) -> bool:
        """Whether it holds all that it wants of this run."""


class Checkpoints(Protocol):
    """Those of unfinished lifetimes. `about` holds the settings that decide a job's scores."""

    def of_job(self, job: EvaluationJob, about: Record, seeds: list[int]) -> Store: ...

    def identities_of(self, about: Record, seeds: list[int]) -> list[Record]: ...

    def seed_groups(
        self, about: Record, seeds: Sequence[int], done: Collection[int]
    ) -> list[list[int]]: ...


class _PreparedJob(NamedTuple):
    spec: EvaluationJob
    evaluator: Evaluator
    algorithms: list[Algorithm]  # Just its own.
    about: Record  # The fields that its records share: the settings that decide their scores.
    callback: Keeper | None

    def record(self, result: Result) -> Record:
        names = {field: self.about[field] for field in ("rule", "env")}
        return names | as_record(self.spec.env_name, result) | self.about | self.spec.notes


class Comparison:
    """Every job, once for each of `seeds`."""

    def __init__(
        self,
        jobs: Sequence[EvaluationJob],
        seeds: Sequence[int],
        callback: Callable[[EvaluationJob, Record], Keeper] | None = None,
        evaluators: dict[Any, Evaluator] | None = None,
    ):
        """`callback` makes one for each job, from that and the fields that decide its scores.

        Comparisons that are given one dictionary of `evaluators` share their compiled programs.
        """
        self._seeds, self._jobs = seeds, []
        evaluators = {} if evaluators is None else evaluators

        @once_for_alike
        def prepare(spec: EvaluationJob) -> tuple[Evaluator, dict[str, float]]:
            own = Evaluator(spec.env, spec.rule, spec.agent, spec.scoring)
            # Rules that differ only in what is traced share their compiled programs.
            key = spec.env_key, own.design, attributes(spec.rule)
            return evaluators.setdefault(key, own), own.hyperparameters

        for spec in jobs:
            rule, agent, scoring = spec.rule, spec.agent, spec.scoring
            evaluator, hyperparameters = prepare(spec)
            budget = {"steps": evaluator.real_steps(spec.steps)}
            if spec.setting:
                budget = {"episode_budget": spec.setting.game.episodes}
            about = {
                "rule": spec.rule_name,
                "env": spec.env_name,
                **budget,
                **scoring.model_dump(),
                "agent": agent.model_dump(),
                "rule_settings": rule.settings.model_dump(),
                "rule_digest": spec.rule_digest,
            }
            its_callback = callback(spec, about) if callback else None
            algorithms = [Algorithm(spec.params, hyperparameters)]
            self._jobs.append(_PreparedJob(spec, evaluator, algorithms, about, its_callback))

    @property
    def num_runs(self) -> int:
        """With those that are done, so that a resumed run takes the programs that it would have."""
        return len(self._jobs) * len(self._seeds)

    def evaluators(self) -> list[tuple[EvaluationJob, Evaluator]]:
        return [(job.spec, job.evaluator) for job in self._jobs]

    def stated(self, earlier: Sequence[Record]) -> Iterator[Stated]:
        """The settings of each record that shares a job's names, beside the job's."""
        by_job = records_by_job(earlier)
        for job, idle in zip(self._jobs, idle_by_job([x.spec for x in self._jobs]), strict=True):
            spec = job.spec
            defaults = {"agent": AgentSettings.defaults(), **ScoringSettings.defaults()}
            defaults["rule_settings"] = spec.rule.settings.defaults()
            wanted = job.about | {"reference_scores": spec.notes.get("reference_scores")}
            wanted["rule_settings"] = with_retired_settings(job.about["rule_settings"] or {})
            ignored = [key.replace("rule.", "rule_settings.") for key in idle]
            for record in by_job.get(spec.names, ()):
                stated = merge(defaults, {key: record[key] for key in wanted if key in record})
                stated["rule_settings"] = with_retired_settings(stated["rule_settings"])
                yield Stated(f"its {spec.rule_name} on {spec.env_name}", stated, wanted, ignored)

    def select(self, records: Sequence[Record]) -> list[Record]:
        """Those of `records` that this comparison asks for, in its order."""
        asked = sorted((r for r in records if r["seed"] in self._seeds), key=lambda r: r["seed"])
        by_job = records_by_job(asked)
        return [record for job in self._jobs for record in by_job.get(job.spec.names, ())]

    def unfinished(self, earlier: Sequence[Record], checkpoints: Checkpoints) -> list[Record]:
        """The identities in the checkpoints of the runs that are left, with their jobs' names."""
        return [
            {"rule": job.spec.rule_name, "env": job.spec.env_name} | found
            for job, seeds in self._missing(earlier, checkpoints)
            for found in checkpoints.identities_of(job.about, seeds)
        ]

    def updates_left(self, earlier: Sequence[Record] = ()) -> int | None:
        """What the calls of `on_progress` will add up to, or None if no run is missing."""
        missing = self._missing(earlier)
        counts = [job.evaluator.num_updates(len(seeds), job.spec.steps) for job, seeds in missing]
        return sum(counts) if counts else None

    def batches(self, earlier: Sequence[Record] = ()) -> list[Batch]:
        """Those that `run` would train if it found no checkpoint. Nothing is compiled or run."""
        return plan(self._work(self._missing(earlier), None))

    def run(
        self,
        on_progress: Progress,
        earlier: Sequence[Record] = (),
        checkpoints: Checkpoints | None = None,
    ) -> Generator[list[Record]]:
        """Does the runs that `earlier` lacks. Whenever some end, yields every record so far.

        After a yield, the `checkpoints` of those that ended are discarded. Once the records are
        many, runs that end soon after a yield wait in their checkpoints for a later one.
        """
        missing = self._missing(earlier, checkpoints)
        work = self._work(missing, checkpoints)
        new: list[Record] = []
        waiting: list[int] = []
        left = len(work)
        due = 0.0
        with contextlib.closing(execute_by_batch(work, on_progress, self.num_runs)) as ending:
            for ended in ending:
                for place, [results] in ended.items():
                    new += map(missing[place][0].record, results)
                waiting += ended
                left -= len(ended)
                if (started := time.monotonic()) < due and left:
                    continue
                new = self.select(new)
                redone = set(map(_run_name, new))
                yield [*(record for record in earlier if _run_name(record) not in redone), *new]
                for store in filter(None, (work[place].store for place in waiting)):
                    store.discard()
                waiting.clear()
                if len(earlier) + len(new) >= _MANY_RECORDS:
                    due = started + (time.monotonic() - started) / _WRITING_SHARE

    def _missing(
        self, earlier: Sequence[Record], checkpoints: Checkpoints | None = None
    ) -> list[tuple[_PreparedJob, list[int]]]:
        """The runs still to do, seed by seed, so that every job has its first results early."""
        missing = []
        by_job = records_by_job(earlier)
        for job in self._jobs:
            records = by_job.get(job.spec.names, ())
            done = {x["seed"] for x in records if job.callback is None or job.callback.has_kept(x)}
            groups = checkpoints.seed_groups(job.about, self._seeds, done) if checkpoints else []
            groups += [[seed] for seed in set(self._seeds).difference(done, *groups)]
            missing += [(job, seeds) for seeds in groups]
        return sorted(missing, key=lambda part: part[1][0])

    def _work(
        self, missing: Sequence[tuple[_PreparedJob, list[int]]], checkpoints: Checkpoints | None
    ) -> list[Runs]:
        return [
            Runs(
                job.evaluator,
                job.algorithms,
                seeds,
                job.spec.steps,
                job.callback,
                checkpoints.of_job(job.spec, job.about, seeds) if checkpoints else None,
                # As if none were done, so that a resumed run rounds as it would have.
                job.evaluator.small_batch(len(self._seeds)),
                job.spec.setting,
            )
            for job, seeds in missing
        ]


def records_by_job(records: Sequence[Record]) -> dict[tuple[str, str], list[Record]]:
    """By the `names` of their jobs."""
    by_job: dict[tuple[str, str], list[Record]] = {}
    for record in records:
        by_job.setdefault((record["rule"], record["env"]), []).append(record)
    return by_job


def _run_name(record: Record) -> tuple[str, str, int]:
    return record["rule"], record["env"], record["seed"]


def as_record(env_name: str, result: Result) -> Record:
    """Where the environment knows no reference scores, its suite's normalise the score."""
    record = dataclasses.asdict(result)
    if result.episode_log is None:
        del record["episode_log"]
    if result.normalized_score is None:
        record["normalized_score"] = suites.normalize(env_name, result.score)
        record["normalized_area"] = suites.normalize(env_name, result.area)
    return record


def mean_score(runs: Sequence[Mapping[str, Any]]) -> float:
    """Over one environment's runs: normalised if they all are, and otherwise raw."""
    normalized = [run["normalized_score"] for run in runs]
    return float(np.mean([run["score"] for run in runs] if None in normalized else normalized))
