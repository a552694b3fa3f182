"""Chooses the games of transfer/test, and their budgets, with rivals alone.

    python -m benchmarks.transfer.games [PART_OF_A_NAME...]

A game is kept at a budget where its best rival gets 20% to 80% of the way from random play to the
optimum, or if none is known, to its own score at ten times that budget. Otherwise the budget is
halved or doubled, within limits. It resumes, and several processes may each take some of the games.
"""

import functools
import json
import re
import sys
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import disco
from benchmarks.transfer import rivals
from disco._src.runs.process import prepare_process
from disco._src.runs.suite_file import read_suite
from disco._src.storage.files import write_json

SEEDS = range(1000, 1008)  # The benchmark's own are 0 to 9.
LOWEST, HIGHEST, LEAST_STEPS, MOST_ATTEMPTS = 0.2, 0.8, 2500, 4
LEAST_SPAN = 5  # In deviations of the random policy's scores. Below it, a share is noise.
# With heads of zero, an agent that has not trained is uniform over the legal actions.
UNIFORM = {"agent.network.head_deviation": 0.0}
PANEL = ("control2", *rivals.TUNED)  # They judge each candidate,
PANEL_SEEDS, LONG_SEEDS = 4, 2  # with so many seeds at its budget, and at ten times that.


class Candidate(NamedTuple):
    env: str
    steps: int
    max_steps: int  # What the whole benchmark's hour can afford.
    episodes: int = 128
    max_episode_steps: int = 2500
    optimum: float | None = None

    @property
    def is_fair(self) -> bool:
        """Whether symmetry puts random play at 0. Mahjong's second deals move it very little."""
        return self.env.startswith(("pgx/", "gymnax/UmbrellaChain"))

    @property
    def path(self) -> Path:
        return rivals.STORED / "games" / (re.sub(r"\W+", "_", self.env) + ".json")

    def attempts(self) -> list[dict[str, Any]]:
        return json.loads(self.path.read_text(encoding="utf-8")) if self.path.exists() else []


CANDIDATES = (
    Candidate("gymnax/SpaceInvaders-MinAtar", 100_000, 200_000, 32),
    Candidate("gymnax/Freeway-MinAtar", 100_000, 100_000, 8),
    Candidate("gymnax/DeepSea-bsuite:size=10", 50_000, 200_000, optimum=0.99),
    Candidate(
        "gymnax/UmbrellaChain-bsuite:chain_length=20,n_distractor=20",
        50_000,
        200_000,
        4096,
        optimum=1,
    ),
    Candidate("gymnax/FourRooms-misc", 10_000, 80_000, 512, optimum=1),
    Candidate("gymnax/FrozenLake-misc:map_name=8x8", 80_000, 80_000, 512, optimum=0.913),
    Candidate("gymnax/Pendulum-v1:discretize=3,max_torque=1.0", 10_000, 40_000),
    Candidate("gymnax/Reacher-misc:discretize=3", 100_000, 100_000),
    Candidate("gymnax/Swimmer-misc:discretize=3", 40_000, 80_000, 32),
    Candidate("jumanji/Game2048-v1", 25_000, 100_000, 64),
    Candidate("jumanji/Tetris-v0", 25_000, 50_000, 1024),
    Candidate(
        "xminigrid/MiniGrid-DoorKey-8x8:view_size=5,see_through_walls=True",
        50_000,
        100_000,
        64,
        optimum=0.976,
    ),
    Candidate("jumanji/Maze-v0", 40_000, 40_000, 512, optimum=1),
    Candidate("jumanji/SlidingTilePuzzle-v0", 40_000, 40_000, 128),
    Candidate("pgx/tic_tac_toe", 5000, 40_000, 1024),
    Candidate("pgx/connect_four", 10_000, 40_000, 1024),
    Candidate("pgx/othello", 20_000, 40_000, 512),
    Candidate("pgx/hex", 20_000, 40_000, 512),
    Candidate("pgx/animal_shogi", 10_000, 40_000, 512),
    Candidate("pgx/backgammon", 20_000, 40_000, 256),
    Candidate("pgx/leduc_holdem", 5000, 40_000, 8192),
    Candidate("pgx/sparrow_mahjong", 20_000, 40_000, 2048),
    Candidate("pgx/go_9x9", 10_000, 20_000, 256),
    Candidate("gymnax/Seaquest-MinAtar", 50_000, 50_000, 64),
    Candidate("gymnax/Pong-misc", 10_000, 20_000, 32, 1000),
    Candidate(
        "xminigrid/MiniGrid-DoorKey-6x6:view_size=5,see_through_walls=True",
        20_000,
        40_000,
        64,
        optimum=0.969,
    ),
)


def share(attempt: dict[str, Any]) -> float:
    """How far the best rival gets from random play to the optimum, or to its own long score."""
    random, best = attempt["random"], ranking(attempt)[0]
    span = (attempt.get("optimum") or attempt["long_scores"][best]) - random
    is_learned = span > LEAST_SPAN * attempt.get("random_deviation", 0)
    return float((np.mean(attempt["scores"][best]) - random) / span) if is_learned else 0.0


def ranking(attempt: dict[str, Any]) -> list[str]:
    return sorted(attempt["scores"], key=lambda name: -np.mean(attempt["scores"][name]))


def is_kept(attempt: dict[str, Any]) -> bool:
    return LOWEST <= share(attempt) <= HIGHEST


def examine(candidate: Candidate) -> None:
    protocol = read_suite("transfer").splits["validation"][0]
    panel = {name: rivals.load(name) for name in PANEL}
    scoring = disco.ScoringSettings(
        episodes=candidate.episodes, max_episode_steps=candidate.max_episode_steps
    )

    env = functools.cache(lambda: disco.make_env(candidate.env))  # A settled game needs none.

    @functools.cache
    def evaluator(name: str) -> disco.Evaluator:
        rival = panel[name].updated({}, protocol.agent)
        return disco.Evaluator(env(), rival.rule, rival.agent, scoring)

    def scores(name: str, seeds: int, steps: int, **options: Any) -> list[float]:
        results = evaluator(name).run(panel[name].params, SEEDS[:seeds], steps, **options)
        return [round(result.score, 4) for result in results]

    def long_score(name: str, steps: int) -> dict[str, float]:
        return {name: round(float(np.mean(scores(name, LONG_SEEDS, 10 * steps))), 4)}

    attempts = candidate.attempts()
    while steps := next_budget(candidate, attempts):
        random = scores("ppo", len(SEEDS), 0, hyperparameters=UNIFORM)
        attempt: dict[str, Any] = {
            "steps": steps,
            "random": round(float(np.mean(random)), 4),
            "random_deviation": round(float(np.std(random, ddof=1)), 4),
            "optimum": candidate.optimum,
            "scores": {name: scores(name, PANEL_SEEDS, steps) for name in panel},
        }
        if candidate.optimum is None:
            best, second, *_ = ranking(attempt)
            attempt["long_scores"] = long_score(best, steps)
            if is_kept(attempt):  # The reference is the higher of the two.
                attempt["long_scores"] |= long_score(second, steps)
        attempts.append(attempt)
        candidate.path.parent.mkdir(exist_ok=True)
        write_json(candidate.path, attempts)
        print(candidate.env, f"{share(attempt):.2f}", attempt, flush=True)


def next_budget(candidate: Candidate, attempts: list[dict[str, Any]]) -> int | None:
    """Between two budgets that missed on either side, their mean. None ends the search."""
    if not attempts:
        return candidate.steps
    if is_kept(attempts[-1]) or len(attempts) >= MOST_ATTEMPTS:
        return None
    short = [x["steps"] for x in attempts if share(x) < LOWEST]
    long = [x["steps"] for x in attempts if share(x) > HIGHEST]
    if short and long:
        return int(max(short) + min(long)) // 2
    steps: int = max(short) * 2 if short else min(long) // 2
    return steps if LEAST_STEPS <= steps <= candidate.max_steps else None


def main(*parts: str) -> None:
    prepare_process()
    for part in parts or [""]:
        for candidate in (x for x in CANDIDATES if part in x.env):
            examine(candidate)


if __name__ == "__main__":
    main(*sys.argv[1:])
