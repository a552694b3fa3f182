"""Everything about a Python process that a library could change and leave changed."""

import asyncio
import ctypes
import gc
import locale
import logging
import os
import random
import signal
import socket
import sys
import threading
import warnings

import jax
import matplotlib
import numpy as np
import scipy.linalg  # noqa: F401 (it loads the BLAS that JAX calls)
import threadpoolctl


class _MallocInfo(ctypes.Structure):
    _fields_ = [(name, ctypes.c_size_t) for name in ("arena", "_1", "_2", "hblks", *"abcdef")]


def _maps_large_blocks():
    """glibc's default. There is no call that reads `mallopt`'s settings."""
    mallinfo = getattr(ctypes.CDLL(None), "mallinfo2", None)
    if mallinfo is None:
        return None
    mallinfo.restype = _MallocInfo
    before = mallinfo().hblks
    block = np.empty(2**30, np.uint8)
    return block.size and mallinfo().hblks > before


def snapshot():
    loggers = {"root": logging.root} | logging.root.manager.loggerDict
    state = {
        "malloc": _maps_large_blocks(),
        "gc": (gc.isenabled(), gc.get_threshold(), gc.get_freeze_count()),
        "hooks": (sys.exit, sys.excepthook, threading.excepthook, warnings.showwarning),
        "sys.unraisablehook": sys.unraisablehook,
        "streams": (sys.stdout, sys.stderr),
        "sys.path": list(sys.path),
        "limits": (sys.getrecursionlimit(), sys.get_int_max_str_digits()),
        "directory": os.getcwd(),
        "warnings": list(warnings.filters),
        "random": hash(random.getstate()),
        "numpy.random": hash(np.random.get_state()[1].tobytes()),
        "numpy": (np.geterr(), np.get_printoptions()),
        "locale": locale.setlocale(locale.LC_ALL),
        "socket": socket.getdefaulttimeout(),
        "asyncio": (type(asyncio.get_event_loop_policy()), asyncio.run),
    }
    state |= {f"environ {name}": value for name, value in os.environ.items()}
    state |= {f"jax {name}": value for name, value in jax.config.values.items()}
    state |= {f"signal {x.name}": signal.getsignal(x) for x in signal.Signals}
    state |= {f"matplotlib {name}": repr(x) for name, x in dict.items(matplotlib.rcParams)}
    state |= {f"threads {x['filepath']}": x["num_threads"] for x in threadpoolctl.threadpool_info()}
    for name, logger in loggers.items():
        if isinstance(logger, logging.Logger):
            state[f"logger {name}"] = (logger.level, logger.handlers[:], logger.filters[:])
    return state


def changes(before):
    """What differs now. An imported library may add its own loggers, options and thread pools."""
    after = snapshot()
    added = {name for name in after.keys() - before.keys() if name.startswith("environ ")}
    return {
        name: f"{before.get(name)!r} -> {after.get(name)!r}"
        for name in before.keys() | added
        if before.get(name) != after.get(name)
    }
