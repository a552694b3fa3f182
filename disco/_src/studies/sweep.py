"""A whole sweep in its work directory. A study then scores its rules, and reports."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from disco._src.core.errors import InputError
from disco._src.core.settings import Count, PositiveCount, Settings, Size
from disco._src.evaluation.comparison import Record
from disco._src.evaluation.summary.statistics import Interval
from disco._src.report.pages import report
from disco._src.report.runs import find_runs
from disco._src.report.study import StudyScores
from disco._src.runs import directory as directories
from disco._src.runs import workdir as files
from disco._src.runs.config import Config, Overrides, PathLike
from disco._src.runs.process import borrowing_process
from disco._src.runs.writers import DEFAULT_WRITERS, Writers, check_writers
from disco._src.search.sweeps.calls import Options, Plan
from disco._src.search.sweeps.launching import InThisProcess, Launcher, in_processes
from disco._src.search.sweeps.points import Axes, make_points, parse_axes
from disco._src.search.sweeps.study_file import SEED
from disco._src.search.sweeps.sweep import Sweep
from disco._src.search.sweeps.sweep_file import PointStatus
from disco._src.search.sweeps.table import sweep_table
from disco._src.studies.design import make_design
from disco._src.studies.scoring import Scoring, Test

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class SweepSettings(Settings):
    seeds: Size | None = None
    """In a study, discoveries of each condition, by default 3. With --rule, as for evaluate."""
    test_steps: Count | None = None
    """Steps of each agent on a --test_env. By default the budget of its suite."""
    test_seeds: Size | None = None
    """Agents for each rule on each --test_env. By default what the suite file says, or else 4."""
    samples: PositiveCount | None = None
    """Draw this many points at random, in place of the whole grid. In a study, conditions."""
    search_seed: Count = 0
    """Decides those draws."""
    parallel: PositiveCount | None = None
    """Points that run at once. By default one for each GPU, or else each core; all on Slurm."""
    slurm: str | None = None
    """Run on Slurm, with submitit's options: partition=gpu,time=4:00:00,gpus_per_node=1."""


@dataclasses.dataclass(frozen=True, repr=False)
class SweepResult:
    points: list[PointStatus]
    study: StudyScores | None = None

    @property
    def has_failures(self) -> bool:
        return any(x.status == "failed" for x in self.points) or bool(
            self.study and self.study.error
        )

    @property
    def records(self) -> list[Record]:
        """A study's held-out runs, each with its `method` and any `discovery_seed`."""
        return self._scores.records

    def iqm(self) -> dict[str, Interval]:
        """By condition and baseline, the held-out score: `(value, low, high)`, at 95%."""
        return self._scores.standing().iqms

    def differences(self) -> dict[tuple[str, str], Interval]:
        """By pair, the better one's lead. It is clear if its `low` is above 0."""
        return self._scores.standing().differences

    def figure(self) -> "Figure":
        """The held-out score against each swept key."""
        from disco._src.evaluation.summary import plots  # Importing matplotlib takes a second.
        from disco._src.report.study_figure import study_figure

        with plots.styled():
            return study_figure(self._scores, self._scores.standing())

    def __repr__(self) -> str:
        return sweep_table(self.points) if self.study is None else self.study.as_text()

    @property
    def _scores(self) -> StudyScores:
        if self.study is None:
            raise InputError("this sweep has no held-out scores; give it test_envs")
        return self.study


@borrowing_process()
def sweep(
    config: Config = None,
    sweep: Mapping[str, Any] | None = None,
    *,
    test_envs: Any = None,
    baselines: Any = None,
    seeds: int | None = None,
    test_steps: int | None = None,
    test_seeds: int | None = None,
    rules: Any = None,
    envs: Any = None,
    steps: int | None = None,
    samples: int | None = None,
    search_seed: int = 0,
    workdir: PathLike | None = None,
    overrides: Overrides = None,
    parallel: int | None = None,
    slurm: str | None = None,
    overwrite: bool = False,
    allow_import: bool = False,
    writers: Writers = DEFAULT_WRITERS,
    checkpoint_seconds: float = 300,
    keep_results: bool = False,
) -> SweepResult:
    """Discovers a rule for each combination of settings. With `test_envs` or `baselines` it is a
    study: each condition has several discoveries, whose rules are scored beside the baselines.

    Args:
        config: As for `discover`.
        sweep: By dotted key, a list of values, or with `samples` a range such as "0.5..1".
        test_envs: The held-out environments, as for `evaluate`. By default the test split of the
            suite file that the conditions train on.
        baselines: Rules to score there too, as for `evaluate`.
        seeds: Discoveries of each condition, by default 3.
        test_steps: Environment steps of each held-out agent's training.
        test_seeds: Agents for each rule and held-out environment.
        rules: With these, each point is an `evaluate` that takes `envs`, `steps` and `seeds`.
        samples: Draw this many conditions at random, in place of the whole grid.
        workdir: Where to save, and resume from. A study writes its report there.
        overrides: Changes to `config` for every point, by dotted key.
        parallel: Run so many points at once, each in a process that takes names and no objects.
            Without this or `slurm`, they run in this process, one after another. With
            either, this process may still hold an accelerator, which the command does not.
        slurm: Run them on Slurm, with options as for the command.
        overwrite: Start afresh, replacing the results in `workdir`.

    Returns:
        The `points`, each with its `status` and `error`. A study has its `records`, `iqm()`,
        `differences()` and `figure()` too. It prints as a table.
    """
    settings = SweepSettings.from_dict(
        {
            "seeds": seeds,
            "test_steps": test_steps,
            "test_seeds": test_seeds,
            "samples": samples,
            "search_seed": search_seed,
            "parallel": parallel,
            "slurm": slurm,
        }
    )
    options = Options(check_writers(writers), checkpoint_seconds, keep_results=keep_results)
    evaluation = {"rules": rules, "envs": envs, "steps": steps}
    given = {name: x for name, x in evaluation.items() if x is not None}
    plan = Plan(config, overrides or {}, options, allow_import, evaluation=given)
    if slurm is not None and workdir is None:
        raise InputError("Slurm's jobs need a workdir that they all can reach")
    with directories.given_or_temporary(workdir) as directory:
        is_here = parallel is None and slurm is None
        launcher = InThisProcess() if is_here else in_processes(parallel, slurm, directory)
        axes = parse_axes(sweep or {})
        result = run_sweep(
            plan, axes, test_envs, baselines, settings, directory, launcher, overwrite
        )
        if result.study and workdir is not None:
            save_report(directory)
    return result


def run_sweep(
    plan: Plan,
    axes: Axes,
    test_envs: Any,
    baselines: Any,
    settings: SweepSettings,
    directory: Path,
    launcher: Launcher,
    overwrite: bool,
) -> SweepResult:
    if not (test_envs or baselines):
        return _plain_sweep(plan, axes, settings, directory, launcher, overwrite)
    points, test_envs = make_design(
        plan, axes, settings.samples, settings.search_seed, settings.seeds, test_envs
    )
    test = Test(baselines or (), test_envs, settings.test_steps, settings.test_seeds)
    scoring = Scoring(plan, test, directory, launcher, overwrite)
    # A seed that is set is each condition's first, which its points now hold.
    overrides = {key: x for key, x in plan.overrides.items() if key != SEED}
    plan = dataclasses.replace(plan, overrides=overrides)
    discoveries = Sweep(plan, points, directory, launcher, overwrite)
    with files.claim(directory):
        if overwrite:
            scoring.clear()
        study = scoring.complete(discoveries.complete(scoring.note))
    [run] = find_runs([directory / files.HELD_OUT])
    return SweepResult(study.points, StudyScores(run))


def save_report(directory: Path) -> None:
    report([str(directory)], directory / files.STUDY_PAGE, directory / files.STUDY_EXPORT)


def _plain_sweep(
    plan: Plan,
    axes: Axes,
    settings: SweepSettings,
    directory: Path,
    launcher: Launcher,
    overwrite: bool,
) -> SweepResult:
    if settings.test_steps is not None or settings.test_seeds is not None:
        raise InputError("--test_steps and --test_seeds are for a study; give --test_env too")
    if not axes:
        raise InputError("--sweep is required; see --help")
    if settings.seeds is not None:
        plan = dataclasses.replace(plan, evaluation={**plan.evaluation, "seeds": settings.seeds})
    points = make_points(axes, settings.samples, settings.search_seed)
    runs = Sweep(plan, points, directory, launcher, overwrite)
    with files.claim(directory):
        return SweepResult(runs.complete())
