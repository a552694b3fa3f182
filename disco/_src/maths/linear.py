"""Linear layers, whose products run in the precision of their weights."""

import math
from collections.abc import Callable
from typing import Literal, TypeAlias

import haiku as hk
import jax
import jax.numpy as jnp

from disco._src.core.types import Array, Tree
from disco._src.runtime import cpu

Precision: TypeAlias = Literal["float32", "bfloat16"]
# On an accelerator a library's product is a kernel of its own, and under `vmap` its bias takes two
# more. With few weights, those launches take longer than the arithmetic.
_MOST_FUSED_WEIGHTS = 128
_MOST_SMALL_WEIGHTS = 2**14


def product(x: Array, w: Array, exact: bool = False) -> Array:
    """`x` [..., I] @ `w` [I, O]. If `w` is bfloat16 so are the factors, but never the result.

    `exact` holds to float32 even where an accelerator is allowed fewer bits.
    """
    if _fuses(x, w):
        return matmul(x, w)
    # With more than two axes, XLA would transpose a copy to get the weights' gradient.
    rows = x.reshape(-1, x.shape[-1])
    if w.dtype != jnp.bfloat16:
        result = jnp.matmul(rows, w, precision="highest" if exact else None)
    elif cpu.in_use():
        result = cpu.bfloat16_product(rows, w)
    else:  # This one holds in the backward pass too.
        result = jnp.matmul(rows, w.astype(x.dtype), precision="BF16_BF16_F32")
    return result.reshape(*x.shape[:-1], -1)


def matmul(x: Array, w: Array) -> Array:
    """`x` [..., I] @ `w` [I, O]. On an accelerator, a tiny one joins the kernels around it."""
    return jnp.sum(x[..., None] * w, axis=-2) if _fuses(x, w) else x @ w


def _fuses(x: Array, w: Array) -> bool:
    return not cpu.in_use() and w.dtype == x.dtype and w.size <= _MOST_FUSED_WEIGHTS


def affine(x: Array, w: Array, b: Array) -> Array:
    """`x` [..., I] @ `w` [I, O] + `b` [O]."""
    if cpu.prefers_small_affine(x, w):
        return cpu.small_affine(x.reshape(-1, len(w)), w, b).reshape(*x.shape[:-1], -1)
    if not cpu.in_use() and _MOST_FUSED_WEIGHTS < w.size <= _MOST_SMALL_WEIGHTS:
        return jax.lax.optimization_barrier(product(x, w)) + b  # The next kernel adds the bias.
    return product(x, w) + b


def product_in_loop(x: Array, w: Array) -> Array:
    """As `product`, for `x` [N, I] in the body of a scan."""
    return cpu.tiny_product(x, w) if cpu.prefers_tiny_product(x, w) else product(x, w)


def convolve(x: Array, w: Array, stride: int) -> Array:
    """[N, H', W', O], from `x` [N, H, W, C] and `w` [K, K, C, O], without padding."""
    if cpu.in_use():
        return product(cpu.windows(x, len(w), stride), w.reshape(-1, w.shape[-1]))
    layout = ("NHWC", "HWIO", "NHWC")
    return jax.lax.conv_general_dilated(
        x.astype(w.dtype), w, (stride, stride), "VALID", dimension_numbers=layout
    )


def in_precision(
    params: Tree, precision: Precision, chosen: Callable[[str], bool] = lambda layer: True
) -> Tree:
    """Haiku's `params`, with the matrices of the chosen layers cast. Biases stay as they are."""
    if precision == "float32":
        return params
    return hk.data_structures.map(
        lambda layer, name, x: x.astype(precision) if name == "w" and chosen(layer) else x, params
    )


class Linear(hk.Module):
    """As `hk.Linear`, with its weights in the open. `deviation` is their initial one."""

    def __init__(self, name: str, inputs: int, outputs: int, deviation: float | None = None):
        super().__init__(name)
        deviation = 1 / math.sqrt(inputs) if deviation is None else deviation
        dtype, w_init = jnp.result_type(float), hk.initializers.TruncatedNormal(deviation)
        self.w = hk.get_parameter("w", (inputs, outputs), dtype, w_init)
        self.b = hk.get_parameter("b", (outputs,), dtype, jnp.zeros)

    def __call__(self, x: Array) -> Array:
        """[..., outputs], from `x` [..., inputs]."""
        return affine(x, self.w, self.b)
