"""Gives each rule the same search for its hyperparameters, and scores the winners afresh.

  python -m experiments.tune --rule=minidisco --rule=ppo --env=shop.py:Shop \\
      --trials=24 --steps=20000 --seeds=2 --workdir=runs/shop
  python -m experiments.tune --rule=ppo --env=my_suite.toml --seconds=600 \\
      --space=agent.epochs=2,4,8 --space=rule.clip=log:0.1..0.4 --workdir=runs/mine

Writes NAME.npz for each rule, which --rule takes, every trial in tuning.json, and the winners'
scores in results.json. The same command resumes, and one with a larger budget goes on.
"""

import pydantic

from disco._src.agents.settings import AgentSettings
from disco._src.cli.command import Command
from disco._src.cli.evaluate import TrainingFlags
from disco._src.cli.flags import DryRunFlags
from disco._src.core.errors import InputError
from disco._src.evaluation.dry_run import describe_batches
from disco._src.evaluation.jobs import EvaluateConfig
from disco._src.runs.config import load_config
from disco._src.runtime.progress import say
from disco._src.search.tuning.plan import TuningPlan, TuningSettings
from disco._src.search.tuning.tune import TuningRun


class TuneFlags(TuningSettings, TrainingFlags, DryRunFlags):
    test_env: tuple[str, ...] = ()
    """Where the winners are scored. By default --env, or the test split of its suite file."""
    space: tuple[str, ...] = ()
    """KEY=VALUES for every rule that has the key, or RULE:KEY=VALUES for one. VALUES is a range
    (0.5..1, log:1e-4..1e-2 or logit:0.9..0.999), choices (4,8,16), or off."""
    profile: bool = pydantic.Field(False, exclude=True)


def _prepare(flags: TuneFlags) -> TuningRun:
    space: dict[str, str | None] = {}
    for entry in flags.space:
        key, equals, values = map(str.strip, entry.partition("="))
        if not equals or key in space:
            raise InputError(f"--space={entry}: give each key once, as in agent.epochs=2,4,8")
        space[key] = None if values.lower() == "off" else values
    config = load_config(flags.config, flags.overrides)
    what = flags.required("rule"), flags.required("env"), flags.test_env, flags.steps, space
    return TuningRun(TuningPlan(*what, flags, config, flags.allow_import))


def _run(flags: TuneFlags) -> None:
    with flags.hardware():
        if flags.dry_run:
            print(describe_batches(_prepare(flags).first_round()))
            print("These are the first round of trials. Later rounds may have other sizes.")
            return
    directory = flags.path("workdir")
    options = flags.pick("overwrite", "writers", "checkpoint_seconds", "keep_results")
    result = _prepare(flags).complete(directory, **options)
    print(result)
    say(f"Saved {', '.join(f'{name}.npz' for name in result.rules)} in {directory}")


main = Command(__doc__, TuneFlags, {"": EvaluateConfig, "agent.": AgentSettings}, _run)
