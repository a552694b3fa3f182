"""Rule files: a rule, its parameters and its agent, in one .npz that needs no config."""

import dataclasses
import functools
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

import jax
import pydantic

from disco._src.agents.settings import AgentSettings
from disco._src.core.errors import InputError, check_known, unknown_name, warn
from disco._src.core.fingerprint import fingerprint, is_users
from disco._src.core.imports import Trust, check_trusted, is_import_path
from disco._src.core.paths import user_path
from disco._src.core.settings import Settings, merge
from disco._src.core.spaces import ActionSpace, box_of
from disco._src.core.trees import digest, named_leaves
from disco._src.core.types import Tree
from disco._src.envs.base import AnyEnvironment, action_space_of
from disco._src.envs.names import closest_name, same_environment
from disco._src.envs.suites import SUITES, expand, suite_of
from disco._src.migrations.rules import (
    FORMER_DIGESTS,
    recorded_digest,
    upgraded_rule,
    upgraded_suites,
)
from disco._src.rules import defaults
from disco._src.rules.base import Rule
from disco._src.rules.controller.rule import Controller
from disco._src.rules.functions import FunctionRule
from disco._src.rules.loading import make_rule, rule_type_of
from disco._src.rules.table import NAMED, Baseline, Published, Shipped
from disco._src.runs import published
from disco._src.storage import archives
from disco._src.storage.files import validated

FORMAT = "disco.rule"
FORMAT_VERSION = 4
_PARAMS = "params/"
_GROUPS = {*SUITES, "box"}
_UNDECLARED = defaults.Defaults(defaults.ACTOR_CRITIC.agent, {}, ())


@dataclasses.dataclass(frozen=True)
class StoredRule:
    """A rule with its meta-parameters and its default agent, ready to train agents."""

    kind: str  # What `make_rule` knows its class by.
    rule: Rule
    params: Tree
    agent: AgentSettings  # What `evaluate` trains with it by default.
    provenance: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # Any JSON.
    # By suite, by environment, or for "box" actions: changed settings, under "agent" and "rule".
    suites: Mapping[str, Mapping[Any, Any]] = dataclasses.field(default_factory=dict)
    # By the digest of meta-parameters, the one that they had in an earlier format.
    former_digests: Mapping[str, str] = dataclasses.field(default_factory=dict)

    @property
    def digest(self) -> str:
        """Names the meta-parameters in records. A change of format leaves it as it was."""
        return recorded_digest(self.params, self.former_digests)

    def for_env(self, name: str, env: AnyEnvironment | None = None) -> "StoredRule":
        """A copy with the settings that the rule has for this environment or its suite.

        Given the `env` itself, it has those for real-valued actions too, where they apply.
        """
        return self.for_actions(None if env is None else action_space_of(env), name)

    def for_actions(self, space: ActionSpace | None, name: str) -> "StoredRule":
        """As `for_env`, where only the environment's `name` and its actions are known."""
        changes = suite_changes(self.suites, name, space)
        settled = self.updated(changes.get("rule", {}), changes.get("agent", {}))
        return dataclasses.replace(settled, suites={})

    def updated(self, rule: Mapping[str, Any], agent: Mapping[str, Any]) -> "StoredRule":
        """A copy with some settings changed, on every suite. The parameters must still fit."""
        changed, params = self.rule, self.params
        if rule:
            check_rebuilds(self.kind, self.rule)
            changed = make_rule(self.kind, merge(self.rule.settings.model_dump(), rule))
            if isinstance(changed, Controller) and isinstance(self.rule, Controller):
                params = changed.adopted(self.rule, params)
            params = _fit_params(changed, named_leaves(params))
        suites = {
            name: merge(changes, {"rule": rule, "agent": agent})
            for name, changes in self.suites.items()
        }
        agent_settings = self.agent.updated(agent, "agent.")
        return dataclasses.replace(
            self, rule=changed, params=params, agent=agent_settings, suites=suites
        )

    def as_kind(self, kind: str, settings: Mapping[str, Any]) -> "StoredRule":
        """A copy with changed settings. A controller may gain a fresh meta-network this way."""
        if kind == self.kind:
            return self.updated(settings, {})
        if (self.kind, kind) != ("controller", "disco_controller"):
            raise InputError(f"rule.kind is {kind!r}, but init_rule is a {self.kind!r}")
        rule = make_rule(kind, merge(self.rule.settings.model_dump(), settings))
        params = rule.init_params(jax.random.key(0)) | self.params
        params = _fit_params(rule, named_leaves(params))
        return dataclasses.replace(self, kind=kind, rule=rule, params=params)

    def has_seen(self, env: str) -> Literal["training", "tuning"] | None:
        """How this environment shaped the rule, or a rule that it went on from."""
        return how_seen(self.provenance, env)


def how_seen(provenance: Mapping[str, Any], env: str) -> Literal["training", "tuning"] | None:
    trained, tuned = validated(_Provenance, provenance, "the provenance").envs()
    if any(same_environment(env, name) for name in expand(trained)):
        return "training"
    return "tuning" if any(same_environment(env, name) for name in expand(tuned)) else None


def suite_changes(
    suites: Mapping[str, Any], name: str, space: ActionSpace | None
) -> dict[str, Any]:
    """What a rule's `suites` hold for the environment `name`, whose actions may be known."""
    envs = [key for key in suites if key not in _GROUPS]
    if (own := closest_name(name, envs)) is None and envs and name not in SUITES:
        warn(f"this rule was tuned for each of {', '.join(envs)}, and is untuned on {name}")
    keys = space and box_of(space) and "box", suite_of(name), own
    return functools.reduce(merge, (suites.get(str(key), {}) for key in keys))


def declared_agent(rule_type: type[Rule]) -> defaults.Defaults | None:
    """What a class's `default_agent` stands for, with every setting of the agent."""
    declared, key = rule_type.default_agent, f"{rule_type.__name__}.default_agent"
    if declared is None:
        return None
    if isinstance(declared, AgentSettings):
        return defaults.Defaults(declared.model_dump(), {}, ())
    if isinstance(declared, Mapping):
        return defaults.Defaults(AgentSettings.from_dict(declared, f"{key}.").model_dump(), {}, ())
    if not isinstance(declared, str):
        raise InputError(f"{key} is a rule's name, AgentSettings or a dictionary of them")
    check_known(f"rule in {key}", [declared], NAMED)
    other = load_rule(declared)
    inherited = rule_type.inherited_settings() if issubclass(rule_type, FunctionRule) else ()
    suites = {
        name: {
            "agent": changes.get("agent", {}),
            "rule": {key: x for key, x in changes.get("rule", {}).items() if key in inherited},
        }
        for name, changes in other.suites.items()
    }
    tuned_on = tuple(other.provenance.get("tuning_envs", ()))
    return defaults.Defaults(other.agent.model_dump(), suites, tuned_on)


def check_rebuilds(kind: str, rule: Rule) -> None:
    """Refuses a rule that is more than its class and its settings, which are all that is stored."""
    if not is_users(type(rule)):
        return
    fresh = vars(make_rule(kind, rule.settings.model_dump()))
    for name, value in vars(rule).items():
        is_cached = isinstance(getattr(type(rule), name, None), functools.cached_property)
        if not is_cached and fingerprint(value) != fingerprint(fresh.get(name)):
            raise InputError(
                f"{type(rule).__name__}.{name} would be lost, since a run stores a rule as its "
                "class and its settings; make it a field of the rule's settings_type"
            )


class _Provenance(pydantic.BaseModel):
    """The keys of a provenance that are read. It may hold any others."""

    training_envs: list[str] = []
    validation_envs: list[str] = []
    tuning_envs: list[str] = []
    init_rule: "_Provenance | None" = None

    def envs(self) -> tuple[list[str], list[str]]:
        """Those that were trained on, and those that were only looked at."""
        trained, tuned = self.init_rule.envs() if self.init_rule else ([], [])
        return trained + self.training_envs, tuned + self.validation_envs + self.tuning_envs


class _Metadata(Settings):
    kind: str
    settings: dict[str, Any]
    agent: AgentSettings
    provenance: dict[str, Any]
    suites: dict[str, dict[Literal["agent", "rule"], dict[str, Any]]] = {}  # noqa: RUF012
    former_digests: dict[str, str] = {}  # noqa: RUF012


def save_rule(path: str | os.PathLike[str], stored: StoredRule) -> None:
    """Writes `stored` to `path` as a rule file, which `load_rule` opens with no config."""
    check_rebuilds(stored.kind, stored.rule)
    fields = {
        "kind": stored.kind,
        "settings": stored.rule.settings.model_dump(),
        "agent": stored.agent,
        "provenance": stored.provenance,
        "suites": stored.suites,
        "former_digests": stored.former_digests,
    }
    metadata = _Metadata.from_dict(fields)
    arrays = {_PARAMS + name: leaf for name, leaf in named_leaves(stored.params).items()}
    archives.write(Path(path), FORMAT, FORMAT_VERSION, metadata.model_dump(), arrays)


def load_rule(source: str | os.PathLike[str], allow_import: Trust = False) -> StoredRule:
    """Loads a rule with its meta-parameters.

    Args:
        source: A rule file; `minidisco3`; `minidisco2` or its `control2`; `minidisco` or its
            `control`; `disco103` (Oh et al. 2025) or the path of its weights; a baseline's name; or
            the import path of a function under `loss_for`, or of a Rule without meta-parameters.
        allow_import: Import the rule, network or optimiser that a file names: any, or these import
            paths.

    Returns:
        The rule, its `params`, and the `agent` that it trains by default.
    """
    name, path = os.fspath(source), user_path(source)
    match NAMED.get(name):
        case Published():
            return _read(published.fetch(), allow_import)
        case Baseline(defaults=own):
            return _plain(name, own)
        # A user's file may bear the name of a variant, such as control.
        case Shipped() as row if name == row.file.stem or not path.is_file():
            return _shipped(name, row)
    if path.is_file():
        return _read(path, allow_import)
    if is_import_path(name):
        return _plain(name, declared_agent(rule_type_of(name)) or _UNDECLARED)
    if path.is_dir():
        hint = f"; did you mean {path / 'rule.npz'}?" if (path / "rule.npz").is_file() else ""
        raise InputError(f"{name} is a directory, not a rule file{hint}")
    if path.suffix or len(path.parts) > 1:
        raise InputError(f"the rule file {name} does not exist")
    raise unknown_name("rule", name, NAMED)


def _plain(kind: str, own: defaults.Defaults) -> StoredRule:
    """A rule that needs no discovery."""
    rule = make_rule(kind)
    params = jax.eval_shape(rule.init_params, jax.random.key(0))
    if isinstance(rule, FunctionRule):
        params = rule.init_params(jax.random.key(0))
    elif jax.tree.leaves(params):
        raise InputError(f"{kind} has parameters: discover them, then give the rule file")
    provenance = {"tuning_envs": own.tuned_on} if own.tuned_on else {}
    return StoredRule(
        kind, rule, params, AgentSettings.from_dict(own.agent), provenance, own.suites
    )


def _shipped(name: str, row: Shipped) -> StoredRule:
    stored = _read(row.file, allow_import=False)
    stored = dataclasses.replace(stored, kind=row.kind or stored.kind).updated(row.settings, {})
    if row.is_untrained:
        params = stored.rule.init_params(jax.random.key(0))
        provenance = {"tuning_envs": stored.provenance["tuning_envs"]}
        stored = dataclasses.replace(stored, params=params, provenance=provenance)
    former = {digest(stored.params): FORMER_DIGESTS[name]} if name in FORMER_DIGESTS else {}
    return dataclasses.replace(stored, suites=row.suites, former_digests=former)


def _read(path: Path, allow_import: Trust) -> StoredRule:
    arrays = archives.read_arrays(path)
    if "metadata" not in arrays and published.is_published_layout(arrays):
        metadata, arrays = published.METADATA, published.rename(arrays)
    else:
        metadata = archives.take_metadata(path, arrays, FORMAT, FORMAT_VERSION)
        arrays = {name.removeprefix(_PARAMS): array for name, array in arrays.items()}
    try:
        checked = _Metadata.from_dict(metadata)
        by_suite = [checked.agent.updated(its.get("agent", {})) for its in checked.suites.values()]
        paths = [path for agent in (checked.agent, *by_suite) for path in agent.import_paths]
        check_trusted([checked.kind, *paths], allow_import)
        kind, settings, kept = upgraded_rule(checked.kind, checked.settings, arrays)
        rule = make_rule(kind, settings)
        params = _fit_params(rule, kept)
        validated(_Provenance, checked.provenance, "its provenance")
    except InputError as error:
        raise InputError(f"cannot use the rule file {path}: {error}") from error
    stored = StoredRule(kind, rule, params, checked.agent, checked.provenance, checked.suites)
    if len(kept) == len(arrays):
        return dataclasses.replace(stored, former_digests=checked.former_digests)
    whole = digest([arrays[name] for name in sorted(arrays)])
    suites = upgraded_suites(checked.suites)
    return dataclasses.replace(stored, suites=suites, former_digests={digest(params): whole})


def _fit_params(rule: Rule, arrays: Mapping[str, Any]) -> Tree:
    return archives.fit_params(jax.eval_shape(rule.init_params, jax.random.key(0)), arrays, "rule")
