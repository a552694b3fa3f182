"""Remembers between commands what tracing found, so that a command need not trace it again.

Only tracing shows all that a user's code does. So nothing is stored or reused in a process that
has loaded any: a script, a notebook, an environment, a rule, or a config outside `configs/`.
Without such code, a trace follows from its recipe, JAX's settings, the devices and the files that
were imported. An entry lists those files, and is void once one of them changes.
"""

import contextlib
import functools
import gzip
import json
import os
import re
import sys
import sysconfig
import zlib
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, TypeAlias, TypeVar

import jax

from disco._src.core.fingerprint import fingerprint, is_users_file
from disco._src.runtime import host
from disco._src.runtime.caching import codec
from disco._src.runtime.importing import STARTED
from disco._src.runtime.limits import device_memory
from disco._src.runtime.threads import num_cores

Value = TypeVar("Value")
Recipe: TypeAlias = str | None  # A digest. With None, nothing is remembered.

_SOURCE = Path(__file__).parents[2]
_BESIDE = tuple(f"{_SOURCE.parents[1] / name}{os.sep}" for name in ("configs", "experiments"))
_SCRIPT = os.path.join(sysconfig.get_path("scripts"), "disco")
# A researcher's edit may have traced code read a variable or a file, which no entry would list.
_TRACED = re.compile(r"\b(agents|configs|envs|lifetimes|maths|meta(?!.run)|networks|rules)\b")
_READS = re.compile(
    rb"\b(environ\b|getenv|argv|FLAGS|genfromtxt|fromfile|time\.time\()|(np|json|yaml)\.\w*load"
    rb"|(?<!\.)(?<!def )\bopen\(|(?<!files)\.read_(bytes|csv|text)\("
)
_CLOCK_ERROR = 2.0  # Seconds. Some file systems round their times so far.


def is_on() -> bool:
    """Whether there is a cache, and this process has run only disco's and its libraries' code."""
    main = getattr(sys.modules["__main__"], "__file__", None) or ""
    if host.cache() is None or not main.startswith((*_BESIDE, _SCRIPT, str(_SOURCE.parent))):
        return False
    return all(file == main or file.startswith(_BESIDE) for file in _outside_files())


def recipe_of(*objects: Any) -> Recipe:
    """Give it every object that a trace reads."""
    return fingerprint(*objects) if is_on() else None


def remembered(recipe: Recipe, name: str, compute: Callable[[], Value]) -> Value:
    """`compute()`, or what it gave an earlier command. `name` tells those of one recipe apart.

    A value that `codec` cannot write is computed each time.
    """
    if recipe is None or not is_on():
        return compute()
    path = _path(recipe, name)
    # A damaged entry fails its checksum, and one that names a class that is not loaded is no use.
    with contextlib.suppress(OSError, EOFError, ValueError, zlib.error, codec.CodecError):
        entry = json.loads(gzip.decompress(path.read_bytes()))
        if _stamps(entry["files"]) == entry["files"]:
            return codec.decode(entry["value"])
    value = compute()
    files = _imported_files()
    stamps = _stamps([*files, *(x for x in sys.path if x.endswith("-packages"))])
    # A file that has changed since it may have been imported is not the code that ran.
    is_settled = max(stamps.values()) < STARTED - _CLOCK_ERROR
    if is_settled and is_on() and not any(map(reads_inputs, files)):
        with contextlib.suppress(OSError, codec.CodecError):
            text = json.dumps({"files": stamps, "value": codec.encode(value)})
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(gzip.compress(text.encode(), compresslevel=1))
    return value


def remembered_shapes(recipe: Recipe, name: str, function: Callable[[], Any]) -> Any:
    """`jax.eval_shape(function)`, without shardings."""

    def flat_shapes() -> Any:
        leaves, structure = jax.tree.flatten(jax.eval_shape(function))
        return structure, [x.update(sharding=None) for x in leaves]

    return jax.tree.unflatten(*remembered(recipe, name, flat_shapes))


@functools.cache
def reads_inputs(file: str) -> bool:
    """Whether it is code of disco's that is traced, and seems to read from outside the program."""
    is_ours = file.startswith((str(_SOURCE.parent), *_BESIDE))
    is_traced = is_ours and _TRACED.search(file.removeprefix(str(_SOURCE.parents[1])))
    return bool(is_traced and _READS.search(Path(file).read_bytes()))


def _path(recipe: str, name: str) -> Path:
    process = sys.executable, sys.path, str(_SOURCE), sorted(_outside_files()), num_cores()
    devices = [x.device_kind for x in jax.devices()], jax.process_count(), jax.default_backend()
    options = str(sorted(jax.config.values.items()))
    key = fingerprint(recipe, name, process, devices, device_memory(), options)
    return Path(str(host.cache()), "traced", f"{key}.json.gz")


def _imported_files() -> list[str]:
    # A lazy module would load if it were asked for an attribute.
    files = (getattr(x, "__dict__", {}).get("__file__") for x in sys.modules.copy().values())
    return [file for file in files if isinstance(file, str)]


def _outside_files() -> list[str]:
    return list(filter(is_users_file, _imported_files()))


def _stamps(files: Iterable[str]) -> dict[str, float]:
    return {file: _changed(file) for file in files}


@functools.cache
def _changed(file: str) -> float:
    """When it last changed, whatever time a copy or an archive gave it. 0 if it is gone."""
    try:
        status = os.stat(file)
    except OSError:
        return 0.0
    return max(status.st_mtime, status.st_ctime)
