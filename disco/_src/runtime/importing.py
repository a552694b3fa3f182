"""Keeps what libraries do as they are imported from slowing or changing the importing program."""

import contextlib
import importlib
import os
import random
import sys
import time
import types
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from disco._src.runtime.collector import collector_paused

STARTED = time.time()  # Before all but a few lines of disco were imported.
# Only this one is taken back. JAX sets some as it is imported, and reads them later.
_GYMNASIUMS_VARIABLE = "PYGAME_HIDE_SUPPORT_PROMPT"
# Libraries import the first two for parts that disco never calls. Tables come last.
_UNUSED = ("distrax", "haiku.experimental.flax", "tabulate")


@contextlib.contextmanager
def importing() -> Iterator[None]:
    """They add warning filters and variables, and draw from `random`, which may be seeded."""
    state = random.getstate()
    had_variable = _GYMNASIUMS_VARIABLE in os.environ
    try:
        with collector_paused(), warnings.catch_warnings(), deferring(*_UNUSED) as stand_ins:
            if "distrax" in stand_ins:  # rlax reads only this at once, for annotations.
                vars(stand_ins["distrax"])["DistributionLike"] = Any
            yield
    finally:
        random.setstate(state)
        if not had_variable:
            os.environ.pop(_GYMNASIUMS_VARIABLE, None)


@contextlib.contextmanager
def deferring(*names: str) -> Iterator[Mapping[str, types.ModuleType]]:
    """Code that imports one of these modules meanwhile gets a stand-in, which imports it on use.

    `importlib.util.LazyLoader` would stay in `sys.modules`, where `inspect` sets off every module.
    """

    def withdraw() -> None:
        for name, stand_in in stand_ins.items():
            if sys.modules.get(name) is stand_in:
                del sys.modules[name]

    stand_ins = {name: _StandIn(name, withdraw) for name in names if name not in sys.modules}
    for name, stand_in in stand_ins.items():
        parent, _, child = name.rpartition(".")
        if parent in stand_ins:
            setattr(stand_ins[parent], child, stand_in)
    sys.modules.update(stand_ins)
    try:
        yield stand_ins
    finally:
        withdraw()


class _StandIn(types.ModuleType):
    def __init__(self, name: str, withdraw: Callable[[], None]):
        super().__init__(name)
        self._withdraw = withdraw

    def __getattr__(self, name: str) -> Any:
        if name in (
            "__file__",
            "__path__",
            "__wrapped__",
        ):  # `import` and `inspect` look for these.
            raise AttributeError(name)
        self._withdraw()
        return getattr(importlib.import_module(self.__name__), name)
