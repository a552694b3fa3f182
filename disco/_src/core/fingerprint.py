"""A digest of Python objects by what they do and hold, and not by their names or addresses."""

import contextlib
import dis
import enum
import functools
import hashlib
import inspect
import itertools
import os
import random
import re
import site
import sys
import sysconfig
import time
import types
from collections import ChainMap, deque
from collections.abc import Collection, Iterator, Mapping, MutableMapping, Set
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
_FOLDERS = tuple(folder + os.sep for folder in _INSTALLED)
_PLAIN = (type(None), bool, int, float, complex, str, bytes, range, slice, np.dtype)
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
_HANDLES |= {"tensorboard", "tensorboardX", "wandb"}
# Names and modes in a function that show whether the files that it names are inputs or logs.
_READS = re.compile(r"open|read|load|genfromtxt|fromfile")
_WRITES = re.compile(r"(write|save|dump).*|to_(csv|json|parquet|pickle)")
_WRITE_MODES = re.compile(r"[wax][bt+]*")
_LOADS = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS")
_DEEPEST = 60
_MOST_ENTRIES = 64  # Of a dictionary whose entries count as variables.
_RECENT = 7 * 86_400  # Seconds.


class _Variable(NamedTuple):
    """A global, a closure's cell or a class's attribute."""

    name: str
    value: Any


def fingerprint(*objects: Any, without: Collection[str] = ()) -> str:
    """The same in every process, for objects that act alike.

    The user's functions and classes count by their bytecode, their closures, and the globals and
    files that they name and read. So comments and line numbers do not matter. An installed
    library's count by name.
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
    return is_users_file(file)


def is_users_file(file: str) -> bool:
    return not file.startswith(_FOLDERS)


class _Walk:
    def __init__(self, without: Collection[str]):
        self.digest = hashlib.sha256()
        self.variables: list[_Variable] = []
        self.met_users_code = False
        self._without = without
        self._numbers = itertools.count()
        # Each with its number. Holding the object keeps its id from going to another.
        self._seen: MutableMapping[int, tuple[int, Any]] = {}

    def add(self, x: Any, depth: int = 0) -> None:
        if isinstance(x, enum.Enum):
            self.add(repr(x))
            self.add(type(x), depth + 1)
        elif isinstance(x, _PLAIN):
            text = hex(x) if type(x) is int else repr(x)
            self.digest.update(f"{text};".encode(errors="backslashreplace"))
        elif isinstance(x, np.ndarray | np.generic | jax.Array):
            self._add_array(x, depth)
        elif isinstance(x, _Variable):
            if x.name not in self._without:
                self._add_variable(x, depth)
        elif id(x) in self._seen:
            self.add(f"seen {self._seen[id(x)][0]}")
        elif depth < _DEEPEST:
            if not isinstance(x, tuple | frozenset):  # Python shares equal ones as it likes.
                self._seen[id(x)] = next(self._numbers), x
            if inspect.isfunction(x) or inspect.isclass(x):
                self.met_users_code |= is_users(x)
            self.add("(")
            # An object that cannot be read counts by as much as was.
            with contextlib.suppress(AttributeError, TypeError, ValueError, RuntimeError, OSError):
                for part in self._members(x, depth) if isinstance(x, Set) else _parts(x):
                    self.add(part, depth + 1)
            self.add(")")

    def _add_variable(self, variable: _Variable, depth: int) -> None:
        """A small dictionary's entries count apart, as one may be an input and another a count."""
        name, value = variable
        if type(value) is dict and len(value) <= _MOST_ENTRIES and {*map(type, value)} == {str}:
            self.variables.append(_Variable(name, list(value)))
            self.add([(key, _Variable(f"{name}[{key}]", x)) for key, x in value.items()], depth)
        else:
            self.variables.append(variable)
            self.add(unstamped(value), depth)

    def _members(self, unordered: Set[Any], depth: int) -> list[str]:
        """A digest of each, since their order changes with the process."""
        digests = []
        for member in unordered:
            walk = _Walk(self._without)
            walk._seen = ChainMap({}, self._seen)
            walk.add(member, depth + 1)
            digests.append(walk.digest.hexdigest())
        return sorted(digests)

    def _add_array(self, x: Any, depth: int) -> None:
        self.add(f"{x.dtype}{x.shape}")
        if isinstance(x, jax.core.Tracer):
            return
        if isinstance(x, jax.Array) and jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key):
            x = jax.random.key_data(x)
        if x.dtype.hasobject:
            self.add(x.tolist(), depth + 1)
        else:
            self.digest.update(np.ravel(np.asarray(x)).view(np.uint8).data)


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
    elif x is os.environ or isinstance(x, _RANDOM) or _library(type(x)) in _HANDLES:
        yield type(x).__name__
    elif names := _HOLDERS.get(type(x)):
        yield from (getattr(x, name) for name in names)
    else:
        yield type(x)
        yield from _contents(x)


def _library(code: Any) -> str:
    """Without the module, which a later version may rename."""
    return str(code.__module__).partition(".")[0]


def _contents(x: Any) -> Iterator[Any]:
    if isinstance(x, Mapping):
        yield from x.items()
    elif isinstance(x, list | tuple | deque | bytearray | pydantic.BaseModel):
        yield from x
    elif wrapped := inspect.getattr_static(x, "__wrapped__", None):  # As by `jit` or `cache`.
        yield wrapped
    elif hasattr(type(x), "__array__") and not is_users(type(x)):  # As a data frame.
        if _library(type(x)) == "torch":
            x = x.detach().cpu()
            x = x.float() if "bfloat" in str(x.dtype) else x
        yield np.asarray(x), [np.asarray(labels) for labels in getattr(x, "axes", ())]
    elif (state := object.__getstate__(x)) is not None:
        yield state
    elif "0x" not in (text := repr(x)):  # As a date or a regular expression, which C holds.
        yield text


def _instructions(code: types.CodeType) -> Iterator[Any]:
    yield code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    for x in dis.get_instructions(code):
        if x.opname not in ("NOP", "EXTENDED_ARG"):
            yield x.opname
            yield code.co_consts[x.arg or 0] if x.opcode in dis.hasconst else x.argval


def _function_parts(function: types.FunctionType) -> Iterator[Any]:
    """A library's function counts by its name and its closure, as optax's schedules need."""
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # It is not yet assigned.
            yield _Variable(name, cell.cell_contents)
    if not is_users(function):
        yield _library(function), function.__qualname__
        return
    yield function.__code__, function.__defaults__, function.__kwdefaults__, vars(function)
    names = dict.fromkeys(_names(function.__code__))
    # A module that a function imports itself is in none of its globals.
    imported = {name: sys.modules[name] for name in names if name in sys.modules}
    own = {name: x for name, x in imported.items() if is_users(x)}
    scope = function.__globals__
    scope = {name: scope[name] for name in _global_names(function.__code__) if name in scope}
    read = list(_read(own | scope, names, set()))
    folder = os.path.dirname(function.__code__.co_filename)
    yield from (_Variable(name, _within(folder, value)) for name, value in read)
    texts = list(_texts(function.__code__))
    given = [*texts, *(variable.value for variable in read)]
    if _only_reads(names, texts):
        yield from map(_content, [*given, *(function.__defaults__ or ())])
    if names.keys() & {"environ", "getenv"}:
        yield [os.environ.get(x) for x in given if isinstance(x, str) and x.isidentifier()]


def _only_reads(names: Collection[str], texts: Collection[str]) -> bool:
    writes = any(map(_WRITES.fullmatch, names))
    writes |= "open" in names and any(map(_WRITE_MODES.fullmatch, texts))
    return any(map(_READS.match, names)) and not writes


def _within(folder: str, x: Any) -> Any:
    """A path beside the code counts from there, so that a project can be moved."""
    is_path = isinstance(x, str | Path) and os.path.isabs(folder) and os.path.isabs(x)
    return os.path.relpath(x, folder) if is_path and Path(x).is_relative_to(folder) else x


def unstamped(x: Any) -> Any:
    """Without what names a run and no input: the time of its start, or its temporary folder."""
    if isinstance(x, float) and 0 <= time.time() - x < _RECENT:
        return "now"
    if isinstance(x, str | Path):
        today = time.strftime("%Y[-_/.]?%m[-_/.]?%d")
        return re.sub(rf"{today}\D?\d\d[\d:._-]+|\btmp\w{{8}}\b", "*", str(x))
    return x


def _content(name: Any) -> str | None:
    """A digest of the file of that name, if there is one."""
    if not (isinstance(name, str | os.PathLike) and os.path.isfile(name)):
        return None
    with open(name, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _read(
    scope: Mapping[str, Any], names: Mapping[str, None], seen: set[str]
) -> Iterator[_Variable]:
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


def _global_names(code: types.CodeType) -> Iterator[str]:
    """`_names` without those of attributes."""
    yield from (x.argval for x in dis.get_instructions(code) if x.opname in _LOADS)
    for inner in filter(inspect.iscode, code.co_consts):
        yield from _global_names(inner)


def _texts(code: types.CodeType) -> Iterator[str]:
    for constant in code.co_consts:
        if isinstance(constant, str):
            yield constant
        elif inspect.iscode(constant):
            yield from _texts(constant)


def _class_parts(kind: type) -> Iterator[Any]:
    if not is_users(kind):
        yield _library(kind), kind.__qualname__
        return
    yield kind.__bases__
    if issubclass(kind, pydantic.BaseModel):
        yield {name: field.default for name, field in kind.model_fields.items()}
    for name, member in sorted(vars(kind).items()):
        is_bookkeeping = name.startswith(("__", "_abc_")) and not inspect.isfunction(member)
        if not is_bookkeeping:
            yield name, _Variable(name, member)
