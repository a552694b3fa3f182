"""Tunes the rivals alike on transfer/validation, and then again, for longer, on harder.toml.

    python -m benchmarks.transfer.rivals [RIVAL...]

It resumes under runs/transfer/tuning. Several processes may each take some of the rivals.
"""

import dataclasses
import sys
from pathlib import Path
from typing import Any

import disco
from benchmarks.transfer.storing import store_searches
from disco._src.core.errors import check_known
from disco._src.search.tuning.tuning_file import read_searches

WORKDIR = Path("runs/transfer")
STORED = Path(__file__).parent / "results"
HARDER = Path(__file__).parent / "harder.toml"
TRIALS, RETUNED_TRIALS = 32, 128

_FEW_ENVS = {"num_envs": 8, "minibatches": 4, "network": {"layer_norm": "all"}}
# Each rival's agent for lives of about 100,000 steps, and the rollout lengths that it may choose.
RIVALS: dict[str, tuple[dict[str, Any], list[int] | None]] = {
    "ppo": (_FEW_ENVS | {"rollout_length": 32}, [32, 128]),
    "ppo_rnd": (_FEW_ENVS | {"rollout_length": 32}, [32, 128]),
    "q_lambda": (_FEW_ENVS | {"rollout_length": 32}, [32, 128]),
    "actor_critic": ({"num_envs": 8, "network": {"layer_norm": "all"}}, [8, 32]),
    "control": ({}, None),
}

# The second round takes what it does not search from the first's winners. All normalise rewards.
_RETUNED = "_retuned"
RETUNED = tuple(name + _RETUNED for name in RIVALS)
ALL = (*RIVALS, *RETUNED)
# Of each rival's two tunings, the one with the higher IQM on first.toml.
BETTER = ("control", "ppo", "ppo_rnd_retuned", "q_lambda", "actor_critic_retuned")
_WIDER: dict[str, Any] = {
    "agent.learning_rate": "log 3e-4..5e-2",
    "agent.weight_decay": "log 1e-3..1",
    "agent.network.normalize_observations": [False, True],
    "agent.num_envs": [2, 8],
    "agent.rollout_length": None,
}
# Each may learn as often from a step as `control2` does.
_REUSE: dict[str, dict[str, Any]] = {
    **{name: {"agent.epochs": [4, 8]} for name in ("ppo", "ppo_rnd", "q_lambda")},
    "actor_critic": {"agent.updates_per_rollout": [2, 8]},
    "control": {"agent.updates_per_rollout": [8, 16], "agent.num_envs": None},
}


def untuned(name: str) -> disco.StoredRule:
    """With one setting for every game."""
    agent = RIVALS[name][0] if name in RIVALS else {}
    return dataclasses.replace(disco.load_rule(name), suites={}).updated({}, agent)


def tuned(name: str) -> disco.StoredRule:
    return disco.load_rule(STORED / "rivals" / f"{name}.npz")


def _tune(name: str) -> disco.StoredRule:
    if name in RIVALS:
        rule, envs, trials = untuned(name), "transfer/validation", TRIALS
        space = {"agent.num_envs": None, "agent.rollout_length": RIVALS[name][1]}
    else:
        first = name.removesuffix(_RETUNED)
        agent = {} if first == "control" else {"network": {"normalize_rewards": True}}
        rule, envs, trials = tuned(first).updated({}, agent), f"{HARDER}/validation", RETUNED_TRIALS
        space = _WIDER | _REUSE[first]
    result = disco.tune(
        {name: rule},
        envs,
        trials=trials,
        seeds=1,
        test_seeds=0,
        objective="both",
        space=space,
        workdir=WORKDIR / "tuning" / name,
    )
    print(result)
    return result.rules[name]


def main(*names: str) -> None:
    check_known("rival", names, ALL)
    for name in names or ALL:
        rule = _tune(name)
        disco.save_rule(STORED / "rivals" / f"{name}.npz", rule)
        searches = {x.rule: x for x in read_searches(STORED / "rivals")}
        searches |= {x.rule: x for x in read_searches(WORKDIR / "tuning" / name)}
        store_searches(STORED / "rivals", [searches[x] for x in ALL if x in searches])


if __name__ == "__main__":
    main(*sys.argv[1:])
