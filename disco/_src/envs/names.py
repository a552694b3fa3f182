"""The parts of an environment's name, and when two names stand for the same environment."""

import re
from collections.abc import Sequence
from typing import Any

from disco._src.core.settings import parse_options
from disco._src.envs.generated import DISTRIBUTIONS


def split_options(name: str) -> tuple[str, dict[str, Any]]:
    """`NAME:option=value,option=value` as the name and the options."""
    match = re.fullmatch(r"(.+?):\s*(\w+\s*=.*)", name := name.strip())
    return (name, {}) if match is None else (match[1], parse_options(match[2]))


def same_name(one: str, other: str) -> bool:
    """Whether two names differ only in spacing, or in the order of their options."""
    return split_options(one) == split_options(other)


def closest_name(name: str, known: Sequence[str]) -> str | None:
    """The same name, or else the same class of a file of that name, by whatever path."""

    def without_folder(name: str) -> str:
        return re.sub(r"^[^=]*[/\\](?=[^/\\]*\.py:)", "", name)

    near = [x for x in known if same_name(without_folder(x), without_folder(name))]
    return next((x for x in near if same_name(x, name)), near[0] if len(near) == 1 else None)


def is_generated(name: str) -> bool:
    return name.strip().partition("/")[0] in DISTRIBUTIONS


def same_environment(one: str, other: str) -> bool:
    """Whether to train on one is to have seen the other, in any library, version or size."""
    a, b = _identity(one), _identity(other)
    return a[: len(b)] == b[: len(a)]  # A split of generated tasks holds its families.


def _identity(name: str) -> tuple[str, ...]:
    parts = split_options(name)[0].split("/")
    if parts[0] in DISTRIBUTIONS:
        return tuple(parts)
    key = "catch" if parts[0] == "catch" else parts[-1]
    if parts[0] == "gymnasium":  # Its ids are [module:][namespace/]name[-vN].
        key = key.rpartition(":")[2] + "-MinAtar" * ("MinAtar/" in name)
    if "MiniGrid-" in key:  # Its games differ in size, and in whether the start is drawn.
        key = re.sub(r"(-Random|Random)?-\d+x\d+|S\d+(?=$|-v)", "", key)
    if parts[0] == "pgx":  # Its Go comes in two sizes.
        key = re.sub(r"_\d+x\d+$", "", key)
    # gymnax's Pong is not Atari's, so "-misc" goes only from its FrozenLake.
    noise = r"-v\d+|-bsuite$|(?<=FrozenLake)-misc$|NoFrameskip|Deterministic|_"
    return (re.sub(noise, "", key).lower(),)
