"""The C library's allocator and SciPy's BLAS, as a job sets them up. Each case is a process."""

import os
import platform
import subprocess
import sys

import pytest

from disco._src.meta.run.config import load_discovery_config
from disco._src.runtime import allocator
from disco._src.runtime.threads import num_cores

only_glibc = pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc is tuned")

# In a thread, as XLA's are: the page faults of a second large block, over those of the first.
REFAULTS = """
import resource, runpy, sys, threading
allocator = runpy.run_path(sys.argv[1])
allocator["keep_freed_memory"]()
for choice in sys.argv[3:]:
    allocator["choose_arenas"](choice == "shared")
def faults():
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    bytearray(b"x") * int(sys.argv[2])
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before
def report():
    first = faults()
    print(faults() / first)
threading.Thread(target=report).start()
"""
BLAS_THREADS = """
import scipy.linalg, threadpoolctl
from disco._src.runtime.compilation import prepare_process
prepare_process(None)
found = threadpoolctl.threadpool_info()
print(*(x["num_threads"] for name in ("numpy", "scipy") for x in found
        if f"/{name}.libs/" in x["filepath"] and x["user_api"] == "blas"))
"""


def printed(program, variables, *arguments):
    ours = ("MALLOC_", "GLIBC_", "OPENBLAS_", "OMP_", "MKL_")
    plain = {name: x for name, x in os.environ.items() if not name.startswith(ours)}
    command = [sys.executable, "-c", program, *arguments]
    return [float(x) for x in subprocess.check_output(command, env=plain | variables).split()]


@only_glibc
@pytest.mark.parametrize(
    ("megabytes", "choices", "tuning", "kept"),
    [
        (100, ["shared"], {}, True),
        (100, ["shared"], {"MALLOC_ARENA_MAX": "2"}, False),
        (100, ["apart", "shared"], {}, False),
        (40, ["apart"], {}, True),
    ],
)
def test_freed_memory_is_kept(megabytes, choices, tuning, kept):
    (refaulted,) = printed(REFAULTS, tuning, allocator.__file__, str(megabytes * 10**6), *choices)
    assert (refaulted < 0.1) == kept


@pytest.mark.parametrize(
    ("config", "overrides", "shared"),
    [
        ("catch", {}, True),
        ("catch", {"estimator": "evolution"}, False),
        ("catch", {"meta_steps": 3}, False),
        ("minidisco2", {}, False),
        ("minidisco2:gpu", {}, True),
    ],
)
def test_only_a_long_run_of_meta_gradients_shares_one_arena(config, overrides, shared, monkeypatch):
    chosen = []
    monkeypatch.setattr(allocator, "choose_arenas", lambda shared: chosen.append(shared))
    load_discovery_config(config, overrides)
    assert chosen == [shared]


@pytest.mark.skipif(sys.platform != "linux" or num_cores() < 2, reason="needs two Linux cores")
@pytest.mark.parametrize(("tuning", "threads"), [({}, 1), ({"OPENBLAS_NUM_THREADS": "2"}, 2)])
def test_scipys_blas_keeps_to_one_thread_unless_the_user_chose(tuning, threads):
    of_numpy, of_scipy = printed(BLAS_THREADS, tuning)
    assert of_numpy > 1
    assert of_scipy == threads
