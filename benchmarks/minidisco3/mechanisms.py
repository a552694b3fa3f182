"""Takes each new part away from minidisco3, and rewrites their table in docs/results.md.

    python -m benchmarks.minidisco3.mechanisms

It resumes under runs/mechanisms.
"""

import dataclasses
import functools
from pathlib import Path
from typing import cast

import numpy as np

import disco
from benchmarks import pages
from disco._src.core.types import Array, Key, Tree
from disco._src.envs.wrappers import Wrapper
from disco._src.evaluation.summary.scores import group_by

WORKDIR = Path("runs/mechanisms")
# By column. A family has an agent on each of its tasks, and a game has GAME_SEEDS agents.
FAMILIES = {f"`{name}`": f"{name}/test" for name in ("hidden", "tolls", "graded", "hills")}
GAMES = {"Breakout": "gymnax/Breakout-MinAtar", "DeepSea": "gymnax/DeepSea-bsuite:size=20"}
OF_ONE_LENGTH = "motion/test/track"
STEPS, GAME_SEEDS = 24_576, 16


class OddUnits(Wrapper):
    """Adds 10 to each reward. Its features have sizes from 0.03 to 10, about a mean of 1."""

    def __init__(self) -> None:
        super().__init__(cast(disco.Environment, disco.make_env(OF_ONE_LENGTH)))

    def reset(self, task: Tree, key: Key) -> tuple[Tree, Array]:
        state, observation = super().reset(task, key)
        return state, self._shown(observation)

    def step(self, task: Tree, state: Tree, action: Array, key: Key) -> disco.Step:
        step = super().step(task, state, action, key)
        changes = {"observation": self._shown(step.observation), "reward": step.reward + 10}
        return dataclasses.replace(step, score=step.reward, **changes)

    def _shown(self, observation: Array) -> Array:
        """[F]"""
        return 1 + observation * np.geomspace(0.03, 10, len(observation))


def variants() -> dict[str, disco.StoredRule]:
    rule, parent = disco.load_rule("minidisco3"), disco.load_rule("minidisco2")
    start = parent.updated(rule.rule.settings.model_dump(), {})
    return {
        "minidisco3": rule,
        "no history": rule.updated({}, {"network": {"history": ()}}),
        "no frontier": rule.updated({"frontier_weight": 0.0}, {}),
        "no exact values": rule.updated({"exact_weight": 0.0}, {}),
        "raw observations": rule.updated({}, {"network": {"normalize_observations": False}}),
        "raw rewards": rule.updated({}, {"network": {"remove_reward_offset": False}}),
        "length unknown": rule.updated({}, {"final_rate_share": 1.0}),
        "length unknown, no settling": rule.updated({"settling": 1e12}, {"final_rate_share": 1.0}),
        "before its evolution": dataclasses.replace(rule, params=start.params),
        "minidisco2": parent,
    }


def main() -> None:
    disco.prepare_process()
    rules, families = variants(), FAMILIES | {"odd units": OddUnits}
    evaluate = functools.partial(disco.evaluate, rules, steps=STEPS, writers=())
    records = [
        *evaluate(families, seeds=1, workdir=WORKDIR / "families").records,
        *evaluate(GAMES, seeds=GAME_SEEDS, workdir=WORKDIR / "games").records,
    ]
    by_rule, rows = group_by(records, "rule"), []
    seconds = {name: sum(x["seconds"] for x in runs) for name, runs in by_rule.items()}
    for name, runs in by_rule.items():
        row = {"rule": name}
        for env, its in group_by(runs, "env").items():
            field = "score" if env in GAMES else "normalized_score"
            row[env] = f"{np.mean([x[field] for x in its]):z.2f}"
        rows.append(row | {"time": f"{seconds[name] / seconds['minidisco2']:.1f}"})
    print(table := pages.markdown(rows))
    pages.rewrite(pages.RESULTS, {"mechanisms": table})


if __name__ == "__main__":
    main()
