"""Scores rules on bsuite, stores the scores, and rewrites their table in docs/results.md.

    python -m benchmarks.minidisco3.bsuite SUITE RULE...

SUITE is quick or all, and a RULE is a name or a file. It resumes under runs/bsuite, where `all`
reuses the runs of `quick`.
"""

import csv
import sys
from pathlib import Path

import disco
from benchmarks import pages
from disco._src.evaluation.bsuite.published import PUBLISHED
from disco._src.evaluation.bsuite.scores import TOTAL, experiment_scores, summary_scores
from disco._src.evaluation.bsuite.summary import logs_of
from disco._src.evaluation.summary.scores import Records

WORKDIR = Path("runs/bsuite")
STORED = Path(__file__).parent / "results" / "bsuite.csv"
RIVALS = ("DreamerV3", "Boot DQN")


def stored_scores() -> dict[str, dict[str, float]]:
    """By row of the table, and by experiment."""
    with STORED.open(encoding="utf-8", newline="") as file:
        rows = list(csv.DictReader(file))
    return {x.pop("run"): {name: float(score) for name, score in x.items()} for x in rows}


def store(suite: str, rule: str, records: Records) -> None:
    table = stored_scores()
    logs = logs_of({x["bsuite_id"]: x for x in records})
    table[f"`{rule}`, {suite}"] = experiment_scores(logs)
    rows = [{"run": run} | {k: f"{x:.4f}" for k, x in its.items()} for run, its in table.items()]
    with STORED.open("w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, rows[0], lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows)


def page() -> None:
    """A row for each rule, and a column for the total and for each category."""
    table = stored_scores()
    experiments = next(iter(table.values()))
    table |= {f"{x}, published": {k: PUBLISHED[x][k] for k in experiments} for x in RIVALS}
    summaries = {run: summary_scores(scores) for run, scores in table.items()}
    rows = [
        {"rule": run} | {name.replace("_", " "): f"{x:.2f}" for name, x in scores.items()}
        for run, scores in sorted(summaries.items(), key=lambda item: -item[1][TOTAL])
    ]
    pages.rewrite(pages.RESULTS, {"bsuite": pages.markdown(rows)})


def main(suite: str, *rules: str) -> None:
    disco.prepare_process()
    for rule in rules:
        name = Path(rule).stem
        result = disco.evaluate(rule, f"bsuite/{suite}", workdir=WORKDIR / name, writers=())
        print(result)
        store(suite, name, result.records)
    page()


if __name__ == "__main__":
    main(*sys.argv[1:])
