"""Whether what a work directory holds is the run that is about to go on: its settings and code."""

from collections.abc import Callable, Collection, Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from disco._src.core import identity
from disco._src.core.errors import InputError
from disco._src.core.paths import whole_name
from disco._src.core.settings import differences
from disco._src.runs.directory import WAYS_OUT
from disco._src.runs.run_record import edited_files
from disco._src.runtime.progress import say

_WAYS_OUT = (
    "choose another --workdir, or pass --overwrite to start afresh. If the change cannot alter "
    "a result, as when it mends a crash, pass --keep_results"
)


class Stated(NamedTuple):
    """The settings of something that a directory holds, beside those that are asked for now."""

    subject: str  # Of the sentence "... differs in KEYS".
    stored: Mapping[str, Any]  # With the defaults of those that its release lacked.
    current: Mapping[str, Any]
    ignored: Collection[str] = ()  # Dotted keys that may change.
    advice: str = f"; {WAYS_OUT}"  # It ends that sentence.


class Part(NamedTuple):
    """One part of a run, such as an environment, with its identities."""

    name: str  # As a message calls it.
    stored: str | None  # None if the directory does not record it.
    current: str


def check_same_run(
    directory: Path,
    settings: Iterable[Stated],
    find_parts: Callable[[], list[Part]],
    code: Mapping[str, str],
    keep_results: bool,
) -> None:
    """Refuses to reuse or add to the results of other settings or code. Says what it cannot tell.

    `find_parts` may trace programs, so it is called only once the settings agree. `code` holds
    `file_digests`, which decide for a part with no stored identity. `keep_results` excuses code.
    """
    for stated in settings:
        if keys := differences(stated.stored, stated.current, stated.ignored):
            raise InputError(f"{stated.subject} differs in {', '.join(keys)}{stated.advice}")
    parts = find_parts()
    changed = [x.name for x in parts if x.stored and not identity.same(x.stored, x.current)]
    if any(x.stored is None for x in parts):
        changed += edited_files(directory, code)
    if changed:
        change = f"{changed[0]} has changed since the results in {directory} were made"
        if not keep_results:
            raise InputError(f"{change}; {_WAYS_OUT}")
        say(f"{change}. They are kept, as --keep_results asks.")
    for doubt in dict.fromkeys(filter(None, map(_doubt, parts))):
        say(f"Going on from {directory}. {doubt}, pass --overwrite.")


def _doubt(part: Part) -> str | None:
    if part.stored is None:
        return "It does not record what its code computed. If that has changed"
    if identity.is_opaque(part.current):
        return (
            f"Of {part.name}, only the code, its globals and a short play can be checked. "
            "If a file or a service that it reads has changed"
        )
    if identity.is_traced(part.current) and not identity.is_exact(part.stored, part.current):
        return (
            "It was run with another disco, JAX or kind of device, so only your Python code can "
            "be checked. If anything else has changed"
        )
    return None


def respellings(stored: Collection[str], given: Collection[str]) -> dict[str, str]:
    """For each `stored` name, the `given` one that names the same file, or else itself."""
    by_file = {whole_name(name): name for name in given if name not in stored}
    return {name: name if name in given else by_file.get(whole_name(name), name) for name in stored}
