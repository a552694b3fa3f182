"""A group's rewards as the viewer shows them: advantages, and the digits that tell them apart."""

import itertools
import math
import statistics
from collections.abc import Sequence
from fractions import Fraction
from typing import Any

import numpy as np

from disco._src.maths.groups import ROUNDING
from disco._src.traces.trace import Trace


class GroupRewards:
    def __init__(self) -> None:
        self.rewards: list[float | None] = []
        self._magnitude = 0.0  # The largest absolute sum of an episode's rewards.

    def add(self, trace: Trace) -> None:
        self.rewards.append(trace.reward)
        if trace.reward is not None and math.isfinite(trace.reward):
            terms = trace.reward if trace.rollout is None else trace.rollout.reward
            self._magnitude = max(self._magnitude, float(np.abs(terms).sum(dtype=float)))

    def data(self) -> tuple[dict[str, Any], list[dict[str, Any]]]:
        """The group's fields, and each rollout's. A reward that is not finite is text."""
        known = [x for x in self.rewards if x is not None and math.isfinite(x)] or [0.0]
        tolerance = self._tolerance(known)
        mean, deviation = statistics.mean(known), statistics.pstdev(known)
        tied = max(known) - min(known) <= tolerance

        def fields(reward: float | None) -> dict[str, Any]:
            if reward is None or not math.isfinite(reward):
                return {"reward": reward and str(reward), "advantage": None}
            if tied or abs(reward - mean) <= tolerance / len(known):
                return {"reward": reward, "advantage": 0}
            excess = Fraction(reward) - Fraction(mean)  # As floats, it could overflow.
            return {"reward": reward, "advantage": float(excess / Fraction(deviation))}

        about = {"mean": mean, "digits": _digits(known, tolerance), "size": len(self.rewards)}
        return about, list(map(fields, self.rewards))

    def _tolerance(self, rewards: Sequence[float]) -> float:
        """The largest difference that is put down to rounding."""
        with np.errstate(over="ignore"):
            if np.array(rewards, np.float32).tolist() == list(rewards):
                return max(ROUNDING * self._magnitude, 1e-15)
        # Computed in float64. The floor covers terms that cancel, as in 0.1 + 0.2 - 0.3.
        return max(1e-14 * self._magnitude, 1e-15)


def _digits(rewards: Sequence[float], tolerance: float) -> int:
    """Significant digits, at least six, with which different rewards print differently."""
    pairs = [(a, b) for a, b in itertools.pairwise(sorted(rewards)) if b - a > tolerance]
    return next(n for n in range(6, 18) if all(f"{a:.{n}g}" != f"{b:.{n}g}" for a, b in pairs))
