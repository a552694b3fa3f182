"""Has the C library keep the memory that a compiled program frees.

XLA asks for a program's working memory at every call. glibc maps so large a block afresh and
unmaps it afterwards, so each call pays a page fault for every 4 kB that it touches.
Make these calls before JAX starts its threads. They leave alone an allocator that the user tuned.
"""

import ctypes
import os
import platform

# From <malloc.h>.
_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -4, -8
_is_ours = False  # Whether a command or the user has asked for any of this.
_has_chosen = False


def keep_freed_memory() -> None:
    global _is_ours
    _is_ours = True
    _set(_M_MMAP_MAX, 0)
    _set(_M_TRIM_THRESHOLD, 2**31 - 1)


def choose_arenas(shared: bool) -> None:
    """Whether all threads allocate from one arena. The first choice holds for the process.

    Only the main arena can keep a block of over 64 MB, as a large meta-gradient needs. But whole
    lifetimes allocate for every small product, and their threads would queue for that arena. So do
    the compiler's, which then takes half as long again. XLA can cut its memory into smaller blocks,
    but cannot store such a program in the cache.
    It cannot be undone, so it does nothing before `keep_freed_memory`.
    """
    global _has_chosen
    if not _is_ours:
        return
    if shared and not _has_chosen:
        _set(_M_ARENA_MAX, 1)
    _has_chosen = True


def _set(parameter: int, value: int) -> None:
    tuned = any(name.startswith("MALLOC_") for name in os.environ)
    tuned |= "glibc.malloc" in os.environ.get("GLIBC_TUNABLES", "")
    if not tuned and platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(parameter, value)
