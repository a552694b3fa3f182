"""Runs each point of a sweep as a process of its own, and keeps sweep.json up to date."""

import contextlib
import random
from collections.abc import Callable, Generator, Iterator, Sequence
from pathlib import Path
from typing import TypeAlias

from disco._src.core.errors import InputError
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
    by_name, checked = {point.name: point for point in points}, dict[str, PointStatus]()
    if slurm is not None:
        check_workdir(directory)
        options = parse_options(slurm, _SLURM_NAMES)
        options |= {"array_parallelism": parallel} if parallel else {}
        options = checked_options(options)

    def job(name: str) -> launchers.Job:
        arguments = [*command_line(by_name[name]), f"--workdir={directory / name}"]
        return launchers.Job(arguments, directory / name)

    def check(name: str, afresh: bool = False) -> PointStatus:
        status = checked[name] = PointStatus(name=name, values=by_name[name].values)
        try:
            run = prepare(job(name).arguments + ["--overwrite"] * afresh)
            if not afresh and run.is_finished(directory / name, keep_results):
                status.status, status.scores = "finished", run.scores(directory / name)
        except InputError as error:
            status.status, status.error = "failed", str(error)
        return status

    few = len(points) <= _CHECKED_IN_FULL
    sample = random.Random(0).sample(list(by_name), min(len(points), _MAX_FAILED_CHECKS))
    for name in by_name if few else sample:
        if not check(name, overwrite).error and not few:
            break
    if all(status.error for status in checked.values()):
        raise InputError(next(iter(checked.values())).error)
    for name in (name for name, status in checked.items() if status.error):
        say(f"{name} will not run: {checked[name].error}")
    left = [name for name in by_name if name not in checked or checked[name].status == "unfinished"]
    say(f"{'' if few else 'At most '}{len(left):,} of {len(points):,} points to run.")

    with workdir.claim(directory), progress_bar(len(left), "Sweeping") as bar:
        stored = {status.name: status for status in read_sweep(directory)}
        for name in left:
            if overwrite or name not in stored:
                stored[name] = PointStatus(name=name, values=by_name[name].values)
            # Once and here: a point that Slurm queues again must not start afresh each time.
            if overwrite and (directory / name).exists():
                with workdir.claim(directory / name):
                    workdir.remove(directory / name, (*workdir.RUN_FILES, workdir.LOG))

        def save() -> list[PointStatus]:
            ours = [checked.get(name) or stored[name] for name in by_name]
            write_sweep(directory, [*(x for x in stored.values() if x.name not in by_name), *ours])
            return ours

        def jobs() -> Iterator[launchers.Job]:
            """A new point checks itself as it starts. One with results may need no process."""
            for name in left:
                has_results = name not in checked and (directory / name).exists()
                if has_results and check(name).status != "unfinished":
                    bar.update()
                else:
                    yield job(name)

        save()
        ending: Generator[launchers.Job]
        if slurm is None:
            ending = launchers.run_locally(jobs(), launchers.make_slots(len(left), parallel))
        else:
            ending = run_on_slurm(list(jobs()), options, directory / "slurm")
        with contextlib.closing(ending):
            for ended in ending:
                if (status := check(ended.directory.name)).status != "finished":
                    status.status, status.error = "failed", status.error or ended.last_words()
                    say(f"{status.name} failed: {status.error}")
                save()
                bar.update()
        return save()
