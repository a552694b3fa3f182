"""Visit counts of hashed observations and actions, for a bonus as in Tang et al. (2017)."""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from disco._src.core.types import Array, Rollout
from disco._src.maths.linear import product
from disco._src.rules.novelty import MAX_INPUTS, folded

TABLE_SIZE = 2**14
# An observation's cell is its place on a grid over a few random projections.
_PROJECTIONS, _CELL_WIDTH = 4, 0.4
# NumPy promises that this generator's stream never changes, and a stored rule relies on that.
_DRAWS = np.random.RandomState(0)
_DIRECTIONS = _DRAWS.normal(size=(MAX_INPUTS, _PROJECTIONS)) / _CELL_WIDTH
_STRIDES = 2 * _DRAWS.randint(TABLE_SIZE // 2, size=_PROJECTIONS + 1, dtype=np.int32) + 1


class Counts(NamedTuple):
    visits: Array  # [TABLE_SIZE] int: a replayed step counts each time.
    origin: Array  # [I]: the first observation.
    reach: Array  # [I]: the farthest that each input has been from it. -1 before there is one.

    @classmethod
    def zero(cls) -> Self:
        return cls(jnp.zeros(TABLE_SIZE, jnp.int32), jnp.zeros(MAX_INPUTS), -jnp.ones(MAX_INPUTS))

    def add(self, rollout: Rollout) -> tuple[Array, Self]:
        """The visits [T, B] to each step's cell and action, this batch's too, and the new table."""
        if not jax.tree.leaves(rollout.observation):  # Then nothing can be told to be new.
            return jnp.ones(rollout.action.shape, int), self
        x = folded(rollout.observation)[: rollout.action.size]
        width = x.shape[1]
        origin = jnp.where(self.reach[:width] < 0, x[0], self.origin[:width])
        distance = jnp.where(rollout.valid.reshape(-1, 1), abs(x - origin), 0)
        reach = jnp.maximum(self.reach[:width], distance.max(axis=0))
        # In powers of two, so that cells seldom move, and those of binary inputs never do.
        unit = jnp.exp2(jnp.round(jnp.log2(jnp.maximum(reach, 1e-20))))
        place = product((x - origin) / unit, jnp.asarray(_DIRECTIONS[:width]), exact=True)
        cell = jnp.sum(jnp.round(place).astype(jnp.int32) * _STRIDES[1:], axis=-1)
        slot = (cell + _STRIDES[0] * rollout.action.ravel()) % TABLE_SIZE
        visits = self.visits.at[slot].add(rollout.valid.ravel(), mode="promise_in_bounds")
        after = type(self)(
            visits, self.origin.at[:width].set(origin), self.reach.at[:width].set(reach)
        )
        return jnp.maximum(visits[slot], 1).reshape(rollout.action.shape), after
