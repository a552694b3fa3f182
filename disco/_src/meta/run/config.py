"""A discovery's config: its keys, and how a file, overrides and an initial rule combine."""

import json
import os
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import pydantic

from disco._src.agents.settings import AgentSettings
from disco._src.core.errors import InputError
from disco._src.core.imports import Trust
from disco._src.core.settings import (
    ONE_OR_MORE,
    Count,
    Idle,
    PositiveCount,
    Settings,
    Size,
    differences,
    flatten,
    merge,
    nested,
    split_values,
)
from disco._src.envs import suites
from disco._src.envs.suite_file import Game, Split
from disco._src.evaluation.lifetimes.programs import ScoringSettings
from disco._src.meta.run.own_agent import OwnAgent, own_agent
from disco._src.meta.settings import DiscoverySettings
from disco._src.migrations import runs as migrations
from disco._src.runs import objects, workdir
from disco._src.runs.config import (
    Config,
    Overrides,
    bundled_configs,
    find_config,
    load_config,
    rule_settings_for,
)
from disco._src.runs.rule_file import StoredRule
from disco._src.runs.run_record import read_starts
from disco._src.runtime import allocator
from disco._src.runtime.progress import say


def _split_names(names: Any) -> Any:
    """A shell strips the quotes that would make a list of names a Python literal."""
    if not isinstance(names, str):
        return names
    return split_values(names[1:-1] if names.startswith(("(", "[")) else names)


def _path_as_text(path: Any) -> Any:
    return os.fspath(path) if isinstance(path, os.PathLike) else path


EnvNames = Annotated[
    tuple[str, ...],
    pydantic.BeforeValidator(_split_names),
    pydantic.AfterValidator(lambda names: tuple(suites.expand(names))),
]

_VALIDATION_STEPS = 20_000

_FEW_META_STEPS = 30  # So few would not repay the slower compiling of a shared arena.


class ValidationSettings(Settings):
    """With a suite file, a limit that you do not set is None, which stands for the file's."""

    episodes: Size | None = ScoringSettings().episodes
    """Whole episodes that the final policy is scored on."""
    max_episode_steps: PositiveCount | None = ScoringSettings().max_episode_steps
    """Scoring ends an episode that lasts this long, and reports it as unfinished."""
    deterministic: bool | None = None
    """Scores the policy's mode in place of its draws. None leaves it to the suite file."""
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
    keep_checkpoints: bool = False
    """Keeps the checkpoint of every validation, to fork from, beside the newest two."""

    def steps_on(self, game: Game) -> int:
        return self.steps or game.steps or _VALIDATION_STEPS

    def scoring_on(self, game: Game) -> ScoringSettings:
        own = self.model_dump(include=set(ScoringSettings.model_fields), exclude_none=True)
        return ScoringSettings.from_dict(game.scoring | own)


class AveragingSettings(Settings):
    seeds: Size | None = None
    """Runs so many discoveries, from `seed` on, each in a folder seed_N. rule.npz is their mean.
    They need one start: init_rule, or a rule whose first weights are not random."""
    reset: Annotated[tuple[str, ...], ONE_OR_MORE] = ()
    """Coefficients of a controller that go back to their starting values in the mean."""
    tuned_on: EnvNames = ()
    """Environments that you looked at to choose these two settings. Results will mark them."""


class MetaTrainConfig(DiscoverySettings):
    seed: Count = 0
    """Decides the rule's first meta-parameters and every later draw."""
    envs: EnvNames = ("generated/train",)
    """The environments to discover on. A suite's name stands for all of its, and a suite file for
    its train split."""
    num_training_envs: Size | None = None
    """Discovers on only so many of `envs`, from the first. They share the whole population."""
    tuned_on: EnvNames = ()
    """Other environments that you looked at to choose these settings. Results will mark them."""
    init_rule: str | None = None
    """A rule to go on from: a name such as minidisco3, or a rule file. `rule` and `agent`
    then hold changes to its own."""
    fork: Annotated[str, pydantic.BeforeValidator(_path_as_text)] | None = None
    """A checkpoint to go on from, with its optimiser and its population: RUN/checkpoints/STEP, or
    RUN for its newest. Other settings may differ from that run's, if the shapes stay the same."""
    earlier_stage: dict[str, Any] = {}  # noqa: RUF012 (pydantic copies defaults)
    """Changes to this config for a discovery that runs first, in the folder earlier_stage. They
    must give meta_steps. This one goes on from its meta-parameters."""
    rule: dict[str, Any] = {}  # noqa: RUF012
    """The rule's hyperparameters. `rule.kind` is disco (default), broad, controller,
    disco_controller, lpg, lpo, group_objective, or the import path of a Rule or of a function
    under `loss_for`."""
    agent: AgentSettings = AgentSettings()
    evaluation_agent: dict[str, Any] = {}  # noqa: RUF012
    """Changes to `agent` for using the rule: in validation, and as the default in rule.npz."""
    validation: ValidationSettings = ValidationSettings()
    averaging: AveragingSettings = AveragingSettings()

    def _idle(self) -> Idle:
        is_single = self.averaging.seeds is None
        return [*super()._idle(), ("averaging.*", is_single, "averaging.seeds is not set")]


class LoadedConfig(NamedTuple):
    config: MetaTrainConfig
    init_rule: StoredRule | None
    envs: dict[str, Any]  # By name, what `as_env` takes. Suite files are opened here.
    validation_envs: dict[str, Any]
    flagged: set[str]  # The dotted keys that the flags gave.
    configured: set[str]  # Those that the config gave, unless it is one that a run stored.
    own_agent: OwnAgent | None


def load_discovery_config(
    source: Config,
    overrides: Overrides = None,
    allow_import: Trust = False,
    resumed: Path | None = None,
    stages_back: int = 0,
) -> LoadedConfig:
    """The order of settings is that of runs/config.py."""
    given = _with_rule_as_text(load_config(source))
    changes = _with_rule_as_text(load_config(None, overrides))
    # Now, since loading a rule or an environment may start JAX's threads.
    allocator.choose_arenas(shared=_has_many_meta_gradients(merge(given, changes)))
    start: Any = changes.get("init_rule", given.get("init_rule"))
    parent = None if start is None else objects.as_stored_rule(start, allow_import)
    bundled = isinstance(source, str | os.PathLike) and any(
        map(find_config(source)[0].samefile, bundled_configs().values())
    )
    kind = changes["rule"].get("kind")
    own = own_agent(kind or given["rule"].get("kind"), parent)
    if own and bundled and (kind or parent):  # The recipe's rule and agent were for another rule.
        given = {key: x for key, x in given.items() if not key.endswith("agent")} | {"rule": {}}
    if parent and changes.get("init_rule") not in (None, given.get("init_rule")):
        given["rule"] = _for_other_start(given["rule"], changes["rule"], parent, bundled)
    elif kind not in (None, given["rule"].get("kind") or "disco"):
        given["rule"] = rule_settings_for(kind, given["rule"])
    values = _of_stage(merge(given, changes), stages_back)
    is_stored = given.keys() >= DiscoverySettings.model_fields.keys()
    configured = set() if is_stored else _keys(given) | _keys(given.get("earlier_stage"))
    live = _take_live_envs(values)
    stated = dict(values)
    beneath: dict[str, Any] = own.general["agent"] if own else {}
    if parent is not None:
        is_path = isinstance(start, str | os.PathLike)
        values["init_rule"] = os.fspath(start) if is_path else f"<{parent.digest}>"
        if not (bundled and "agent" in given):  # A bundled recipe states its whole agent.
            beneath = _initial_agent(parent, values, resumed).model_dump()

    def opened(names: tuple[str, ...], split: Split) -> dict[str, Any]:
        return objects.named_envs({name: live.get(name, name) for name in names}, [split])

    config = MetaTrainConfig.from_dict(merge({"agent": beneath}, values))
    envs = opened(config.envs, "train")
    if own is not None:
        own = own.trained_on(envs)
        beneath = merge(own.general["agent"], own.in_training.get("agent", {}))
        values["rule"] = merge(own.in_training.get("rule", {}), values["rule"])
    beneath = merge(beneath, _suites_agent(envs, stated.get("agent", {})))
    config = MetaTrainConfig.from_dict(merge({"agent": beneath}, values))

    # A flag that names other environments sets aside how the config validates on its own.
    stated = (changes if "envs" in changes else stated).get("validation", {})
    whole = [x.name for x in objects.suites_of(envs.values()) if x.splits["validation"]]
    if (whole := [name for name in whole if name in config.envs]) and "envs" not in stated:
        config = config.updated({"validation": {"envs": whole}})
    validation_envs = opened(config.validation.envs, "validation")
    stated = changes["validation"] if "envs" in changes.get("validation", {}) else stated
    if objects.suites_of(validation_envs.values()):
        left_open = _left_to_suites(validation_envs, values.get("validation", {})) - stated.keys()
        config = config.updated({"validation": dict.fromkeys(left_open)})
        # A stored config states its whole agent, and has already had what follows.
        chosen = (changes if is_stored else values).get("agent", {})
        config = _with_agent_in_validation(config, chosen, validation_envs)
    objects.check_held_out(envs, validation_envs, "discovery")
    objects.check_held_out(validation_envs, envs, "validation")
    config, envs = _on_first_envs(config, envs)
    return LoadedConfig(config, parent, envs, validation_envs, _keys(changes), configured, own)


def _on_first_envs(
    config: MetaTrainConfig, envs: dict[str, Any]
) -> tuple[MetaTrainConfig, dict[str, Any]]:
    """With only `num_training_envs` environments, and only their shares and lifetimes."""
    if (count := config.num_training_envs) is None:
        return config, envs
    if count > len(envs):
        raise InputError(f"num_training_envs is {count}, and envs names only {len(envs)}")
    by_env = config.population.model_dump(include={"shares", "env_lifetimes"}, exclude_none=True)
    kept = {key: x[:count] for key, x in by_env.items() if len(x) == len(envs)}
    return config.updated({"population": kept}), dict(list(envs.items())[:count])


def _keys(values: Any, prefix: str = "") -> set[str]:
    if not isinstance(values, dict):
        return {prefix.rstrip(".")}
    return {key for name, x in values.items() for key in _keys(x, f"{prefix}{name}.")}


def _of_stage(values: dict[str, Any], stages_back: int) -> dict[str, Any]:
    for _ in range(stages_back):
        if "init_rule" in (stage := values.pop("earlier_stage")):
            raise InputError("init_rule starts the first stage, so set it outside earlier_stage")
        if "fork" in stage:
            raise InputError("a fork starts the last stage, so set it outside earlier_stage")
        if "averaging" in stage:
            raise InputError("averaging is of whole discoveries, so set it outside earlier_stage")
        if "meta_steps" not in stage:  # Or a run that is extended would change its first stage.
            raise InputError("it needs meta_steps of its own")
        values = merge(values, stage) | {"fork": None}
    try:
        json.dumps(values.get("earlier_stage"))
    except TypeError as error:
        raise InputError(f"in earlier_stage: give names, and not objects: {error}") from error
    return values


def _take_live_envs(values: dict[str, Any]) -> dict[str, Any]:
    """The environments that are given as objects, by the names that it leaves in their place."""
    live: dict[str, Any] = {}
    for group in (values, values.get("validation")):
        given_envs = group.get("envs") if isinstance(group, dict) else None
        if group and not isinstance(given_envs, str | float | int | None):
            group["envs"] = tuple(named := objects.env_names(given_envs))
            if any(live.setdefault(name, env) != env for name, env in named.items()):
                raise InputError("envs and validation.envs use one name for two environments")
    return live


def _suites_agent(envs: dict[str, Any], stated: dict[str, Any]) -> dict[str, Any]:
    """What suite files ask of the agent in `envs`, beyond what the user has `stated`."""
    asked: dict[str, Any] = {}
    decided = _keys(stated)
    for env in envs.values():
        for key, value in flatten(objects.game_of(env).agent).items():
            if key not in decided and asked.setdefault(key, value) != value:
                raise InputError(
                    f"a discovery has one agent for all its environments, and the suite gives "
                    f"them two values of agent.{key}; choose one with --config.agent.{key}"
                )
    return nested(asked)


def _left_to_suites(envs: dict[str, Any], stated: dict[str, Any]) -> set[str]:
    """The limits of validation that a suite file sets, or that are not `stated`."""
    games = list(map(objects.game_of, envs.values()))
    limits = "steps", "episodes", "max_episode_steps"
    return {x for x in limits if x not in stated or any(getattr(game, x) for game in games)}


def _with_agent_in_validation(
    config: MetaTrainConfig, chosen: dict[str, Any], envs: dict[str, Any]
) -> MetaTrainConfig:
    """Validation evaluates the rule's file, whose agent a suite beats. `chosen` keys beat both."""
    keys = _keys(chosen)
    ours = flatten(config.agent.model_dump())
    asked = (x for env in envs.values() for x in flatten(objects.game_of(env).agent).items())
    again = nested({key: ours[key] for key, x in asked if key in keys and ours[key] != x})
    return config.updated({"evaluation_agent": merge(again, config.evaluation_agent)})


def _has_many_meta_gradients(values: dict[str, Any]) -> bool:
    """In any stage. `values` are not yet checked."""
    steps = values.get("meta_steps")
    is_brief = isinstance(steps, int) and steps <= _FEW_META_STEPS
    if values.get("estimator") != "evolution" and not is_brief:
        return True
    if not isinstance(earlier := values.get("earlier_stage"), dict):
        return False
    return _has_many_meta_gradients(values | {"earlier_stage": None} | earlier)


def _with_rule_as_text(values: dict[str, Any]) -> dict[str, Any]:
    if not isinstance(rule := values.get("rule", {}), dict):
        rule = {"kind": rule}
    if not isinstance(rule.get("kind"), str | None):
        rule = objects.rule_config(rule["kind"]) | {k: x for k, x in rule.items() if k != "kind"}
    return values | {"rule": rule}


def _for_other_start(
    settings: dict[str, Any], flags: dict[str, Any], parent: StoredRule, is_bundled: bool
) -> dict[str, Any]:
    """A config's `rule`, where a flag has named the rule to go on from."""
    if is_bundled:  # Its `rule` only says how to make a new one.
        return {}
    own = {key: x for key, x in merge(settings, flags).items() if key != "kind"}
    try:
        if settings.get("kind") not in (None, parent.kind):
            raise InputError(f"it is a {parent.kind!r}")
        parent.updated(own, {})
    except InputError as error:
        raise InputError(
            f"the config's rule settings do not fit init_rule: {error}; "
            "take them out of the config, as init_rule brings its own"
        ) from error
    return settings


def _initial_agent(
    parent: StoredRule, values: dict[str, Any], resumed: Path | None
) -> AgentSettings:
    """The rule's own, unless the resumed run began with another, and must go on with that."""
    if resumed is None or not (resumed / workdir.CONFIG).is_file():
        return parent.agent
    versions = starts[0].versions if (starts := read_starts(resumed)) else {}
    stored = workdir.read_config(resumed / workdir.CONFIG)
    if (agent := migrations.agent_begun_with(versions, stored, values["init_rule"])) is None:
        return parent.agent
    there, here = (merge({"agent": x.model_dump()}, values)["agent"] for x in (agent, parent.agent))
    if isinstance(here, dict) and (changed := differences(there, here)):
        say(f"The run in {resumed} keeps the agent that it began with: {', '.join(changed)}")
    return agent
