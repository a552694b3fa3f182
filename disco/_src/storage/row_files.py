"""Lets Orbax write `Rows` beside its own arrays. Importing this imports Orbax."""

import asyncio
import dataclasses
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import orbax.checkpoint as ocp

from disco._src.storage.files import replacing


class _Handler(ocp.AsyncCheckpointHandler):
    async def async_save(self, directory: Any, args: "Save") -> list[Any]:
        async def write_all() -> None:
            files = args.files.items()
            jobs = (asyncio.to_thread(_write, Path(directory) / name, x) for name, x in files)
            await asyncio.gather(*jobs)

        return [ocp.future.CommitFutureAwaitingContractedSignals(write_all())]

    def save(self, directory: Any, args: "Save") -> None:
        for name, arrays in args.files.items():
            _write(Path(directory) / name, arrays)

    def restore(self, directory: Any) -> None:
        raise NotImplementedError("each process reads the files that it needs itself")


@ocp.args.register_with_handler(_Handler, for_save=True, for_restore=True)
@dataclasses.dataclass
class Save(ocp.args.CheckpointArgs):
    files: Mapping[str, dict[str, np.ndarray]]  # This process's, each with its arrays by name.


def _write(path: Path, arrays: dict[str, np.ndarray]) -> None:
    """As `np.savez_compressed`, at a level that is several times as fast. It empties `arrays`."""
    with (
        replacing(path) as file,
        zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive,
    ):
        while arrays:
            name, array = arrays.popitem()
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, np.asarray(array), allow_pickle=False)
