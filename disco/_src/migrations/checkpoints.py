"""Older checkpoints. An array that one lacks starts from zeros."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np

from disco._src.core.errors import InputError

_OLDEST = 3
# By format version: what is in the names of the arrays that it added or dropped.
_CHANGES = {
    # Evolution's returns were kept by agent, and are now by environment.
    4: (".estimator.latest_returns", ".estimator.last_ending."),
    # The units of agents and critics. Zeros leave those uncorrected, as they were.
    5: (".beside.",),
}
ROWS_SINCE = 6  # Before, each array of the agents had a leading axis for them and their padding.


def cut(array: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """One agent's `array`, cut to `shape` as `upgraded_layout` allows."""
    return np.asarray(array[tuple(map(slice, shape))])


def comparable_arrays(names: Iterable[str], version: int, path: Path) -> list[str]:
    """Those of `names` that a checkpoint of this `version` holds as today's would."""
    if version < _OLDEST:
        raise InputError(
            f"{path} is from before disco's first release, and cannot be resumed; to go on "
            "from its rule, give rule.npz as --config.init_rule with another --workdir"
        )
    changed = [part for since, parts in _CHANGES.items() if version < since for part in parts]
    return [name for name in names if not any(part in name for part in changed)]
