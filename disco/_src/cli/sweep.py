"""Runs meta_train, or evaluate if there is a --rule, once for each combination of settings.

  python -m experiments.sweep --config=quickstart --sweep=seed=0,1,2 --workdir=runs/sweep
  python -m experiments.sweep --rule=ppo --env=catch --sweep=rule.clip=0.1,0.2 --workdir=runs/clip

Each point has its own directory. The same command again does only what is missing or failed.
"""

import jax

from disco._src.cli import evaluate, meta_train
from disco._src.cli.command import Command
from disco._src.cli.parsing import OVERRIDE
from disco._src.core.errors import InputError
from disco._src.core.settings import Count, PositiveCount
from disco._src.search.sweeps.points import Point, make_points
from disco._src.search.sweeps.sweep import Run, sweep
from disco._src.search.sweeps.table import sweep_table

_SWEPT_FLAGS = {"rule", "env", "steps", "seeds"}
_OWN_FLAGS = {"sweep", "samples", "search_seed", "parallel", "slurm", "workdir", "overwrite"}


class SweepFlags(evaluate.EvaluationFlags):
    sweep: tuple[str, ...] = ()
    """KEY=VALUE,VALUE, for a config key or evaluate's rule, env, steps or seeds. A value may be a
    tuple such as (64,64). With --samples, a range as for tune: KEY=0.5..1."""
    samples: PositiveCount | None = None
    """Draw this many points at random, in place of the whole grid."""
    search_seed: Count = 0
    """Decides those draws."""
    parallel: PositiveCount | None = None
    """Points that run at once. By default one for each GPU, or else each core; all on Slurm."""
    slurm: str | None = None
    """Run on Slurm, with submitit's options: partition=gpu,time=4:00:00,gpus_per_node=1."""

    def command_line(self, point: Point) -> list[str]:
        """The command that runs one point, but for its --workdir."""
        evaluates = bool(self.rule) or "rule" in point.values
        arguments = ["evaluate" if evaluates else "meta_train"]
        if evaluates and "seed" in point.values:
            arguments.append("--seeds=1")  # Or points would share most seeds. A later flag wins.
        for name, given in self.model_dump(exclude_unset=True, exclude=_OWN_FLAGS).items():
            arguments += [f"--{name}={x}" for x in (given if isinstance(given, tuple) else [given])]
        for key, text in (self.overrides | point.values).items():
            is_flag = evaluates and key in _SWEPT_FLAGS
            arguments.append(f"{'--' if is_flag else OVERRIDE}{key}={text}")
        return arguments


def _run(flags: SweepFlags) -> int:
    def prepare(arguments: list[str]) -> Run:
        name, *rest = arguments
        command = {"evaluate": evaluate, "meta_train": meta_train}[name]
        return command.prepare(command.main.parse(rest))

    jax.config.update("jax_platforms", "cpu")  # The accelerators are for the points.
    workdir = flags.path("workdir")
    points = make_points(flags.required("sweep"), flags.samples, flags.search_seed)
    fixed = {*flags.overrides, *_SWEPT_FLAGS & flags.model_fields_set}
    if twice := points[0].values.keys() & fixed:
        raise InputError(f"{min(twice)} is both swept and set; give it once")
    options = flags.pick("overwrite", "parallel", "slurm", "keep_results")
    statuses = sweep(points, workdir, flags.command_line, prepare, **options)
    print(sweep_table(statuses))
    return int(any(status.status == "failed" for status in statuses))


main = Command(__doc__, SweepFlags, meta_train.CONFIG_TYPES, _run)
