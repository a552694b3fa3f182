"""Makes an environment from its name, and checks that it keeps the interface."""

import functools
import importlib
import inspect
import numbers
import re
from collections.abc import Callable
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp

from disco._src.core.errors import InputError, describe, unknown_name
from disco._src.core.imports import import_extra, import_object, is_import_path
from disco._src.core.spaces import Box, Mixed, VectorSpace, box_of, parts_of
from disco._src.core.trees import layout
from disco._src.core.types import Key, Tree
from disco._src.envs import suites
from disco._src.envs.base import AnyEnvironment, Environment, Step, action_space_of
from disco._src.envs.bsuite import names as bsuite
from disco._src.envs.bsuite.game import Setting
from disco._src.envs.catch import Catch
from disco._src.envs.generated.distributions import DISTRIBUTIONS, TASKS_PER_FAMILY, generated
from disco._src.envs.host import GYMNASIUM_OPTIONS, HostEnvironment
from disco._src.envs.names import is_test_split, split_options
from disco._src.envs.tools.tasks import TASKS
from disco._src.envs.wrappers import TerminalTimeLimit
from disco._src.runtime.importing import deferring

_GENERATED: dict[str, Any] = {
    "/".join([name, split, *family]): (name, split, *family)
    for name, distribution in DISTRIBUTIONS.items()
    for split in TASKS_PER_FAMILY
    for family in [(), *zip(distribution.families)]
}
_OUR_OPTIONS = {"terminal_time_limit", "squash", *GYMNASIUM_OPTIONS}
# gymnax imports these to draw its games, and they take three times as long as the rest of it.
_DRAWING = ("matplotlib", "matplotlib.colors", "matplotlib.pyplot", "seaborn")
_CONFIGS = {"config", "env_config", "env_ctx", "cfg"}
# What in each library's adapter makes an environment. Adapters are imported on first use.
_LIBRARIES = {
    "gymnax": "Gymnax",
    "gymnasium": "make",
    "atari": "Atari",
    "craftax": "Craftax",
    "jumanji": "Jumanji",
    "minigrid": "make",
    "pgx": "Pgx",
    "playground": "Playground",
    "xminigrid": "XMiniGrid",
}
_ALWAYS_INSTALLED = ("gymnax", "gymnasium")  # Each of the others has an extra of its own name.


def make_env(name: str | Callable[..., Any], **options: Any) -> AnyEnvironment:
    """Makes an environment, and tries one step so that a mistake in it shows at once.

    Args:
        name: `NAME` or `NAME:option=value,option=value`, or a class or function that makes one.
            NAME is `catch/ROWSxCOLUMNS`, `DISTRIBUTION/SPLIT[/FAMILY]`, `tools/TASK`,
            `bsuite/EXPERIMENT/NUMBER`, `LIBRARY/ID` or an import path. The distributions are
            generated, graded, tolls, hidden, physics, motion, hills, race, arcade, juggle, bins and
            quiz, and the libraries gymnax, gymnasium, atari, craftax, jumanji, minigrid, pgx,
            playground and xminigrid.
        **options: Further options, which override those in the name.

    Returns:
        A jittable environment, or one that is stepped on the host.
    """
    build: Any
    is_stock = isinstance(name, str) and not is_import_path(split_options(name)[0])
    if isinstance(name, str):
        base, in_name = split_options(name)
        build, options = _find(base), in_name | options
    elif callable(name):
        own, name = name, getattr(name, "__name__", repr(name))
        build = functools.partial(_build_own, name, own)
    else:
        raise InputError(
            f"make_env takes a name, a class or a function, not {name!r:.60}; "
            "for an environment, write `lambda: MyEnv()`, which makes a new one at each call"
        )
    if getattr(build, "func", None) is _build_own:
        _refuse_shared_options(name, build.args[1], options)
    terminal = options.pop("terminal_time_limit", False)
    squash = options.pop("squash", False)
    try:
        for key, value in (("terminal_time_limit", terminal), ("squash", squash)):
            if not isinstance(value, int):
                raise InputError(f"{key} is True or False, not {value!r}")
        env = build(**options)
        if squash:
            env.action_space = _squashed(env.action_space)
        if isinstance(env, HostEnvironment):
            env.terminal_time_limit = bool(terminal)
            return env
        if not isinstance(env, Setting):  # A run makes hundreds, of a few tested games.
            _check(env)
    except Exception as error:
        raise InputError(f"environment {name}: {describe(error)}") from error
    env = TerminalTimeLimit(env) if terminal else env
    if is_stock:
        object.__setattr__(env, "_recipe", (name, options))  # A library's objects may hide these.
    if isinstance(name, str) and is_test_split(name):
        object.__setattr__(env, "_test_split", name)  # So that nothing tunes on the object.
    return env


def _squashed(space: VectorSpace | None) -> VectorSpace:
    if (box := box_of(space)) is None:
        raise InputError("squash is for real-valued actions, so leave it out")
    box = Box(box.low, box.high, squashed=True)
    return Mixed(space.parts, box) if isinstance(space, Mixed) else box


def _find(name: str) -> Callable[..., Any]:
    if name == "catch":
        return Catch
    if size := re.fullmatch(r"catch/(\d+)[xX\u00d7](\d+)", name):
        return functools.partial(Catch, int(size[1]), int(size[2]))
    if name in _GENERATED:
        return functools.partial(generated, *_GENERATED[name])
    if name in TASKS:
        return TASKS[name]
    if bsuite.is_bsuite(name):
        return functools.partial(bsuite.make_setting, name)
    if name in suites.SUITES:
        example = next(iter(suites.SUITES[name].games))
        raise InputError(f"{name} is a suite; name one of its environments, such as {example}")
    if re.match(r"(transfer|zoo|.*\.toml)([/:]|$)", name) and not is_import_path(name):
        raise InputError(f"{name} is a suite; name one of its environments")
    if "," in name and not is_import_path(name):
        raise InputError(f"{name} is not one environment; for several, give --env once for each")
    prefix, _, env_id = name.partition("/")
    if prefix in _LIBRARIES and ".py:" not in env_id:
        adapter = _import_adapter(prefix)
        # Gymnasium finds more than it lists: ids without a version, and `module:id`.
        if prefix == "gymnasium" or env_id in adapter.names():
            return functools.partial(getattr(adapter, _LIBRARIES[prefix]), env_id)
        raise unknown_name("environment", name, [f"{prefix}/{x}" for x in adapter.names()])
    if is_import_path(name):
        return functools.partial(_build_own, name, import_object(name))
    known = ["catch", "catch/8x8", *_GENERATED, *suites.SUITES, bsuite.ALL, "zoo"]
    known += [x for suite in suites.SUITES.values() for x in suite.games if ":" not in x]
    for library in _ALWAYS_INSTALLED:
        known += [f"{library}/{env_id}" for env_id in _import_adapter(library).names()]
    raise unknown_name("environment", name, known)


def _import_adapter(prefix: str) -> ModuleType:
    module = f"disco._src.envs.adapters.{prefix}" + ".adapter" * (prefix == "gymnasium")
    if prefix in _ALWAYS_INSTALLED:
        with deferring(*_DRAWING):
            return importlib.import_module(module)
    return import_extra(module, prefix, f"{prefix} environments")


def _build_own(name: str, build: Callable[..., Any], /, **options: Any) -> Any:
    """A user's class or function, which gives either our kind of environment or Gymnasium's."""
    ours = {key: options.pop(key) for key in GYMNASIUM_OPTIONS if key in options}
    build = _with_options(build, options)
    env = build()
    if isinstance(env, Environment):
        if ours:
            raise InputError(f"{next(iter(ours))} does not apply to a disco.Environment")
        return env
    adapter = _import_adapter("gymnasium")
    adapter.check_kind(env)
    env.close()
    return adapter.Gymnasium(name, build, **ours)


def _with_options(build: Callable[..., Any], options: dict[str, Any]) -> Callable[[], Any]:
    """As keywords, or as the one dictionary that a constructor written for RLlib takes."""
    match _parameters(build):
        case [only] if only.name in _CONFIGS - options.keys() and only.kind < only.VAR_POSITIONAL:
            if options or only.default is only.empty:
                return lambda: build(dict(options))
    return functools.partial(build, **options)


def _parameters(build: Callable[..., Any]) -> list[inspect.Parameter]:
    try:
        return list(inspect.signature(build).parameters.values())
    except ValueError:  # A class written in C.
        return []


def _refuse_shared_options(name: str, build: Callable[..., Any], options: dict[str, Any]) -> None:
    """An option of ours that the user's constructor also takes could be meant for either."""
    for key in (parameter.name for parameter in _parameters(build)):
        if key in _OUR_OPTIONS and key in options:
            raise InputError(
                f"environment {name}: {key} is both disco's option and your constructor's; "
                f"rename yours, or name a function that passes {key}={options[key]!r} to it"
            )


def _check(env: Environment) -> None:
    """Traces one step, so that a fault shows here and not deep inside a compiled loop."""
    num_actions = getattr(env, "num_actions", None)
    is_counted = isinstance(num_actions, numbers.Integral) and int(num_actions) > 0
    if not (is_counted or isinstance(env.action_space, VectorSpace)):
        raise InputError(
            f"num_actions must be a positive integer, not {num_actions!r}; for other actions, "
            "set action_space to a disco.Box or a disco.MultiDiscrete, or to a disco.Mixed of both"
        )
    space = action_space_of(env)

    def shapes(tree: Tree) -> Tree:
        return jax.tree.map(jnp.shape, tree)

    def one_step(key: Key) -> None:
        task = env.sample_task(key)
        opening = env.reset(task, key)
        if not (isinstance(opening, tuple) and len(opening) == 2):
            raise InputError("reset must return (state, observation)")
        step = env.step(task, opening[0], jnp.asarray(space.blank), key)
        if not isinstance(step, Step):
            raise InputError(f"step must return a disco.Step, not a {type(step).__name__}")
        for part, before in zip(("state", "observation"), opening, strict=True):
            if layout(before) != layout(after := getattr(step, part)):
                raise InputError(
                    f"the {part} has shape {shapes(before)} after reset "
                    f"and {shapes(after)} after step"
                )
        for part in ("reward", "terminated", "truncated", *["score"] * (step.score is not None)):
            if jnp.size(getattr(step, part)) != 1:
                raise InputError(f"{part} must be a scalar, not {shapes(getattr(step, part))}")
        mask = env.action_mask(task, step.state)
        if mask is not None and isinstance(space, Box):
            raise InputError("real-valued actions cannot have an action mask")
        wanted = ((parts_of(space) or space).policy_size,)
        if mask is not None and jnp.shape(mask) != wanted:
            raise InputError(f"the action mask has shape {jnp.shape(mask)}, not {wanted}")

    jax.eval_shape(one_step, jax.random.key(0))
