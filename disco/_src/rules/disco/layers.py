"""The layers of the rule's network.

Each holds the weights of the plain layer that its docstring describes, and splits the product
so that nothing is computed twice.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp

from disco._src.core.types import Array, Tree
from disco._src.maths.categorical import expectation
from disco._src.maths.linear import Linear, matmul, product, product_in_loop
from disco._src.maths.lstm import lstm_step, unrolled_backward
from disco._src.maths.statistics import masked_mean
from disco._src.runtime import cpu
from disco._src.runtime.precision import tensor_cores


class Embeddings:
    """φ for each of N encoders: a softmax, then an MLP with one hidden layer and one output."""

    def __init__(self, names: Sequence[str], prediction_size: int, width: int):
        hidden = [Linear(f"{name}_hidden", prediction_size, width) for name in names]
        self._outputs = [Linear(f"{name}_output", width, 1) for name in names]
        self._w = jnp.concatenate([layer.w for layer in hidden], axis=-1)
        self._b = jnp.concatenate([layer.b for layer in hidden])

    def __call__(self, logits: Array) -> list[Array]:
        """N arrays [...], from `logits` [..., P]. They share the softmax and the first product."""
        hidden = jax.nn.relu(expectation(logits, self._w) + self._b)
        parts = jnp.split(hidden, len(self._outputs), axis=-1)
        return [
            jnp.sum(x * output.w[:, 0], axis=-1) + output.b[0]
            for x, output in zip(parts, self._outputs, strict=True)
        ]


def action_block(
    name: str, channels: int, x: Array, legal: Array | None, common: Array | None = None
) -> Array:
    """[..., A, channels]: relu(Linear(concat[x, mean of x over the legal actions])).

    `x` is [..., A, C] and `legal` [..., A]. `common` [..., U] stands before each action's `x`.
    """
    common_size = 0 if common is None else common.shape[-1]
    layer = Linear(name, 2 * (common_size + x.shape[-1]), channels)
    w_own, w_mean = jnp.split(layer.w, 2)
    mean = masked_mean(x, None if legal is None else legal[..., None], axis=-2)
    shared = matmul(mean, w_mean[common_size:]) + layer.b
    if common is not None:
        shared += matmul(common, w_own[:common_size] + w_mean[:common_size])  # It is its own mean.
    return jax.nn.relu(matmul(x, w_own[common_size:]) + shared[..., None, :])


def backward_lstm(name: str, size: int, x: Array, continues: Array) -> Array:
    """[T, B, size]: Haiku's LSTM, reading `x` [T, B, F] from the last step to the first.

    The state is zero at the start, and again before each step where `continues` [T, B] is false.
    """
    layer = Linear(name, x.shape[-1] + size, 4 * size)
    w_input, w_hidden = jnp.split(layer.w, [x.shape[-1]])
    return _recur(product(x, w_input) + layer.b, w_hidden, continues[..., None].astype(x.dtype))


def _scan(from_input: Array, w_hidden: Array, keep: Array) -> Array:
    """[T, B, H], from `from_input` [T, B, 4H], `w_hidden` [H, 4H] and `keep` [T, B, 1]."""

    # The state is one array, or XLA would update the cell in place, which it does not vectorise.
    def read(state: Array, step: tuple[Array, Array]) -> tuple[Array, Array]:
        (hidden, cell), (from_input, keep_next) = jnp.split(state, 2, axis=-1), step
        after = lstm_step(from_input + product_in_loop(hidden, w_hidden), cell)
        return keep_next * jnp.concatenate(after, axis=-1), after.hidden

    zero = jnp.zeros((keep.shape[1], 2 * len(w_hidden)), from_input.dtype)
    return jax.lax.scan(read, zero, (from_input, jnp.roll(keep, 1, axis=0)), reverse=True)[1]


@tensor_cores
def _scan_forward(from_input: Array, w_hidden: Array, keep: Array) -> tuple[Array, Tree]:
    hidden, pull_back = jax.vjp(lambda x: _scan(x, w_hidden, keep), from_input)
    return hidden, (pull_back, (keep[:-1] * hidden[1:]).astype(w_hidden.dtype))


@tensor_cores
def _scan_backward(kept: Tree, cotangent: Array) -> tuple[Array, Array, None]:
    """The weights' gradient is one large product after the loop, and not a small one each step."""
    pull_back, earlier = kept
    (by_gates,) = pull_back(cotangent)
    earlier, later = (jax.lax.collapse(x, 0, 2) for x in (earlier, by_gates[:-1]))
    return by_gates, earlier.T @ later.astype(earlier.dtype), None


@jax.custom_vjp
def _recur(from_input: Array, w_hidden: Array, keep: Array) -> Array:
    """`_scan`. A derivative goes through the loop, as it would be slow to compile unrolled."""
    return (_scan if cpu.in_use() else unrolled_backward)(from_input, w_hidden, keep)


_recur.defvjp(_scan_forward, _scan_backward)
