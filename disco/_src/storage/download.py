"""Downloads into a cache, under a checksum."""

import hashlib
import http.client
import os
import urllib.request
from pathlib import Path

from disco._src.core.errors import InputError
from disco._src.core.paths import user_path
from disco._src.storage.files import replacing

_MAX_BYTES = 2**26
_TIMEOUT_SECONDS = 30


def cache_dir() -> Path:
    """$DISCO_CACHE_DIR, or else `disco` in the user's cache folder."""
    user_cache = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache")
    return user_path(os.environ.get("DISCO_CACHE_DIR") or user_cache / "disco")


def download(url: str, sha256: str, path: Path) -> Path:
    """Makes `path` hold the bytes with that checksum, fetching `url` unless it already does."""
    if path.is_file() and hashlib.sha256(path.read_bytes()).hexdigest() == sha256:
        return path
    try:
        with urllib.request.urlopen(url, timeout=_TIMEOUT_SECONDS) as response:
            content = response.read(_MAX_BYTES + 1)
    except (OSError, ValueError, http.client.HTTPException) as error:
        raise InputError(
            f"cannot download {url} ({error}); fetch it another way and give its path"
        ) from error
    if len(content) > _MAX_BYTES:
        raise InputError(f"{url} is larger than the limit of {_MAX_BYTES >> 20} MiB")
    if (found := hashlib.sha256(content).hexdigest()) != sha256:
        raise InputError(f"{url} has the checksum {found}, and should have {sha256}")
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as file:
        file.write(content)
    return path
