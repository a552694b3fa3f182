"""Runs a command on simulated CPU devices, in one process or several."""

import os
import socket
import subprocess
import sys

import numpy as np


def launch(arguments, devices, processes=1):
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


def run(arguments, devices, processes=1):
    """What each process printed. All must succeed."""
    launched = launch(arguments, devices, processes)
    outputs = [process.communicate()[0] for process in launched]
    if any(process.returncode for process in launched):
        raise RuntimeError("\n".join(outputs))
    return outputs


def movement(directory):
    """[parameters]: how far the run moved its rule."""
    with np.load(directory / "rule.npz") as end, np.load(directory / "untrained_rule.npz") as start:
        return np.concatenate([np.ravel(end[k] - start[k]) for k in end if k != "metadata"])
