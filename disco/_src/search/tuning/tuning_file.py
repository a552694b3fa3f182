"""tuning.json: every trial of each rule's search."""

from collections.abc import Sequence
from pathlib import Path

from disco._src.runs import workdir
from disco._src.search.tuning.search import Search
from disco._src.storage import files

FORMAT_VERSION = 1


def read_searches(directory: Path) -> list[Search]:
    return files.read_list(directory / workdir.TUNING, FORMAT_VERSION, "searches", Search)


def write_searches(directory: Path, searches: Sequence[Search]) -> None:
    files.write_list(directory / workdir.TUNING, FORMAT_VERSION, "searches", searches)
