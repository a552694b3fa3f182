"""Runs meta_train, or evaluate if there is a --rule, once for each combination of settings.

  python -m experiments.sweep --config=quickstart --sweep=meta_steps=100,300 \\
      --test_env=graded/test --test_steps=8192 --baseline=ppo --workdir=runs/study
  python -m experiments.sweep --rule=ppo --env=catch --sweep=rule.clip=0.1,0.2 --workdir=runs/clip

The first is a study: it scores several discoveries of each condition, and writes report.html.
Each point has its own directory. The same command again does only what is missing or failed.
"""

import jax

from disco._src.cli import evaluate, meta_train
from disco._src.cli.command import Command
from disco._src.search.sweeps.calls import Options, Plan
from disco._src.search.sweeps.launching import in_processes
from disco._src.search.sweeps.points import parse_axes
from disco._src.studies.sweep import SweepSettings, run_sweep, save_report


class _StudyFlags(evaluate.EvaluationFlags):
    sweep: tuple[str, ...] = ()
    """KEY=VALUE,VALUE, for a config key or evaluate's rule, env, steps or seeds. A value may be a
    tuple such as (64,64). With --samples, a range as for tune: KEY=0.5..1."""
    baseline: tuple[str, ...] = ()
    """Makes it a study, which scores this rule too."""
    test_env: tuple[str, ...] = ()
    """Makes it a study, which scores every rule here. By default the suite file's test split."""


class SweepFlags(SweepSettings, _StudyFlags):
    def plan(self) -> Plan:
        evaluation = {"rules": self.rule, "envs": self.env}
        evaluation |= self.pick("steps", "save_traces", "save_agents")
        given = {name: x for name, x in evaluation.items() if x not in (None, ())}
        options = Options(**self.pick(*Options._fields))
        return Plan(self.config, self.overrides, options, self.allow_import, self.allow_idle, given)


def _run(flags: SweepFlags) -> int:
    jax.config.update("jax_platforms", "cpu")  # The accelerators are for the points.
    directory = flags.path("workdir")
    what = flags.plan(), parse_axes(flags.sweep), flags.test_env, flags.baseline, flags
    launcher = in_processes(flags.parallel, flags.slurm, directory)
    result = run_sweep(*what, directory, launcher, flags.overwrite)
    print(result)
    if result.study:
        save_report(directory)
    return int(result.has_failures)


main = Command(__doc__, SweepFlags, meta_train.CONFIG_TYPES, _run)
