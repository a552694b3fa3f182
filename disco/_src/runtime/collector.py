"""Keeps Python's cycle collector from walking, again and again, objects that live on."""

import contextlib
import functools
import gc
from collections.abc import Iterator


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """For importing and tracing, which make millions of such objects."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


@functools.cache
def freeze_imports() -> None:
    """Exempts what exists from every later collection. Call it before users' code is loaded."""
    gc.freeze()
