"""Writes measured tables into the docs."""

import platform
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import tabulate

from disco._src.evaluation.summary import scores as summary
from disco._src.evaluation.summary.scores import Records, group_by
from disco._src.evaluation.summary.statistics import Interval, mean_over_seeds
from disco._src.runs.run_record import read_starts

DOCS = Path(__file__).parents[1] / "docs"
RESULTS, PERFORMANCE = DOCS / "results.md", DOCS / "performance.md"


def rewrite(page: Path, blocks: Mapping[str, str]) -> None:
    """Replaces what stands between `<!-- NAME -->` and `<!-- end -->`, for each block."""
    text = page.read_text(encoding="utf-8")
    for name, block in blocks.items():
        before, mark, rest = text.partition(f"<!-- {name} -->\n")
        text = f"{before}{mark}{block}\n{rest[rest.index('<!-- end -->') :]}"
    page.write_text(text, encoding="utf-8")


def save(directory: Path, blocks: Mapping[str, str]) -> None:
    """For tables that the docs only sum up."""
    print(text := "\n\n".join(f"## {name}\n\n{block}" for name, block in blocks.items()))
    (directory / "tables.md").write_text(text + "\n", encoding="utf-8")


def score_table(records: Records) -> str:
    rows = []
    for env, on_env in group_by(records, "env").items():
        for method, runs in group_by(on_env, "method").items():
            scores = [run["score"] for run in runs]
            rows.append(
                {
                    "environment": f"`{env}`",
                    "rule": summary.marked(f"`{method}`", runs),
                    "steps": f"{runs[0]['steps']:,}",
                    "score": f"**{_number(np.mean(scores))}**",
                    "each seed": ", ".join(map(_number, scores)),
                    "seconds a seed": f"{np.median([run['seconds'] for run in runs]):.0f}",
                }
            )
    return markdown(rows)


def paired_gain(before: np.ndarray, after: np.ndarray) -> Interval:
    """The mean gain in scores [seeds], with its 95% interval.

    Agents with one seed share every random number, so their differences are what vary.
    """
    return mean_over_seeds(after - before)


def _number(value: float) -> str:
    digits = 0 if abs(value) >= 100 else 1 if abs(value) >= 2 else 2
    return f"{value:.{digits}f}".replace("-", "−")


def markdown(rows: Sequence[Mapping[str, str]]) -> str:
    table = tabulate.tabulate(rows, "keys", "github", disable_numparse=True)
    return re.sub(r"-{4,}", "---", re.sub(r" {2,}", " ", table))


def processor() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", cpuinfo.read_text() if cpuinfo.exists() else "")
    return f"Processor: {model[1] if model else platform.processor()}."


def hardware(directory: Path) -> str:
    start = read_starts(directory)[-1]
    devices = ", ".join(start.devices)
    return f"{processor()} Devices: {devices}. jax {start.versions['jax']}, in float32."
