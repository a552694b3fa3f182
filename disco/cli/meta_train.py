"""Discovers an update rule: trains a population of agents with it, and follows its meta-gradient.

  python -m experiments.meta_train --config=configs/quickstart.py --workdir=runs/first
  python -m experiments.meta_train --config=configs/smoke.py --config.seed=1 --workdir=runs/try

Writes rule.npz, untrained_rule.npz, config.json and metrics.jsonl. To see how good the rule is,
give rule.npz to experiments.evaluate.
"""

import sys
import time
from pathlib import Path
from typing import Annotated, Any

import jax
import numpy as np
import pydantic
from absl import flags

from disco.agent import AgentSettings
from disco.cli.command import Command, Overrides, required
from disco.cli.config import bundled_configs, load_config
from disco.cli.progress import progress_bar, say
from disco.envs.loading import make_env, split_names
from disco.evaluation.evaluator import Evaluator, ScoringSettings
from disco.meta.discovery import Discovery
from disco.meta.metrics import Metrics
from disco.meta.settings import DiscoverySettings
from disco.rules.disco.settings import DiscoSettings
from disco.rules.loading import make_rule
from disco.settings import Count, PositiveCount, Settings, Size
from disco.storage import workdir
from disco.storage.rule_file import StoredRule, save_rule
from disco.types import Tree

# A shell strips the quotes that would make a list of names a Python literal.
EnvNames = Annotated[
    tuple[str, ...],
    pydantic.BeforeValidator(lambda names: split_names(names) if isinstance(names, str) else names),
]


class ValidationSettings(ScoringSettings):
    envs: EnvNames = ("generated/validation",)
    """Where fresh agents are trained to score the rule as it stands. () turns validation off."""
    every: PositiveCount = 100
    """Meta-steps between validations. The first and the last step have one too."""
    steps: PositiveCount = 20_000
    """Environment steps that each of those agents trains for."""
    seeds: Size = 1
    """Agents for each validation task."""


class MetaTrainConfig(DiscoverySettings):
    seed: Count = 0
    """Decides the rule's first weights and every later draw."""
    envs: EnvNames = ("generated/train",)
    """The environments to discover on."""
    rule: dict[str, Any] = {}  # noqa: RUF012 (pydantic copies defaults)
    """The rule's settings. Its key `kind` is "disco" by default, or the import path of a Rule."""
    agent: AgentSettings = AgentSettings()
    evaluation_agent: dict[str, Any] = {}  # noqa: RUF012
    """Changes to `agent` for using the rule: in validation, and as the default in rule.npz."""
    validation: ValidationSettings = ValidationSettings()


class Run:
    """A discovery whose config has been checked in full, before anything is written."""

    def __init__(self, config: MetaTrainConfig):
        rule_settings = dict(config.rule)
        self._kind = str(rule_settings.pop("kind", "disco"))
        self._rule = rule = make_rule(self._kind, rule_settings)
        self._config = config.updated({"rule": {"kind": self._kind, **rule.settings.model_dump()}})
        self._agent = config.agent.updated(config.evaluation_agent, "evaluation_agent.")
        envs = {name: make_env(name) for name in config.envs}
        self.discovery = Discovery(rule, envs, config.agent, config)
        self._validators = {
            name: Evaluator(make_env(name), rule, self._agent, config.validation)
            for name in config.validation.envs
        }

    def train(self, directory: Path) -> None:
        config, started = self._config, time.monotonic()
        state = self.discovery.init(jax.random.key(config.seed))
        say("Compiling. The first time can take a minute or two.")
        self.discovery.compile(state)
        step, params = 0, jax.device_get(state.rule_params)
        scores = self._validate(params, step)

        workdir.start_discovery(directory, config.model_dump())
        self._save(directory / workdir.UNTRAINED_RULE, params, step)
        workdir.append_metrics(
            directory, {"step": 0, "seconds": time.monotonic() - started, **scores}
        )
        warned: set[str] = set()
        try:
            with progress_bar(config.meta_steps, "Discovering") as bar:
                while step < config.meta_steps:
                    state, metrics = self.discovery.step(state)
                    step, params = step + 1, jax.device_get(state.rule_params)
                    for name in set(metrics["non_finite_envs"]) - warned:
                        say(f"warning: an agent in {name} turned non-finite, and was reborn")
                        warned.add(name)
                    if step % config.validation.every == 0 or step == config.meta_steps:
                        self._save(directory / workdir.RULE, params, step)
                        metrics |= self._validate(params, step)
                    seconds = time.monotonic() - started
                    workdir.append_metrics(directory, {"step": step, "seconds": seconds, **metrics})
                    bar.set_postfix_str(f"meta-step {step}/{config.meta_steps}", refresh=False)
                    bar.update()
        finally:
            self._save(directory / workdir.RULE, params, step)  # On Ctrl-C too.
        say(f"The rule is in {directory / workdir.RULE}")

    def _validate(self, params: Tree, step: int) -> Metrics:
        """Scores whole lifetimes of fresh agents. The seeds are the same at every step."""
        settings, metrics = self._config.validation, {}
        for name, evaluator in self._validators.items():
            results = evaluator.run(params, range(settings.seeds), settings.steps)
            normalized = [r.normalized_score for r in results if r.normalized_score is not None]
            score = float(np.mean(normalized or [result.score for result in results]))
            metrics[f"validation_score/{name}"] = score
            for family in results[0].family_scores:
                scores = [r.family_scores[family] for r in results if family in r.family_scores]
                metrics[f"validation_family_score/{name}/{family}"] = float(np.mean(scores))
            scale = " (0 is random, 1 is optimal)" if normalized else ""
            say(f"meta-step {step:>5}: fresh agents score {score:5.2f} on {name}{scale}")
        return metrics

    def _save(self, path: Path, params: Tree, step: int) -> None:
        provenance = {
            "meta_steps": step,
            "seed": self._config.seed,
            "training_envs": self._config.envs,
            "validation_envs": self._config.validation.envs,
        }
        save_rule(path, StoredRule(self._kind, self._rule, params, self._agent, provenance))


def define_flags(values: flags.FlagValues) -> None:
    text = (
        "A Python file with get_config(), the config.json of an earlier run, or one of: "
        f"{', '.join(bundled_configs())}."
    )
    flags.DEFINE_string("config", "quickstart", text, values)


def _run(values: flags.FlagValues, overrides: Overrides) -> None:
    directory = required(values, "workdir")
    run = Run(MetaTrainConfig.from_dict(load_config(values.config, overrides)))
    run.train(workdir.prepare(directory, workdir.DISCOVERY_FILES, values.overwrite))


CONFIG_TYPES: dict[str, type[Settings]] = {"": MetaTrainConfig, "rule.": DiscoSettings}
main = Command(__doc__, define_flags, CONFIG_TYPES, _run)

if __name__ == "__main__":
    sys.exit(main())
