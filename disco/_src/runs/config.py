"""From a config and its overrides to plain nested dictionaries.

Every command has one order of settings, in which each of these beats those before it:
the library's defaults, the rule's file, the suite file, the config, and the flags or `overrides`.
"""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeAlias

import ml_collections

from disco._src.core.errors import InputError, describe, unknown_name
from disco._src.core.imports import import_object, is_import_path, name_of
from disco._src.core.paths import user_path
from disco._src.core.settings import Settings, merge, parse_value
from disco._src.rules.table import KINDS
from disco._src.runs.workdir import read_config
from disco._src.runtime.progress import say

PathLike: TypeAlias = str | os.PathLike[str]
# FILE.py, FILE.py:ARGUMENT, a run's config.json, a bundled config's name, or the values themselves.
Config: TypeAlias = PathLike | Mapping[str, Any] | ml_collections.ConfigDict | Settings | None
# By dotted key. Text is read as on a command line.
Overrides: TypeAlias = Mapping[str, Any] | None


def bundled_configs() -> dict[str, Path]:
    """The configs that ship with the project: inside an installed package, beside a clone's."""
    package = Path(__file__).parents[2]
    folder = package / "configs" if (package / "configs").is_dir() else package.parent / "configs"
    return {path.stem: path for path in sorted(folder.glob("[!_]*.py"))}


def load_config(source: Config, overrides: Overrides = None) -> dict[str, Any]:
    if isinstance(source, str | os.PathLike):
        source = _read(*find_config(source))
    elif isinstance(source, Settings):
        source = source.model_dump(exclude_unset=True)
    elif not isinstance(source, Mapping | ml_collections.ConfigDict | None):
        raise InputError(f"a config is a name, a file or a dictionary, not {source!r:.40}")
    typed = {k: parse_value(x) if isinstance(x, str) else x for k, x in (overrides or {}).items()}
    return merge(_nested(source or {}), _nested(typed))


def find_config(source: PathLike) -> tuple[Path, list[str]]:
    """The file, and the arguments of its `get_config`."""
    match = re.fullmatch(r"(.*\.py|\w\w+):(.*)", os.fspath(source))
    name, *arguments = match.groups() if match else [os.fspath(source)]
    path, bundled = user_path(name), bundled_configs()
    if not path.is_file() and name not in bundled:
        known = [f"configs/{stem}.py" for stem in bundled] if path.suffix else bundled
        raise unknown_name("config file", name, known)
    return path if path.is_file() else bundled[name], arguments


def _nested(values: Any) -> dict[str, Any]:
    nested: dict[str, Any] = {}
    for key, value in values.items():
        if isinstance(value, Settings):
            value = value.model_dump()
        if callable(value) and str(key).endswith(("module", "optimizer")):
            value = name_of(value)  # Changes to an agent are stored as they were given.
        # The keys of `envs` are names, which may hold dots.
        if isinstance(value, Mapping | ml_collections.ConfigDict):
            value = dict(value.items()) if str(key).endswith("envs") else _nested(value)
        for part in reversed(str(key).split(".")):
            value = {part: value}
        nested = merge(nested, value)
    return nested


def _read(path: Path, arguments: list[str]) -> Any:
    if path.suffix == ".json":
        return read_config(path)
    if path.suffix != ".py":
        raise InputError(f"{path} is not a config: give a .py file, or a run's config.json")
    get_config = import_object(f"{path}:get_config")
    try:
        config = get_config(*arguments)
    except Exception as error:
        raise InputError(f"get_config() of {path} failed: {describe(error)}") from error
    if not isinstance(config, ml_collections.ConfigDict | dict):
        raise InputError(f"get_config() of {path} must return a ConfigDict, not {config!r:.40}")
    return config


def rule_settings_for(kind: str, config_rule: Mapping[str, Any]) -> dict[str, Any]:
    """Those of a config's `rule` settings that `kind` has, where a flag has chosen that kind."""
    rule_type = import_object(kind) if is_import_path(kind) else KINDS.get(kind)
    if rule_type is None or not hasattr(rule_type, "settings_type"):
        return {}  # `make_rule` will refuse it.
    fields = rule_type.settings_type.model_fields
    given = {key: x for key, x in config_rule.items() if key != "kind"}
    if others := [f"rule.{key}" for key in given if key not in fields]:
        say(f"{kind} has no {', '.join(others)}, so the config's values for them are left out.")
    return {key: x for key, x in given.items() if key in fields}
