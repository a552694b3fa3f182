"""Trains the language model of configs/shell.py, and rewrites its tables in docs/results.md.

  python -m benchmarks.shell [--folder=runs/shell_benchmark] [--part=seeds,control,objectives]

`seeds` is the command as it ships. `control` imitates a teacher that is always right. `objectives`
goes on from each seed's warm-up by the two rules that benchmarks.objectives has stored.
"""

from pathlib import Path

import numpy as np
from absl import flags

import disco
from benchmarks import command, pages
from benchmarks.objectives import STORED
from configs.shell import get_config
from disco._src.core.errors import check_known
from disco._src.evaluation.summary.scores import Records, group_by
from disco._src.runs.metrics_log import read_metrics

_FOLDER = flags.DEFINE_string("folder", "runs/shell_benchmark", "The same command resumes there.")
_PARTS = flags.DEFINE_list("part", ["seeds", "control", "objectives"], "What to run.")
SEEDS = (0, 1, 2)
# Shorter, and with three steps on each batch, so that the ratios leave 1.
COMPARED: dict[str, object] = {
    "warmup.steps": 0,
    "steps": 18,
    "minibatches": 3,
    "learning_rate": 6e-4,
}
COMPARED |= {"model.dtype": "bfloat16", "tasks.test_size": 14}


def _mean(records: Records) -> float:
    return float(np.mean([record["score"] for record in records]))


def seeds(folder: Path) -> str:
    runs = [disco.train_lm("shell", folder / f"seed{x}", overrides={"seed": x}) for x in SEEDS]
    records = [record for run in runs for record in run]
    rows = []
    for name, its in (group_by(records, "env") | {"**all**": records}).items():
        rows.append({"family": name.rpartition("/")[2]})
        for rule, own in group_by(its, "rule").items():
            rows[-1][rule] = ", ".join(f"{_mean(x):.2f}" for x in group_by(own, "seed").values())
    return pages.markdown(rows)


def control(folder: Path) -> str:
    changes = {"warmup.teacher_accuracy": 1.0, "steps": 0}
    score = _mean(disco.train_lm("shell", folder / "control", overrides=changes))
    return f"As much imitation of a teacher that is always right scores {score:.2f}, on seed 0."


def compare(folder: Path, rule: Path, seed: int) -> tuple[float, float]:
    """The held-out success, and the mean reward in training."""
    config = get_config().to_dict() | {"rule": {}, "init_rule": str(rule), "seed": seed}
    changes = COMPARED | {"model.adapter": str(folder / f"seed{seed}" / "warmup" / "adapter")}
    records = disco.train_lm(config, directory := folder / f"{rule.stem}{seed}", overrides=changes)
    rewards = [row["reward"] for row in read_metrics(directory)]
    return _mean(group_by(records, "rule")[str(rule)]), float(np.mean(rewards))


def objectives(folder: Path) -> str:
    rows = []
    for rule in sorted(STORED.glob("*.npz")):
        columns = np.transpose([compare(folder, rule, seed) for seed in SEEDS])
        cells = (f"**{x.mean():.2f}** ({', '.join(f'{y:.2f}' for y in x)})" for x in columns)
        titles = "held-out success", "mean reward in training"
        rows.append({"objective": rule.stem, **dict(zip(titles, cells, strict=True))})
    return pages.markdown(rows)


def main() -> None:
    parts = {part.__name__: part for part in (seeds, control, objectives)}
    check_known("part", _PARTS.value, parts)
    for name in _PARTS.value:
        print(table := parts[name](Path(_FOLDER.value)))
        pages.rewrite(pages.RESULTS, {f"shell {name}": table})


if __name__ == "__main__":
    command.run(main)
