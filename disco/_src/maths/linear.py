"""Linear layers, whose products run in the precision of their weights."""

import functools
import math
from collections.abc import Callable
from typing import Literal, TypeAlias

import haiku as hk
import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero

from disco._src.core.types import Array, Tree
from disco._src.runtime.precision import full_precision

Precision: TypeAlias = Literal["float32", "bfloat16"]

_SMALL_PRODUCT = 2**21  # Multiplications.


def product(x: Array, w: Array, exact: bool = False) -> Array:
    """`x` [..., I] @ `w` [I, O]. If `w` is bfloat16 so are the factors, but never the result.

    `exact` holds to float32 even where the user has allowed an accelerator fewer bits.
    """
    # With more than two axes, XLA would transpose a copy to get the weights' gradient.
    rows = x.reshape(-1, x.shape[-1])
    if w.dtype != jnp.bfloat16:
        result = jnp.matmul(rows, w, precision="highest" if exact else None)
    elif jax.default_backend() == "cpu":  # It lacks the algorithm below for some shapes.
        result = jnp.matmul(rows.astype(w.dtype), w, preferred_element_type=x.dtype)
    else:  # This one holds in the backward pass too.
        result = jnp.matmul(rows, w.astype(x.dtype), precision="BF16_BF16_F32")
    return result.reshape(*x.shape[:-1], -1)


def affine(x: Array, w: Array, b: Array) -> Array:
    """`x` [..., I] @ `w` [I, O] + `b` [O]."""
    if jax.default_backend() != "cpu" or w.dtype != x.dtype or x.size * len(b) > _SMALL_PRODUCT:
        return product(x, w) + b
    return _small_affine(x.reshape(-1, len(w)), w, b).reshape(*x.shape[:-1], -1)


@jax.custom_jvp
def _small_affine(x: Array, w: Array, b: Array) -> Array:
    return x @ w + b


@functools.partial(_small_affine.defjvp, symbolic_zeros=True)
@full_precision
def _small_affine_jvp(primals: Tree, tangents: Tree) -> tuple[Array, Array]:
    """Written so that its transpose gives each gradient by a plain product.

    On a CPU, XLA is several times slower at a product by a transposed `x`, or a sum over rows.
    """
    (x, w, _), (dx, dw, db), y = primals, tangents, _small_affine(*primals)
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
