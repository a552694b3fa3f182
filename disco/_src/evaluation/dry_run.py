"""What a comparison's batches would take, found by compiling them without running any."""

from collections.abc import Hashable, Sequence

import tabulate

from disco._src.evaluation.comparison import Comparison
from disco._src.evaluation.lifetimes.batches import Batch
from disco._src.evaluation.lifetimes.training import Call
from disco._src.runtime.devices import visible_devices
from disco._src.runtime.gpu import costs
from disco._src.runtime.limits import device_memory

_NAMED_RULES = 3
_NOTE = (
    "FLOPs are those of matrix products and convolutions. A loop of unknown length counts once, so "
    "training is one rollout with its updates, and scoring is one round of its loop."
)


def describe_batches(comparison: Comparison) -> str:
    """A table for each set of batches that share their programs."""
    alike: dict[Hashable, list[Batch]] = {}
    for batch in comparison.batches():
        kind = batch.programs, batch.size, batch.shares_weights, batch.schedule.lifetime
        alike.setdefault(kind, []).append(batch)
    sections = [_section(comparison, batches) for batches in alike.values()]
    return "\n\n".join([costs.table([costs.devices_row(len(visible_devices()))]), *sections, _NOTE])


def _section(comparison: Comparison, batches: Sequence[Batch]) -> str:
    first = batches[0]
    devices = first.programs.devices.count
    lifetimes = sum(len(batch.lives) for batch in batches)
    unit = "episode" if first.lives[0].runs.setting else "rollout"
    heading = (
        f"{_title(comparison, batches)}\n"
        f"{_count(lifetimes, 'lifetime')} of {_count(first.schedule.lifetime, unit)}, in "
        f"{_count(len(batches), 'batch', 'es')} of {first.size:,} on {_count(devices, 'device')}"
    )
    calls = first.calls()
    columns = [_column(call, device_memory(first.programs.devices.local_count)) for call in calls]
    rows = [[name, *(column[name] for column in columns)] for name in columns[0]]
    headers = ["", *(call.what for call in calls)]
    return f"{heading}\n{tabulate.tabulate(rows, headers, 'plain', disable_numparse=True)}"


def _column(call: Call, limit: int) -> dict[str, str]:
    cost = call.program.cost(*call.arguments)
    return {
        "FLOPs": f"{cost.flops:.3g}",
        **dict(costs.launch_rows(cost)),
        "memory, per device": costs.megabytes(cost.total_bytes),
        "fits": costs.fits(cost, limit),
    }


def _title(comparison: Comparison, batches: Sequence[Batch]) -> str:
    held = {(life.runs.programs, life.runs.steps) for batch in batches for life in batch.lives}
    jobs = [job for job, programs in comparison.evaluators() if (programs, job.steps) in held]
    names = list(dict.fromkeys(job.rule_name for job in jobs))
    others = len({job.env_name for job in jobs}) - 1
    if len(names) > _NAMED_RULES:
        names = [names[0], f"{len(names) - 1:,} more"]
    return f"{' and '.join(names)} on {jobs[0].env_name}" + f" and {others} more" * bool(others)


def _count(number: int, noun: str, plural: str = "s") -> str:
    return f"{number:,} {noun}{plural * (number != 1)}"
