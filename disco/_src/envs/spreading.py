"""Steps several agents' host environments on several cores, where that is faster."""

import concurrent.futures
import statistics
import time
from collections.abc import Callable, Sequence
from typing import TypeVar

from disco._src.runtime.threads import num_cores

Item = TypeVar("Item")
Outcome = TypeVar("Outcome")

_TRIALS = 15  # Of each way.


class Spreader:
    """Maps in threads or in turn, whichever was faster in its first calls.

    An emulator or a physics engine frees the interpreter while it steps. Plain Python does not, and
    threads would only slow it.
    """

    def __init__(self) -> None:
        self._pool = concurrent.futures.ThreadPoolExecutor(num_cores())
        self._in_turn: list[float] = []  # Seconds for each item.
        self._in_threads: list[float] = []
        self._prefers_threads: bool | None = None

    def map(self, function: Callable[[Item], Outcome], items: Sequence[Item]) -> list[Outcome]:
        if len(items) == 1:
            return [function(items[0])]
        if self._prefers_threads is not None:
            return self._map(function, items, self._prefers_threads)
        in_threads = len(self._in_threads) < len(self._in_turn)
        started = time.perf_counter()
        outcomes = self._map(function, items, in_threads)
        seconds = (time.perf_counter() - started) / len(items)
        (self._in_threads if in_threads else self._in_turn).append(seconds)
        if len(self._in_threads) >= _TRIALS:
            medians = statistics.median(self._in_threads), statistics.median(self._in_turn)
            self._prefers_threads = medians[0] < medians[1]
        return outcomes

    def _map(
        self, function: Callable[[Item], Outcome], items: Sequence[Item], in_threads: bool
    ) -> list[Outcome]:
        if not in_threads:
            return [*map(function, items)]
        futures = [self._pool.submit(function, item) for item in items]
        concurrent.futures.wait(futures)  # After a failure too, so that none steps on alone.
        return [future.result() for future in futures]
