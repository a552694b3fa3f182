"""A memory that need not be learned: running averages of the episode's observations, and a clock.

No gradient has to pass through time, so it reaches back beyond a rollout, and replay can use it.
"""

from collections.abc import Sequence

import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
from haiku.initializers import TruncatedNormal

from disco._src.core.types import Array
from disco._src.maths.linear import product

WEIGHTS = "history/averages"  # The end of the name of the parameter that reads them.
_WIDTH = 48  # A wider observation is folded to this.
# The clock's hands fade by these at each step. An episode's opening is rare, so it is shown large.
_HANDS, _OPENING = np.array([0.0, 0.6, 0.95]), np.array([4.0, 1.0, 1.0])


def blank(decays: Sequence[float], batch_size: int) -> dict[str, Array]:
    """The memory: averages [B, H, 48] for H `decays`, and the clock [B, 3]."""
    averages = jnp.zeros((batch_size, len(decays), _WIDTH))
    return {"averages": averages, "clock": jnp.zeros((batch_size, len(_HANDS)))}


def layer(
    prefix: str,
    decays: Sequence[float],
    size: int,
    x: Array,
    first: Array,
    memory: dict[str, Array],
) -> tuple[Array, dict[str, Array]]:
    """What the past adds to a layer's sums [T * B, `size`], and the last memory.

    The averages' weights start at 0. Call it inside `hk.transform`.
    """
    (averages, clock), memory = unroll(decays, x, first, memory)
    with hk.name_scope(f"{prefix}history"):
        w = hk.get_parameter("averages", (averages.shape[-1], size), init=jnp.zeros)
        w_clock = hk.get_parameter("clock", (len(_HANDS), size), init=TruncatedNormal(0.3))
    return product(jnp.hstack([averages, clock]), jnp.vstack([w, w_clock])), memory


def unroll(
    decays: Sequence[float], x: Array, first: Array, memory: dict[str, Array]
) -> tuple[tuple[Array, Array], dict[str, Array]]:
    """The averages [T * B, H * F] of what came before `x` [T * B, F], and the clock [T * B, 3].

    Where `first` [T, B] holds, the averages start at the observation. Also gives the last memory.
    """
    x = _folded(x)
    width, decay = x.shape[-1], np.array(decays)[:, None]

    def step(before: tuple[Array, Array], inputs: tuple[Array, Array]) -> tuple[tuple, tuple]:
        now, opens = inputs[0][:, None], inputs[1][:, None]
        averages = jnp.where(opens[..., None], now, before[0])
        clock = jnp.where(opens, _OPENING, before[1])
        return (now + decay * (averages - now), _HANDS * clock), (averages, clock)

    start = memory["averages"][..., :width], memory["clock"]
    (averages, clock), seen = jax.lax.scan(step, start, (x.reshape(*first.shape, width), first))
    after = {"averages": memory["averages"].at[..., :width].set(averages), "clock": clock}
    return jax.tree.map(lambda x: x.reshape(first.size, -1), seen), after


def _folded(x: Array) -> Array:
    """[N, at most 48]: inputs 48 apart are added up, each with a fixed random sign."""
    if x.shape[1] <= _WIDTH:
        return x
    x *= np.random.RandomState(0).choice([-1.0, 1.0], x.shape[1])
    x = jnp.pad(x, [(0, 0), (0, -x.shape[1] % _WIDTH)]).reshape(len(x), -1, _WIDTH)
    return x.sum(axis=1) / x.shape[1] ** 0.5
