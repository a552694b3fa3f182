"""All that is tuned to a CPU: compiler options, the sizes of batches, and faster forms of layers.

Each form gives what the plain operation gives, to rounding.
"""

import functools
import math
import os
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jax.extend import core

from disco._src.core.errors import warn
from disco._src.core.types import Array, Tree
from disco._src.runtime.precision import full_precision

# Chosen by timing meta-steps with each and without it.
OPTIONS: dict[str, Any] = {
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

# A small agent's time goes to the number of operations, which a batch shares. Several larger agents
# no longer fit in a core's cache, and take up to a quarter longer than they do in a loop.
_MOST_PARAMETERS = 2**14
_MOST_ROWS = 2**11
_BATCH = 4
_BATCHED_COST = 0.85  # A lifetime's in such a batch, over its cost alone.
# A batch may round differently, so a smaller run does not let the cores decide.
_FEWEST_LIFETIMES = 16

# LIFETIME_OPTIONS save a fifth of the training, and cost two seconds. The choice changes rounding,
# so it follows from one batch alone, and not from how many batches there are.
_BRIEF_STEPS = 10_000

_LARGEST_BOARDS = 2**17  # Cells. An unfused write copies its array.
_SMALL_PRODUCT = 2**21  # Multiplications.
_TINY_PRODUCT = 2**13
_MOST_TINY_INPUTS = 16


def in_use() -> bool:
    """Whether JAX computes on a CPU."""
    return jax.default_backend() == "cpu"


@functools.cache
def compiler_options(lifetimes: bool = False, threaded: bool = False) -> dict[str, Any]:
    """The options that XLA_FLAGS leaves open and this XLA knows: they come and go."""
    if not in_use():
        return {}
    wanted = OPTIONS | (LIFETIME_OPTIONS if lifetimes else {})
    wanted |= THREADED_OPTIONS if threaded else {}
    wanted = {name: x for name, x in wanted.items() if name not in os.environ.get("XLA_FLAGS", "")}
    if _are_known(wanted):
        return wanted
    return {name: x for name, x in wanted.items() if _are_known({name: x})}


def _are_known(options: dict[str, Any]) -> bool:
    try:
        jax.jit(lambda: 0).lower().compile(options)
    except jax.errors.JaxRuntimeError:
        return False
    return True


def prepare_process(cores: int) -> None:
    """Gives JAX a device for each core, and XLA its loop options. The user's own values win."""
    flags = os.environ.get("XLA_FLAGS", "")
    if "xla_backend_extra_options" not in flags:
        os.environ["XLA_FLAGS"] = f"{flags} {_LOOPS_FLAG}".strip()
    if jax.config.values["jax_num_cpu_devices"] < 0 and "host_platform_device_count" not in flags:
        try:
            jax.config.update("jax_num_cpu_devices", cores)
        except RuntimeError:
            warn("JAX has computed already, so it keeps one CPU device and XLA's loop options")


def batch_size(count: int) -> int:
    """How many of `count` agents to batch: all on an accelerator, and one on a CPU."""
    return 1 if in_use() else count


def fits_cache(parameters: int, rows: int) -> bool:
    """Whether a batch of such agents does. `rows` are the steps of a rollout or of an update."""
    return parameters <= _MOST_PARAMETERS and rows <= _MOST_ROWS


def small_batch(lifetimes: int, cores: int) -> int:
    """How many small agents a core should train at once: one, if a batch would leave it idle."""
    batched = math.ceil(lifetimes / (_BATCH * cores)) * _BATCH * _BATCHED_COST
    is_allowed = lifetimes >= _FEWEST_LIFETIMES
    return _BATCH if is_allowed and batched < math.ceil(lifetimes / cores) else 1


def is_brief(steps: int) -> bool:
    """Whether a batch that trains for so many `steps` in all would not repay LIFETIME_OPTIONS."""
    return in_use() and steps <= _BRIEF_STEPS


def unfused(function: Callable[..., Tree]) -> Callable[..., Tree]:
    """`function`, whose results are computed once and stored, and not in each kernel that reads
    them. An optimisation barrier would not do: XLA drops those before it fuses.
    """
    from jax.experimental.xla_metadata import set_xla_metadata

    return lambda *x: set_xla_metadata(jax.jit(function)(*x), inlineable="false")


def unfused_in_step(equation: core.JaxprEqn) -> Callable[..., Tree] | None:
    """What replaces an operation of a batch of environments, if it fuses badly.

    XLA takes a sine for cheap and repeats it, though each element is a call to the C library. And a
    fused write to a board is not made in place, so every cell branches on every plane.
    """
    name = equation.primitive.name
    if name not in ("sin", "cos", "scatter"):
        return None
    result: Any = equation.outvars[0].aval
    if name == "scatter":
        are_boards = result.ndim >= 4 and result.dtype == bool  # [B, H, W, C]
        if not (are_boards and result.size <= _LARGEST_BOARDS):
            return None
    elif not result.ndim:
        return None
    return unfused(lambda *x: [equation.primitive.bind(*x, **equation.params)])


def prefers_small_affine(x: Array, w: Array) -> bool:
    """Whether `small_affine` is the faster way to `x` [..., I] @ `w` [I, O] + b."""
    return in_use() and w.dtype == x.dtype and x.size * w.shape[1] <= _SMALL_PRODUCT


@jax.custom_jvp
def small_affine(x: Array, w: Array, b: Array) -> Array:
    """`x` [N, I] @ `w` [I, O] + `b` [O]."""
    return x @ w + b


@functools.partial(small_affine.defjvp, symbolic_zeros=True)
@full_precision
def _small_affine_jvp(primals: Tree, tangents: Tree) -> tuple[Array, Array]:
    """Written so that its transpose gives each gradient by a plain product.

    XLA is several times slower at a product by a transposed `x`, or a sum over rows.
    """
    x, w, _ = primals
    dx, dw, db = tangents
    y = small_affine(*primals)
    terms = [] if isinstance(dx, SymbolicZero) else [dx @ w]
    as_written = jax.lax.optimization_barrier
    if not isinstance(dw, SymbolicZero):
        if y.size < x.size:  # The narrower of the two factors is the one to transpose.
            terms.append(as_written(jnp.tensordot(as_written(dw.T), x, (1, 1))).T)
        else:
            terms.append(jnp.tensordot(as_written(x.T), dw, (0, 0)))
    if not isinstance(db, SymbolicZero):
        # Made from `y`, so that under `vmap` each agent has its own, and nothing is transposed.
        ones = ((y[:, 0] == 0) | True).astype(y.dtype)
        terms.append(as_written(ones[None]).T @ db[None])
    return y, functools.reduce(jnp.add, terms)


def prefers_tiny_product(x: Array, w: Array) -> bool:
    """Whether `tiny_product` is the faster way to `x` [N, I] @ `w` [I, O] inside a loop."""
    return in_use() and len(w) <= _MOST_TINY_INPUTS and len(x) * w.size <= _TINY_PRODUCT


def tiny_product(x: Array, w: Array) -> Array:
    """[N, O], as a sum of rows. A small loop without a matrix product becomes one fast kernel."""
    rounded = x.astype(w.dtype).astype(x.dtype)
    return functools.reduce(jnp.add, map(jnp.multiply, rounded.T[..., None], w))


def bfloat16_product(x: Array, w: Array) -> Array:
    """`x` [N, I] @ `w` [I, O]. For some shapes a CPU lacks the algorithm BF16_BF16_F32."""
    return jnp.matmul(x.astype(w.dtype), w, preferred_element_type=x.dtype)


def windows(x: Array, kernel: int, stride: int) -> Array:
    """[N, H', W', kernel * kernel * C], from `x` [N, H, W, C].

    A convolution is then a matrix product, whose gradient XLA computes far faster.
    """
    for axis in (2, 1):  # Each pixel gathers its window: along a row, and then the rows.
        reach = x.shape[axis] - kernel + 1
        shifted = [jax.lax.slice_in_dim(x, i, i + reach, stride, axis) for i in range(kernel)]
        x = jnp.concatenate(shifted, axis=-1)
    return x
