"""Tunes the objectives for groups alike on two tool tasks, and scores them on those and a third.

  python -m benchmarks.objectives --workdir=runs/objectives

It discovers one with configs/group_objective.py, and rewrites the tables in docs/results.md.
"""

import shutil
from pathlib import Path

import numpy as np
from absl import flags

import disco
from benchmarks import command, pages
from configs.group_objective import get_config
from disco._src.evaluation.summary.scores import Records, group_by, with_interval
from disco._src.evaluation.summary.statistics import mean_over_seeds
from disco._src.rules.groups.group_objective import FEATURES

_WORKDIR = flags.DEFINE_string("workdir", "runs/objectives", "The same command resumes there.")
HAND_WRITTEN = ("grpo", "dr_grpo", "dapo", "cispo", "gspo")
DISCOVERED, HELD_OUT = "discovered", "tools/follow_chain"
STORED = Path(__file__).with_name("tuned_objectives")  # The best by hand, and the discovered one.
TRIALS, SEEDS, TEST_SEEDS = 32, 2, 16


def tune(name: str, rule: object, directory: Path) -> Records:
    config = get_config()
    return disco.tune(
        {name: rule},
        config.envs,
        trials=TRIALS,
        seeds=SEEDS,
        steps=config.validation.steps,
        test_envs=[*config.envs, HELD_OUT],
        test_seeds=TEST_SEEDS,
        space={"agent.epochs": None},
        config={"agent": _agent()},
        workdir=directory / name,
        writers="none",
    ).records


def _agent() -> dict[str, object]:
    """The discovery's, without the learning rate, which is searched."""
    agent = get_config().agent.to_dict()
    del agent["learning_rate"]
    return agent | {"network": agent["network"] | {"memory_size": None}}


def _score(records: Records) -> str:
    mean = mean_over_seeds(np.array([record["score"] for record in records]))
    return with_interval(mean)


def comparison(by_rule: dict[str, Records]) -> str:
    rows = []
    for name, records in by_rule.items():
        settings = records[0]["rule_settings"] | records[0]["agent"]
        searched = ("learning_rate", "entropy_cost", "clip", "clip_high", "max_ratio")
        chosen = ", ".join(f"`{key}` {settings[key]:g}" for key in searched if key in settings)
        scores = {f"`{env}`": _score(its) for env, its in group_by(records, "env").items()}
        rows.append({"objective": name, **scores, "tuned to": chosen})
    return pages.markdown(rows)


def weights(path: Path) -> str:
    gain = disco.load_rule(path).params["gain"]
    rows = [
        {"episode": side} | {x: f"{w:+.2f}" for x, w in zip(FEATURES, gain[side], strict=True)}
        for side in gain
    ]
    return pages.markdown(rows)


def main() -> None:
    directory = Path(_WORKDIR.value)
    disco.discover("group_objective", directory / "discovery")
    rules = {name: name for name in HAND_WRITTEN} | {DISCOVERED: f"{directory}/discovery/rule.npz"}
    by_rule = {name: tune(name, rule, directory) for name, rule in rules.items()}
    print(table := comparison(by_rule))
    found = weights(Path(rules[DISCOVERED]))
    pages.rewrite(pages.RESULTS, {"objectives": table, "objective weights": found})

    def merit(name: str) -> float:
        return sum(x["score"] for x in by_rule[name] if x["env"] != HELD_OUT)

    shutil.rmtree(STORED, ignore_errors=True)
    STORED.mkdir()
    for name in (max(HAND_WRITTEN, key=merit), DISCOVERED):
        shutil.copyfile(directory / name / f"{name}.npz", STORED / f"{name}.npz")


if __name__ == "__main__":
    command.run(main)
