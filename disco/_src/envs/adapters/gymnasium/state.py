"""The numbers and random generators that a Gymnasium environment and its wrappers hold.

They are found by walking attributes, so that a wrapper's statistics can be saved without a pickle.
"""

import copy
import random
import types
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

import gymnasium
import numpy as np

from disco._src.core.errors import InputError
from disco._src.envs.adapters.gymnasium.wrappers import named_layers

_DEPTH = 5
_MOST_ATTRIBUTES, _MOST_NUMBERS = 256, 2**20  # Anything larger is a table or a data set.
_GENERATORS = np.random.Generator, np.random.RandomState, random.Random


class Place(NamedTuple):
    holder: dict[str, Any]  # A dictionary, or the attributes of an object.
    name: str

    @property
    def value(self) -> Any:
        return self.holder[self.name]

    def set(self, value: Any) -> None:
        self.holder[self.name] = value


def places(env: gymnasium.Env, layers: Collection[str] | None = None) -> dict[str, Place]:
    """By a key such as `NormalizeObservation/obs_rms/mean`. `layers` names those to look in."""
    named = named_layers(env)
    seen = {id(env), *map(id, named.values())}

    def walk(prefix: str, holder: dict[str, Any]) -> Iterator[tuple[str, Place]]:
        for name, value in holder.items():
            if not isinstance(name, str) or (name == "env" and "/" not in prefix):
                continue
            yield (key := f"{prefix}/{name}"), Place(holder, name)
            inner = value if isinstance(value, dict) else getattr(value, "__dict__", None)
            is_data = isinstance(inner, dict) and len(inner) <= _MOST_ATTRIBUTES
            is_code = isinstance(value, type | types.ModuleType | types.FunctionType)
            if is_data and not is_code and key.count("/") < _DEPTH and id(value) not in seen:
                seen.add(id(value))
                yield from walk(key, inner)  # type: ignore[arg-type]

    wanted = (name for name in named if layers is None or name in layers)
    return {key: place for name in wanted for key, place in walk(name, vars(named[name]))}


def layer_of(key: str) -> str:
    return key.partition("/")[0]


def numbers(env: gymnasium.Env, layers: Collection[str] | None = None) -> dict[str, Any]:
    """Copies of its numbers and arrays, and of each None, which may become one."""
    found = places(env, layers).items()
    return {key: copy.copy(place.value) for key, place in found if _is_numeric(place.value)}


def changed(before: Mapping[str, Any], after: Mapping[str, Any]) -> dict[str, Any]:
    """Those of the numbers `after` that are new or differ."""

    def is_same(a: Any, b: Any) -> bool:
        return a is b if a is None or b is None else np.array_equal(a, b, equal_nan=True)

    return {key: x for key, x in after.items() if key not in before or not is_same(before[key], x)}


def put_back(env: gymnasium.Env, values: Mapping[str, Any]) -> None:
    """Writes what `numbers` gave, wherever this environment has that place."""
    for key, place in places(env).items():
        if key in values and _is_numeric(place.value):
            place.set(copy.copy(values[key]))


def restore(env: gymnasium.Env, stored: Mapping[str, np.ndarray]) -> None:
    """Writes arrays that were read from another copy, or from a file."""
    own = places(env, {*map(layer_of, stored)})
    for key, array in stored.items():
        if (place := own.get(key)) is None or not _is_numeric(place.value):
            continue  # It comes into being during an episode.
        if isinstance(place.value, np.ndarray) and place.value.size not in (0, 1, array.size):
            shapes = f"{place.value.shape} here, and {array.shape} in the agent's statistics"
            raise InputError(f"{key} has the shape {shapes}")
        is_array = array.ndim or isinstance(place.value, np.ndarray)
        place.set(array.copy() if is_array else array.item())


def generators(env: gymnasium.Env) -> list[Place]:
    """Those that it holds, and those of the modules that its layers' steps are written in."""
    steps = (type(layer).step for layer in named_layers(env).values())
    modules = (getattr(step, "__globals__", {}) for step in steps)
    found = [*places(env).values(), *(Place(x, name) for x in modules for name in x)]
    return [place for place in found if type(place.value) in _GENERATORS]


def seed_generator(place: Place, seed: int) -> None:
    """Puts a new generator of the same kind there."""
    kind = type(place.value)
    place.set(np.random.default_rng(seed) if kind is np.random.Generator else kind(seed))


def own_generators(env: gymnasium.Env) -> list[Place]:
    """Those among its layers' attributes, but for Gymnasium's, which `reset` seeds."""
    return [
        Place(vars(layer), name)
        for layer in named_layers(env).values()
        for name, value in vars(layer).items()
        if type(value) in _GENERATORS and name != "_np_random"
    ]


def seed_own_generators(env: gymnasium.Env, seed: int) -> None:
    """One that `__init__` seeded with a constant would give every copy the same episodes."""
    for number, place in enumerate(own_generators(env)):
        seed_generator(place, np.random.SeedSequence([seed, number]).generate_state(1).item())


def _is_numeric(value: Any) -> bool:
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype.kind in "biuf" and value.size <= _MOST_NUMBERS
    return (
        value is None or type(value) in (bool, float) or (type(value) is int and abs(value) < 2**63)
    )
