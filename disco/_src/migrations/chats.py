"""The folders into which an earlier release imported chats."""

from collections.abc import Callable
from pathlib import Path

from disco._src.core.errors import InputError

# What went into a folder's name beside the file's digest. The first reader dropped weights and
# refusals, and the second made two runs of one run's two files.
_READERS = ((), (2,))


def refuse_earlier_import(source: Path, folder_for: Callable[..., Path]) -> None:
    """Beside such a folder, a new import of `source` would make every episode count twice."""
    for reader in _READERS:
        if (folder := folder_for(*reader)).exists():
            raise InputError(
                f"{folder} holds {source} as an older version of disco read it; "
                "to import it again, move that folder away, or choose another --output"
            )
