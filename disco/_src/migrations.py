"""What it takes to go on from the files of an earlier release."""

import re
from collections.abc import Mapping
from typing import Any

from disco._src.core.settings import flatten
from disco._src.core.spaces import is_after_0_2
from disco._src.envs.base import AnyEnvironment
from disco._src.envs.host import HostEnvironment
from disco._src.envs.names import split_options

# By library: the option that, when true, gives its games as 0.2.0 had them.
_EARLIER_GAMES = {"atari": "use_fire_reset", "xminigrid": "see_through_walls"}

# Settings that 0.1.0 lacked, with the values that mean what it did.
_LATER_SETTINGS = flatten(
    {
        "deterministic": False,
        "agent": {
            "candidates": 8,
            "network": {
                "module": None,
                "separate_policy": False,
                "normalize_observations": False,
                "normalize_rewards": False,
                "correct_units": True,  # A checkpoint from before it goes on without it.
                "initial_std": 0.6,
                "min_std": None,
                "state_dependent_std": False,
            },
        },
        "rule_settings": {
            **dict.fromkeys(("policy_step", "value_step", "shrinkage", "whitening")),
            **dict.fromkeys(("freshness", "patience")),
            **dict.fromkeys(("wide", "constant"), ()),
            **dict.fromkeys(("reads_length", "forward_kl"), False),
        },
    }
)


def game_of_0_2(name: str) -> str:
    """The name under which today's release has what `name` was then."""
    base, options = split_options(name)
    option = _EARLIER_GAMES.get(base.partition("/")[0])
    if option is None or option in options or ":" in base or "/MiniGrid-Empty" in base:
        return name
    return f"{name}{',' if options else ':'}{option}=True"


def differs_from_0_2(name: str, env: AnyEnvironment) -> bool:
    """Whether 0.2.0 trained or scored something else under this name."""
    has_move_limit = re.fullmatch(r"pgx/\w*(chess|shogi)", name.strip())
    if has_move_limit or game_of_0_2(name) != name or is_after_0_2(env.action_space):
        return True
    return isinstance(env, HostEnvironment) and env.differs_from_0_2


def naming_settings(settings: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Those of a run's settings whose digest names its lifetimes, traces and agents.

    A later setting counts only once it is changed, so that a new one renames no stored file.
    """
    kept = {}
    for name, value in settings.items():
        key = prefix + name
        if isinstance(value, Mapping):
            kept[name] = naming_settings(value, f"{key}.")
        elif not flatten({key: value}).items() <= _LATER_SETTINGS.items():
            kept[name] = value
    return kept
