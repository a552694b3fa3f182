"""Runs commands as processes of their own, each on its own part of this machine."""

import contextlib
import dataclasses
import itertools
import os
import re
import subprocess
import sys
import time
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from disco._src.core.errors import InputError
from disco._src.runs import workdir
from disco._src.runtime.limits import device_memory
from disco._src.runtime.threads import num_cores

_POLL_SECONDS = 0.2
_BYTES_PER_PROCESS = 2**30  # About what a small run takes.
_LOG_TAIL_BYTES = 4096
_PREALLOCATE = "XLA_PYTHON_CLIENT_PREALLOCATE"


@dataclasses.dataclass(frozen=True)
class Job:
    arguments: list[str]  # For `disco`.
    directory: Path

    def start(self, environment: Mapping[str, str]) -> subprocess.Popen[bytes]:
        # A clone is not installed, so the child has to be told where the package is.
        paths = [os.environ.get("PYTHONPATH"), str(Path(__file__).parents[4])]
        pythonpath = {"PYTHONPATH": os.pathsep.join(filter(None, paths))}
        self.directory.mkdir(parents=True, exist_ok=True)
        with (self.directory / workdir.LOG).open("ab") as log:
            return subprocess.Popen(
                [sys.executable, "-m", "disco", *self.arguments],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env={**os.environ, **environment, **pythonpath},
                start_new_session=True,  # So that it hears of Ctrl-C once, from us.
            )

    def last_words(self) -> str:
        log = self.directory / workdir.LOG
        tail = log.read_bytes()[-_LOG_TAIL_BYTES:].decode(errors="replace") if log.exists() else ""
        tail = re.sub(r"\n-{20}\nFor simplicity, JAX .*\s*$", "", tail)  # After the error.
        last_line = tail.strip().rpartition("\n")[2].removeprefix("error: ")
        return f"{last_line or 'it left no log'} (see {log})"


class Slot(NamedTuple):
    """The part of the machine that one process gets."""

    cores: Sequence[int]  # Places among those that this process may use.
    environment: dict[str, str]


def make_slots(num_jobs: int, parallel: int | None) -> list[Slot]:
    """By default one for each GPU, or without any for each core. Fewer jobs get more of them."""
    platform, count = _find_devices()
    if platform == "cpu":
        count = min(num_cores(), device_memory(1) // _BYTES_PER_PROCESS)
    # A TPU's runtime lets one process in at a time.
    size = max(min(num_jobs, parallel or (1 if platform == "tpu" else count)), 1)

    def part(items: Sequence[Any], place: int) -> Sequence[Any]:
        """Neighbours stay together. With too few items, slots share them."""
        start, stop = (len(items) * x // size for x in (place, place + 1))
        return items[start : max(stop, start + 1)]

    slots = [Slot(part(range(num_cores()), place), {}) for place in range(size)]
    if platform == "gpu":
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        gpus = visible.split(",")[:count] if visible else list(map(str, range(count)))
        for place, slot in enumerate(slots):
            slot.environment["CUDA_VISIBLE_DEVICES"] = ",".join(part(gpus, place))
            if size > count:  # JAX would give the first process most of a GPU's memory.
                slot.environment[_PREALLOCATE] = os.environ.get(_PREALLOCATE, "false")
    return slots


def _find_devices() -> tuple[str, int]:
    """Another process asks JAX, since this one would keep hold of what it found."""
    ask = [sys.executable, "-c", "import jax; print(jax.default_backend(), jax.device_count())"]
    done = subprocess.run(
        ask, capture_output=True, text=True, env={**os.environ, _PREALLOCATE: "false"}
    )
    if done.returncode:
        raise InputError(f"JAX cannot start: {done.stderr.strip()[-300:]}")
    platform, count = done.stdout.split()[-2:]
    return platform, int(count)


@contextlib.contextmanager
def _on_cores(places: Sequence[int]) -> Iterator[None]:
    """A process inherits the cores of the thread that starts it. macOS cannot limit them."""
    if not hasattr(os, "sched_setaffinity"):
        yield
        return
    ours = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, [ours[place] for place in places])
    try:
        yield
    finally:
        os.sched_setaffinity(0, ours)


def run_locally(jobs: Iterable[Job], slots: Sequence[Slot]) -> Generator[Job]:
    """Yields each job as it ends. Closed early, it lets the running ones save and stop."""
    waiting, free, running = iter(jobs), list(slots), dict[subprocess.Popen[bytes], Any]()
    try:
        while True:
            for job in itertools.islice(waiting, len(free)):
                with _on_cores((slot := free.pop(0)).cores):
                    running[job.start(slot.environment)] = job, slot
            if not running:
                return
            time.sleep(_POLL_SECONDS)
            for process in [process for process in running if process.poll() is not None]:
                job, slot = running.pop(process)
                free.append(slot)
                yield job
    finally:
        for process in running:
            process.terminate()
        for process in running:
            process.wait()
