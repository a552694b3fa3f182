"""Keeps Python's cycle collector from walking, again and again, objects that live on."""

import contextlib
import functools
import gc
from collections.abc import Iterator

_YOUNG_OBJECTS = 200_000  # Between two collections. Python's 700 suit smaller programs than traces.


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """For importing, which makes a million such objects. They count as old afterwards."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if not gc.get_freeze_count():  # Thawing would undo the host's own freeze.
            gc.freeze()
            gc.unfreeze()
        if was_on:
            gc.enable()


def collect_seldom(undo: contextlib.ExitStack) -> None:
    young, *older = before = gc.get_threshold()
    if 0 < young < _YOUNG_OBJECTS:
        undo.callback(gc.set_threshold, *before)
        gc.set_threshold(_YOUNG_OBJECTS, *older)


@functools.cache
def freeze_imports() -> None:
    """Exempts what exists from every later collection. Call it before users' code is loaded."""
    gc.freeze()
