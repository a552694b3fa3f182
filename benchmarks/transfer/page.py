"""Rewrites the transfer benchmark's tables and figure from the stored results.

python -m benchmarks.transfer.page
"""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from benchmarks import pages
from benchmarks.transfer import games
from benchmarks.transfer.rivals import STORED
from benchmarks.transfer.scores import COMPLETE
from disco._src.evaluation.results import read_results
from disco._src.evaluation.summary import plots
from disco._src.evaluation.summary import scores as summary
from disco._src.evaluation.summary.scores import Records, group_by
from disco._src.evaluation.summary.standings import standings
from disco._src.evaluation.summary.statistics import interquartile_mean, probability_of_improvement
from disco._src.runs.suite_file import read_suite
from disco._src.search.tuning import tables as searches
from disco._src.search.tuning.tuning_file import read_searches

README = Path(__file__).with_name("README.md")
# Earlier versions of minidisco2 were scored on none of these.
UNMET = ("pgx/", "gymnax/Seaquest-MinAtar", "gymnax/Pong-misc")
OURS = "minidisco3"


def stored_records(*rules: str) -> Records:
    return [x | {"method": rule} for rule in rules for x in read_results(STORED / "test" / rule)]


def _overview(records: Records) -> Iterator[dict[str, str]]:
    """Best first."""
    [standing] = standings(records)
    scores = standing.scores
    for row in standing.overview():
        name = row["method"]
        chance = "" if name == OURS else probability_of_improvement(scores[OURS], scores[name])
        cells = {"rule": f"`{name}`", "IQM": row["IQM"], f"`{OURS}` beats it": chance}
        yield from summary.as_text([cells])


def _by_subset(records: Records) -> Iterator[dict[str, str]]:
    """IQMs."""
    dense = [game.env for game in read_suite("transfer").splits["test"] if "dense" in game.tags]
    subsets = {
        "the nine unmet": [x for x in records if x["env"].startswith(UNMET)],
        "Pgx's seven": [x for x in records if x["env"].startswith("pgx/")],
        "the dense": [x for x in records if x["env"] in dense],
    }
    scores = {title: summary.normalized_scores(its) for title, its in subsets.items()}
    [standing] = standings(records)
    for row in standing.overview():
        name = row["method"]
        iqms = {title: interquartile_mean(its[name]) for title, its in scores.items()}
        yield from summary.as_text([{"rule": f"`{name}`", **iqms, "areas": row["IQM of areas"]}])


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
        yield {"environment": _short_name(env), **cells}


def _hardware() -> Iterator[dict[str, str]]:
    files = sorted((STORED / "test").glob("*/hardware.txt"))
    rules = [{"rule": x.parent.name, "on": x.read_text(encoding="utf-8").strip()} for x in files]
    for machine, its in group_by(rules, "on").items():
        yield {"rules": ", ".join(f"`{x['rule']}`" for x in its), "ran on": machine}


def _protocol() -> Iterator[dict[str, str]]:
    known = {candidate.env: candidate.optimum for candidate in games.CANDIDATES}
    for game in read_suite("transfer").splits["test"]:
        yield {
            "environment": f"`{game.env}`",
            "tags": ", ".join(game.tags),
            "steps": f"{game.steps:,}",
            "0 is": f"{game.random:g}",
            "1 is": f"{game.reference:g}" + ", the optimum" * (known[game.env] is not None),
        }


def _candidates() -> Iterator[dict[str, str]]:
    for candidate in games.CANDIDATES:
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


def _short_name(env: str) -> str:
    library, _, name = env.partition("/")
    return name.partition(":")[0] + f" ({library})" * (library == "jumanji")


def main() -> None:
    records = stored_records(*COMPLETE)
    pages.rewrite(pages.RESULTS, {"overview": pages.markdown(list(_overview(records)))})
    tables = {
        "by subset": _by_subset(records),
        "by environment": _by_game([*records, *stored_records("disco103")]),
        "hardware": _hardware(),
        "protocol": _protocol(),
        "candidates": _candidates(),
        "tuning": _tuning(),
    }
    pages.rewrite(README, {name: pages.markdown(list(rows)) for name, rows in tables.items()})
    with plots.styled():
        figure = plots.performance_profiles(summary.normalized_scores(records))
        figure.savefig(pages.DOCS / "transfer.png", dpi=180)


if __name__ == "__main__":
    main()
