"""Writes results compactly enough to keep in the repository."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from disco._src.evaluation.results import FORMAT_VERSION
from disco._src.runs import workdir
from disco._src.storage import files


def store_records(folder: Path, records: Sequence[dict[str, Any]]) -> None:
    """One line for each run, without the curves of the rule's own scalars."""
    rows = (_rounded(x | {"curve_scalars": {}, "format_version": FORMAT_VERSION}) for x in records)
    text = "[\n" + ",\n".join(json.dumps(row, separators=(",", ":")) for row in rows) + "\n]\n"
    folder.mkdir(parents=True, exist_ok=True)
    (folder / workdir.RESULTS).write_text(text, encoding="utf-8")


def _rounded(record: dict[str, Any]) -> Any:
    """To the digits that float32 holds."""
    return json.loads(files.to_json(record), parse_float=lambda text: float(f"{float(text):.7g}"))
