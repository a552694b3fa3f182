"""The rules that play the transfer benchmark, and where their runs are kept."""

import dataclasses
from pathlib import Path

import disco

WORKDIR = Path("runs/transfer")
STORED = Path(__file__).parent / "results"
# Each is a rule file in results/rivals, beside the trials that tuned it.
TUNED = ("control", "ppo", "ppo_rnd_retuned", "q_lambda", "actor_critic_retuned")


def load(name: str) -> disco.StoredRule:
    """A tuned rival, or a bundled rule with one setting for every game."""
    if name in TUNED:
        return disco.load_rule(STORED / "rivals" / f"{name}.npz")
    return dataclasses.replace(disco.load_rule(name), suites={})
