"""A command owns its process, and a library call only borrows it."""

import contextlib
from collections.abc import Iterator

import jax

from disco._src.runtime import compilation, host
from disco._src.runtime.progress import say
from disco._src.runtime.threads import alone_on_cpu, num_cores
from disco._src.storage.download import cache_dir


def prepare_process() -> None:
    """Sets up this whole process for speed, for good, as every command does.

    Call it before JAX first computes. JAX then has a CPU device for each core, over which
    `discover` spreads its agents. It also sets XLA's loop options, glibc's allocator, SciPy's BLAS
    threads and JAX's compilation cache, unless you have set them. Results change only by rounding.
    No other function of disco leaves the process changed.
    """
    compilation.prepare_process(cache_dir() / "jax")


@contextlib.contextmanager
def borrowing_process() -> Iterator[None]:
    """Decorates a public function. It gets those settings that can be put back afterwards."""
    with host.borrowed(cache_dir() / "jax"):
        yield


def mention_idle_cores() -> None:
    """For work that is spread over devices, and not over threads."""
    is_chosen = jax.config.values["jax_num_cpu_devices"] > 0
    if alone_on_cpu() and jax.device_count() == 1 < num_cores() and not is_chosen:
        say(f"To use all {num_cores()} cores, begin your program with disco.prepare_process().")
