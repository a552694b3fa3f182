"""Scores minidisco3 on the Zoo and on MuJoCo, stores each seed, and rewrites their tables.

    python -m benchmarks.minidisco3.zoo [PART...]

A PART is classic, box2d, minigrid or mujoco. Each uses one core, so several processes may each take
some. It resumes under runs/zoo.
"""

import sys
from pathlib import Path
from typing import Any

import numpy as np

import disco
from benchmarks import pages
from benchmarks.transfer.storing import store_records
from disco._src.core.errors import check_known
from disco._src.evaluation.results import read_results
from disco._src.evaluation.summary.scores import group_by
from disco._src.runs.suite_file import read_suite

RULE, WORKDIR = "minidisco3", Path("runs/zoo")
STORED = Path(__file__).parent / "results"
PARTS = ("classic", "box2d", "minigrid", "mujoco")
NEAR = 0.95  # Of the way from random play to the published return.
# From the curves in DAVIAN-Robotics/SimbaV2.
SAC = {"gymnasium/HalfCheetah-v5": 6156, "gymnasium/Hopper-v5": 1103, "gymnasium/Walker2d-v5": 690}
ON_MUJOCO: dict[str, Any] = {
    "steps": 100_000,
    "seeds": 5,
    "overrides": {"deterministic": True, "episodes": 10},
}


def score(part: str) -> None:
    envs, options = ([*SAC], ON_MUJOCO) if part == "mujoco" else (f"zoo/test/{part}", {})
    result = disco.evaluate(RULE, envs, workdir=WORKDIR / part, writers=(), **options)
    print(result)
    store_records(STORED / part, result.records)


def page() -> None:
    stored = [STORED / part for part in PARTS if (STORED / part).exists()]
    records = [record for folder in stored for record in read_results(folder)]
    tables: dict[str, list[dict[str, str]]] = {"zoo": [], "mujoco": []}
    budgets = {game.env: game.steps for game in read_suite("zoo").splits["test"]}
    for env, runs in group_by(records, "env").items():
        published = SAC[env] if env in SAC else runs[0]["reference_scores"][1]
        digits = 2 if abs(published) < 1 else 0
        row = {
            "environment": env.rpartition("/")[2] + "†" * bool(runs[0]["seen"]),
            "steps": f"{budgets.get(env, ON_MUJOCO['steps']):,}",
            "each seed": ", ".join(f"{x['score']:z.{digits}f}" for x in runs),
            "published": f"{published:.{digits}f}",
        }
        if env not in SAC:
            share = np.mean([x["normalized_score"] for x in runs])
            row["normalised"] = f"**{share:.2f}**" if share >= NEAR else f"{share:.2f}"
        tables["mujoco" if env in SAC else "zoo"].append(row)
    pages.rewrite(pages.RESULTS, {name: pages.markdown(rows) for name, rows in tables.items()})


def main(*parts: str) -> None:
    check_known("part", parts, PARTS)
    disco.prepare_process()
    for part in parts or PARTS:
        score(part)
    page()


if __name__ == "__main__":
    main(*sys.argv[1:])
