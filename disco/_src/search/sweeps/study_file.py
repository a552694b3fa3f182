"""study.json: what a study's last command asked for, beside the held-out scores."""

from pathlib import Path

import pydantic

from disco._src.runs import workdir
from disco._src.search.sweeps.sweep_file import PointStatus
from disco._src.storage import files

FORMAT_VERSION = 1
SEED = "seed"  # Points that differ only in this key are discoveries of one condition.


class Study(pydantic.BaseModel):
    points: list[PointStatus]  # The records call each one's rule by its name.
    baselines: list[str]
    envs: list[str]
    seeds: int  # Of each rule on each of those environments, from 0.
    error: str | None = None  # Why the scoring failed.


def read_study(directory: Path) -> Study | None:
    """`directory` holds the scores."""
    if not (path := directory / workdir.STUDY).exists():
        return None
    content = files.read_object(path, FORMAT_VERSION, files.MAX_RECORDS_BYTES)
    return files.validated(Study, content, path)


def write_study(directory: Path, study: Study) -> None:
    directory.mkdir(exist_ok=True)
    content = {"format_version": FORMAT_VERSION, **study.model_dump()}
    files.write_json(directory / workdir.STUDY, content)
