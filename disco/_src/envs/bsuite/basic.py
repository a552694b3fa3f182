"""bsuite's simplest games: a bandit, MNIST as a bandit, and Catch."""

import dataclasses

import jax.numpy as jnp
import numpy as np

from disco._src.core.types import Array, Tree
from disco._src.envs import catch
from disco._src.envs.base import Step
from disco._src.envs.bsuite import mnist_files
from disco._src.envs.bsuite.game import Draws, Game, below, row
from disco._src.envs.bsuite.mnist_files import Digits

_CATCH = catch.Catch(rows=10, columns=5)


@dataclasses.dataclass(frozen=True)
class Bandit(Game):
    """Its arms pay 0, 0.1, ... 1. The task is each arm's pay [11]."""

    num_actions = 11

    def shuffled(self, seed: int) -> np.ndarray:
        """[11]: the task that bsuite makes from this seed."""
        tenths = np.random.RandomState(seed).permutation(self.num_actions)
        return (tenths / 10).astype(np.float32)

    def blank(self) -> Array:
        return jnp.zeros(self.num_actions, jnp.float32)

    def longest(self, own: Tree) -> int:
        return 1

    def begin(self, own: Array, uniform: Array) -> tuple[None, Array]:
        return None, row(1)

    def move(self, own: Array, state: None, action: Array, draws: Draws) -> Step:
        return Step(None, row(1), jnp.asarray(own)[action], terminated=True)


@dataclasses.dataclass(frozen=True)
class Mnist(Game):
    """It shows a digit [28, 28], and pays 1 for its label and -1 for any other."""

    num_actions = 10

    @property
    def uniforms(self) -> tuple[int, int]:
        return 1, 0

    def blank(self) -> Digits:
        images = jnp.zeros(mnist_files.SHAPE, jnp.int8)
        return Digits(images, jnp.zeros(len(images), jnp.uint8))

    def longest(self, own: Tree) -> int:
        return 1

    def begin(self, own: Digits, uniform: Array) -> tuple[Array, Array]:
        number = below(mnist_files.SHAPE[0], uniform[0])
        image = jnp.asarray(own.images)[number].astype(jnp.float32) / 255
        return jnp.asarray(own.labels)[number], image

    def move(self, own: Digits, state: Array, action: Array, draws: Draws) -> Step:
        nothing = jnp.zeros(mnist_files.SHAPE[1:], jnp.float32)
        return Step(state, nothing, jnp.where(action == state, 1.0, -1.0), terminated=True)


@dataclasses.dataclass(frozen=True)
class Catch(Game):
    """`catch/10x5`. It has no task."""

    num_actions = _CATCH.num_actions

    @property
    def uniforms(self) -> tuple[int, int]:
        return 1, 0

    def blank(self) -> None:
        return None

    def longest(self, own: None) -> int:
        return _CATCH.rows - 1

    def begin(self, own: None, uniform: Array) -> tuple[catch.CatchState, Array]:
        return _CATCH.drop(below(_CATCH.columns, uniform[0]))

    def move(self, own: None, state: catch.CatchState, action: Array, draws: Draws) -> Step:
        return _CATCH.move(state, action)
