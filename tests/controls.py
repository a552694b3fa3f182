"""One-step games whose best real-valued or multi-part action is known."""

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np

import disco

BEST = np.array([1.5, -0.5])
PARTS = np.array([1, 2, 0])


class Quadratic(disco.Environment):
    """Pays minus the squared distance from BEST, whose sign the observation gives."""

    def __init__(self, low=(-1.0, -2.0), high=(3.0, 2.0), signed=False):
        self.action_space, self.signed = disco.Box(low, high), signed

    def reset(self, task, key):
        sign = jax.random.rademacher(key, (), float) if self.signed else jnp.ones(())
        return sign, sign[None]

    def step(self, task, state, action, key):
        reward = -jnp.sum((action - state * BEST) ** 2)
        return disco.Step(state, state[None], reward, True, False)

    def render(self, task, state):
        return np.full((8, 12, 3), (255, 0, 0), np.uint8)


class Endless(disco.Environment):
    """Pays 1 for ever, and is cut after 2 steps."""

    def __init__(self, size=1):
        self.action_space = disco.Box(-np.ones(size), 1)

    def reset(self, task, key):
        return jnp.int32(0), jnp.ones(1)

    def step(self, task, state, action, key):
        return disco.Step(state + 1, jnp.ones(1), 1.0, False, state >= 1)


class Drift(disco.Environment):
    """Four steps of a point that the action moves, and that pays for being near 0."""

    action_space = disco.Box([-1, -np.inf], [1, np.inf])

    def reset(self, task, key):
        return (position := jax.random.normal(key, (2,)), jnp.int32(0)), position

    def step(self, task, state, action, key):
        position, time = state[0] + 0.3 * action, state[1] + 1
        return disco.Step((position, time), position, -jnp.sum(position**2) / 4, False, time >= 4)


class Combination(disco.Environment):
    """Pays 1 for each part that equals PARTS. The last part's other choice would pay 9."""

    action_space = disco.MultiDiscrete([2, 4, 2])

    def reset(self, task, key):
        return jnp.zeros(()), jnp.ones(1)

    def step(self, task, state, action, key):
        reward = jnp.sum(action == PARTS) + 9.0 * action[2]
        return disco.Step(state, jnp.ones(1), reward, True, False)

    def action_mask(self, task, state):
        return jnp.array([1, 1, 0, 1, 1, 1, 1, 0], bool)


class HostCombination(gymnasium.Env):
    observation_space = gymnasium.spaces.Box(0, 1, (1,))
    action_space = gymnasium.spaces.MultiDiscrete([2, 3], start=[5, 0])

    def __init__(self, pay=1):
        self.info = {"action_mask": (np.int8([0, 1]), np.int8([1, 0, 1]))}
        self.pay = pay

    def reset(self, seed=None, options=None):
        return np.ones(1, np.float32), self.info

    def step(self, action):
        return (
            np.ones(1, np.float32),
            self.pay * (10 * action[0] + action[1]),
            True,
            False,
            self.info,
        )
