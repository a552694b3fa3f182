"""Trains fresh agents with fixed rules, and scores their final policies.

  python -m experiments.evaluate --rule=runs/first/rule.npz --rule=actor_critic \\
      --env=catch/8x8 --env=gymnax/CartPole-v1 --steps=300000 --seeds=4 --workdir=runs/test

Prints a table, and writes results.json and curves.png. Each rule brings its own agent settings,
which flags such as --config.agent.learning_rate=1e-3 change.
"""

import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from absl import flags

from disco.agent import AgentSettings
from disco.cli.command import Command, Overrides, required
from disco.cli.config import load_config
from disco.cli.progress import progress_bar, say
from disco.envs.loading import make_env
from disco.errors import InputError
from disco.evaluation.comparison import Comparison, Contender, Record
from disco.evaluation.evaluator import ScoringSettings
from disco.report.table import results_table
from disco.settings import Count, Settings, Size, parse_value
from disco.storage import workdir
from disco.storage.rule_file import StoredRule, load_rule


class EvaluateConfig(ScoringSettings):
    seed: Count = 0
    """The first seed. The others follow it."""
    agent: dict[str, Any] = {}  # noqa: RUF012 (pydantic copies defaults)
    """Changes to each rule's own agent settings, whose keys follow with the library's defaults."""
    rule: dict[str, Any] = {}  # noqa: RUF012
    """Changes to each rule's own settings, such as rule.discount."""


class Budget(Settings):
    steps: Count
    seeds: Size


def contender(stored: StoredRule) -> Contender:
    return Contender(stored.rule, stored.params, stored.agent)


def compare(
    comparison: Comparison, directory: Path, metrics: Sequence[Mapping[str, Any]] = ()
) -> None:
    """Runs it, saving results as they come. With a discovery's `metrics`, plots those too."""
    from disco.report.plots import save_curves  # Importing matplotlib takes a second.

    records: list[Record] = []
    with progress_bar(comparison.total_updates, "Evaluating") as bar:
        for records in comparison.run(bar.update):
            workdir.write_results(directory, records)
    print(results_table(records))
    save_curves(directory / workdir.PLOT, records, metrics)
    say(f"Saved {directory / workdir.RESULTS} and {directory / workdir.PLOT}")


def _define_flags(values: flags.FlagValues) -> None:
    rule = (
        "A rule file; disco103, or the path of its published weights; actor_critic; "
        "or the import path of your own Rule, as in my_rules.py:MyRule."
    )
    env = (
        "catch or catch/8x8; generated/test or one family, as in generated/test/grid; "
        "a gymnax game, as in gymnax/CartPole-v1; "
        "or the import path of your own Environment, as in my_envs.py:MyEnv. "
        "Options follow a colon: gymnax/CartPole-v1:max_steps_in_episode=200."
    )
    flags.DEFINE_multi_string("rule", [], rule, values)
    flags.DEFINE_multi_string("env", [], env, values)
    steps = "Environment steps that each agent trains for, rounded up to whole rollouts."
    flags.DEFINE_string("steps", "300000", steps, values)
    flags.DEFINE_string("seeds", "4", "Agents for each rule and environment.", values)
    flags.DEFINE_string("config", None, "A Python file with get_config(), or a JSON file.", values)
    allow = "Open rule files that name code to import. Only for files that you trust."
    flags.DEFINE_bool("allow_import", False, allow, values)


def _run(values: flags.FlagValues, overrides: Overrides) -> None:
    rule_names, env_names, directory = (
        required(values, name) for name in ("rule", "env", "workdir")
    )
    budget = Budget.from_dict(
        {k: parse_value(getattr(values, k)) for k in Budget.model_fields}, "--"
    )
    if "meta_steps" in (given := load_config(values.config, overrides)):
        raise InputError(
            "that is a config for meta_train; evaluate needs none, as a rule has its own"
        )
    config = EvaluateConfig.from_dict(given)

    contenders = {
        name: contender(load_rule(name, values.allow_import).updated(config.rule, config.agent))
        for name in rule_names
    }
    envs = {name: (make_env(name), budget.steps) for name in env_names}
    comparison = Comparison(
        contenders, envs, range(config.seed, config.seed + budget.seeds), config
    )
    compare(comparison, workdir.prepare(directory, workdir.EVALUATION_FILES, values.overwrite))


main = Command(__doc__, _define_flags, {"": EvaluateConfig, "agent.": AgentSettings}, _run)

if __name__ == "__main__":
    sys.exit(main())
