"""A digest of Python objects by what they do and hold, and not by their names or addresses."""

import contextlib
import dis
import enum
import functools
import hashlib
import inspect
import os
import random
import site
import sys
import sysconfig
import types
from collections import deque
from collections.abc import Collection, Iterator, Mapping, Set
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import pydantic

_INSTALLED = (
    *(sysconfig.get_path(kind) for kind in ("stdlib", "platstdlib", "purelib", "platlib")),
    *site.getsitepackages(),
    site.getusersitepackages(),
    str(Path(__file__).parents[2]),
)
_PLAIN = (type(None), bool, int, float, complex, str, bytes, range, slice, enum.Enum, np.dtype)
# Their state differs in each process, unless they are seeded.
_RANDOM = (random.Random, np.random.Generator, np.random.RandomState, np.random.BitGenerator)
_HOLDERS = {
    types.MethodType: ("__func__", "__self__"),
    functools.partial: ("func", "args", "keywords"),
    functools.partialmethod: ("func", "args", "keywords"),
    functools.cached_property: ("func",),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    property: ("fget",),
}
# Libraries whose objects are handles to the process, with state that says nothing of a result.
_HANDLES = {"logging", "threading", "asyncio", "concurrent", "multiprocessing", "subprocess"}
_HANDLES |= {"_io", "tempfile", "socket", "weakref", "typing", "tqdm", "pygame", "matplotlib"}
_DEEPEST = 60


class _Variable(NamedTuple):
    """A global, a closure's cell or a class's attribute."""

    name: str
    value: Any


def fingerprint(*objects: Any, without: Collection[str] = ()) -> str:
    """The same in every process, for objects that act alike.

    The user's functions and classes count by their bytecode, their closures and the globals that
    they read, so comments and line numbers do not matter. An installed library's count by name.
    `without` names `variables` to leave out.
    """
    walk = _Walk(without)
    walk.add(objects)
    return walk.digest.hexdigest()[:16]


def variables(*objects: Any) -> dict[str, str]:
    """By name, the fingerprint of each piece of data that the code of `objects` can reach."""
    walk = _Walk(())
    walk.add(objects)
    return {name: fingerprint(x) for name, x in walk.variables if not _is_code(x)}


def reaches_users_code(*objects: Any) -> bool:
    walk = _Walk(())
    walk.add(objects)
    return walk.met_users_code


def _is_code(x: Any) -> bool:
    return callable(x) or inspect.ismodule(x) or type(x) in _HOLDERS


def is_users(code: Any) -> bool:
    """Whether a class, function or module is neither disco's nor an installed library's."""
    module = code if inspect.ismodule(code) else sys.modules.get(code.__module__ or "")
    if module is None or module.__name__ == "__main__":
        return True
    file = vars(module).get("__file__")
    if file is None:
        return module.__spec__ is None and "." not in module.__name__
    return not file.startswith(tuple(folder + os.sep for folder in _INSTALLED))


class _Walk:
    def __init__(self, without: Collection[str]):
        self.digest = hashlib.sha256()
        self.variables: list[_Variable] = []
        self.met_users_code = False
        self._without = without
        # Each with its number. Holding the object keeps its id from going to another.
        self._seen: dict[int, tuple[int, Any]] = {}

    def add(self, x: Any, depth: int = 0) -> None:
        if isinstance(x, _PLAIN):
            text = hex(x) if type(x) is int else repr(x)
            self.digest.update(f"{text};".encode(errors="backslashreplace"))
        elif isinstance(x, np.ndarray | np.generic | jax.Array):
            self._add_array(x, depth)
        elif isinstance(x, _Variable):
            if x.name not in self._without:
                self.variables.append(x)
                self.add(x.value, depth)
        elif id(x) in self._seen:
            self.add(f"seen {self._seen[id(x)][0]}")
        elif depth < _DEEPEST:
            if not isinstance(x, tuple | frozenset):  # Python shares equal ones as it likes.
                self._seen[id(x)] = len(self._seen), x
            if inspect.isfunction(x) or inspect.isclass(x):
                self.met_users_code |= is_users(x)
            self.add("(")
            for part in _parts(x):
                self.add(part, depth + 1)
            self.add(")")

    def _add_array(self, x: Any, depth: int) -> None:
        self.add(f"{x.dtype}{x.shape}")
        if isinstance(x, jax.core.Tracer):
            return
        if isinstance(x, jax.Array) and jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key):
            x = jax.random.key_data(x)
        if x.dtype == object:
            self.add(x.tolist(), depth + 1)
        else:
            self.digest.update(np.ravel(np.asarray(x)).view(np.uint8))


def _parts(x: Any) -> Iterator[Any]:
    """All that decides what `x` does."""
    if inspect.iscode(x):
        yield from _instructions(x)
    elif inspect.isfunction(x):
        yield from _function_parts(x)
    elif inspect.isclass(x):
        yield from _class_parts(x)
    elif inspect.ismodule(x) or inspect.isbuiltin(x) or isinstance(x, np.ufunc):
        yield x.__name__
    elif isinstance(x, os.PathLike):
        yield os.fspath(x)
    elif x is os.environ or isinstance(x, _RANDOM) or _library(x) in _HANDLES:
        yield type(x).__name__
    elif names := _HOLDERS.get(type(x)):
        yield from (getattr(x, name) for name in names)
    else:
        yield type(x)
        yield from _contents(x)


def _library(x: Any) -> str:
    return str(type(x).__module__).partition(".")[0]


def _contents(x: Any) -> Iterator[Any]:
    if isinstance(x, Mapping):
        yield from x.items()
    elif isinstance(x, Set):
        yield from sorted(map(fingerprint, x))  # Their order changes with the process.
    elif isinstance(x, list | tuple | deque | bytearray | pydantic.BaseModel):
        yield from x
    elif wrapped := inspect.getattr_static(x, "__wrapped__", None):  # As by `jit` or `cache`.
        yield wrapped
    elif hasattr(type(x), "__array__") and not is_users(type(x)):  # As a data frame.
        yield np.asarray(x.detach().cpu() if _library(x) == "torch" else x)
    elif (state := object.__getstate__(x)) is not None:
        yield state
    elif "0x" not in (text := repr(x)):  # As a date or a regular expression, which C holds.
        yield text


def _instructions(code: types.CodeType) -> Iterator[Any]:
    yield code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    for x in dis.get_instructions(code):
        if x.opname not in ("NOP", "EXTENDED_ARG"):
            yield x.opname
            yield x.argval


def _function_parts(function: types.FunctionType) -> Iterator[Any]:
    """A library's function counts by its name and its closure, as optax's schedules need."""
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # It is not yet assigned.
            yield _Variable(name, cell.cell_contents)
    if not is_users(function):
        yield function.__module__, function.__qualname__
        return
    yield function.__code__, function.__defaults__, function.__kwdefaults__, vars(function)
    names = dict.fromkeys(_names(function.__code__))
    # A module that a function imports itself is in none of its globals.
    imported = {name: sys.modules[name] for name in names if name in sys.modules}
    own = {name: x for name, x in imported.items() if is_users(x)}
    yield from _read(own | function.__globals__, names, set())
    if names.keys() & {"environ", "getenv"}:
        yield [os.environ.get(x) for x in _texts(function.__code__) if x.isidentifier()]


def _read(scope: Mapping[str, Any], names: Mapping[str, None], seen: set[str]) -> Iterator[Any]:
    """What `names` stand for in `scope`, and in the user's modules among those."""
    for name in names:
        if name not in scope or name.startswith("__"):
            continue
        value = scope[name]
        if not (inspect.ismodule(value) and is_users(value)):
            yield _Variable(name, value)
        elif value.__name__ not in seen:
            seen.add(value.__name__)
            yield from _read(vars(value), names, seen)


def _names(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in filter(inspect.iscode, code.co_consts):
        yield from _names(inner)


def _texts(code: types.CodeType) -> Iterator[str]:
    for constant in code.co_consts:
        if isinstance(constant, str):
            yield constant
        elif inspect.iscode(constant):
            yield from _texts(constant)


def _class_parts(kind: type) -> Iterator[Any]:
    if not is_users(kind):
        yield kind.__module__, kind.__qualname__
        return
    yield kind.__bases__
    if issubclass(kind, pydantic.BaseModel):
        yield {name: field.default for name, field in kind.model_fields.items()}
    for name, member in sorted(vars(kind).items()):
        is_bookkeeping = name.startswith(("__", "_abc_")) and not inspect.isfunction(member)
        if not is_bookkeeping:
            yield name, _Variable(name, member)
