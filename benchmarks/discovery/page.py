"""Rewrites the results page's tables and figure from the stored scores.

python -m benchmarks.discovery.page
"""

import csv
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks import pages
from benchmarks.discovery.scores import COLUMNS, STORED
from benchmarks.transfer.page import stored_records
from disco._src.evaluation.summary import plots
from disco._src.evaluation.summary.scores import Records, group_by, with_interval
from disco._src.evaluation.summary.standings import Standing, standings

# Each condition's label, and the one that it is compared with.
_ROWS = {
    "quarter": ("Meta-gradients, a quarter", "meta_gradients"),
    "meta_gradients": ("Meta-gradients", "hand_written"),
    "laptop_first_stage": ("Meta-gradients, ten times", "meta_gradients"),
    "quickstart": ("Both stages: `./run.sh`", "tuned_ppo"),
    "laptop": ("Both stages, ten times: `laptop`", "quickstart"),
    "real_1": ("Row 1 on one real environment", "quarter"),
    "real_2": ("Row 1 on two", "quarter"),
    "real_4": ("Row 1 on four", "quarter"),
    "no_predictions": ("Row 1 without y and z", "quarter"),
    "curriculum": ("Row 1 with a curriculum", "quarter"),
    "bootstrapped": ("Row 1 with bootstrapping", "quarter"),
    "hand_written": ("A hand-written policy target", None),
    "tuned_ppo": ("PPO, tuned on generated tasks", None),
    "ppo": ("The transfer benchmark's `ppo`", "quickstart"),
    "control2": ("`control2`", "laptop"),
}
_LINES = {"control2": "control2", "hand_written": "hand-written target", "ppo": "ppo"}


def read(test: str) -> Records:
    """Each run's `method` is its condition."""
    records = []
    for path in sorted((STORED / test).glob("*.csv")):
        with path.open(encoding="utf-8", newline="") as file:
            for row in csv.DictReader(file):
                records.append({k: COLUMNS[k](x) for k, x in row.items() if x})
                records[-1]["method"] = path.stem
    return records


def held_out() -> Records:
    records = read("held_out")
    envs = group_by(records, "env")
    theirs = [x for x in stored_records("control2", "ppo") if x["env"] in envs]
    return [*records, *({k: x[k] for k in (*COLUMNS, "method") if k in x} for x in theirs)]


def _each_seed(standing: Standing, name: str) -> str:
    iqms = standing.iqms_by_discovery(name)
    return ", ".join(f"{x:.2f}" for x in iqms) if len(iqms) > 1 else ""


def _lead(records: Records, ours: str, theirs: str) -> str:
    """The interval is for this pair alone."""
    [standing] = standings([x for x in records if x["method"] in (ours, theirs)])
    [((first, _), lead)] = standing.differences.items()
    value, low, high = lead if first == ours else (-lead.value, -lead.high, -lead.low)
    return f"{value:+z.2f} [{low:z.2f}, {high:z.2f}]"


def _overview(records: Records) -> Iterator[dict[str, str]]:
    [standing] = standings(records)
    numbers = {name: number for number, name in enumerate(_ROWS, 1)}
    for name, number in numbers.items():
        label, other = _ROWS[name]
        yield {
            "": str(number),
            "rule": label,
            "IQM": with_interval(standing.iqms[name]),
            "each discovery": _each_seed(standing, name),
            "lead": f"{_lead(records, name, other)} on row {numbers[other]}" if other else "",
        }


def _quickstart(records: Records) -> Iterator[dict[str, str]]:
    [standing] = standings(records)
    for name in filter(standing.runs.__contains__, _ROWS):
        means = {
            env.removeprefix("gymnax/").partition("-")[0]: np.mean([x["score"] for x in runs])
            for env, runs in group_by(standing.runs[name], "env").items()
        }
        yield {
            "rule": _ROWS[name][0],
            **{env: f"{x:.1f}" for env, x in means.items()},
            "IQM": f"{standing.iqms[name].value:.2f}",
            "each discovery": _each_seed(standing, name),
        }


def _plot(axes: Axes, standing: Standing, places: Mapping[str, float], **pen: Any) -> None:
    """A dot for each discovery, and a line through their means."""
    iqms = np.array([standing.iqms_by_discovery(name) for name in places])  # [places, seeds]
    axes.plot(list(places.values()), iqms.mean(axis=1), **pen)
    axes.plot(list(places.values()), iqms, ".", color=pen["color"], markersize=3)


def _figure(records: Records) -> Figure:
    [standing] = standings(records)
    figure = Figure(figsize=(plots.TEXT_WIDTH, 2.6), layout="constrained")
    work, variety = figure.subplots(1, 2, sharey=True)
    first_stage = {"quarter": 0.25, "meta_gradients": 1, "laptop_first_stage": 10}
    _plot(work, standing, first_stage, color="C0", label="meta-gradients")
    _plot(work, standing, {"quickstart": 1, "laptop": 10}, color="C1", label="then evolution")
    _plot(variety, standing, {f"real_{count}": count for count in (1, 2, 4)}, color="C0")
    for name, style in zip(_LINES, ("-", "--", ":"), strict=True):
        pen = {"color": "grey", "linestyle": style, "linewidth": 0.9}
        work.axhline(float(standing.iqms[name].value), label=_LINES[name], **pen)
        variety.axhline(float(standing.iqms[name].value), **pen)
    for axes, ticks in ((work, (0.25, 1, 10)), (variety, (1, 2, 4))):
        axes.set_xscale("log")
        axes.set_xticks(ticks, map(str, ticks))
        axes.minorticks_off()
    work.set(xlabel="discovery, in quickstarts", ylabel="held-out IQM", ylim=(0, None))
    variety.set(xlabel="real environments in discovery")
    figure.legend(loc="outside lower center", ncols=3)
    return figure


def blocks() -> dict[str, str]:
    tables = {"discovery": _overview(held_out()), "quickstart": _quickstart(read("quickstart"))}
    return {name: pages.markdown(list(rows)) for name, rows in tables.items()}


def main() -> None:
    pages.rewrite(pages.RESULTS, blocks())
    with plots.styled():
        _figure(held_out()).savefig(pages.DOCS / "discovery.png")


if __name__ == "__main__":
    main()
