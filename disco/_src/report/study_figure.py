"""A study's figure: the held-out score against each swept key, with the baselines as lines."""

import collections
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from disco._src.core.settings import parse_value
from disco._src.evaluation.summary import plots
from disco._src.evaluation.summary.scores import listed
from disco._src.evaluation.summary.standings import Standing
from disco._src.report.conditions import Axis, Condition
from disco._src.report.study import StudyScores

_MAX_LINES = 6  # In a panel. Beyond that, as in a random search, its points are not joined.
_MAX_TICKS = 10
_LOG_RANGE = (
    8  # Values that span this factor get a logarithmic axis, unless they are evenly spaced.
)
_PANEL_HEIGHT = 2.3
_CHARACTERS = 70  # That fit across the panels of a row.
_DASHES = ("--", ":", "-.", (0, (6, 2, 1, 2, 1, 2)))


def study_figure(study: StudyScores, standing: Standing) -> Figure:
    """A panel for each key. Call this inside `plots.styled`."""
    varied = [axis for axis in study.axes if len(axis.labels) > 1]
    shown = varied or [Axis("", "", {"": study.conditions[0].label})]
    columns = min(len(shown), 2)
    rows = -(-len(shown) // columns)
    figure = Figure(figsize=(plots.TEXT_WIDTH, 0.3 + _PANEL_HEIGHT * rows), layout="constrained")
    for place, axis in enumerate(shown):
        panel = figure.add_subplot(rows, columns, place + 1, sharey=next(iter(figure.axes), None))
        places = _set_axis(panel, axis, _CHARACTERS // columns)
        others = [x for x in varied if x is not axis]
        _plot_conditions(panel, study, standing, axis, places, others)
        _plot_baselines(panel, study.baselines, standing)
        if place % columns == 0:
            panel.set_ylabel(f"held-out IQM, {'normalised' if standing.scaled else 'raw'}")
        panel.legend(loc="upper center", bbox_to_anchor=(0.5, -0.22), ncols=4 // columns**2)
    figure.suptitle(plots.wrapped(f"Held out: {listed(standing.envs)}", _CHARACTERS), size=7.5)
    return figure


def _set_axis(panel: Axes, axis: Axis, characters: int) -> dict[str, float]:
    """Gives each value's place, from 0 to 1 along the axis."""
    numbers = [parse_value(label) for label in axis.labels.values()]
    places = np.arange(len(numbers), dtype=float)
    if all(type(x) in (int, float) and abs(x) < 1e30 for x in numbers):
        places = np.array(numbers, float)
        gaps = np.diff(np.sort(places))
        if 0 < _LOG_RANGE * places.min() <= places.max() and not np.allclose(gaps, gaps[0]):
            places = np.log(places)
    places = (places - places.min()) / (np.ptp(places) or 1)
    # Of many values, those nearest to even steps are named.
    steps = places if len(places) <= _MAX_TICKS else np.linspace(0, 1, _MAX_TICKS // 2)
    named = np.unique(np.abs(places - steps[:, None]).argmin(axis=1))
    labels = [plots.wrapped(x, max(characters // len(named), 8)) for x in axis.labels.values()]
    panel.set_xticks(places[named], [labels[index] for index in named])
    margin = 0.5 / min(len(places), 6)
    panel.set_xlim(-margin, places.max() + margin)
    panel.set_xlabel(plots.wrapped(axis.title, characters))
    panel.grid(False, axis="x")
    return dict(zip(axis.labels, places.tolist(), strict=True))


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
    is_joined = len(lines) <= _MAX_LINES and _is_ordered(axis)
    shown = lines if len(lines) <= _MAX_LINES else {"": study.conditions}
    for index, (name, conditions) in enumerate(shown.items()):
        shift = 0.03 * (index - (len(shown) - 1) / 2)
        placed = [(places[x.values.get(axis.key, "")] + shift, x) for x in conditions]
        placed.sort(key=lambda pair: pair[0])
        pen: dict[str, Any] = {"color": f"C{index}", "linestyle": "-" if is_joined else ""}
        values = {label: float(iqm.value) for label, iqm in standing.iqms.items()}
        means = [values.get(condition.label, np.nan) for _, condition in placed]
        label = plots.wrapped(name or "mean of discoveries", _CHARACTERS // 2, 2)
        panel.plot([x for x, _ in placed], means, marker="o", ms=4, zorder=3, label=label, **pen)
        for x, condition in placed:
            _plot_spread(panel, x, condition, study, standing, pen["color"])
    if len(shown) == 1:
        panel.plot([], [], ".", color="C0", alpha=0.5, ms=3.5, label="one discovery")


def _plot_spread(
    panel: Axes, x: float, condition: Condition, study: StudyScores, standing: Standing, color: str
) -> None:
    """Its interval, its discoveries, and how many of those are missing."""
    if condition.label in standing.iqms:
        _, low, high = standing.iqms[condition.label]
        panel.plot([x, x], [low, high], marker="_", ms=4, color=color, linewidth=0.8)
        each = standing.iqms_by_discovery(condition.label)
        panel.plot(np.full(len(each), x + 0.012), each, ".", color=color, alpha=0.5, ms=3.5, mew=0)
    if missing := study.missing(condition):
        what = "failed" if all(point.status == "failed" for point in missing) else "missing"
        text = f"{len(missing)} of {len(condition.points)} {what}"
        place: dict[str, Any] = {"transform": panel.get_xaxis_transform(), "rotation": 90}
        panel.text(x, 0.02, text, ha="right", va="bottom", color="C3", size=6, **place)


def _plot_baselines(panel: Axes, names: Sequence[str], standing: Standing) -> None:
    for index, name in enumerate(x for x in names if x in standing.iqms):
        value, low, high = map(float, standing.iqms[name])
        color = ("black", "C5", "C8")[index % 3]
        label = plots.wrapped(name, _CHARACTERS // 2, 2)
        panel.axhline(value, color=color, linestyle=_DASHES[index % 4], linewidth=1, label=label)
        if not np.isnan(low):
            panel.axhspan(low, high, color=color, alpha=0.07, linewidth=0)
    panel.use_sticky_edges = False


def _is_ordered(axis: Axis) -> bool:
    return all(type(parse_value(label)) in (int, float) for label in axis.labels.values())
