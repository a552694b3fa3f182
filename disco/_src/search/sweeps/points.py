"""From `KEY=VALUES` texts to the points of a grid or of a random search."""

import hashlib
import itertools
import math
import os
import re
import zlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from disco._src.core.errors import InputError, shown
from disco._src.core.imports import name_of
from disco._src.core.settings import parse_value, split_values
from disco._src.maths.ranges import Range, parse_range

Axes: TypeAlias = dict[str, list[str] | Range]  # By key, its values as they would be typed.

MAX_POINTS = 10_000
_MAX_NAME_LENGTH = 100
_DIGITS = 4  # Of a draw, after a logit's leading nines. A point's name holds them.


class Point(NamedTuple):
    name: str  # Of its directory. It depends on nothing but the values, so a sweep can grow.
    values: dict[str, str]  # As they would be typed, by key.


def parse_axes(axes: Sequence[str] | Mapping[str, Any]) -> Axes:
    """From `KEY=VALUES` texts, or from a dictionary of such VALUES or of lists."""
    if isinstance(axes, Mapping):
        given = list(axes.items())
    else:
        given = [axis.partition("=")[::2] for axis in ([axes] if isinstance(axes, str) else axes)]
    choices: Axes = {}
    for key, values in given:
        key = key.strip().removeprefix("config.")
        if key in choices:
            raise InputError(f"--sweep names {key} twice; give all its values in one")
        if isinstance(values, str):
            choices[key] = _parse_axis(key, values.strip())
        elif isinstance(values, Iterable) and (listed := [*map(as_typed, values)]):
            choices[key] = listed
        else:
            raise InputError(f"the sweep needs a list of values for {key}, not {shown(values)}")
    return choices


def as_typed(value: Any) -> str:
    """A setting's value, as a command line would give it."""
    if isinstance(value, str | os.PathLike):
        return os.fspath(value)
    if callable(value):
        return name_of(value)
    text = repr(value.tolist() if isinstance(value, np.generic | np.ndarray) else value)
    if parse_value(text) == text:
        raise InputError(f"a sweep takes numbers, names and tuples of them, not {shown(value)}")
    return text


def make_points(choices: Axes, samples: int | None = None, seed: int = 0) -> list[Point]:
    """The whole grid, or `samples` random draws of which repeats count once."""
    lists = [values for values in choices.values() if isinstance(values, list)]
    if samples is None and len(lists) < len(choices):
        raise InputError("a range has no grid; pass --samples for a random search")
    if (count := samples or math.prod(map(len, lists))) > MAX_POINTS:
        raise InputError(f"the sweep has {count:,} points, and the limit is {MAX_POINTS:,}")
    if samples is None:
        rows = list(itertools.product(*lists))
    else:
        rows = [
            tuple(
                _draw(values, [seed, i, zlib.crc32(key.encode())])
                for key, values in choices.items()
            )
            for i in range(samples)
        ]
    settings = (dict(zip(choices, row, strict=True)) for row in rows)
    return list({point.name: point for point in map(point_at, settings)}.values())


def point_at(values: dict[str, str]) -> Point:
    return Point(_name(values), values)


def _parse_axis(key: str, text: str) -> list[str] | Range:
    if not key or not (values := split_values(text)):
        raise InputError(f"--sweep takes KEY=VALUE,VALUE, and {key or text!r} lacks one of them")
    try:
        return parse_range(text) or values
    except InputError as error:
        raise InputError(f"cannot sweep {key}={text}: {error}") from error


def _draw(values: list[str] | Range, seed: list[int]) -> str:
    rng = np.random.default_rng(seed)
    if isinstance(values, list):
        return values[rng.integers(len(values))]
    x = values.exact_value(rng.random())
    nines = int(-math.log10(1 - x)) if values.scale == "logit" else 0
    return f"{x:.{_DIGITS + nines}g}"


def _name(values: dict[str, str]) -> str:
    # 1e-3 and 0.001 are one point.
    exact = ",".join(f"{key}={parse_value(text)}" for key, text in sorted(values.items()))
    safe = re.sub(r"[^\w.,=+-]+", "_", exact, flags=re.ASCII)[:_MAX_NAME_LENGTH]
    return safe if safe == exact else f"{safe}-{hashlib.sha256(exact.encode()).hexdigest()[:8]}"
