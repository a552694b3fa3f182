"""A report's numbers as CSV, its tables as LaTeX, and its figures as PDF."""

import csv
import io
import itertools
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

from disco._src.core.settings import flatten
from disco._src.evaluation.summary.scores import Records, printable
from disco._src.evaluation.summary.statistics import Interval
from disco._src.evaluation.summary.table import columns_of
from disco._src.report.contents import Section
from disco._src.report.latex import as_latex
from disco._src.report.runs import Run

_RUN_COLUMNS = ("run", "method", "rule", "env", "seed", "discovery_seed")
_RESULT_COLUMNS = ("steps", "score", "normalized_score", "seen")
_FORMULA_STARTS = ("=", "+", "-", "@")


def exports(runs: Sequence[Run], records: Records, sections: Sequence[Section]) -> dict[str, bytes]:
    """The files, by name. Call this inside `plots.styled`."""
    tables: dict[str, Records] = {
        "results": [
            _run_of(x) | {column: x[column] for column in _RESULT_COLUMNS} for x in records
        ],
        "task_scores": [
            _run_of(record) | {"task": task, "score": score, "normalized_score": normalized}
            for record in records
            for task, (score, normalized) in enumerate(
                itertools.zip_longest(
                    record.get("task_scores", ()), record.get("normalized_task_scores") or ()
                )
            )
        ],
        "learning_curves": [
            _run_of(record) | {"steps": x, "return": y}
            for record in records
            for x, y in zip(record["curve_steps"], record["curve_returns"], strict=True)
        ],
        "metrics": [{"run": run.name, **row} for run in runs for row in run.metrics],
        "runs": [{"run": run.name, "state": run.progress, **flatten(run.config)} for run in runs],
    }
    contents = {f"{name}.csv": _as_csv(rows) for name, rows in tables.items() if rows}

    def add(title: str, suffix: str, content: bytes) -> None:
        # A title may hold users' names, which must not choose the place or share a file.
        stem = re.sub(r"[^a-z0-9]+", "_", title.lower()).strip("_")[:120]
        while stem + suffix in contents:
            stem += "_"
        contents[stem + suffix] = content

    for section in sections:
        for place, figure in enumerate(section.figures, start=1):
            figure.savefig(pdf := io.BytesIO(), format="pdf", metadata={"Creator": "disco"})
            add(section.title + f" page {place}" * (place > 1), ".pdf", pdf.getvalue())
        if section.table_name:
            add(section.table_name, ".csv", _as_csv([*map(_with_ends, section.rows)]))
            add(section.table_name, ".tex", as_latex(section.rows, section.note).encode())
    return contents


def _run_of(record: Mapping[str, Any]) -> dict[str, Any]:
    return {column: record[column] for column in _RUN_COLUMNS if column in record}


def _with_ends(row: Mapping[str, Any]) -> dict[str, Any]:
    """Each interval as three numbers. The first one's ends are plain `low` and `high`."""
    cells = dict(row)
    for place, column in enumerate(x for x in row if isinstance(row[x], Interval)):
        ends = (f"{column} {end}" if place else end for end in ("low", "high"))
        cells.update(zip((column, *ends), map(float, row[column]), strict=True))
    return cells


def _as_csv(rows: Records) -> bytes:
    columns, text = columns_of(rows), io.StringIO()
    lines: list[list[Any]] = [columns, *([row.get(column) for column in columns] for row in rows)]
    # Text is quoted, so that a spreadsheet that splits at semicolons finds no new cell in it.
    csv.writer(text, quoting=csv.QUOTE_NONNUMERIC).writerows(map(_cell, line) for line in lines)
    return text.getvalue().encode()


def _cell(value: Any) -> Any:
    """Numbers stay numbers. An apostrophe keeps a spreadsheet from running text as a formula."""
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    if isinstance(value, int | float):
        return value
    text = printable(value)
    return "'" + text if text.lstrip(" ").startswith(_FORMULA_STARTS) else text
