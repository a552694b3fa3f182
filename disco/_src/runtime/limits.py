"""Refuses work that cannot fit in memory, before any is allocated."""

import os
from pathlib import Path

import jax

from disco._src.core.errors import InputError
from disco._src.runtime.gpu import cards

_MAPPINGS, _MOST_MAPPINGS = Path("/proc/self/maps"), Path("/proc/sys/vm/max_map_count")


def device_memory(devices: int = 1) -> int:
    """The bytes that each of a program's local `devices` has. CPU devices share the machine's."""
    if target := cards.target():
        return target.card.usable_bytes
    if limit := (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit"):
        return limit
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") // devices


def check_fits(num_bytes: int, what: str, devices: int = 1) -> None:
    """`num_bytes` is per device. Other programs use memory too, so passing is no guarantee."""
    if num_bytes > (limit := device_memory(devices)):
        raise InputError(
            f"{what} would take at least {num_bytes / 1e9:,.1f} GB, "
            f"and {'each' if devices > 1 else 'the'} device has {limit / 1e9:,.1f} GB"
        )


def share_of_mappings() -> float:
    """How much of Linux's limit on memory mappings this process has used. Elsewhere it is 0."""
    if not _MOST_MAPPINGS.exists():
        return 0.0
    return _MAPPINGS.read_bytes().count(b"\n") / int(_MOST_MAPPINGS.read_bytes())
