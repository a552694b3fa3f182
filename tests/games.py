"""Tiny environments whose right answers are known."""

import dataclasses

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces

from disco import Environment, ReferenceScores, Step


class Counter(Environment):
    """The observation is the step number. Each step pays `reward`, and `action` times `bonus`."""

    num_actions = 3

    def __init__(self, terminate_at=-1, truncate_at=-1, reward=1.0, bonus=0.0, legal=None):
        self.terminate_at, self.truncate_at = terminate_at, truncate_at
        self.reward, self.bonus, self.legal = reward, bonus, legal

    def reset(self, task, key):
        return 0, jnp.zeros(1)

    def step(self, task, state, action, key):
        time = state + 1
        reward = self.reward + self.bonus * action
        ends = time == self.terminate_at, time == self.truncate_at
        return Step(time, jnp.full(1, time, float), reward, *ends)

    def action_mask(self, task, state):
        return None if self.legal is None else jnp.array(self.legal)


class CostlyCounter(Counter):
    costly_reset = True


class HostCounter(gymnasium.Env):
    """Counter, for the host. It counts the games that are open, and can be made to fail."""

    action_space, observation_space = spaces.Discrete(3), spaces.Box(0, np.inf, (1,))
    open_games = 0

    def __init__(self, fail_at=-1, **options):
        self.rules, self.fail_at = Counter(**options), fail_at
        self.info = {"action_mask": self.rules.legal} if self.rules.legal else {}
        HostCounter.open_games += 1

    def reset(self, seed=None, options=None):
        self.time = 0
        return np.zeros(1), self.info

    def step(self, action):
        self.time, rules = self.time + 1, self.rules
        if self.time == self.fail_at:
            raise RuntimeError("the joystick fell off")
        ends = self.time == rules.terminate_at, self.time == rules.truncate_at
        return np.full(1, self.time), rules.reward + rules.bonus * action, *ends, self.info

    def close(self):
        HostCounter.open_games -= 1


ENCODINGS = {
    "float": lambda cue: jax.nn.one_hot(cue, 2),
    "integer": lambda cue: cue,
    "uint8_image": lambda cue: jnp.full((3, 3, 2), 255 * jax.nn.one_hot(cue, 2), jnp.uint8),
    "board": lambda cue: jnp.zeros((5, 5, 2), bool).at[2, 2, cue].set(True),
    "dictionary": lambda cue: {"cue": jax.nn.one_hot(cue, 2), "noise": {"flag": jnp.array(True)}},
    "tuple": lambda cue: (jnp.zeros((2, 2)), cue),
}


class CuedBandit(Environment):
    """One step. The arm that the cue names pays the integer 1, and the others nothing."""

    num_actions = 3

    def __init__(self, encoding="float"):
        self.encode = ENCODINGS[encoding]

    def reset(self, task, key):
        cue = jax.random.randint(key, (), 0, 2)
        return cue, self.encode(cue)

    def step(self, task, state, action, key):
        return Step(state, self.encode(state), (action == state).astype(jnp.int32), True)

    def reference_scores(self, task):
        return ReferenceScores(random=1 / 3, optimal=1.0)


class KeyKeeper(CuedBandit):
    """Keeps a random key in its state, as Craftax does."""

    def reset(self, task, key):
        cue, observation = super().reset(task, key)
        return (cue, key), observation

    def step(self, task, state, action, key):
        return dataclasses.replace(super().step(task, state[0], action, key), state=(state[0], key))


class Scripted(Environment):
    """Pays `state["pay"]` a step for `state["left"]` steps. A test sets the first episodes up."""

    num_actions = 1

    def reset(self, task, key):
        return {"left": 100, "pay": 0.0}, jnp.zeros(1)

    def step(self, task, state, action, key):
        state = {"left": state["left"] - 1, "pay": state["pay"]}
        return Step(state, jnp.zeros(1), state["pay"], state["left"] == 0)
