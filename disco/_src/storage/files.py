"""Writing a file whole or not at all, and reading one without trusting it."""

import codecs
import contextlib
import json
import os
import uuid
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

import pydantic

from disco._src.core.errors import InputError

MAX_RECORDS_BYTES = 2**29
MAX_SETTINGS_BYTES = 2**20

Model = TypeVar("Model", bound=pydantic.BaseModel)


@contextlib.contextmanager
def naming_errors(path: Path) -> Iterator[None]:
    """A failed write, on a full disk for one, does not say which file it was to."""
    try:
        yield
    except OSError as error:
        raise OSError(error.errno, error.strerror or str(error), str(path)) from error


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` only once it is complete."""
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex}.partial")
    try:
        with naming_errors(path), partial.open("xb") as file:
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


def encoding_of(start: bytes) -> str:
    """As any editor saves text: UTF-8 with or without a mark, or UTF-16 with one."""
    return "utf-16" if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"


def read_text(path: Path, max_bytes: int = MAX_SETTINGS_BYTES) -> str:
    with path.open("rb") as file:
        too_large = os.fstat(file.fileno()).st_size > max_bytes
        content = b"" if too_large else file.read(max_bytes + 1)  # A pipe has no size.
    if too_large or len(content) > max_bytes:
        raise InputError(f"{path} is larger than the limit of {max_bytes >> 20} MiB")
    try:
        return content.decode(encoding_of(content))
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text; save it as UTF-8") from error


def parse_json(text: str, source: object) -> Any:
    """`source` names the text in errors."""

    def refuse_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        values: dict[str, Any] = {}
        for key, value in pairs:
            if key in values and values[key] != value:
                raise InputError(f"{source} gives {key!r} twice, with different values")
            values[key] = value
        return values

    try:
        return json.loads(text, object_pairs_hook=refuse_repeats)
    except InputError:
        raise
    except (ValueError, RecursionError) as error:
        raise InputError(f"{source} is not valid JSON: {parsing_fault(error)}") from error


def parsing_fault(error: Exception) -> str:
    """Without Python's advice to raise its limit on an integer's digits."""
    return str(error).partition("; use sys.")[0]


def without_version(value: Any, newest: int, source: object) -> dict[str, Any]:
    """Checks a JSON object's format version. One that somebody typed may have none."""
    if not isinstance(value, dict):
        raise InputError(f"{source} should hold one JSON object")
    check_version(value.pop("format_version", 1), newest, source)
    return value


def read_object(path: Path, newest: int, max_bytes: int = MAX_SETTINGS_BYTES) -> dict[str, Any]:
    return without_version(parse_json(read_text(path, max_bytes), path), newest, path)


def validated(shape: type[Model], value: Any, source: object, fault: str = "is damaged") -> Model:
    """`value` as a `shape`, or an error that names the first field that does not fit."""
    try:
        return shape.model_validate(value)
    except pydantic.ValidationError as error:
        problem = error.errors()[0]
    field = ".".join(map(str, problem["loc"]))
    raise InputError(f"{source} {fault}: {field}: {problem['msg']}")


def check_version(found: Any, newest: int, path: object) -> None:
    if type(found) is not int or found < 1:
        raise InputError(f"{path} is damaged: its format version is {found!r}")
    if found > newest:
        raise InputError(
            f"{path} is from a newer version of disco: its format is {found}, "
            f"and this version reads up to {newest}"
        )


def read_list(path: Path, newest: int, key: str, item: type[Model]) -> list[Model]:
    """The items under `key` of what `write_list` wrote. A file that is not there has none."""
    if not path.exists():
        return []
    fields: Any = {key: (list[item], ...)}  # type: ignore[valid-type]
    content = read_object(path, newest, MAX_RECORDS_BYTES)
    return getattr(validated(pydantic.create_model("File", **fields), content, path), key)


def write_list(path: Path, version: int, key: str, items: Iterable[pydantic.BaseModel]) -> None:
    write_json(path, {"format_version": version, key: [item.model_dump() for item in items]})
