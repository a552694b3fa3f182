"""Paths as users type them."""

import os
from pathlib import Path

from disco._src.core.errors import InputError


def user_path(text: str | os.PathLike[str]) -> Path:
    """With `~` or `~user` replaced by that home directory."""
    try:
        return Path(text).expanduser()
    except RuntimeError as error:
        home = Path(text).parts[0]
        raise InputError(
            f"{text} starts with {home}, which is no user's home directory; "
            f"write ~/{home[1:]} for a folder in yours, or ./{home} for one of that name"
        ) from error
