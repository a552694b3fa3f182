"""An environment's identity: its traced program, or what can be learned of a Python one."""

import collections
import contextlib
import inspect
import time
from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from disco._src.core import identity
from disco._src.core.fingerprint import (
    fingerprint,
    is_users,
    reaches_users_code,
    unstamped,
    variables,
)
from disco._src.core.types import Key, Tree
from disco._src.envs.adapters.gymnasium.wrappers import layers
from disco._src.envs.base import AnyEnvironment, Environment, action_space_of, list_evaluation_tasks
from disco._src.envs.bsuite.game import Setting
from disco._src.envs.host import random_action, seeded_globally
from disco._src.runtime.caching import memo

Digests: TypeAlias = dict[str, str]

_STOCK = ("gymnasium.", "ale_py.")
_EPISODES = 6  # Of one trial of a Python environment.
_STEPS = 16
_LONGEST = 500  # Steps of the trial that plays to an episode's end, where many pay all.
_SECONDS = 3.0  # A trial that takes longer is given up.
# By the fingerprint of some code, the variables that it has been seen to write. A cache shows
# itself only the first time.
_WRITTEN = collections.defaultdict[str, set[str]](set)


def env_identity(env: AnyEnvironment) -> str:
    if isinstance(env, Environment):
        return memo.remembered(memo.recipe_of(env), "identity", lambda: _traced_identity(env))
    if (build := getattr(env, "build", None)) is None:  # An emulator, which its name decides.
        return identity.of_host(fingerprint(getattr(env, "options", None)))
    return _python_identity(env, build)


def setting_identity(setting: Setting, of_game: str) -> str:
    """From the `env_identity` of its game, so that hundreds of settings need few traces."""
    return identity.of_program(identity.code_of(of_game), of_game, setting.task)


def _traced_identity(env: Environment) -> str:
    space = action_space_of(env)

    def one_step(key: Key, action: jax.Array) -> Tree:
        task = env.sample_task(key)
        state, observation = env.reset(task, key)
        step = env.step(task, state, action, key)
        tasks = list_evaluation_tasks(env, key)
        return observation, step, env.action_mask(task, step.state), tasks

    program = identity.program_digest(one_step, jax.random.key(0), jnp.asarray(space.blank))
    own = [x for x in (env, *vars(env).values()) if is_users(type(x))]
    return identity.of_program(fingerprint(own), program, str(space))


def _python_identity(env: Any, build: Callable[[], Any]) -> str:
    """Its code with the data that it reaches, a short play, and a new instance's attributes."""
    with build() as first:
        kinds = [type(layer) for layer in layers(first)]
        spec = first.unwrapped.spec
    defaults = inspect.signature(type(env)).parameters
    options = {name: x for name, x in env.options.items() if x != defaults[name].default}
    code = build, kinds, spec and spec.kwargs, options, env.terminal_time_limit
    before = variables(code)
    is_stock = all(kind.__module__.startswith(_STOCK) for kind in kinds)
    is_own = reaches_users_code(code) or not is_stock
    plays = _tried_twice(lambda: _play(env, _EPISODES, _STEPS))
    found = [_agreed(plays, "all")]
    if is_own:
        # The rewards alone may repeat, where the observations are not seeded.
        found += [
            _agreed(plays, "rewards"),
            _agreed(_tried_twice(lambda: _play(env, 1, _LONGEST)), "rewards"),
            _agreed(_tried_twice(lambda: _held(build)), "all"),
        ]
    # What its own running changes is a counter or a log, and no input.
    written = _WRITTEN[fingerprint(code, without=before)]
    with build():  # It may count its open instances.
        after = variables(code)
    written |= {name for name, digest in after.items() if before.get(name) != digest}
    return identity.of_host(fingerprint(code, without=written), *found)


def _tried_twice(trial: Callable[[], Digests]) -> list[Digests]:
    found = []
    for _ in range(2):
        try:
            with seeded_globally(0):
                found.append(trial())
        except Exception:  # The run itself will meet it, and say what it is.
            found.append({})
    return found


def _agreed(trials: list[Digests], key: str) -> str:
    found = {trial.get(key, identity.UNKNOWN) for trial in trials}
    return found.pop() if len(found) == 1 else identity.UNKNOWN


def _held(build: Callable[[], Any]) -> Digests:
    """A new instance's attributes hold whatever the constructor has read from files."""
    with build() as env:
        held = [x for layer in layers(env) for x in vars(layer).values()]
        data = [unstamped(x) for x in held if not any(x is layer for layer in layers(env))]
        return {"all": fingerprint(data, without=variables(data))}


def _play(env: Any, episodes: int, steps: int) -> Digests:
    space = action_space_of(env)
    rng = np.random.default_rng(0)
    deadline = time.monotonic() + _SECONDS
    seen = []
    rewards = []
    with contextlib.closing(env.open(1)) as copies:
        for seed in range(episodes):
            view = copies.reset(seed)
            seen.append(fingerprint(jax.tree.leaves(view)))
            for _ in range(steps):
                step = copies.step(random_action(space, view.action_mask, rng)[None])
                view = step.view
                seen.append(fingerprint(jax.tree.leaves(view), step.terminated, step.truncated))
                rewards.append(step.reward.astype(np.float32))  # Processors round the rest apart.
                if time.monotonic() > deadline:
                    return {}
                if len(rewards) > _EPISODES * _STEPS and (step.terminated | step.truncated).any():
                    break
    return {"all": fingerprint(seen, rewards), "rewards": fingerprint(rewards)}
