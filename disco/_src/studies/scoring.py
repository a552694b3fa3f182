"""A study's second stage: one evaluation of all its rules and baselines."""

import contextlib
import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from disco._src.core.errors import InputError
from disco._src.evaluation.evaluate import EvaluationRun
from disco._src.evaluation.jobs import num_seeds
from disco._src.evaluation.results import read_results, write_results
from disco._src.runs import objects, workdir
from disco._src.runs.continuity import respellings
from disco._src.runtime.progress import say
from disco._src.search.sweeps.calls import EvaluationCall, Plan
from disco._src.search.sweeps.launching import Launcher
from disco._src.search.sweeps.study_file import Study, write_study
from disco._src.search.sweeps.sweep_file import PointStatus

_ANY_RULE = "actor_critic"  # With no baseline, it stands in while the environments are checked.


class Test(NamedTuple):
    """How a study scores its rules. The fields are those of `evaluate`."""

    baselines: Any = ()
    envs: Any = ()
    steps: int | None = None
    seeds: int | None = None


class Scoring:
    def __init__(
        self, plan: Plan, test: Test, directory: Path, launcher: Launcher, overwrite: bool
    ):
        """It checks the baselines and the environments, and writes nothing."""
        self._sweep_directory = directory
        self._directory = directory / workdir.HELD_OUT
        self._launcher = launcher
        self._baselines = objects.named_rules(test.baselines)
        self._call = EvaluationCall(
            self._directory,
            options=plan.options,
            allow_import=plan.allow_import,
            rules=self._baselines or _ANY_RULE,
            envs=test.envs,
            steps=test.steps,
            seeds=test.seeds,
        )
        launcher.check(self._call)
        run = self._call.prepare()
        if self._baselines and not overwrite:
            run.is_finished(
                self._directory, plan.options.keep_results
            )  # It refuses other settings.
        envs = objects.named_envs(test.envs)
        seeds = num_seeds(test.seeds, envs)
        self._study = Study(points=[], baselines=[*self._baselines], envs=[*envs], seeds=seeds)

    def clear(self) -> None:
        with workdir.claim(self._directory):
            workdir.remove(self._directory, (*workdir.RUN_FILES, workdir.LOG))

    def note(self, points: Sequence[PointStatus]) -> None:
        """So that a report knows the study, wherever it is stopped."""
        self._study.points = list(points)
        write_study(self._directory, self._study)

    def complete(self, points: Sequence[PointStatus]) -> Study:
        """Scores the finished `points`, and the baselines."""
        self.note(points)
        try:
            call, run = self._prepared()
        except InputError:
            self._set_aside_misfits()
            if not (self._baselines or self._rule_files()):
                return self._study
            call, run = self._prepared()
        self._tidy(run)
        if not run.is_finished(self._directory, call.options.keep_results):
            say(f"Scoring {len(call.rules)} rules on {', '.join(self._study.envs)}.")
            with contextlib.closing(self._launcher.run([call], 1)) as ending:
                [end] = ending
            if run.comparison.updates_left(read_results(self._directory)) is not None:
                self._study.error = end.last_words
                write_study(self._directory, self._study)
        return self._study

    def _rule_files(self) -> dict[str, Path]:
        finished = (x.name for x in self._study.points if x.status == "finished")
        return {name: self._sweep_directory / name / workdir.RULE for name in finished}

    def _call_of(self, files: Mapping[str, Path], baselines: Mapping[str, Any]) -> EvaluationCall:
        """Baselines have passed the user's trust, and the sweep's rules name only its own code."""
        return dataclasses.replace(self._call, rules={**files, **baselines}, allow_import=True)

    def _prepared(self) -> tuple[EvaluationCall, EvaluationRun]:
        call = self._call_of(self._rule_files(), self._baselines)
        return call, call.prepare()

    def _set_aside_misfits(self) -> None:
        """A rule that cannot run on these environments fails alone."""
        files = self._rule_files()
        for point in (x for x in self._study.points if x.name in files):
            try:
                self._call_of({point.name: files[point.name]}, {}).prepare()
            except InputError as error:
                point.status = "failed"
                point.error = f"its rule cannot be scored: {error}"
        write_study(self._directory, self._study)

    def _tidy(self, run: EvaluationRun) -> None:
        """Removes the scores of rules that a longer discovery has replaced, and respells files."""
        points = self._rule_files()
        digests = {x.rule_name: x.rule_digest for x in run.jobs if x.rule_name in points}
        with workdir.claim(self._directory):
            stored = read_results(self._directory)
            rules = respellings({x["rule"] for x in stored}, self._study.baselines)
            envs = respellings({x["env"] for x in stored}, self._study.envs)
            kept = [
                x | {"rule": rules[x["rule"]], "env": envs[x["env"]]}
                for x in stored
                if digests.get(x["rule"], x["rule_digest"]) == x["rule_digest"]
            ]
            if len(kept) < len(stored):
                say(
                    f"{len(stored) - len(kept)} scores are of rules since replaced, and are redone."
                )
            if len(kept) < len(stored) or any(old != new for old, new in (rules | envs).items()):
                write_results(self._directory, kept)
