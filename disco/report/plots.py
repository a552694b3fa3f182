"""Learning curves, and the curve of a discovery."""

import math
import warnings
from pathlib import Path

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from disco.report.table import Records, group_by
from disco.storage.files import replacing

_COLUMNS = 4
_VALIDATION = "validation_score/"
_STYLE = {
    "text.parse_math": False,  # Names come from users, and stay text.
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "grid.alpha": 0.25,
    "axes.titlesize": 11,
    "legend.frameon": False,
}


def save_curves(path: Path, records: Records, metrics: Records = ()) -> None:
    """A panel for each environment, after one for the discovery if `metrics` has validations."""
    envs, rules = group_by(records, "env"), list(group_by(records, "rule"))
    validated = dict.fromkeys(key for row in metrics for key in row if key.startswith(_VALIDATION))
    count = len(envs) + bool(validated)
    rows, columns = math.ceil(count / _COLUMNS), min(count, _COLUMNS)
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():  # type: ignore[arg-type]
        warnings.filterwarnings("ignore", "All-NaN|Mean of empty")  # No episode had ended.
        figure = Figure(figsize=(max(3.6 * columns, 6), 3 * rows + 0.4), layout="constrained")
        panels = [figure.add_subplot(rows, columns, i + 1) for i in range(count)]
        if validated:
            _plot_discovery(panels.pop(0), metrics, list(validated))
        for axes, (env, on_env) in zip(panels, envs.items(), strict=True):
            for rule, runs in group_by(on_env, "rule").items():
                _plot_learning(axes, runs, color=f"C{rules.index(rule)}")
            axes.set(title=env, xlabel="environment steps", ylabel="training return")
            axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        figure.legend(panels[0].lines, rules, loc="outside lower center", ncols=columns)
        with replacing(path) as file:
            figure.savefig(file, format="png", dpi=110)


def _plot_discovery(axes: Axes, metrics: Records, keys: list[str]) -> None:
    for key in keys:
        steps, scores = zip(
            *((row["step"], row[key]) for row in metrics if key in row), strict=True
        )
        color = "black" if len(keys) == 1 else None
        axes.plot(steps, np.array(scores, float), marker="o", markersize=4, color=color)
    axes.set(title="discovery", xlabel="meta-steps", ylabel="score of fresh agents")
    axes.legend(axes.lines, [key.removeprefix(_VALIDATION) for key in keys])


def _plot_learning(axes: Axes, runs: Records, color: str) -> None:
    """The mean over seeds, in a band from the worst seed to the best."""
    steps = runs[0]["curve_steps"]
    returns = np.array([run["curve_returns"] for run in runs], float)  # [seeds, points]
    axes.plot(steps, np.nanmean(returns, axis=0), color=color, marker=".", markersize=3)
    low, high = np.nanmin(returns, axis=0), np.nanmax(returns, axis=0)
    axes.fill_between(steps, low, high, color=color, alpha=0.15, linewidth=0)
