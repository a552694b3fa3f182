"""Cards that are not there, for which a program can be compiled but not run."""

import contextlib
import os
from collections.abc import Iterator
from typing import Any, NamedTuple

from disco._src.core.errors import InputError
from disco._src.runtime.gpu import compiler


class Card(NamedTuple):
    """What XLA's compiler needs to know of a GPU."""

    title: str
    capability: tuple[int, int]
    multiprocessors: int
    gigahertz: float
    gigabytes: float  # What CUDA reports, which is a little under the nominal size in GiB.
    terabytes_a_second: float
    l2_mebibytes: int

    @property
    def usable_bytes(self) -> int:
        """What JAX would allocate of it."""
        names = ("XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION")
        share = next(filter(None, map(os.environ.get, names)), 0.75)
        return int(float(share) * self.gigabytes * 1e9)


CARDS = {
    "a100": Card("A100 80GB", (8, 0), 108, 1.41, 84.9, 2.04, 40),
    "a100_40gb": Card("A100 40GB", (8, 0), 108, 1.41, 42.2, 1.56, 40),
    "b200": Card("B200", (10, 0), 148, 1.97, 191.5, 7.67, 126),
    "h100": Card("H100", (9, 0), 132, 1.98, 84.9, 3.35, 50),
    "h200": Card("H200", (9, 0), 132, 1.98, 150.0, 4.81, 50),
    "l4": Card("L4", (8, 9), 58, 2.04, 23.5, 0.30, 48),
    "l40s": Card("L40S", (8, 9), 142, 2.52, 47.5, 0.86, 96),
    "rtx4090": Card("RTX 4090", (8, 9), 128, 2.52, 25.2, 1.01, 72),
}
# A multiprocessor's threads, float32 units and KiB of shared memory, by compute capability.
_MULTIPROCESSORS = {
    (8, 0): (2048, 64, 164),
    (8, 9): (1536, 128, 100),
    (9, 0): (2048, 128, 228),
    (10, 0): (2048, 128, 228),
}
# With either use of Triton, XLA fails to compile some meta-steps. cuBLAS takes the products.
_OPTIONS: dict[str, Any] = {
    "xla_gpu_enable_triton_gemm": False,
    "xla_disable_hlo_passes": "triton-softmax-rewriter",
}
_OPTIONS_IF_ABSENT: dict[str, Any] = {
    "xla_gpu_autotune_level": 0,  # It would run kernels.
    # These three shorten the work on machine code, and change neither memory nor counts.
    "xla_backend_optimization_level": 0,
    "xla_gpu_disable_gpuasm_optimizations": True,
    "xla_llvm_disable_expensive_passes": True,
}


class Target(NamedTuple):
    card: Card
    devices: list[Any]


_target: Target | None = None


def target() -> Target | None:
    """The cards of the `absent` that is in force, in any thread."""
    return _target


def compiler_options() -> dict[str, Any]:
    """For any GPU, present or not: those that XLA_FLAGS leaves open."""
    wanted = _OPTIONS | (_OPTIONS_IF_ABSENT if _target else {})
    return {name: x for name, x in wanted.items() if name not in os.environ.get("XLA_FLAGS", "")}


@contextlib.contextmanager
def absent(name: str, count: int = 1) -> Iterator[Target]:
    """Inside, disco traces and compiles as on a host with `count` cards called `name`.

    `Devices()` are those cards, and `Compiled.cost` gives what a program would take on them. Give
    it shapes from `Devices.shapes`: no array can be put there. Make every object inside.
    """
    global _target
    if name not in CARDS:
        raise InputError(f"the card {name!r} is not one of {', '.join(CARDS)}")
    card = CARDS[name]
    with (
        compiler.compile_only_devices(_description(card), count) as devices,
        tracing_for("gpu"),
    ):
        _target = Target(card, devices)
        try:
            yield _target
        finally:
            _target = None


@contextlib.contextmanager
def tracing_for(backend: str) -> Iterator[None]:
    """Code that asks `jax.default_backend()`, ours or the user's, takes the path of `backend`."""
    from unittest import mock

    import jax

    jax.clear_caches()  # What JAX has traced took the other path.
    try:
        with mock.patch.object(jax, "default_backend", lambda: backend):
            yield
    finally:
        jax.clear_caches()


def _description(card: Card) -> str:
    threads, units, shared = _MULTIPROCESSORS[card.capability]
    major, minor = card.capability
    return f"""
        platform_name: "CUDA"
        device_description_str: "{card.title}"
        dnn_version_info {{ major: 9 minor: 12 }}
        runtime_version {{ major: 13 }}
        gpu_device_info {{
          cuda_compute_capability {{ major: {major} minor: {minor} }}
          core_count: {card.multiprocessors}
          clock_rate_ghz: {card.gigahertz}
          device_memory_size: {int(card.gigabytes * 1e9)}
          memory_bandwidth: {int(card.terabytes_a_second * 1e12)}
          l2_cache_size: {card.l2_mebibytes * 2**20}
          fpus_per_core: {units}
          threads_per_core_limit: {threads}
          threads_per_block_limit: 1024
          threads_per_warp: 32
          shared_memory_per_core: {shared * 1024}
          shared_memory_per_block_optin: {(shared - 1) * 1024}
          shared_memory_per_block: {48 * 1024}
          registers_per_core_limit: {2**16}
          registers_per_block_limit: {2**16}
          block_dim_limit_x: {2**31 - 1}
          block_dim_limit_y: {2**16 - 1}
          block_dim_limit_z: {2**16 - 1}
        }}
    """
