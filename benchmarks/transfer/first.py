"""Scores rules on first.toml, the test split's first protocol, and stores every run.

    python -m benchmarks.transfer.first [RULE...]

It resumes under runs/transfer/first. Several processes may each take some of the rules.
"""

import sys
from pathlib import Path

from benchmarks.transfer import ladder
from benchmarks.transfer.rivals import ALL
from benchmarks.transfer.scores import score
from disco._src.core.errors import check_known

SUITE = Path(__file__).with_suffix(".toml")
# Its own ten seeds leave an IQM's interval at up to ±0.06.
REFERENCES, REFERENCE_SEEDS = (*ALL, "minidisco", "control2"), 30
RULES = (*ALL, *ladder.TESTED_RUNGS, "minidisco", "control2")


def main(*names: str) -> None:
    known = (*RULES, "disco103")
    check_known("rule", names, known)
    for name in names or known:
        score(name, f"{SUITE}/test", "first", REFERENCE_SEEDS if name in REFERENCES else None)


if __name__ == "__main__":
    main(*sys.argv[1:])
