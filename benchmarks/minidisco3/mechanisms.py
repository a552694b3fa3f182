"""Takes each new part away from minidisco3, and rewrites their table in docs/results.md.

    python -m benchmarks.minidisco3.mechanisms

It resumes under runs/mechanisms.
"""

import dataclasses
from pathlib import Path
from typing import cast

import numpy as np

import disco
from benchmarks import pages
from disco._src.core.types import Array, Key, Tree
from disco._src.envs.wrappers import Wrapper
from disco._src.evaluation.summary.scores import group_by

WORKDIR = Path("runs/mechanisms")
ENVS = ("hidden/test", "tolls/test", "graded/test", "hills/test")
OF_ONE_LENGTH = "motion/test/track"
STEPS, SEEDS = 24_576, 1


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
    envs = {f"`{name}`": name for name in ENVS} | {"odd units": OddUnits}
    result = disco.evaluate(variants(), envs, steps=STEPS, seeds=SEEDS, workdir=WORKDIR, writers=())
    rows = []
    for name, runs in group_by(result.records, "rule").items():
        by_env = group_by(runs, "env").items()
        means = {env: np.mean([x["normalized_score"] for x in its]) for env, its in by_env}
        means["mean"] = np.mean([*means.values()])
        rows.append({"rule": name} | {column: f"{x:.2f}" for column, x in means.items()})
    print(table := pages.markdown(rows))
    pages.rewrite(pages.RESULTS, {"mechanisms": table})


if __name__ == "__main__":
    main()
