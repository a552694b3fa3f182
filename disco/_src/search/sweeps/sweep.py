"""Runs each point of a sweep as a process of its own, and keeps sweep.json up to date."""

import contextlib
import random
from collections.abc import Callable, Generator, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeAlias

from disco._src.core.errors import IdleSettingError, InputError
from disco._src.core.settings import parse_options
from disco._src.evaluation.evaluate import EvaluationRun
from disco._src.meta.run.discovery_run import DiscoveryRun
from disco._src.runs import workdir
from disco._src.runtime.progress import progress_bar, say
from disco._src.search.sweeps import launchers
from disco._src.search.sweeps.points import Point
from disco._src.search.sweeps.slurm import check_workdir, checked_options, run_on_slurm
from disco._src.search.sweeps.sweep_file import PointStatus, read_sweep, write_sweep

Run: TypeAlias = DiscoveryRun | EvaluationRun

# A check takes about a second, so a larger sweep starts once one point has passed.
_CHECKED_IN_FULL = 8
_MAX_FAILED_CHECKS = 32
_SLURM_NAMES = {"job_name", "partition", "account", "qos", "comment", "constraint", "wckey"}
_SLURM_NAMES |= {"dependency", "nodelist", "exclude"}


def sweep(
    points: Sequence[Point],
    directory: Path,
    command_line: Callable[[Point], list[str]],
    prepare: Callable[[list[str]], Run],
    overwrite: bool,
    parallel: int | None,
    slurm: str | None,
    keep_results: bool = False,
) -> list[PointStatus]:
    """`prepare` checks a point's `command_line`, and makes the run that it describes."""
    options = None if slurm is None else _slurm_options(slurm, parallel, directory)
    state = _Sweep(points, directory, command_line, prepare, keep_results)
    state.check_some(overwrite)
    left = state.names_left()
    is_exact = len(points) <= _CHECKED_IN_FULL
    say(f"{'' if is_exact else 'At most '}{len(left):,} of {len(points):,} points to run.")

    with workdir.claim(directory), progress_bar(len(left), "Sweeping") as bar:
        state.begin(left, overwrite)
        state.save()
        jobs = state.jobs(left, on_skip=bar.update)
        ending: Generator[launchers.Job]
        if options is None:
            ending = launchers.run_locally(jobs, launchers.make_slots(len(left), parallel))
        else:
            ending = run_on_slurm(list(jobs), options, directory / "slurm")
        with contextlib.closing(ending):
            for job in ending:
                state.note_end(job)
                state.save()
                bar.update()
        return state.save()


def _slurm_options(text: str, parallel: int | None, directory: Path) -> dict[str, Any]:
    check_workdir(directory)
    options = parse_options(text, _SLURM_NAMES)
    if parallel:
        options["array_parallelism"] = parallel
    return checked_options(options)


class _Sweep:
    """How each point stands. A point's name is that of its directory."""

    def __init__(
        self,
        points: Sequence[Point],
        directory: Path,
        command_line: Callable[[Point], list[str]],
        prepare: Callable[[list[str]], Run],
        keep_results: bool,
    ):
        self._points = {point.name: point for point in points}
        self._directory = directory
        self._command_line = command_line
        self._prepare = prepare
        self._keep_results = keep_results
        self._checked: dict[str, PointStatus] = {}  # In this start.
        self._with_idle_settings: set[str] = set()
        self._stored: dict[str, PointStatus] = {}  # With the points of earlier sweeps here.

    def check_some(self, overwrite: bool) -> None:
        """Refuses the sweep if no point that it checks can run.

        Once one has used every setting, others may leave some idle, as an ablation's control does.
        """
        names = list(self._points)
        if len(names) <= _CHECKED_IN_FULL:
            for name in names:
                self._check(name, overwrite, allow_idle=False)
        else:
            for name in random.Random(0).sample(names, min(len(names), _MAX_FAILED_CHECKS)):
                if not self._check(name, overwrite, allow_idle=False).error:
                    break
        failed = [status for status in self._checked.values() if status.error]
        if len(failed) == len(self._checked):
            raise InputError(failed[0].error)
        for name in sorted(self._with_idle_settings):
            self._check(name, overwrite)
        for status in (x for x in self._checked.values() if x.error):
            say(f"{status.name} will not run: {status.error}")

    def names_left(self) -> list[str]:
        ended = {name for name, x in self._checked.items() if x.status != "unfinished"}
        return [name for name in self._points if name not in ended]

    def begin(self, names: Sequence[str], overwrite: bool) -> None:
        self._stored = {status.name: status for status in read_sweep(self._directory)}
        for name in names:
            if overwrite or name not in self._stored:
                self._stored[name] = PointStatus(name=name, values=self._points[name].values)
            # Once and here: a point that Slurm queues again must not start afresh each time.
            if overwrite and (folder := self._directory / name).exists():
                with workdir.claim(folder):
                    workdir.remove(folder, (*workdir.RUN_FILES, workdir.LOG))

    def jobs(self, names: Sequence[str], on_skip: Callable[[], object]) -> Iterator[launchers.Job]:
        """A new point checks itself as it starts. One with results may need no process."""
        for name in names:
            has_results = name not in self._checked and (self._directory / name).exists()
            if has_results and self._check(name).status != "unfinished":
                on_skip()
            else:
                yield self._job(name)

    def note_end(self, job: launchers.Job) -> None:
        status = self._check(job.directory.name)
        if status.status != "finished":
            status.status = "failed"
            status.error = status.error or job.last_words()
            say(f"{status.name} failed: {status.error}")

    def save(self) -> list[PointStatus]:
        """Gives those of its own points."""
        ours = [self._checked.get(name) or self._stored[name] for name in self._points]
        others = [x for x in self._stored.values() if x.name not in self._points]
        write_sweep(self._directory, [*others, *ours])
        return ours

    def _job(self, name: str, allow_idle: bool = True) -> launchers.Job:
        folder = self._directory / name
        arguments = self._command_line(self._points[name]) + ["--allow_idle"] * allow_idle
        return launchers.Job([*arguments, f"--workdir={folder}"], folder)

    def _check(self, name: str, afresh: bool = False, allow_idle: bool = True) -> PointStatus:
        status = self._checked[name] = PointStatus(name=name, values=self._points[name].values)
        job = self._job(name, allow_idle)
        try:
            run = self._prepare(job.arguments + ["--overwrite"] * afresh)
            if not afresh and run.is_finished(job.directory, self._keep_results):
                status.scores = run.scores(job.directory)
                status.status = "finished"
        except InputError as error:
            status.status = "failed"
            status.error = str(error)
            if isinstance(error, IdleSettingError):
                self._with_idle_settings.add(name)
        return status
