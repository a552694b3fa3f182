"""Sends a run's scalars to TensorBoard, Weights & Biases, MLflow or a user's own writer."""

import contextlib
import hashlib
import importlib.util
import math
import os
import re
import sys
import time
import urllib.parse
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol, TypeAlias, runtime_checkable

import filelock

from disco._src.core.errors import InputError, check_known, describe, warn
from disco._src.core.settings import flatten, split_values
from disco._src.runs.metrics_log import Metrics
from disco._src.runs.run_record import read_starts
from disco._src.runtime import host
from disco._src.runtime.devices import is_leader
from disco._src.storage.download import cache_dir
from disco._src.storage.files import naming_errors


@runtime_checkable
class Writer(Protocol):
    def write_scalars(self, step: int, scalars: Mapping[str, float]) -> None: ...


Writers: TypeAlias = str | Writer | Sequence[str | Writer]
DEFAULT_WRITERS = ("tensorboard",)


def check_writers(writers: Writers) -> tuple[Any, ...]:
    """Names and objects, each once. Text may hold several names, or "none"."""
    listed = writers if isinstance(writers, list | tuple) else [writers]
    found = [x for its in listed for x in (split_values(its) if isinstance(its, str) else [its])]
    for name in (x for x in found if not isinstance(x, Writer)):
        check_known("writer", [str(name)], ["tensorboard", *_TRACKERS, "none"])
        if name in _TRACKERS and not importlib.util.find_spec(name):
            raise InputError(f"{name} is an extra. In disco's clone, run: pip install '.[{name}]'")
    return tuple(x for i, x in enumerate(found) if x not in found[:i])


@contextlib.contextmanager
def open_writers(
    writers: Writers, board: Path, config: Mapping[str, Any], earlier: Sequence[Metrics]
) -> Iterator[Callable[[Metrics], None]]:
    """Gives a function that writes one row. `board` is TensorBoard's folder in the work directory.

    A tracker that fails is dropped with a warning, since the work directory holds every number.
    Its run is marked as failed, so that a part of a curve does not pass for the whole.
    """
    with contextlib.ExitStack() as stack:
        opened: list[Writer] = []
        for writer in check_writers(writers) if is_leader() else ():
            if writer == "tensorboard":
                opened.append(_TensorBoard(board))
            elif writer != "none":
                tracker = isinstance(writer, str)
                opened.append(_Tracker(writer, board, config, stack) if tracker else writer)

        def write(row: Metrics, among: Sequence[Writer] = opened) -> None:
            scalars = {k: x for k, x in row.items() if k != "step" and isinstance(x, int | float)}
            for writer in among:
                writer.write_scalars(row["step"], scalars)

        for row in earlier:  # TensorBoard starts afresh. The others have had all but a first row.
            is_new = len(earlier) == 1 and row["step"] == 0
            write(row, [x for x in opened if is_new or isinstance(x, _TensorBoard)])
        yield write


class _TensorBoard:
    """Appends each record at once, so that a full disk is not found on another thread."""

    def __init__(self, folder: Path):
        folder.mkdir(exist_ok=True)
        for stale in folder.glob("events.out.tfevents.*.disco"):
            stale.unlink()
        self._path = folder / f"events.out.tfevents.{time.time_ns()}.disco"
        self._started = time.time()
        self._append(wall_time=self._started, file_version="brain.Event:2")

    def write_scalars(self, step: int, scalars: Mapping[str, float]) -> None:
        when = self._started + scalars["seconds"] if "seconds" in scalars else time.time()
        values = [{"tag": name, "simple_value": value} for name, value in scalars.items()]
        self._append(wall_time=when, step=step, summary={"value": values})

    def _append(self, **fields: Any) -> None:
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.summary.writer.record_writer import RecordWriter

        with naming_errors(self._path), self._path.open("ab") as file:
            RecordWriter(file).write(Event(**fields).SerializeToString())


class _Tracker:
    def __init__(self, name: str, board: Path, config: Any, stack: contextlib.ExitStack):
        # The same for every start of one run, so that resuming goes on in the tracker's run too.
        identity = f"{board.resolve()} {read_starts(board.parent)[0].time}".encode()
        run_id, self._name = hashlib.sha256(identity).hexdigest()[:16], name
        self._write: Any = None
        self._run = stack.enter_context(contextlib.ExitStack())
        try:
            self._write = self._run.enter_context(_TRACKERS[name](board.parent, run_id, config))
        except Exception as error:
            raise InputError(f"cannot start the writer {name}: {describe(error)}") from error

    def write_scalars(self, step: int, scalars: Mapping[str, float]) -> None:
        try:
            if self._write is not None:
                self._write(step, {name: x for name, x in scalars.items() if math.isfinite(x)})
        except Exception as error:
            self._write = None
            with contextlib.suppress(Exception), self._run:
                raise  # Into the tracker's run, which ends as a failed one.
            warn(f"{self._name} failed at step {step}, and gets no more: {describe(error)}")


@contextlib.contextmanager
def _wandb(directory: Path, run_id: str, config: Any) -> Iterator[Any]:
    import wandb

    if "WANDB_SERVICE" not in os.environ:  # We start its service, which takes over these hooks.
        for hook in ("exit", "excepthook"):
            host.on_return(setattr, sys, hook, getattr(sys, hook))
        host.on_return(wandb.teardown)
    with wandb.init(
        project=os.environ.get("WANDB_PROJECT", "disco"),
        name=os.environ.get("WANDB_NAME", directory.resolve().name),
        id=run_id,
        resume="allow",
        dir=directory,
        config=config,
        reinit="create_new",  # A run that the user has open stays so.
        settings=wandb.Settings(console="off", quiet=True),
    ) as run:
        # Its own step may never go back, and ours does: after a kill, and for each new curve.
        run.define_metric("*", step_metric="step")
        yield lambda step, scalars: run.log({"step": step, **scalars})


@contextlib.contextmanager
def _mlflow(directory: Path, run_id: str, config: Any) -> Iterator[Any]:
    import mlflow
    from mlflow.entities import Metric, Param

    name = os.environ.get("MLFLOW_EXPERIMENT_NAME", "disco")
    # Two processes that made a new store's tables or its experiment at once would collide.
    with filelock.FileLock(_lock_file(mlflow.get_tracking_uri())):
        client = mlflow.MlflowClient()
        known = client.get_experiment_by_name(name)
        experiment = known.experiment_id if known else client.create_experiment(name)
    if earlier := client.search_runs([experiment], f"tags.disco_run = '{run_id}'"):
        run = earlier[0].info.run_id
        client.update_run(run, "RUNNING")
    else:
        tags, title = {"disco_run": run_id}, directory.resolve().name
        run = client.create_run(experiment, tags=tags, run_name=title).info.run_id
        client.log_batch(run, params=[Param(k, str(x)) for k, x in flatten(config).items()])

    def write(step: int, scalars: Mapping[str, float]) -> None:
        now = int(time.time() * 1000)
        client.log_batch(run, [Metric(_metric_name(k), x, now, step) for k, x in scalars.items()])

    status = "FAILED"
    try:
        yield write
        status = "FINISHED"
    finally:
        with contextlib.suppress(mlflow.MlflowException):  # `write` has said so, or soon would.
            client.set_terminated(run, status)


def _lock_file(store: str) -> Path:
    """Beside a store that is a file or a folder, since every machine that uses it can see that."""
    address = urllib.parse.urlsplit(store)
    path = urllib.parse.unquote(address.path)
    if address.scheme == "sqlite":
        return Path(f"{path.removeprefix('/')}.lock")
    if address.scheme in ("file", ""):
        return Path(path, ".lock")
    return cache_dir() / "mlflow.lock"


def _metric_name(key: str) -> str:
    """MLflow takes few characters, and its file store cannot hold both `a` and `a/b`.

    A name that loses characters gains a digest, so that two curves never become one.
    """
    dotted = key.replace("/", ".")
    if re.fullmatch(r"[\w. -]{1,250}", dotted):
        return dotted
    digest = hashlib.sha256(key.encode(errors="backslashreplace")).hexdigest()[:8]
    return re.sub(r"[^\w. -]", "_", dotted)[-240:] + f".{digest}"


_TRACKERS = {"wandb": _wandb, "mlflow": _mlflow}
