"""Names for live rules and environments, since configs and results hold only text."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from disco._src.core.errors import InputError
from disco._src.core.imports import Trust, name_of
from disco._src.core.paths import whole_name
from disco._src.envs import suites
from disco._src.envs.base import AnyEnvironment, ReferenceScores
from disco._src.envs.loading import make_env
from disco._src.envs.names import is_generated, is_test_split
from disco._src.envs.suite_file import Game, Split, SuiteFile
from disco._src.rules.base import Rule
from disco._src.rules.loading import function_hint
from disco._src.rules.table import BASELINES, KINDS
from disco._src.runs.rule_file import StoredRule, check_rebuilds, load_rule
from disco._src.runs.suite_file import SuiteGame, find_games


def rule_config(rule: Any) -> dict[str, Any]:
    """A Rule or its class as a config's `rule`: the kind, and the hyperparameters that were set."""
    rule_type = type(rule) if isinstance(rule, Rule) else rule
    if not (isinstance(rule_type, type) and issubclass(rule_type, Rule)):
        raise InputError(
            f"a rule is a name, a file, a disco.Rule or its class, not {rule!r:.40}"
            + function_hint(rule)
        )
    kind = next((name for name, known in KINDS.items() if known is rule_type), name_of(rule_type))
    if rule is rule_type:
        return {"kind": kind}
    settings = rule.settings.model_dump(exclude_unset=True)
    check_rebuilds(kind, rule)
    return {"kind": kind, **settings}


def as_stored_rule(rule: Any, allow_import: Trust) -> StoredRule:
    if isinstance(rule, StoredRule):
        return rule
    if isinstance(rule, str | os.PathLike):
        return load_rule(rule, allow_import)
    settings = rule_config(rule)
    if (kind := settings.pop("kind")) in KINDS and kind not in BASELINES:
        raise InputError(f"{kind} has parameters: discover them, then give the result's rule")
    return load_rule(kind).updated(settings, {})


def named_rules(rules: Any) -> dict[str, Any]:
    def name(rule: Any) -> str:
        if isinstance(rule, str | os.PathLike):
            return os.fspath(rule)
        return rule.kind if isinstance(rule, StoredRule) else rule_config(rule)["kind"]

    return _named(rules, name, "rule")


def env_names(envs: Any) -> dict[str, Any]:
    """Each environment, suite or suite file as it was given, by name."""

    def name(env: Any) -> str:
        if isinstance(env, str | os.PathLike):
            return os.fspath(env)
        if callable(env):
            return name_of(env)
        fields = (f"{key}={x}" for key, x in _plain_fields(env).items() if key[0] != "_")
        return f"{type(env).__name__}({', '.join(fields)})".replace(":", " ")

    named = _named(envs, name, "environment").items()
    return {key: os.fspath(x) if isinstance(x, os.PathLike) else x for key, x in named}


def named_envs(envs: Any, splits: Sequence[Split] = ("test",)) -> dict[str, Any]:
    """What `as_env` takes, by name. A suite's name stands for its environments.

    A suite file that is named without a split stands for the first of `splits` that it has.
    """
    named: dict[str, Any] = {}
    for key, env in env_names(envs).items():
        if key != env:
            named[key] = env
        elif games := find_games(key, splits):
            for x in games:
                if game_of(named.get(x.game.env)) not in (game_of(None), x.game):
                    raise InputError(f"two suites give {x.game.env} different settings")
                named[x.game.env] = x
        else:
            named |= {x: named.get(x, x) for x in suites.expand([key])}
    return named


def game_of(env: Any) -> Game:
    """What its suite file says of an environment. It is blank for one that is in none."""
    return env.game if isinstance(env, SuiteGame) else Game(env="")


def suites_of(envs: Iterable[Any]) -> list[SuiteFile]:
    return list({x.suite.name: x.suite for x in envs if isinstance(x, SuiteGame)}.values())


def check_held_out(used: Mapping[str, Any], beside: Mapping[str, Any], purpose: str) -> None:
    """Refuses a `used` environment that is in a test split: its own, or that of one `beside` it."""
    # A dictionary may give an environment a name of the user's own.
    given = (getattr(env, "_test_split", env) for env in used.values())
    names = [*used, *(name for name in given if isinstance(name, str))]
    for suite in suites_of([*used.values(), *beside.values()]):
        suite.check_held_out(names, purpose)
    for name in filter(is_test_split, names):
        advice = f"; take {name.replace('/test', '/validation', 1)}" * is_generated(name)
        raise InputError(f"{name} is a test split, so it cannot be used for {purpose}{advice}")


def as_env(env: Any) -> AnyEnvironment:
    if not isinstance(env, SuiteGame):
        return env if isinstance(env, AnyEnvironment) else make_env(env)
    made = make_env(env.game.env)
    if references := env.game.references:
        # Not by assignment, which a frozen dataclass would refuse.
        object.__setattr__(made, "reference_scores", lambda task: ReferenceScores(*references))
    return made


def _named(given: Any, name: Callable[[Any], str], noun: str) -> dict[str, Any]:
    """From one, several, or a dictionary that names them."""
    if isinstance(given, Mapping):
        return {str(key): item for key, item in given.items()}
    named: dict[str, Any] = {}
    spellings: dict[str, str] = {}  # One file counts once, by whatever paths it is given.
    for item in given if isinstance(given, Iterable) and not isinstance(given, str) else [given]:
        key = spellings.setdefault(whole_name(key := name(item)), key)
        if named.setdefault(key, item) is not item and not isinstance(item, str | os.PathLike):
            raise InputError(f"two {noun}s are called {key}; name them, as in {{'a': x, 'b': y}}")
    return named


def _plain_fields(instance: Any) -> dict[str, Any]:
    fields = getattr(instance, "__dict__", {})
    return {key: x for key, x in fields.items() if isinstance(x, int | float | str)}
