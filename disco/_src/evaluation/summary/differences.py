"""Tables of the settings that differ, with a row for each setting."""

import collections
from collections.abc import Mapping
from typing import Any, TypeAlias

from disco._src.evaluation.summary.scores import Records, listed

ByEnv: TypeAlias = Mapping[str, Mapping[str, Any]]  # Settings, by environment and dotted key.

ABSENT = "–"
_MAX_VALUES_LISTED = 3
_MAX_COLUMNS = 8


def keys_of(by_env: ByEnv) -> list[str]:
    return list(dict.fromkeys(key for settings in by_env.values() for key in settings))


def differences(columns: Mapping[str, ByEnv]) -> list[dict[str, str]]:
    """A row for each key that differs between `columns`, first those that most of them have.

    A setting that follows the environment, and is the same for all on each, is no difference.
    """
    counts = collections.Counter(key for by_env in columns.values() for key in keys_of(by_env))
    heading = "setting" + " " * ("setting" in columns)
    rows = []
    for key in sorted(counts, key=lambda key: (key != "weights", -counts[key])):
        values = {
            name: {env: str(settings.get(key, ABSENT)) for env, settings in by_env.items()}
            for name, by_env in columns.items()
        }
        if _differ(values):
            rows.append({heading: key} | {name: _cell(its) for name, its in values.items()})
    return rows


def upright(rows: Records) -> Records:
    """With a row for each column, if there are many columns and fewer rows, as in a sweep."""
    if not rows or len(rows[0]) <= max(len(rows), _MAX_COLUMNS) + 1:
        return rows
    heading, *names = rows[0]
    return [{"": name} | {row[heading]: row[name] for row in rows} for name in names]


def _differ(values: Mapping[str, Mapping[str, str]]) -> bool:
    """Columns that share no environment are compared by all the values that they have."""
    on_env = collections.defaultdict(set)
    for by_env in values.values():
        for env, value in by_env.items():
            on_env[env].add(value)
    if any(len(seen) > 1 for seen in on_env.values()):
        return True
    distinct = {frozenset(by_env.items()) for by_env in values.values()}
    return any(
        not dict(one).keys() & dict(other).keys()
        and {*dict(one).values()} != {*dict(other).values()}
        for one in distinct
        for other in distinct
    )


def _cell(by_env: Mapping[str, str]) -> str:
    envs = collections.defaultdict(list)
    for env, value in by_env.items():
        envs[value].append(env)
    usual, *others = sorted(envs, key=lambda value: -len(envs[value]))
    if len(others) >= _MAX_VALUES_LISTED:
        return f"{len(envs)} values, by environment"
    return "; ".join([usual, *(f"{value} on {listed(envs[value])}" for value in others)])
