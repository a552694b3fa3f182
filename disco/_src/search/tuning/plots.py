"""The figures of searches for hyperparameters. Call these inside `plots.styled`."""

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from disco._src.evaluation.summary.plots import make_panels, pages_of, pen_of, set_title, wrapped
from disco._src.search.tuning.search import Search
from disco._src.search.tuning.space import Choices
from disco._src.search.tuning.tables import shared_merits


def best_so_far_pages(searches: Sequence[Search]) -> list[Figure]:
    """The panels of `best_so_far`, in figures that each fit a page."""
    groups = list(dict.fromkeys(frozenset(search.envs) for search in searches))
    pages = pages_of(groups, most=4)
    return [best_so_far([x for x in searches if frozenset(x.envs) in its]) for its in pages]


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
        title = envs[0] if len(envs) == 1 else f"{len(envs)} environments"
        for axes, (unit, x) in zip(panels[row : row + 2], spent.items(), strict=True):
            axes.step(x, np.maximum.accumulate(merits), where="post", marker=".", ms=3, **pen)
            axes.set(xlabel=unit, ylabel="best merit so far")
            set_title(axes, title)
        panels[row].xaxis.set_major_locator(MaxNLocator(integer=True))
    return figure


def sensitivity_pages(searches: Sequence[Search]) -> list[Figure]:
    """The panels of `sensitivity`, in figures that each fit a page."""
    return [sensitivity(searches, names) for names in pages_of(_panels(searches))]


def _panel(search: Search, key: str, searches: Sequence[Search]) -> tuple[str, str, str]:
    kind = "choices" if isinstance(x := search.space[key], Choices) else x.scale
    apart = len({frozenset(other.envs) for other in searches}) > 1
    return key, kind, ", ".join(search.envs) * apart


def _panels(searches: Sequence[Search]) -> list[tuple[str, str, str]]:
    return list(dict.fromkeys(_panel(x, key, searches) for x in searches for key in x.space))


def sensitivity(searches: Sequence[Search], names: Sequence[tuple[str, str, str]] = ()) -> Figure:
    """A panel for each hyperparameter, with the trials of every rule that searched it."""
    rules = list(dict.fromkeys(search.rule for search in searches))
    names = names or _panels(searches)
    figure, panels = make_panels(len(names), rules)
    for name, axes in zip(names, panels, strict=True):
        key, kind, envs = name
        its = [x for x in searches if key in x.space and _panel(x, key, searches) == name]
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
                    style = ("*", 8, 1.0) if number == best else (".", 4, 0.6)
                    axes.plot(x, merits[number], style[0], ms=style[1], alpha=style[2], color=color)
        _label_values(axes, kind, choices)
        axes.set(xlabel=wrapped(key, 26), ylabel="merit")
        set_title(axes, envs)
    return figure


def _label_values(axes: Axes, scale: str, choices: Sequence[object]) -> None:
    if choices:
        width = max(24 // len(choices), 6)
        axes.set_xticks(range(len(choices)), [wrapped(str(x), width) for x in choices])
        axes.set_xlim(-0.5, len(choices) - 0.5)
    elif scale != "linear":
        axes.set_xscale(scale)
        low, high = axes.get_xlim()
        ticks = [m * 10.0**e for e in range(-12, 13) for m in (1, 3)]
        if scale == "logit":
            ticks = [1e-3, 0.01, 0.1, 0.3, 0.5, 0.7, 0.9, 0.97, 0.99, 0.999, 0.9999]
        inside = [x for x in ticks if low <= x <= high] or [low, high]
        inside = inside[:: len(inside) // 4 + 1]
        # The scales' own labels are mathematical text, which is switched off.
        axes.set_xticks(inside, [f"{x:.4g}" for x in inside])
        axes.minorticks_off()
