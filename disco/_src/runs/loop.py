"""The loop of a long run: it steps, reports, logs and saves, and goes on from where it stopped."""

import abc
import signal
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from disco._src.core.types import Tree
from disco._src.runs import workdir
from disco._src.runs.checkpoints import Checkpoints, latest_step
from disco._src.runs.metrics_log import Metrics, MetricsLog, read_metrics
from disco._src.runs.writers import Writers, open_writers
from disco._src.runtime.devices import in_any_process, wait_for_all_processes
from disco._src.runtime.progress import progress_bar, say
from disco._src.runtime.signals import Paused, Stopped, stopping_later


class Steps(abc.ABC):
    """What the loop runs. Every process makes the same calls. `rows` are the metrics so far."""

    title: str  # Of the progress bar.
    unit = "step"  # What a message calls one.
    total: int
    shapes: Tree  # Of the state as it is saved, each marked with its devices.
    keep_every: int | None = None  # Checkpoints at multiples of this are never removed.

    @abc.abstractmethod
    def start(self) -> Tree:
        """The state before the first step."""

    @abc.abstractmethod
    def step(self, state: Tree, done: int) -> tuple[Tree, Metrics]:
        """The step that follows the `done` ones."""

    def to_save(self, state: Tree) -> Tree:
        return state

    def resume(self, saved: Tree, rows: Sequence[Metrics]) -> Tree:
        """The state that `to_save` was given."""
        return saved

    def should_report(self, step: int) -> bool:
        """A step with a report also has a checkpoint. Step 0 has a row only if it has a report."""
        return False

    def report(self, state: Tree, rows: Sequence[Metrics], signals: list[int]) -> Metrics:
        """What the last row lacks of a slow measurement, which may `pause_if_asked(signals)`."""
        return {}

    def check(self, rows: Sequence[Metrics]) -> None:  # noqa: B027 (optional)
        """Raises to end a run that has failed. Its last row is logged, and its state not saved."""

    def publish(self, state: Tree, step: int) -> None:  # noqa: B027 (optional)
        """Writes what users take from the run, after each checkpoint."""

    def status(self, row: Metrics) -> str:
        return f"{self.unit} {row['step']}/{self.total}"


class Outputs(NamedTuple):
    directory: Path
    config: Mapping[str, Any]  # For the writers.
    writers: Writers
    checkpoint_seconds: float


class _End(NamedTuple):
    state: Tree
    step: int
    is_reported: bool  # False if a signal cut its report short. The next start goes on with that.


def run_steps(steps: Steps, outputs: Outputs, more_follows: bool) -> Tree:
    """Does the steps that the directory lacks, and gives the last state.

    After a signal it saves, and raises `Stopped`. A signal that comes too late to spare a step
    does so only if `more_follows`.
    """
    with stopping_later() as signals:
        with Checkpoints(outputs.directory, steps.shapes, steps.keep_every) as checkpoints:
            end = _loop(steps, outputs, checkpoints, signals)
        # Only now, so that a finished result vouches for the metrics and the checkpoint.
        if end.is_reported or end.step < steps.total:
            steps.publish(end.state, end.step)
    is_finished = end.step == steps.total and end.is_reported
    if not is_finished or (more_follows and in_any_process(bool(signals))):
        say(f"Saved at {steps.unit} {end.step}.")
        raise Stopped(signals[0] if signals else signal.SIGTERM, together=True)
    return end.state


def _loop(steps: Steps, outputs: Outputs, checkpoints: Checkpoints, signals: list[int]) -> _End:
    def report() -> bool:
        try:
            if steps.should_report(step):
                rows[-1] |= steps.report(state, rows, signals)
        except Paused:
            return False
        return True

    def save() -> float:
        if step or steps.should_report(step):
            log.sync()
            checkpoints.save(step, steps.to_save(state))  # Orbax skips a step that it already has.
        return time.monotonic()

    state, step, rows = _take_up(steps, outputs.directory, checkpoints)
    if step == steps.total and not steps.should_report(step):
        return _End(state, step, True)
    started = time.monotonic() - (rows[-1].get("seconds", 0) if rows else 0)
    is_reported = report()
    wait_for_all_processes()  # Each has read the log that the first now replaces.
    log = MetricsLog(outputs.directory, rows)
    board = outputs.directory / workdir.TENSORBOARD
    with (
        open_writers(outputs.writers, board, outputs.config, rows) as write,
        progress_bar(steps.total, steps.title, step) as bar,
    ):
        saved_at = save()
        while step < steps.total and not in_any_process(bool(signals)):
            state, metrics = steps.step(state, step)
            step += 1
            rows.append({"step": step, "seconds": 0.0, **metrics})
            is_reported = report()

            rows[-1]["seconds"] = time.monotonic() - started
            log.append(rows[-1])
            write(rows[-1])
            steps.check(rows)

            is_late = in_any_process(time.monotonic() - saved_at >= outputs.checkpoint_seconds)
            if step < steps.total and (is_late or steps.should_report(step)):
                saved_at = save()
                steps.publish(state, step)
            bar.set_postfix_str(steps.status(rows[-1]), refresh=False)
            bar.update()
        save()
    return _End(state, step, is_reported)


def _take_up(
    steps: Steps, directory: Path, checkpoints: Checkpoints
) -> tuple[Tree, int, list[Metrics]]:
    """The state, the step and the rows of the newest checkpoint, or else of the start."""
    saved_step = latest_step(directory)
    step = saved_step or 0
    rows = [row for row in read_metrics(directory) if row["step"] <= step]
    if steps.should_report(step) and (not rows or rows[-1]["step"] != step):
        rows.append({"step": step, "seconds": 0.0})
    if saved_step is None:
        return steps.start(), step, rows
    state = steps.resume(checkpoints.restore(step), rows)
    if step < steps.total or steps.should_report(step):
        say(f"Resuming from {steps.unit} {step}.")
    return state, step, rows
