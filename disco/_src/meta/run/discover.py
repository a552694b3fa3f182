"""A whole discovery in its work directory: resuming, validation, logging and saving."""

import dataclasses
import functools
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jax

from disco._src.core.errors import InputError, warn
from disco._src.core.imports import Trust
from disco._src.core.types import Tree
from disco._src.evaluation.lifetimes.checkpoints import LifetimeCheckpoints
from disco._src.meta.discovery import SavedState
from disco._src.meta.health import check_learning
from disco._src.meta.run.averaging import average
from disco._src.meta.run.discovery_run import DiscoveryRun
from disco._src.meta.run.fork import with_fork
from disco._src.meta.run.identity import with_recipe
from disco._src.meta.step import DiscoveryState
from disco._src.migrations import runs as migrations
from disco._src.runs import directory as directories
from disco._src.runs import workdir as files
from disco._src.runs.checkpoints import latest_step
from disco._src.runs.config import Config, Overrides, PathLike
from disco._src.runs.loop import Outputs, Steps, run_steps
from disco._src.runs.metrics_log import (
    Metrics,
    mean_validation_score,
    read_metrics,
    validation_scores,
)
from disco._src.runs.process import borrowing_process, mention_idle_cores
from disco._src.runs.rule_file import StoredRule, load_rule, save_rule
from disco._src.runs.run_record import record_start
from disco._src.runs.writers import DEFAULT_WRITERS, Writers, check_writers
from disco._src.runtime.devices import is_leader, wait_for_all_processes
from disco._src.runtime.progress import say
from disco._src.runtime.signals import pause_if_asked
from disco._src.runtime.threads import in_background

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclasses.dataclass(frozen=True, repr=False)
class DiscoveryResult:
    rule: StoredRule  # After the last meta-step.
    untrained_rule: StoredRule
    best_rule: StoredRule | None  # By validation score. None if none beat the first.
    records: list[Metrics]  # One for each meta-step, as in metrics.jsonl.
    config: dict[str, Any]
    # The rule of every validation, by its meta-step.
    rule_history: dict[int, StoredRule] = dataclasses.field(default_factory=dict)

    def figure(self) -> "Figure":
        """The validation scores and the meta-gradient's health, over the meta-steps."""
        from disco._src.evaluation.summary import plots  # Importing matplotlib takes a second.

        with plots.styled():
            return plots.discovery_curves({self.rule.kind: self.records})


@borrowing_process()
def discover(
    config: Config = None,
    workdir: PathLike | None = None,
    *,
    overrides: Overrides = None,
    overwrite: bool = False,
    allow_import: Trust = False,
    writers: Writers = DEFAULT_WRITERS,
    checkpoint_seconds: float = 300,
    profile: bool = False,
    keep_results: bool = False,
    fork: PathLike | None = None,
) -> DiscoveryResult:
    """Meta-learns an update rule over a population of agents, as `meta_train` does.

    Args:
        config: A bundled config's name, a config file, or a dictionary. Its `rule`, `init_rule`,
            `envs`, `validation.envs`, `agent.network.module` and `agent.optimizer` may be objects.
        workdir: Where to save, and resume from. With None, only the result is kept.
        overrides: Changes by dotted key, such as `{"agent.learning_rate": 1e-3}`.
        overwrite: Start afresh, replacing the results in `workdir`.
        allow_import: Import the code that `init_rule` names: all, or these import paths.
        writers: "tensorboard", "wandb", "mlflow", or objects with `write_scalars(step, scalars)`.
        checkpoint_seconds: Time between checkpoints.
        profile: Also write a trace of one meta-step.
        keep_results: Go on from `workdir` although the code has changed, as to mend a crash.
        fork: Another run, or one of its checkpoints, to go on from with its optimiser and its
            population. `config` is then by default that run's.

    Returns:
        The `rule`, `untrained_rule` and `best_rule`, the `rule_history` by meta-step, the
        `records` of metrics, and a `figure()`.
    """
    if fork is not None:
        config, overrides = with_fork(config, overrides, fork)
    elif config is None and not overrides:
        raise InputError("discover needs a config, or a run to fork")
    with directories.given_or_temporary(workdir) as directory:
        run = DiscoveryRun(config, overrides, allow_import, None if overwrite else directory)
        mention_idle_cores()
        run_discovery(
            run,
            directory,
            overwrite,
            writers,
            checkpoint_seconds,
            profile,
            keep_results=keep_results,
        )
        wait_for_all_processes()

        def load(name: str) -> Any:
            path = directory / name
            return load_rule(path, run.import_paths) if path.exists() else None

        rules = load(files.RULE), load(files.UNTRAINED_RULE), load(files.BEST_RULE)
        rows = read_metrics(directory)
        history = {x["step"]: rule for x in rows if (rule := load(files.rule_at(x["step"])))}
        return DiscoveryResult(*rules, rows, run.config.model_dump(), history)


def run_discovery(
    run: DiscoveryRun,
    directory: Path,
    overwrite: bool = False,
    writers: Writers = DEFAULT_WRITERS,
    checkpoint_seconds: float = 300,
    profile: bool = False,
    more_follows: bool = False,
    keep_results: bool = False,
) -> None:
    """Does what `directory` lacks of the run.

    If `more_follows`, a late signal stops that too, and every process can read the rule at once.
    """
    writers = check_writers(writers)
    run.check_spares_init_rule(directory)
    with files.claim(directory):
        if run.config.averaging.seeds:
            complete = functools.partial(
                run_discovery,
                writers=writers,
                checkpoint_seconds=checkpoint_seconds,
                more_follows=True,
                keep_results=keep_results,
            )
            average(run, directory, overwrite, complete)
        elif not overwrite and run.is_finished(directory, keep_results):
            say(f"{directory} already holds all {run.config.meta_steps} meta-steps of this run.")
        else:
            outputs = Outputs(directory, run.config.model_dump(), writers, checkpoint_seconds)
            inherited = _begin(run, outputs, overwrite, keep_results)
            run_steps(_MetaSteps(run, outputs, inherited), outputs, more_follows)
        if profile:
            directories.save_profile(directory, run.profile())
    if more_follows:
        wait_for_all_processes()


def _compile(run: DiscoveryRun, overwrite: bool) -> None:
    """It may yet refuse the sizes, so nothing is deleted before this."""
    size, slots = run.config.population.size, run.discovery.layout.num_computed
    if slots > 1.25 * size:
        warn(
            f"{size} agents are padded to {slots}, to fill equal "
            "batches; change population.size or population.agents_at_once"
        )
    _ = run.identities  # They are kept from now, before any environment has run.
    say("Compiling. The first time can take a minute or two.")
    with in_background() as soon:  # Much of compiling keeps only one core busy.
        for stage in run.stages if overwrite and not run.fork else [run]:
            stage.discovery.compile(functools.partial(soon, *stage.other_programs()))
    wait_for_all_processes()


def _begin(run: DiscoveryRun, outputs: Outputs, overwrite: bool, keep_results: bool) -> Tree:
    """Makes the directory ready. Gives the earlier stage's meta-parameters, if they are needed."""
    directory, inherited = outputs.directory, None
    is_new = overwrite or latest_step(directory) is None
    forked = None
    if is_new and run.fork:  # Now, since it may not fit.
        forked = run.fork.read(run.discovery, list(run.envs), run.config.seed)
    _compile(run, overwrite)
    if is_new and is_leader():
        files.remove(directory, files.RUN_FILES if overwrite else files.DISCOVERY_FILES)
    if is_new and run.earlier is not None and not run.fork:
        folder = directory / files.EARLIER_STAGE
        run_discovery(
            run.earlier,
            folder,
            writers=outputs.writers,
            checkpoint_seconds=outputs.checkpoint_seconds,
            more_follows=True,
            keep_results=keep_results,
        )
        inherited = load_rule(folder / files.RULE, run.earlier.import_paths).params
    if len(run.stages) > 1:
        say(f"Stage {len(run.stages)}, by {run.config.estimator.replace('_', '-')}.")
    if is_leader():
        files.write_config(directory, outputs.config)
        record_start(directory, run.code, run.identities)
    wait_for_all_processes()
    if run.fork and forked:
        run.fork.write(directory, forked, run.config, run.stored)
    return inherited


class _MetaSteps(Steps):
    """A discovery in the loop. Its report is a validation, and it publishes the rule."""

    title = "Discovering"
    unit = "meta-step"

    def __init__(self, run: DiscoveryRun, outputs: Outputs, inherited: Tree):
        self.total = run.config.meta_steps
        self.shapes = run.discovery.saved(run.discovery.state_shapes())
        validation = run.config.validation
        self.keep_every = validation.every if validation.keep_checkpoints else None
        self._run = run
        self._outputs = outputs
        self._inherited = inherited
        self._reset_in: set[str] = set()

    def start(self) -> DiscoveryState:
        state = self._run.initial_state(self._inherited)
        self._save_rule(files.UNTRAINED_RULE, state, 0)
        return state

    def step(self, state: DiscoveryState, done: int) -> tuple[DiscoveryState, Metrics]:
        state, metrics = self._run.discovery.step(state)
        for name in set(metrics["non_finite_envs"]) - self._reset_in:
            say(f"warning: an agent in {name} turned non-finite, and was reset")
            self._reset_in.add(name)
        return state, metrics

    def to_save(self, state: DiscoveryState) -> SavedState:
        return self._run.discovery.saved(state)

    def resume(self, saved: SavedState, rows: Sequence[Metrics]) -> DiscoveryState:
        scores = list(map(mean_validation_score, rows))
        if is_leader() and migrations.best_rule_is_untrained(scores):
            files.remove(self._outputs.directory, [files.BEST_RULE])
        return self._run.discovery.resumed(saved)

    def should_report(self, step: int) -> bool:
        return step % self._run.config.validation.every == 0 or step == self.total

    def report(self, state: DiscoveryState, rows: Sequence[Metrics], signals: list[int]) -> Metrics:
        if validation_scores(rows[-1]):
            return {}
        run, step = self._run, rows[-1]["step"]
        self._save_rule(files.rule_at(step), state, step)
        params = jax.device_get(state.rule_params)
        folder = self._outputs.directory / files.VALIDATION_LIFETIMES
        free: Any = {"meta_steps": True, "fork": True, "validation": {"keep_checkpoints"}}
        settings = run.config.model_dump(exclude=free), run.identities
        with LifetimeCheckpoints(folder, self._outputs.checkpoint_seconds, settings) as lifetimes:
            scores = run.validate(params, step, lambda _: pause_if_asked(signals), lifetimes)
            lifetimes.discard("")
        if step and mean_validation_score(scores) > max(map(mean_validation_score, rows)):
            self._save_rule(files.BEST_RULE, state, step)
        return scores

    def check(self, rows: Sequence[Metrics]) -> None:
        try:
            check_learning(rows, self._run.config, finished=rows[-1]["step"] == self.total)
        except InputError:
            if is_leader():  # They hold the untrained meta-parameters.
                files.remove(self._outputs.directory, (files.RULE, files.BEST_RULE))
            wait_for_all_processes()
            raise

    def publish(self, state: DiscoveryState, step: int) -> None:
        self._save_rule(files.RULE, state, step)

    def _save_rule(self, name: str, state: DiscoveryState, step: int) -> None:
        if is_leader():
            stored = self._run.stored(jax.device_get(state.rule_params), step)
            which = "best" if name == files.BEST_RULE else step
            stored = with_recipe(stored, self._outputs.config, self._run.identities, which)
            path = self._outputs.directory / name
            path.parent.mkdir(exist_ok=True)
            save_rule(path, stored)
