"""Numbers the actions of a space that has several dimensions, or continuous ones."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from disco._src.core.errors import InputError

MAX_ACTIONS = 4096


def combinations(sizes: Sequence[int]) -> np.ndarray:
    """[A, D] int: every way to choose from D lists of these sizes. The last changes fastest."""
    if (count := math.prod(map(int, sizes))) > MAX_ACTIONS:
        shown = f"{count:,}" if count < 10**12 else "over a trillion"
        raise InputError(f"it would have {shown} actions, and the limit is {MAX_ACTIONS:,}")
    return np.stack(np.unravel_index(np.arange(count), tuple(sizes)), axis=-1)


def discretized(low: Any, high: Any, shape: Sequence[int], count: Any) -> np.ndarray:
    """[A, *shape]: every combination of the dimensions' `levels`."""
    grid = levels(low, high, shape, count)
    dimensions = np.arange(grid.shape[1])
    return grid[combinations([count] * len(dimensions)), dimensions].reshape(-1, *shape)


def levels(low: Any, high: Any, shape: Sequence[int], count: Any) -> np.ndarray:
    """[count, D]: even values in each dimension, from `low` to `high`."""
    if isinstance(count, bool) or not isinstance(count, int) or count < 2:
        raise InputError(f"discretize is a whole number of at least 2, not {count!r}")
    combinations([count])  # It refuses too many.
    low, high = (np.broadcast_to(np.asarray(end, float), shape).ravel() for end in (low, high))
    if not np.isfinite(high - low).all():
        raise InputError("its actions are continuous and unbounded, so they cannot be discretized")
    return low + np.arange(count)[:, None] / (count - 1) * (high - low)


def refuse_needless(discretize: Any) -> None:
    if discretize is not None:
        raise InputError("its actions are discrete already, so leave out discretize")
