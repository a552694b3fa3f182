"""One rule in a tuning: its search space, the jobs of its trials, and its winner."""

import dataclasses
import itertools
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from disco._src.agents.agent import Agent
from disco._src.agents.idle import idle_settings
from disco._src.agents.settings import AgentSettings
from disco._src.core.errors import InputError, check_known
from disco._src.core.settings import flatten, merge
from disco._src.evaluation.comparison import EvaluationJob
from disco._src.evaluation.lifetimes.programs import ScoringSettings
from disco._src.migrations.rules import upgraded_search
from disco._src.rules.base import Rule
from disco._src.runs.config import load_config
from disco._src.runs.rule_file import StoredRule
from disco._src.search.tuning.search import Search, Trial
from disco._src.search.tuning.space import Dimension, parse_dimension


class Contender(NamedTuple):
    """A rule, with its jobs on the environments that it is to have one setting for."""

    name: str
    stored: StoredRule
    jobs: Sequence[EvaluationJob]
    changes: Mapping[str, Any]  # The user's, to its search space.

    def waiting(self, search: Search) -> dict[int, Trial]:
        """Its own values come first, but never one outside a range that the user gave."""
        space = search.space
        first, *rest = map(_settings, self.jobs)
        own = {k: first[k] for k in space if k in first and all(x[k] == first[k] for x in rest)}
        outside = (k for k in space if k not in own or space[k].position(own[k]) is None)
        return search.waiting(own, [key for key in outside if key in self.changes])

    def jobs_with(self, values: Mapping[str, Any], label: str) -> list[EvaluationJob]:
        """Raises an InputError if `values` do not go together."""
        jobs = []
        for job in self.jobs:
            tried = with_values(self._rule_of(job), values)
            Agent(job.env, tried.rule, tried.agent)
            jobs.append(job._replace(rule_name=label, rule=tried.rule, agent=tried.agent))
        return jobs

    def with_defaults(self, fixed: Mapping[str, Any]) -> dict[str, Any]:
        """A stored search's `fixed`, with the settings that its release did not have."""
        defaults = flatten(_defaults(self.stored)) | ScoringSettings.defaults()
        return {env: defaults | upgraded_search(its) for env, its in fixed.items()}

    def fixed(self) -> dict[str, Any]:
        return {
            job.env_name: _settings(job)
            | job.scoring.model_dump()
            | {"steps": job.steps, "kind": self.stored.kind, "rule_digest": job.rule_digest}
            | {"reference_scores": job.notes.get("reference_scores")}
            for job in self.jobs
        }

    def space(self, held: Collection[str]) -> dict[str, Dimension]:
        """The rule's own space without the keys that are `held`, and then with the changes."""
        rule = self.stored.rule
        declared = {**Rule.search_space(rule), **rule.search_space()}
        own = {key: x for key, x in declared.items() if key not in held}
        fields, space = known_keys(self.stored), {}
        for key, given in {**own, **self.changes}.items():
            if given is None:
                continue
            try:
                check_known("setting", [key], fields)
                space[key] = parse_dimension(given, "int" in str(fields[key].annotation))
                for value in space[key].extremes:
                    self._check(key, value)
            except InputError as error:
                raise InputError(f"{self.name} cannot search {key}={given}: {error}") from error
        if not space:
            raise InputError(f"{self.name} has nothing left to search; add a key with --space")
        return space

    def check_acts(self, space: Mapping[str, Dimension]) -> None:
        """Refuses a key that the user has put in `space`, if it acts at no other key's extreme."""
        for key in (key for key in self.changes if key in space):
            corners = [{k: x} for k in space if k != key for x in space[k].extremes]
            tried = [x | {key: value} for x in [{}, *corners] for value in space[key].extremes]
            if sentence := self._never_acts(key, tried):
                raise InputError(f"{self.name} cannot search {key}: {sentence}")

    def _never_acts(self, key: str, tried: Sequence[Mapping[str, Any]]) -> str | None:
        sentence = None
        for values, job in itertools.product(tried, self.jobs):
            try:
                stored = with_values(self._rule_of(job), values)
            except InputError:  # The values do not go together.
                continue
            if values[key] == flatten(_defaults(stored)).get(key):  # That is never called idle.
                continue
            if (sentence := idle_settings(job.env, stored.rule, stored.agent).get(key)) is None:
                break
        return sentence

    def _rule_of(self, job: EvaluationJob) -> StoredRule:
        return StoredRule(self.stored.kind, job.rule, job.params, job.agent)

    def _check(self, key: str, value: Any) -> None:
        """Only the value's own bounds. Whether it fits the others is for each trial to find."""
        try:
            with_values(self._rule_of(self.jobs[0]), {key: value})
        except InputError as error:
            if str(error).startswith(key) or key.startswith("rule."):
                raise


def known_keys(stored: StoredRule) -> dict[str, Any]:
    return AgentSettings.fields_by_key("agent.") | stored.rule.settings.fields_by_key("rule.")


def with_values(stored: StoredRule, values: Mapping[str, Any]) -> StoredRule:
    changes = load_config(values)
    return stored.updated(changes.get("rule", {}), changes.get("agent", {}))


def _defaults(stored: StoredRule) -> dict[str, Any]:
    return {"agent": AgentSettings.defaults(), "rule": stored.rule.settings.defaults()}


def _settings(job: EvaluationJob) -> dict[str, Any]:
    return flatten({"agent": job.agent.model_dump(), "rule": job.rule.settings.model_dump()})


def tuned_rule(stored: StoredRule, searches: Sequence[Search], per_env: bool) -> StoredRule:
    """`stored` with the best values of its searches, and a record of what it was tuned on."""
    best = [search.trials[search.best].values for search in searches]
    if per_env:
        own = {x.envs[0]: load_config(values) for x, values in zip(searches, best, strict=True)}
        stored = dataclasses.replace(stored, suites=merge(stored.suites, own))
    else:
        stored = with_values(stored, best[0])
    envs = [*stored.provenance.get("tuning_envs", ()), *(x for s in searches for x in s.envs)]
    return dataclasses.replace(
        stored, provenance={**stored.provenance, "tuning_envs": list(dict.fromkeys(envs))}
    )
