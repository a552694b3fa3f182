"""analysis.json: what `analyze` has found, for each rule and environment."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pydantic

from disco._src.analysis.lifetime import Snapshot
from disco._src.runs import workdir
from disco._src.storage import files

FORMAT_VERSION = 1


class Findings(pydantic.BaseModel):
    rule: str
    env: str
    settings: dict[str, Any]
    identities: dict[str, str] = {}  # Of the environment, and of the rule with its agent.
    snapshots: list[Snapshot] = pydantic.Field(min_length=1)


def read_analyses(directory: Path) -> list[Findings]:
    return files.read_list(directory / workdir.ANALYSIS, FORMAT_VERSION, "analyses", Findings)


def write_analyses(directory: Path, analyses: Sequence[Findings]) -> None:
    files.write_list(directory / workdir.ANALYSIS, FORMAT_VERSION, "analyses", analyses)
