"""Searches a rule's agent settings, one setting at a time, on the validation environments.

    python -m benchmarks.tune actor_critic rule.entropy_cost=0.003,0.01,0.03,0.1

Every rule gets the settings below. Further KEY=VALUES arguments add settings of its own.
"""

import functools
import sys
from typing import Any

import numpy as np

import disco
from disco._src.core.settings import parse_value
from disco._src.evaluation.comparison import mean_score
from disco._src.evaluation.summary.scores import group_by

CHOICES: dict[str, tuple[Any, ...]] = {
    "agent.learning_rate": (6e-3, 1.5e-3, 3e-3, 1.2e-2),
    "agent.updates_per_rollout": (2, 1, 4),
    "agent.network.torso": ((128,), (64, 64)),
    "agent.network.layer_norm": (True, False),
    "agent.final_rate_share": (0.0, 1.0),
    "agent.rollout_length": (32, 16),
    "agent.num_envs": (8, 16),
}
ENVS = {
    "generated/validation": 30_000,
    "gymnax/Catch-bsuite": 300_000,
    "gymnax/CartPole-v1": 300_000,
}
FIRST_SEED = 100  # Past the ones that results are reported on.


def main(name: str, *extra: str) -> None:
    own = (argument.partition("=") for argument in extra)
    choices = {key: tuple(parse_value(values)) for key, _, values in own} | CHOICES

    @functools.cache
    def score(point: tuple[Any, ...]) -> float:
        overrides = {"seed": FIRST_SEED, **dict(zip(choices, point, strict=True))}
        records = disco.evaluate(name, list(ENVS), steps=ENVS, seeds=4, overrides=overrides).records
        means = [mean_score(runs) for runs in group_by(records, "env").values()]
        print(point, np.round(means, 3), f"mean {np.mean(means):.3f}", flush=True)
        return float(np.nan_to_num(np.mean(means)))

    print(tuple(choices), list(ENVS))
    best = tuple(values[0] for values in choices.values())
    for index, values in enumerate(choices.values()):
        best = max(((*best[:index], value, *best[index + 1 :]) for value in values), key=score)
    print("best:", dict(zip(choices, best, strict=True)))


if __name__ == "__main__":
    main(*sys.argv[1:])
