"""The parts of an environment's name, and when two names stand for the same environment."""

import functools
import re
from collections.abc import Hashable, Sequence
from typing import Any

from disco._src.core.paths import without_folder
from disco._src.core.settings import parse_options
from disco._src.envs.bsuite import names as bsuite
from disco._src.envs.generated.distributions import DISTRIBUTIONS


def split_options(name: str) -> tuple[str, dict[str, Any]]:
    """`NAME:option=value,option=value` as the name and the options."""
    match = re.fullmatch(r"(.+?):\s*(\w+\s*=.*)", name := name.strip())
    return (name, {}) if match is None else (match[1], parse_options(match[2]))


def same_name(one: str, other: str) -> bool:
    return name_key(one) == name_key(other)


@functools.lru_cache(maxsize=4096)
def name_key(name: str) -> Hashable:
    """Equal for names that differ only in spacing, or in the order of their options."""
    base, options = split_options(name)
    values = ((key, x if isinstance(x, int | float) else repr(x)) for key, x in options.items())
    return base, frozenset(values)


def closest_name(name: str, known: Sequence[str]) -> str | None:
    """The same name, or else the same class of a file of that name, by whatever path."""
    near = [x for x in known if same_name(without_folder(x), without_folder(name))]
    return next((x for x in near if same_name(x, name)), near[0] if len(near) == 1 else None)


def is_generated(name: str) -> bool:
    return name.strip().partition("/")[0] in DISTRIBUTIONS


def is_test_split(name: str) -> bool:
    """Whether it names the held-out tasks of a generated distribution, or any of bsuite's."""
    return bsuite.is_bsuite(name) or (is_generated(name) and lineage(name)[1:2] == ("test",))


def same_environment(one: str, other: str) -> bool:
    """Whether to train on one is to have seen the other, in any library, version or size."""
    a, b = lineage(one), lineage(other)
    return a[: len(b)] == b[: len(a)]  # A split of generated tasks holds its families.


@functools.lru_cache(maxsize=4096)
def lineage(name: str) -> tuple[str, ...]:
    """What is left of a name without its library, version and size."""
    parts = split_options(name)[0].split("/")
    if parts[0] in DISTRIBUTIONS:
        return tuple(parts)
    key = "catch" if parts[0] == "catch" else parts[-1]
    if bsuite.is_bsuite(name):
        key = bsuite.game_name(name)
    if parts[0] == "gymnasium":  # Its ids are [module:][namespace/]name[-vN].
        key = key.rpartition(":")[2] + "-MinAtar" * ("MinAtar/" in name)
    if "MiniGrid-" in key:  # Its games differ in size, and in whether the start is drawn.
        key = re.sub(r"(-Random|Random)?-\d+x\d+|S\d+(?=$|-v)", "", key)
    if parts[0] == "pgx":  # Its Go comes in two sizes.
        key = re.sub(r"_\d+x\d+$", "", key)
    # gymnax's Pong is not Atari's, so "-misc" goes only from its FrozenLake.
    noise = r"-v\d+|-bsuite$|(?<=FrozenLake)-misc$|NoFrameskip|Deterministic|_"
    return (re.sub(noise, "", key).lower(),)
