"""A language model's whole training in its work directory: the warm-up, RL, and both scores."""

import contextlib
import functools
import math
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax

from disco._src.agents.learner import LearnerState
from disco._src.core.errors import InputError, warn
from disco._src.core.imports import Trust
from disco._src.core.types import Tree
from disco._src.evaluation.comparison import Record
from disco._src.evaluation.results import read_results, write_results
from disco._src.evaluation.summary.scores import number
from disco._src.language.learning import HEADS
from disco._src.language.run import workdir as lm_workdir
from disco._src.language.run.language_run import LanguageRun
from disco._src.language.run.workdir import TRACES, WARMUP
from disco._src.runs import directory as directories
from disco._src.runs import workdir as files
from disco._src.runs.checkpoints import Checkpoints, latest_step
from disco._src.runs.config import Config, Overrides, PathLike
from disco._src.runs.metrics_log import MetricsLog, read_metrics
from disco._src.runs.process import borrowing_process
from disco._src.runs.writers import DEFAULT_WRITERS, Writers, check_writers, open_writers
from disco._src.runtime import allocator
from disco._src.runtime.progress import progress_bar, say
from disco._src.runtime.signals import Stopped, stopping_later
from disco._src.traces.selection import TEST_TRACES


@borrowing_process()
def train_lm(
    config: Config,
    workdir: PathLike | None = None,
    *,
    overrides: Overrides = None,
    overwrite: bool = False,
    allow_import: Trust = False,
    writers: Writers = DEFAULT_WRITERS,
    checkpoint_seconds: float = 300,
    keep_results: bool = False,
) -> list[Record]:
    """Trains a language model in a sandboxed shell, by imitation and then by groups.

    Args:
        config: A bundled config's name, such as "shell", a config file, or a dictionary.
        workdir: Where to save, and resume from. With None, only the scores are kept.
        overrides: Changes by dotted key, such as `{"rule.kind": "dapo"}`.
        overwrite: Start afresh, replacing the results in `workdir`.
        allow_import: Import the code that `init_rule` names: all, or these import paths.
        writers: "tensorboard", "wandb", "mlflow", or objects with `write_scalars(step, scalars)`.
        checkpoint_seconds: Time between checkpoints.
        keep_results: Go on although your code has changed, if that cannot alter a result.

    Returns:
        The records of results.json: held-out success on each family, before RL and after it.
    """
    allocator.choose_arenas(shared=True)
    run, writers = LanguageRun(config, overrides, allow_import), check_writers(writers)
    with directories.given_or_temporary(workdir) as directory, files.claim(directory):
        lm_workdir.check_spares_inputs(run, directory)
        lm_workdir.check_is_ours(directory)
        run.load()
        settings = run.config
        if not overwrite:
            lm_workdir.check_same_config(run, directory)
        resumes = not overwrite and lm_workdir.has_progress(directory)
        if resumes:
            lm_workdir.check_same_inputs(run, directory, keep_results)
        _check_held_out(run, resumes)
        done = {record["rule"] for record in read_results(directory)} if resumes else set()
        if run.stage_names[settings.steps > 0] in done:
            say(f"{directory} already holds all of this run.")
            return read_results(directory)
        run.check(warms_up=run.stage_names[0] not in done)
        if not resumes:  # Nothing is deleted until nothing can refuse.
            files.remove(directory, lm_workdir.OWN_FILES)
            files.write_config(directory, settings.model_dump())
        lm_workdir.record(run, directory)
        run.first_config = lm_workdir.first_config(directory)
        train = functools.partial(_train, settings.model_dump(), writers, checkpoint_seconds)

        def finish(stage: Path, params: Tree, name: str) -> None:
            """The scores come last, so they vouch for the rest."""
            if name not in {record["rule"] for record in read_results(directory)}:
                run.save(stage, params)
                metrics = read_metrics(directory) if stage == directory else []
                records = run.score(directory / TEST_TRACES, params, name, metrics)
                write_results(directory, read_results(directory) + records)
                say(_summary(name, records))

        params, (before, after) = run.initial_params, run.stage_names
        if steps := settings.warmup.steps:
            (directory / WARMUP).mkdir(exist_ok=True)
            lm_workdir.record(run, directory / WARMUP)
            state = run.warmup_learner.init(params)
            params = train(_Stage("Warming up", directory / WARMUP, steps, state, run.warmup_step))
        finish(directory / WARMUP, params, before)
        if steps := settings.steps:
            step = functools.partial(run.step, directory / TRACES)
            params = train(_Stage("Training", directory, steps, run.learner.init(params), step))
            finish(directory, params, after)
        return read_results(directory)


def _check_held_out(run: LanguageRun, resumes: bool) -> None:
    """Only version 0.2.0 can have begun a run that trains on its test."""
    if run.leak and not resumes:
        raise InputError(
            f"{run.leak}, so the scores would not be held out; give tasks.test other tasks"
        )
    if run.leak:
        warn(f"{run.leak}, so the scores are not held out")


def _summary(name: str, records: list[Record]) -> str:
    mean = sum(record["score"] for record in records) / len(records)
    kind = "Held-out score" if records[0]["held_out"] else "Score on trained tasks"
    line = f"{kind} of {name}: {number(mean)}"
    if cut := sum(record["cut_episodes"] for record in records):
        total = sum(record["episodes"] for record in records)
        line += f". episodes.max_turn_tokens or max_turns cut off {cut:,} of {total:,} episodes."
    return line


class _Stage(NamedTuple):
    title: str
    directory: Path
    steps: int
    initial_state: LearnerState
    step: Callable[[LearnerState, int], tuple[LearnerState, dict[str, float]]]


def _train(config: dict[str, Any], writers: Writers, seconds: float, stage: _Stage) -> Tree:
    """Does the steps that the stage's directory lacks, and gives the model's trained parameters."""
    directory, state, step = stage.directory, stage.initial_state, latest_step(stage.directory) or 0
    shapes = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding), state
    )
    with stopping_later() as signals, contextlib.ExitStack() as stack:
        checkpoints = stack.enter_context(Checkpoints(directory, shapes))
        if step:
            state = checkpoints.restore(step)
        rows = [row for row in read_metrics(directory) if row["step"] <= step]
        log, saved_at = MetricsLog(directory, rows), time.monotonic()
        started = saved_at - (rows[-1]["seconds"] if rows else 0)
        if step < stage.steps:
            write = stack.enter_context(
                open_writers(writers, directory / files.TENSORBOARD, config, rows)
            )
            bar = stack.enter_context(progress_bar(stage.steps, stage.title, step))
        while step < stage.steps and not signals:
            state, metrics = stage.step(state, step)
            step += 1
            if not math.isfinite(metrics["gradient_norm"]):
                raise InputError(
                    f"the gradient of step {step} is not finite; lower the learning rate"
                )
            log.append(row := {"step": step, "seconds": time.monotonic() - started, **metrics})
            write(row)
            if time.monotonic() - saved_at >= seconds:
                log.sync()
                checkpoints.save(step, state)
                saved_at = time.monotonic()
            shown = "reward" if "reward" in metrics else "loss"
            bar.set_postfix_str(f"step {step}, {shown} {metrics[shown]:.2f}", refresh=False)
            bar.update()
        if step:
            log.sync()
            checkpoints.save(step, state)  # Orbax skips a step that it already has.
    if signals:
        say(f"Saved at step {step}.")
        raise Stopped(signals[0], together=True)
    return {part: x for part, x in state.params.items() if part != HEADS}
