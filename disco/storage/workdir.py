"""The files of a work directory, and their format versions. docs/formats.md describes them."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from disco.errors import InputError
from disco.storage.files import check_version, to_json, write_json

RULE = "rule.npz"
UNTRAINED_RULE = "untrained_rule.npz"
CONFIG = "config.json"
METRICS = "metrics.jsonl"
RESULTS = "results.json"
PLOT = "curves.png"
DISCOVERY_FILES = (RULE, UNTRAINED_RULE, CONFIG, METRICS)
EVALUATION_FILES = (RESULTS, PLOT)

CONFIG_VERSION = 1
METRICS_VERSION = 1
RESULTS_VERSION = 1


def prepare(directory: str, names: Sequence[str], overwrite: bool) -> Path:
    """Makes the directory, and refuses one where writing `names` would lose results."""
    path = Path(directory).expanduser()
    if path.exists() and not path.is_dir():
        raise InputError(f"the work directory {path} is a file")
    if not overwrite and (taken := [name for name in names if (path / name).exists()]):
        raise InputError(
            f"{path} already holds {', '.join(taken)}; "
            "choose another --workdir, or pass --overwrite"
        )
    path.mkdir(parents=True, exist_ok=True)
    return path


def start_discovery(directory: Path, config: Mapping[str, Any]) -> None:
    """Clears what an overwritten run left, so that two runs' files never mix."""
    for name in DISCOVERY_FILES:
        (directory / name).unlink(missing_ok=True)
    write_json(directory / CONFIG, {"format_version": CONFIG_VERSION, **config})
    (directory / METRICS).touch()


def append_metrics(directory: Path, metrics: Mapping[str, Any]) -> None:
    with (directory / METRICS).open("a", encoding="utf-8") as file:
        file.write(to_json({"format_version": METRICS_VERSION, **metrics}) + "\n")


def read_metrics(directory: Path) -> list[dict[str, Any]]:
    path = directory / METRICS
    rows = [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]
    for row in rows:
        check_version(row.pop("format_version"), METRICS_VERSION, path)
    return rows


def write_results(directory: Path, records: Sequence[Mapping[str, Any]]) -> None:
    write_json(directory / RESULTS, [{**row, "format_version": RESULTS_VERSION} for row in records])
