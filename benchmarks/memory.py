"""Peak memory of whole commands, at their usual length and at ten times that.

python -m benchmarks.memory
"""

import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence

EVALUATE = ("evaluate", "--rule=ppo", "--seeds=1")
BOTH_KINDS = "--config.envs=gymnax/CartPole-v1,gymnasium/FrozenLake-v1"
# The arguments, and the flag that sets the length with its shorter value.
COMMANDS = [
    ((*EVALUATE, "--env=gymnax/CartPole-v1"), "--steps", 500_000),
    ((*EVALUATE, "--env=gymnasium/FrozenLake-v1"), "--steps", 100_000),
    (
        ("meta_train", "--config=smoke", BOTH_KINDS, "--config.validation.envs=()"),
        "--config.meta_steps",
        60,
    ),
]


def peak_megabytes(arguments: Sequence[str]) -> float:
    with tempfile.TemporaryDirectory() as directory:
        # Compiling sets the peak, so both lengths must do all of it.
        environment = os.environ | {"JAX_ENABLE_COMPILATION_CACHE": "false"}
        command = [sys.executable, "-m", "disco", *arguments, f"--workdir={directory}"]
        process = subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL)
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"error: {' '.join(command)} failed")
    return usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e6 / 1024)


def main() -> None:
    for arguments, flag, length in COMMANDS:
        for value in (length, 10 * length):
            call = [*arguments, f"{flag}={value}"]
            print(f"{peak_megabytes(call):,.0f} MB: {' '.join(call)}", flush=True)


if __name__ == "__main__":
    main()
