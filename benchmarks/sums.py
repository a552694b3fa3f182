"""Trains the language model of configs/sums.py, and rewrites its table in docs/results.md.

  python -m benchmarks.sums [--folder=runs/sums_benchmark]

It needs reasoning-gym.
"""

from pathlib import Path

from absl import flags

import disco
from benchmarks import command, pages

_FOLDER = flags.DEFINE_string("folder", "runs/sums_benchmark", "The same command resumes there.")
SEEDS = (0, 1, 2)


def main() -> None:
    folder = Path(_FOLDER.value)
    runs = [disco.train_lm("sums", folder / f"seed{x}", overrides={"seed": x}) for x in SEEDS]
    print(table := pages.by_seed([record for run in runs for record in run], "success"))
    pages.rewrite(pages.RESULTS, {"sums": table})


if __name__ == "__main__":
    command.run(main)
