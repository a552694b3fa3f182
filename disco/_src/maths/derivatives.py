"""A gradient whose own derivative takes little memory."""

from collections.abc import Callable
from typing import Any

import jax

from disco._src.core.types import Array, Tree


def mixed_mode_grad(loss: Callable[..., Array]) -> Callable[..., Tree]:
    """`jax.grad(loss)`, whose own backward pass is forward-over-reverse (Kemaev et al. 2025).

    A Hessian is symmetric, so its product with a cotangent is a `jvp` of the gradient, and only
    the arguments need be kept until then. `loss` must take all its arrays as arguments.
    """

    @jax.custom_vjp
    def gradient(params: Tree, *others: Tree) -> Tree:
        return jax.grad(loss)(params, *others)

    def forward(*arguments: Tree) -> Tree:
        return jax.grad(loss)(*arguments), arguments

    def backward(arguments: tuple[Any, ...], direction: Tree) -> Tree:
        params, *others = arguments
        whole = jax.grad(loss, tuple(range(len(arguments))), allow_int=True)
        return jax.jvp(lambda params: whole(params, *others), (params,), (direction,))[1]

    gradient.defvjp(forward, backward)
    return gradient
