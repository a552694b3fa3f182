"""How a meta-step's time and memory grow with each size, and how near its peak an update runs.

python -m benchmarks.scaling [--config=quickstart] [--plot=scaling.png]
"""

import statistics
from pathlib import Path
from typing import NamedTuple

import tabulate
from absl import flags
from matplotlib.figure import Figure

from benchmarks import command
from benchmarks.sides import process
from benchmarks.sides.discovery import MetaStep
from benchmarks.sides.ours import Ours, peak_rate
from disco._src.core.settings import flatten
from disco._src.evaluation.summary.plots import styled
from disco._src.meta.run.config import load_discovery_config
from disco._src.storage.files import replacing

# What is varied, and the config keys that grow with it.
AXES = {
    "population": ("population.size",),
    "updates": ("meta_gradient.rollouts",),
    "rollout_length": ("agent.rollout_length",),
    "batch": ("agent.num_envs", "agent.batch_size", "agent.replay_capacity"),
}
FACTORS = (2, 5, 10)

_CONFIG = flags.DEFINE_string("config", "quickstart", "The sizes to start from.")
_AXES = flags.DEFINE_multi_enum("axis", list(AXES), list(AXES), "The sizes to vary.")
_PLOT = flags.DEFINE_string("plot", "scaling.png", "The PNG file to write.")
_REPEATS = flags.DEFINE_integer("repeats", 5, "Timed meta-steps at each point.", 1)


class Point(NamedTuple):
    factor: int
    seconds: list[float]
    peak_bytes: int  # The state and the temporaries, as the compiler lays them out.
    compile_seconds: float
    agent_bytes: int


def measure(factor: int, overrides: dict[str, str]) -> Point:
    command.say(f"Measuring {overrides or _CONFIG.value}")
    with process.started(MetaStep, _CONFIG.value, overrides, ours=True) as side:
        prepared = side.prepare("meta_step")
        (seconds,) = process.alternate([side], _REPEATS.value)
        peak = prepared.state_bytes + prepared.temporary_bytes
        return Point(factor, seconds, peak, prepared.compile_seconds, side.call("agent_bytes"))


def fraction_of_peak() -> str:
    with process.started(Ours, None, ours=True) as side:
        side.prepare("learner_step", side.call("agent_weights", "learner_step"))
        flops = side.call("learner_flops")
        rate, peak = flops / statistics.median(process.alternate([side], 9)[0]), peak_rate(side)
    return (
        f"One Disco103 update is {flops / 1e9:.1f} GFLOP of matrix products, at {rate / 1e9:.0f} "
        f"GFLOP/s: {rate / peak:.0%} of this machine's peak of {peak / 1e9:.0f}."
    )


def save_plot(path: Path, curves: dict[str, list[Point]]) -> None:
    panels = {
        "One meta-step (s)": lambda point: statistics.median(point.seconds),
        "Peak memory, as compiled (MB)": lambda point: point.peak_bytes / 1e6,
        "Tracing and compiling (s)": lambda point: point.compile_seconds,
    }
    with styled():
        figure = Figure((10.8, 3.3), layout="constrained")
        for axes, (title, value) in zip(figure.subplots(1, 3), panels.items(), strict=True):
            for (name, points), marker in zip(curves.items(), "os^D", strict=False):
                factors, label = [point.factor for point in points], name.replace("_", " ")
                axes.plot(factors, [*map(value, points)], marker=marker, label=label)
            axes.set(title=title, xlabel="times the default size", xticks=(1, *FACTORS))
            axes.set_ylim(0, 1.1 * axes.dataLim.y1)
        figure.axes[0].legend()
        with replacing(path) as file:
            figure.savefig(file, format="png", dpi=110)


def main() -> None:
    plot = command.check_writable(Path(_PLOT.value).expanduser())
    config = load_discovery_config(_CONFIG.value, {}).config
    sizes, base, curves, rows = flatten(config.model_dump()), measure(1, {}), {}, []
    for axis in dict.fromkeys(_AXES.value):
        keys = [key for key in AXES[axis] if sizes[key] is not None]
        curves[axis] = [base, *(measure(f, {k: str(f * sizes[k]) for k in keys}) for f in FACTORS)]
        rows += [
            (
                f"{keys[0]}={point.factor * sizes[keys[0]]}",
                command.spread(point.seconds),
                command.spread([point.peak_bytes], 1e-6),
                command.spread([point.compile_seconds]),
            )
            for point in curves[axis]
        ]
    headers = ("size", "one meta-step (s)", "peak memory, as compiled (MB)", "compiling (s)")
    print(tabulate.tabulate(rows, headers, "github", disable_numparse=True), end="\n\n")
    if "updates" in curves:
        most = curves["updates"][-1]
        updates = (most.factor - 1) * config.meta_gradient.rollouts
        each = (most.peak_bytes - base.peak_bytes) / (updates * config.agent.updates_per_rollout)
        print(
            f"Each further update adds {each / 1e6:.3g} MB: {each / base.agent_bytes:.2f} times "
            "the parameters, target networks, optimiser states and batches of the agents that "
            "are computed at once."
        )
    save_plot(plot, curves)
    print(f"{fraction_of_peak()}\nSaved {plot}. {command.hardware()}.")


if __name__ == "__main__":
    command.run(main)
