"""sweep.json: the points of a sweep, and how each stands."""

from collections.abc import Sequence
from pathlib import Path
from typing import Literal

import pydantic

from disco.storage import files, workdir

FORMAT_VERSION = 1


class PointStatus(pydantic.BaseModel):
    name: str  # Of its directory.
    values: dict[str, str]
    status: Literal["unfinished", "finished", "failed"] = "unfinished"
    error: str | None = None
    scores: dict[str, float | None] = {}  # By environment.


class _Sweep(pydantic.BaseModel):
    points: list[PointStatus]


def read_sweep(directory: Path) -> list[PointStatus]:
    path = directory / workdir.SWEEP
    if not path.exists():
        return []
    content = files.read_object(path, FORMAT_VERSION, files.MAX_RECORDS_BYTES)
    return files.validated(_Sweep, content, path).points


def write_sweep(directory: Path, points: Sequence[PointStatus]) -> None:
    content = _Sweep(points=list(points)).model_dump()
    files.write_json(directory / workdir.SWEEP, {"format_version": FORMAT_VERSION, **content})
