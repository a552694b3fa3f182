"""Settings of the whole process that can be put back: a library call borrows them."""

import contextlib
import logging
import os
import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import absl.logging
import jax

from disco._src.runtime.collector import collect_seldom
from disco._src.runtime.threads import keep_blas_to_one_thread

# The user's own values win.
_VARIABLES = {
    # Each of these libraries would report on its use to its makers.
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "WANDB_ERROR_REPORTING": "false",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "PYGAME_HIDE_SUPPORT_PROMPT": "hide",  # Or pygame greets on standard output.
}

_lock = threading.Lock()
_holders = 0  # Calls may be nested, or overlap in threads. The last to end puts everything back.
_undo = contextlib.ExitStack()
_cache: Path | None = None


def hold(cache: Path | None) -> None:
    """Makes the settings. They last until the process ends, unless `borrowed` made this call."""
    global _holders, _cache
    with _lock:
        if not _holders:
            _cache = cache
            keep_blas_to_one_thread(_undo)
            collect_seldom(_undo)
            _cache_programs(cache, _undo)
            _quieten_orbax(_undo)
            _set_variables(_undo)
        _holders += 1


@contextlib.contextmanager
def borrowed(cache: Path | None) -> Iterator[None]:
    global _holders
    hold(cache)
    try:
        yield
    finally:
        with _lock:
            _holders -= 1
            if not _holders:
                _undo.close()


def cache() -> Path | None:
    """The folder for compiled programs, while the settings hold."""
    return _cache if _holders else None


def on_return(callback: Callable[..., object], *arguments: Any) -> None:
    """Calls it when the last borrower ends, and so never in a process that was prepared."""
    with _lock:
        _undo.callback(callback, *arguments)


@contextlib.contextmanager
def log_level(name: str, level: int) -> Iterator[None]:
    logger = logging.getLogger(name)
    before = logger.level
    logger.setLevel(level)
    try:
        yield
    finally:
        logger.setLevel(before)


def _set_variables(undo: contextlib.ExitStack) -> None:
    for name in _VARIABLES.keys() - os.environ.keys():
        undo.callback(os.environ.pop, name, None)
        os.environ[name] = _VARIABLES[name]


def _cache_programs(cache: Path | None, undo: contextlib.ExitStack) -> None:
    if cache is None or jax.config.values["jax_compilation_cache_dir"] is not None:
        return
    from jax.experimental.compilation_cache import compilation_cache

    undo.callback(compilation_cache.reset_cache)  # Or JAX would go on using the open cache.
    settings = {
        "jax_compilation_cache_dir": str(cache),
        "jax_persistent_cache_min_compile_time_secs": 0.0,  # Reading beats even the least compile.
    }
    for name, value in settings.items():
        undo.callback(jax.config.update, name, jax.config.values[name])
        jax.config.update(name, value)


def _quieten_orbax(undo: contextlib.ExitStack) -> None:
    """Orbax raises a failed write's error, but first its threads print hundreds of tracebacks.

    Some are logged. The rest come from writes that its closed event loop leaves behind.
    """

    def is_not_from_orbax(record: logging.LogRecord) -> bool:
        return "orbax" not in Path(record.pathname).parts

    absl_logger = absl.logging.get_absl_logger()
    absl_logger.addFilter(is_not_from_orbax)
    undo.callback(absl_logger.removeFilter, is_not_from_orbax)
    if not logging.root.handlers:  # absl would add one, and the user's `basicConfig` do nothing.
        stand_in = logging.StreamHandler()
        logging.root.addHandler(stand_in)
        undo.callback(logging.root.removeHandler, stand_in)

    asyncio_logger = logging.getLogger("asyncio")
    undo.callback(asyncio_logger.setLevel, asyncio_logger.level)
    asyncio_logger.setLevel(logging.CRITICAL)
    undo.enter_context(warnings.catch_warnings())
    warnings.filterwarnings("ignore", "coroutine '.*' was never awaited", RuntimeWarning)
    print_error = sys.unraisablehook

    def print_other_errors(unraisable: Any) -> None:
        if str(unraisable.exc_value) != "Event loop is closed":
            print_error(unraisable)

    undo.callback(setattr, sys, "unraisablehook", print_error)
    sys.unraisablehook = print_other_errors
