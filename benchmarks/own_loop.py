"""Scores the Flax and the PyTorch example beside `evaluate`, on the same environments.

    python -m benchmarks.own_loop

It writes every seed's score into docs/own_loop.md. The lifetimes are short, because longer ones end
at the best score whatever the loop.
"""

from typing import Any

import numpy as np
import torch

import disco
from benchmarks import pages
from docs.guides import flax_loop, torch_loop

RULE, STEPS, SEEDS = "minidisco2", 50_000, 8
ENVS = ("CartPole-v1", "Acrobot-v1")
EXAMPLES: dict[str, Any] = {
    "gymnax": ("Flax", flax_loop.train),
    "gymnasium": ("PyTorch", torch_loop.train),
}


def row(env: str, loop: str, scores: list[float]) -> dict[str, str]:
    each = ", ".join(f"{x:.0f}" for x in sorted(scores))
    cells = {"environment": env, "loop": loop, "mean": f"{np.mean(scores):.0f}", "seeds": each}
    print(*cells.values(), sep="; ", flush=True)
    return cells


def main() -> None:
    torch.set_num_threads(1)
    rows = []
    for name in ENVS:
        for library, (loop, train) in EXAMPLES.items():
            env = f"{library}/{name}"
            records = disco.evaluate(RULE, env, steps=STEPS, seeds=SEEDS).records
            rows.append(row(env, "`evaluate`", [record["score"] for record in records]))
            rows.append(row("", loop, [float(train(name, STEPS, x, RULE)) for x in range(SEEDS)]))
    pages.rewrite(pages.DOCS / "own_loop.md", {"own loop": pages.markdown(rows)})


if __name__ == "__main__":
    main()
