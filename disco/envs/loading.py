"""Makes an environment from its name, and checks that it keeps the interface."""

import functools
import numbers
import re
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from disco.envs.base import Environment, Step
from disco.envs.catch import Catch
from disco.envs.families import FAMILIES
from disco.envs.generated import TASKS_PER_FAMILY, generated
from disco.envs.wrappers import TerminalTimeLimit
from disco.errors import InputError, describe, unknown_name
from disco.imports import import_object, is_import_path
from disco.settings import parse_options
from disco.types import Key, Tree

_GENERATED = {
    "/".join(["generated", split, *family]): (split, *family)
    for split in TASKS_PER_FAMILY
    for family in [(), *((name,) for name in FAMILIES)]
}


def make_env(name: str) -> Environment:
    """The environment called `NAME` or `NAME:option=value,option=value`.

    NAME is `catch/ROWSxCOLUMNS`, `generated/SPLIT[/FAMILY]`, `gymnax/GAME` or an import path.
    """
    base, options = _split_options(name.strip())
    build = _find(base)
    terminal = options.pop("terminal_time_limit", False)
    try:
        if not isinstance(terminal, int):
            raise InputError(f"terminal_time_limit is True or False, not {terminal!r}")
        env = build(**options)
        _check(env)
    except Exception as error:
        reason = str(error) if isinstance(error, InputError) else describe(error)
        raise InputError(f"environment {name}: {reason}") from error
    return TerminalTimeLimit(env) if terminal else env


def _split_options(name: str) -> tuple[str, dict[str, Any]]:
    match = re.fullmatch(r"(.+?):\s*(\w+\s*=.*)", name)
    return (name, {}) if match is None else (match[1], parse_options(match[2]))


def _find(name: str) -> Callable[..., Any]:
    if name == "catch":
        return Catch
    if size := re.fullmatch(r"catch/(\d+)[xX\u00d7](\d+)", name):
        return functools.partial(Catch, int(size[1]), int(size[2]))
    if name in _GENERATED:
        return functools.partial(generated, *_GENERATED[name])
    if is_import_path(name):
        return import_object(name)

    from disco.envs import gymnax_adapter  # Importing gymnax takes seconds.

    if name in gymnax_adapter.names():
        return functools.partial(gymnax_adapter.Gymnax, name.removeprefix("gymnax/"))
    raise unknown_name(
        "environment", name, ["catch", "catch/8x8", *_GENERATED, *gymnax_adapter.names()]
    )


def _check(env: Any) -> None:
    """Traces one step, so that a fault shows here and not deep inside a compiled loop."""
    if not isinstance(env, Environment):
        raise InputError(f"it is a {type(env).__name__}, not a disco.Environment")
    num_actions = getattr(env, "num_actions", None)
    if not isinstance(num_actions, numbers.Integral) or int(num_actions) < 1:
        raise InputError(f"num_actions must be a positive integer, not {num_actions!r}")

    def shapes(tree: Tree) -> Tree:
        return jax.tree.map(jnp.shape, tree)

    def one_step(key: Key) -> None:
        task = env.sample_task(key)
        opening = env.reset(task, key)
        if not (isinstance(opening, tuple) and len(opening) == 2):
            raise InputError("reset must return (state, observation)")
        step = env.step(task, opening[0], jnp.int32(0), key)
        if not isinstance(step, Step):
            raise InputError(f"step must return a disco.Step, not a {type(step).__name__}")
        for part, before in zip(("state", "observation"), opening, strict=True):
            if shapes(before) != (after := shapes(getattr(step, part))):
                raise InputError(
                    f"the {part} has shape {shapes(before)} after reset and {after} after step"
                )
        for part in ("reward", "terminated", "truncated"):
            if jnp.size(getattr(step, part)) != 1:
                raise InputError(f"{part} must be a scalar, not {shapes(getattr(step, part))}")
        mask = env.action_mask(task, step.state)
        if mask is not None and jnp.shape(mask) != (num_actions,):
            raise InputError(f"the action mask has shape {jnp.shape(mask)}, not ({num_actions},)")

    jax.eval_shape(one_step, jax.random.key(0))
