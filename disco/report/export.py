"""A report's numbers as CSV, and its figures as PDF."""

import csv
import io
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from disco.report.contents import Section
from disco.report.runs import Run
from disco.report.table import Records, columns_of
from disco.settings import flatten
from disco.storage.files import replacing

_RESULT_COLUMNS = ("run", "method", "rule", "env", "seed", "steps", "score", "normalized_score")
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r", "\n")


def export(
    folder: Path, runs: Sequence[Run], records: Records, sections: Sequence[Section]
) -> None:
    tables: dict[str, Records] = {
        "results": [{column: record[column] for column in _RESULT_COLUMNS} for record in records],
        "learning_curves": [
            {**{column: record[column] for column in _RESULT_COLUMNS[:5]}, "steps": x, "return": y}
            for record in records
            for x, y in zip(record["curve_steps"], record["curve_returns"], strict=True)
        ],
        "metrics": [{"run": run.name, **row} for run in runs for row in run.metrics],
        "runs": [{"run": run.name, "state": run.progress, **flatten(run.config)} for run in runs],
    }
    folder.mkdir(parents=True, exist_ok=True)
    for name, rows in tables.items():
        if rows:
            _write_csv(folder / f"{name}.csv", rows)
    for section in sections:
        if section.figure is not None:
            with replacing(folder / f"{section.title.lower().replace(' ', '_')}.pdf") as file:
                section.figure.savefig(file, format="pdf")


def _write_csv(path: Path, rows: Records) -> None:
    columns, text = columns_of(rows), io.StringIO()
    lines: list[list[Any]] = [columns, *([row.get(column) for column in columns] for row in rows)]
    # Text is quoted, so that a spreadsheet that splits at semicolons finds no new cell in it.
    csv.writer(text, quoting=csv.QUOTE_NONNUMERIC).writerows(map(_cell, line) for line in lines)
    with replacing(path) as file:
        file.write(text.getvalue().encode(errors="replace"))


def _cell(value: Any) -> Any:
    """Numbers stay numbers. An apostrophe keeps a spreadsheet from running text as a formula."""
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    if isinstance(value, int | float):
        return value
    text = str(value)
    return "'" + text if text.lstrip(" ").startswith(_FORMULA_STARTS) else text
