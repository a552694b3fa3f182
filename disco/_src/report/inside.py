"""Inside a discovery: each environment's returns and meta-gradient, their noise, and conflicts."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import scipy
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from disco._src.evaluation.summary import plots
from disco._src.evaluation.summary.scores import Records, listed
from disco._src.evaluation.summary.statistics import CONFIDENCE, Interval
from disco._src.runs.metrics_log import NOISE, SIGNAL, product_key

_SPANS = 10  # Neighbouring meta-steps share their agents, so an interval compares stretches.
_FEWEST_SPANS = 4
_POINTS = 50
_RATIO_POINTS = 20
_MOST_PANELS = 60
_MOST_MATRICES = 12
_MOST_LABELLED = 12  # Environments in a matrix whose cells show their numbers.
_MOST_NAMED = 3

RETURNS_NOTE = (
    "The mean return of the population's training episodes, at all ages. Each environment has its "
    "own axis."
)
NORMS_NOTE = "The mean length of an agent's meta-gradient, before it is normalised."
SIGNAL_NOTE = (
    "The squared length of the true meta-gradient, over the variance of the population's estimate. "
    "Both come from two halves of the population, after each agent's gradient is normalised. Below "
    "1, a meta-step is mostly noise. The ratio grows in proportion to population.size. The table "
    "is of the whole run, with 95% intervals."
)
AGREEMENT_NOTE = (
    "The cosine between two environments' true meta-gradients, over the whole run, with 95% "
    "intervals. Noise does not shrink it: 1 means that they ask the same of the rule, and −1 the "
    "opposite. It is left out unless each has two agents and a clear signal. A conflict allows for "
    "the number of pairs. Some conflict is usual once a rule has settled between its environments."
)

Runs = Mapping[str, Records]  # Each one's metrics, by its name.


class Pair(NamedTuple):
    first: str
    second: str
    cosine: Interval | None  # None if either's signal is lost in its noise.
    is_conflict: bool


def curve_pages(runs: Runs, metric: str, label: str, logarithmic: bool = False) -> list[Figure]:
    """A panel for each environment, or each family of one, with a line for each run."""
    figures = []
    for envs in plots.pages_of(_envs_with(runs, metric)[:_MOST_PANELS]):
        figure, panels = plots.make_panels(len(envs), list(runs))
        for axes, env in zip(panels, envs, strict=True):
            for index, rows in enumerate(runs.values()):
                steps, values = _span_means(rows, ["step", f"{metric}/{env}"], _POINTS).T
                values = np.where(values > 0, values, np.nan) if logarithmic else values
                _draw(axes, steps, values, index)
            plots.hide_rounding(axes)
            if logarithmic:
                plots.logarithmic_if_wide(axes)
            plots.set_title(axes, env)
            axes.set_ylabel(label)
        figures.append(figure)
    return figures


def signal_figure(runs: Runs) -> Figure:
    figure, [axes] = plots.make_panels(1, list(runs))
    for index, rows in enumerate(runs.values()):
        steps, signal, noise = _span_means(rows, ["step", SIGNAL, NOISE], _RATIO_POINTS).T
        _draw(axes, steps, signal / np.where(noise > 0, noise, np.nan), index)
    axes.axhline(1, color="grey", linewidth=0.6)
    axes.axhline(0, color="none")  # So that the axis reaches it.
    axes.set_yscale("symlog", linthresh=1, linscale=1)
    axes.yaxis.set_major_formatter("{x:g}")
    axes.autoscale_view()
    axes.set_ylabel("signal over noise")
    return figure


def signal_rows(runs: Runs) -> list[dict[str, Any]]:
    table = []
    for name, rows in runs.items():
        suffixes = {"all": ""} | {env: f"/{env}" for env in _envs_with({name: rows}, SIGNAL)}
        for env, suffix in suffixes.items():
            spans = _span_means(rows, [SIGNAL + suffix, NOISE + suffix], _SPANS)
            if len(spans) and spans[:, 1].mean() > 0:
                ratio = _jackknife(spans, lambda signal, noise: signal / noise)
                table.append({"run": name, "environment": env, "signal over noise": ratio})
    return table


def pairs_of(rows: Records) -> list[Pair]:
    """Every pair of a run's environments, if it logged their products."""
    keys = dict.fromkeys(key for row in rows for key in row)
    envs = [key.removeprefix(f"{SIGNAL}/") for key in keys if key.startswith(f"{SIGNAL}/")]
    named = [(a, b) for a, b in itertools.combinations(envs, 2) if product_key(a, b) in keys]
    tail = (1 - CONFIDENCE) / 2
    pairs = []
    for a, b in named:
        spans = _span_means(rows, [product_key(a, b), f"{SIGNAL}/{a}", f"{SIGNAL}/{b}"], _SPANS)
        product, first, second = spans.T
        if not (_is_positive(first, tail) and _is_positive(second, tail)):
            pairs.append(Pair(a, b, None, False))
            continue
        cosine = _jackknife(spans, lambda product, x, y: product / np.sqrt(x * y))
        cosine = Interval(*(np.clip(x, -1, 1) for x in cosine))
        pairs.append(Pair(a, b, cosine, _is_positive(-product, tail / len(named))))
    return pairs


def conflicts(by_run: Mapping[str, Sequence[Pair]]) -> list[str]:
    """A sentence for each run that has any, or else one for all."""
    sentences = []
    for name, pairs in by_run.items():
        if found := [f"{x.first} and {x.second}" for x in _worst_first(pairs) if x.is_conflict]:
            more = len(found) - _MOST_NAMED
            named = "; ".join(found[:_MOST_NAMED]) + f"; and {more} more pairs" * (more > 0)
            sentences.append(f"In {name}, {named} pull the rule opposite ways.")
    if len(sentences) > _MOST_NAMED:
        sentences = [f"In {len(sentences)} of {len(by_run)} runs, environments pull opposite ways."]
    unknown = [name for name, pairs in by_run.items() if not any(x.cosine for x in pairs)]
    if not sentences and len(unknown) < len(by_run):
        sentences = ["No two environments clearly conflict."]
    if unknown:
        sentences.append(f"In {listed(unknown, 'runs')}, there is too little signal to tell.")
    return sentences


def agreement_rows(by_run: Mapping[str, Sequence[Pair]]) -> list[dict[str, Any]]:
    return [
        {
            "run": name,
            "environment": pair.first,
            "and": pair.second,
            "cosine": pair.cosine,
            "conflict": "yes" if pair.is_conflict else "no",
        }
        for name, pairs in by_run.items()
        for pair in _worst_first(pairs)
        if pair.cosine
    ]


def agreement_figures(by_run: Mapping[str, Sequence[Pair]]) -> list[Figure]:
    known = [(name, pairs) for name, pairs in by_run.items() if any(x.cosine for x in pairs)]
    return [_matrix(name, pairs) for name, pairs in known[:_MOST_MATRICES]]


def _matrix(name: str, pairs: Sequence[Pair]) -> Figure:
    """An environment's number stands for it along the bottom."""
    envs = list(dict.fromkeys(env for pair in pairs for env in (pair.first, pair.second)))
    cells = np.full((len(envs), len(envs)), np.nan)
    height = min(0.9 + 0.28 * len(envs), 7)
    figure = Figure(figsize=(plots.TEXT_WIDTH, height), layout="constrained")
    axes = figure.add_subplot()
    is_labelled = len(envs) <= _MOST_LABELLED
    for pair in pairs:
        value = float(pair.cosine.value) if pair.cosine else np.nan
        places = [envs.index(pair.first), envs.index(pair.second)]
        cells[places, places[::-1]] = value
        for row, column in (places, places[::-1]) if is_labelled else ():
            text = f"{value:.2f}".replace("-", "−") if pair.cosine else "?"
            color = "white" if abs(value) > 0.6 else "black"
            axes.text(column, row, text, ha="center", va="center", color=color, size=6)
    edges = np.arange(len(envs) + 1) - 0.5
    mesh = axes.pcolormesh(edges, edges, cells, cmap="RdBu", vmin=-1, vmax=1)
    figure.colorbar(mesh, label="cosine", ticks=[-1, 0, 1], aspect=4 * height)
    labels = [f"{plots.wrapped(env, 34, 1)}  {i}" for i, env in enumerate(envs, start=1)]
    axes.set_yticks(range(len(envs)), labels)
    every = 1 if is_labelled else 5
    axes.set_xticks(range(0, len(envs), every), map(str, range(1, len(envs) + 1, every)))
    axes.set(ylim=(len(envs) - 0.5, -0.5), title=plots.wrapped(name, 44, 2))
    axes.grid(False)
    return figure


def _worst_first(pairs: Sequence[Pair]) -> list[Pair]:
    return sorted(pairs, key=lambda pair: float(pair.cosine.value) if pair.cosine else np.inf)


def _envs_with(runs: Runs, metric: str) -> list[str]:
    keys = (k for rows in runs.values() for row in rows for k, x in row.items() if _is_number(x))
    prefix = f"{metric}/"
    return [key.removeprefix(prefix) for key in dict.fromkeys(keys) if key.startswith(prefix)]


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and abs(value) < 1e100


def _span_means(rows: Records, keys: Sequence[str], most: int) -> np.ndarray:
    """[spans, keys]: means over stretches of the rows that have all the `keys`."""
    values = [
        [row[key] for key in keys] for row in rows if all(_is_number(row.get(k)) for k in keys)
    ]
    if not values:
        return np.zeros((0, len(keys)))
    spans = np.array_split(np.array(values, float), min(len(values), most))
    return np.array([span.mean(axis=0) for span in spans])


def _is_positive(spans: np.ndarray, tail: float) -> bool:
    """Whether their mean clearly is, by Student's t."""
    if len(spans) < _FEWEST_SPANS:
        return False
    error = spans.std(ddof=1) / len(spans) ** 0.5
    return bool(spans.mean() > scipy.special.stdtrit(len(spans) - 1, 1 - tail) * error)


def _jackknife(spans: np.ndarray, statistic: Callable[..., np.ndarray]) -> Interval:
    """`statistic` of the means of `spans` [N, K], with an interval from leaving each one out."""
    count = len(spans)
    value = statistic(*spans.mean(axis=0))
    if count < _FEWEST_SPANS:
        return Interval(value, np.array(np.nan), np.array(np.nan))
    with np.errstate(divide="ignore", invalid="ignore"):
        without_each = statistic(*((spans.sum(axis=0) - spans) / (count - 1)).T)
        error = without_each.std() * (count - 1) ** 0.5
    margin = scipy.special.stdtrit(count - 1, (1 + CONFIDENCE) / 2) * error
    return Interval(value, value - margin, value + margin)


def _draw(axes: Axes, steps: np.ndarray, values: np.ndarray, index: int) -> None:
    axes.plot(steps, values, marker="." if len(steps) < 30 else "", **plots.pen_of(index))
    axes.set_xlabel("meta-steps")
    axes.xaxis.set_major_locator(MaxNLocator(4, integer=True))
