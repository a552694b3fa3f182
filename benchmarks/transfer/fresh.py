"""Scores rules on fresh.toml, the second test split, and stores every run.

    python -m benchmarks.transfer.fresh [RULE...]

It resumes under runs/transfer/fresh. Several processes may each take some of the rules.
"""

import sys
from pathlib import Path

from benchmarks.transfer import ladder
from benchmarks.transfer.scores import score
from disco._src.core.errors import check_known

SUITE = Path(__file__).with_suffix(".toml")
RULES = ("ppo", "control", "control2", "minidisco2", "patient_constants", ladder.PICKED)


def main(*names: str) -> None:
    check_known("rule", names, RULES)
    for name in names or RULES:
        score(name, f"{SUITE}/test", "fresh")


if __name__ == "__main__":
    main(*sys.argv[1:])
