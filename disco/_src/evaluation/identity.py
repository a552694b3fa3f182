"""The identity of a rule with its agent: the program of an agent's birth and of its step."""

import functools
from pathlib import Path
from typing import Any

import jax

from disco._src.agents.agent import Agent
from disco._src.core import identity
from disco._src.core.fingerprint import fingerprint, is_users
from disco._src.core.imports import import_object
from disco._src.core.types import Key, Tree
from disco._src.envs.base import Environment
from disco._src.rules.base import Rule
from disco._src.runtime.caching import memo


def agent_identity(agent: Agent, *more: Any) -> str:
    """It covers the settings' values and `more`, but not the values of meta-parameters."""
    parts = agent.env, agent.learner.rule, agent.settings, more
    recipe = memo.recipe_of(*parts) if isinstance(agent.env, Environment) else None
    return memo.remembered(recipe, "identity", lambda: _traced_identity(agent, more))


def _traced_identity(agent: Agent, more: tuple[Any, ...]) -> str:
    rule = agent.learner.rule

    def first_step(key: Key, params: Tree) -> Tree:
        task = agent.env.sample_task(key)
        state = agent.step(params, task, agent.init(task, key), key, jax.random.uniform(key))[0]
        return state, agent.env.reference_scores(task), agent.env.family(task)

    key = jax.random.key(0)
    params = jax.eval_shape(rule.init_params, key)
    # The callbacks that step a host environment are covered by its own identity.
    program = identity.program_digest(first_step, key, params, effects=False)
    scoring = rule.greedy, own_code("evaluation/lifetimes/scoring.py")
    return identity.of_program(users_code(agent), program, scoring, *more)


def users_code(agent: Agent) -> str:
    """A fingerprint of the user's rule, network and optimiser, with the parts that are not run."""
    rule = agent.learner.rule
    parts = [import_object(path) for path in agent.settings.import_paths]
    return fingerprint(type(rule) if is_users(type(rule)) else None, parts)


def attributes(rule: Rule) -> str:
    """A fingerprint of what an instance of the user's rule holds beside its settings."""
    held = vars(rule) if is_users(type(rule)) else {}
    return fingerprint({name: x for name, x in held.items() if name != "settings"})


@functools.cache
def own_code(*patterns: str) -> str:
    """A fingerprint of files of disco that no trace covers, and that a researcher may edit."""
    files = sorted(file for x in patterns for file in Path(__file__).parents[1].glob(x))
    assert files, patterns
    return fingerprint([compile(file.read_bytes(), "", "exec", optimize=2) for file in files])
