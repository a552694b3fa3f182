"""What a dry run says of any compiled program."""

import collections

import tabulate

from disco._src.runtime.compilation import Cost
from disco._src.runtime.devices import visible_devices
from disco._src.runtime.gpu import cards

Row = tuple[str, str]


def devices_row(count: int) -> Row:
    absent = ", compiled for and not run on" if cards.target() else ""
    return "devices", f"{count} × {visible_devices()[0].device_kind}{absent}"


def fits(cost: Cost, limit: int) -> str:
    return f"{'yes' if cost.total_bytes <= limit else 'no'}, in {megabytes(limit)}"


def launch_rows(cost: Cost, suffix: str = "") -> list[Row]:
    """There are none unless the program is for a GPU."""
    if (counts := cost.launches) is None:
        return []
    by_kind = collections.Counter[str]()
    for wait in counts.waits:
        by_kind[wait.kind] += wait.times
    places = {"loop": "loops", "branch": "branches", "callback": "callbacks"}
    kinds = ", ".join(f"{count:,} at {places[kind]}" for kind, count in by_kind.items())
    return [
        (f"serial kernel launches{suffix}", f"{counts.kernels:,}"),
        (f"waits for the host{suffix}", kinds or "0"),
        ("of those, inside a rollout", f"{counts.num_waits_in_rollouts:,}"),
    ]


def table(rows: list[Row]) -> str:
    return tabulate.tabulate(rows, tablefmt="plain", disable_numparse=True)


def megabytes(count: int) -> str:
    return f"{count / 1e6:,.2f} MB"
