"""Whether what a work directory holds was computed by the code that is about to run."""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import NamedTuple

from disco._src.core import identity
from disco._src.core.errors import InputError
from disco._src.core.paths import whole_name
from disco._src.runs.run_record import edited_files
from disco._src.runtime.progress import say

WAYS_OUT = (
    "choose another --workdir, or pass --overwrite to start afresh. If the change cannot alter "
    "a result, as when it mends a crash, pass --keep_results"
)


class Part(NamedTuple):
    """One part of a run, such as an environment, with its identities."""

    name: str  # As a message calls it.
    stored: str | None  # None if the directory does not record it.
    current: str


def check_unchanged(
    directory: Path, parts: list[Part], code: Mapping[str, str], keep_results: bool
) -> None:
    """Refuses to reuse or add to the results of other code, and says what it cannot tell.

    `code` holds `file_digests`, which are all that releases before 0.3.0 recorded.
    """
    changed = [x.name for x in parts if x.stored and not identity.same(x.stored, x.current)]
    if any(x.stored is None for x in parts):
        changed += edited_files(directory, code)
    if changed:
        change = f"{changed[0]} has changed since the results in {directory} were made"
        if not keep_results:
            raise InputError(f"{change}; {WAYS_OUT}")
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
