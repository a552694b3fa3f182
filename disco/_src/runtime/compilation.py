"""Compiler settings for long programs made of small arrays, which is what this library runs."""

import contextlib
import functools
import gc
import os
import threading
import time
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax

from disco._src.core import trees
from disco._src.core.errors import warn
from disco._src.runtime import allocator, flops, host
from disco._src.runtime.collector import collector_paused
from disco._src.runtime.fusion import keep_unfused
from disco._src.runtime.limits import check_fits, share_of_mappings
from disco._src.runtime.precision import full_precision
from disco._src.runtime.threads import num_cores

# Measured with `python -m benchmarks.options`: see docs/performance.md.
CPU_OPTIONS: dict[str, Any] = {
    "xla_backend_optimization_level": 1,
    "xla_cpu_use_fusion_emitters": False,
    "xla_cpu_prefer_vector_width": 512,
    # By default XLA kills the process when one device waits 40 seconds for another.
    "xla_cpu_collective_call_warn_stuck_seconds": 10**7,
    "xla_cpu_collective_call_terminate_timeout_seconds": 10**7,
}
# For a program that trains whole lifetimes. It compiles for twice as long, but its in-place
# updates are vectorised, and its many short sums make no call to a library.
LIFETIME_OPTIONS: dict[str, Any] = {
    "xla_cpu_use_fusion_emitters": True,
    "xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT",
    # Split between threads, the kernel that packs a gradient is 30 times slower.
    "xla_disable_hlo_passes": "cpu-parallel-task-assigner",
}
# For a lone lifetime that seldom packs its large network, so that every kernel can use idle cores.
# On one core Eigen's large products are as fast as YNNPACK's, and they gain more from a second.
THREADED_OPTIONS: dict[str, Any] = {
    "xla_cpu_experimental_ynn_fusion_type": "",
    "xla_disable_hlo_passes": "",
}
# Small loops, such as the random-number generator's, become single kernels, and no loop is
# unrolled. XLA takes these only from the environment, and ignores those that it does not know.
_LOOPS_FLAG = (
    "--xla_backend_extra_options="
    "xla_cpu_small_while_loop_byte_threshold=65536,xla_cpu_disable_loop_unrolling=1"
)
# Each kernel takes memory mappings, over a thousand for a program that trains lifetimes, and LLVM
# aborts the process at the system's limit. So past this share of it, old programs are forgotten.
_MOST_MAPPINGS_SHARE = 0.8
_last_used: weakref.WeakKeyDictionary["Compiled", float] = weakref.WeakKeyDictionary()
_last_used_lock = threading.Lock()


@functools.cache
def _options(lifetimes: bool = False, threaded: bool = False) -> dict[str, Any]:
    """The options that XLA_FLAGS leaves open and this XLA knows: they come and go."""
    if jax.default_backend() != "cpu":
        return {}
    wanted, known = CPU_OPTIONS | (LIFETIME_OPTIONS if lifetimes else {}), {}
    for name, value in (wanted | (THREADED_OPTIONS if threaded else {})).items():
        if name in os.environ.get("XLA_FLAGS", ""):
            continue
        with contextlib.suppress(jax.errors.JaxRuntimeError):
            jax.jit(lambda: 0).lower().compile({name: value})
            known[name] = value
    return known


class Cost(NamedTuple):
    output_bytes: int  # On each device.
    temporary_bytes: int  # On each device.
    flops: int  # In matrix products, over all devices.


class Compiled:
    """Like `jax.jit`, with our compiler options, and refusing a program that cannot fit.

    It takes positional arrays only, and cannot be called inside another `jit`.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        what: str,
        donate: tuple[int, ...] = (),
        lifetimes: bool = False,
        threaded: bool = False,
    ):
        self._jitted, self._what = jax.jit(full_precision(function), donate_argnums=donate), what
        self._lifetimes, self._threaded = lifetimes, threaded
        self._programs: dict[Any, jax.stages.Compiled] = {}
        self._lock = threading.Lock()  # So that two threads do not compile the same program.

    def __call__(self, *args: Any) -> Any:
        return self.program(*args)(*args)

    def program(self, *args: Any) -> jax.stages.Compiled:
        """The program for arguments of these shapes, compiled on first use."""
        leaves, structure = jax.tree.flatten(args)
        signature = (structure, *((x.shape, x.dtype) for x in leaves))
        with self._lock:
            if (program := self._programs.get(signature)) is None:
                _make_room()
                program = self._programs[signature] = self._compile(args)
        with _last_used_lock:  # Last, as another thread may have made room meanwhile.
            _last_used[self] = time.monotonic()
        return program

    def forget(self) -> None:
        """Frees its programs, once no call holds them. The next call compiles again."""
        self._programs.clear()
        self._jitted.clear_cache()  # type: ignore[attr-defined]

    def cost(self, *shapes: Any) -> Cost:
        """What one call would take, whether or not it fits. Nothing is allocated."""
        traced = self._jitted.trace(*shapes)
        program = self._built(traced.lower())
        return Cost(*_memory(program), flops.count(traced.jaxpr.jaxpr))

    def _compile(self, args: tuple[Any, ...]) -> jax.stages.Compiled:
        shardings = (getattr(x, "sharding", None) for x in jax.tree.leaves(args))
        devices = next((x.device_set for x in shardings if x), {None})
        local = max(len(devices) // jax.process_count(), 1)
        with collector_paused():
            traced = self._jitted.trace(*args)
            # A lower bound that is known without compiling.
            check_fits(trees.num_bytes(traced.out_info) // len(devices), self._what, local)
            lowered = traced.lower()
        program = self._built(lowered)
        check_fits(sum(_memory(program)), self._what, local)
        return program

    def _built(self, lowered: jax.stages.Lowered) -> jax.stages.Compiled:
        if self._lifetimes and jax.default_backend() == "cpu":
            keep_unfused(lowered)
        return lowered.compile(_options(self._lifetimes, self._threaded))


def _make_room() -> None:
    """Forgets the quarter of the programs that were used longest ago, if mappings are scarce."""
    if share_of_mappings() < _MOST_MAPPINGS_SHARE:
        return
    with _last_used_lock:
        for compiled in sorted(_last_used, key=_last_used.__getitem__)[: len(_last_used) // 4]:
            del _last_used[compiled]
            compiled.forget()
    gc.collect()


def _memory(program: jax.stages.Compiled) -> tuple[int, int]:
    memory = program.memory_analysis()
    return (memory.output_size_in_bytes, memory.temp_size_in_bytes) if memory else (0, 0)


def prepare_process(cache: Path | None) -> None:
    """Settings for the whole process, to be made before JAX first computes. The user's own win."""
    allocator.keep_freed_memory()
    host.hold(cache)
    flags = os.environ.get("XLA_FLAGS", "")
    if "xla_backend_extra_options" not in flags:
        os.environ["XLA_FLAGS"] = f"{flags} {_LOOPS_FLAG}".strip()
    if jax.config.values["jax_num_cpu_devices"] < 0 and "host_platform_device_count" not in flags:
        try:
            jax.config.update("jax_num_cpu_devices", num_cores())
        except RuntimeError:
            warn("JAX has computed already, so it keeps one CPU device and XLA's loop options")
