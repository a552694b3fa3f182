"""A discovery, an evolution of its rule, and a comparison with the actor-critic."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from disco._src.evaluation.evaluate import EvaluationResult, EvaluationRun
from disco._src.meta.run.discover import run_discovery
from disco._src.meta.run.discovery_run import DiscoveryRun
from disco._src.meta.run.specialize import specialization
from disco._src.runs import workdir
from disco._src.runs.directory import save_profile
from disco._src.runs.metrics_log import read_metrics
from disco._src.runs.rule_file import load_rule
from disco._src.runtime.progress import say


class LifetimeStage(NamedTuple):
    """An evolution on whole lifetimes, which goes on from the meta-gradient's rule."""

    lifetimes: Mapping[str, int]  # Their steps, by environment.
    budget: int  # Environment steps in all.
    agent: Mapping[str, Any]  # Changes to the rule's agent.


def discover_and_compare(
    run: DiscoveryRun,
    stage: LifetimeStage,
    directory: Path,
    steps: Mapping[str, int],
    seeds: int,
    profile: bool,
    **options: Any,
) -> EvaluationResult:
    """`steps` names the environments. Every part takes the `options`."""
    evolves = run.config.estimator == "meta_gradient" and run.rule.evolution_space() is not None
    parts = 2 + evolves
    say(f"1/{parts} Discovering a rule on {', '.join(run.envs)}, in --workdir={directory}")
    run_discovery(run, directory, more_follows=True, **options)
    rules = {
        "discovered": directory / workdir.RULE,
        "untrained": directory / workdir.UNTRAINED_RULE,
        "actor_critic": "actor_critic",
    }

    if evolves:
        say(f"2/{parts} Evolving it on whole lifetimes of {', '.join(stage.lifetimes)}")
        rules = {"evolved": _evolve(run, stage, directory, options), **rules}

    say(f"{parts}/{parts} Training fresh agents with it, on {', '.join(steps)}")
    evaluation = EvaluationRun(rules, list(steps), steps, seeds, allow_import=run.import_paths)
    result = evaluation.complete(directory, metrics=read_metrics(directory), **options)
    if profile:
        save_profile(directory, run.profile() | evaluation.profile())
    return result


def _evolve(
    run: DiscoveryRun, stage: LifetimeStage, directory: Path, options: Mapping[str, Any]
) -> Path:
    """The file of the rule that results."""
    start = load_rule(directory / workdir.RULE, run.import_paths).updated({}, stage.agent)
    envs, folder = {name: name for name in stage.lifetimes}, directory / workdir.EVOLUTION
    evolution = specialization(start, envs, stage.lifetimes, stage.budget, run.config.seed)
    assert evolution is not None
    run_discovery(evolution, folder, more_follows=True, **options)
    return folder / workdir.RULE
