"""What runs share in using a directory."""

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path

import jax

from disco._src.core.errors import InputError
from disco._src.core.paths import user_path
from disco._src.runs import workdir
from disco._src.runs.config import PathLike
from disco._src.runs.profile import Events, write_profile
from disco._src.runtime.devices import is_leader
from disco._src.runtime.progress import say

WAYS_OUT = "choose another --workdir, or pass --overwrite"


@contextlib.contextmanager
def given_or_temporary(directory: PathLike | None) -> Iterator[Path]:
    if directory is not None:
        yield user_path(directory)
    elif jax.process_count() > 1:
        raise InputError("several processes need a workdir that they all can reach")
    else:
        with tempfile.TemporaryDirectory(prefix="disco-") as temporary:
            yield Path(temporary)


def new_file(path: Path, overwrite: bool) -> Path:
    if path.is_dir() or (path.exists() and not overwrite):
        raise InputError(f"{path} exists; choose another --output, or pass --overwrite")
    return path


def save_profile(directory: Path, recordings: dict[str, Events]) -> None:
    if is_leader():
        write_profile(directory / workdir.PROFILE, recordings)
    say(f"Saved {directory / workdir.PROFILE}. Open it at ui.perfetto.dev.")
