"""Trains a language model on your tasks and rewards: by imitation, and then by groups.

  python -m experiments.train_lm --config=shell --workdir=runs/shell
  python -m experiments.train_lm --config.tasks.train=train.jsonl \\
      --config.tasks.test=test.jsonl --rule=dapo --workdir=runs/mine

Writes held-out success before and after RL to results.json, the adapter in PEFT's format, and every
episode to traces/, which experiments.view plays. The same command resumes a run that was stopped.
"""

import pydantic

from disco._src.cli.command import Command
from disco._src.cli.flags import RunFlags
from disco._src.evaluation.summary.table import success_table
from disco._src.language.run.config import LanguageConfig
from disco._src.language.run.defaults import default_config, with_rule
from disco._src.language.run.train_lm import train_lm
from disco._src.rules.groups.grpo import GRPOSettings


class LanguageFlags(RunFlags):
    config: str | None = None
    """A Python file with get_config(), the config.json of an earlier run, shell or sums.
    The default is shell, unless you name other tasks."""
    rule: str | None = None
    """The objective: a name such as dapo, a discovered or tuned rule's file, or an import path."""
    profile: bool = pydantic.Field(False, exclude=True)


def _run(flags: LanguageFlags) -> None:
    options = flags.pick("overwrite", "allow_import", "writers", "checkpoint_seconds")
    options |= flags.pick("keep_results") | {"overrides": with_rule(flags.overrides, flags.rule)}
    config = flags.config or default_config(flags.overrides)
    print(success_table(train_lm(config, flags.path("workdir"), **options)))


main = Command(__doc__, LanguageFlags, {"": LanguageConfig, "rule.": GRPOSettings}, _run)
