"""Takes each new part away from minidisco3, and rewrites their table in docs/results.md.

    python -m benchmarks.minidisco3.mechanisms

It resumes under runs/mechanisms.
"""

import dataclasses
from pathlib import Path

import numpy as np

import disco
from benchmarks import pages
from disco._src.evaluation.summary.scores import group_by

WORKDIR = Path("runs/mechanisms")
ENVS = ("hidden/test", "tolls/test", "graded/test", "hills/test")
STEPS, SEEDS = 24_576, 1


def variants() -> dict[str, disco.StoredRule]:
    rule, parent = disco.load_rule("minidisco3"), disco.load_rule("minidisco2")
    start = parent.updated(rule.rule.settings.model_dump(), {})
    return {
        "minidisco3": rule,
        "no history": rule.updated({}, {"network": {"history": ()}}),
        "no frontier": rule.updated({"frontier_weight": 0.0}, {}),
        "no exact values": rule.updated({"exact_weight": 0.0}, {}),
        "raw observations": rule.updated({}, {"network": {"normalize_observations": False}}),
        "length unknown": rule.updated({}, {"final_rate_share": 1.0}),
        "length unknown, no settling": rule.updated({"settling": 1e12}, {"final_rate_share": 1.0}),
        "before its evolution": dataclasses.replace(rule, params=start.params),
        "minidisco2": parent,
    }


def main() -> None:
    disco.prepare_process()
    result = disco.evaluate(variants(), ENVS, steps=STEPS, seeds=SEEDS, workdir=WORKDIR, writers=())
    rows = []
    for name, runs in group_by(result.records, "rule").items():
        by_env = group_by(runs, "env").items()
        means = {f"`{env}`": np.mean([x["normalized_score"] for x in its]) for env, its in by_env}
        means["mean"] = np.mean([*means.values()])
        rows.append({"rule": name} | {column: f"{x:.2f}" for column, x in means.items()})
    print(table := pages.markdown(rows))
    pages.rewrite(pages.RESULTS, {"mechanisms": table})


if __name__ == "__main__":
    main()
