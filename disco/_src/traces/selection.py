"""Finds stored traces, and chooses among them."""

import collections
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from disco._src.core.errors import InputError, warn
from disco._src.core.paths import user_path
from disco._src.runtime.progress import say
from disco._src.traces.store import distinct_files, find_shards, read_shards
from disco._src.traces.trace import Origin, Trace

TEST_TRACES = "test_traces"  # In a language model's work directory.


def warn_of_damage(reason: str) -> None:
    warn(f"{reason}; it is left out")


def _shards_but_tests(directory: str) -> list[Path]:
    """A run's folder also holds its test's episodes, which are taken only where they are named."""
    root, shards = user_path(directory), find_shards(directory)
    kept = [path for path in shards if TEST_TRACES not in path.relative_to(root).parts]
    if len(kept) < len(shards):
        say(f"The {TEST_TRACES} in {directory} are left out.")
    return kept


class Selection:
    """The traces from a `training_step`, or "last" or "all". It may be read many times."""

    def __init__(self, directories: Sequence[str], training_step: int | str, rewarded_only: bool):
        self._rewarded_only = rewarded_only
        self._shards = distinct_files(s for d in directories for s in _shards_but_tests(d))
        self._steps: dict[Origin, int] | None = None
        if training_step != "all":
            self._keep_only(training_step)

    def read(self, rng: np.random.Generator | None = None) -> Iterator[Trace]:
        """With `rng`, the shards come in a random order."""
        order = range(len(self._shards)) if rng is None else rng.permutation(len(self._shards))
        for trace in read_shards((self._shards[i] for i in order), warn_of_damage):
            in_time = self._steps is None or self._steps.get(trace.origin) == trace.training_step
            if in_time and not (self._rewarded_only and (trace.reward or 0) <= 0):
                yield trace

    def _keep_only(self, asked: int | str) -> None:
        held = {
            path: {(x.origin, x.training_step) for x in read_shards([path], warn_of_damage)}
            for path in self._shards
        }
        steps = collections.defaultdict(set)
        for origin, step in set().union(*held.values()):
            steps[origin].add(step)
        self._steps = {o: max(its) if isinstance(asked, str) else asked for o, its in steps.items()}
        self._shards = [path for path, pairs in held.items() if pairs & self._steps.items()]
        if steps and not self._shards:
            known = ", ".join(map(str, sorted(set().union(*steps.values()))[:25]))
            raise InputError(f"no trace is from training step {asked}; they are from {known}")
