"""Writes measured tables into the docs."""

import platform
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import tabulate

from disco._src.evaluation.summary.scores import Records, group_by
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


def markdown(rows: Sequence[Mapping[str, str]]) -> str:
    table = tabulate.tabulate(rows, "keys", "github", disable_numparse=True)
    return re.sub(r"-{4,}", "---", re.sub(r" {2,}", " ", table))


def by_seed(records: Records, field: str) -> str:
    """A table of the mean `field`, with a row for each of a language model's stages."""
    rows = []
    for stage, own in group_by(records, "rule").items():
        seeds = group_by(own, "seed").items()
        means = {f"seed {seed}": f"{np.mean([x[field] for x in its]):.3f}" for seed, its in seeds}
        rows.append({"after": stage, **means})
    return markdown(rows)


def processor() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", cpuinfo.read_text() if cpuinfo.exists() else "")
    return f"Processor: {model[1] if model else platform.processor()}."


def hardware(directory: Path) -> str:
    start = read_starts(directory)[-1]
    devices = ", ".join(start.devices)
    return f"{processor()} Devices: {devices}. jax {start.versions['jax']}, in float32."
