"""Scores rules on transfer/test, and stores every run.

    python -m benchmarks.transfer.scores [RULE...]

It resumes under runs/transfer/test. Several processes may each take some of the rules.
"""

import sys

import disco
from benchmarks import pages
from benchmarks.transfer import rivals
from benchmarks.transfer.storing import store_records
from disco._src.core.errors import check_known

# These play every game.
COMPLETE = ("minidisco3", "minidisco2", "control2", *rivals.TUNED, "minidisco")
RULES = (*COMPLETE, "disco103")
# It costs a hundred times as much for a step, so it plays the games with this tag, on fewer seeds.
DISCO103_TAG, DISCO103_SEEDS = "short", 3
DISCO103_AGENT = {"num_envs": 1, "batch_size": 32, "fresh_share": 1 / 32, "replay_warmup": 8}


def score(name: str) -> None:
    rule = rivals.load(name)
    envs = "transfer/test"
    seeds = None
    if name == "disco103":
        envs = f"{envs}/{DISCO103_TAG}"
        seeds = DISCO103_SEEDS
        rule = rule.updated({"num_bins": 121, "value_limit": 60.0}, DISCO103_AGENT)
    directory = rivals.WORKDIR / "test" / name
    result = disco.evaluate({name: rule}, envs, seeds=seeds, workdir=directory, writers=())
    print(result)

    stored = rivals.STORED / "test" / name
    store_records(stored, result.records)
    hardware = pages.hardware(directory)
    (stored / "hardware.txt").write_text(hardware + "\n", encoding="utf-8")


def main(*names: str) -> None:
    check_known("rule", names, RULES)
    disco.prepare_process()
    for name in names or RULES:
        score(name)


if __name__ == "__main__":
    main(*sys.argv[1:])
