"""The error for bad input, and help with wording it."""

import difflib
import re
import warnings
from collections.abc import Collection, Iterable


class InputError(ValueError):
    """Something that the user supplied is wrong. The message is one line and names the cause."""


class IdleSettingError(InputError):
    """The user gave a setting that cannot act."""


class InputWarning(UserWarning):
    """The work goes on, but not as the user may expect. Commands print it as one line."""


def warn(message: str) -> None:
    warnings.warn(message, InputWarning, stacklevel=2)


def unknown_name(kind: str, name: str, known: Iterable[str], where: str = "") -> InputError:
    """An error that names `name` and suggests the nearest known one.

    If none is near, it says `where` they are listed, or else lists them.
    """
    by_lowercase = {candidate.lower(): candidate for candidate in known}
    nearest = difflib.get_close_matches(name.lower(), by_lowercase, n=1)
    if nearest:
        return InputError(f"unknown {kind} {name!r}; did you mean {by_lowercase[nearest[0]]!r}?")
    choices = ", ".join(by_lowercase.values()) or "none"
    return InputError(f"unknown {kind} {name!r}; {where or f'known: {choices}'}")


def check_known(kind: str, names: Iterable[str], known: Collection[str]) -> None:
    """Raises `unknown_name` for the first of `names` that is not `known`."""
    for name in names:
        if name not in known:
            raise unknown_name(kind, str(name), known)


def shown(value: object) -> str:
    """A user's value, short enough for a message."""
    try:
        text = repr(value)
    except ValueError:  # Python refuses to write an integer of over 4,300 digits.
        return "a huge number"
    return text if len(text) <= 200 else f"{text[:200]}..."


def describe(error: BaseException) -> str:
    """An exception as a fragment of a one-line message. Only an outside one's type is named."""
    if isinstance(error, InputError):
        return str(error)
    lines = str(error).strip().splitlines()
    return f"{type(error).__name__}: {lines[0]}" if lines else type(error).__name__


def is_out_of_memory(error: BaseException) -> bool:
    """XLA and TensorStore say so only in their messages."""
    words = "RESOURCE_EXHAUSTED|out of memory|cannot allocate memory|std::bad_alloc"
    return isinstance(error, MemoryError) or bool(re.search(words, str(error), re.IGNORECASE))
