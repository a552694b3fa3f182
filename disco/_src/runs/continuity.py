"""Whether what a work directory holds was computed by the code that is about to run."""

from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from disco._src.core import identity
from disco._src.core.errors import InputError
from disco._src.core.paths import whole_name
from disco._src.evaluation.comparison import IDENTITIES, EvaluationJob, Record, records_by_job
from disco._src.runtime.progress import say
from disco._src.storage.migrations import differs_from_0_2
from disco._src.storage.run_record import edited_files

_OF_0_2 = identity.of_host("0.2.0")  # Stands for an environment that has changed since.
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


def parts_of(
    jobs: Sequence[EvaluationJob], stored: Sequence[Record], tried_in_part: bool = False
) -> list[Part]:
    """The environments and rules that `jobs` share with `stored` records, by name.

    Another rule's record vouches for an environment too, since the two will be compared. A search's
    program is `tried_in_part`: other trials may reach other branches, so all its code counts.
    """
    envs = {job.env_name: job.notes["env_identity"] for job in jobs}
    earlier = {job.env_name: _OF_0_2 for job in jobs if differs_from_0_2(job.env_name, job.env)}
    parts = [
        Part(f"the environment {name}", x.get("env_identity") or earlier.get(name), envs[name])
        for x in stored
        if (name := x["env"]) in envs
    ]
    by_job = records_by_job(stored)
    has_run = {job.rule_name for job in jobs if job.names in by_job}
    for job in jobs:
        name = f"the code of {job.rule_name}, or of its agent,"
        own = job.notes["identity"]
        parts += [Part(name, x.get("identity"), own) for x in by_job.get(job.names, ())]
        if tried_in_part or job.rule_name not in has_run:
            # On other environments, only the code can be compared.
            others = (x.get("identity") for x in stored if x["rule"] == job.rule_name)
            parts += [Part(name, _code_of(x), _code_of(own)) for x in others if x]
    return list(dict.fromkeys(parts))


def _code_of(traced: str) -> str:
    return identity.of_host(identity.code_of(traced))


def as_stored(job: EvaluationJob, stored: Sequence[Record]) -> EvaluationJob:
    """With the identities of its `stored` runs, for a user who vouches that nothing changed."""
    notes = dict(job.notes)
    for record in (x for x in stored if x["env"] == job.env_name):
        shared = IDENTITIES if record["rule"] == job.rule_name else ["env_identity"]
        notes |= {field: record[field] for field in shared if record.get(field)}
    return job._replace(notes=notes)


def respellings(stored: Collection[str], given: Collection[str]) -> dict[str, str]:
    """For each `stored` name, the `given` one that names the same file, or else itself."""
    by_file = {whole_name(name): name for name in given if name not in stored}
    return {name: name if name in given else by_file.get(whole_name(name), name) for name in stored}
