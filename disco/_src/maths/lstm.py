"""The arithmetic of Haiku's LSTM without its matrix product, so that callers can split that."""

import haiku as hk
import jax
import jax.numpy as jnp

from disco._src.core.types import Array, Tree
from disco._src.maths.linear import product
from disco._src.runtime.cpu import tiny_product

_MOST_UNROLLED = 64  # Steps.
_MOST_FUSED_UNITS = 16


def lstm_step(gates: Array, cell: Array) -> hk.LSTMState:
    """The next state, [..., H], from `gates` [..., 4H] in the order i, g, f, o."""
    i, g, f, o = jnp.split(gates, 4, axis=-1)
    cell = jax.nn.sigmoid(f + 1) * cell + jax.nn.sigmoid(i) * jnp.tanh(g)
    return hk.LSTMState(hidden=jax.nn.sigmoid(o) * jnp.tanh(cell), cell=cell)


def unrolled_backward(from_input: Array, w_hidden: Array, keep: Array) -> Array:
    """[T, B, H]: an LSTM that reads from the last step to the first, in few kernels.

    `from_input` [T, B, 4H] is the input's part of the gates, and `w_hidden` is [H, 4H]. Before each
    step the state is multiplied by `keep` [T, B, 1]. On an accelerator, a loop would add four
    kernels to each step, and a small LSTM's whole step is one.
    """
    size = len(w_hidden)

    def read(state: hk.LSTMState, step: Tree) -> tuple[hk.LSTMState, Array]:
        from_input, keep = step
        hidden, cell = (keep * x for x in state)
        if size > _MOST_FUSED_UNITS:
            gates = from_input + product(hidden, w_hidden)
        else:  # Gate by gate, or their common sum would be a kernel of its own.
            pairs = zip(jnp.split(from_input, 4, -1), jnp.split(w_hidden, 4, -1), strict=True)
            gates = jnp.concatenate([x + tiny_product(hidden, w) for x, w in pairs], axis=-1)
        state = lstm_step(gates, cell)
        return state, state.hidden

    zero = jnp.zeros((keep.shape[1], size), from_input.dtype)
    first = hk.LSTMState(zero, zero)
    return jax.lax.scan(read, first, (from_input, keep), reverse=True, unroll=_MOST_UNROLLED)[1]
