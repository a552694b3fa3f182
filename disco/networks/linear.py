"""Linear layers, and the shortcut through two in a row."""

import math
from typing import NamedTuple, Self

import haiku as hk
import jax.numpy as jnp

from disco.types import Array


class Linear(hk.Module):
    """As `hk.Linear`, with its weights in the open. `deviation` is their initial one."""

    def __init__(self, name: str, inputs: int, outputs: int, deviation: float | None = None):
        super().__init__(name)
        w_init = hk.initializers.TruncatedNormal(
            1 / math.sqrt(inputs) if deviation is None else deviation
        )
        dtype = jnp.result_type(float)
        self.w = hk.get_parameter("w", (inputs, outputs), dtype, w_init)
        self.b = hk.get_parameter("b", (outputs,), dtype, jnp.zeros)

    def __call__(self, x: Array) -> Array:
        """[N, outputs], from `x` [N, inputs]."""
        return x @ self.w + self.b


class Embedding(NamedTuple):
    """[N, E]: `x`, or `pending(x)` where that need never be computed."""

    x: Array
    pending: Linear | None = None

    @classmethod
    def of(cls, x: Array, layer: Linear, readers: int) -> Self:
        """`layer(x)`, which only linear layers with `readers` outputs in all will read.

        Multiplying the layers' weights first is cheaper if those are few and the rows are many.
        """
        (inputs, width), rows = layer.w.shape, len(x)
        weights_first = inputs * readers * (width + rows) < rows * width * (inputs + readers)
        return cls(x, layer) if weights_first else cls(layer(x))

    @property
    def width(self) -> int:
        return self.x.shape[-1] if self.pending is None else len(self.pending.b)

    def through(self, layer: Linear) -> Array:
        """[N, O]: what `layer` makes of the embedding."""
        if self.pending is None:
            return layer(self.x)
        return self.x @ (self.pending.w @ layer.w) + layer(self.pending.b)
