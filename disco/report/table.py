"""The table that `evaluate` prints."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import tabulate

Records: TypeAlias = Sequence[Mapping[str, Any]]

_MAX_SEEDS_SHOWN = 8


def group_by(records: Records, field: str) -> dict[str, Records]:
    """The records for each value of `field`, in order of first appearance."""
    names = dict.fromkeys(record[field] for record in records)
    return {name: [record for record in records if record[field] == name] for name in names}


def results_table(records: Records) -> str:
    rows, notes = [], []
    for env, on_env in group_by(records, "env").items():
        for rule, runs in group_by(on_env, "rule").items():
            scores = np.array([run["score"] for run in runs], float)
            normalized = [run["normalized_score"] for run in runs]
            spread = f" ± {scores.std(ddof=1):.2f}" if len(runs) > 1 else ""
            each = [f"{score:.2f}" for score in scores[:_MAX_SEEDS_SHOWN]]
            rows.append(
                [
                    env,
                    rule,
                    f"{runs[0]['steps']:,}",
                    f"{scores.mean():.2f}{spread}",
                    "" if None in normalized else f"{np.mean(normalized):.2f}",
                    " ".join(each + ["..."] * (len(runs) > len(each))),
                ]
            )
            if broken := np.isnan(scores).sum():
                notes.append(f"{rule} on {env}: {broken} of {len(runs)} seeds turned non-finite.")
            if unfinished := sum(run["unfinished_episodes"] for run in runs):
                notes.append(
                    f"{rule} on {env}: {unfinished} scoring episodes were stopped at the cap of "
                    f"{runs[0]['max_episode_steps']:,} steps (--config.max_episode_steps)."
                )
    table = tabulate.tabulate(
        rows,
        ["environment", "rule", "steps", "score", "normalised", "each seed"],
        disable_numparse=True,
        colalign=["left", "left", "right", "right", "right", "left"],
    )
    key = "score: the final policy's return, as mean ± deviation over seeds.\n"
    key += "normalised: 0 is the random policy and 1 the optimal one."
    return "\n".join([table, "", key, *notes])
