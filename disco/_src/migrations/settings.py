"""Keeps the names of an earlier release's files, which are digests of fewer settings."""

from collections.abc import Mapping
from typing import Any

from disco._src.core.settings import flatten
from disco._src.migrations.rules import with_retired_settings

# Settings that 0.1.0 lacked, with the values that mean what it did.
_LATER_SETTINGS = flatten(
    {
        "deterministic": False,
        "agent": {
            "candidates": 8,
            "network": {
                "module": None,
                "history": (),
                "separate_policy": False,
                "normalize_observations": False,
                "normalize_rewards": False,
                "remove_reward_offset": False,
                "correct_units": True,  # A checkpoint from before it goes on without it.
                "initial_std": 0.6,
                "min_std": None,
                "state_dependent_std": False,
            },
        },
        "rule_settings": {
            **dict.fromkeys(("policy_step", "value_step", "shrinkage", "whitening")),
            **dict.fromkeys(("freshness", "patience", "settling")),
            **dict.fromkeys(("history_step", "frontier_weight", "exact_weight")),
            **dict.fromkeys(("wide", "constant"), ()),
            **dict.fromkeys(("reads_length", "forward_kl"), False),
        },
    }
)


def naming_settings(settings: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Those of a run's settings whose digest names its lifetimes, traces and agents.

    A later setting counts only once it is changed, so that a new one renames no stored file.
    """
    kept = {}
    for name, value in settings.items():
        key = prefix + name
        if key == "rule_settings":
            value = with_retired_settings(value)
        if isinstance(value, Mapping):
            kept[name] = naming_settings(value, f"{key}.")
        elif not flatten({key: value}).items() <= _LATER_SETTINGS.items():
            kept[name] = value
    return kept
