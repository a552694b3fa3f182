"""The figures: of discoveries, of learning, and of scores over all environments."""

import contextlib
import hashlib
import math
import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, MaxNLocator, NullFormatter

from disco._src.evaluation.summary.scores import (
    Records,
    Scores,
    group_by,
    learning_curve,
    printable,
)
from disco._src.evaluation.summary.statistics import Interval, performance_profile
from disco._src.runs.metrics_log import VALIDATION_SCORE
from disco._src.storage.files import replacing

Item = TypeVar("Item")

TEXT_WIDTH = 5.5  # Inches. Every figure is this wide, so a paper takes it unscaled.
_PANELS_ON_A_PAGE = 12
_PANEL_HEIGHT = 1.55
_LINE_HEIGHT = 0.14
_CHARACTERS = 78  # That fit across a figure.
_MAX_LINES = 4
_HEALTH = ("policy_entropy", "gradient_norm", "gradient_agreement")
_MAX_POINTS = 100
_MAX_SEEDS_DRAWN = 40  # In a panel. More lines would hide the means.
_MAX_NAMES_IN_LEGEND = 40  # As many as there are pens.
_ROUNDING = 1e-5
_STYLE: Any = {
    "text.parse_math": False,  # Names come from users, and stay text.
    "pdf.fonttype": 42,  # Publishers refuse the default, Type 3.
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.formatter.useoffset": False,  # An offset is easy to miss, and runs into the title.
    "axes.grid": True,
    "grid.alpha": 0.25,
    "font.size": 7,
    "axes.titlesize": 7.5,
    "axes.linewidth": 0.6,
    "lines.linewidth": 1.2,
    "grid.linewidth": 0.5,
    "figure.dpi": 200,
    "legend.frameon": False,
}


@contextlib.contextmanager
def styled() -> Iterator[None]:
    """Make and save figures inside this."""
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        yield


def save_curves(path: Path, records: Records) -> None:
    """A panel for each environment."""
    rules, envs = list(group_by(records, "rule")), group_by(records, "env")
    with styled():
        figure, panels = make_panels(len(envs), rules)
        plot_learning(panels, envs, "rule", rules)
        with replacing(path) as file:
            figure.savefig(file, format="png")


def discovery_pages(runs: Mapping[str, Records]) -> list[Figure]:
    """The panels of `discovery_curves`, in figures that each fit a page."""
    return [discovery_curves(runs, keys) for keys in pages_of(_discovery_keys(runs))]


def discovery_curves(runs: Mapping[str, Records], keys: Sequence[str] = ()) -> Figure:
    """The validation scores and the meta-gradient's health, from each run's metrics."""
    keys = keys or _discovery_keys(runs)
    figure, panels = make_panels(len(keys), list(runs))
    for axes, key in zip(panels, keys, strict=True):
        for index, metrics in enumerate(runs.values()):
            _plot_metric(axes, metrics, key, pen_of(index))
        if key == "gradient_norm":
            logarithmic_if_wide(axes)
    return figure


def learning_curves(records: Records, methods: Sequence[str] = ()) -> Figure:
    """A method's place in `methods`, if they are given, chooses its colour."""
    present, envs = group_by(records, "method"), group_by(records, "env")
    methods = list(dict.fromkeys([*methods, *present]))
    figure, panels = make_panels(len(envs), [x for x in methods if x in present], methods=methods)
    plot_learning(panels, envs, "method", methods)
    return figure


def interquartile_means(
    iqms: Mapping[str, Interval], methods: Sequence[str] = (), normalized: bool = True
) -> Figure:
    """Best first. A method's place in `methods`, if they are given, chooses its colour."""
    shown = sorted(iqms, key=lambda method: -float(iqms[method].value))[:_MAX_NAMES_IN_LEGEND]
    lines = 2 if len(shown) <= 20 else 1
    labels = [wrapped(method, _CHARACTERS // 2, lines) for method in shown]
    row_height = 0.03 + _LINE_HEIGHT * max(label.count("\n") + 1 for label in labels)
    figure = Figure(figsize=(TEXT_WIDTH, 0.5 + row_height * len(shown)), layout="constrained")
    axes = figure.add_subplot()
    axes.use_sticky_edges = False  # Or the lowest bar would seem to run off the panel.
    for row, method in enumerate(shown):
        value, low, high = iqms[method]
        color = pen_of([*methods, *iqms].index(method))["color"]
        if not np.isnan(low):
            axes.barh(row, high - low, 0.5, low, color=color, alpha=0.35, linewidth=0)
        axes.plot([value], [row], "o", color=color, markersize=4)
    axes.set_yticks(range(len(shown)), labels)
    scale = "normalised" if normalized else "raw"
    axes.set(xlabel=f"interquartile mean of {scale} scores", ylim=(len(shown) - 0.5, -0.5))
    return figure


def performance_profiles(
    scores: Scores, methods: Sequence[str] = (), normalized: bool = True, what: str = "score"
) -> Figure:
    figure, [axes] = make_panels(1, list(scores), methods=methods)
    seen = np.concatenate([x for per_env in scores.values() for x in per_env], axis=None)
    seen = np.union1d(seen, [0, 1] if normalized else [])
    margin = 0.02 * (np.ptp(seen) or 1)
    thresholds = np.array([seen[0] - margin, *seen, seen[-1] + margin])
    for method, per_env in scores.items():
        pen = pen_of([*methods, *scores].index(method))
        axes.step(thresholds, performance_profile(per_env, thresholds), where="post", **pen)
    scale = "normalised" if normalized else "raw"
    axes.set(xlabel=f"{scale} {what}", ylabel="fraction of runs above it")
    return figure


def hide_rounding(axes: Axes) -> None:
    """Keeps a constant flat, where the axis would magnify its float32 rounding to a zigzag."""
    x, (low, high) = axes.dataLim.x0, axes.dataLim.intervaly
    if 0 < high - low < _ROUNDING * abs(high):
        axes.update_datalim([(x, 0.95 * high), (x, 1.05 * high)])


def logarithmic_if_wide(axes: Axes) -> None:
    """For a positive quantity, one spike of which would flatten the rest."""
    low, high = axes.dataLim.intervaly
    if high > 10 * low > 0:
        axes.set_yscale("log")
        axes.yaxis.set_major_formatter("{x:g}")
        axes.yaxis.set_minor_formatter(NullFormatter())


def pen_of(index: int) -> dict[str, Any]:
    return {"color": f"C{index % 10}", "linestyle": ("-", "--", ":", "-.")[index // 10 % 4]}


def wrapped(name: str, width: int, lines: int = _MAX_LINES) -> str:
    """In lines of `width` characters. One that is too long ends in a hash, to tell it apart."""
    name = printable(name)
    up_to = f"{{0,{width - 1}}}"
    found = [""]
    for word in re.findall(rf"[^/:, -]{up_to}(?:[/:, -]|$)|[^_]{up_to}.", name):
        if len(found[-1] + word) > width:
            found.append("")
        found[-1] += word
    if len(found) > lines:
        found = [name[start : start + width] for start in range(0, len(name), width)]
    if len(found) > lines:
        ending = "…" + hashlib.sha256(name.encode()).hexdigest()[:4]
        found = [*found[: lines - 1], found[lines - 1][: -len(ending)] + ending]
    return "\n".join(found)


def pages_of(panels: Sequence[Item], most: int = _PANELS_ON_A_PAGE) -> list[Sequence[Item]]:
    """In parts whose figures each fit a page."""
    return [panels[start : start + most] for start in range(0, len(panels), most)]


def set_title(axes: Axes, name: str) -> None:
    """The whole name, within the panel's share of the figure."""
    grid = axes.get_gridspec()
    assert grid is not None
    axes.set_title(wrapped(name, (_CHARACTERS - 12) // grid.ncols))


def make_panels(
    count: int, names: Sequence[str], max_columns: int = 3, methods: Sequence[str] = ()
) -> tuple[Figure, list[Axes]]:
    """A grid of panels, over a legend that gives each name its pen."""
    columns = 2 if count == 4 else min(count, max_columns)
    rows = math.ceil(count / columns)
    names = names[:_MAX_NAMES_IN_LEGEND]
    # Many names share a few lines, or the legend would fill the page.
    width, lines = (_CHARACTERS - 8, 2) if len(names) <= 6 else (_CHARACTERS // 2 - 8, 1)
    labels = [wrapped(name, width, lines) for name in names]
    # The sample of the line takes the room of 8 characters.
    longest = max(len(line) for label in labels for line in label.splitlines() or [""])
    side_by_side = max(1, min(len(labels), (_CHARACTERS + 8) // (longest + 8)))
    legend_lines = math.ceil(sum(label.count("\n") + 1 for label in labels) / side_by_side)
    height = _PANEL_HEIGHT * rows + 0.5 * (rows == 1) + _LINE_HEIGHT * legend_lines + 0.1
    figure = Figure(figsize=(TEXT_WIDTH, height), layout="constrained")
    add_legend(figure, labels, [[*methods, *names].index(name) for name in names], side_by_side)
    return figure, [figure.add_subplot(rows, columns, i + 1) for i in range(count)]


def add_legend(figure: Figure, labels: Sequence[str], pens: Sequence[int], columns: int) -> None:
    samples = [Line2D([], [], **pen_of(pen)) for pen in pens]
    figure.legend(samples, labels, loc="outside lower center", ncols=columns)


def _discovery_keys(runs: Mapping[str, Records]) -> list[str]:
    keys = (key for metrics in runs.values() for row in metrics for key in row)
    return [*dict.fromkeys(key for key in keys if key.startswith(VALIDATION_SCORE)), *_HEALTH]


def _plot_metric(axes: Axes, metrics: Records, key: str, pen: Mapping[str, Any]) -> None:
    points = np.array([(r["step"], r[key]) for r in metrics if isinstance(r.get(key), int | float)])
    if len(points):
        spans = np.array_split(points, min(len(points), _MAX_POINTS))
        axes.plot(*np.transpose([span.mean(axis=0) for span in spans]), **pen)
        axes.lines[-1].set_marker("." if len(points) < 30 else "")
        hide_rounding(axes)
    if key.startswith(VALIDATION_SCORE):
        set_title(axes, "discovery: " + key.removeprefix(VALIDATION_SCORE))
        axes.set_ylabel("score of fresh agents")
    else:
        axes.set_title(key.replace("_", " "))
    axes.set_xlabel("meta-steps")
    axes.xaxis.set_major_locator(MaxNLocator(4, integer=True))


def plot_learning(
    panels: Sequence[Axes], envs: Mapping[str, Records], field: str, names: list[str]
) -> None:
    """The mean over seeds, in its 95% interval. Seeds that are too few for one are each drawn."""
    for axes, (env, on_env) in zip(panels, envs.items(), strict=True):
        for name, runs in group_by(on_env, field).items():
            steps, returns, (mean, low, high) = learning_curve(runs)
            pen = pen_of(names.index(name))
            axes.plot(steps, mean, marker=".", markersize=2.5, zorder=3, **pen)
            if not np.isnan(low).all():
                # A point with no interval pinches the band, so that its neighbours' are drawn.
                ends = np.fmin(low, mean), np.fmax(high, mean)
                axes.fill_between(steps, *ends, color=pen["color"], alpha=0.15, linewidth=0)
            elif len(runs) > 1 and len(on_env) <= _MAX_SEEDS_DRAWN:
                axes.plot(steps, returns.T, marker=".", markersize=1, lw=0.5, alpha=0.3, **pen)
        if not any(len(line.get_xydata()) for line in axes.lines):  # type: ignore[arg-type]
            text = "no curve: too few\nepisodes ended\nin training"
            axes.text(0.5, 0.5, text, ha="center", va="center", transform=axes.transAxes)
            axes.set_yticks([])
        hide_rounding(axes)
        set_title(axes, env)
        axes.set(xlabel="environment steps", ylabel="training return")
        axes.set_xlim(0, 1.03 * max(1, *(run["steps"] for run in on_env)))
        axes.xaxis.set_major_locator(MaxNLocator(4))
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
