"""The runs of a sweep. Each can be checked, done in this process, or made into another's job."""

import dataclasses
import json
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

from disco._src.core.errors import InputError, shown
from disco._src.core.settings import parse_value
from disco._src.evaluation.evaluate import EvaluationRun
from disco._src.meta.run.discover import run_discovery
from disco._src.meta.run.discovery_run import DiscoveryRun
from disco._src.runs.config import Config, load_config
from disco._src.runs.objects import env_names, named_rules
from disco._src.runs.writers import DEFAULT_WRITERS
from disco._src.search.sweeps.launchers import Job
from disco._src.search.sweeps.points import Point, as_typed
from disco._src.storage.files import write_json

_GIVEN_CONFIG = "given_config.json"  # A config that was a dictionary, for a run's own process.
_DEFAULT_CONFIG = "quickstart"
# By the flag of evaluate that a sweep may set or vary, the field that holds it.
_EVALUATION_FLAGS = {"rule": "rules", "env": "envs", "steps": "steps", "seeds": "seeds"}


class Options(NamedTuple):
    """How every run of a sweep is done. None of them changes a result."""

    writers: tuple[Any, ...] = DEFAULT_WRITERS
    checkpoint_seconds: float = 300
    profile: bool = False
    keep_results: bool = False


@dataclasses.dataclass(frozen=True)
class _Call:
    directory: Path
    config: Config = None
    overrides: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    options: Options = dataclasses.field(default_factory=Options)
    allow_import: bool = False
    allow_idle: bool = False

    def job(self) -> Job:
        """It saves a config that is no file, for the process to read."""
        if self._has_live_config:
            self.directory.mkdir(parents=True, exist_ok=True)
            write_json(self.directory / _GIVEN_CONFIG, load_config(self.config))
        return Job(self.arguments(), self.directory)

    def arguments(self) -> list[str]:
        """Of `disco`. It refuses objects that only this process has."""
        raise NotImplementedError

    @property
    def _has_live_config(self) -> bool:
        return not isinstance(self.config, str | os.PathLike | None)

    def _shared_flags(self) -> Iterator[str]:
        if self._has_live_config:
            _check_is_plain(load_config(self.config))
        yield from _flags(
            config=self.directory / _GIVEN_CONFIG if self._has_live_config else self.config
        )
        for name, value in self.options._asdict().items():
            if value != Options._field_defaults[name]:
                yield from _flags(**{name: "none" if value == () else value})
        yield from _flags(allow_import=self.allow_import, allow_idle=self.allow_idle)
        _check_is_plain(self.overrides)
        yield from (f"--config.{key}={as_typed(x)}" for key, x in self.overrides.items())
        yield f"--workdir={self.directory}"


@dataclasses.dataclass(frozen=True)
class DiscoveryCall(_Call):
    def prepare(self, afresh: bool = False) -> DiscoveryRun:
        resumed = None if afresh else self.directory
        return DiscoveryRun(
            self.config, self.overrides, self.allow_import, resumed, allow_idle=self.allow_idle
        )

    def complete(self) -> None:
        run_discovery(self.prepare(), self.directory, more_follows=True, **self.options._asdict())

    def arguments(self) -> list[str]:
        return ["meta_train", *self._shared_flags()]


@dataclasses.dataclass(frozen=True)
class EvaluationCall(_Call):
    rules: Any = ()
    envs: Any = ()
    steps: Any = None
    seeds: Any = None
    save_traces: str | None = None
    save_agents: str | None = None

    def prepare(self, afresh: bool = False) -> EvaluationRun:
        return EvaluationRun(
            self.rules,
            self.envs,
            self.steps,
            self.seeds,
            self.config,
            self.overrides,
            self.save_traces,
            self.save_agents,
            self.allow_import,
            allow_idle=self.allow_idle,
        )

    def complete(self) -> None:
        self.prepare().complete(self.directory, **self.options._asdict())

    def arguments(self) -> list[str]:
        rules = named_rules(self.rules)
        envs = env_names(self.envs)
        if list(envs) != list(envs.values()):
            raise _needs_this_process(self.envs)
        is_renamed = any(name != str(rule) for name, rule in rules.items())
        own = _flags(
            rule=tuple(rules.values()),
            name=tuple(rules) if is_renamed else (),
            env=tuple(envs),
            steps=self.steps,
            seeds=self.seeds,
            save_traces=self.save_traces,
            save_agents=self.save_agents,
        )
        return ["evaluate", *own, *self._shared_flags()]


Call: TypeAlias = DiscoveryCall | EvaluationCall


@dataclasses.dataclass(frozen=True)
class Plan:
    """What all points of a sweep share. With a rule they are evaluations, and else discoveries."""

    config: Config = None
    overrides: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    options: Options = dataclasses.field(default_factory=Options)
    allow_import: bool = False
    allow_idle: bool = False
    # The fields that only an `EvaluationCall` has, of which those that are not given are left out.
    evaluation: Mapping[str, Any] = dataclasses.field(default_factory=dict)

    def evaluates(self, point: Point) -> bool:
        return "rules" in self.evaluation or "rule" in point.values

    def check_fits(self, point: Point) -> None:
        given = {flag for flag, field in _EVALUATION_FLAGS.items() if field in self.evaluation}
        if twice := point.values.keys() & {*self.overrides, *given}:
            raise InputError(f"{min(twice)} is both swept and set; give it once")
        if self.evaluation and not self.evaluates(point):
            raise InputError(
                f"--{min(given or self.evaluation)} is for a sweep of evaluations, which needs "
                "--rule; discoveries take --config.envs, --test_env and --test_steps"
            )

    def call(self, point: Point, directory: Path, allow_idle: bool = True) -> Call:
        """`directory` is the sweep's."""
        shared: dict[str, Any] = {
            "directory": directory / point.name,
            "options": self.options,
            "allow_import": self.allow_import,
            "allow_idle": allow_idle or self.allow_idle,
        }
        overrides = {**self.overrides, **point.values}
        if not self.evaluates(point):
            config = _DEFAULT_CONFIG if self.config is None else self.config
            return DiscoveryCall(config=config, overrides=overrides, **shared)
        own: dict[str, Any] = {"seeds": 1} if "seed" in point.values else {}  # Or they share most.
        own |= self.evaluation
        for flag in _EVALUATION_FLAGS.keys() & overrides.keys():
            text = overrides.pop(flag)
            is_number = flag in ("steps", "seeds")
            own[_EVALUATION_FLAGS[flag]] = parse_value(str(text)) if is_number else text
        return EvaluationCall(config=self.config, overrides=overrides, **shared, **own)


def _flags(**values: Any) -> Iterator[str]:
    """A tuple repeats its flag. None and False have none."""
    for name, given in values.items():
        for value in given if isinstance(given, tuple) else [given]:
            if not isinstance(value, str | os.PathLike | int | float | None):
                raise _needs_this_process(value)
            if value is not None and value is not False:
                yield f"--{name}" if value is True else f"--{name}={value}"


def _check_is_plain(values: Mapping[str, Any]) -> None:
    def as_text(value: Any) -> str:
        if not isinstance(value, os.PathLike):
            raise _needs_this_process(value)
        return os.fspath(value)

    json.dumps(values, default=as_text)


def _needs_this_process(value: Any) -> InputError:
    return InputError(
        f"with parallel or slurm, each run is a process, which cannot be given {shown(value):.60}; "
        "give a name, a file or an import path such as my_file.py:Name"
    )
