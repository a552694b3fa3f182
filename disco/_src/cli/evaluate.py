"""Trains fresh agents with fixed rules, and scores their final policies.

  python -m experiments.evaluate --rule=runs/first/rule.npz --env=catch --seeds=8 --workdir=runs/own
  python -m experiments.evaluate --rule=disco103 --rule=ppo --env=minatar --workdir=runs/minatar

Prints a table, and writes results.json and curves.png. The same command resumes a stopped run.
Each rule has its own agent for each suite, which flags such as --config.agent.epochs=2 change.
"""

from pathlib import Path

import pydantic

from disco._src.agents.settings import AgentSettings
from disco._src.cli.command import Command
from disco._src.cli.flags import RUN_OPTIONS, DryRunFlags, ProcessFlags, RunFlags
from disco._src.core.errors import InputError
from disco._src.core.settings import Count, Size
from disco._src.envs import suites
from disco._src.evaluation.evaluate import EvaluationResult, EvaluationRun
from disco._src.evaluation.jobs import EvaluateConfig
from disco._src.rules.table import NAMED
from disco._src.runs import workdir
from disco._src.runtime.devices import is_leader
from disco._src.runtime.progress import say


class TrainingFlags(RunFlags):
    rule: tuple[str, ...] = pydantic.Field(
        (),
        description=f"One of {', '.join(NAMED)}. Or a rule file, the path of disco103's weights, "
        "or your own Rule, as in my_rules.py:MyRule.",
    )
    env: tuple[str, ...] = pydantic.Field(
        (),
        description=f"A suite: {', '.join(suites.SUITES)}, bsuite/all, bsuite/quick, zoo, "
        "transfer/test or mine.toml/test. Or one "
        "environment: gymnax/CartPole-v1, gymnasium/FrozenLake-v1, atari/pong, jumanji/Snake-v1, "
        "xminigrid/MiniGrid-Unlock, catch/8x8, generated/test, tools/longest_file, or your own, as "
        "in my_envs.py:MyEnv. Options follow a colon: gymnax/Pendulum-v1:squash=True.",
    )
    steps: Count | None = pydantic.Field(
        None,
        description="Environment steps that each agent trains for, rounded up to whole rollouts. "
        f"By default the budget of the environment's suite, or else {suites.NO_SUITE.steps:,}.",
    )


class EvaluationFlags(TrainingFlags):
    seeds: Size | None = None
    """Agents for each rule and environment. By default what the suite file says, or else 4."""
    save_traces: str | None = None
    """A directory to record episodes in, as each agent learns. See --config.traces.*."""
    save_agents: str | None = None
    """A directory to save each final agent in."""
    allow_idle: bool = False
    """Run although a setting has no effect. A sweep passes this to its points."""


class EvaluateFlags(EvaluationFlags, DryRunFlags, ProcessFlags):
    name: tuple[str, ...] = ()
    """What the results call each --rule, in their order. By default it is called as it is typed."""


def prepare(flags: EvaluateFlags) -> EvaluationRun:
    rules = flags.required("rule")
    if flags.name:
        if not len(rules) == len(flags.name) == len(set(flags.name)):
            raise InputError("give one --name for each --rule, and no name twice")
        rules = dict(zip(flags.name, rules, strict=True))
    options = flags.pick("steps", "seeds", "config", "overrides", "allow_import", "allow_idle")
    options |= {name: flags.optional_path(name) for name in ("save_traces", "save_agents")}
    return EvaluationRun(rules, flags.required("env"), **options)


def show(result: EvaluationResult, directory: Path) -> None:
    if is_leader():
        print(result)
    radar = f", {directory / workdir.RADAR}" * (directory / workdir.RADAR).exists()
    say(f"Saved {directory / workdir.RESULTS}{radar} and {directory / workdir.PLOT}")


def _run(flags: EvaluateFlags) -> None:
    with flags.hardware():
        if not flags.dry_run:
            directory, options = flags.path("workdir"), flags.pick(*RUN_OPTIONS)
            show(prepare(flags).complete(directory, **options), directory)
            return
        from disco._src.evaluation.dry_run import describe_batches  # --help need not wait for it.

        if (description := describe_batches(prepare(flags).comparison)) and is_leader():
            print(description)


main = Command(__doc__, EvaluateFlags, {"": EvaluateConfig, "agent.": AgentSettings}, _run)
