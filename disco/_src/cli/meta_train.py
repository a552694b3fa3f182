"""Discovers an update rule: trains a population of agents with it, and follows its meta-gradient.

  python -m experiments.meta_train --config=configs/quickstart.py --workdir=runs/first
  python -m experiments.meta_train --config=configs/smoke.py --config.seed=1 --workdir=runs/try

Writes rule.npz, config.json, metrics.jsonl and checkpoints. The same command resumes a run that
was stopped. To see how good the rule is, give rule.npz to experiments.evaluate.
"""

import pydantic

from disco._src.cli.command import Command
from disco._src.cli.flags import RUN_OPTIONS, DryRunFlags, ProcessFlags, RunFlags
from disco._src.core.settings import Settings
from disco._src.meta.run.config import MetaTrainConfig
from disco._src.meta.run.discover import run_discovery
from disco._src.meta.run.discovery_run import DiscoveryRun
from disco._src.meta.run.dry_run import describe_run
from disco._src.meta.run.fork import with_fork
from disco._src.rules.disco.settings import DiscoSettings
from disco._src.runs.config import Config, Overrides, bundled_configs
from disco._src.runs.workdir import RULE
from disco._src.runtime.devices import is_leader
from disco._src.runtime.progress import say

CONFIG_TYPES: dict[str, type[Settings]] = {"": MetaTrainConfig, "rule.": DiscoSettings}


class DiscoveryFlags(RunFlags):
    config: str = pydantic.Field(
        "quickstart",
        description="A Python file with get_config(), the config.json of an earlier run, or one "
        f"of: {', '.join(bundled_configs())}.",
    )
    allow_idle: bool = False
    """Run although a setting has no effect. A sweep passes this to its points."""


class MetaTrainFlags(DiscoveryFlags, DryRunFlags, ProcessFlags):
    fork: str | None = None
    """Go on from RUN/checkpoints/STEP, or from RUN's newest, with its optimiser and population.
    --config is then by default that run's."""


def prepare(flags: DiscoveryFlags) -> DiscoveryRun:
    resumed = flags.path("workdir") if flags.workdir and not flags.overwrite else None
    given: tuple[Config, Overrides] = flags.config, flags.overrides
    if isinstance(flags, MetaTrainFlags) and flags.fork is not None:
        config = flags.config if "config" in flags.model_fields_set else None
        given = with_fork(config, flags.overrides, flags.fork)
    return DiscoveryRun(*given, flags.allow_import, resumed, allow_idle=flags.allow_idle)


def _run(flags: MetaTrainFlags) -> None:
    with flags.hardware():
        if not flags.dry_run:
            directory, options = flags.path("workdir"), flags.pick(*RUN_OPTIONS)
            run_discovery(prepare(flags), directory, **options)
            say(f"The rule is in {directory / RULE}")
        elif (description := describe_run(prepare(flags))) and is_leader():
            print(description)


main = Command(__doc__, MetaTrainFlags, CONFIG_TYPES, _run)
