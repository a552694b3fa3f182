"""Times this project beside a checkout of the official release, google-deepmind/disco_rl.

  python -m benchmarks.release --peer=PATH [--only=NAME] [--json=FILE]

The two take turns, with the same networks, sizes, precision and weights. The checkout's code is
run, so give only one that you trust. docs/performance.md has the method and the figures.
"""

import math
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import tabulate
from absl import flags

from benchmarks import command, comparing
from benchmarks.sides import peer, process
from benchmarks.sides.process import Side
from disco._src.core.errors import InputError
from disco._src.runs.metrics_log import read_metrics
from disco._src.storage.files import write_json

# Each row's unit in the JSON, and its unit and scale in the table.
ROWS = {
    "learner_step": ("seconds", "ms", 1e3),
    "actor": ("seconds", "ms", 1e3),
    "meta_step": ("seconds", "s", 1.0),
    "meta_memory": ("bytes", "MB", 1e-6),
    "meta_compile": ("seconds", "s", 1.0),
    "catch_discovery": ("seconds", "s", 1.0),
}
_RELEASE_META_STEPS = 800
_SOLVED = 0.9
_GRADIENT_TOLERANCE = 2e-3

_COMPILES = flags.DEFINE_integer("compiles", 3, "Cold compilations for meta_compile.", 1)


class Figure(NamedTuple):
    samples: list[list[float]]  # Ours, then the peer's if there is one.
    notes: dict[str, float]


def _gradient_difference(sides: list[Side]) -> float:
    """Of one update, relative to each array's largest value. It shows that the work is the same."""
    for side in sides:
        side.run()
    ours, theirs = (side.inspect("first_moment") for side in sides)
    errors = jax.tree.map(lambda a, b: abs(a - b).max() / abs(b).max(), peer.renamed(ours), theirs)
    return float(np.max(jax.tree.leaves(errors)))


def measure_agent(names: list[str]) -> Iterator[tuple[str, Figure]]:
    with comparing.sides() as sides:
        for name in names:
            comparing.prepare(sides, name)
            notes = {}
            if name == "learner_step" and len(sides) > 1:
                difference = notes["gradient_difference"] = _gradient_difference(sides)
                if not difference < _GRADIENT_TOLERANCE:
                    command.say(f"warning: the two sides' gradients differ by {difference:.1e}")
            yield name, Figure(process.alternate(sides, comparing.REPEATS.value or 15), notes)


def measure_meta_step(names: list[str]) -> Iterator[tuple[str, Figure]]:
    rounds = []
    for _ in range(_COMPILES.value - 1 if "meta_compile" in names else 0):
        with comparing.sides() as sides:  # Only a new process has traced nothing yet.
            rounds.append(comparing.prepare(sides, "meta_step"))
    with comparing.sides() as sides:
        rounds.append(comparing.prepare(sides, "meta_step"))
        if {"meta_step", "catch_discovery"} & set(names):
            yield "meta_step", Figure(process.alternate(sides, comparing.REPEATS.value or 15), {})
        if "meta_memory" in names:
            ours, *theirs = ([float(side.temporary_bytes)] for side in rounds[0])
            notes = {"megabytes_on_every_core": ours[0] / 1e6}
            yield "meta_memory", Figure([[sides[0].call("meta_memory")], *theirs], notes)
    by_side = zip(*rounds, strict=True)
    yield "meta_compile", Figure([[one.compile_seconds for one in side] for side in by_side], {})


def measure_catch(figures: dict[str, Figure]) -> Figure:
    """Our whole command, from an empty cache, against an estimate of the notebook's run."""
    command.say("Discovering with configs/catch.py")
    with tempfile.TemporaryDirectory() as folder:
        run = [sys.executable, "-m", "disco", "meta_train", "--config=catch", f"--workdir={folder}"]
        cold = os.environ | {"JAX_ENABLE_COMPILATION_CACHE": "false"}
        started = time.perf_counter()
        if subprocess.run(run, env=cold, cwd=Path(__file__).parents[1]).returncode:
            raise InputError("the discovery with configs/catch.py failed")
        samples = [[time.perf_counter() - started]]
        normalized = read_metrics(Path(folder))[-1]["validation_score/catch/5x5"]
    # The random policy's return is -0.6, and the best is 1.
    score = math.nan if normalized is None else -0.6 + 1.6 * normalized
    if not score >= _SOLVED:
        command.say(f"warning: its rule scores under {_SOLVED}, so its time is not compared")
    elif "meta_step" in figures and len(figures["meta_step"].samples) > 1:
        step, compiling = (
            statistics.median(figures[name].samples[1]) for name in ("meta_step", "meta_compile")
        )
        samples.append([_RELEASE_META_STEPS * step + compiling])
    return Figure(samples, {"score": score})


def as_json(name: str, figure: Figure) -> dict[str, Any]:
    """Without a peer, its fields and the ratio are None."""
    ours, theirs, *_ = [*figure.samples, None]
    medians = [None if side is None else statistics.median(side) for side in (ours, theirs)]
    return {
        "ours": medians[0],
        "peer": medians[1],
        "ratio": medians[0] and medians[1] and medians[1] / medians[0],
        "unit": ROWS[name][0],
        "ours_samples": ours,
        "peer_samples": theirs,
        "peer_tuned": comparing.TUNE_PEER.value,
        "format_version": 1,
        **figure.notes,
    }


def as_table(figures: dict[str, Figure]) -> str:
    rows = []
    for name, figure in figures.items():
        _, unit, scale = ROWS[name]
        ours, theirs, *_ = [*(command.spread(side, scale) for side in figure.samples), ""]
        ratio = as_json(name, figure)["ratio"]
        notes = ", ".join(f"{key.replace('_', ' ')} {x:.3g}" for key, x in figure.notes.items())
        rows.append((name, unit, ours, theirs, f"{ratio:.2f}×" if ratio else "", notes))
    headers = ("name", "unit", "ours", "the release", "ratio", "")
    return tabulate.tabulate(rows, headers, "github", disable_numparse=True)


def report(figures: dict[str, Figure], output: Path | None) -> None:
    hardware = command.hardware()
    tuned = (
        " The release had our compiler and allocator settings." if comparing.TUNE_PEER.value else ""
    )
    print(f"{as_table(figures)}\n\nMedians, with the least and the most. {hardware}.{tuned}")
    if output is not None:
        write_json(output, {n: as_json(n, f) | {"hardware": hardware} for n, f in figures.items()})


def main() -> None:
    names, checkout, output = comparing.chosen(ROWS), comparing.checkout(), comparing.output()

    figures: dict[str, Figure] = {}
    try:
        if of_agent := [name for name in names if name in ("learner_step", "actor")]:
            figures.update(measure_agent(of_agent))
        estimated = "catch_discovery" in names and checkout is not None
        if estimated or any(name.startswith("meta_") for name in names):
            figures.update(measure_meta_step(names))
        if "catch_discovery" in names:
            figures["catch_discovery"] = measure_catch(figures)
    finally:  # A failure keeps what was measured before it.
        if measured := {name: figures[name] for name in names if name in figures}:
            report(measured, output)


if __name__ == "__main__":
    command.run(main)
