"""The part of a tuning's budget that goes on evolving a rule's meta-parameters."""

import math
from collections.abc import Mapping
from typing import Any

from disco._src.core.errors import InputError
from disco._src.meta.run.discovery_run import DiscoveryRun
from disco._src.runs.rule_file import StoredRule

_PAIRS = 4  # In a meta-step, at least. A small budget needs many steps more than good ones.
_RATE = 1.0  # Times σ², so that a pair which is no tie moves the rule by half its noise.


def specialization(
    stored: StoredRule,
    envs: Mapping[str, Any],
    lifetimes: Mapping[str, int],
    budget: int,
    seed: int,
    agent: Mapping[str, Any] | None = None,
) -> DiscoveryRun | None:
    """An evolution of up to `budget` environment steps, or None if the rule has nothing to evolve.

    `envs` are what `as_env` takes, and `lifetimes` their steps, both by name. `agent` holds
    the user's settings, which beat a suite file's.
    """
    if (space := stored.rule.evolution_space()) is None:
        return None
    (trained, deviation), each = space, math.ceil(_PAIRS / len(envs))
    per_rollout = stored.agent.steps_per_rollout
    cost = 2 * each * sum(math.ceil(lifetimes[name] / per_rollout) * per_rollout for name in envs)
    if budget < cost:
        raise InputError(
            f"--evolve gives {budget:,} steps, and one step of evolution takes {cost:,}; raise it"
        )
    return DiscoveryRun(
        {
            "seed": seed,
            "init_rule": stored,
            "envs": envs,
            "agent": agent or {},
            "meta_steps": budget // cost,
            "estimator": "evolution",
            "trained": trained,
            "population": {"size": each * len(envs), "env_lifetimes": [lifetimes[x] for x in envs]},
            "evolution": {"deviation": deviation, "lateness": 3, "fitness_shaping": "pair_ranks"},
            "meta_optimizer": {
                "per_agent": "none",
                "kind": "sgd",
                "learning_rate": _RATE * deviation**2,
                "final_rate_share": 0.2,
            },
            "validation": {"envs": ()},
        }
    )
