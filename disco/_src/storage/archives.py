"""NumPy archives with a JSON member `metadata`, as rules, agents and shards of traces are."""

import json
import math
import zipfile
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from disco._src.core.errors import InputError
from disco._src.core.trees import named_leaves
from disco._src.core.types import Tree
from disco._src.storage.files import check_version, replacing, to_json

MAX_ARCHIVE_BYTES = 2**29
_CONTENTS = {"disco.rule": "a rule", "disco.agent": "an agent", "disco.traces": "traces"}


def write(
    path: Path,
    format_name: str,
    version: int,
    metadata: Mapping[str, Any],
    arrays: Mapping[str, Any],
    compress: bool = False,
    limit: float | None = None,
) -> None:
    """Refuses what `read` would."""
    content = to_json({"format": format_name, "format_version": version, **metadata})
    text = np.array(content, "S" if compress else "U")  # "U" takes four bytes for a letter.
    _check_size(path, text.nbytes + sum(array.nbytes + 256 for array in arrays.values()), limit)
    with replacing(path) as file:
        save = np.savez_compressed if compress else np.savez
        save(file, metadata=text, allow_pickle=False, **arrays)


def read(
    path: Path, format_name: str, newest: int, limit: int | None = None
) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """The metadata, less its format and version, and the arrays."""
    arrays = read_arrays(path, limit)
    return take_metadata(path, arrays, format_name, newest), arrays


def read_versioned(
    path: Path, format_name: str, newest: int
) -> tuple[int, dict[str, Any], dict[str, np.ndarray]]:
    """The file's format version, and then what `read` gives."""
    arrays = read_arrays(path, None)
    version, metadata = _take_versioned(path, arrays, format_name, newest)
    return version, metadata, arrays


def take_metadata(
    path: Path, arrays: dict[str, np.ndarray], format_name: str, newest: int
) -> dict[str, Any]:
    return _take_versioned(path, arrays, format_name, newest)[1]


def _take_versioned(
    path: Path, arrays: dict[str, np.ndarray], format_name: str, newest: int
) -> tuple[int, dict[str, Any]]:
    try:
        metadata = json.loads(arrays.pop("metadata").item())
    except (KeyError, TypeError, ValueError, RecursionError):
        metadata = None
    found = metadata.pop("format", None) if isinstance(metadata, dict) else None
    if found != format_name:
        held, wanted = _CONTENTS.get(str(found), "arrays"), format_name.removeprefix("disco.")
        raise InputError(f"{path} is another kind of file: it holds {held}, but no {wanted}")
    version = metadata.pop("format_version", None)
    check_version(version, newest, path)
    return version, metadata


def fit_params(shapes: Tree, arrays: Mapping[str, Any], owner: str) -> Tree:
    """`arrays` as a tree like `shapes`, if they are exactly what that needs."""
    needed = named_leaves(shapes)
    for name in sorted(needed.keys() ^ arrays.keys()):
        raise InputError(f"the parameter {name!r} is {'missing' if name in needed else 'unknown'}")
    for name, like in needed.items():
        if (array := arrays[name]).shape != like.shape:
            needs = f"the {owner} needs {like.shape}"
            raise InputError(f"the parameter {name!r} has shape {array.shape}, and {needs}")
        if array.dtype.kind != "f" or not np.isfinite(array).all():
            raise InputError(f"the parameter {name!r} does not hold finite floats")
    leaves = [jnp.asarray(np.asarray(arrays[name], like.dtype)) for name, like in needed.items()]
    return jax.tree.unflatten(jax.tree.structure(shapes), leaves)


def _check_size(path: Path, size: int, limit: float | None) -> None:
    if size > (limit := limit or MAX_ARCHIVE_BYTES):
        raise InputError(
            f"{path} unpacks to {size >> 20} MiB, and the limit is {int(limit) >> 20} MiB"
        )


def read_arrays(
    path: Path, limit: int | None = None, only: Collection[str] | None = None
) -> dict[str, np.ndarray]:
    """The arrays of an .npz file. Sizes are checked before any is read, and pickles refused."""
    with path.open("rb") as file:
        magic = file.read(2)
    if not b"PK".startswith(magic):
        raise InputError(f"{path} is another kind of file: it is not an .npz archive")
    try:
        with zipfile.ZipFile(path) as archive:
            members = archive.infolist()
            _check_size(path, sum(member.file_size for member in members), limit)
            return {
                member.filename.removesuffix(".npy"): _read_array(path, archive, member)
                for member in members
                if only is None or member.filename.removesuffix(".npy") in only
            }
    except (InputError, MemoryError):
        raise
    except Exception as error:  # NumPy parses a header before its checksum is known: anything goes.
        raise InputError(f"{path} is cut short or damaged") from error


def _read_array(path: Path, archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> np.ndarray:
    if not member.filename.endswith(".npy"):
        raise InputError(f"{path} is another kind of file: it holds {member.filename!r}")
    with archive.open(member) as file:
        npy = np.lib.format
        old = npy.read_magic(file) == (1, 0)
        shape, _, dtype = (npy.read_array_header_1_0 if old else npy.read_array_header_2_0)(file)
        if dtype.hasobject:
            raise InputError(f"{path} holds pickled objects, which are never loaded")
        if math.prod(shape) * dtype.itemsize > member.file_size:
            raise EOFError
        file.seek(0)
        return npy.read_array(file, allow_pickle=False)
