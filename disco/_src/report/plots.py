"""The figures: of discoveries, of learning, and of scores over all environments."""

import contextlib
import math
import warnings
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, MaxNLocator

from disco._src.evaluation.statistics import (
    interquartile_mean,
    mean_over_seeds,
    performance_profile,
)
from disco._src.meta.metrics import VALIDATION_SCORE
from disco._src.report.summary import Records, Scores, group_by, printable
from disco._src.storage.files import replacing

_PANEL_WIDTH, _PANEL_HEIGHT = 3.6, 3.0
_HEALTH = ("policy_entropy", "gradient_norm", "gradient_agreement")
_MAX_POINTS = 100
_ROUNDING = 1e-5
_MAX_LABEL_LENGTH = 70
_STYLE: Any = {
    "text.parse_math": False,  # Names come from users, and stay text.
    "pdf.fonttype": 42,  # Publishers refuse the default, Type 3.
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.formatter.useoffset": False,  # An offset is easy to miss, and runs into the title.
    "axes.grid": True,
    "grid.alpha": 0.25,
    "axes.titlesize": 11,
    "legend.frameon": False,
    "legend.fontsize": 9,
}


@contextlib.contextmanager
def styled() -> Iterator[None]:
    """Make and save figures inside this."""
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        yield


def save_curves(path: Path, records: Records, metrics: Records = ()) -> None:
    """A panel for each environment, after one for each validation curve in `metrics`."""
    validated = _validation_keys([metrics])
    rules, envs = list(group_by(records, "rule")), group_by(records, "env")
    with styled():
        figure, panels = make_panels(len(validated) + len(envs), rules, max_columns=4)
        for axes, key in zip(panels, validated, strict=False):
            _plot_metric(axes, metrics, key, {"color": "black"})
        _plot_learning(panels[len(validated) :], envs, "rule", rules)
        with replacing(path) as file:
            figure.savefig(file, format="png", dpi=110)


def discovery_curves(runs: Mapping[str, Records]) -> Figure:
    """The validation scores and the meta-gradient's health, from each run's metrics."""
    keys = [*_validation_keys(list(runs.values())), *_HEALTH]
    figure, panels = make_panels(len(keys), list(runs), max_columns=2 if len(keys) == 4 else 3)
    for axes, key in zip(panels, keys, strict=True):
        for index, metrics in enumerate(runs.values()):
            _plot_metric(axes, metrics, key, pen_of(index))
    return figure


def learning_curves(records: Records) -> Figure:
    methods, envs = list(group_by(records, "method")), group_by(records, "env")
    figure, panels = make_panels(len(envs), methods)
    _plot_learning(panels, envs, "method", methods)
    return figure


def interquartile_means(scores: Scores, methods: Sequence[str] = ()) -> Figure:
    """A method's place in `methods`, if they are given, chooses its colour."""
    figure = Figure(figsize=(9, 0.9 + 0.32 * len(scores)), layout="constrained")
    axes = figure.add_subplot()
    axes.use_sticky_edges = False  # Or the lowest bar would seem to run off the panel.
    for row, (method, per_env) in enumerate(scores.items()):
        value, low, high = interquartile_mean(per_env)
        color = pen_of([*methods, *scores].index(method))["color"]
        if not np.isnan(low):
            axes.barh(row, high - low, 0.4, low, color=color, alpha=0.35, linewidth=0)
        axes.plot([value], [row], "o", color=color)
    axes.set_yticks(range(len(scores)), map(shortened, scores), fontsize=9)
    axes.set(xlabel="interquartile mean of normalised scores", ylim=(len(scores) - 0.5, -0.5))
    return figure


def performance_profiles(scores: Scores, methods: Sequence[str] = ()) -> Figure:
    figure, [axes] = make_panels(1, list(scores), methods=methods)
    seen = np.concatenate([x for per_env in scores.values() for x in per_env], axis=None)
    thresholds = np.union1d(seen, [min(seen.min(), 0) - 0.02, max(seen.max(), 1) + 0.02])
    for method, per_env in scores.items():
        pen = pen_of([*methods, *scores].index(method))
        axes.step(thresholds, performance_profile(per_env, thresholds), where="post", **pen)
    axes.set(xlabel="normalised score", ylabel="fraction of runs above it")
    return figure


def hide_rounding(axes: Axes) -> None:
    """Keeps a constant flat, where the axis would magnify its float32 rounding to a zigzag."""
    x, (low, high) = axes.dataLim.x0, axes.dataLim.intervaly
    if 0 < high - low < _ROUNDING * abs(high):
        axes.update_datalim([(x, 0.95 * high), (x, 1.05 * high)])


def pen_of(index: int) -> dict[str, Any]:
    return {"color": f"C{index % 10}", "linestyle": ("-", "--", ":", "-.")[index // 10 % 4]}


def shortened(name: str, length: int = _MAX_LABEL_LENGTH) -> str:
    name = printable(name)
    return name if len(name) <= length else f"{name[: length // 3]}…{name[-2 * length // 3 :]}"


def make_panels(
    count: int, names: Sequence[str], max_columns: int = 3, methods: Sequence[str] = ()
) -> tuple[Figure, list[Axes]]:
    """A grid of panels, over a legend that gives each name its pen."""
    rows, columns = math.ceil(count / max_columns), min(count, max_columns)
    width, labels = max(_PANEL_WIDTH * columns, 9), [shortened(name) for name in names]
    # About 13 characters fit in an inch, and the sample of the line takes the room of 8.
    side_by_side = max(1, min(len(labels), int(13 * width / (max(map(len, labels)) + 8))))
    height = _PANEL_HEIGHT * rows + 0.22 * math.ceil(len(labels) / side_by_side) + 0.2
    figure = Figure(figsize=(width, height), layout="constrained")
    samples = [Line2D([], [], **pen_of([*methods, *names].index(name))) for name in names]
    figure.legend(samples, labels, loc="outside lower center", ncols=side_by_side)
    return figure, [figure.add_subplot(rows, columns, i + 1) for i in range(count)]


def _validation_keys(runs: Sequence[Records]) -> list[str]:
    keys = (key for metrics in runs for row in metrics for key in row)
    return list(dict.fromkeys(key for key in keys if key.startswith(VALIDATION_SCORE)))


def _plot_metric(axes: Axes, metrics: Records, key: str, pen: Mapping[str, Any]) -> None:
    points = np.array([(r["step"], r[key]) for r in metrics if isinstance(r.get(key), int | float)])
    if len(points):
        spans = np.array_split(points, min(len(points), _MAX_POINTS))
        axes.plot(*np.transpose([span.mean(axis=0) for span in spans]), **pen)
        axes.lines[-1].set_marker("." if len(points) < 30 else "")
        hide_rounding(axes)
    if key.startswith(VALIDATION_SCORE):
        title = shortened("discovery: " + key.removeprefix(VALIDATION_SCORE), 36)
        axes.set(title=title, ylabel="score of fresh agents")
    else:
        axes.set_title(key.replace("_", " "))
    axes.set_xlabel("meta-steps")
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))


def _plot_learning(
    panels: Sequence[Axes], envs: Mapping[str, Records], field: str, names: list[str]
) -> None:
    """The mean over seeds, in Student's 95% interval."""
    for axes, (env, on_env) in zip(panels, envs.items(), strict=True):
        for name, runs in group_by(on_env, field).items():
            curves = [dict(zip(r["curve_steps"], r["curve_returns"], strict=True)) for r in runs]
            steps = sorted({step for curve in curves for step in curve})
            returns = np.array([[curve.get(step) for step in steps] for curve in curves], float)
            (mean, low, high), pen = mean_over_seeds(returns), pen_of(names.index(name))
            axes.plot(steps, mean, marker=".", markersize=3, **pen)
            # A point with no interval pinches the band, so that its neighbours' are still drawn.
            low, high = np.fmin(low, mean), np.fmax(high, mean)
            limits = axes.dataLim.frozen()
            axes.fill_between(steps, low, high, color=pen["color"], alpha=0.15, linewidth=0)
            # Where seeds are missing an interval can be vast, and would flatten every curve.
            axes.dataLim.set(limits)
            whole = ~np.isnan(returns).any(axis=0)
            for end in (low, high):
                axes.update_datalim(np.column_stack([steps, end])[whole])
        hide_rounding(axes)
        axes.set(title=shortened(env, 36), xlabel="environment steps", ylabel="training return")
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
