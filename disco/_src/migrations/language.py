"""The config of a language model's run that an earlier release began."""

from collections.abc import Mapping
from typing import Any

from disco._src.core.settings import flatten, merge, nested

_EPISODE_KEYS = {"system", "temperature", "max_turns", "max_turn_tokens", "max_reply_tokens"}
# Keys that 0.2.0 lacked and whose defaults differ from what it did.
_AS_IT_DID = {"episodes": {"native_tools": False, "thinking": False}, "sample_deviation": False}


def upgraded_language_config(config: dict[str, Any]) -> dict[str, Any]:
    """Any config.json. One that a run of 0.2.0 wrote has all of its keys, and no others."""
    episodes = config.get("episodes")
    is_older = "sandbox" in config and isinstance(episodes, dict) and {*episodes} == _EPISODE_KEYS
    return merge(_AS_IT_DID, config) if is_older else config


def naming_config(config: Mapping[str, Any]) -> dict[str, Any]:
    """The keys whose digest names a run's traces and records.

    Those of 0.2.0 have no `inputs`, and keep their names. The others' stay as `steps` grows.
    """
    if "inputs" in config:
        return {key: x for key, x in config.items() if key != "steps"}
    added = flatten(_AS_IT_DID)
    return nested({key: x for key, x in flatten(config).items() if key not in added})
