"""Scores rules on fresh.toml, a further test split, and stores every run.

    python -m benchmarks.transfer.fresh [RULE...]

It resumes under runs/transfer/fresh. Several processes may each take some of the rules.
"""

import sys
from pathlib import Path

from benchmarks.transfer.rivals import ALL
from benchmarks.transfer.scores import score
from disco._src.core.errors import check_known

SUITE = Path(__file__).with_suffix(".toml")
# The shipped rule, its start and its constants. Ten seeds cannot tell them apart.
CLOSE, CLOSE_SEEDS = ("minidisco2", "control2", "steady_constants", "patient_constants"), 30
RULES = (*ALL, "broad", "patient-1", "patient_mean", *CLOSE)


def main(*names: str) -> None:
    check_known("rule", names, RULES)
    for name in names or RULES:
        score(name, f"{SUITE}/test", "fresh", CLOSE_SEEDS if name in CLOSE else None)


if __name__ == "__main__":
    main(*sys.argv[1:])
