"""A language model's whole training in its work directory: the warm-up, RL, and both scores."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from pathlib import Path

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
from disco._src.language.run.language_run import MANY_CUT, LanguageRun
from disco._src.language.run.workdir import TRACES, WARMUP
from disco._src.runs import directory as directories
from disco._src.runs import workdir as files
from disco._src.runs.config import Config, Overrides, PathLike
from disco._src.runs.loop import Outputs, Steps, run_steps
from disco._src.runs.metrics_log import Metrics, read_metrics
from disco._src.runs.process import borrowing_process
from disco._src.runs.writers import DEFAULT_WRITERS, Writers, check_writers
from disco._src.runtime import allocator
from disco._src.runtime.progress import say
from disco._src.traces.selection import TEST_TRACES

_MOST_IDLE = 10  # Steps in a row with nothing to learn from.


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
    """Trains a language model on tasks with rewards, by imitation and then by groups.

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
        if _begin(run, directory, overwrite, keep_results):
            outputs = Outputs(directory, run.config.model_dump(), writers, checkpoint_seconds)
            _train(run, outputs)
        else:
            say(f"{directory} already holds all of this run.")
        return read_results(directory)


def _begin(run: LanguageRun, directory: Path, overwrite: bool, keep_results: bool) -> bool:
    """Checks the run, and makes the directory ready for it. False if nothing is left to do."""
    lm_workdir.check_spares_inputs(run, directory)
    lm_workdir.check_is_ours(directory)
    run.load()
    resumes = not overwrite and lm_workdir.has_progress(directory)
    if not overwrite:
        lm_workdir.check_holds(run, directory, keep_results)
    _check_held_out(run, resumes)
    done = _scored(run, directory) if resumes else set()
    if run.stage_names[run.config.steps > 0] in done:
        return False
    run.check(warms_up=run.stage_names[0] not in done)
    if not resumes:  # Nothing is deleted until nothing can refuse.
        files.remove(directory, lm_workdir.OWN_FILES)
        files.write_config(directory, run.config.model_dump())
    lm_workdir.allow_steps(run, directory)
    lm_workdir.record(run, directory)
    run.first_config = lm_workdir.first_config(directory)
    return True


def _scored(run: LanguageRun, directory: Path) -> set[str]:
    """The stages that have their scores. One from before the run was given more steps is stale."""
    episodes = run.config.steps * run.config.num_groups * run.config.group_size
    return {x["rule"] for x in read_results(directory) if x["steps"] in (0, episodes)}


def _train(run: LanguageRun, outputs: Outputs) -> None:
    """The warm-up and then RL, each with its scores."""
    directory, params = outputs.directory, run.initial_params
    before, after = run.stage_names

    def trained(stage: _Stage, folder: Path) -> Tree:
        state = run_steps(stage, outputs._replace(directory=folder), more_follows=True)
        return {part: x for part, x in state.params.items() if part != HEADS}

    def finish(folder: Path, params: Tree, name: str) -> None:
        """The scores come last, so they vouch for the rest."""
        if name not in _scored(run, directory):
            run.save(folder, params)
            metrics = read_metrics(directory) if folder == directory else []
            records = run.score(directory / TEST_TRACES, params, name, metrics)
            write_results(
                directory, [x for x in read_results(directory) if x["rule"] != name] + records
            )
            say(_summary(name, records))

    if steps := run.config.warmup.steps:
        (directory / WARMUP).mkdir(exist_ok=True)
        lm_workdir.record(run, directory / WARMUP)
        state = run.warmup_learner.init(params)
        params = trained(_Stage("Warming up", steps, state, run.warmup_step), directory / WARMUP)
    finish(directory / WARMUP, params, before)
    if steps := run.config.steps:
        state = run.learner.init(params)
        update = functools.partial(run.step, directory / TRACES)
        params = trained(_Stage("Training", steps, state, update), directory)
        finish(directory, params, after)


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
    kind = "Held-out score" if records[0]["held_out"] else "Score, not held out,"
    line = f"{kind} of {name}: {number(mean)}"
    total = sum(record["episodes"] for record in records)
    if cut := sum(record["cut_episodes"] for record in records):
        line += f". episodes.max_turn_tokens or max_turns cut off {cut:,} of {total:,} episodes."
    if left_out := sum(record["left_out_episodes"] for record in records):
        line += f"{'.' * (not cut)} It leaves out {left_out:,} of {total:,}, which have no reward."
    return line


@dataclasses.dataclass
class _Stage(Steps):
    """The warm-up or RL, in the loop."""

    title: str
    total: int
    initial_state: LearnerState
    update: Callable[[LearnerState, int], tuple[LearnerState, dict[str, float]]]

    def __post_init__(self) -> None:
        self.shapes = jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding),
            self.initial_state,
        )

    def start(self) -> LearnerState:
        return self.initial_state

    def step(self, state: LearnerState, done: int) -> tuple[LearnerState, Metrics]:
        state, metrics = self.update(state, done)
        if not math.isfinite(metrics.get("gradient_norm", 0)):
            raise InputError(
                f"the gradient of step {done + 1} is not finite; lower the learning rate"
            )
        return state, metrics

    def check(self, rows: Sequence[Metrics]) -> None:
        if sum(row.get("left_out_episodes") == 1 for row in rows[-_MOST_IDLE:]) == _MOST_IDLE:
            raise InputError(f"no episode of the last {_MOST_IDLE} steps has had a reward")

    def status(self, row: Metrics) -> str:
        shown = [f"{key} {row[key]:.2f}" for key in ("reward", "loss") if key in row][:1]
        if (cut := row.get("cut_episodes", 0)) >= MANY_CUT:
            shown.append(f"{cut:.0%} cut")
        return ", ".join([f"step {row['step']}", *shown])
