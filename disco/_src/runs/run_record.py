"""run.json: what ran in a work directory, with which code, on which devices."""

import contextlib
import contextvars
import datetime
import importlib.metadata
import platform
import subprocess
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import jax
import pydantic

from disco._src.core.version import __version__
from disco._src.runs import workdir
from disco._src.storage import files

FORMAT_VERSION = 1
_ARGUMENTS = contextvars.ContextVar[Sequence[str]]("arguments", default=())
_PACKAGES = ("jax", "jaxlib", "dm-haiku", "optax", "rlax", "gymnax", "numpy", "orbax-checkpoint")


class Start(pydantic.BaseModel, extra="allow"):
    """One start of a command. A resumed run has several."""

    time: str
    arguments: list[str]
    versions: dict[str, str]
    commit: str | None  # None outside a clone. It ends in "-dirty" if files had been edited.
    devices: list[str]
    processes: int
    code: dict[str, str] = {}  # A hash of each of the user's files that the run takes code from.
    identities: dict[str, str] = {}  # Of each part of a discovery, by the name that messages use.


def read_starts(directory: Path) -> list[Start]:
    return files.read_list(directory / workdir.RUN_RECORD, FORMAT_VERSION, "starts", Start)


def read_identities(directory: Path) -> dict[str, str]:
    """Each as the last start that had it recorded it."""
    return {name: x for start in read_starts(directory) for name, x in start.identities.items()}


def edited_files(directory: Path, code: Mapping[str, str]) -> list[str]:
    """Those of `code` that have changed since the last start that used them."""
    last = {name: x for start in read_starts(directory) for name, x in start.code.items()}
    return [name for name, digest in code.items() if last.get(name, digest) != digest]


@contextlib.contextmanager
def recording_arguments(arguments: Sequence[str]) -> Iterator[None]:
    """Starts inside this are a command's. One from Python has no arguments."""
    token = _ARGUMENTS.set(arguments)
    try:
        yield
    finally:
        _ARGUMENTS.reset(token)


def record_start(
    directory: Path, code: Mapping[str, str], identities: Mapping[str, str] | None = None
) -> None:
    versions = {"disco": __version__, "python": platform.python_version()}
    start = Start(
        time=datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
        arguments=list(_ARGUMENTS.get()),
        versions=versions | {name: importlib.metadata.version(name) for name in _PACKAGES},
        commit=_commit(),
        devices=[device.device_kind for device in jax.devices()],
        processes=jax.process_count(),
        code=dict(code),
        identities=dict(identities or {}),
    )
    starts = [*read_starts(directory), start]
    files.write_list(directory / workdir.RUN_RECORD, FORMAT_VERSION, "starts", starts)


def _commit() -> str | None:
    root = Path(__file__).parents[3]
    if not (root / ".git").exists():  # An installed copy may lie inside somebody else's clone.
        return None
    command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
    try:
        done = subprocess.run(command, cwd=root, capture_output=True, text=True, check=True)
    except (OSError, subprocess.CalledProcessError):
        return None
    return done.stdout.strip()
