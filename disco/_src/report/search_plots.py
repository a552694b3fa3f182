"""The figures of searches for hyperparameters. Call these inside `plots.styled`."""

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from disco._src.evaluation.search import Search
from disco._src.evaluation.search_space import Choices
from disco._src.report.plots import make_panels, pen_of, shortened
from disco._src.report.searches import shared_merits


def best_so_far(searches: Sequence[Search]) -> Figure:
    """For each set of environments, one panel against trials and one against seconds."""
    rules = list(dict.fromkeys(search.rule for search in searches))
    groups = list(dict.fromkeys(frozenset(search.envs) for search in searches))
    figure, panels = make_panels(2 * len(groups), rules, max_columns=2)
    for search in searches:
        row, pen = 2 * groups.index(frozenset(search.envs)), pen_of(rules.index(search.rule))
        merits, envs = shared_merits(search, searches), search.envs
        spent = {
            "trials": np.arange(len(merits)) + 1 + search.evolved,
            "seconds of training": np.cumsum([trial.seconds for trial in search.counted]),
        }
        title = shortened(envs[0], 36) if len(envs) == 1 else f"{len(envs)} environments"
        for axes, (unit, x) in zip(panels[row : row + 2], spent.items(), strict=True):
            axes.step(x, np.maximum.accumulate(merits), where="post", marker=".", ms=3, **pen)
            axes.set(title=title, xlabel=unit, ylabel="best merit so far")
        panels[row].xaxis.set_major_locator(MaxNLocator(integer=True))
    return figure


def sensitivity(searches: Sequence[Search]) -> Figure:
    """A panel for each hyperparameter, with the trials of every rule that searched it."""
    rules = list(dict.fromkeys(search.rule for search in searches))

    def panel(search: Search, key: str) -> tuple[str, str, str]:
        kind = "choices" if isinstance(x := search.space[key], Choices) else x.scale
        apart = len({frozenset(other.envs) for other in searches}) > 1
        return key, kind, ", ".join(search.envs) * apart

    names = list(dict.fromkeys(panel(search, key) for search in searches for key in search.space))
    figure, panels = make_panels(len(names), rules, max_columns=4)
    for name, axes in zip(names, panels, strict=True):
        key, kind, envs = name
        its = [x for x in searches if key in x.space and panel(x, key) == name]
        choices = [x for search in its for x in getattr(search.space[key], "choices", ())]
        choices = [x for place, x in enumerate(choices) if x not in choices[:place]]
        if all(isinstance(x, int | float) for x in choices):
            choices.sort()
        for place, search in enumerate(its):
            shift = 0.12 * (
                place - (len(its) - 1) / 2
            )  # Or one rule's points would hide another's.
            color, merits = (
                pen_of(rules.index(search.rule))["color"],
                shared_merits(search, searches),
            )
            best = search.best
            for number, trial in enumerate(search.counted):
                if (
                    key in trial.values
                    and search.space[key].position(trial.values[key]) is not None
                ):
                    x = choices.index(trial.values[key]) + shift if choices else trial.values[key]
                    style = ("*", 12, 1.0) if number == best else (".", 6, 0.6)
                    axes.plot(x, merits[number], style[0], ms=style[1], alpha=style[2], color=color)
        _label_values(axes, kind, choices)
        axes.set(xlabel=key, ylabel="merit", title=shortened(envs, 36))
    return figure


def _label_values(axes: Axes, scale: str, choices: Sequence[object]) -> None:
    if choices:
        axes.set_xticks(range(len(choices)), [shortened(str(x), 14) for x in choices])
        axes.set_xlim(-0.5, len(choices) - 0.5)
    elif scale != "linear":
        axes.set_xscale(scale)
        low, high = axes.get_xlim()
        ticks = [m * 10.0**e for e in range(-12, 13) for m in (1, 3)]
        if scale == "logit":
            ticks = [1e-3, 0.01, 0.1, 0.3, 0.5, 0.7, 0.9, 0.97, 0.99, 0.999, 0.9999]
        inside = [x for x in ticks if low <= x <= high] or [low, high]
        inside = inside[:: len(inside) // 6 + 1]
        # The scales' own labels are mathematical text, which is switched off.
        axes.set_xticks(inside, [f"{x:.4g}" for x in inside])
        axes.minorticks_off()
