"""Tiny environments whose right answers are known."""

import jax
import jax.numpy as jnp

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


ENCODINGS = {
    "float": lambda cue: jax.nn.one_hot(cue, 2),
    "integer": lambda cue: cue,
    "uint8_image": lambda cue: jnp.full((3, 3, 2), 255 * jax.nn.one_hot(cue, 2), jnp.uint8),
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


class Recall(Environment):
    """A cue shows at the first of three steps. Repeating it at the last pays 1."""

    num_actions = 2

    def reset(self, task, key):
        cue = jax.random.randint(key, (), 0, 2)
        return (cue, 0), jnp.array([2.0 * cue - 1, 0.0])

    def step(self, task, state, action, key):
        cue, time = state[0], state[1] + 1
        reward = (time == 3) & (action == cue)
        return Step((cue, time), jnp.array([0.0, time / 3]), reward, time == 3)


class Scripted(Environment):
    """Pays `state["pay"]` a step for `state["left"]` steps. A test sets the first episodes up."""

    num_actions = 1

    def reset(self, task, key):
        return {"left": 100, "pay": 0.0}, jnp.zeros(1)

    def step(self, task, state, action, key):
        state = {"left": state["left"] - 1, "pay": state["pay"]}
        return Step(state, jnp.zeros(1), state["pay"], state["left"] == 0)
