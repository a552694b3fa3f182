"""Several rules on several environments, as records for results.json."""

import concurrent.futures
import dataclasses
import hashlib
import os
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
import numpy as np

from disco.agent import AgentSettings
from disco.envs.base import Environment
from disco.errors import InputError
from disco.evaluation.evaluator import Evaluator, ScoringSettings
from disco.rules.base import Rule
from disco.settings import differences
from disco.types import Tree

Record: TypeAlias = dict[str, Any]

# More would multiply memory for little gain, since large products use several cores anyway.
_MAX_THREADS = 4


class Contender(NamedTuple):
    rule: Rule
    params: Tree
    agent: AgentSettings


class _Job(NamedTuple):
    """One rule on one environment."""

    evaluator: Evaluator
    params: Tree
    about: Record  # The fields that its records share: all that decides their scores.

    def owns(self, record: Record) -> bool:
        return all(record[field] == self.about[field] for field in ("rule", "env"))


class Comparison:
    """Every contender on every environment. `envs` gives each one's training steps too."""

    def __init__(
        self,
        contenders: Mapping[str, Contender],
        envs: Mapping[str, tuple[Environment, int]],
        seeds: Sequence[int],
        scoring: ScoringSettings,
    ):
        self._seeds, self._jobs = seeds, []
        evaluators: dict[Any, Evaluator] = {}
        for rule_name, (rule, params, agent) in contenders.items():
            for env_name, (env, steps) in envs.items():
                # Rules that differ only in their parameters share their compiled programs.
                design = (env_name, type(rule), rule.settings.model_dump_json(), agent)
                evaluator = evaluators.setdefault(design, Evaluator(env, rule, agent, scoring))
                about = {
                    "rule": rule_name,
                    "env": env_name,
                    "steps": evaluator.real_steps(steps),
                    "episodes": scoring.episodes,
                    "max_episode_steps": scoring.max_episode_steps,
                    "agent": agent.model_dump(),
                    "rule_settings": rule.settings.model_dump(),
                    "rule_digest": _digest(params),
                }
                self._jobs.append(_Job(evaluator, params, about))

    def check_agrees_with(self, earlier: Sequence[Record]) -> None:
        """Refuses records that share a rule's and an environment's name but not their settings."""
        for job in self._jobs:
            for record in filter(job.owns, earlier):
                if changed := differences({key: record.get(key) for key in job.about}, job.about):
                    names = f"{record['rule']} on {record['env']}"
                    raise InputError(f"its {names} differs in {', '.join(changed)}")

    def select(self, records: Sequence[Record]) -> list[Record]:
        """Those of `records` that this comparison asks for, in its order."""
        asked = sorted((r for r in records if r["seed"] in self._seeds), key=lambda r: r["seed"])
        return [record for job in self._jobs for record in filter(job.owns, asked)]

    def updates_left(self, earlier: Sequence[Record] = ()) -> int | None:
        """What the calls of `on_progress` will add up to, or None if no run is missing."""
        missing = self._missing(earlier)
        counts = [
            job.evaluator.num_updates(len(seeds), job.about["steps"]) for job, seeds in missing
        ]
        return sum(counts) if counts else None

    def run(
        self, on_progress: Callable[[int], object], earlier: Sequence[Record] = ()
    ) -> Iterator[list[Record]]:
        """Does the runs that `earlier` lacks. After each job, yields every record so far."""
        stopped, lock = threading.Event(), threading.Lock()

        def report(updates: int) -> None:
            if stopped.is_set():
                raise concurrent.futures.CancelledError
            with lock:
                on_progress(updates)

        def run_job(job: _Job, seeds: list[int]) -> list[Record]:
            results = job.evaluator.run(job.params, seeds, job.about["steps"], report)
            names = {field: job.about[field] for field in ("rule", "env")}
            return [names | dataclasses.asdict(result) | job.about for result in results]

        # One small agent keeps only one core busy.
        # Several processes must run the same programs in the same order.
        alone_on_cpu = jax.default_backend() == "cpu" and jax.process_count() == 1
        threads = min(num_cores(), _MAX_THREADS) if alone_on_cpu else 1
        pool = concurrent.futures.ThreadPoolExecutor(threads)
        try:
            futures = [pool.submit(run_job, *missing) for missing in self._missing(earlier)]
            finished = {}
            for future in concurrent.futures.as_completed(futures):
                finished[futures.index(future)] = future.result()
                yield [*earlier, *(r for index in sorted(finished) for r in finished[index])]
        finally:
            stopped.set()
            pool.shutdown(cancel_futures=True)

    def _missing(self, earlier: Sequence[Record]) -> list[tuple[_Job, list[int]]]:
        missing = []
        for job in self._jobs:
            done = {record["seed"] for record in filter(job.owns, earlier)}
            if seeds := [seed for seed in self._seeds if seed not in done]:
                missing.append((job, seeds))
        return missing


def _digest(params: Tree) -> str:
    """Tells one set of weights from another that has taken its file's name."""
    content = b"".join(np.asarray(leaf).tobytes() for leaf in jax.tree.leaves(params))
    return hashlib.sha256(content).hexdigest()[:16]


def num_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1
