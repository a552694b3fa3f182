"""Keeps what libraries do as they are imported from reaching the program that imports disco."""

import contextlib
import random
import warnings
from collections.abc import Iterator

from disco._src.runtime.collector import collector_paused


@contextlib.contextmanager
def importing() -> Iterator[None]:
    """They add warning filters, and draw from `random`, which the user may have seeded."""
    state = random.getstate()
    try:
        with collector_paused(), warnings.catch_warnings():
            yield
    finally:
        random.setstate(state)
