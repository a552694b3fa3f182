"""Lays out tables, among them those that `evaluate` and `sweep` print."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import tabulate

from disco._src.evaluation.summary import scores as summary
from disco._src.evaluation.summary.scores import Records, group_by, number, printable
from disco._src.evaluation.summary.standings import standings

_MAX_SEEDS_SHOWN = 8
_ROUNDING = 1e-7  # Of float32.


def columns_of(rows: Records) -> list[str]:
    """Every key of any row, in order of first appearance."""
    return list(dict.fromkeys(key for row in rows for key in row))


def layout(rows: Records, style: str = "simple", **options: Any) -> str:
    """`style` and `options` are tabulate's. It escapes the cells for HTML and LaTeX."""
    return tabulate.tabulate(summary.as_text(rows), "keys", style, disable_numparse=True, **options)


def results_table(records: Records) -> str:
    """The records' scores by environment and rule, and then the summaries over environments."""
    rows, notes = [], []
    for env, on_env in group_by(records, "env").items():
        for rule, runs in group_by(on_env, "rule").items():
            scores = np.array([run["score"] for run in runs], float)
            normalized = [run["normalized_score"] for run in runs]
            deviation = scores.std(ddof=1) if len(runs) > 1 else np.nan
            if deviation < _ROUNDING * abs(scores.mean()):
                deviation = 0.0
            spread = f" ± {number(deviation)}" if np.isfinite(deviation) else ""
            each = [number(score, deviation) or "nan" for score in scores[:_MAX_SEEDS_SHOWN]]
            rows.append(
                {
                    "environment": env,
                    "rule": summary.marked(rule, runs),
                    "steps": f"{runs[0]['steps']:,}",
                    "score": (number(scores.mean(), deviation) or "nan") + spread,
                    "normalised": "" if None in normalized else number(np.mean(normalized)),
                    "each seed": " ".join(each + ["..."] * (len(runs) > len(each))),
                }
            )
            if broken := np.isnan(scores).sum():
                notes.append(f"{rule} on {env}: {broken} of {len(runs)} seeds turned non-finite.")
            if unfinished := sum(run["unfinished_episodes"] for run in runs):
                notes.append(
                    f"{rule} on {env}: {unfinished} scoring episodes were stopped at the cap of "
                    f"{runs[0]['max_episode_steps']:,} steps (--config.max_episode_steps)."
                )
    table = layout(rows, colalign=["left", "left", "right", "right", "right", "left"])
    key = "score: the final policy's return, as mean ± standard deviation over seeds.\n"
    key += "normalised: 0 is the random policy, and 1 the optimal one or the suite's reference."
    lines = [table, "", key, *summary.seen_key(records), *map(printable, notes)]
    return "\n".join([*lines, *_summaries(records)])


def _summaries(records: Records) -> Iterator[str]:
    for standing in standings(records, "rule"):
        first, *others = standing.runs.values()
        if not others and len(standing.envs) == 1 and len(first[0].get("task_scores", ())) < 2:
            continue  # Its one row of the table says it all.
        if standing.iqms:
            yield f"\n{printable(standing.iqm_title)}, with 95% intervals:\n"
            yield layout(standing.overview())
        if rows := standing.improvements():
            envs = printable(summary.listed(standing.envs))
            yield f"\nProbability of improvement on {envs}, with 95% intervals:\n\n{layout(rows)}"
        yield ""
        yield from map(printable, [*standing.caveats(), *standing.verdict()])


def success_table(records: Records) -> str:
    """A language model's score on each family of tasks, with a column for each stage."""
    rows: dict[str, dict[str, float]] = {}
    for rule, own in group_by(records, "rule").items():
        for record in own:
            rows.setdefault(record["env"], {})[rule] = record["score"]
    means = {rule: np.mean([x[rule] for x in rows.values()]) for rule in next(iter(rows.values()))}
    listed = [{"tasks": name, **scores} for name, scores in (rows | {"mean": means}).items()]
    return layout(listed)
