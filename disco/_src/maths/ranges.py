"""A range of numbers, as `tune --space`, `sweep --sweep` and `loss_for` take it."""

import dataclasses
import math
import re
from typing import Any, Literal

import numpy as np

from disco._src.core.errors import InputError
from disco._src.core.settings import parse_value

# The lower end starts as a number does, so that a path such as ../../rule.npz is no range.
_DOTS = re.compile(r"(?:(log|logit)(?:\s+|\s*:\s*))?([-+]?\.?\d[^\s,/]*?)\s*\.\.\s*([^\s,/]+)")
_CALL = re.compile(r"(log)?uniform\(([^,()]*),?([^()]*?),?\s*\)")
_SCALES: dict[str, Any] = {
    "linear": (float, float),
    "log": (np.log, np.exp),
    "logit": (lambda x: math.log(x / (1 - x)), lambda x: 1 / (1 + math.exp(-x))),
}
_DIGITS = 3


@dataclasses.dataclass(frozen=True)
class Range:
    low: float
    high: float
    scale: Literal["linear", "log", "logit"]
    whole: bool

    def __str__(self) -> str:
        return f"{self.scale} {self.low:g}..{self.high:g}".removeprefix("linear ")

    @property
    def extremes(self) -> tuple[Any, ...]:
        return self.value(0), self.value(1)

    def exact_value(self, position: float) -> float:
        """At `position`, from 0 to 1."""
        there, back = _SCALES[self.scale]
        low, high = there(self.low), there(self.high)
        return float(back(low + position * (high - low)))

    def value(self, position: float) -> float:
        """`exact_value`, with only as many digits as can matter."""
        x = self.exact_value(position)
        if self.whole:
            return round(x)
        detail = {"linear": self.high - self.low, "log": x, "logit": min(x, 1 - x)}[self.scale]
        rounded = round(x, _DIGITS - 1 - math.floor(math.log10(detail)))
        return float(min(max(rounded, self.low), self.high))

    def position(self, value: Any) -> float | None:
        """None if `value` lies outside."""
        if not (isinstance(value, int | float) and self.low <= value <= self.high):
            return None
        low, x, high = map(_SCALES[self.scale][0], (self.low, value, self.high))
        return float((x - low) / (high - low))


def parse_range(text: str, whole: bool = False) -> Range | None:
    """None if `text` is no range.

    A range is "0.5..1", "log 1e-4..1e-2" or "logit 0.9..0.999", where a colon may follow the scale.
    "uniform(0.5,1)" and "loguniform(1e-4,1e-2)" are the first two again.
    """
    match = _DOTS.fullmatch(text.strip()) or _CALL.fullmatch(text.strip())
    if match is None:
        return None
    scale: Any = match[1]
    low, high = map(parse_value, match.group(2, 3))
    if not all(type(x) in (int, float) and abs(x) < 1e30 for x in (low, high)):
        raise InputError("both ends must be finite numbers")
    if low >= high:
        raise InputError("the lower end must come first")
    if (scale and low <= 0) or (scale == "logit" and high >= 1):
        raise InputError(f"a {scale} scale lies above 0" + " and below 1" * (scale == "logit"))
    return Range(low, high, scale or "linear", whole)
