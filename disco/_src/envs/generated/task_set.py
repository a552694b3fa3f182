"""A finite set of generated tasks of one shape."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from disco._src.core import trees
from disco._src.core.spaces import Box
from disco._src.core.types import Array, Key, Tree
from disco._src.envs.base import Environment, ReferenceScores

_Policy: TypeAlias = Callable[[Tree, Key], Array]  # From a state to an action.
_FEW_EPISODES = 64


class TaskSet(Environment):
    """Draws its tasks uniformly. Each is a pytree with a field `family`."""

    def __init__(self, tasks: Sequence[Tree], families: tuple[str, ...]):
        self.tasks, self.families = list(tasks), families
        self._stacked = jax.tree.map(lambda *leaves: np.stack(leaves), *tasks)

    def sample_task(self, key: Key) -> Tree:
        return trees.index(self._stacked, jax.random.randint(key, (), 0, len(self.tasks)))

    def evaluation_tasks(self, key: Key) -> list[Tree]:
        return list(self.tasks)

    def family(self, task: Tree) -> Array:
        return task.family

    def random_score(self, task: Tree, horizon: int, episodes: int = 512) -> Array:
        """[]: the mean return of the policy that is uniform over the legal actions."""

        def uniform(state: Tree, key: Key) -> Array:
            if isinstance(box := self.action_space, Box):
                return box.centre + box.scale * jax.random.uniform(key, box.centre.shape, minval=-1)
            if (legal := self.action_mask(task, state)) is None:
                return jax.random.randint(key, (), 0, self.num_actions)
            return jnp.argmax(legal + jax.random.uniform(key, legal.shape))

        return self._mean_return(uniform, task, horizon, episodes)

    def scores_beside(self, expert: _Policy, task: Tree, horizon: int) -> ReferenceScores:
        """For a task whose optimum is not known. Rough, as evolution asks at each lifetime."""
        random = self.random_score(task, horizon, _FEW_EPISODES)
        return ReferenceScores(random, self._mean_return(expert, task, horizon, _FEW_EPISODES))

    def _mean_return(self, policy: _Policy, task: Tree, horizon: int, episodes: int) -> Array:
        """[]: over a fixed sample of episodes."""

        def episode(key: Key) -> Array:
            def advance(carry: Tree, key: Key) -> tuple[Tree, Array]:
                (state, running), (action_key, step_key) = carry, jax.random.split(key)
                step = self.step(task, state, policy(state, action_key), step_key)
                ended = jnp.logical_or(step.terminated, step.truncated)
                return (step.state, running & ~ended), jnp.where(running, step.reward, 0)

            keys = jax.random.split(key, horizon + 1)
            start = self.reset(task, keys[0])[0], jnp.ones((), bool)
            return jax.lax.scan(advance, start, keys[1:])[1].sum()

        return jax.vmap(episode)(jax.random.split(jax.random.key(0), episodes)).mean()
