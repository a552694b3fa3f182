"""The quickstart's table and picture."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from disco._src.evaluation.summary import plots
from disco._src.evaluation.summary.scores import Records, group_by, marked, seen_key
from disco._src.evaluation.summary.standings import standings
from disco._src.evaluation.summary.table import layout
from disco._src.runs.metrics_log import mean_validation_score, validation_scores
from disco._src.storage.files import replacing


def short_table(records: Records) -> str:
    """A row for each rule: its mean score on each environment, and its IQM."""
    iqms = standings(records, "rule")[0].iqms
    rows = []
    for rule, own in group_by(records, "rule").items():
        scores = {
            _short_name(env): marked(f"{np.mean([x['score'] for x in runs]):z.1f}", runs)
            for env, runs in group_by(own, "env").items()
        }
        rows.append({"rule": rule, **scores, "IQM [95% interval]": iqms.get(rule, "")})
    key = "A score is the mean return of the final policies. In the IQM, 0 is random play."
    return "\n".join([layout(rows), "", key, *seen_key(records)])


def save_picture(path: Path, stages: Mapping[str, Records], records: Records) -> None:
    """The validation scores in the metrics of the named `stages`, above the learning curves."""
    validated = {name: list(filter(validation_scores, rows)) for name, rows in stages.items()}
    validated = {name: rows for name, rows in validated.items() if rows}
    rules = list(group_by(records, "rule"))
    envs = {_short_name(env): runs for env, runs in group_by(records, "env").items()}
    with plots.styled():
        figure = Figure(figsize=(1.3 * plots.TEXT_WIDTH, 2.1 + 1.7 * bool(validated)))
        figure.set_layout_engine("constrained")
        *top, bottom = figure.subfigures(1 + bool(validated), 1, squeeze=False)[:, 0]
        for part in top:
            part.suptitle("Discovering the rule", fontweight="bold")
            panels = part.subplots(1, len(validated), sharey=True, squeeze=False)[0]
            for axes, (name, rows) in zip(panels, validated.items(), strict=True):
                _plot_stage(axes, name, rows)
            panels[0].set_ylabel("score of fresh agents\non validation tasks")
        bottom.suptitle("Training agents on games that discovery never played", fontweight="bold")
        panels = bottom.subplots(1, len(envs), squeeze=False)[0]
        plots.plot_learning(list(panels), envs, "rule", rules)
        for axes in panels[1:]:
            axes.set_ylabel("")
        plots.add_legend(figure, rules, range(len(rules)), len(rules))
        with replacing(path) as file:
            figure.savefig(file, format="png")


def _plot_stage(axes: Axes, name: str, rows: Records) -> None:
    axes.plot([row["step"] for row in rows], list(map(mean_validation_score, rows)), "k.-")
    axes.set(title=f"by {name}", xlabel="meta-steps")
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))


def _short_name(env: str) -> str:
    return env.removeprefix("gymnax/").removesuffix("-v1")
