"""Times the shipped rule beside the tuned control, in one run, and rewrites their table.

python -m benchmarks.transfer.cost
"""

import numpy as np

import disco
from benchmarks import pages
from benchmarks.transfer.page import README, short_name
from benchmarks.transfer.rivals import tuned, untuned
from disco._src.evaluation.summary.scores import group_by

STEPS, SEEDS = 20_480, 4


def main() -> None:
    rules = {"control": tuned("control"), "minidisco2": untuned("minidisco2")}
    result = disco.evaluate(rules, "transfer/validation", steps=STEPS, seeds=SEEDS, writers=())
    rows = []
    for env, runs in group_by(result.records, "env").items():
        microseconds = {
            name: np.median([1e6 * x["seconds"] / x["steps"] for x in its])
            for name, its in group_by(runs, "rule").items()
        }
        ratio = microseconds["minidisco2"] / microseconds["control"]
        cells = {f"`{name}`": f"{x:.0f} µs" for name, x in microseconds.items()}
        rows.append({"game": short_name(env), **cells, "ratio": f"{ratio:.2f}"})
    print(table := f"{pages.markdown(rows)}\n\n{pages.processor()}")
    pages.rewrite(README, {"cost": table})


if __name__ == "__main__":
    main()
