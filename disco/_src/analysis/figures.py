"""The figure and the table of one rule's analysis."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure, SubFigure
from matplotlib.ticker import EngFormatter, MaxNLocator

from disco._src.analysis.lifetime import Snapshot
from disco._src.evaluation.summary.plots import TEXT_WIDTH, hide_rounding, pages_of, wrapped
from disco._src.evaluation.summary.scores import number, printable

NOTE = (
    "Top: a least-squares fit of the policy's update by familiar terms, over one agent's lifetime. "
    "Middle: how much each target moves, as a fraction of its update, for one standard deviation "
    "of an input some steps ahead. Bottom: R² of linear probes on unseen trajectories, for the "
    "rewards over the next steps and the policy's entropy after them. The last two are means "
    "over the lifetime."
)
_DISCOVERED = ("logits", "y", "z")  # The other heads' targets are hand-written.


def term_rows(snapshots: Sequence[Snapshot]) -> list[dict[str, str]]:
    return [
        {
            "steps": f"{snapshot.steps:,}",
            "return": number(snapshot.mean_return),
            **{name: number(x) for name, x in snapshot.terms.coefficients.items()},
            "explained": number(snapshot.terms.explained),
        }
        for snapshot in snapshots
    ]


def analysis_figure(snapshots: Sequence[Snapshot]) -> Figure:
    figure = Figure(figsize=(TEXT_WIDTH, 7.5), layout="constrained")
    top, middle, bottom = figure.subfigures(3, squeeze=False)[:, 0]
    coefficients, fractions = top.subplots(1, 2)
    _plot_over_lifetime(coefficients, snapshots, [s.terms.coefficients for s in snapshots])
    together = [{**s.terms.explained_alone, "all together": s.terms.explained} for s in snapshots]
    _plot_over_lifetime(fractions, snapshots, together)
    coefficients.set_title("coefficients in the policy's update")
    fractions.set(title="fraction of it explained, by each term alone", ylim=(-0.02, 1.02))
    _legend_below(top, fractions)

    if heads := [head for head in _DISCOVERED if head in snapshots[0].sensitivity]:
        for axes, head in zip(middle.subplots(1, len(heads), squeeze=False)[0], heads, strict=True):
            _plot_sensitivity(axes, head, [s.sensitivity.get(head, {}) for s in snapshots])
        _legend_below(middle, axes)
    _plot_probes(bottom.subplots(), snapshots)
    return figure


def scalars_pages(by_env: Mapping[str, Sequence[Snapshot]]) -> list[Figure]:
    """The panels of `scalars_figure`, in figures that each fit a page."""
    return [scalars_figure(by_env, names) for names in pages_of(_scalar_names(by_env), most=28)]


def _scalar_names(by_env: Mapping[str, Sequence[Snapshot]]) -> list[str]:
    names = dict.fromkeys(name for x in by_env.values() for name in x[0].scalars)
    return sorted(names, key=lambda name: "/" in name)


def scalars_figure(by_env: Mapping[str, Sequence[Snapshot]], names: Sequence[str] = ()) -> Figure:
    """A panel for each scalar that a rule logs, with a line for each environment."""
    names = names or _scalar_names(by_env)
    columns = min(len(names), 4)
    rows = math.ceil(len(names) / columns)
    figure = Figure(figsize=(TEXT_WIDTH, rows + 0.8), layout="constrained")
    for place, name in enumerate(names, start=1):
        axes = figure.add_subplot(rows, columns, place)
        for env, snapshots in by_env.items():
            series = np.concatenate([x.scalars.get(name, []) for x in snapshots])
            axes.plot((np.arange(len(series)) + 0.5) / len(series), series, label=wrapped(env, 34))
        hide_rounding(axes)
        axes.set_title(wrapped(name, 20), fontsize=6.5)
        axes.set(xlim=(0, 1), xticks=(0, 0.5, 1))
        axes.tick_params(labelsize=6)
    figure.supxlabel("fraction of the lifetime", fontsize=7)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside upper center", ncols=2)
    return figure


def _legend_below(row: SubFigure, axes: Axes) -> None:
    """For a row whose panels share the colours of `axes`."""
    if axes.lines:
        row.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=4)


def _plot_over_lifetime(
    axes: Axes, snapshots: Sequence[Snapshot], values: Sequence[Mapping[str, float | None]]
) -> None:
    for name in dict.fromkeys(name for row in values for name in row):
        series = np.array([row.get(name) for row in values], float)
        color = "black" if name == "all together" else None
        axes.plot([s.steps for s in snapshots], series, ".-", color=color, label=printable(name))
    hide_rounding(axes)
    axes.set_xlabel("environment steps")
    axes.xaxis.set_major_locator(MaxNLocator(4))
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))


def _plot_sensitivity(axes: Axes, head: str, tables: Sequence[Mapping[str, list[float]]]) -> None:
    for name in tables[0]:
        series = np.mean([table[name] for table in tables], axis=0)
        source = name.removeprefix("target ")
        color = f"C{[x for x in tables[0] if not x.startswith('target ')].index(source)}"
        style = "-" if name == source else "--"
        axes.plot(series, style, color=color, label=printable(name), marker=".", markersize=3)
    title = "policy" if head == "logits" else head
    axes.set_ylim(1e-4, max(2 * axes.get_ylim()[1], 1))  # First, as there may be nothing to scale.
    axes.set(title=f"sensitivity of\nthe {title} target", xlabel="steps ahead", yscale="log")
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
    axes.yaxis.set_major_formatter("{x:g}")  # The default is in math text, which is switched off.


def _plot_probes(axes: Axes, snapshots: Sequence[Snapshot]) -> None:
    heads = list(snapshots[0].probes)
    futures = list(dict.fromkeys(what for row in snapshots[0].probes.values() for what in row))
    scores = [[[s.probes.get(h, {}).get(f) for h in heads] for f in futures] for s in snapshots]
    means = np.ma.masked_invalid(np.array(scores, float)).clip(min=0).mean(axis=0)
    axes.imshow(means, cmap="Blues", vmin=0, vmax=1, aspect="auto")
    for (row, column), value in np.ma.ndenumerate(means):
        color = "white" if value > 0.6 else "black"
        axes.text(column, row, f"{value:.2f}", ha="center", va="center", color=color)
    axes.set_xticks(range(len(heads)), [printable(h).replace(" ", "\n", 1) for h in heads])
    axes.set_yticks(range(len(futures)), futures)
    axes.set_title("what each prediction encodes (R²)")
    axes.grid(False)
