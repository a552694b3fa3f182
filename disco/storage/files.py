"""Writing a file whole or not at all, and reading arrays without trusting them."""

import contextlib
import json
import math
import os
import uuid
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from disco.errors import InputError

MAX_ARCHIVE_BYTES = 2**29


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` only once it is complete."""
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex}.partial")
    try:
        with partial.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def to_json(value: Any, indent: int | None = None) -> str:
    """Strict JSON: NaN and infinities become null."""
    plain = json.loads(json.dumps(value), parse_constant=lambda _: None)
    return json.dumps(plain, indent=indent)


def write_json(path: Path, value: Any) -> None:
    with replacing(path) as file:
        file.write((to_json(value, indent=2) + "\n").encode())


def check_version(found: Any, newest: int, path: Path) -> None:
    if type(found) is not int or found < 1:
        raise InputError(f"{path} is damaged: its format version is {found!r}")
    if found > newest:
        raise InputError(
            f"{path} is from a newer version of disco: its format is {found}, "
            f"and this version reads up to {newest}"
        )


def read_arrays(path: Path) -> dict[str, np.ndarray]:
    """The arrays of an .npz file. Sizes are checked before any is read, and pickles refused."""
    with path.open("rb") as file:
        magic = file.read(2)
    if not b"PK".startswith(magic):
        raise InputError(f"{path} is another kind of file: it is not an .npz archive")
    try:
        with zipfile.ZipFile(path) as archive:
            members = archive.infolist()
            if (size := sum(member.file_size for member in members)) > MAX_ARCHIVE_BYTES:
                raise InputError(
                    f"{path} unpacks to {size >> 20} MiB, and the limit is "
                    f"{MAX_ARCHIVE_BYTES >> 20} MiB"
                )
            return {
                member.filename.removesuffix(".npy"): _read_array(path, archive, member)
                for member in members
            }
    except InputError:
        raise
    except (zipfile.BadZipFile, zlib.error, EOFError, ValueError, RuntimeError, OSError) as error:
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
