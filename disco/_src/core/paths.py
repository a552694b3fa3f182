"""Paths as users type them."""

import os
import re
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


def without_folder(name: str) -> str:
    """`folder/file.py:Name` as `file.py:Name`. Any other text stays as it is."""
    return re.sub(r"^(?:(?!:\s*\w+\s*=).)*[/\\](?=[^/\\]*\.py:)", "", name)


def shortest(path: Path) -> Path:
    """One spelling for each file: from the current directory if it lies there, or else in full."""
    whole = path.resolve()
    return whole.relative_to(Path.cwd()) if whole.is_relative_to(Path.cwd()) else whole


def whole_name(name: str) -> str:
    """A name that starts with a file, as `rule.npz` or `file.py:Name`, with that file in full."""
    match = re.fullmatch(r"(.+?\.(?:py|npz|toml))([:/].*)?", name)
    if match is None or not os.path.isfile(file := os.path.expanduser(match[1])):
        return name
    return os.path.realpath(file) + (match[2] or "")
