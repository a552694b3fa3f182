"""From a config file and `--config.KEY=VALUE` overrides to plain nested dictionaries."""

import codecs
import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import ml_collections

from disco.errors import InputError, describe, unknown_name
from disco.imports import import_object
from disco.settings import merge, parse_value
from disco.storage.files import check_version
from disco.storage.workdir import CONFIG_VERSION

_MAX_TEXT_BYTES = 2**20


def bundled_configs() -> dict[str, Path]:
    """The configs that ship with the project: inside an installed package, beside a clone's."""
    package = Path(__file__).parents[1]
    folder = package / "configs" if (package / "configs").is_dir() else package.parent / "configs"
    return {path.stem: path for path in sorted(folder.glob("[!_]*.py"))}


def read_text(path: Path) -> str:
    """A small text file, as any editor saves it: UTF-8 or UTF-16, with or without a mark."""
    with path.open("rb") as file:
        content = file.read(_MAX_TEXT_BYTES + 1)
    if len(content) > _MAX_TEXT_BYTES:
        raise InputError(f"{path} is larger than the limit of {_MAX_TEXT_BYTES >> 20} MiB")
    wide = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        return content.decode("utf-16" if wide else "utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text; save it as UTF-8") from error


def load_config(source: str | None, overrides: Mapping[str, str]) -> dict[str, Any]:
    """`source` is FILE.py, FILE.py:ARGUMENT, a run's config.json, or a bundled config's name."""
    values = {} if source is None else _read_config(source)
    for key, text in overrides.items():
        change = parse_value(text)
        for part in reversed(key.split(".")):
            change = {part: change}
        values = merge(values, change)
    return values


def _read_config(source: str) -> dict[str, Any]:
    match = re.fullmatch(r"(.*\.py|\w\w+):(.*)", source)
    name, *arguments = match.groups() if match else [source]
    path, bundled = Path(name).expanduser(), bundled_configs()
    if not path.is_file():
        if name not in bundled:
            known = [f"configs/{stem}.py" for stem in bundled] if path.suffix else bundled
            raise unknown_name("config file", name, known)
        path = bundled[name]
    if path.suffix == ".json":
        return _read_json(path)
    if path.suffix != ".py":
        raise InputError(f"{path} is not a config: give a .py file, or a run's config.json")
    get_config = import_object(f"{path}:get_config")
    try:
        config = get_config(*arguments)
    except Exception as error:
        raise InputError(f"get_config() of {path} failed: {describe(error)}") from error
    if not isinstance(config, ml_collections.ConfigDict | dict):
        raise InputError(f"get_config() of {path} must return a ConfigDict, not {config!r:.40}")
    return ml_collections.ConfigDict(config).to_dict()


def _read_json(path: Path) -> dict[str, Any]:
    def refuse_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        values: dict[str, Any] = {}
        for key, value in pairs:
            if values.setdefault(key, value) != value:
                raise InputError(f"{path} gives {key!r} twice, with different values")
        return values

    try:
        values = json.loads(read_text(path), object_pairs_hook=refuse_repeats)
    except (json.JSONDecodeError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(values, dict):
        raise InputError(f"{path} is not a config: it should hold one JSON object")
    check_version(values.pop("format_version", CONFIG_VERSION), CONFIG_VERSION, path)
    return values
