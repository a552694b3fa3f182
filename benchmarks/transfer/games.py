"""Chooses the games of transfer/test and fresh.toml, and their budgets, with rivals alone.

    python -m benchmarks.transfer.games [PART_OF_A_NAME...]

A game is kept at a budget where its best rival gets 20% to 80% of the way from random play to its
own score at ten times that budget. Otherwise the budget is halved or doubled, within limits.
It resumes, and several processes may each take some of the games.
"""

import functools
import json
import re
import sys
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import disco
from benchmarks.transfer.rivals import RIVALS, STORED, tuned, untuned
from disco._src.runs.directory import prepare_process
from disco._src.storage.files import write_json
from disco._src.storage.suite_file import read_suite

SEEDS, RANDOM_SEEDS = (1000, 1001), range(1000, 1008)  # The benchmark's own are 0 to 9.
LOWEST, HIGHEST, LEAST_STEPS = 0.2, 0.8, 10_000
FRESH_LEAST_STEPS = 2500  # Its rival is `control2`, which has learned several games by 10,000.
# With heads of zero, an agent that has not trained is uniform over the legal actions.
UNIFORM = {"agent.network.head_deviation": 0.0}


class Candidate(NamedTuple):
    env: str
    steps: int
    max_steps: int  # What the whole benchmark's hour can afford.
    episodes: int = 128
    max_episode_steps: int = 2500
    optimum: float | None = None

    @property
    def path(self) -> Path:
        return STORED / "games" / (re.sub(r"\W+", "_", self.env) + ".json")

    def attempts(self) -> list[dict[str, Any]]:
        return json.loads(self.path.read_text(encoding="utf-8")) if self.path.exists() else []


CANDIDATES = (
    Candidate("gymnax/SpaceInvaders-MinAtar", 100_000, 200_000, 32),
    Candidate("gymnax/Freeway-MinAtar", 100_000, 100_000, 8),
    Candidate("gymnax/DeepSea-bsuite:size=14", 50_000, 100_000, optimum=0.99),
    Candidate("gymnax/DeepSea-bsuite:size=10", 50_000, 100_000, optimum=0.99),
    Candidate(
        "gymnax/UmbrellaChain-bsuite:chain_length=20,n_distractor=20",
        50_000,
        200_000,
        4096,
        optimum=1,
    ),
    Candidate("gymnax/FourRooms-misc", 20_000, 80_000, optimum=1),
    Candidate("gymnax/FrozenLake-misc", 20_000, 80_000, 512, optimum=0.744),
    Candidate("gymnax/FrozenLake-misc:map_name=8x8", 40_000, 80_000, 512, optimum=0.913),
    Candidate("gymnax/Pendulum-v1:discretize=3", 40_000, 160_000),
    Candidate("gymnax/Pendulum-v1:discretize=3,max_torque=1.0", 10_000, 40_000),
    Candidate("gymnax/Reacher-misc:discretize=3", 50_000, 100_000),
    Candidate("gymnax/Swimmer-misc:discretize=3", 40_000, 80_000, 32),
    Candidate("jumanji/Snake-v1", 100_000, 100_000, 32, 1000),
    Candidate("jumanji/Game2048-v1", 50_000, 100_000, 64),
    Candidate("jumanji/Tetris-v0", 25_000, 50_000),
    Candidate("xminigrid/MiniGrid-DoorKey-8x8:view_size=5", 50_000, 100_000, 64, optimum=0.976),
    Candidate("xminigrid/MiniGrid-Unlock:view_size=5", 50_000, 100_000, 64, optimum=0.971),
)
FRESH_CANDIDATES = (
    Candidate("gymnax/Pong-misc:width=12,height=9,paddle_half_height=1", 10_000, 40_000, 32, 1000),
    Candidate("gymnax/GaussianBandit-misc", 5000, 10_000, 512),
    Candidate("gymnasium/Taxi-v4", 20_000, 40_000, 64),
    Candidate("gymnasium/InvertedPendulum-v5:discretize=3", 5000, 10_000, 16),
    # Between two budgets that missed on either side.
    Candidate("gymnasium/InvertedDoublePendulum-v5:discretize=5", 7500, 7500, 16),
    Candidate("gymnasium/Reacher-v5:discretize=3", 2500, 2500, 64),
    Candidate("jumanji/Minesweeper-v0", 50_000, 50_000, 512),
    Candidate("jumanji/PacMan-v1", 10_000, 10_000, 16, 1000),
    Candidate("xminigrid/MiniGrid-FourRooms:view_size=5", 40_000, 80_000, 256),
    Candidate("xminigrid/MiniGrid-MemoryS8:view_size=5", 10_000, 20_000, 256),
    Candidate("craftax/Craftax-Classic-Symbolic-v1", 10_000, 20_000, 64, 1000),
)


def share(attempt: dict[str, Any]) -> float:
    """How far the best rival gets from random play to its own score at ten times the steps."""
    random, best = attempt["random"], ranking(attempt)[0]
    span = attempt["long_scores"][best] - random
    return float((np.mean(attempt["scores"][best]) - random) / span) if span > 0 else 0.0


def ranking(attempt: dict[str, Any]) -> list[str]:
    return sorted(attempt["scores"], key=lambda name: -np.mean(attempt["scores"][name]))


def is_kept(attempt: dict[str, Any]) -> bool:
    return LOWEST <= share(attempt) <= HIGHEST


def examine(candidate: Candidate, rivals: dict[str, disco.StoredRule], least_steps: int) -> None:
    env, protocol = disco.make_env(candidate.env), read_suite("transfer").splits["validation"][0]
    scoring = disco.ScoringSettings(
        episodes=candidate.episodes, max_episode_steps=candidate.max_episode_steps
    )

    @functools.cache
    def evaluator(name: str) -> disco.Evaluator:
        rival = rivals[name].updated({}, protocol.agent)
        return disco.Evaluator(env, rival.rule, rival.agent, scoring)

    def scores(name: str, seeds: Any, steps: int, **options: Any) -> list[float]:
        results = evaluator(name).run(rivals[name].params, seeds, steps, **options)
        return [round(result.score, 4) for result in results]

    attempts = candidate.attempts()
    while steps := _next_budget(candidate, attempts, least_steps):
        random = np.mean(scores("ppo", RANDOM_SEEDS, 0, hyperparameters=UNIFORM))
        short, long = {name: scores(name, SEEDS, steps) for name in rivals}, dict[str, float]()
        attempts.append(
            {
                "steps": steps,
                "random": round(float(random), 4),
                "scores": short,
                "long_scores": long,
            }
        )
        best, second, *_ = ranking(attempts[-1])
        [long[best]] = scores(best, SEEDS[:1], 10 * steps)
        if is_kept(attempts[-1]) and candidate.optimum is None:  # The reference is the higher.
            [long[second]] = scores(second, SEEDS[:1], 10 * steps)
        candidate.path.parent.mkdir(exist_ok=True)
        write_json(candidate.path, attempts)
        print(candidate.env, f"{share(attempts[-1]):.2f}", attempts[-1], flush=True)


def _next_budget(candidate: Candidate, attempts: list[dict[str, Any]], least: int) -> int | None:
    tried = [attempt["steps"] for attempt in attempts]
    if candidate.steps not in tried:
        return candidate.steps
    reached, steps = share(attempts[-1]), attempts[-1]["steps"]
    steps = steps * 2 if reached < LOWEST else steps // 2 if reached > HIGHEST else steps
    return steps if steps not in tried and least <= steps <= candidate.max_steps else None


def main(*parts: str) -> None:
    prepare_process()
    rivals = {name: tuned(name) for name in RIVALS}
    fresh_rivals = {"control2": untuned("control2"), "ppo": rivals["ppo"]}
    for part in parts or [""]:
        for candidate in (x for x in CANDIDATES if part in x.env):
            examine(candidate, rivals, LEAST_STEPS)
        for candidate in (x for x in FRESH_CANDIDATES if part in x.env):
            examine(candidate, fresh_rivals, FRESH_LEAST_STEPS)


if __name__ == "__main__":
    main(*sys.argv[1:])
