"""Runs independent jobs side by side, since one small agent keeps only one CPU core busy."""

import concurrent.futures
import contextlib
import contextvars
import os
import threading
from collections.abc import Callable, Generator, Iterator, Sequence
from pathlib import Path
from typing import TypeAlias, TypeVar

import jax
import threadpoolctl

from disco._src.runtime import cpu

Progress: TypeAlias = Callable[[int], object]
Outcome = TypeVar("Outcome")

_AMONG_OTHERS = contextvars.ContextVar("among_others", default=False)


def num_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def alone_on_cpu() -> bool:
    """Whether threads may compute. Several processes must run their programs in one order."""
    return cpu.in_use() and jax.process_count() == 1


def keep_blas_to_one_thread(undo: contextlib.ExitStack) -> None:
    """JAX solves linear systems with SciPy's BLAS, whose idle workers spin on the cores that other
    agents need. A number that the user chose is left alone, as is the copy in NumPy's wheels.
    """
    if os.environ.keys() & {"OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "OMP_NUM_THREADS"}:
        return
    import scipy.linalg  # noqa: F401 (it loads the BLAS that JAX calls)

    for library in threadpoolctl.ThreadpoolController().select(user_api="blas").lib_controllers:
        if not Path(library.filepath).parent.name.startswith("numpy"):
            undo.callback(library.set_num_threads, library.num_threads)
            library.set_num_threads(1)


def is_only_job() -> bool:
    """Whether the caller is no part of a larger run, and so may spread over every core."""
    return not _AMONG_OTHERS.get()


@contextlib.contextmanager
def one_of(jobs: int) -> Iterator[None]:
    """Marks the work of one of so many `jobs`, whether or not the others run just now."""
    token = _AMONG_OTHERS.set(_AMONG_OTHERS.get() or jobs > 1)
    try:
        yield
    finally:
        _AMONG_OTHERS.reset(token)


@contextlib.contextmanager
def in_background() -> Iterator[Callable[..., None]]:
    """Gives a function that queues work whose only use is to save time later, such as compiling.

    What has not begun by the end is dropped. So is an error, which the later call meets itself.
    """
    pool, x64 = concurrent.futures.ThreadPoolExecutor(1), jax.enable_x64.value

    def queue(*works: Callable[[], object]) -> None:
        for work in works if jax.process_count() == 1 else ():  # Several must keep one order.
            pool.submit(contextvars.copy_context().run, jax.enable_x64(x64)(work))

    try:
        yield queue
    finally:
        pool.shutdown(cancel_futures=True)


def side_by_side(
    jobs: Sequence[Callable[[Progress], Outcome]], threads: int, on_progress: Progress
) -> Generator[tuple[int, Outcome]]:
    """Each job's place and outcome, as it ends.

    A job reports its progress often. If another fails or the caller stops, that report raises.
    """
    jobs = [one_of(len(jobs))(job) for job in jobs]
    if min(threads, len(jobs)) <= 1:
        yield from enumerate(job(on_progress) for job in jobs)
        return
    stopped, lock, x64 = threading.Event(), threading.Lock(), jax.enable_x64.value

    def report(amount: int) -> None:
        if stopped.is_set():
            raise concurrent.futures.CancelledError
        with lock:
            on_progress(amount)

    def run(job: Callable[[Progress], Outcome]) -> Outcome:
        with jax.enable_x64(x64):  # A thread does not inherit it.
            return job(report)

    pool = concurrent.futures.ThreadPoolExecutor(threads)
    try:
        places = {pool.submit(run, job): place for place, job in enumerate(jobs)}
        for future in concurrent.futures.as_completed(places):
            yield places[future], future.result()
    finally:
        stopped.set()
        pool.shutdown(cancel_futures=True)
