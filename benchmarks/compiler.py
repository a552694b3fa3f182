"""Times the quickstart's meta-step on a CPU, with XLA's default options and with ours.

python -m benchmarks.compiler
"""

import multiprocessing
import statistics
import tempfile
import time
from pathlib import Path

import jax

from disco import compilation
from disco.cli.discovery_run import DiscoveryRun, load_meta_train_config

STEPS = 30


def measure(ours: bool) -> None:
    with tempfile.TemporaryDirectory() as empty_cache:
        if ours:
            compilation.prepare_process(Path(empty_cache))
        else:
            compilation.CPU_OPTIONS.clear()
        discovery = DiscoveryRun(load_meta_train_config("quickstart", {})).discovery
        state, times = discovery.init(jax.random.key(0)), []
        for _ in range(1 + STEPS):
            started = time.perf_counter()
            state, _ = discovery.step(state)
            times.append(time.perf_counter() - started)
    step = statistics.median(times[1:])
    name = "our options" if ours else "XLA's defaults"
    print(f"{name}: {times[0] - step:.0f} s to trace and compile, {step:.3f} s a meta-step")


if __name__ == "__main__":
    for ours in (False, True):
        # XLA reads some options once, when a process first computes.
        process = multiprocessing.get_context("spawn").Process(target=measure, args=(ours,))
        process.start()
        process.join()
