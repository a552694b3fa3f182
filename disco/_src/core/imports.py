"""Finds a user's own code by import path: `package.module:Name` or `path/to/file.py:Name`."""

import contextlib
import functools
import hashlib
import importlib
import inspect
import re
import shlex
import sys
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from types import ModuleType
from typing import Annotated, Any, TypeAlias, TypeVar

import pydantic

from disco._src.core.errors import InputError, describe, unknown_name
from disco._src.core.fingerprint import fingerprint
from disco._src.core.paths import user_path

Trust: TypeAlias = bool | str | Iterable[str]  # All code, none, or these import paths.
Base = TypeVar("Base")

_FILE_MODULE = "_disco_user_"
# Objects that no import finds, such as lambdas, by the names that `name_of` gave them.
_UNIMPORTABLE: dict[str, Any] = {}


def is_import_path(name: str) -> bool:
    source, _, attribute = name.rpartition(":")
    return bool(source) and attribute.isidentifier()


@functools.cache
def _run_file(path: Path, source: bytes) -> ModuleType:
    # The path is in the name, so that a file called `random.py` shadows nothing.
    name = f"{_FILE_MODULE}{hashlib.sha256(bytes(path)).hexdigest()[:12]}"
    module = sys.modules[name] = ModuleType(name)
    module.__file__ = str(path)
    exec(compile(source, path, "exec"), module.__dict__)
    return module


def import_extra(module: str, extra: str, needed_by: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise InputError(
            f"{needed_by} need an extra ({describe(error)}). In disco's clone, "
            f"run: {shlex.quote(sys.executable)} -m pip install '.[{extra}]'"
        ) from error


def import_object(import_path: str) -> Any:
    """The object that `import_path` names. This runs the user's module."""
    if import_path in _UNIMPORTABLE:
        return _UNIMPORTABLE[import_path]
    source, _, attribute = import_path.rpartition(":")
    if source == "unimportable":
        raise InputError(
            f"{import_path} was a lambda or a local definition of the process that stored it; "
            "define it at the top level of a file, so that other processes can import it"
        )
    try:
        if source.endswith(".py"):
            path = user_path(source).resolve()
            module = _run_file(path, path.read_bytes())
        else:
            module = importlib.import_module(source)
    except Exception as error:
        raise InputError(f"cannot import {source}: {describe(error)}") from error
    if not hasattr(module, attribute):
        public = [name for name in vars(module) if not name.startswith("_")]
        raise InputError(f"{source}: {unknown_name('name', attribute, public)}")
    return getattr(module, attribute)


def import_subclass(import_path: str, base: type[Base]) -> type[Base]:
    """The class that `import_path` names, if it is one of `base`, which disco exports."""
    found = import_object(import_path)
    if not (isinstance(found, type) and issubclass(found, base)):
        raise InputError(f"{import_path} is not a subclass of disco.{base.__name__}")
    if missing := getattr(found, "__abstractmethods__", ()):
        raise InputError(f"{import_path} must define {', '.join(sorted(missing))}")
    return found


@contextlib.contextmanager
def blaming(code: str) -> Iterator[None]:
    """Turns whatever a user's `code` raises while it is traced into one line that names it."""
    try:
        yield
    except Exception as error:
        raise InputError(f"{code} failed: {describe(error)}") from error


def name_of(code: Any) -> str:
    """An import path for a live class or function, so that settings and files hold only text.

    A notebook's class is `__main__:Name`, as for pickle. What no import can find gets a name that
    follows from its code, and that only this process can resolve.
    """
    module, name = inspect.getmodule(code), getattr(code, "__name__", type(code).__name__)
    if module is not None and getattr(module, name, None) is code:
        if module.__name__.startswith(_FILE_MODULE):
            return f"{module.__file__}:{name}"
        package = module.__name__.partition(".")[0]  # So optax:lion, and not its private module.
        exported = getattr(sys.modules.get(package), name, None) is code
        return f"{package if exported else module.__name__}:{name}"
    path = f"unimportable:{re.sub(r'[^0-9A-Za-z_]', '', name)}_{fingerprint(code)[:8]}"
    _UNIMPORTABLE[path] = code
    return path


def _as_import_path(code: Any) -> str:
    if callable(code):
        return name_of(code)
    if not (isinstance(code, str) and is_import_path(code.strip())):
        raise ValueError("should be an import path, as in my_file.py:Name")
    return code.strip()


# A setting that names code. Checking it imports nothing, since it may come from a stored file.
ImportPath = Annotated[str, pydantic.BeforeValidator(_as_import_path)]


def check_trusted(import_paths: Iterable[str], allow_import: Trust) -> None:
    """Refuses the code that a stored file names, unless `allow_import` is true or lists it."""
    if allow_import is True:
        return
    allowed = {allow_import} if isinstance(allow_import, str) else set(allow_import or ())
    for path in import_paths:
        if is_import_path(path) and path not in allowed:
            raise InputError(f"it needs the code {path!r}; if you trust that, pass --allow_import")


def file_digests(names: Collection[str]) -> dict[str, str]:
    """A hash of each file that one of `names`, such as `file.py:Name`, takes its code from.

    What a notebook defines has no file, so its own bytecode stands in.
    """
    sources = (match[1] for name in names if (match := re.match(r"\s*(.+?\.py):\w", name)))
    paths = {source: user_path(source) for source in sources}
    texts = {source: path.read_bytes() for source, path in paths.items() if path.is_file()}
    for name in (name for name in names if re.fullmatch(r"__main__:\w+", name)):
        texts[name] = repr(_bytecode(import_object(name))).encode()
    return {source: hashlib.sha256(text).hexdigest()[:16] for source, text in texts.items()}


def _bytecode(x: Any) -> Any:
    """What a class or function does, without the line numbers and addresses that each run has."""
    if inspect.isclass(x):
        own = (vars(base) for base in x.__mro__ if base.__module__ == "__main__")
        return [(k, _bytecode(v)) for its in own for k, v in its.items() if k != "__firstlineno__"]
    if inspect.isfunction(x):
        return _bytecode(inspect.unwrap(x).__code__)
    if inspect.iscode(x):
        return x.co_code, x.co_names, [_bytecode(constant) for constant in x.co_consts]
    return x if isinstance(x, int | float | str) else None
