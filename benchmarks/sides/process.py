"""Keeps each side in a process of its own, so that they share no compiler flags and no caches."""

import concurrent.futures
import contextlib
import multiprocessing
import os
import signal
import subprocess
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax

from disco._src.core.errors import InputError
from disco._src.runtime import compilation

_held: dict[str, Any] = {}  # In a side's process: the side, and the work that it has prepared.

_ROOT = Path(__file__).parents[2]
_PAUSE_SECONDS, _MOST_PAUSES = 0.01, 200


class Prepared(NamedTuple):
    compile_seconds: float  # With tracing.
    temporary_bytes: int
    state_bytes: int


class Side:
    """Stands for `make(*arguments)` in another process. Every call waits for its result."""

    def __init__(self, pool: concurrent.futures.Executor):
        self._pool = pool

    def call(self, method: str, *arguments: Any) -> Any:
        return self._ask(_call, method, *arguments)

    def prepare(self, name: str, *arguments: Any) -> Prepared:
        """Compiles the work that the side's method `name` returns."""
        return self._ask(_prepare, name, *arguments)

    def run(self) -> float:
        """The seconds that the prepared work takes once."""
        return self._ask(_run)

    def inspect(self, method: str) -> Any:
        """What the side's `method` makes of the prepared work's state."""
        return self._ask(_inspect, method)

    def _ask(self, function: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return self._pool.submit(function, *arguments).result()
        except ModuleNotFoundError as error:
            raise InputError(f"{error}; `./run.sh install` brings what the peers need") from error
        except concurrent.futures.BrokenExecutor as error:
            raise InputError("a benchmark's process died; it may have run out of memory") from error


@contextlib.contextmanager
def started(make: Callable[..., Any], *arguments: Any, ours: bool) -> Iterator[Side]:
    """A fresh process, with no compilation cache. Only `ours` gets this project's settings."""
    context = multiprocessing.get_context("spawn")
    with concurrent.futures.ProcessPoolExecutor(1, context) as pool:
        side = Side(pool)
        side._ask(_start, make, arguments, ours)
        yield side


def alternate(sides: Sequence[Any], repeats: int, warm_up: int = 2) -> list[list[float]]:
    """Each side's seconds, after a warm-up. They take turns, so a slow spell falls on all."""
    rounds = [[side.run() for side in sides] for _ in range(warm_up + repeats)]
    return [list(seconds) for seconds in zip(*rounds[warm_up:], strict=True)]


def run_within(arguments: list[str], seconds: float) -> int | None:
    """The command's exit status, or None if it and its children had to be ended."""
    paths = os.pathsep.join(filter(None, [str(_ROOT), os.environ.get("PYTHONPATH")]))
    child = subprocess.Popen(
        arguments, env=os.environ | {"PYTHONPATH": paths}, start_new_session=True
    )
    try:
        return child.wait(seconds)
    except subprocess.TimeoutExpired:
        return None
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(child.pid, signal.SIGKILL)
        child.wait()


def _start(make: Callable[..., Any], arguments: tuple[Any, ...], ours: bool) -> None:
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # Both sides share a GPU.
    jax.config.update("jax_enable_compilation_cache", False)
    if ours:
        compilation.prepare_process(None)
    _held["side"] = make(*arguments)


def _call(method: str, *arguments: Any) -> Any:
    return getattr(_held["side"], method)(*arguments)


def _prepare(name: str, *arguments: Any) -> Prepared:
    work = _held["work"] = _call(name, *arguments)
    return Prepared(work.compile_seconds, work.temporary_bytes, work.state_bytes)


def _run() -> float:
    seconds = _held["work"].run()
    _wait_until_idle()
    return seconds


def _wait_until_idle() -> None:
    """XLA frees a call's memory after its results are ready, which would slow the next side."""
    for _ in range(_MOST_PAUSES):
        before = time.process_time()
        time.sleep(_PAUSE_SECONDS)
        if time.process_time() - before < _PAUSE_SECONDS / 10:
            return


def _inspect(method: str) -> Any:
    return _call(method, _held["work"].state)
