"""A discovery, an evolution of its rule, and a comparison with PPO."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from disco._src.evaluation.evaluate import EvaluationResult, EvaluationRun
from disco._src.meta.run.discover import run_discovery
from disco._src.meta.run.discovery_run import DiscoveryRun
from disco._src.runs import workdir
from disco._src.runs.config import Overrides, load_config
from disco._src.runs.directory import save_profile
from disco._src.runs.metrics_log import read_metrics
from disco._src.runs.rule_file import load_rule
from disco._src.runtime.devices import is_leader
from disco._src.runtime.progress import say


def discover_and_compare(
    run: DiscoveryRun,
    evolution: Overrides,
    directory: Path,
    steps: Mapping[str, int],
    seeds: int,
    profile: bool,
    **options: Any,
) -> EvaluationResult:
    """`evolution` has changes to the last stage of configs/laptop.py, and `steps` names the
    environments. Every part takes the `options`.
    """
    evolves = run.config.estimator == "meta_gradient" and run.rule.evolution_space() is not None
    parts = 2 + evolves
    say(f"1/{parts} Discovering a rule on {', '.join(run.envs)}, in --workdir={directory}")
    run_discovery(run, directory, more_follows=True, **options)
    stages = {run.config.estimator.replace("meta_gradient", "meta-gradients"): directory}
    rules: dict[str, str | Path] = {"discovered": directory / workdir.RULE}

    if evolves:
        later = evolution_after(run, evolution, directory / workdir.RULE)
        say(f"2/{parts} Evolving it on whole lifetimes of {', '.join(later.envs)}")
        stages["evolution"] = directory / workdir.EVOLUTION
        run_discovery(later, stages["evolution"], more_follows=True, **options)
        rules = {"evolved": stages["evolution"] / workdir.RULE}

    rules |= {"ppo": "ppo", "untrained": directory / workdir.UNTRAINED_RULE}
    say(f"{parts}/{parts} Training fresh agents with it, on {', '.join(steps)}")
    evaluation = EvaluationRun(rules, list(steps), steps, seeds, allow_import=run.import_paths)
    result = evaluation.complete(directory, draws=False, **options)
    if is_leader():
        from disco._src.evaluation.summary.quickstart import save_picture  # It needs matplotlib.

        metrics = {name: read_metrics(folder) for name, folder in stages.items()}
        save_picture(directory / workdir.PLOT, metrics, result.records)
    if profile:
        save_profile(directory, run.profile() | evaluation.profile())
    return result


def evolution_after(run: DiscoveryRun, changes: Overrides, start: Path) -> DiscoveryRun:
    """It goes on from the rule and the agent in `start`, and is validated as `run` was."""
    config = load_config("laptop", changes)
    for key in ("earlier_stage", "rule", "agent", "evaluation_agent"):
        config.pop(key, None)
    space = run.rule.evolution_space()
    assert space is not None
    config["trained"], config["evolution"]["deviation"] = space
    config["validation"] |= run.config.validation.model_dump(exclude={"every"})
    config |= {"seed": run.config.seed, "init_rule": load_rule(start, run.import_paths)}
    return DiscoveryRun(config | {"tuned_on": run.config.tuned_on})
