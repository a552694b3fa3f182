"""Evolves minidisco3's control, whose coefficients read nothing of the agent's life, and stores it.

    python -m benchmarks.minidisco3.constants

It starts from the constants that minidisco2's discovery found, and has minidisco3's own lifetimes.
It resumes under runs/constants.
"""

import dataclasses
from pathlib import Path

import disco

WORKDIR = Path("runs/constants")
STORED = Path(__file__).parent / "results" / "constants.npz"


def main() -> None:
    disco.prepare_process()
    parent = disco.load_rule("minidisco2")
    weights = {name: x * (name == "constants") for name, x in parent.params["controller"].items()}
    start = dataclasses.replace(parent, params={"controller": weights})
    changes = {"init_rule": start, "trained": ("controller/constants",)}
    found = disco.discover("minidisco3", WORKDIR, overrides=changes, writers=())
    disco.save_rule(STORED, found.rule)


if __name__ == "__main__":
    main()
