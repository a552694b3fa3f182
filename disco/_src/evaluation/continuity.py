"""The parts of an evaluation's jobs that stored records must share with them."""

from collections.abc import Sequence

from disco._src.core import identity
from disco._src.evaluation.comparison import IDENTITIES, EvaluationJob, Record, records_by_job
from disco._src.migrations.runs import unrecorded_env_identity
from disco._src.runs.continuity import Part


def parts_of(
    jobs: Sequence[EvaluationJob], stored: Sequence[Record], tried_in_part: bool = False
) -> list[Part]:
    """The environments and rules that `jobs` share with `stored` records, by name.

    Another rule's record vouches for an environment too, since the two will be compared. A search's
    program is `tried_in_part`: other trials may reach other branches, so all its code counts.
    """
    envs = {job.env_name: job.notes["env_identity"] for job in jobs}
    earlier = {job.env_name: unrecorded_env_identity(job.env_name, job.env) for job in jobs}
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
