"""Saves pages and exports, and replaces only what the same command wrote and nobody has edited.

A page ends with its own checksum. An export's folder has a manifest of its files' checksums,
and of the directories that they report on. Nothing is ever removed.
"""

import hashlib
import itertools
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import pydantic

from disco._src.core.errors import InputError
from disco._src.storage import files

MANIFEST = ".disco-export.json"
FORMAT_VERSION = 2
_SEAL = b"\n<!-- disco sha256 "
# The first of these that a page holds names its command. Users' text is escaped, so cannot.
_COMMANDS = {b"</script>": "view", b"<h2>Runs</h2>": "report", b"</html>": "analyze"}


class _Entry(pydantic.BaseModel):
    name: str
    sha256: str
    sources: list[str] = []  # Directories, from the export's folder.


class Export(NamedTuple):
    folder: Path
    contents: Mapping[str, bytes]  # By file name.
    sources: Sequence[Path]  # The directories that it reports on.


def folder_for(folder: Path, sources: Sequence[Path]) -> Path:
    """`folder`, or one inside it if an export there would replace that of other runs."""
    name = sources[0].resolve().name or "export"
    others = (folder / f"{name}_{number}" for number in itertools.count(2))
    tops = [source.resolve() for source in sources]

    def is_free(place: Path) -> bool:
        earlier = [(place / x).resolve() for entry in _entries(place) for x in entry.sources]
        return all(any(map(source.is_relative_to, tops)) for source in earlier)

    return next(filter(is_free, itertools.chain([folder, folder / name], others)))


def save(pages: Mapping[Path, bytes], export: Export | None = None) -> list[str]:
    """Writes the files, or none if one would replace a user's.

    Returns the names of the files that are left of an earlier export in that folder.
    """
    new = {path: _sealed(content) for path, content in pages.items()}
    exported = _exported(export.folder) if export else {}
    if export:
        new |= {export.folder / name: content for name, content in export.contents.items()}
    for path, content in new.items():
        if path.exists() and path not in exported:
            _check_replaceable(path, content)
    if export:
        # First, and with the old files too, so that an interrupted export is still recognised.
        _write_manifest(export, exported)
    for path, content in new.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        with files.replacing(path) as file:
            file.write(content)
    return sorted(path.name for path in exported.keys() - new.keys())


def _write_manifest(export: Export, earlier: Mapping[Path, bytes]) -> None:
    sources = [os.path.relpath(x.resolve(), export.folder.resolve()) for x in export.sources]
    named = [*((path.name, content) for path, content in earlier.items()), *export.contents.items()]
    entries = [_Entry(name=name, sha256=_checksum(x), sources=sources) for name, x in named]
    export.folder.mkdir(parents=True, exist_ok=True)
    files.write_list(export.folder / MANIFEST, FORMAT_VERSION, "files", entries)


def _entries(folder: Path) -> list[_Entry]:
    return files.read_list(folder / MANIFEST, FORMAT_VERSION, "files", _Entry)


def _check_replaceable(path: Path, new: bytes) -> None:
    old = path.read_bytes() if path.is_file() else b"neither a page nor empty"
    body, sealed, _ = old.rpartition(_SEAL)
    intact = bool(sealed) and _sealed(body) == old
    if old not in (b"", new) and not (intact and _command(old) == _command(new)):
        fault = f"is a page of the command {_command(old)}"
        fault = fault if intact else "exists and is not from a report, or has been edited"
        raise InputError(f"{path} {fault}; choose another place, or move it away")


def _exported(folder: Path) -> dict[Path, bytes]:
    """The files in `folder` that are as an export left them."""
    present = {path.name: path for path in folder.glob("*") if path.is_file()}
    listed = {(entry.name, entry.sha256) for entry in _entries(folder)}
    found = {present[name]: present[name].read_bytes() for name, _ in listed if name in present}
    return {path: old for path, old in found.items() if (path.name, _checksum(old)) in listed}


def _command(content: bytes) -> str | None:
    """The one that makes such a page. None if it is no page."""
    marks = _COMMANDS if content.startswith(b"<!doctype html>") else {}
    return next((command for mark, command in marks.items() if mark in content), None)


def _sealed(content: bytes) -> bytes:
    return (
        content + _SEAL + f"{_checksum(content)} -->\n".encode() if _command(content) else content
    )


def _checksum(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
