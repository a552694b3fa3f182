"""Discovers each condition with three seeds, scores the rules, and stores every run's score.

    python -m benchmarks.discovery.scores [CONDITION...]

It resumes under runs/discovery. Several processes may each take some of the conditions.
"""

import csv
import functools
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import disco
from benchmarks import pages
from disco._src.cli import quickstart
from disco._src.core.errors import check_known
from disco._src.meta.run.discover import run_discovery
from disco._src.meta.run.discovery_run import DiscoveryRun
from disco._src.meta.run.quickstart import evolution_after
from disco._src.runs import workdir

WORKDIR = Path("runs/discovery")
STORED = Path(__file__).parent / "results"
COLUMNS = {"discovery_seed": str, "env": str, "seed": int, "steps": int}
COLUMNS |= {"score": float, "normalized_score": float}

SEEDS = range(3)
# Each test's arguments for `evaluate`.
TESTS: dict[str, dict[str, Any]] = {
    "held_out": {"envs": "transfer/test/light", "seeds": 3},
    "quickstart": {"envs": list(quickstart.ENVS), "steps": quickstart.ENVS, "seeds": 6},
}
REAL_ENVS = [
    f"gymnax/{game}" for game in ("CartPole-v1", "Breakout-MinAtar", "Acrobot-v1", "Catch-bsuite")
]
# They take more processor time than the quickstart's two stages.
TUNING_TRIALS = 80
TUNING_ENVS = ("graded/validation", "motion/validation")  # A train split has 50 times the tasks.

_UNWATCHED = {"validation.envs": ()}  # Validation changes no rule.


def _meta_gradients(changes: Mapping[str, Any], folder: Path, seed: int) -> disco.StoredRule:
    overrides = {"seed": seed, **_UNWATCHED, **changes}
    return disco.discover("quickstart", folder, overrides=overrides, writers=()).rule


def _quickstart(folder: Path, seed: int) -> disco.StoredRule:
    """It shares its first stage with the condition `meta_gradients`."""
    first = WORKDIR / "meta_gradients" / folder.name
    _meta_gradients({}, first, seed)
    run = DiscoveryRun("quickstart", {"seed": seed, **_UNWATCHED})
    second = evolution_after(run, quickstart.EVOLUTION, first / workdir.RULE)
    run_discovery(second, folder, writers=())
    return disco.load_rule(folder / workdir.RULE)


def _laptop(folder: Path, seed: int) -> disco.StoredRule:
    return disco.discover("laptop", folder, overrides={"seed": seed, **_UNWATCHED}, writers=()).rule


def _laptop_first_stage(folder: Path, seed: int) -> disco.StoredRule:
    _laptop(whole := WORKDIR / "laptop" / folder.name, seed)
    return disco.load_rule(whole / workdir.EARLIER_STAGE / workdir.RULE)


def _tuned_ppo(folder: Path, seed: int) -> disco.StoredRule:
    budget: dict[str, Any] = {"trials": TUNING_TRIALS, "steps": 12_288, "seeds": 2, "test_seeds": 0}
    return disco.tune("ppo", TUNING_ENVS, workdir=folder, writers=(), **budget).rules["ppo"]


def _changed(**changes: Any) -> Callable[[Path, int], disco.StoredRule]:
    return functools.partial(_meta_gradients, changes)


_quarter = functools.partial(_changed, meta_steps=300)

# What makes each condition's rule, from a work directory and a seed.
CONDITIONS: dict[str, Callable[[Path, int], disco.StoredRule]] = {
    "meta_gradients": _changed(),
    "quickstart": _quickstart,
    "laptop": _laptop,
    "laptop_first_stage": _laptop_first_stage,
    "hand_written": _changed(meta_steps=0, rule={"hand_written_policy": True}),
    "tuned_ppo": _tuned_ppo,
    "quarter": _quarter(),
    **{f"real_{count}": _quarter(envs=REAL_ENVS[:count]) for count in (1, 2, 4)},
    "no_predictions": _quarter(rule={"predictions": False}),
    "curriculum": _quarter(curriculum={"baseline": "actor_critic"}),
    "bootstrapped": _quarter(meta_gradient={"bootstrap_rollouts": 2}),
}
FIXED = ("hand_written", "tuned_ppo")  # Each is one rule.
IN_QUICKSTART_TEST = ("meta_gradients", "quickstart", "laptop", *FIXED)


def score(name: str) -> None:
    folder = WORKDIR / name
    seeds = [0] if name in FIXED else SEEDS
    rules = {str(seed): CONDITIONS[name](folder / str(seed), seed) for seed in seeds}
    for test in TESTS if name in IN_QUICKSTART_TEST else ["held_out"]:
        result = disco.evaluate(rules, workdir=folder / test, writers=(), **TESTS[test])
        (STORED / test).mkdir(parents=True, exist_ok=True)
        with (STORED / test / f"{name}.csv").open("w", encoding="utf-8", newline="") as file:
            writer = csv.writer(file, lineterminator="\n")
            writer.writerow(COLUMNS)
            for record in result.records:
                row = record | {"discovery_seed": "" if name in FIXED else record["rule"]}
                writer.writerow(f"{row[k]:.6g}" if COLUMNS[k] is float else row[k] for k in COLUMNS)
    (STORED / "hardware.txt").write_text(pages.hardware(folder / "held_out") + "\n", "utf-8")


def main(*names: str) -> None:
    check_known("condition", names, CONDITIONS)
    disco.prepare_process()
    for name in names or CONDITIONS:
        score(name)


if __name__ == "__main__":
    main(*sys.argv[1:])
