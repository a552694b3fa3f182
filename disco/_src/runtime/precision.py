"""How an accelerator multiplies float32: on tensor cores in networks, and in full elsewhere.

Left alone, a GPU would take every product as TF32 and a TPU as bfloat16, those of an environment's
physics too. The user's own JAX_DEFAULT_MATMUL_PRECISION wins.

On a CPU that imitated the rounding, TF32 moved a meta-gradient on Breakout by about 2% of its
length, and bfloat16 by 4% to 9%. Another seed moves it by 50% to 100%. The scores of 16 agents did
not clearly change. No whole discovery was compared.
"""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import jax

Arguments = ParamSpec("Arguments")
Returned = TypeVar("Returned")

_ours = jax.make_user_context(None)  # The precision in force, if a function below has set it.


def full_precision(function: Callable[Arguments, Returned]) -> Callable[Arguments, Returned]:
    """float32 means the same on every device, outside the networks that `function` calls."""
    return _multiplying(function, on_accelerator="highest")


def tensor_cores(function: Callable[Arguments, Returned]) -> Callable[Arguments, Returned]:
    """For a network, and so its gradients. A GPU takes TF32, and a TPU three passes of bfloat16."""
    return _multiplying(function, on_accelerator="tensorfloat32")


def _multiplying(
    function: Callable[Arguments, Returned], on_accelerator: str
) -> Callable[Arguments, Returned]:
    @functools.wraps(function)
    def wrapped(*args: Arguments.args, **options: Arguments.kwargs) -> Returned:
        if jax.default_matmul_precision.value not in (None, _ours.value):
            return function(*args, **options)
        precision = "highest" if jax.default_backend() == "cpu" else on_accelerator
        with jax.default_matmul_precision(precision), _ours(precision):
            return function(*args, **options)

    return wrapped
