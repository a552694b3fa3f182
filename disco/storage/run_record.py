"""run.json: what ran in a work directory, with which code, on which devices."""

import datetime
import importlib.metadata
import platform
import subprocess
from collections.abc import Sequence
from pathlib import Path

import jax
import pydantic

from disco.storage import files, workdir
from disco.version import __version__

FORMAT_VERSION = 1
_PACKAGES = ("jax", "jaxlib", "dm-haiku", "optax", "rlax", "gymnax", "numpy", "orbax-checkpoint")


class Start(pydantic.BaseModel, extra="allow"):
    """One start of a command. A resumed run has several."""

    time: str
    arguments: list[str]
    versions: dict[str, str]
    commit: str | None  # None outside a clone. It ends in "-dirty" if files had been edited.
    devices: list[str]
    processes: int


class _RunRecord(pydantic.BaseModel):
    starts: list[Start]


def read_starts(directory: Path) -> list[Start]:
    path = directory / workdir.RUN_RECORD
    if not path.exists():
        return []
    record = files.read_object(path, FORMAT_VERSION, files.MAX_RECORDS_BYTES)
    return files.validated(_RunRecord, record, path).starts


def record_start(directory: Path, arguments: Sequence[str]) -> None:
    versions = {"disco": __version__, "python": platform.python_version()}
    start = Start(
        time=datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
        arguments=list(arguments),
        versions=versions | {name: importlib.metadata.version(name) for name in _PACKAGES},
        commit=_commit(),
        devices=[device.device_kind for device in jax.devices()],
        processes=jax.process_count(),
    )
    record = _RunRecord(starts=[*read_starts(directory), start]).model_dump()
    files.write_json(directory / workdir.RUN_RECORD, {"format_version": FORMAT_VERSION, **record})


def _commit() -> str | None:
    root = Path(__file__).parents[2]
    if not (root / ".git").exists():  # An installed copy may lie inside somebody else's clone.
        return None
    command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
    try:
        done = subprocess.run(command, cwd=root, capture_output=True, text=True, check=True)
    except (OSError, subprocess.CalledProcessError):
        return None
    return done.stdout.strip()
