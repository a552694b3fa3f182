"""Checkpoints of lifetimes whose runs have not ended. docs/formats.md gives the format."""

import contextlib
import hashlib
import json
import math
import threading
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple, Self

from disco._src.core.errors import InputError, describe
from disco._src.evaluation.comparison import EvaluationJob, Record
from disco._src.evaluation.lifetimes.resuming import Arrays
from disco._src.migrations.rules import holds_batch_of
from disco._src.migrations.settings import naming_settings
from disco._src.runtime.devices import in_any_process, is_leader
from disco._src.storage import archives

FORMAT, FORMAT_VERSION = "disco.lifetimes", 2
_WAY_OUT = "delete it to start those lifetimes again"


class _Content(NamedTuple):
    identities: Mapping[str, str]  # By a record's field. They are the archive's metadata.
    arrays: Arrays


class LifetimeCheckpoints:
    """A file for each batch, named after its settings, so that others' are never read.

    Finished lifetimes may be many and short, so they wait in memory for the next checkpoint.
    """

    def __init__(self, folder: Path, seconds: float, settings: Any):
        """`settings` is any JSON that all its runs share."""
        self._folder, self._seconds, self._settings = folder, seconds, settings
        self._started, self._lock = time.monotonic(), threading.Lock()
        self._waiting: dict[Path, _Content] = {}
        self._is_due = self.timer()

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
        prefix = self.of(naming_settings(about), seeds).prefix
        return [_read(path)[0] for path in sorted(self._folder.glob(f"{prefix}-*.npz"))]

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
            _write(path, content)
        if self._is_due():
            self._flush()

    def discard(self, prefix: str) -> None:
        with self._lock:
            self._waiting = {p: x for p, x in self._waiting.items() if not p.match(f"{prefix}*")}
            for path in self._folder.glob(f"{prefix}*.npz") if is_leader() else ():
                path.unlink()

    def _flush(self) -> None:
        with self._lock:
            while self._waiting:
                _write(*self._waiting.popitem())


class RunCheckpoints(NamedTuple):
    """The `Store` of one run."""

    owner: LifetimeCheckpoints
    folder: Path
    prefix: str
    identities: Mapping[str, str] = {}
    was_renamed: bool = False  # Whether an earlier release gave its batches other names.

    def timer(self) -> Callable[[], bool]:
        return self.owner.timer()

    def load(self, name: str, parse: Callable[[Arrays], Any], whole: int | None = None) -> Any:
        path = self._path(name)
        if whole and self.was_renamed and not path.exists():
            others = sorted(self.folder.glob(f"{self.prefix}-*.npz"))
            path = next((x for x in others if holds_batch_of(whole, _read(x)[1])), path)
        if not path.exists():
            return None
        arrays = _read(path)[1]
        try:
            return parse(arrays)
        except (KeyError, TypeError, ValueError) as error:
            fault = f"{path} does not fit this run, whose code may have changed ({describe(error)})"
            raise InputError(f"{fault}; {_WAY_OUT}") from error

    def save(self, name: str, arrays: Arrays, can_wait: bool = False) -> None:
        self.owner.save(self._path(name), _Content(self.identities, arrays), can_wait)

    def discard(self) -> None:
        self.owner.discard(self.prefix)

    def _path(self, name: str) -> Path:
        return self.folder / f"{self.prefix}-{name}.npz"


def _read(path: Path) -> tuple[dict[str, Any], Arrays]:
    try:
        return archives.read(path, FORMAT, FORMAT_VERSION, path.stat().st_size)
    except InputError as error:
        raise InputError(f"{error}; {_WAY_OUT}") from error


def _write(path: Path, content: _Content) -> None:
    if is_leader():
        path.parent.mkdir(exist_ok=True)
        archives.write(path, FORMAT, FORMAT_VERSION, *content, limit=math.inf)
