"""A whole evaluation in its work directory: it does the runs that are missing, and saves each."""

import contextlib
import dataclasses
import functools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from disco._src.core.errors import InputError, unknown_name, warn
from disco._src.core.imports import Trust, file_digests
from disco._src.core.paths import user_path
from disco._src.evaluation.bsuite import summary as bsuite
from disco._src.evaluation.bsuite.scores import TOTAL
from disco._src.evaluation.comparison import (
    Comparison,
    EvaluationJob,
    Record,
    identified,
    mean_score,
)
from disco._src.evaluation.continuity import as_stored, parts_of
from disco._src.evaluation.jobs import (
    EvaluateConfig,
    check_settings_act,
    continuing,
    make_jobs,
    num_seeds,
    steps_by_env,
)
from disco._src.evaluation.lifetimes.checkpoints import LifetimeCheckpoints
from disco._src.evaluation.playback.artifacts import TraceWriter
from disco._src.evaluation.results import read_results, write_results
from disco._src.evaluation.summary.scores import group_by
from disco._src.evaluation.summary.standings import standings
from disco._src.evaluation.summary.statistics import Interval
from disco._src.evaluation.summary.table import results_table
from disco._src.runs import directory as directories
from disco._src.runs import objects
from disco._src.runs import workdir as files
from disco._src.runs.config import Config, Overrides, PathLike, load_config
from disco._src.runs.continuity import Part, check_same_run, respellings
from disco._src.runs.metrics_log import Metrics
from disco._src.runs.process import borrowing_process
from disco._src.runs.profile import Events, record
from disco._src.runs.run_record import record_start
from disco._src.runs.writers import DEFAULT_WRITERS, Writers, check_writers, open_writers
from disco._src.runtime.devices import is_leader, wait_for_all_processes
from disco._src.runtime.progress import progress_bar, say
from disco._src.runtime.signals import pause_if_asked, stopping_later
from disco._src.runtime.threads import one_of

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from disco._src.evaluation.bsuite.summary import Board

_PROFILED_ROLLOUTS = 3


@dataclasses.dataclass(frozen=True)
class EvaluationResult:
    records: list[Record]  # One for each rule, environment and seed, as in results.json.

    def iqm(self) -> dict[str, Interval]:
        """By rule, the interquartile mean of normalised scores: `(value, low, high)`, at 95%.

        It leaves out environments with no reference scores. If none has any, it is of a lone
        environment's raw scores, and NaN for several. The ends are NaN with too few seeds.
        """
        unknown = Interval(*np.full(3, np.nan))
        others = bsuite.others(self.records)
        iqms = standings(others, "rule")[0].iqms if others else {}
        return {rule: iqms.get(rule, unknown) for rule in group_by(self.records, "rule")}

    def bsuite(self) -> dict[str, dict[str, float]]:
        """By rule, bsuite's scores from 0 to 1: the "total", each category's and experiment's."""
        widest_last = reversed(self._boards())
        return {x: scores for board in widest_last for x, scores in board.means().items()}

    def figure(self, kind: str = "curves") -> "Figure":
        """The learning "curves", the "iqm", the performance "profiles", or the "bsuite" radar."""
        from disco._src.evaluation.bsuite import figures
        from disco._src.evaluation.summary import plots  # Importing matplotlib takes a second.

        by_scores: dict[str, Any] = {
            "iqm": plots.interquartile_means,
            "profiles": plots.performance_profiles,
        }
        others = bsuite.others(self.records)
        with plots.styled():
            if kind == "bsuite":
                return figures.radar(self._boards()[0])
            if kind == "curves" and self.records and not others:
                return figures.curves(self._boards()[0])
            if kind == "curves":
                return plots.learning_curves([{**r, "method": r["rule"]} for r in others])
            if kind not in by_scores:
                raise unknown_name("figure", kind, ["curves", *by_scores, "bsuite"])
            found = standings(others, "rule")
            if not (found and found[0].scores):
                raise InputError(
                    "no scale joins these environments; give them reference scores in a suite "
                    'file, or draw the "curves"'
                )
            rules = list(group_by(self.records, "rule"))
            shown = found[0].iqms if kind == "iqm" else found[0].scores
            return by_scores[kind](shown, rules, bool(found[0].scaled))

    def __repr__(self) -> str:
        boards = bsuite.boards(self.records, "rule")
        others = bsuite.others(self.records)
        tables = [results_table(others)] if others or not boards else []
        return "\n\n".join([*tables, *(board.text() for board in boards)])

    def _boards(self) -> list["Board"]:
        if boards := bsuite.boards(self.records, "rule"):
            return boards
        raise InputError("none of these runs is of bsuite's settings; evaluate on bsuite/quick")


@borrowing_process()
def evaluate(
    rules: Any,
    envs: Any,
    *,
    steps: int | Mapping[str, int] | None = None,
    seeds: int | None = None,
    workdir: PathLike | None = None,
    config: Config = None,
    overrides: Overrides = None,
    save_traces: PathLike | None = None,
    save_agents: PathLike | None = None,
    overwrite: bool = False,
    allow_import: Trust = False,
    writers: Writers = DEFAULT_WRITERS,
    checkpoint_seconds: float = 300,
    profile: bool = False,
    keep_results: bool = False,
) -> EvaluationResult:
    """Trains fresh agents with each rule on each environment, and scores their final policies.

    Args:
        rules: One, a list, or a dictionary that names them. Each is a name, a rule file, a
            `StoredRule`, or a `Rule` without meta-parameters or its class.
        envs: Likewise. Each is a name, a suite or its file, an environment, or what makes one.
        steps: Environment steps of each agent's training, for all environments or by name. By
            default the budget of the environment's suite. bsuite's settings take none.
        seeds: Agents for each rule and environment. By default what the suite file says, or 4.
        workdir: Where to save, and resume from. With None, only the result is kept.
        config: A config file or a dictionary, such as `{"agent": {"learning_rate": 1e-3}}`.
        overrides: Changes to that, by dotted key.
        save_traces: A directory to record episodes in, as each agent learns.
        save_agents: A directory to save each final agent in.
        overwrite: Start afresh, replacing the results in `workdir`.
        allow_import: Import the code that rule files name: all, or these import paths.
        writers: As for `discover`. They get the learning curves and the scores.
        checkpoint_seconds: Time between checkpoints of unfinished lifetimes.
        profile: Also write a trace of a few rollouts.
        keep_results: Go on from `workdir` although the code has changed, as to mend a crash.

    Returns:
        The `records`, with their `iqm()`, `bsuite()` and `figure()`. It prints as a table.
    """
    kept = save_traces, save_agents
    run = EvaluationRun(rules, envs, steps, seeds, config, overrides, *kept, allow_import)
    with directories.given_or_temporary(workdir) as directory:
        seconds = None if workdir is None else checkpoint_seconds
        return run.complete(directory, overwrite, writers, profile, seconds, keep_results)


class EvaluationRun:
    """Checks everything that `evaluate` is given, before anything is written."""

    def __init__(
        self,
        rules: Any,
        envs: Any,
        steps: int | Mapping[str, int] | None = None,
        seeds: int | None = None,
        config: Config = None,
        overrides: Overrides = None,
        save_traces: PathLike | None = None,
        save_agents: PathLike | None = None,
        allow_import: Trust = False,
        related: Sequence[EvaluationJob] = (),
        allow_idle: bool = False,
        env_identities: Mapping[str, str] | None = None,
    ):
        """A setting that acts in none of its jobs is refused, unless it acts in a `related` one.

        `env_identities` are given by a command that took them before it ran the environments.
        """
        if "meta_steps" in (given := load_config(config, overrides)):
            raise InputError(
                "that is a config for meta_train; evaluate needs none, as a rule has its own"
            )
        self._config = settings = EvaluateConfig.from_dict(given)
        rules, envs = objects.named_rules(rules), objects.named_envs(envs)
        if not (rules and envs):
            raise InputError("give at least one rule and one environment")
        budgets, seeds = steps_by_env(steps, envs), num_seeds(seeds, envs)
        rules = {name: objects.as_stored_rule(x, allow_import) for name, x in rules.items()}
        jobs = make_jobs(rules, budgets, settings, envs)
        if not allow_idle:
            check_settings_act([*jobs, *related], settings)
        paths = [path for job in jobs for path in job.agent.import_paths]
        self.code = file_digests([*(stored.kind for stored in rules.values()), *envs, *paths])

        traces, agents = (user_path(x) if x else None for x in (save_traces, save_agents))
        keep = functools.partial(
            TraceWriter, settings=settings.traces, traces=traces, agents=agents
        )
        # A lifetime that began without them has not recorded its early traces.
        self._kept = [x and x.resolve() for x in (traces, agents)], settings.traces.model_dump()
        every_seed = range(settings.seed, settings.seed + seeds)
        callback = keep if traces or agents else None
        self._compare = functools.partial(Comparison, seeds=every_seed, callback=callback)
        self.jobs = jobs
        self._num_seeds = seeds
        self._env_identities = env_identities
        self.comparison = self._compare(jobs)

    def is_finished(self, directory: Path, keep_results: bool = False) -> bool:
        """Whether `directory` holds every run. Refuses one whose runs are not these."""
        if not (directory / files.RESULTS).exists():
            return False
        earlier = self._join(directory, False, keep_results)
        return self.comparison.updates_left(earlier) is None

    def scores(self, directory: Path) -> dict[str, float | None]:
        """The mean over seeds for each environment and rule, normalised where it can be.

        bsuite's settings count as one environment, with their total.
        """
        by_rule = group_by(self.comparison.select(self._read(directory)), "rule")
        found: dict[str, float | None] = {}
        for rule, records in by_rule.items():
            own = {env: mean_score(x) for env, x in group_by(bsuite.others(records), "env").items()}
            for board in bsuite.boards(records, "rule"):
                own["bsuite total"] = board.means()[rule][TOTAL]
            found |= {x if len(by_rule) == 1 else f"{rule} on {x}": own[x] for x in own}
        return found

    def complete(
        self,
        directory: Path,
        overwrite: bool = False,
        writers: Writers = DEFAULT_WRITERS,
        profile: bool = False,
        checkpoint_seconds: float | None = 300,
        keep_results: bool = False,
        draws: bool = True,
    ) -> EvaluationResult:
        """Does what is missing, saving as it goes. Without `draws`, it saves no figure."""
        writers = check_writers(writers)
        with files.claim(directory):
            records = earlier = self._join(directory, overwrite, keep_results)
            comparison = self.comparison
            if skipped := len(comparison.select(earlier)):
                say(f"{directory / files.RESULTS} already holds {skipped} of these runs.")
            if overwrite and is_leader():
                files.remove(directory, [files.LIFETIMES])
            wait_for_all_processes()
            if (updates := comparison.updates_left(earlier)) is not None:
                if is_leader():
                    record_start(directory, self.code)
                records = self._train(directory, earlier, updates, writers, checkpoint_seconds)
            if draws and is_leader():
                _save_figures(directory, records)
            if profile:
                directories.save_profile(directory, self.profile())
        _warn_if_unlearnable(records := comparison.select(records))
        return EvaluationResult(records)

    def profile(self) -> dict[str, Events]:
        """A few rollouts and updates of each rule on each environment, never overlapped."""
        recordings = {}
        for job, evaluator in self.comparison.evaluators():
            size = evaluator.small_batch(self._num_seeds)
            with one_of(self.comparison.num_runs):
                program, arguments = evaluator.first_rollouts(
                    job.params, _PROFILED_ROLLOUTS, job.steps, size, job.setting
                )
            recordings[f"{job.rule_name} on {job.env_name}"] = record(program, *arguments)
            job.env.raise_if_failed()
        return recordings

    def _train(
        self,
        directory: Path,
        earlier: list[Record],
        updates: int,
        writers: Writers,
        checkpoint_seconds: float | None,
    ) -> list[Record]:
        """Without `checkpoint_seconds` no lifetime is saved, and a signal stops it at once."""

        def on_progress(updates: int) -> None:
            if updates and not records and is_leader():
                # What --overwrite replaces must not pass for this run's, when that is resumed.
                files.remove(directory, [files.RESULTS])
            bar.update(updates)
            pause_if_asked(signals)

        records, logged, signals, stores = earlier, _as_rows(earlier), list[int](), None
        board, config = directory / files.EVALUATION_BOARD, self._config.model_dump()
        with contextlib.ExitStack() as stack:
            write = stack.enter_context(open_writers(writers, board, config, [*logged.values()]))
            if checkpoint_seconds is not None:
                if (folder := directory / files.LIFETIMES).exists():
                    say(f"Resuming those lifetimes in {folder} that have these settings.")
                signals = stack.enter_context(stopping_later())
                checkpoints = LifetimeCheckpoints(folder, checkpoint_seconds, self._kept)
                stores = stack.enter_context(checkpoints)
            bar = stack.enter_context(progress_bar(updates, "Evaluating"))
            runs = self.comparison.run(on_progress, earlier, stores)
            for records in stack.enter_context(contextlib.closing(runs)):
                if is_leader():
                    write_results(directory, records)
                for key, row in _as_rows(records).items():
                    if logged.setdefault(key, row) is row:
                        write(row)
        return records

    def _read(self, directory: Path) -> list[Record]:
        """Its records, with each file's name spelled as it is in this run."""
        records = read_results(directory)
        rules = respellings({x["rule"] for x in records}, {job.rule_name for job in self.jobs})
        envs = respellings({x["env"] for x in records}, {job.env_name for job in self.jobs})
        return [x | {"rule": rules[x["rule"]], "env": envs[x["env"]]} for x in records]

    def _join(self, directory: Path, overwrite: bool, keep_results: bool) -> list[Record]:
        """The records that are to stay. It refuses those of other settings or of other code."""
        if overwrite:
            self.comparison = self._compare(identified(self.jobs, self._env_identities))
            return []
        cannot = f"cannot add to the results in {directory}"
        advice = f"; choose another --workdir, or move {files.RESULTS} away"
        try:
            records = self._read(directory)
        except InputError as error:
            raise InputError(f"{cannot}: {error}{advice}") from error
        jobs = [continuing(job, records) for job in self.jobs]
        settings = (
            x._replace(subject=f"{cannot}: {x.subject}", advice=advice)
            for x in self._compare(jobs).stated(records)
        )
        find_parts = functools.partial(self._identify, directory, jobs, records, keep_results)
        check_same_run(directory, settings, find_parts, self.code, keep_results)
        return records

    def _identify(
        self, directory: Path, jobs: list[EvaluationJob], records: list[Record], keep_results: bool
    ) -> list[Part]:
        """Gives the comparison its identities, and sets them beside those that are stored."""
        jobs = identified(jobs, self._env_identities)
        self.comparison = self._compare(jobs)
        lifetimes = LifetimeCheckpoints(directory / files.LIFETIMES, 0, self._kept)
        stored = [*records, *self.comparison.unfinished(records, lifetimes)]
        if keep_results:
            self.comparison = self._compare([as_stored(job, stored) for job in jobs])
        return parts_of(jobs, stored)


def _save_figures(directory: Path, records: Sequence[Record]) -> None:
    """bsuite's curves take the place of the others only where there are none."""
    from disco._src.evaluation.bsuite import figures  # Importing matplotlib takes a second.
    from disco._src.evaluation.summary import plots

    boards = bsuite.boards(records, "rule")
    if (others := bsuite.others(records)) or not boards:
        plots.save_curves(directory / files.PLOT, others)
    else:
        figures.save(directory / files.PLOT, figures.curves, boards[0])
    if boards:
        figures.save(directory / files.RADAR, figures.radar, boards[0])
    else:
        files.remove(directory, [files.RADAR])


def _as_rows(records: Sequence[Record]) -> dict[tuple[str, int], Metrics]:
    """For writers: each run's training returns and final score, by run and environment step."""
    rows: dict[tuple[str, int], Metrics] = {}
    for x in records:
        name = f"{x['env']}/{x['rule']}/seed_{x['seed']}"
        for step, value in zip(x["curve_steps"], x["curve_returns"], strict=True):
            rows[name, step] = {"step": step, f"training_return/{name}": value}
        rows.setdefault((name, x["steps"]), {"step": x["steps"]})[f"score/{name}"] = x["score"]
    return rows


def _warn_if_unlearnable(records: Sequence[Record]) -> None:
    for env, runs in group_by(records, "env").items():
        curves = [x for run in runs if len(run["task_scores"]) < 2 for x in run["curve_returns"]]
        if np.isnan([run["score"] for run in runs]).all():
            warn(
                f"no agent on {env} has a finite score; look for NaN or infinite rewards or "
                "observations, or lower agent.learning_rate"
            )
        elif all(r["unfinished_episodes"] >= r["episodes"] * len(r["task_scores"]) for r in runs):
            warn(f"no episode of {env} ended in scoring; give the environment a time limit")
        elif curves and np.isnan(curves).all():
            warn(f"no episode of {env} ended in training; raise steps, or shorten its episodes")
