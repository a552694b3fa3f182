"""metrics.jsonl: a discovery's metrics, one line for each meta-step."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, TypeAlias

import numpy as np
import pydantic

from disco._src.core.errors import InputError
from disco._src.runs import workdir
from disco._src.runtime.devices import is_leader
from disco._src.storage import files

FORMAT_VERSION = 1

Metrics: TypeAlias = dict[str, Any]

VALIDATION_SCORE = "validation_score/"  # The name of an environment follows.
SIGNAL = "gradient_signal"  # A slash and an environment's name may follow these two.
NOISE = "gradient_noise"


def product_key(first: str, second: str) -> str:
    """Of the product of two environments' mean meta-gradients."""
    return f"gradient_product/{first} with {second}"


def validation_scores(metrics: Mapping[str, Any]) -> dict[str, float | None]:
    """By environment. Empty for a step without a validation."""
    return {
        key.removeprefix(VALIDATION_SCORE): score
        for key, score in metrics.items()
        if key.startswith(VALIDATION_SCORE)
    }


def mean_validation_score(metrics: Mapping[str, Any]) -> float:
    """Over the environments. It is -inf without a validation, or if an agent turned non-finite."""
    scores = np.array([*validation_scores(metrics).values()], float)
    return float(scores.mean()) if scores.size and np.isfinite(scores).all() else -np.inf


class _Row(pydantic.BaseModel, extra="allow"):
    __pydantic_extra__: dict[str, int | float | list[str] | None]
    step: Annotated[int, pydantic.Field(ge=0)]


def read_metrics(directory: Path) -> list[Metrics]:
    """Every whole row. A run that is going, or was killed, may have left half of its last."""
    path = directory / workdir.METRICS
    if not path.exists():
        return []
    lines, rows = files.read_text(path, files.MAX_RECORDS_BYTES).splitlines(keepends=True), []
    for number, line in enumerate(lines, start=1):
        source = f"line {number} of {path}"
        if not line.strip():
            continue
        try:
            row = files.parse_json(line, source)
        except InputError:
            if number == len(lines) and not line.endswith("\n"):
                break
            raise
        row = files.without_version(row, FORMAT_VERSION, source)
        rows.append(files.validated(_Row, row, source).model_dump())
    return rows


class MetricsLog:
    """Starts the file afresh with `rows`, so a resumed run holds each step once.

    Of several processes, only the first writes.
    """

    def __init__(self, directory: Path, rows: Sequence[Metrics]):
        self._path = directory / workdir.METRICS
        if is_leader():
            with files.replacing(self._path) as file:
                file.write("".join(map(_line, rows)).encode())

    def append(self, row: Metrics) -> None:
        if is_leader():
            with files.naming_errors(self._path), self._path.open("ab") as file:
                file.write(_line(row).encode())

    def sync(self) -> None:
        """Puts the rows on the disk, so that even a power cut leaves none behind a checkpoint."""
        if is_leader():
            with self._path.open("ab") as file:
                os.fsync(file.fileno())


def _line(row: Metrics) -> str:
    return files.to_json({"format_version": FORMAT_VERSION, **row}) + "\n"
