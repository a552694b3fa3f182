"""A discovery's config: its keys, and how a file, overrides and an initial rule combine."""

import json
import os
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import pydantic

from disco._src.agents.settings import AgentSettings
from disco._src.core.errors import InputError, warn
from disco._src.core.imports import Trust
from disco._src.core.settings import (
    Count,
    PositiveCount,
    Settings,
    Size,
    differences,
    merge,
    split_values,
)
from disco._src.core.trees import digest
from disco._src.envs import suites
from disco._src.evaluation.evaluator import ScoringSettings
from disco._src.meta.settings import DiscoverySettings
from disco._src.runs import objects
from disco._src.runs.config import Config, Overrides, bundled_configs, find_config, load_config
from disco._src.runtime import allocator
from disco._src.storage import workdir
from disco._src.storage.rule_file import StoredRule
from disco._src.storage.suite_file import Game, Split


def _split_names(names: Any) -> Any:
    """A shell strips the quotes that would make a list of names a Python literal."""
    if not isinstance(names, str):
        return names
    return split_values(names[1:-1] if names.startswith(("(", "[")) else names)


EnvNames = Annotated[
    tuple[str, ...],
    pydantic.BeforeValidator(_split_names),
    pydantic.AfterValidator(lambda names: tuple(suites.expand(names))),
]

_VALIDATION_STEPS = 20_000


class ValidationSettings(Settings):
    """With a suite file, a limit that you do not set is None, which stands for the file's."""

    episodes: Size | None = ScoringSettings().episodes
    """Whole episodes that the final policy is scored on."""
    max_episode_steps: PositiveCount | None = ScoringSettings().max_episode_steps
    """Scoring ends an episode that lasts this long, and reports it as unfinished."""
    envs: EnvNames = ("generated/validation",)
    """Where fresh agents are trained to score the rule as it stands. () turns validation off. A
    suite file stands for its validation split, and is the default if `envs` names it."""
    every: PositiveCount = 100
    """Meta-steps between validations. The first and the last step have one too."""
    steps: PositiveCount | None = _VALIDATION_STEPS
    """Environment steps that each of those agents trains for. None takes the suite file's, and is
    the default with one. So too for the two limits of scoring."""
    seeds: Size = 1
    """Agents for each validation task."""

    def steps_on(self, game: Game) -> int:
        return self.steps or game.steps or _VALIDATION_STEPS

    def scoring_on(self, game: Game) -> ScoringSettings:
        own = self.model_dump(include=set(ScoringSettings.model_fields), exclude_none=True)
        return ScoringSettings(**game.scoring | own)


class MetaTrainConfig(DiscoverySettings):
    seed: Count = 0
    """Decides the rule's first meta-parameters and every later draw."""
    envs: EnvNames = ("generated/train",)
    """The environments to discover on. A suite's name stands for all of its, and a suite file for
    its train split."""
    tuned_on: EnvNames = ()
    """Other environments that you looked at to choose these settings. Results will mark them."""
    init_rule: str | None = None
    """A rule to go on from: minidisco2, minidisco, disco103, or a rule file. `rule` and `agent`
    then hold changes to its own."""
    earlier_stage: dict[str, Any] = {}  # noqa: RUF012 (pydantic copies defaults)
    """Changes to this config for a discovery that runs first, in the folder earlier_stage. They
    must give meta_steps. This one goes on from its meta-parameters."""
    rule: dict[str, Any] = {}  # noqa: RUF012
    """The rule's hyperparameters. `rule.kind` is disco (default), controller, lpg, lpo,
    group_objective or an import path."""
    agent: AgentSettings = AgentSettings()
    evaluation_agent: dict[str, Any] = {}  # noqa: RUF012
    """Changes to `agent` for using the rule: in validation, and as the default in rule.npz."""
    validation: ValidationSettings = ValidationSettings()


class LoadedConfig(NamedTuple):
    config: MetaTrainConfig
    init_rule: StoredRule | None
    envs: dict[str, Any]  # By name, what `as_env` takes. Suite files are opened here.
    validation_envs: dict[str, Any]


def load_discovery_config(
    source: Config,
    overrides: Overrides = None,
    allow_import: Trust = False,
    resumed: Path | None = None,
    stages_back: int = 0,
) -> LoadedConfig:
    """`overrides` beat the config's values, which beat those of its `init_rule`."""
    given, changes = _with_rule_as_text(load_config(source)), load_config(None, overrides)
    changes, own = _with_rule_as_text(changes), given.get("rule", {})
    # Now, since loading a rule or an environment may start JAX's threads.
    allocator.choose_arenas(shared=_has_meta_gradient(merge(given, changes)))
    start: Any = changes.get("init_rule", given.get("init_rule"))
    parent = None if start is None else objects.as_stored_rule(start, allow_import)
    bundled = isinstance(source, str | os.PathLike) and any(
        map(find_config(source)[0].samefile, bundled_configs().values())
    )
    if changes.get("rule", {}).get("kind") not in (None, own.get("kind") or "disco"):
        given["rule"] = {}  # Those settings were meant for another kind of rule.
    elif parent and changes.get("init_rule") not in (None, given.get("init_rule")):
        given["rule"] = {} if bundled else _if_they_fit(own, parent)
    values = merge(given, changes)
    for _ in range(stages_back):
        if "init_rule" in (stage := values.pop("earlier_stage")):
            raise InputError("init_rule starts the first stage, so set it outside earlier_stage")
        if "meta_steps" not in stage:  # Or a run that is extended would change its first stage.
            raise InputError("it needs meta_steps of its own")
        values = merge(values, stage)
    try:
        json.dumps(values.get("earlier_stage"))
    except TypeError as error:
        raise InputError(f"in earlier_stage: give names, and not objects: {error}") from error

    live: dict[str, Any] = {}
    for group in (values, values.get("validation")):
        given_envs = group.get("envs") if isinstance(group, dict) else None
        if group and not isinstance(given_envs, str | float | int | None):
            group["envs"] = tuple(named := objects.env_names(given_envs))
            if any(live.setdefault(name, env) != env for name, env in named.items()):
                raise InputError("envs and validation.envs use one name for two environments")
    if parent is not None:
        is_path = isinstance(start, str | os.PathLike)
        values["init_rule"] = os.fspath(start) if is_path else f"<{digest(parent.params)}>"
        if not (bundled and "agent" in given):  # A bundled recipe states its whole agent.
            agent = _initial_agent(parent, values, resumed)
            values = merge({"agent": agent.model_dump()}, values)
    config = MetaTrainConfig.from_dict(values)

    def opened(names: tuple[str, ...], split: Split) -> dict[str, Any]:
        return objects.named_envs({name: live.get(name, name) for name in names}, [split])

    # What the flags leave open, a suite file that they name decides, and not the config under them.
    envs = opened(config.envs, "train")
    stated = (changes if "envs" in changes else values).get("validation", {})
    whole = [x.name for x in objects.suites_of(envs.values()) if x.splits["validation"]]
    if (whole := [name for name in whole if name in config.envs]) and "envs" not in stated:
        config = config.updated({"validation": {"envs": whole}})
    validation_envs = opened(config.validation.envs, "validation")
    stated = changes["validation"] if "envs" in changes.get("validation", {}) else stated
    if objects.suites_of(validation_envs.values()):
        left_open = {"steps", *ScoringSettings.model_fields} - stated.keys()
        config = config.updated({"validation": dict.fromkeys(left_open)})
    for suite in objects.suites_of([*envs.values(), *validation_envs.values()]):
        suite.check_held_out(envs, "discovery")
        suite.check_held_out(validation_envs, "validation")
    return LoadedConfig(config, parent, envs, validation_envs)


def _has_meta_gradient(values: dict[str, Any]) -> bool:
    """In any stage. `values` are not yet checked."""
    if values.get("estimator") != "evolution":
        return True
    earlier = values.get("earlier_stage")
    return isinstance(earlier, dict) and _has_meta_gradient({"estimator": "evolution"} | earlier)


def _with_rule_as_text(values: dict[str, Any]) -> dict[str, Any]:
    if not isinstance(rule := values.get("rule", {}), dict):
        rule = {"kind": rule}
    if not isinstance(rule.get("kind"), str | None):
        rule = objects.rule_config(rule["kind"]) | {k: x for k, x in rule.items() if k != "kind"}
    return values | {"rule": rule}


def _if_they_fit(settings: dict[str, Any], parent: StoredRule) -> dict[str, Any]:
    try:
        if settings.get("kind") not in (None, parent.kind):
            raise InputError(f"it is a {parent.kind!r}")
        parent.updated({key: x for key, x in settings.items() if key != "kind"}, {})
    except InputError as error:
        keys = ", ".join(f"rule.{key}" for key in settings)
        warn(f"the config's {keys} are left out, as together they do not fit init_rule: {error}")
        return {}
    return settings


def _initial_agent(
    parent: StoredRule, values: dict[str, Any], resumed: Path | None
) -> AgentSettings:
    """The rule's own. A run that 0.1.0 began had another, and must go on with that."""
    if resumed is None or not (resumed / workdir.CONFIG).is_file():
        return parent.agent
    earlier = workdir.read_config(resumed / workdir.CONFIG)
    agent = AgentSettings.from_dict(earlier.get("agent", {}), "agent.")
    if agent.import_paths or earlier.get("init_rule") != values["init_rule"]:
        return parent.agent
    there, here = (merge({"agent": x.model_dump()}, values)["agent"] for x in (agent, parent.agent))
    if isinstance(here, dict) and (changed := differences(there, here)):
        warn(f"the run in {resumed} keeps the agent that it began with: {', '.join(changed)}")
    return agent
