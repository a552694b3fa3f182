"""Has the C library keep the memory that a compiled program frees.

XLA asks for a program's working memory at every call. glibc maps so large a block afresh and
unmaps it afterwards, so each call pays a page fault for every 4 kB that it touches.
Make these calls before JAX starts its threads. They leave alone an allocator that the user tuned.
"""

import ctypes
import os
import platform

# From <malloc.h>.
_M_TRIM_THRESHOLD, _M_TOP_PAD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -2, -4, -8
_HEAP = 2**26  # The most that a thread's own arena keeps in one block. The main one has no limit.
LARGEST_BLOCK = _HEAP - 2**22  # So XLA is asked to cut its working memory into such blocks.
_is_ours = False  # Whether a command or the user has asked for any of this.


def keep_freed_memory() -> None:
    global _is_ours
    _is_ours = True
    _set(_M_MMAP_MAX, 0)
    _set(_M_TRIM_THRESHOLD, 2**31 - 1)
    _set(_M_TOP_PAD, _HEAP)  # With less, an arena gives back each heap that falls empty.


def share_one_arena() -> None:
    """For single arrays over LARGEST_BLOCK, as a language model has.

    Threads then queue to allocate, which makes compiling take half as long again. It cannot be
    undone, so it does nothing before `keep_freed_memory`.
    """
    if _is_ours:
        _set(_M_ARENA_MAX, 1)


def _set(parameter: int, value: int) -> None:
    tuned = any(name.startswith("MALLOC_") for name in os.environ)
    tuned |= "glibc.malloc" in os.environ.get("GLIBC_TUNABLES", "")
    if not tuned and platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(parameter, value)
