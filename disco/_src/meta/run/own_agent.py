"""A discovery of a rule that declares its agent trains that agent, and its file keeps it."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

from disco._src.core.imports import is_import_path
from disco._src.core.settings import flatten, merge, nested
from disco._src.envs.base import action_space_of
from disco._src.rules.loading import make_rule, rule_type_of
from disco._src.runs.objects import as_env
from disco._src.runs.rule_file import StoredRule, declared_agent, suite_changes


class OwnAgent(NamedTuple):
    """Settings are nested dictionaries, under "agent" and "rule"."""

    general: dict[str, Any]
    suites: Mapping[str, Any]  # As a StoredRule has them.
    tuned_on: tuple[str, ...] = ()
    in_training: Mapping[str, Any] = {}  # The suites' changes for the training environments.

    def trained_on(self, envs: Mapping[str, Any]) -> "OwnAgent":
        """A discovery has one agent, so changes count only if they are the same for all `envs`."""
        if not self.suites:
            return self
        spaces = {name: action_space_of(as_env(env)) for name, env in envs.items()}
        each = [suite_changes(self.suites, name, space) for name, space in spaces.items()]
        return self._replace(in_training=each[0]) if each and each == each[:1] * len(each) else self

    def kept_in(self, stored: StoredRule) -> StoredRule:
        """`stored` with the rule's settings for every suite, and what the run changed over them."""
        used = flatten(_settings(stored))
        unchanged = flatten(merge(self.general, self.in_training))
        chosen = nested({key: x for key, x in used.items() if x != unchanged.get(key)})
        general = merge(self.general, chosen)
        tuned_on = dict.fromkeys([*self.tuned_on, *stored.provenance["tuning_envs"]])
        return dataclasses.replace(
            stored,
            rule=make_rule(stored.kind, general["rule"]),
            agent=stored.agent.from_dict(general["agent"]),
            suites={name: merge(changes, chosen) for name, changes in self.suites.items()},
            provenance={**stored.provenance, "tuning_envs": tuple(tuned_on)},
        )


def own_agent(kind: Any, parent: StoredRule | None) -> OwnAgent | None:
    """None unless the rule of that `kind`, or the `parent` to go on from, declares its agent."""
    if parent is not None:
        is_declared = parent.rule.default_agent is not None
        return OwnAgent(_settings(parent), parent.suites) if is_declared else None
    if not (isinstance(kind, str) and is_import_path(kind)):
        return None
    rule_type = rule_type_of(kind)
    if (declared := declared_agent(rule_type)) is None:
        return None
    general = {"agent": declared.agent, "rule": rule_type.settings_type.defaults()}
    return OwnAgent(general, declared.suites, declared.tuned_on)


def _settings(stored: StoredRule) -> dict[str, Any]:
    return {"agent": stored.agent.model_dump(), "rule": stored.rule.settings.model_dump()}
