"""Runs one discovery on simulated CPU devices, laid out in several ways, and compares the rules.

python -m benchmarks.devices [FLAGS FOR meta_train]
"""

import os
import socket
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np

# One plain step at rate 1 moves the rule by exactly its meta-gradient.
ONE_GRADIENT = (
    "--config.meta_steps=1",
    "--config.meta_optimizer.kind=sgd",
    "--config.meta_optimizer.learning_rate=1",
)


def launch(
    arguments: Sequence[str], devices: int, processes: int = 1
) -> list[subprocess.Popen[str]]:
    """Starts `disco` in `processes` processes on this machine, each with `devices` devices."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        joining = [
            f"--coordinator=127.0.0.1:{server.getsockname()[1]}",
            f"--num_processes={processes}",
        ]
    return [
        subprocess.Popen(
            [sys.executable, "-m", "disco", *arguments]
            + [*joining, f"--process_id={index}"] * (processes > 1),
            env=os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(devices)},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        for index in range(processes)
    ]


def run(arguments: Sequence[str], devices: int, processes: int = 1) -> list[str]:
    """What each process printed. All must succeed."""
    launched = launch(arguments, devices, processes)
    outputs = [process.communicate()[0] for process in launched]
    if any(process.returncode for process in launched):
        raise RuntimeError("\n".join(outputs))
    return outputs


def movement(directory: Path) -> np.ndarray:
    """[parameters]: how far the run moved its rule."""
    with np.load(directory / "rule.npz") as end, np.load(directory / "untrained_rule.npz") as start:
        return np.concatenate([np.ravel(end[k] - start[k]) for k in end if k != "metadata"])


def main(*flags: str) -> None:
    flags = (*(flags or ["--config=smoke"]), "--config.validation.envs=()")
    for name, extra in (
        ("meta-gradient", ONE_GRADIENT),
        ("3 meta-steps", ["--config.meta_steps=3"]),
    ):
        moved = []
        for devices, processes in ((1, 1), (4, 1), (2, 2)):
            with tempfile.TemporaryDirectory() as folder:
                run(["meta_train", *flags, *extra, f"--workdir={folder}"], devices, processes)
                moved.append(movement(Path(folder)))
            error = np.linalg.norm(moved[-1] - moved[0]) / np.linalg.norm(moved[0])
            print(f"{name}, {processes} × {devices} devices: differs by {error:.1e}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
