"""A whole discovery in its work directory: resuming, validation, logging and saving."""

import contextlib
import dataclasses
import signal
import time
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jax

from disco._src.core.errors import InputError, warn
from disco._src.core.imports import Trust
from disco._src.evaluation.lifetimes.checkpoints import LifetimeCheckpoints
from disco._src.meta.health import check_learning
from disco._src.meta.run.discovery_run import DiscoveryRun
from disco._src.migrations import runs as migrations
from disco._src.runs import directory as directories
from disco._src.runs import workdir as files
from disco._src.runs.checkpoints import Checkpoints, latest_step
from disco._src.runs.config import Config, Overrides, PathLike
from disco._src.runs.metrics_log import (
    Metrics,
    MetricsLog,
    mean_validation_score,
    read_metrics,
    validation_scores,
)
from disco._src.runs.process import borrowing_process, mention_idle_cores
from disco._src.runs.rule_file import StoredRule, load_rule, save_rule
from disco._src.runs.run_record import record_start
from disco._src.runs.writers import DEFAULT_WRITERS, Writers, check_writers, open_writers
from disco._src.runtime.devices import in_any_process, is_leader, wait_for_all_processes
from disco._src.runtime.progress import progress_bar, say
from disco._src.runtime.signals import Paused, Stopped, pause_if_asked, stopping_later

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclasses.dataclass(frozen=True, repr=False)
class DiscoveryResult:
    rule: StoredRule  # After the last meta-step.
    untrained_rule: StoredRule
    best_rule: StoredRule | None  # By validation score. None if none beat the first.
    records: list[Metrics]  # One for each meta-step, as in metrics.jsonl.
    config: dict[str, Any]

    def figure(self) -> "Figure":
        """The validation scores and the meta-gradient's health, over the meta-steps."""
        from disco._src.evaluation.summary import plots  # Importing matplotlib takes a second.

        with plots.styled():
            return plots.discovery_curves({self.rule.kind: self.records})


@borrowing_process()
def discover(
    config: Config,
    workdir: PathLike | None = None,
    *,
    overrides: Overrides = None,
    overwrite: bool = False,
    allow_import: Trust = False,
    writers: Writers = DEFAULT_WRITERS,
    checkpoint_seconds: float = 300,
    profile: bool = False,
    keep_results: bool = False,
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

    Returns:
        The `rule`, `untrained_rule` and `best_rule`, the `records` of metrics, and a `figure()`.
    """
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
        return DiscoveryResult(*rules, read_metrics(directory), run.config.model_dump())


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
        if not overwrite and run.is_finished(directory, keep_results):
            say(f"{directory} already holds all {run.config.meta_steps} meta-steps of this run.")
        else:
            _train(
                run, directory, overwrite, writers, checkpoint_seconds, more_follows, keep_results
            )
        if profile:
            directories.save_profile(directory, run.profile())
    if more_follows:
        wait_for_all_processes()


def _train(
    run: DiscoveryRun,
    directory: Path,
    overwrite: bool,
    writers: Writers,
    checkpoint_seconds: float,
    more_follows: bool,
    keep_results: bool,
) -> None:
    config, discovery, total = run.config, run.discovery, run.config.meta_steps
    if discovery.num_slots > 1.25 * config.population.size:
        warn(
            f"{config.population.size} agents are padded to {discovery.num_slots}, to fill equal "
            "batches; change population.size or population.agents_at_once"
        )
    identities = run.identities  # Before any environment has run.
    say("Compiling. The first time can take a minute or two.")
    resume_at, inherited = None if overwrite else latest_step(directory), None
    for stage in run.stages if overwrite else [run]:
        stage.discovery.compile()  # It may yet refuse the sizes, so nothing is deleted before this.
    wait_for_all_processes()
    if is_leader() and resume_at is None:
        files.remove(directory, files.RUN_FILES if overwrite else files.DISCOVERY_FILES)
    if run.earlier is not None and resume_at is None:
        folder = directory / files.EARLIER_STAGE
        run_discovery(
            run.earlier,
            folder,
            False,
            writers,
            checkpoint_seconds,
            more_follows=True,
            keep_results=keep_results,
        )
        inherited = load_rule(folder / files.RULE, run.earlier.import_paths).params
    if len(run.stages) > 1:
        say(f"Stage {len(run.stages)}, by {config.estimator.replace('_', '-')}.")
    if is_leader():
        files.write_config(directory, config.model_dump())
        record_start(directory, run.code, identities)
    wait_for_all_processes()

    def save(name: str) -> None:
        if is_leader():
            save_rule(directory / name, run.stored(jax.device_get(state.rule_params), step))

    def validate() -> bool:
        """Adds the scores to the last row, if they are due. False if a signal cut that short."""
        if run.validation_is_due(step) and not validation_scores(rows[-1]):
            params = jax.device_get(state.rule_params)
            folder = directory / files.VALIDATION_LIFETIMES
            settings = config.model_dump(exclude={"meta_steps"}), identities
            try:
                with LifetimeCheckpoints(folder, checkpoint_seconds, settings) as lifetimes:
                    scores = run.validate(
                        params, step, lambda _: pause_if_asked(signals), lifetimes
                    )
                    lifetimes.discard("")
            except Paused:
                return False  # The next start goes on with it.
            if step and mean_validation_score(scores) > max(map(mean_validation_score, rows)):
                save(files.BEST_RULE)
            rows[-1] |= scores
        return True

    def checkpoint() -> float:
        log.sync()
        checkpoints.save(step, discovery.in_order(state))  # Orbax skips a step that it already has.
        return time.monotonic()

    with stopping_later() as signals:
        with contextlib.ExitStack() as stack:
            checkpoints = stack.enter_context(Checkpoints(directory, discovery.state_shapes()))
            step = resume_at or 0
            if resume_at is None:
                state = run.initial_state(inherited)
                save(files.UNTRAINED_RULE)
            else:
                state = discovery.in_place(checkpoints.restore(step))
                say(f"Resuming from meta-step {step}.")
            rows = [row for row in read_metrics(directory) if row["step"] <= step]
            if not rows or rows[-1]["step"] != step:
                rows.append({"step": step, "seconds": 0.0})
            started = time.monotonic() - rows[-1].get("seconds", 0)
            validated = validate()
            wait_for_all_processes()
            scores = [mean_validation_score(row) for row in rows]
            if is_leader() and migrations.best_rule_is_untrained(scores):
                files.remove(directory, [files.BEST_RULE])
            log = MetricsLog(directory, rows)
            board = directory / files.TENSORBOARD
            write = stack.enter_context(open_writers(writers, board, config.model_dump(), rows))
            saved_at, reset_in = checkpoint(), set[str]()

            bar = stack.enter_context(progress_bar(total, "Discovering", step))
            while step < total and not in_any_process(bool(signals)):
                state, metrics = discovery.step(state)
                step += 1
                rows.append({"step": step, "seconds": 0.0, **metrics})
                for name in set(metrics["non_finite_envs"]) - reset_in:
                    say(f"warning: an agent in {name} turned non-finite, and was reset")
                    reset_in.add(name)
                validated = validate()
                rows[-1]["seconds"] = time.monotonic() - started
                log.append(rows[-1])
                write(rows[-1])
                try:
                    check_learning(rows, config, finished=step == total)
                except InputError:
                    if is_leader():  # They hold the untrained meta-parameters.
                        files.remove(directory, (files.RULE, files.BEST_RULE))
                    wait_for_all_processes()
                    raise
                late = in_any_process(time.monotonic() - saved_at >= checkpoint_seconds)
                if step < total and (late or run.validation_is_due(step)):
                    saved_at = checkpoint()
                    save(files.RULE)
                bar.set_postfix_str(f"meta-step {step}/{total}", refresh=False)
                bar.update()
            checkpoint()
        # Only now, so that a finished rule file vouches for the metrics and the checkpoint.
        if validated or step < total:
            save(files.RULE)
    if step < total or not validated or (more_follows and in_any_process(bool(signals))):
        say(f"Saved at meta-step {step}.")
        raise Stopped(signals[0] if signals else signal.SIGTERM, together=True)
