"""Rewrites the transfer benchmark's tables and figure from the stored results.

python -m benchmarks.transfer.page
"""

from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import numpy as np

from benchmarks import pages
from benchmarks.transfer import first, fresh, games
from benchmarks.transfer.rivals import STORED
from benchmarks.transfer.scores import COMPLETE
from disco._src.evaluation.results import read_results
from disco._src.evaluation.summary import plots
from disco._src.evaluation.summary import scores as summary
from disco._src.evaluation.summary.scores import Records, Scores, group_by
from disco._src.evaluation.summary.standings import standings
from disco._src.evaluation.summary.statistics import interquartile_mean, probability_of_improvement
from disco._src.runs.suite_file import read_suite
from disco._src.search.tuning import tables as searches
from disco._src.search.tuning.tuning_file import read_searches

README = Path(__file__).with_name("README.md")
_SIMPLER = ("start", "controller", "full")  # The table by game leaves them out.


def stored_records(*rules: str, folder: str = "test") -> Records:
    return [x | {"method": rule} for rule in rules for x in read_results(STORED / folder / rule)]


def _overview(
    records: Records, suite: str, title: str, chance: Callable[[Scores, str], object]
) -> Iterator[dict[str, str]]:
    """Best first. The last column has this `title`, and a method's `chance`."""
    [standing] = standings(records)
    dense = [game.env for game in read_suite(suite).splits["test"] if "dense" in game.tags]
    on_dense = summary.normalized_scores([x for x in records if x["env"] in dense])
    for row in standing.overview():
        name = row["method"]
        more = {
            "IQM on dense games": interquartile_mean(on_dense[name]),
            title: chance(standing.scores, name),
        }
        yield from summary.as_text([{**row, "method": f"`{name}`", **more}])


def beats(scores: Scores, ours: str, theirs: str) -> object:
    """The chance that a run of `ours` beats one of `theirs`, or nothing if there is no contest."""
    is_rival = ours != theirs and theirs in scores
    return probability_of_improvement(scores[ours], scores[theirs]) if is_rival else ""


def _by_game(records: Records) -> Iterator[dict[str, str]]:
    for env, on_env in group_by(records, "env").items():
        by_rule = group_by(on_env, "rule")
        means = {
            k: np.mean([x["normalized_score"] or 0 for x in runs]) for k, runs in by_rule.items()
        }
        cells = {
            f"`{rule}`": f"**{x:z.2f}**" if x == max(means.values()) else f"{x:z.2f}"
            for rule, x in means.items()
        }
        yield {"game": short_name(env), **cells}


def _hardware(folder: str) -> Iterator[dict[str, str]]:
    files = sorted((STORED / folder).glob("*/hardware.txt"))
    rules = [{"rule": x.parent.name, "on": x.read_text(encoding="utf-8").strip()} for x in files]
    for machine, its in group_by(rules, "on").items():
        yield {"rules": ", ".join(f"`{x['rule']}`" for x in its), "ran on": machine}


def _protocol() -> Iterator[dict[str, str]]:
    known = {candidate.env: candidate.optimum for candidate in games.CANDIDATES}
    for game in read_suite("transfer").splits["test"]:
        yield {
            "game": f"`{game.env}`",
            "tags": ", ".join(game.tags),
            "steps": f"{game.steps:,}",
            "0 is": f"{game.random:g}",
            "1 is": f"{game.reference:g}" + ", the optimum" * (known[game.env] is not None),
        }


def _candidates(candidates: Iterable[games.Candidate]) -> Iterator[dict[str, str]]:
    for candidate in candidates:
        shares = (
            f"{x['steps']:,}: {games.share(x):z.0%} by `{games.ranking(x)[0]}`"
            for x in candidate.attempts()
        )
        kept = any(map(games.is_kept, candidate.attempts()))
        yield {
            "candidate": f"`{candidate.env}`",
            "kept": "yes" * kept,
            "steps: share": "; ".join(shares),
        }


def _tuning() -> Iterator[dict[str, str]]:
    found = read_searches(STORED / "rivals")
    for search, row in zip(found, summary.as_text(searches.budget_rows(found)), strict=True):
        values = search.trials[search.best].values.items()
        best = ", ".join(f"{key.partition('.')[2]} {value}" for key, value in values)
        yield {**row, "rule": f"`{search.rule}`", "best values": best}


def short_name(env: str) -> str:
    library, _, name = env.partition("/")
    return name.partition(":")[0] + f" ({library})" * (library == "jumanji")


def main() -> None:
    records = stored_records(*COMPLETE)
    on_first = stored_records(*first.RULES, folder="first")
    shown = [x for x in on_first if x["method"] not in _SIMPLER]
    on_fresh = stored_records(*fresh.RULES, folder="fresh")
    against_control = "beats `control`", lambda scores, name: beats(scores, name, "control")
    tables = {
        "overview": _overview(records, "transfer", *against_control),
        "by game": _by_game([*records, *stored_records("disco103")]),
        "hardware": _hardware("test"),
        "protocol": _protocol(),
        "candidates": _candidates(games.CANDIDATES),
        "first": _overview(on_first, str(first.SUITE), *against_control),
        "first by game": _by_game([*shown, *stored_records("disco103", folder="first")]),
        "first hardware": _hardware("first"),
        "fresh": _overview(
            on_fresh,
            str(fresh.SUITE),
            "`minidisco2` beats it",
            lambda s, x: beats(s, "minidisco2", x),
        ),
        "fresh by game": _by_game(on_fresh),
        "fresh candidates": _candidates(games.FRESH_CANDIDATES),
        "tuning": _tuning(),
    }
    for name, rows in tables.items():
        page = pages.RESULTS if name in ("overview", "fresh") else README
        pages.rewrite(page, {name: pages.markdown(list(rows))})
    with plots.styled():
        figure = plots.performance_profiles(summary.normalized_scores(records))
        figure.savefig(pages.DOCS / "transfer.png", dpi=180)


if __name__ == "__main__":
    main()
