"""Kills a discovery at random moments, and reads what a discovery ends with."""

import json
import random
import subprocess
import sys
import time

import numpy as np


def _command(directory, flags):
    return [sys.executable, "-m", "disco", "meta_train", *flags, f"--workdir={directory}"]


def _kill(command, message, seconds):
    """Kills a start `seconds` after it prints `message`. Returns whether it was still alive."""
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        for line in process.stderr:
            if line.startswith(message):
                break
        time.sleep(seconds)
        process.kill()
    return process.returncode < 0


def run_with_kills(directory, flags, kills, window):
    """Kills one start as it compiles and `kills` as they train, then lets one finish.

    Each of the `kills` comes within `window` seconds of the start's first meta-step. With a
    checkpoint at every step, most land while one is being written. Returns how many of them found
    the run alive.
    """
    command = _command(directory, [*flags, "--checkpoint_seconds=0"])
    assert _kill(command, "Compiling", 0.5)
    rng = random.Random(0)
    landed = sum(_kill(command, "Discovering", rng.uniform(0, window)) for _ in range(kills))
    subprocess.run(_command(directory, flags), check=True)
    return landed


def outcome(directory):
    """Every array of the rule, and every metric but the time."""
    with np.load(directory / "rule.npz") as file:
        arrays = {name: array.tobytes() for name, array in file.items()}
    lines = (directory / "metrics.jsonl").read_text().splitlines()
    return arrays, [json.loads(line) | {"seconds": None} for line in lines]
