"""Searches a rule's agent settings, one setting at a time, on the validation environments.

    python -m benchmarks.tune actor_critic rule.entropy_cost=0.003,0.01,0.03,0.1

Every rule gets the settings below. Further KEY=VALUES arguments add settings of its own.
"""

import functools
import sys
from typing import Any

import numpy as np

import disco
from disco import compilation
from disco.cli.config import load_config
from disco.evaluation.comparison import Comparison, Contender
from disco.report.table import group_by
from disco.settings import parse_value
from disco.storage.download import cache_dir

CHOICES: dict[str, tuple[Any, ...]] = {
    "agent.learning_rate": (6e-3, 1.5e-3, 3e-3, 1.2e-2),
    "agent.updates_per_rollout": (2, 1, 4),
    "agent.network.torso": ((128,), (64, 64)),
    "agent.network.layer_norm": (True, False),
    "agent.final_rate_share": (0.0, 1.0),
    "agent.rollout_length": (32, 16),
    "agent.num_envs": (8, 16),
}
# Training steps, and the scores that count as 0 and 1 where the environment knows none.
ENVS = {
    "generated/validation": (30_000, None),
    "gymnax/Catch-bsuite": (300_000, (-0.6, 1.0)),
    "gymnax/CartPole-v1": (300_000, (22.0, 500.0)),
}
SEEDS = range(100, 104)  # Not the ones that results are reported on.


def normalized(env: str, record: dict[str, Any]) -> float:
    if (span := ENVS[env][1]) is None:
        return record["normalized_score"]
    return (record["score"] - span[0]) / (span[1] - span[0])


def main(name: str, *extra: str) -> None:
    compilation.prepare_process(cache_dir() / "jax")
    stored = disco.load_rule(name)
    envs = {env: (disco.make_env(env), steps) for env, (steps, _) in ENVS.items()}
    own = (argument.partition("=") for argument in extra)
    choices = {key: tuple(parse_value(values)) for key, _, values in own} | CHOICES

    @functools.cache
    def score(point: tuple[Any, ...]) -> float:
        changes = load_config(None, dict(zip(choices, map(repr, point), strict=True)))
        tried = stored.updated(changes.get("rule", {}), changes["agent"])
        contender = Contender(tried.rule, tried.params, tried.agent)
        comparison = Comparison({name: contender}, envs, SEEDS, disco.ScoringSettings())
        *_, records = comparison.run(lambda updates: None)
        means = [
            np.mean([normalized(env, dict(record)) for record in runs])
            for env, runs in group_by(records, "env").items()
        ]
        print(point, np.round(means, 3), f"mean {np.mean(means):.3f}", flush=True)
        return float(np.nan_to_num(np.mean(means)))

    print(tuple(choices), list(ENVS))
    best = tuple(values[0] for values in choices.values())
    for index, values in enumerate(choices.values()):
        best = max(((*best[:index], value, *best[index + 1 :]) for value in values), key=score)
    print("best:", dict(zip(choices, best, strict=True)))


if __name__ == "__main__":
    main(*sys.argv[1:])
