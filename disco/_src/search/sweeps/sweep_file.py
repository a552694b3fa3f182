"""sweep.json: the points of a sweep, and how each stands."""

from collections.abc import Sequence
from pathlib import Path
from typing import Literal

import pydantic

from disco._src.runs import workdir
from disco._src.storage import files

FORMAT_VERSION = 1


class PointStatus(pydantic.BaseModel):
    name: str  # Of its directory.
    values: dict[str, str]
    status: Literal["unfinished", "finished", "failed"] = "unfinished"
    error: str | None = None
    scores: dict[str, float | None] = {}  # By environment.


def read_sweep(directory: Path) -> list[PointStatus]:
    return files.read_list(directory / workdir.SWEEP, FORMAT_VERSION, "points", PointStatus)


def write_sweep(directory: Path, points: Sequence[PointStatus]) -> None:
    files.write_list(directory / workdir.SWEEP, FORMAT_VERSION, "points", points)
