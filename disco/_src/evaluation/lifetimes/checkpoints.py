"""Checkpoints of lifetimes whose runs have not ended. docs/formats.md gives the format."""

import collections
import contextlib
import functools
import hashlib
import json
import math
import threading
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from disco._src.core import trees
from disco._src.core.errors import InputError, describe
from disco._src.evaluation.comparison import EvaluationJob, Record
from disco._src.evaluation.lifetimes.resuming import Arrays, Saved
from disco._src.migrations.lifetimes import one_of_batch, rows_of_batch, seeds_saved_together
from disco._src.migrations.settings import naming_settings
from disco._src.runtime.devices import in_any_process, is_leader
from disco._src.storage import archives

FORMAT, FORMAT_VERSION = "disco.lifetimes", 2
_WAY_OUT = "delete it to start those lifetimes again"


class _Content(NamedTuple):
    identities: Mapping[str, str]  # By a record's field. They are the archive's metadata.
    arrays: Arrays


class LifetimeCheckpoints:
    """A file for each lifetime, named after its settings, so that others' are never read.

    Finished lifetimes may be many and short, so they wait in memory for the next checkpoint.
    """

    def __init__(self, folder: Path, seconds: float, settings: Any):
        """`settings` is any JSON that all its runs share."""
        self._folder, self._seconds, self._settings = folder, seconds, settings
        self._started, self._lock = time.monotonic(), threading.Lock()
        self._waiting: dict[Path, _Content] = {}
        self._is_due = self.timer()
        self._files = collections.defaultdict[str, set[Path]](set)  # By a run's prefix.
        for path in folder.glob("*-*.npz"):
            self._files[_prefix_of(path)].add(path)

    def __enter__(self) -> Self:
        for leftover in self._folder.glob(".*.partial") if is_leader() else ():
            leftover.unlink()
        return self

    def __exit__(self, *error: object) -> None:
        self._flush()
        with contextlib.suppress(OSError):  # Unless it is empty.
            self._folder.rmdir()

    def of(self, *settings: Any) -> "RunCheckpoints":
        text = json.dumps([self._settings, settings], sort_keys=True, default=str)
        return RunCheckpoints(self, self._folder, hashlib.sha256(text.encode()).hexdigest()[:16])

    def of_job(self, job: EvaluationJob, about: Record, seeds: list[int]) -> "RunCheckpoints":
        store = self.of(naming_settings(about), seeds)
        return store._replace(identities=job.identities, was_renamed=bool(job.former_digests))

    def identities_of(self, about: Record, seeds: list[int]) -> list[Record]:
        """Those in each file that `of_job` would resume from."""
        return [_read(path, ())[0] for path in self._files_of(about, seeds)]

    def seed_groups(
        self, about: Record, seeds: Sequence[int], done: Collection[int]
    ) -> list[list[int]]:
        """Those of a job's `seeds` whose lifetimes an earlier release saved under one name."""
        if not any(self._files.values()):
            return []
        return [*seeds_saved_together(seeds, done, lambda x: bool(self._files_of(about, x)))]

    def files(self, prefix: str) -> list[Path]:
        return sorted(self._files.get(prefix, ()))

    def _files_of(self, about: Record, seeds: list[int]) -> list[Path]:
        return self.files(self.of(naming_settings(about), seeds).prefix)

    def timer(self) -> Callable[[], bool]:
        """All timers fall due together, however late each was made."""

        def next_time() -> float:
            now = time.monotonic()
            return now + self._seconds - (self._seconds and (now - self._started) % self._seconds)

        due_at = next_time()

        def is_due() -> bool:
            nonlocal due_at
            if due := in_any_process(time.monotonic() >= due_at):
                due_at = next_time()
            return due

        return is_due

    def save(self, path: Path, content: _Content, can_wait: bool) -> None:
        if can_wait:
            with self._lock:
                self._waiting[path] = content
        else:
            self._write(path, content)
        if self._is_due():
            self._flush()

    def discard(self, prefix: str = "") -> None:
        """One run's, or all."""
        with self._lock:
            self._waiting = {
                p: x for p, x in self._waiting.items() if not p.name.startswith(prefix)
            }
            for each in [prefix] if prefix else list(self._files):
                paths = self._files.pop(each, ())
                for path in paths if is_leader() else ():
                    path.unlink(missing_ok=True)

    def _write(self, path: Path, content: _Content) -> None:
        self._files[_prefix_of(path)].add(path)
        if is_leader():
            path.parent.mkdir(exist_ok=True)
            archives.write(path, FORMAT, FORMAT_VERSION, *content, limit=math.inf)

    def _flush(self) -> None:
        with self._lock:
            while self._waiting:
                self._write(*self._waiting.popitem())


class RunCheckpoints(NamedTuple):
    """The `Store` of one run."""

    owner: LifetimeCheckpoints
    folder: Path
    prefix: str
    identities: Mapping[str, str] = {}
    was_renamed: bool = False  # Whether an earlier release gave its batches other names.

    def timer(self) -> Callable[[], bool]:
        return self.owner.timer()

    def find(self, digest: str, total: int) -> dict[int, Saved]:
        if not (paths := self.owner.files(self.prefix)):
            return {}
        own = {self._path(digest, row): row for row in range(total)}
        found: dict[int, Saved] = {}
        for path in (path for path in paths if path not in own):
            found |= self._of_earlier_release(path, digest, total)
        for path in (path for path in paths if path in own):
            load = functools.partial(_load, path, functools.partial(_arrays, path))
            found[own[path]] = Saved(_head(path)[0], load)
        return found

    def save(self, digest: str, row: int, arrays: Arrays, can_wait: bool = False) -> None:
        self.owner.save(self._path(digest, row), _Content(self.identities, arrays), can_wait)

    def discard(self) -> None:
        self.owner.discard(self.prefix)

    def _path(self, digest: str, row: int) -> Path:
        return self.folder / f"{self.prefix}-{trees.digest((digest, np.int64(row)))}.npz"

    def _of_earlier_release(self, path: Path, digest: str, total: int) -> dict[int, Saved]:
        stage, size = _head(path)
        rows = rows_of_batch(path.stem.partition("-")[2], digest, size, total) or range(0)
        if self.was_renamed and size >= total:  # Only a run's single batch can be found again.
            rows = range(total)
        whole = functools.cache(functools.partial(_arrays, path))

        def arrays_at(column: int) -> Callable[[], Arrays]:
            return lambda: one_of_batch(whole(), column, size, len(rows))

        loads = (functools.partial(_load, path, arrays_at(x)) for x in range(len(rows)))
        return {row: Saved(stage, load) for row, load in zip(rows, loads, strict=True)}


def _prefix_of(path: Path) -> str:
    return path.name.partition("-")[0]


def _head(path: Path) -> tuple[tuple[int, bool], int]:
    """A file's `Saved.stage`, and how many lifetimes it holds."""

    def parse(arrays: Arrays) -> tuple[tuple[int, bool], int]:
        is_scored = "outcome/family" in arrays
        size = len(arrays["outcome/family"] if is_scored else arrays["curves/rollouts"][0])
        return (int(arrays["rollouts"]), is_scored), size

    names = "rollouts", "outcome/family", "curves/rollouts"
    return _load(path, lambda: _read(path, names)[1], parse)


def _load(path: Path, read: Callable[[], Arrays], parse: Callable[[Arrays], Any]) -> Any:
    try:
        return parse(read())
    except InputError:
        raise
    except (LookupError, TypeError, ValueError) as error:
        fault = f"{path} does not fit this run, whose code may have changed ({describe(error)})"
        raise InputError(f"{fault}; {_WAY_OUT}") from error


def _arrays(path: Path) -> Arrays:
    return _read(path)[1]


def _read(path: Path, only: Collection[str] | None = None) -> tuple[dict[str, Any], Arrays]:
    """The identities, and all the arrays or `only` some."""
    names = None if only is None else {"metadata", *only}
    try:
        arrays = archives.read_arrays(path, path.stat().st_size, names)
        return archives.take_metadata(path, arrays, FORMAT, FORMAT_VERSION), arrays
    except InputError as error:
        raise InputError(f"{error}; {_WAY_OUT}") from error
