"""Several rules on several environments, as records for results.json."""

import concurrent.futures
import dataclasses
import os
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax

from disco.agent import AgentSettings
from disco.envs.base import Environment
from disco.evaluation.evaluator import Evaluator, ScoringSettings
from disco.rules.base import Rule
from disco.types import Tree

Record: TypeAlias = dict[str, Any]

# More would multiply memory for little gain, since large products use several cores anyway.
_MAX_THREADS = 4


class Contender(NamedTuple):
    rule: Rule
    params: Tree
    agent: AgentSettings


class _Job(NamedTuple):
    rule_name: str
    env_name: str
    evaluator: Evaluator
    steps: int


class Comparison:
    """Every contender on every environment. `envs` gives each one's training steps too."""

    def __init__(
        self,
        contenders: Mapping[str, Contender],
        envs: Mapping[str, tuple[Environment, int]],
        seeds: Sequence[int],
        scoring: ScoringSettings,
    ):
        self._contenders, self._seeds, self._scoring = contenders, seeds, scoring
        self._jobs = []
        evaluators: dict[Any, Evaluator] = {}
        for rule_name, (rule, _, agent) in contenders.items():
            for env_name, (env, steps) in envs.items():
                # Rules that differ only in their parameters share their compiled programs.
                design = (env_name, type(rule), rule.settings.model_dump_json(), agent)
                evaluator = evaluators.setdefault(design, Evaluator(env, rule, agent, scoring))
                self._jobs.append(_Job(rule_name, env_name, evaluator, steps))

    @property
    def total_updates(self) -> int:
        """What the calls of `on_progress` will add up to."""
        return sum(job.evaluator.num_updates(job.steps) for job in self._jobs)

    def run(self, on_progress: Callable[[int], object]) -> Iterator[list[Record]]:
        """After each rule finishes an environment, yields all the records so far, in order."""
        stopped, lock = threading.Event(), threading.Lock()

        def report(updates: int) -> None:
            if stopped.is_set():
                raise concurrent.futures.CancelledError
            with lock:
                on_progress(updates)

        # One small agent keeps only one core busy.
        threads = min(_num_cores(), _MAX_THREADS) if jax.default_backend() == "cpu" else 1
        pool = concurrent.futures.ThreadPoolExecutor(threads)
        try:
            futures = [pool.submit(self._run_job, job, report) for job in self._jobs]
            finished = {}
            for future in concurrent.futures.as_completed(futures):
                finished[futures.index(future)] = future.result()
                yield [record for index in sorted(finished) for record in finished[index]]
        finally:
            stopped.set()
            pool.shutdown(cancel_futures=True)

    def _run_job(self, job: _Job, on_progress: Callable[[int], object]) -> list[Record]:
        rule, params, agent = self._contenders[job.rule_name]
        return [
            {
                "rule": job.rule_name,
                "env": job.env_name,
                **dataclasses.asdict(result),
                "episodes": self._scoring.episodes,
                "max_episode_steps": self._scoring.max_episode_steps,
                "agent": agent.model_dump(),
                "rule_settings": rule.settings.model_dump(),
            }
            for result in job.evaluator.run(params, self._seeds, job.steps, on_progress)
        ]


def _num_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1
