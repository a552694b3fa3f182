"""Trains the language model of configs/shell.py, and rewrites its tables in docs/results.md.

  python -m benchmarks.shell [--folder=runs/shell_benchmark] [--part=seeds,control]

`seeds` is the command as it ships. `control` imitates a teacher that is always right.
"""

from pathlib import Path

import numpy as np
from absl import flags

import disco
from benchmarks import command, pages
from disco._src.core.errors import check_known
from disco._src.evaluation.summary.scores import Records

_FOLDER = flags.DEFINE_string("folder", "runs/shell_benchmark", "The same command resumes there.")
_PARTS = flags.DEFINE_list("part", ["seeds", "control"], "What to run.")
SEEDS = (0, 1, 2)


def _mean(records: Records) -> float:
    return float(np.mean([record["score"] for record in records]))


def seeds(folder: Path) -> str:
    runs = [disco.train_lm("shell", folder / f"seed{x}", overrides={"seed": x}) for x in SEEDS]
    return pages.by_seed([record for run in runs for record in run], "score")


def control(folder: Path) -> str:
    changes = {"warmup.teacher_accuracy": 1.0, "steps": 0}
    score = _mean(disco.train_lm("shell", folder / "control", overrides=changes))
    return f"Imitating a perfect teacher scores {score:.2f}, on seed 0."


def main() -> None:
    parts = {part.__name__: part for part in (seeds, control)}
    check_known("part", _PARTS.value, parts)
    for name in _PARTS.value:
        print(table := parts[name](Path(_FOLDER.value)))
        pages.rewrite(pages.RESULTS, {f"shell {name}": table})


if __name__ == "__main__":
    command.run(main)
