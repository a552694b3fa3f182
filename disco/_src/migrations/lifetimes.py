"""Earlier releases saved a whole batch of lifetimes in one file, under all of its seeds."""

import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from disco._src.core.trees import digest


def seeds_saved_together(
    seeds: Sequence[int], done: Collection[int], has_files: Callable[[list[int]], bool]
) -> Iterator[list[int]]:
    """The groups of several `seeds` that have files. All groups of one run had one size."""
    left = set(seeds) - set(done)
    for size in range(2, len(seeds) + 1):
        for start in range(0, len(seeds), size):
            group = sorted(set(seeds[start : start + size]) - set(done))
            if len(group) > 1 and left.issuperset(group) and has_files(group):
                left -= set(group)
                yield group


def rows_of_batch(name: str, runs_digest: str, size: int, total: int) -> range | None:
    """Those of a run's `total` lifetimes that the file of this `name` holds, in `size` places."""
    for start in range(0, total, size):
        rows = range(total)[start : start + size]
        if name == digest((runs_digest, np.minimum(start + np.arange(size), rows[-1]))):
            return rows
    return None


def one_of_batch(arrays: Mapping[str, Any], column: int, size: int, count: int) -> dict[str, Any]:
    """The arrays of one lifetime, from those of `count` in a batch of `size`."""
    own = {"rollouts": arrays["rollouts"], "seconds": arrays["seconds"] / count}
    for name, x in arrays.items():
        if name.startswith("state/"):  # Bytes, under a name that ends in the shape.
            its_name = re.sub(r"\[\d+(?=[\d, ]*\]$)", "[1", name)
            own[its_name] = x.reshape(size, x.size // size)[column]
        elif name.startswith("curves/"):
            own[name] = x[:, column, None]
        elif name.startswith("outcome/"):
            own[name] = x[column, None]
        elif name.startswith(prefix := f"statistics/{column}/"):
            own["statistics/0/" + name.removeprefix(prefix)] = x
    return own
