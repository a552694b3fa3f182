"""A study's figure: the held-out score against each swept key, with the baselines as lines."""

import collections
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import LogLocator, MaxNLocator

from disco._src.core.settings import parse_value
from disco._src.evaluation.summary import plots
from disco._src.evaluation.summary.scores import listed
from disco._src.evaluation.summary.standings import Standing
from disco._src.report.conditions import Axis, Condition
from disco._src.report.study import StudyScores

_MAX_LINES = 6  # In a panel. Beyond that, as in a random search, its points are not joined.
_MIN_LABEL = 8  # Characters. With less room for each, names stand upright.
_LOG_RANGE = (
    8  # Values that span this factor get a logarithmic axis, unless they are evenly spaced.
)
_PANEL_HEIGHT = 2.0
_LEGEND_HEIGHT = 0.5  # Of a panel's own, which names its lines.
_CHARACTERS = 70  # That fit across the panels of a row.
_MEAN = "mean of discoveries"
_ONE = "one discovery"
_FAILED = "failed discovery"
_UNSCORED = "unscored discovery"
_MARKS = (_MEAN, _ONE, _FAILED, _UNSCORED)
_DASHES = ("--", ":", "-.", (0, (6, 2, 1, 2, 1, 2)))


def study_figure(study: StudyScores, standing: Standing) -> Figure:
    """A panel for each key. Call this inside `plots.styled`."""
    varied = [axis for axis in study.axes if len(axis.labels) > 1]
    shown = varied or [Axis("", "", {"": study.conditions[0].label})]
    columns = min(len(shown), 2)
    rows = math.ceil(len(shown) / columns)
    height = 0.5 + rows * (_PANEL_HEIGHT + _LEGEND_HEIGHT * (len(shown) > 1))
    figure = Figure(figsize=(plots.TEXT_WIDTH, height), layout="constrained")
    shared: dict[str, Line2D] = {}
    for place, axis in enumerate(shown):
        panel = figure.add_subplot(rows, columns, place + 1, sharey=next(iter(figure.axes), None))
        places = _set_axis(panel, axis, _CHARACTERS // columns)
        others = [x for x in varied if x is not axis]
        _plot_conditions(panel, study, standing, axis, places, others)
        shared |= {label: x for x in panel.lines if (label := str(x.get_label())) in _MARKS}
        shared |= _plot_baselines(panel, study.baselines, standing)
        if place % columns == 0:
            panel.set_ylabel(f"held-out IQM, {'normalised' if standing.scaled else 'raw'}")
    side_by_side = (_CHARACTERS + 36) // (8 + max(map(len, shared), default=0))
    figure.legend(shared.values(), shared, loc="outside lower center", ncols=max(side_by_side, 1))
    figure.suptitle(plots.wrapped(f"Held out: {listed(standing.envs)}", _CHARACTERS), size=7.5)
    return figure


def _set_axis(panel: Axes, axis: Axis, characters: int) -> dict[str, float]:
    """Gives each value's place, from 0 to 1 along the axis."""
    labels = list(axis.labels.values())
    values = ticks = np.arange(len(labels), dtype=float)
    is_log = False
    if _is_numeric(axis):
        values = ticks = np.array([*map(parse_value, labels)], float)
        gaps = np.diff(np.sort(values))
        is_log = 0 < _LOG_RANGE * values.min() <= values.max() and not np.allclose(gaps, gaps[0])
        if sum(len(label) + 2 for label in labels) > characters:
            ticks = _round_numbers(values.min(), values.max(), is_log)
            labels = [f"{tick:g}" for tick in ticks]
    if is_log:
        values, ticks = np.log(values), np.log(ticks)
    places, ticks = ((x - values.min()) / (np.ptp(values) or 1) for x in (values, ticks))
    if (width := characters // len(labels)) >= _MIN_LABEL or _is_numeric(axis):
        panel.set_xticks(ticks, [plots.wrapped(x, max(width, _MIN_LABEL)) for x in labels])
    else:
        panel.set_xticks(ticks, [plots.wrapped(x, 2 * _MIN_LABEL, 1) for x in labels], rotation=90)
    margin = 0.5 / min(len(places), 6)
    panel.set_xlim(-margin, places.max() + margin)
    panel.set_xlabel(plots.wrapped(axis.title, characters))
    panel.grid(False, axis="x")
    return dict(zip(axis.labels, places.tolist(), strict=True))


def _round_numbers(low: float, high: float, is_log: bool) -> np.ndarray:
    """A few between `low` and `high`."""
    steps = (1, 3) if is_log and high < 300 * low else (1,)
    locator = LogLocator(subs=steps, numticks=6) if is_log else MaxNLocator(4)
    ticks = np.asarray(locator.tick_values(low, high))
    return ticks[(low <= ticks) & (ticks <= high)]


def _plot_conditions(
    panel: Axes,
    study: StudyScores,
    standing: Standing,
    axis: Axis,
    places: dict[str, float],
    others: Sequence[Axis],
) -> None:
    """A line for each setting of the `others`. Each discovery is a dot beside its condition."""
    lines = collections.defaultdict(list)
    for condition in study.conditions:
        name = ", ".join(f"{x.title}={x.labels[condition.values[x.key]]}" for x in others)
        lines[name].append(condition)
    is_joined = len(lines) <= _MAX_LINES and _is_numeric(axis)
    shown = lines if len(lines) <= _MAX_LINES else {"": study.conditions}
    values = {label: float(iqm.value) for label, iqm in standing.iqms.items()}
    drawn = []
    for index, (name, conditions) in enumerate(shown.items()):
        shift = 0.05 * (index - (len(shown) - 1) / 2)
        placed = [(places[x.values.get(axis.key, "")] + shift, x) for x in conditions]
        placed.sort(key=lambda pair: pair[0])
        means = [values.get(condition.label, np.nan) for _, condition in placed]
        pen: dict[str, Any] = {"color": f"C{index}", "linestyle": "-" if is_joined else ""}
        drawn += panel.plot([x for x, _ in placed], means, marker="o", ms=4, zorder=3, **pen)
        drawn[-1].set_label(plots.wrapped(name or _MEAN, _CHARACTERS // 2, 2))
        for x, condition in placed:
            _plot_spread(panel, x, condition, study, standing, pen["color"])
    if len(drawn) > 1:
        names = [str(line.get_label()) for line in drawn]
        panel.legend(drawn, names, loc="lower center", bbox_to_anchor=(0.5, 1))


def _plot_spread(
    panel: Axes, x: float, condition: Condition, study: StudyScores, standing: Standing, color: str
) -> None:
    """Its interval and its discoveries. Those with no score are marked at the bottom."""
    if condition.label in standing.iqms:
        _, low, high = standing.iqms[condition.label]
        panel.plot([x, x], [low, high], marker="_", ms=4, color=color, linewidth=0.8)
        each = standing.iqms_by_discovery(condition.label)
        dots: dict[str, Any] = {"color": color, "alpha": 0.6, "ms": 5, "mew": 0, "label": _ONE}
        panel.plot(np.full(len(each), x + 0.018), each, ".", **dots)
    for row, point in enumerate(study.missing(condition)):
        label, marker = (_FAILED, "x") if point.status == "failed" else (_UNSCORED, "o")
        pen: dict[str, Any] = {"color": "C3", "ms": 4, "mfc": "none", "label": label}
        panel.plot(x, 0.04 + 0.045 * row, marker, transform=panel.get_xaxis_transform(), **pen)


def _plot_baselines(panel: Axes, names: Sequence[str], standing: Standing) -> dict[str, Line2D]:
    """Each a line in the band of its interval. Gives the lines by label."""
    lines = {}
    for index, name in enumerate(x for x in names if x in standing.iqms):
        value, low, high = map(float, standing.iqms[name])
        color = ("black", "C5", "C8")[index % 3]
        label = plots.wrapped(name, _CHARACTERS // 2, 2)
        lines[label] = panel.axhline(value, color=color, ls=_DASHES[index % 4], lw=1, label=label)
        if not np.isnan(low):
            panel.axhspan(low, high, color=color, alpha=0.07, linewidth=0)
    panel.use_sticky_edges = False
    return lines


def _is_numeric(axis: Axis) -> bool:
    values = map(parse_value, axis.labels.values())
    return all(type(x) in (int, float) and abs(x) < 1e30 for x in values)
