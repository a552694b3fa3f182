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

FLAGS = ("--config=smoke", "--config.meta_steps=300", "--config.validation.every=50")


def start(directory: Path, flags: Sequence[str]) -> subprocess.Popen[str]:
    # With a checkpoint at every step, most kills land while one is being written.
    command = [sys.executable, "-m", "disco", "meta_train", "--checkpoint_seconds=0", *flags]
    return subprocess.Popen([*command, f"--workdir={directory}"], stderr=subprocess.PIPE, text=True)


def run_with_kills(directory: Path, flags: Sequence[str], kills: int, window: float = 2) -> int:
    """Kills each start within `window` seconds of its first write, then lets one finish.

    Returns how many kills landed before the run was over.
    """
    rng, landed, record = random.Random(0), 0, directory / "run.json"
    for _ in range(kills):
        before = record.read_bytes() if record.exists() else b""
        with start(directory, flags) as process:
            while (
                process.poll() is None
                and (record.read_bytes() if record.exists() else b"") == before
            ):
                time.sleep(0.01)
            time.sleep(rng.uniform(0, window))
            process.kill()
        landed += process.returncode < 0
        print(
            "killed with", sorted(path.name for path in directory.glob("checkpoints/*")), flush=True
        )
    with start(directory, flags) as process:
        errors = process.communicate()[1]
    if process.returncode:
        raise RuntimeError(errors)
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
        run_with_kills(alone, [*(flags or FLAGS), "--checkpoint_seconds=300"], 0)
        landed = run_with_kills(harried, flags or FLAGS, int(kills))
        same = outcome(alone) == outcome(harried)
    print(f"{landed} kills; the rule and the metrics are {'identical' if same else 'DIFFERENT'}")
    return int(not same)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
