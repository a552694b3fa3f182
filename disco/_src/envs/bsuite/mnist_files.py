"""Reads MNIST's training set from a folder of its original files."""

import functools
import gzip
import math
import struct
import zlib
from pathlib import Path
from typing import NamedTuple

import numpy as np
from jax.typing import ArrayLike

from disco._src.core.errors import InputError, describe
from disco._src.core.paths import user_path

SHAPE = 60_000, 28, 28
_IMAGES = "train-images-idx3-ubyte"
_LABELS = "train-labels-idx1-ubyte"
_UNSIGNED_BYTES = 8  # The type's code in an IDX header.


class Digits(NamedTuple):
    # [60000, 28, 28] int8. bsuite reads the bytes as signed, so bright pixels are negative.
    images: ArrayLike
    labels: ArrayLike  # [60000] uint8


def read_digits(folder: str) -> Digits:
    """All settings share one copy."""
    if not (path := user_path(folder).resolve()).is_dir():
        raise InputError(f"mnist={folder} is no folder; name the one that holds {_IMAGES}.gz")
    files = [_find(path, name) for name in (_IMAGES, _LABELS)]
    return _read_both(*files, tuple(file.stat().st_mtime_ns for file in files))


@functools.lru_cache(maxsize=1)
def _read_both(images: Path, labels: Path, times: tuple[int, ...]) -> Digits:
    """The files' `times` renew the cache."""
    digits = _read(labels, SHAPE[:1])
    if digits.max() > 9:
        raise InputError(f"{labels} holds the label {digits.max()}, which is no digit")
    return Digits(_read(images, SHAPE).view(np.int8), digits)


def _find(folder: Path, name: str) -> Path:
    for path in (folder / name, folder / f"{name}.gz"):
        if path.is_file():
            return path
    raise InputError(f"{folder} holds neither {name} nor {name}.gz")


def _read(path: Path, shape: tuple[int, ...]) -> np.ndarray:
    """uint8 in this `shape`, from an IDX file."""
    header = struct.pack(f">HBB{len(shape)}I", 0, _UNSIGNED_BYTES, len(shape), *shape)
    size = len(header) + math.prod(shape)
    try:
        with gzip.GzipFile(path) if path.suffix == ".gz" else path.open("rb") as file:
            content = file.read(size + 1)
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"cannot read {path}: {describe(error)}") from error
    if len(content) != size or not content.startswith(header):
        raise InputError(f"{path} is not MNIST's file of that name, with {SHAPE[0]:,} digits")
    return np.frombuffer(content, np.uint8, offset=len(header)).reshape(shape)
