"""A study's conditions: its points that differ only in their seed, each with a short label."""

import itertools
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from disco._src.core.settings import parse_value, split_values
from disco._src.evaluation.comparison import Record
from disco._src.evaluation.summary.scores import group_by
from disco._src.search.sweeps.study_file import SEED, Study
from disco._src.search.sweeps.sweep_file import PointStatus

_SHORT = 16  # Characters.
_SOLE_LABEL = "discovered"


class Axis(NamedTuple):
    key: str
    title: str  # The shortest ending of `key` that no other key has.
    labels: dict[str, str]  # By value as it was typed, in the order given.


class Condition(NamedTuple):
    label: str
    values: dict[str, str]  # By key, without the seed.
    points: list[PointStatus]


def axes_of(study: Study) -> list[Axis]:
    keys = dict.fromkeys(key for point in study.points for key in point.values if key != SEED)
    axes = []
    for key in keys:
        values = list(dict.fromkeys(point.values.get(key, "") for point in study.points))
        labels = dict(zip(values, _short_values(key, values), strict=True))
        axes.append(Axis(key, _short_key(key, list(keys)), labels))
    return axes


def conditions_of(study: Study) -> list[Condition]:
    axes = axes_of(study)
    shown = [axis for axis in axes if len(axis.labels) > 1] or axes
    found: dict[str, Condition] = {}
    for point in study.points:
        values = {axis.key: point.values.get(axis.key, "") for axis in axes}
        label = ",".join(f"{x.title}={x.labels[values[x.key]]}" for x in shown)
        label = label or _SOLE_LABEL + " here" * (_SOLE_LABEL in study.baselines)
        found.setdefault(label, Condition(label, values, [])).points.append(point)
    return list(found.values())


def asked_records(study: Study, records: Sequence[Record]) -> list[Record]:
    """Those that the study asks for, of rules that have some on every environment.

    A discovered rule's also have their `study_condition` and their `discovery_seed`.
    """
    fields: dict[str, dict[str, Any]] = {name: {} for name in study.baselines}
    for condition in conditions_of(study):
        for point in (x for x in condition.points if x.status == "finished"):
            seed = point.values.get(SEED, point.name)
            fields[point.name] = {"study_condition": condition.label, "discovery_seed": seed}
    asked = [x for x in records if x["env"] in study.envs and x["seed"] < study.seeds]
    by_rule = group_by(asked, "rule")
    return [
        {**record, **its}
        for rule, its in fields.items()
        if len(group_by(by_rule.get(rule, ()), "env")) == len(study.envs)
        for record in by_rule.get(rule, ())
    ]


def _short_key(key: str, keys: Sequence[str]) -> str:
    """It keeps a second part where the last is a bare word, as in population.size."""
    parts = key.split(".")
    for count in range(1 if "_" in parts[-1] else 2, len(parts)):
        ending = "." + ".".join(parts[-count:])
        if sum(f".{other}".endswith(ending) for other in keys) == 1:
            return ending[1:]
    return key


def _short_values(key: str, values: Sequence[str]) -> list[str]:
    """Lists of environments by their lengths, and long names without what all of them share."""
    if max(map(len, values)) <= _SHORT or len(values) == 1:
        return list(values)
    counts = [len(split_values(x.strip("()[]"))) for x in values]
    if key.endswith("envs") and len(set(counts)) == len(values):
        return list(map(str, counts))
    if not all(isinstance(parse_value(x), str) for x in values):
        return list(values)
    _, middles, _ = differing_parts(values)
    return middles if all(middles) else list(values)


def differing_parts(names: Sequence[str]) -> tuple[str, list[str], str]:
    """The words that all begin with, each one's own, and those that all end with."""
    words = [re.findall(r"\d+|[^\W\d_]+|.", name, re.DOTALL) for name in names]
    start = _num_shared(words)
    end = _num_shared([its[start:][::-1] for its in words])
    middles = ["".join(its[start : len(its) - end]) for its in words]
    return "".join(words[0][:start]), middles, "".join(words[0][len(words[0]) - end :])


def _num_shared(words: Sequence[Sequence[str]]) -> int:
    """At the start of all."""
    columns = zip(*words, strict=False)
    return len(list(itertools.takewhile(lambda column: len(set(column)) == 1, columns)))
