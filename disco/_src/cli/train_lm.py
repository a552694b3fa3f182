"""Trains a language model on tasks in a sandboxed shell: by imitation, and then by groups.

  python -m experiments.train_lm --config=configs/shell.py --workdir=runs/shell
  python -m experiments.train_lm --config.rule.kind=dapo --workdir=runs/dapo

Writes held-out success before and after RL to results.json, the adapter in PEFT's format, and every
episode to traces/, which experiments.view plays. The same command resumes a run that was stopped.
"""

import pydantic

from disco._src.cli.command import Command
from disco._src.cli.flags import RunFlags
from disco._src.evaluation.summary.table import success_table
from disco._src.language.run.config import LanguageConfig
from disco._src.language.run.train_lm import train_lm
from disco._src.rules.groups.grpo import GRPOSettings


class LanguageFlags(RunFlags):
    config: str = "shell"
    """A Python file with get_config(), the config.json of an earlier run, or shell."""
    profile: bool = pydantic.Field(False, exclude=True)


def _run(flags: LanguageFlags) -> None:
    options = flags.pick("overrides", "overwrite", "allow_import", "writers", "checkpoint_seconds")
    options |= flags.pick("keep_results")
    print(success_table(train_lm(flags.config, flags.path("workdir"), **options)))


main = Command(__doc__, LanguageFlags, {"": LanguageConfig, "rule.": GRPOSettings}, _run)
