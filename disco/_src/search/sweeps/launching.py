"""The three places where a sweep's runs are done: this process, this machine, or Slurm."""

import contextlib
import dataclasses
from collections.abc import Generator, Iterable
from pathlib import Path
from typing import Any, NamedTuple

from disco._src.core.errors import describe
from disco._src.core.settings import parse_options
from disco._src.runtime.progress import say
from disco._src.search.sweeps import launchers
from disco._src.search.sweeps.calls import Call
from disco._src.search.sweeps.slurm import check_workdir, checked_options, run_on_slurm

_SLURM_NAMES = {"job_name", "partition", "account", "qos", "comment", "constraint", "wckey"}
_SLURM_NAMES |= {"dependency", "nodelist", "exclude"}


class Ended(NamedTuple):
    directory: Path
    last_words: str  # Why it failed, if it did.


class InThisProcess:
    """One run after another."""

    def check(self, call: Call) -> None:
        """Any call will do."""

    def run(self, calls: Iterable[Call], count: int) -> Generator[Ended]:
        for call in calls:
            say(f"Running {call.directory.name}.")
            try:
                call.complete()
            except Exception as error:  # As in a process of its own, it stops no other.
                yield Ended(call.directory, describe(error))
            else:
                yield Ended(call.directory, "it ended without its results")


@dataclasses.dataclass(frozen=True)
class InProcesses:
    """Each run in a process of its own."""

    parallel: int | None
    slurm: dict[str, Any] | None  # Its options. With None, the processes run on this machine.
    directory: Path  # The sweep's.

    def check(self, call: Call) -> None:
        call.arguments()

    def run(self, calls: Iterable[Call], count: int) -> Generator[Ended]:
        """Yields each of up to `count` as it ends. Closed early, it stops the rest."""
        jobs = (call.job() for call in calls)
        if self.slurm is None:
            ending = launchers.run_locally(jobs, launchers.make_slots(count, self.parallel))
        else:
            ending = run_on_slurm(list(jobs), self.slurm, self.directory / "slurm")
        with contextlib.closing(ending):
            for job in ending:
                yield Ended(job.directory, job.last_words())


Launcher = InThisProcess | InProcesses


def in_processes(parallel: int | None, slurm: str | None, directory: Path) -> InProcesses:
    if slurm is None:
        return InProcesses(parallel, None, directory)
    check_workdir(directory)
    options = parse_options(slurm, _SLURM_NAMES)
    if parallel:
        options["array_parallelism"] = parallel
    return InProcesses(parallel, checked_options(options), directory)
