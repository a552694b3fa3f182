"""Evolution's fitness: the mean training return over a lifetime, weighted toward its end.

Between endings, an environment is credited with its last return. Before its first ending, it is
credited with that first return. An episode that is still running when the lifetime ends counts
with its return so far, if it has outlasted the one before. So never finishing hides no cost.
"""

import dataclasses
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from disco._src.agents.agent import Experience
from disco._src.agents.rollout import ActorState
from disco._src.core import trees
from disco._src.core.types import Array
from disco._src.maths.distributions import behaviour_policy
from disco._src.maths.statistics import masked_mean


class LastEnding(NamedTuple):
    """Of each of an agent's B environments. All are 0 until one ends an episode."""

    mean_return: Array  # [B]: of all the episodes that ended in that rollout.
    rollouts: Array  # [B] int: lived by the end of that rollout.
    gap: Array  # [B] int: rollouts since the ending before.

    @classmethod
    def none(cls, *shape: int) -> Self:
        return cls(jnp.zeros(shape), jnp.zeros(shape, int), jnp.zeros(shape, int))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Fitness:
    """A Tracker. What it gathers over the parts of a lifetime adds up to that of the whole."""

    lateness: float = dataclasses.field(metadata={"static": True})
    last: LastEnding
    value: ArrayLike = 0.0  # []
    entropy: ArrayLike = 0.0  # []: the policy's, summed over the rollouts.

    def add(self, seen: Experience, actor: ActorState, number: Array, rollouts: ArrayLike) -> Self:
        def weight(start: ArrayLike, stop: ArrayLike) -> Array:
            """Of these rollouts. Those of a lifetime add up to 1."""
            power = self.lateness + 1
            return jnp.divide(stop, rollouts) ** power - jnp.divide(start, rollouts) ** power

        (fresh, episodes, _), lived = seen, number + 1
        ended = (fresh.terminated | fresh.truncated).any(axis=0)
        mean_return = episodes.total_return / jnp.maximum(episodes.number, 1)
        now = jnp.broadcast_arrays(mean_return, lived, lived - self.last.rollouts)
        last = trees.where(ended, LastEnding(*now), self.last)
        credit = weight(jnp.where(self.last.rollouts > 0, number, 0), lived) * last.mean_return
        overdue = (lived == rollouts) & (lived - last.rollouts > last.gap)
        amends = weight(last.rollouts, lived) * (actor.episode_return - last.mean_return)
        value = self.value + jnp.mean(credit + jnp.where(overdue, amends, 0))
        entropy = self.entropy + masked_mean(behaviour_policy(fresh).entropy(), fresh.valid)
        return dataclasses.replace(self, last=last, value=value, entropy=entropy)
