"""Keeps what libraries do as they are imported from reaching the program that imports disco."""

import contextlib
import os
import random
import warnings
from collections.abc import Iterator

from disco._src.runtime.collector import collector_paused

# Only this one is taken back. JAX sets some as it is imported, and reads them later.
_GYMNASIUMS_VARIABLE = "PYGAME_HIDE_SUPPORT_PROMPT"


@contextlib.contextmanager
def importing() -> Iterator[None]:
    """They add warning filters and variables, and draw from `random`, which may be seeded."""
    state = random.getstate()
    had_variable = _GYMNASIUMS_VARIABLE in os.environ
    try:
        with collector_paused(), warnings.catch_warnings():
            yield
    finally:
        random.setstate(state)
        if not had_variable:
            os.environ.pop(_GYMNASIUMS_VARIABLE, None)
