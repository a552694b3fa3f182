"""Refuses work that cannot fit in memory, before any is allocated."""

import os

import jax

from disco.errors import InputError


def _device_memory() -> int:
    if limit := (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit"):
        return limit
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


def check_fits(num_bytes: int, what: str) -> None:
    """Other programs use memory too, so what passes may still prove too large."""
    if num_bytes > (limit := _device_memory()):
        raise InputError(
            f"{what} would take at least {num_bytes / 1e9:,.1f} GB, "
            f"and the device has {limit / 1e9:,.1f} GB"
        )
