"""Writes the tables and the figure of docs/benchmarks.md from the runs of `benchmarks.suites`."""

import platform
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import tabulate

from disco.envs import suites
from disco.report import plots, summary
from disco.report.summary import Records, group_by
from disco.storage.results import read_results
from disco.storage.run_record import read_starts

PAGE = Path(__file__).parents[1] / "docs" / "benchmarks.md"
_GAMES = suites.expand(["classic", "minatar"])  # Their order, whichever ran first.


def rewrite(workdir: Path, short_names: Mapping[str, str]) -> None:
    """Replaces what stands between `<!-- NAME -->` and `<!-- end -->`, for each table."""

    def read(*stages: str) -> Records:
        records = [record for stage in stages for record in read_results(workdir / stage)]
        records.sort(key=lambda r: _GAMES.index(r["env"]) if r["env"] in _GAMES else 0)
        return [r | {"method": short_names.get(r["rule"], r["rule"])} for r in records]

    equal = read("disco103", "quickstart", "baselines")
    memory = [{**r, "method": kind} for kind in ("feed_forward", "recurrent") for r in read(kind)]
    scores = summary.normalized_scores(equal)
    blocks = {
        "hardware": _hardware(workdir / "disco103"),
        "equal steps": _scores(equal),
        "iqm": _markdown(summary.iqm_rows(scores)),
        "improvement": _markdown(summary.improvement_rows(scores)),
        "full budgets": _scores(read("ppo", "disco103_cartpole")),
        "memory": _scores(memory),
        "libraries": _scores(read("libraries")),
    }
    text = PAGE.read_text(encoding="utf-8")
    for name, block in blocks.items():
        before, mark, rest = text.partition(f"<!-- {name} -->\n")
        text = f"{before}{mark}{block}\n{rest[rest.index('<!-- end -->') :]}"
    PAGE.write_text(text, encoding="utf-8")
    with plots.styled():
        plots.learning_curves(equal).savefig(PAGE.with_suffix(".png"), dpi=110)


def _scores(records: Records) -> str:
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
    return _markdown(rows)


def _number(value: float) -> str:
    digits = 0 if abs(value) >= 100 else 1 if abs(value) >= 2 else 2
    return f"{value:.{digits}f}".replace("-", "−")


def _markdown(rows: Sequence[Mapping[str, str]]) -> str:
    table = tabulate.tabulate(rows, "keys", "github", disable_numparse=True)
    return re.sub(r"-{4,}", "---", re.sub(r" {2,}", " ", table))


def _hardware(directory: Path) -> str:
    start, cpuinfo = read_starts(directory)[-1], Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", cpuinfo.read_text() if cpuinfo.exists() else "")
    return (
        f"Processor: {model[1] if model else platform.processor()}. "
        f"Devices: {', '.join(start.devices)}. jax {start.versions['jax']}, in float32."
    )
