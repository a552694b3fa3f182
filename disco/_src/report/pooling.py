"""Decides which runs' records are of one method, and which of one environment.

A name proves neither. Records pool unless something shows that they differ, and the order in which
the runs were given decides nothing. Discoveries that differ only in their seed are one method too.
"""

import collections
import dataclasses
import json
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from disco._src.core.identity import code_of, is_exact, same
from disco._src.core.imports import is_import_path
from disco._src.core.settings import flatten
from disco._src.core.trees import digest
from disco._src.evaluation.comparison import Record
from disco._src.evaluation.lifetimes.programs import ScoringSettings
from disco._src.evaluation.results import origin_of
from disco._src.evaluation.summary.differences import ByEnv
from disco._src.evaluation.summary.scores import Records, group_by
from disco._src.evaluation.summary.standings import unequal_steps
from disco._src.migrations.records import game_played, provenance_by_digest
from disco._src.migrations.settings import naming_settings
from disco._src.report.conditions import asked_records, differing_parts
from disco._src.report.runs import Run
from disco._src.rules.table import BASELINES
from disco._src.runs import rule_file, workdir

# What is known of some records, by its kind and by what it is about.
Facts = dict[tuple[str, Hashable], Any]

_MAX_LISTED = 4
_DIGEST_SHOWN = 8
_IDENTITY = "what they compute"
_CODE = "their code"
_FILE = "the files that hold their code"
_OUTCOME = "what one seed scored"


class Pool(NamedTuple):
    # Each with its `run`, its `method`, and an `env` that means one thing. Where a method stands
    # for a recipe of discovery, and not for one rule, its records have a `discovery_seed`.
    records: list[Record]
    remarks: list[str]  # Sentences on all that was kept apart, or counted once.


@dataclasses.dataclass
class _Source:
    """Records of one run that go by one name, and agree with each other."""

    name: str
    design: Hashable  # Sources of different designs never pool.
    run: str
    facts: Facts = dataclasses.field(default_factory=dict)
    records: list[Record] = dataclasses.field(default_factory=list)


def pool(runs: Sequence[Run]) -> Pool:
    """Every evaluation record once. Where a name stands for several things, a run's is added."""
    runs, remarks = _as_asked(sorted(runs, key=lambda run: run.name))
    files = {run.name: _files(run) for run in runs}
    records = [{**record, "run": run.name} for run in runs for record in run.records]
    remarks += [
        f"{name} was edited between the starts of {run}, whose records may mix its versions."
        for run, digests in files.items()
        for name, versions in digests.items()
        if len(versions) > 1 and not all(x.get("identity") for x in records if x["run"] == run)
    ]

    env_facts = [_env_facts(record, files[record["run"]]) for record in records]
    sources = _sources(records, "env", [None] * len(records), env_facts)
    remarks += _name(sources, "env_label", "environments")

    of_rules = {run.name: _files_of_rules(run) for run in runs}
    facts = [_method_facts(x, of_rules[x["run"]].get(x["rule"], {})) for x in records]
    remarks += _name(_sources(records, "rule", map(_design, records), facts), "method", "methods")

    pooled: dict[tuple[str, str, int], Record] = {}
    repeated = collections.Counter[tuple[str, str]]()
    for record in records:
        record["env"] = record.pop("env_label")
        first = pooled.setdefault((record["method"], record["env"], record["seed"]), record)
        if first is not record:
            repeated[record["run"], first["run"]] += 1
    remarks += [
        f"{count:,} of the records in {run} repeat those in {first}, and count once."
        for (run, first), count in repeated.items()
    ]
    _join_conditions(records)
    remarks += _join_discoveries(runs, records, facts)
    return Pool(list(pooled.values()), remarks)


def _as_asked(runs: Sequence[Run]) -> tuple[list[Run], list[str]]:
    """Each study with only the records that it asks for, and sentences on those left out."""
    several = sum(run.study is not None for run in runs) > 1
    kept, remarks = [], []
    for run in runs:
        records = run.records if run.study is None else asked_records(run.study, run.records)
        if left_out := len(run.records) - len(records):
            remarks.append(
                f"{left_out:,} of the records in {run.name} are left out: the study's last command "
                "does not ask for them, or their rule is not yet scored on every environment."
            )
        if several:  # Their points may have the same names.
            named = (
                x | {"rule": f"{run.name}/{x['rule']}"} for x in records if "study_condition" in x
            )
            records = [*named, *(x for x in records if "study_condition" not in x)]
        kept.append(dataclasses.replace(run, records=records))
    return kept, remarks


def _join_conditions(records: Sequence[Record]) -> None:
    """A study has checked that the points of each condition differ only in their seed."""
    runs = collections.defaultdict(set)
    for record in records:
        runs[record.get("study_condition", record["method"])].add(record["run"])
    for record in (x for x in records if "study_condition" in x):
        label = record["study_condition"]
        record["method"] = label if len(runs[label]) == 1 else f"{label} ({record['run']})"


def _join_discoveries(
    runs: Sequence[Run], records: Sequence[Record], facts: Sequence[Facts]
) -> list[str]:
    """Makes one method of the rules of one recipe that were evaluated alike. Returns sentences."""
    earlier = _earlier_origins(runs, records)
    rules: dict[str, _Source] = {}
    for record, its in zip(records, facts, strict=True):
        origin = record.get("discovery") or earlier.get(record["rule_digest"])
        if origin and "study_condition" not in record:
            record["discovery"] = origin
            design = origin["recipe"], len(origin["seeds"]), _design(record)[1]
            rule = rules.setdefault(record["method"], _Source(record["method"], design, ""))
            rule.facts |= {key: x for key, x in its.items() if key[0] != _OUTCOME}
            rule.facts |= {("their seeds", seed): rule.name for seed in origin["seeds"]}
            rule.records.append(record)
    for rule in rules.values():
        rule.design = rule.design, frozenset(x["env"] for x in rule.records)

    taken = {record["method"] for record in records}
    remarks = []
    for group in (x for x in _groups(list(rules.values()))[0] if len(x) > 1):
        names = [rule.name for rule in group]
        start, _, end = differing_parts(names)
        label = f"{start}*{end}"
        taken.add(label := " + ".join(names) if label == "*" or label in taken else label)
        for record in (x for rule in group for x in rule.records):
            record["method"] = label
            record["discovery_seed"] = str(record["discovery"]["seeds"][0])
        remarks.append(
            f"{label} is one method: {len(group)} discoveries that differ only in their seed."
        )
    return remarks


def _earlier_origins(runs: Sequence[Run], records: Sequence[Record]) -> dict[str, Any]:
    """By `rule_digest`, for records that do not name theirs. It takes their discoveries' runs."""
    discoveries = [run for run in runs if run.config and (run.path / workdir.RULE).is_file()]
    unnamed = {x["rule_digest"] for x in records if "discovery" not in x} - {"", digest({})}
    found: dict[str, Any] = {}
    for run in discoveries if unnamed and len(discoveries) > 1 else ():
        file = run.path / workdir.RULE
        found |= provenance_by_digest(file, rule_file.FORMAT_VERSION, run.config, _files(run))
    return {key: origin_of(provenance) for key, provenance in found.items() if key in unnamed}


def settings_by_method(records: Records) -> dict[str, ByEnv]:
    """With the digest of their weights, and their steps where more than rounding parts them."""
    unequal = {env for env, runs in group_by(records, "env").items() if unequal_steps(runs)}
    changed = {key for record in records for key in comparable_settings(record)}
    found: dict[str, dict[str, dict[str, Any]]] = collections.defaultdict(dict)
    for method, runs in group_by(records, "method").items():
        for env, (first, *_) in group_by(runs, "env").items():
            settings = found[method][env] = {}
            if "discovery_seed" in first:
                seeds = ", ".join(group_by(runs, "discovery_seed"))
                settings["weights"] = f"discovery seeds {seeds}"
            elif first["rule_digest"] not in ("", digest({})):
                settings["weights"] = first["rule_digest"][:_DIGEST_SHOWN]
            if env in unequal:
                settings["steps"] = f"{first['steps']:,}"
            settings |= {key: x for key, x in method_settings(first).items() if key in changed}
    return dict(found)


def method_settings(record: Mapping[str, Any]) -> dict[str, Any]:
    scoring = {key: record[key] for key in ScoringSettings.model_fields if key in record}
    return flatten({"agent": record["agent"], "rule": record["rule_settings"], **scoring})


def comparable_settings(record: Mapping[str, Any]) -> dict[str, Any]:
    """Only the settings that name a run, so that the records of any release compare."""
    fields = "agent", "rule_settings", *ScoringSettings.model_fields
    return method_settings(naming_settings({key: record[key] for key in fields if key in record}))


def _design(record: Record) -> tuple[str, str]:
    """Another library's record has no digest, and then only its run says what it is."""
    settings = comparable_settings(record) if record["changes"] is None else record["changes"]
    return record["rule_digest"] or record["run"], json.dumps(settings, sort_keys=True)


def _files(run: Run) -> dict[str, tuple[str, ...]]:
    """The digests that each of the user's files has had, over the run's starts."""
    found = collections.defaultdict(list)
    for start in run.starts:
        for name, content in start.code.items():
            found[name].append(content)
    return {name: tuple(dict.fromkeys(digests)) for name, digests in found.items()}


def _files_of_rules(run: Run) -> dict[str, dict[str, tuple[str, ...]]]:
    """By rule: the files that it names. A file that nothing names may be any but a baseline's."""
    naming = collections.defaultdict(set)
    for record in run.records:
        naming[record["rule"]].add(f"{record['rule']} {record['agent']} {record['rule_settings']}")
    texts = {rule: " ".join(its) for rule, its in naming.items()}
    everything = " ".join([*texts.values(), *{record["env"] for record in run.records}])
    return {
        rule: {
            name: digests
            for name, digests in _files(run).items()
            if name in text or (name not in everything and rule not in BASELINES)
        }
        for rule, text in texts.items()
    }


def _env_facts(record: Record, files: Mapping[str, tuple[str, ...]]) -> Facts:
    facts: Facts = {(_FILE, name): x for name, x in files.items() if name in record["env"]}
    if identity := record.get("env_identity"):
        facts[_IDENTITY, None] = identity
    if record["changes"] is not None:
        facts["how their release plays them", None] = game_played(record)
    if record["changes"] is not None or "reference_scores" in record:
        facts["reference scores", None] = record.get("reference_scores")
    return facts


def _method_facts(record: Record, files: Mapping[str, tuple[str, ...]]) -> Facts:
    """Steps and defaults follow the suite, so they tell methods apart only on one environment."""
    env = record["env"]
    settings = comparable_settings(record)
    facts: Facts = {
        ("their environments", env): record["env_label"],
        ("steps", env): record.get("episode_budget", record["steps"]),
        ("settings", env): settings,
        (_OUTCOME, (env, record["seed"])): [record["score"], *record["curve_returns"]],
    }
    if identity := record.get("identity"):
        facts[_IDENTITY, env] = identity
        # The code is the same on every environment, but for a network or such that a suite names.
        named = frozenset(x for x in settings.values() if isinstance(x, str) and is_import_path(x))
        facts[_CODE, named] = code_of(identity)
    return facts | {(_FILE, name): digests for name, digests in files.items()}


def _conflicts(one: Facts, other: Facts) -> set[str]:
    """The kinds of fact on which they disagree."""
    shared = one.keys() & other.keys()
    kinds = {key[0] for key in shared if not _agree(key[0], one[key], other[key])}
    if any(kind in (_IDENTITY, _CODE) for kind, _ in shared):
        kinds.discard(_FILE)  # A file also changes with its comments, and with its other classes.
    if any(key[0] == _IDENTITY and is_exact(one[key], other[key]) for key in shared):
        kinds.discard(_CODE)  # The traced programs decide, however they were written.
    return kinds


def _agree(kind: str, one: Any, other: Any) -> bool:
    if kind == _IDENTITY:
        return same(one, other)
    if kind != _OUTCOME or len(one) != len(other):
        return one == other
    return np.allclose(one, other, rtol=1e-6, atol=0, equal_nan=True)  # A copy may be rounded.


def _sources(
    records: Sequence[Record], field: str, designs: Iterable[Hashable], facts: Sequence[Facts]
) -> list[_Source]:
    found: dict[Hashable, list[_Source]] = collections.defaultdict(list)
    for record, design, its in zip(records, designs, facts, strict=True):
        candidates = found[record[field], design, record["run"]]
        source = next((x for x in candidates if not _conflicts(x.facts, its)), None)
        if source is None:
            candidates.append(source := _Source(record[field], design, record["run"]))
        source.facts |= its
        source.records.append(record)
    return [source for candidates in found.values() for source in candidates]


def _name(sources: Sequence[_Source], field: str, plural: str) -> list[str]:
    """Writes each record's `field`. Returns a sentence for each name that has several meanings."""
    by_name = collections.defaultdict(list)
    for source in sources:
        by_name[source.name].append(source)
    remarks = []
    for name, namesakes in by_name.items():
        groups, reasons = _groups(namesakes)
        labels = _labels(name, groups)
        for label, group in zip(labels, groups, strict=True):
            for source in group:
                for record in source.records:
                    record[field] = label
        if len(groups) > 1:
            shown = labels if len(labels) <= _MAX_LISTED else [*labels[:_MAX_LISTED], "and more"]
            remarks.append(
                f"{name} names {len(groups)} {plural}, which differ in "
                f"{', and in '.join(sorted(reasons))}: {', '.join(shown)}."
            )
    return remarks


def _groups(sources: Sequence[_Source]) -> tuple[list[list[_Source]], set[str]]:
    """Those that pool, and the kinds of fact that part the rest.

    Sources pool if they conflict with the same others, and so never with each other. One that could
    belong to either of two groups therefore joins neither.
    """
    groups = collections.defaultdict(list)
    reasons = {"weights or settings"} if len({x.design for x in sources}) > 1 else set()
    for source in sources:
        alike = (x for x in enumerate(sources) if x[1].design == source.design)
        conflicts = {place: _conflicts(source.facts, x.facts) for place, x in alike}
        reasons.update(*conflicts.values())
        against = frozenset(place for place, kinds in conflicts.items() if kinds)
        groups[source.design, against].append(source)
    return list(groups.values()), reasons


def _labels(name: str, groups: Sequence[Sequence[_Source]]) -> list[str]:
    if len(groups) == 1:
        return [name]
    counts = collections.Counter[str]()
    labels = []
    for first, *_ in groups:
        counts[first.run] += 1
        repeat = f", {counts[first.run]}" * (counts[first.run] > 1)
        labels.append(f"{name} ({first.run}{repeat})")
    return labels
