"""The Environment interface."""

import abc
import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from disco._src.core import trees
from disco._src.core.conversation import Conversation
from disco._src.core.errors import InputError
from disco._src.core.spaces import ActionSpace, Discrete, VectorSpace
from disco._src.core.types import Array, Key, Tree


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Step:
    """What one action led to. If both flags are raised, termination wins.

    If it has a `score`, the agent still learns from the `reward`, but returns add up the score.
    """

    state: Tree
    observation: Tree  # The observation after the action, even when the episode has ended.
    reward: ArrayLike  # []
    terminated: ArrayLike  # [] bool: the task is over.
    truncated: ArrayLike = False  # [] bool: a time limit cut the episode short.
    score: ArrayLike | None = None  # []: such as the reward without its noise.


class ReferenceScores(NamedTuple):
    """Expected returns of one episode."""

    random: ArrayLike  # []: of the policy that is uniform over the legal actions.
    optimal: ArrayLike  # []: of the best policy, or a bound on that.


class AnyEnvironment(abc.ABC):
    """What jittable and host environments share: a distribution of tasks.

    A task is a pytree of arrays that stays fixed for an agent's lifetime, so one compiled program
    runs the whole distribution. An environment with a single task has the task None.
    """

    num_actions: int  # Of discrete actions. For others, set `action_space` in its place.
    action_space: VectorSpace | None = None
    frames_per_second: float = 30  # Of a video.
    families: tuple[str, ...] = ()  # Kinds of task, which the logs report apart.

    def sample_task(self, key: Key) -> Tree:
        """Draws the task for a new agent."""
        return None

    def evaluation_tasks(self, key: Key) -> Tree:
        """The tasks of one evaluation run, with a fresh agent for each: a list, or stacked."""
        return [self.sample_task(key)]

    def family(self, task: Tree) -> Array:
        """[] int: the task's place in `families`."""
        return jnp.zeros((), jnp.int32)

    def reference_scores(self, task: Tree) -> ReferenceScores | None:
        """The scores that normalise to 0 and 1, where they are known."""
        return None

    def raise_if_failed(self) -> None:
        """Raises what a host environment raised in a compiled program, which saw NaN rewards."""
        return None


class Environment(AnyEnvironment):
    """Pure functions on one unbatched episode. The library batches episodes and resets them."""

    # If true, a CPU computes a reset only when an episode ends, and not for every step.
    costly_reset: bool = False

    @abc.abstractmethod
    def reset(self, task: Tree, key: Key) -> tuple[Tree, Tree]:
        """The state and the observation that open an episode."""

    @abc.abstractmethod
    def step(self, task: Tree, state: Tree, action: Array, key: Key) -> Step:
        """Takes `action`: [] int, or [D] of the `action_space`. It never resets."""

    def action_mask(self, task: Tree, state: Tree) -> Array | None:
        """[A] bool: the legal actions, or None if all always are. If Mixed, its parts' choices."""
        return None

    def render(self, task: Tree, state: Tree) -> np.ndarray | None:
        """Optional: a picture [H, W, 3] uint8, for `play --video`. It runs on the host."""
        return None

    def narrator(self, task: Tree, state: Tree) -> Callable[[Sequence[int]], Conversation] | None:
        """Optional: what turns the actions of an episode that opened in `state` into text.

        It runs on the host, and `state` holds NumPy arrays.
        """
        return None


def action_space_of(env: AnyEnvironment) -> ActionSpace:
    space = env.action_space  # A class that has `num_actions` may mean something else by it.
    return space if isinstance(space, VectorSpace) else Discrete(int(env.num_actions))


def set_actions(env: AnyEnvironment, space: ActionSpace) -> None:
    if isinstance(space, Discrete):
        env.num_actions = space.size
    else:
        env.action_space = space


def list_evaluation_tasks(env: AnyEnvironment, key: Key) -> list[Tree]:
    """`env.evaluation_tasks` as a list. A stacked pytree is told from one by `sample_task`."""
    tasks, sample = env.evaluation_tasks(key), jax.eval_shape(env.sample_task, key)

    def has_axes(extra: int) -> bool:
        ranks = jax.tree.map(lambda leaf: leaf.ndim + extra, sample)
        return jax.tree.flatten(jax.tree.map(np.ndim, tasks)) == jax.tree.flatten(ranks)

    listed: list[Tree] = []
    if has_axes(1):
        if len(counts := {len(leaf) for leaf in jax.tree.leaves(tasks)}) == 1:
            listed = [trees.index(tasks, number) for number in range(counts.pop())]
    elif not has_axes(0) and (
        type(tasks) in (list, tuple, range) or getattr(tasks, "shape", ()) != ()
    ):
        listed = list(tasks)
    shapes = [jax.tree.flatten(jax.tree.map(np.shape, task)) for task in listed]
    texts = any(isinstance(leaf, str) for leaf in jax.tree.leaves(listed))
    if not listed or texts or shapes.count(shapes[0]) < len(shapes):
        raise InputError(
            "evaluation_tasks must return one or more tasks of one shape, each like sample_task's "
            "and made of numbers: as a list, or stacked along a new first axis"
        )
    return listed
