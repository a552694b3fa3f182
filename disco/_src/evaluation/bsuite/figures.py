"""bsuite's figures: the radar chart of its categories, and each experiment's learning curve."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from disco._src.envs.bsuite.experiments import CATEGORIES, EXPERIMENTS
from disco._src.evaluation.bsuite.scores import TOTAL, by_experiment
from disco._src.evaluation.bsuite.summary import Board, logs_of
from disco._src.evaluation.summary import plots
from disco._src.storage.files import replacing

CURVES_NOTE = (
    "A curve is the mean return of training episodes, over an experiment's settings and seeds. It "
    "leaves out the noise and the scale of rewards. In Deep Sea it is the fraction of episodes "
    "that never went left from the diagonal."
)
_MAX_METHODS = 10
_NAME_WIDTH = 21
# The published agents, best first. Colours are kept for the methods.
_GREYS: list[dict[str, Any]] = [
    {"color": "0.1", "linestyle": "--"},
    {"color": "0.1", "linestyle": ":"},
    {"color": "0.4", "linestyle": "-."},
    {"color": "0.55", "linestyle": "-"},
    {"color": "0.6", "linestyle": "--"},
    {"color": "0.7", "linestyle": ":"},
]


def radar(board: Board) -> Figure:
    """A category that has no experiment here is a gap. The legend gives each total."""
    figure = Figure(figsize=(plots.TEXT_WIDTH, 3.0))  # A layout engine fails on polar labels.
    axes: Any = figure.add_axes((0.08, 0.08, 0.45, 0.825), projection="polar")
    angles = np.linspace(0, 2 * np.pi, len(CATEGORIES) + 1)

    def draw(name: str, scores: dict[str, float], **pen: Any) -> list[float]:
        radii = [scores.get(category, np.nan) for category in (*CATEGORIES, CATEGORIES[0])]
        label = f"{scores[TOTAL]:.2f}  {plots.wrapped(name, _NAME_WIDTH, 2)}"
        axes.plot(angles, radii, label=label, clip_on=False, **pen)
        return radii

    for place, (method, scores) in enumerate([*board.means().items()][:_MAX_METHODS]):
        pen = plots.pen_of(place)
        radii = draw(method, scores, linewidth=1.6, marker="o", markersize=3, zorder=3, **pen)
        if not np.isnan(radii).any():
            axes.fill(angles, radii, color=pen["color"], alpha=0.12, linewidth=0)
    for pen, (agent, scores) in zip(_GREYS, board.published().items(), strict=True):
        draw(f"{agent} (published)", scores, linewidth=0.8, marker=".", markersize=2, **pen)

    axes.set_theta_zero_location("N")
    axes.set_theta_direction(-1)
    axes.set_xticks(angles[:-1], [category.replace("_", "\n") for category in CATEGORIES])
    for label, angle in zip(axes.get_xticklabels(), angles, strict=False):
        label.set_horizontalalignment(
            "center" if not angle else "left" if angle < np.pi else "right"
        )
    axes.tick_params(axis="x", pad=-1)
    axes.set_yticks([0.25, 0.5, 0.75, 1], ["0.25", "0.5", "0.75", "1"], color="0.4", fontsize=6)
    axes.set_ylim(0, 1)
    axes.set_rlabel_position(180 / len(CATEGORIES))
    axes.spines["polar"].set_color("0.7")
    figure.legend(loc="center right", title="total", alignment="left")
    return figure


def curves(board: Board, experiments: Sequence[str] = ()) -> Figure:
    """A panel for each of `experiments`, by default all."""
    experiments = experiments or list(board.experiments)
    figure, panels = plots.make_panels(len(experiments), list(board.passes))
    for place, passes in enumerate(board.passes.values()):
        seeds = [by_experiment(logs_of(x)) for x in passes]
        for axes, name in zip(panels, experiments, strict=True):
            logs = [log for seed in seeds for log in seed[name]]
            totals = np.mean([log.totals for log in logs], axis=0)
            episodes = logs[0].episodes
            shown = episodes >= 10  # A point for each of the first would be noise.
            returns = np.diff(totals[shown], prepend=0) / np.diff(episodes[shown], prepend=0)
            axes.plot(episodes[shown], returns, **plots.pen_of(place))
    for axes, name in zip(panels, experiments, strict=True):
        plots.hide_rounding(axes)
        plots.set_title(axes, name)
        budget = EXPERIMENTS[name].episodes
        axes.set(xlabel="episodes", ylabel="training return", xscale="log", xlim=(10, budget))
        ticks = [10**power for power in range(1, len(str(budget)))]
        axes.set_xticks(ticks, [*map(EngFormatter(sep=""), ticks)])
        axes.minorticks_off()
    return figure


def curve_pages(board: Board) -> list[Figure]:
    """The panels of `curves`, in figures that each fit a page."""
    return [curves(board, page) for page in plots.pages_of(list(board.experiments))]


def save(path: Path, draw: Callable[[Board], Figure], board: Board) -> None:
    with plots.styled(), replacing(path) as file:
        draw(board).savefig(file, format="png")
