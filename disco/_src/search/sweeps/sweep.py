"""Runs the points of a sweep that are not finished, and keeps sweep.json up to date."""

import contextlib
import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

from disco._src.core.errors import IdleSettingError, InputError
from disco._src.runs import workdir
from disco._src.runtime.progress import progress_bar, say
from disco._src.search.sweeps.calls import Call, Plan
from disco._src.search.sweeps.launching import Ended, Launcher
from disco._src.search.sweeps.points import Point
from disco._src.search.sweeps.study_file import SEED
from disco._src.search.sweeps.sweep_file import PointStatus, read_sweep, write_sweep

# A check takes about a second, so a sweep of more conditions starts once one point has passed.
_CHECKED_IN_FULL = 8
_MAX_FAILED_CHECKS = 32


class Sweep:
    """How each point stands. A point's name is that of its directory."""

    def __init__(
        self,
        plan: Plan,
        points: Sequence[Point],
        directory: Path,
        launcher: Launcher,
        overwrite: bool,
    ):
        """It checks the sweep, and writes nothing."""
        self._plan = plan
        self._points = {point.name: point for point in points}
        self._directory = directory
        self._launcher = launcher
        self._overwrite = overwrite
        self._checked: dict[str, PointStatus] = {}  # In this start.
        self._with_idle_settings: set[str] = set()
        self._stored: dict[str, PointStatus] = {}  # With the points of earlier sweeps here.
        plan.check_fits(points[0])
        launcher.check(plan.call(points[0], directory))
        self._check_some()

    def complete(
        self, on_change: Callable[[list[PointStatus]], object] = lambda _: None
    ) -> list[PointStatus]:
        """Does what is missing. The caller has claimed the directory."""
        ended = {name for name, x in self._checked.items() if x.status != "unfinished"}
        left = [name for name in self._points if name not in ended]
        is_exact = len(self._points) <= _CHECKED_IN_FULL
        say(
            f"{'' if is_exact else 'At most '}{len(left):,} of {len(self._points):,} points to run."
        )
        with progress_bar(len(left), "Sweeping") as bar:
            self._begin(left)
            on_change(self._save())
            calls = self._calls(left, on_skip=bar.update)
            with contextlib.closing(self._launcher.run(calls, len(left))) as ending:
                for end in ending:
                    self._note_end(end)
                    on_change(self._save())
                    bar.update()
        return self._save()

    def _check_some(self) -> None:
        """Refuses the sweep if no point that it checks can run.

        Once one has used every setting, others may leave some idle, as an ablation's control does.
        """
        names = list(self._points)
        if len(names) > _CHECKED_IN_FULL:
            names = _one_seed_each(self._points.values())
        if len(names) <= _CHECKED_IN_FULL:
            for name in names:
                self._check(name, self._overwrite, allow_idle=False)
        else:
            for name in random.Random(0).sample(names, min(len(names), _MAX_FAILED_CHECKS)):
                if not self._check(name, self._overwrite, allow_idle=False).error:
                    break
        failed = [status for status in self._checked.values() if status.error]
        if len(failed) == len(self._checked):
            raise InputError(failed[0].error)
        for name in sorted(self._with_idle_settings):
            self._check(name, self._overwrite)
        for status in (x for x in self._checked.values() if x.error):
            say(f"{status.name} will not run: {status.error}")

    def _begin(self, names: Sequence[str]) -> None:
        self._stored = {status.name: status for status in read_sweep(self._directory)}
        for name in names:
            if self._overwrite or name not in self._stored:
                self._stored[name] = PointStatus(name=name, values=self._points[name].values)
            # Once and here: a point that Slurm queues again must not start afresh each time.
            if self._overwrite and (folder := self._directory / name).exists():
                with workdir.claim(folder):
                    workdir.remove(folder, (*workdir.RUN_FILES, workdir.LOG))

    def _calls(self, names: Sequence[str], on_skip: Callable[[], object]) -> Iterator[Call]:
        """A new point checks itself as it starts. One with results may need no process."""
        for name in names:
            has_results = name not in self._checked and (self._directory / name).exists()
            if has_results and self._check(name).status != "unfinished":
                on_skip()
            else:
                yield self._plan.call(self._points[name], self._directory)

    def _note_end(self, end: Ended) -> None:
        status = self._check(end.directory.name)
        if status.status != "finished":
            status.status = "failed"
            status.error = status.error or end.last_words
            say(f"{status.name} failed: {status.error}")

    def _save(self) -> list[PointStatus]:
        """Gives those of its own points."""
        ours = [self._checked.get(name) or self._stored[name] for name in self._points]
        others = [x for x in self._stored.values() if x.name not in self._points]
        write_sweep(self._directory, [*others, *ours])
        return ours

    def _check(self, name: str, afresh: bool = False, allow_idle: bool = True) -> PointStatus:
        status = self._checked[name] = PointStatus(name=name, values=self._points[name].values)
        call = self._plan.call(self._points[name], self._directory, allow_idle)
        try:
            run = call.prepare(afresh)
            if not afresh and run.is_finished(call.directory, call.options.keep_results):
                status.scores = run.scores(call.directory)
                status.status = "finished"
        except InputError as error:
            status.status = "failed"
            status.error = str(error)
            if isinstance(error, IdleSettingError):
                self._with_idle_settings.add(name)
        return status


def _one_seed_each(points: Iterable[Point]) -> list[str]:
    """The name of the first of the points that differ only in their seed."""
    first: dict[str, str] = {}
    for point in points:
        first.setdefault(repr({**point.values, SEED: None}), point.name)
    return list(first.values())
