"""Discovers minidisco2 from nothing, and writes runs/transfer/recipe/rule.npz.

    python -m benchmarks.transfer.recipe

It is the mean of three discoveries, with the horizon that they started from. It resumes.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

import disco
from benchmarks.transfer.rivals import WORKDIR
from configs.minidisco2 import HORIZON
from disco._src.rules.controller import network

SEEDS = (0, 1, 2)
_DIRECTORY = WORKDIR / "recipe"
# With the config's `tuned_on`, they chose the mean and HORIZON.
CHOSEN_ON = (
    "gymnasium/Hopper-v5",
    "gymnasium/HalfCheetah-v5",
    "gymnasium/LunarLander-v3",
    "gymnasium/CliffWalking-v1",
    "jumanji/Snake-v1",
)


def without(stored: disco.StoredRule, coefficients: Sequence[str]) -> disco.StoredRule:
    """Those coefficients keep their starting values."""
    settings: Any = stored.rule.settings
    weights = network.without(settings, stored.params["controller"], coefficients)
    return dataclasses.replace(stored, params=stored.params | {"controller": weights})


def mean(rules: Sequence[disco.StoredRule]) -> disco.StoredRule:
    """Of linear maps from one start. Their noise is independent, so it shrinks."""
    maps = (x.params["controller"] for x in rules)
    weights = jax.tree.map(lambda *x: np.mean(x, axis=0), *maps)
    provenance = {
        **rules[0].provenance,
        "mean_of_seeds": [x.provenance["seed"] for x in rules],
        "validation_envs": [*rules[0].provenance["validation_envs"], *CHOSEN_ON],
    }
    params = rules[0].params | {"controller": weights}
    return dataclasses.replace(rules[0], params=params, provenance=provenance)


def discovered(seed: int) -> disco.StoredRule:
    return disco.discover("minidisco2", _DIRECTORY / f"seed_{seed}", overrides={"seed": seed}).rule


def main() -> None:
    found = [discovered(seed) for seed in SEEDS]
    disco.save_rule(_DIRECTORY / "rule.npz", without(mean(found), HORIZON))


if __name__ == "__main__":
    main()
