"""Measures the scores that count as 0 and 1 in harder.toml.

    python -m benchmarks.transfer.harder [PART_OF_A_NAME...]

0 is random play. 1 is the ladder's `constants` at ten times the steps, unless the game has a known
score for being solved.
"""

import sys

import numpy as np

import disco
from benchmarks.transfer import ladder
from benchmarks.transfer.games import SEEDS, UNIFORM
from disco._src.runs.process import prepare_process
from disco._src.runs.suite_file import Game, read_suite


def measure(game: Game) -> dict[str, float]:
    stored = ladder.rule("constants").updated({}, game.agent)
    scoring = disco.ScoringSettings.from_dict(game.scoring)
    evaluator = disco.Evaluator(disco.make_env(game.env), stored.rule, stored.agent, scoring)
    steps = game.steps or 0
    runs = {
        "random": evaluator.run(stored.params, SEEDS, 0, hyperparameters=UNIFORM),
        "at its steps": evaluator.run(stored.params, SEEDS[:2], steps),
        "reference": evaluator.run(stored.params, SEEDS[:1], 10 * steps),
    }
    return {name: float(np.mean([x.score for x in its])) for name, its in runs.items()}


def main(*parts: str) -> None:
    prepare_process()
    for game in read_suite(str(ladder.HARDER)).splits["validation"]:
        if any(part in game.env for part in parts or [""]):
            print(
                game.env, *(f"{k} {x:.3g}" for k, x in measure(game).items()), sep=", ", flush=True
            )


if __name__ == "__main__":
    main(*sys.argv[1:])
