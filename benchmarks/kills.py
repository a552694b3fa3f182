"""Kills a discovery at random moments, and compares its end with that of a run left alone.

python -m benchmarks.kills [KILLS [FLAGS FOR meta_train]]
"""

import json
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np

FLAGS = ("--config=smoke", "--config.meta_steps=100", "--config.validation.every=25")


def _command(directory: Path, flags: Sequence[str]) -> list[str]:
    return [sys.executable, "-m", "disco", "meta_train", *flags, f"--workdir={directory}"]


def run_with_kills(directory: Path, flags: Sequence[str], kills: int, window: float = 8) -> int:
    """Kills `kills` starts, then lets one finish. Returns how many kills found the run alive.

    Each comes within `window` seconds of the start's first meta-step, or for every fourth, of its
    compiling. With a checkpoint at every step, most land while one is being written.
    """
    rng, landed = random.Random(0), 0
    for number in range(1, kills + 1):
        command = _command(directory, [*flags, "--checkpoint_seconds=0"])
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
            for line in process.stderr or ():
                if line.startswith("Compiling" if number % 4 == 0 else "Discovering"):
                    break
            time.sleep(rng.uniform(0, window))
            process.kill()
        landed += process.returncode < 0
        print("killed with", sorted(x.name for x in directory.glob("checkpoints/*")), flush=True)
    subprocess.run(_command(directory, flags), check=True)
    return landed


def outcome(directory: Path) -> tuple[dict[str, bytes], list[dict[str, object]]]:
    """Every array of the rule, and every metric but the time."""
    with np.load(directory / "rule.npz") as file:
        arrays = {name: array.tobytes() for name, array in file.items()}
    lines = (directory / "metrics.jsonl").read_text().splitlines()
    return arrays, [json.loads(line) | {"seconds": None} for line in lines]


def main(kills: str = "20", *flags: str) -> int:
    with tempfile.TemporaryDirectory() as folder:
        alone, harried = Path(folder, "alone"), Path(folder, "harried")
        run_with_kills(alone, flags or FLAGS, 0)
        landed = run_with_kills(harried, flags or FLAGS, int(kills))
        same = outcome(alone) == outcome(harried)
    print(f"{landed} kills; the rule and the metrics are {'identical' if same else 'DIFFERENT'}")
    return int(not same)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
