"""Times whole lifetimes beside rejax, and a meta-step beside the official release.

  python -m benchmarks.lifetimes [--peer=PATH] [--only=NAME] [--json=FILE]

Both sides have every core, and take turns. Compiling is left out. docs/performance.md has the
method and the figures.
"""

import concurrent.futures
import contextlib
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tabulate

from benchmarks import command, comparing
from benchmarks.sides import process
from benchmarks.sides.lifetimes import MIXTURE, Job, OurLifetimes, RejaxLifetimes
from benchmarks.sides.ours import Ours, peak_rate
from benchmarks.sides.process import Side
from disco._src.runtime.threads import num_cores
from disco._src.storage.files import write_json

GAMES = ("Asterix", "Breakout", "Freeway", "SpaceInvaders")
POPULATION = Job("Acrobot-v1", (64, 64), num_envs=16, steps=50_000, lifetimes=32)
ROWS = ("ppo_equal", "population", "meta_step", "evolution")


class Figure(NamedTuple):
    ours: list[float]  # Seconds.
    peer: list[float] | None
    flops: int  # Of our side.
    notes: dict[str, float]


class Together(NamedTuple):
    """Processes that work at once, as one side."""

    sides: Sequence[Side]

    def run(self) -> float:
        with concurrent.futures.ThreadPoolExecutor(len(self.sides)) as pool:
            return max(pool.map(Side.run, self.sides))


def ppo_equal(repeats: int) -> Figure:
    """Both sides have an MLP each for the policy and the value."""
    rounds, work, notes = [], 0, {}
    with (
        process.started(OurLifetimes, ours=True) as ours,
        process.started(RejaxLifetimes, ours=False) as theirs,
    ):
        for game in GAMES:
            job = Job(f"{game}-MinAtar", (128, 128), num_envs=32, steps=40_960, lifetimes=1)
            ours.prepare("ppo", job._replace(separate_policy=True))
            theirs.prepare("ppo", job)
            rounds.append(process.alternate([ours, theirs], repeats))
            work += ours.inspect("flops")
            notes[game] = statistics.median(rounds[-1][1]) / statistics.median(rounds[-1][0])
    sums = np.sum(rounds, axis=0).tolist()
    return Figure(sums[0], sums[1], work, notes)


def population(repeats: int) -> Figure:
    """The peer is the fastest of rejax under vmap, and in a process on each core, either way."""
    cores = min(num_cores(), POPULATION.lifetimes)
    with contextlib.ExitStack() as stack:

        def rejax(batched: bool, core: int | None = None) -> Side:
            side = stack.enter_context(process.started(RejaxLifetimes, core, ours=False))
            count = len(
                range(POPULATION.lifetimes)[
                    slice(None) if core is None else slice(core, None, cores)
                ]
            )
            side.prepare("ppo", POPULATION._replace(lifetimes=count), batched)
            return side

        ours = stack.enter_context(process.started(OurLifetimes, ours=True))
        ours.prepare("ppo", POPULATION)
        peers: dict[str, Any] = {
            "rejax_vmap": rejax(True),
            "rejax_processes_vmap": Together([rejax(True, core) for core in range(cores)]),
            "rejax_processes_loop": Together([rejax(False, core) for core in range(cores)]),
        }
        seconds, *others = process.alternate([ours, *peers.values()], repeats, warm_up=1)
        notes = dict(zip(peers, map(statistics.median, others), strict=True))
        return Figure(seconds, min(others, key=statistics.median), ours.inspect("flops"), notes)


def meta_step(repeats: int) -> Figure:
    with comparing.sides() as sides:
        comparing.prepare(sides, "meta_step")
        ours, theirs, *_ = [*process.alternate(sides, repeats), None]
        return Figure(ours or [], theirs, sides[0].call("meta_step_flops"), {})


def evolution(repeats: int) -> Figure:
    with process.started(OurLifetimes, ours=True) as side:
        side.prepare("evolution")
        (seconds,) = process.alternate([side], repeats, warm_up=1)
        lifetimes = 2 * sum(pairs for _, pairs in MIXTURE.values())
        notes = {"lifetimes_an_hour": 3600 * lifetimes / statistics.median(seconds)}
        return Figure(seconds, None, side.inspect("flops"), notes)


def as_json(figure: Figure, peak: float) -> dict[str, Any]:
    ours, peer = statistics.median(figure.ours), figure.peer and statistics.median(figure.peer)
    return {
        "ours": ours,
        "peer": peer,
        "ratio": peer and peer / ours,
        "unit": "seconds",
        "fraction_of_peak": figure.flops / ours / peak,
        "ours_samples": figure.ours,
        "peer_samples": figure.peer,
        "format_version": 1,
        **figure.notes,
    }


def report(figures: dict[str, Figure], peak: float, output: Path | None) -> None:
    rows, hardware = [], command.hardware()
    found = {name: as_json(x, peak) | {"hardware": hardware} for name, x in figures.items()}
    for name, (ours, peer, _, notes) in figures.items():
        ratio = peer and f"{found[name]['ratio']:.2f}×"
        times = command.spread(ours), peer and command.spread(peer)
        about = ", ".join(
            f"{key.replace('_', ' ')} {command.spread([x])}" for key, x in notes.items()
        )
        rows.append((name, *times, ratio, f"{found[name]['fraction_of_peak']:.0%}", about))
    headers = ("name", "ours (s)", "peer (s)", "ratio", "of the peak", "")
    print(tabulate.tabulate(rows, headers, "github", disable_numparse=True))
    print(f"\nThe matrix-multiply peak is {peak / 1e9:.0f} GFLOP/s. {hardware}.")
    if output is not None:
        write_json(output, found)


def main() -> None:
    names, output, repeats = comparing.chosen(ROWS), comparing.output(), comparing.REPEATS.value
    comparing.checkout()
    measures = {
        "ppo_equal": lambda: ppo_equal(repeats or 5),
        "population": lambda: population(repeats or 3),
        "meta_step": lambda: meta_step(repeats or 15),
        "evolution": lambda: evolution(repeats or 7),
    }
    with process.started(Ours, None, ours=True) as side:
        peak, figures = peak_rate(side), {}
    try:
        for name in names:
            command.say(f"Measuring {name}")
            figures[name] = measures[name]()
    finally:  # A failure keeps what was measured before it.
        report(figures, peak, output)


if __name__ == "__main__":
    command.run(main)
