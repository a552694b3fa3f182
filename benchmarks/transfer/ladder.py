"""Discovers each rung of the ladder, and scores it on validation games and on unseen tasks.

    python -m benchmarks.transfer.ladder [RUNG...]

RUNGS lists them, and `RUNG-SEED` is another discovery seed.
It resumes under runs/transfer/ladder, and repeats nothing that is stored.
"""

import dataclasses
import re
import sys
from pathlib import Path
from typing import Any

import jax

import disco
from benchmarks.transfer import recipe
from benchmarks.transfer.rivals import HARDER, WORKDIR, tuned
from benchmarks.transfer.storing import store_records
from disco._src.core.errors import check_known
from disco._src.runs.config import load_config
from disco._src.runs.suite_file import read_suite

LADDER = Path(__file__).parent / "ladder_results"
SHIPPED = "steady_mean"  # As minidisco2.
SECOND_STAGE = ("steady", "patient", "longer")
RECIPES = (*SECOND_STAGE, "broad", "shaped")  # Each begins the names of its rungs.
RUNGS = (
    *("control", "broad_start", "broad_constants", "broad", "broad_horizon"),
    *("longer", "patient_start", "patient_constants", "patient", "patient_mean"),
    *("steady_constants", "steady", "steady_mean"),
    *("steady_rerun", "steady_rerun_mean", "steady_six"),
    *("start", "constants", "age", "controller", "network", "full"),
    *("shaped_start", "shaped_constants", "shaped"),
)
_MEANS = {  # Over every seed of these rungs.
    "patient_mean": ("patient",),
    "steady_rerun_mean": ("steady_rerun",),
    "steady_six": ("steady", "steady_rerun"),
}
TESTED_RUNGS = ("start", "constants", "controller", "full", "broad_constants", "broad")
SEEDS = 8
# These rungs also get lifetimes that are longer than any in their discovery.
LONG_RUNGS: tuple[str, ...] = ("constants", "controller", "shaped_constants", "shaped")
LONG_RUNGS += ("broad_start", "broad_constants", "broad", "broad_horizon")
LONG_RUNGS += ("longer", "longer-1", "patient_start")
LONG_RUNGS += ("patient", "patient-1", "patient-2", "steady_mean")
LONG_FACTOR, LONG_SEEDS = 5, 2
HARDER_RUNGS = ("control", "constants", "full")  # They play harder.toml, as the recipes do.
# New tasks of the kinds that discovery met tell a failed search from a failure to transfer.
TASKS = ["graded/test", "motion/test", "arcade/test", "bins/test"]
TASK_STEPS, TASK_SEEDS = 32_768, 3


def rule(name: str) -> disco.StoredRule:
    rung, _, seed = name.partition("-")
    check_known("rung", [rung], RUNGS)
    if rung == "control":
        return tuned(rung)
    if rung.endswith("start"):
        constants = rule(rung.replace("start", "constants"))
        return dataclasses.replace(constants, params=constants.rule.init_params(jax.random.key(0)))
    if rung == "steady_rerun":  # The recipe, run whole.
        if not (path := LADDER / f"{name}.npz").exists():
            disco.save_rule(path, recipe.without(recipe.discovered(int(seed or 0)), recipe.HORIZON))
        return disco.load_rule(path)
    if rung in _MEANS:
        names = [f"{x}-{seed}" if seed else x for x in _MEANS[rung] for seed in recipe.SEEDS]
        return recipe.mean([rule(x) for x in names])
    if rung.startswith("steady"):
        return recipe.without(rule(name.replace("steady", "patient")), recipe.HORIZON)
    if rung == "broad_horizon":
        return recipe.without(rule(name.replace(rung, "broad")), ("discount", "trace_decay"))
    path = LADDER / f"{name}.npz"
    if not path.exists():
        overrides: dict[str, object] = {"seed": int(seed or 0)}
        if rung == "network":
            overrides["init_rule"] = rule(name.replace(rung, "controller"))
            overrides["rule.trajectory_network"] = True
        config: Any = f"minidisco2:{rung}"
        if "earlier_stage" in (values := load_config(config)):  # That stage is a rung of its own.
            config = values | {"earlier_stage": {}}
            overrides["init_rule"] = rule(re.sub("patient|longer", "broad", name))
        directory = WORKDIR / "ladder" / name / "discovery"
        found = disco.discover(config, directory, overrides=overrides)
        LADDER.mkdir(exist_ok=True)
        disco.save_rule(path, found.rule)
    return disco.load_rule(path)


def score(name: str) -> None:
    usual = {game.env: game.steps or 0 for game in read_suite("transfer").splits["validation"]}
    longer = {env: LONG_FACTOR * steps for env, steps in usual.items()}
    kinds: dict[str, tuple[object, int | dict[str, int] | None, int]] = {}
    # On those short lifetimes, `patient_start` would repeat `broad_start`.
    if name in HARDER_RUNGS or (name.startswith(RECIPES) and name != "patient_start"):
        kinds["harder"] = f"{HARDER}/validation", None, SEEDS
    if not name.startswith(SECOND_STAGE):  # The first stage is near the ceiling there.
        kinds["tasks"] = TASKS, TASK_STEPS, TASK_SEEDS
    kinds["validation"] = "transfer/validation", usual, SEEDS
    if name in LONG_RUNGS:
        kinds["long"] = "transfer/validation", longer, LONG_SEEDS
    for kind, (envs, steps, seeds) in kinds.items():
        if (LADDER / kind / name).exists():
            continue
        result = disco.evaluate(
            {name: rule(name)},
            envs,
            steps=steps,
            seeds=seeds,
            workdir=WORKDIR / "ladder" / name / kind,
            writers=(),
        )
        print(result)
        store_records(LADDER / kind / name, result.records)


if __name__ == "__main__":
    for name in sys.argv[1:] or RUNGS:
        score(name)
