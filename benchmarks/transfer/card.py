"""Rewrites minidisco2's tables and figure from the stored results.

python -m benchmarks.transfer.card
"""

import itertools
import re
from collections.abc import Container, Iterator
from typing import Any

import numpy as np

import disco
from benchmarks import pages
from benchmarks.transfer import first, ladder, page
from benchmarks.transfer.ladder import HARDER, LADDER, RECIPES, RUNGS, SECOND_STAGE
from benchmarks.transfer.rivals import WORKDIR
from disco._src.analysis import figures as analysis
from disco._src.analysis.analysis_file import read_analyses
from disco._src.analysis.analyze import AnalyzeConfig, analyze
from disco._src.evaluation.results import read_results
from disco._src.evaluation.summary import plots
from disco._src.evaluation.summary import scores as summary
from disco._src.evaluation.summary.scores import Records, Scores, group_by
from disco._src.evaluation.summary.standings import standings
from disco._src.rules.controller import network
from disco._src.runs.suite_file import read_suite

CONTRASTING = ("graded/test/vault", "hills/test/toll", "motion/test/track", "quiz/test/wage")
# The manual has these rungs, and the README the others.
_CURRENT = re.compile(r"`(steady(?!_rerun|_six)|patient_mean|broad_start|patient_start)")


def ladder_records(kind: str) -> Records:
    folders = sorted(
        (LADDER / kind).iterdir(), key=lambda x: (RUNGS.index(x.name.partition("-")[0]), x)
    )
    return [x | {"method": x["rule"]} for folder in folders for x in read_results(folder)]


def _its(name: str, part: str, scored: Container[str]) -> str:
    """The "start" or the "constants" of the rung's own recipe."""
    if part == "start" and name.startswith(SECOND_STAGE):
        # Only the floor tells the two apart, and short lifetimes do not reach it.
        has_floor = "patient_start" in scored and not name.startswith("longer")
        return "patient_start" if has_floor else "broad_start"
    return next((f"{x}_{part}" for x in RECIPES if name.startswith(x)), part)


def _with_chances(rows: Records, scores: dict[str, Scores]) -> Iterator[dict[str, str]]:
    """`rows`, with the chances that a run of the method beats one of its start and its constants.

    The keys of `scores` end the new columns' titles.
    """
    for row in rows:
        name, cells = row["method"], dict(row)
        for (ending, its), part in itertools.product(scores.items(), ("start", "constants")):
            cells[f"beats its {part}{ending}"] = page.beats(its, name, _its(name, part, its))
        yield from summary.as_text([cells | {"method": f"`{name}`"}])


def _ladder(records: Records) -> Iterator[dict[str, str]]:
    [standing] = standings(records)
    order = list(group_by(records, "method"))
    timed = sorted(standing.overview(), key=lambda row: order.index(row["method"]))
    rows = [{k: x for k, x in row.items() if k != "seconds a seed"} for row in timed]
    return _with_chances(rows, {"": standing.scores})


def _on_tasks(records: Records) -> Iterator[dict[str, str]]:
    """Without areas, which are stored for whole distributions and so cannot meet task by task."""
    scores = summary.normalized_scores(records)
    return _with_chances(summary.iqm_estimates(scores), {"": scores})


def _on_harder(records: Records) -> Iterator[dict[str, str]]:
    games = read_suite(str(HARDER)).splits["validation"]
    unseen = {game.env for game in games if "unseen" in game.tags}
    scores = summary.normalized_scores(records)
    on_unseen = summary.normalized_scores([x for x in records if x["env"] in unseen])
    rows = [
        {**row, "IQM, unseen": its["IQM"]}
        for row, its in zip(*map(summary.iqm_estimates, (scores, on_unseen)), strict=True)
    ]
    return _with_chances(rows, {"": scores, ", unseen": on_unseen})


def _by_game(records: Records) -> Iterator[dict[str, str]]:
    for name, runs in group_by(records, "method").items():
        means = {
            env.partition("/")[2].partition(":")[0]: np.mean([x["normalized_score"] for x in its])
            for env, its in group_by(runs, "env").items()
        }
        yield {"rung": f"`{name}`", **{env: f"{x:z.2f}" for env, x in means.items()}}


def _largest_weights(count: int = 10) -> Iterator[dict[str, str]]:
    """Of the shipped rule, beside those of the discoveries that it is the mean of."""
    rules = {"minidisco2": disco.load_rule("minidisco2")}
    rules |= {x: ladder.rule(x) for x in ("steady", "steady-1", "steady-2")}
    settings: Any = rules["minidisco2"].rule.settings
    inputs, coefficients = network.input_names(settings), network.coefficient_names(settings)
    maps = {name: network.linear_map(x.params["controller"])[1:] for name, x in rules.items()}
    for place in np.argsort(-np.abs(maps["minidisco2"]), axis=None)[:count]:
        row, column = np.unravel_index(place, (len(inputs), len(coefficients)))
        weights = {f"`{name}`": f"{x[row, column]:+.2f}" for name, x in maps.items()}
        yield {"input": f"`{inputs[row]}`", "coefficient": f"`{coefficients[column]}`", **weights}


def main() -> None:
    on_test = summary.normalized_scores(page.stored_records(*first.RULES, folder="first"))
    chances = [(x, page.beats(on_test, "broad", x)) for x in on_test if x != "broad"]
    tables = {
        "improvement": summary.as_text(
            [{"over": f"`{x}`", "probability of improvement": p} for x, p in chances]
        ),
        "ladder": _ladder(ladder_records("validation")),
        "ladder on tasks": _on_tasks(ladder_records("tasks")),
        "ladder by game": _by_game(ladder_records("validation")),
        "harder": _on_harder(ladder_records("harder")),
        "harder by game": _by_game(ladder_records("harder")),
        "long": _by_game(ladder_records("long")),
        "weights": _largest_weights(),
    }
    for name, rows in tables.items():
        others = list(rows)
        if name in ("ladder", "harder"):
            shipped = [row for row in others if _CURRENT.match(row["method"])]
            pages.rewrite(pages.RESULTS, {name: pages.markdown(shipped)})
            name, others = f"simpler {name}", [row for row in others if row not in shipped]
        pages.rewrite(page.README, {name: pages.markdown(others)})
    directory = WORKDIR / "analysis"
    for env in CONTRASTING:
        analyze("minidisco2", env, directory, AnalyzeConfig(), 32_768, False, False, False)
    with plots.styled():
        figure = analysis.scalars_figure({x.env: x.snapshots for x in read_analyses(directory)})
        figure.savefig(pages.DOCS / "minidisco2.png", dpi=180)


if __name__ == "__main__":
    main()
