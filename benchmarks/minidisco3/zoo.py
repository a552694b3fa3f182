"""Scores minidisco3 on the Zoo and on MuJoCo, stores each seed, and rewrites their tables.

    python -m benchmarks.minidisco3.zoo [PART...]

A PART is classic, box2d, minigrid or mujoco. Each uses one core, so several processes may each take
some. It resumes under runs/zoo.
"""

import json
import sys
from pathlib import Path
from typing import Any

import numpy as np

import disco
from benchmarks import pages
from disco._src.core.errors import check_known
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
    runs = group_by(result.records, "env").items()
    returns = {env: [round(x["score"], 3) for x in its] for env, its in runs}
    (STORED / f"{part}.json").write_text(json.dumps(returns) + "\n", encoding="utf-8")


def page() -> None:
    returns: dict[str, list[float]] = {}
    for path in STORED.glob("*.json"):
        returns |= json.loads(path.read_text(encoding="utf-8"))
    rule = disco.load_rule(RULE)

    def row(env: str, steps: int | None, published: float) -> dict[str, str]:
        digits = 2 if abs(published) < 1 else 0
        return {
            "environment": env.rpartition("/")[2] + "†" * bool(rule.has_seen(env)),
            "steps": f"{steps:,}",
            "each seed": ", ".join(f"{x:z.{digits}f}" for x in returns[env]),
            "published": f"{published:.{digits}f}",
        }

    zoo = []
    for game in read_suite("zoo").splits["test"]:
        if game.env in returns:
            assert game.random is not None and game.reference is not None
            share = (np.mean(returns[game.env]) - game.random) / (game.reference - game.random)
            cell = f"**{share:.2f}**" if share >= NEAR else f"{share:.2f}"
            zoo.append(row(game.env, game.steps, game.reference) | {"normalised": cell})
    mujoco = [row(env, ON_MUJOCO["steps"], x) for env, x in SAC.items() if env in returns]
    pages.rewrite(pages.RESULTS, {"zoo": pages.markdown(zoo), "mujoco": pages.markdown(mujoco)})


def main(*parts: str) -> None:
    check_known("part", parts, PARTS)
    disco.prepare_process()
    for part in parts or PARTS:
        score(part)
    page()


if __name__ == "__main__":
    main(*sys.argv[1:])
