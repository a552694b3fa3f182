"""Scores minidisco beside three rivals: a search on four games, then scores on six others.

    python -m benchmarks.held_out [STAGE/METHOD...]

The stages are `search` and `test`. Results are kept under runs/held_out, and a second call does
only what is missing. Without arguments it runs everything, and writes the tables and
figure. With them, several processes can share the work.
"""

import itertools
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks import pages
from disco._src.cli import evaluate
from disco._src.core.errors import unknown_name
from disco._src.envs import suites
from disco._src.evaluation.results import read_results
from disco._src.evaluation.summary import plots
from disco._src.evaluation.summary import scores as summary

WORKDIR = Path("runs/held_out")
TEST_SEEDS, SEARCH_SEED = 5, 100


class Board(NamedTuple):
    """Games of one size. Every method has the same torso on them, and one point of its search."""

    torso: tuple[int, ...]
    search_games: tuple[str, ...]
    search_steps: int
    test_games: dict[str, int]  # With the episodes that score them.
    test_steps: int


BOARDS = {
    "small": Board(
        (64, 64),
        ("gymnax/Catch-bsuite", "gymnax/CartPole-v1", "gymnax/Acrobot-v1"),
        150_000,
        {
            "gymnax/UmbrellaChain-bsuite": 40_000,  # An episode's return has a deviation of 3.
            "gymnax/DiscountingChain-bsuite:terminal_time_limit=True": 1000,
            "gymnax/FourRooms-misc": 1000,
        },
        300_000,
    ),
    "minatar": Board(
        (128, 128),
        ("gymnax/Breakout-MinAtar",),
        500_000,
        {f"gymnax/{game}-MinAtar": 100 for game in ("SpaceInvaders", "Asterix", "Freeway")},
        1_000_000,
    ),
}


class Method(NamedTuple):
    flags: tuple[str, ...]
    reuse_key: str
    reuses: tuple[int, int]


METHODS = {
    "minidisco": Method(("--rule=minidisco",), "updates_per_rollout", (4, 8)),
    "control": Method(
        ("--rule=minidisco", "--config.rule.hand_written_policy=True"),
        "updates_per_rollout",
        (4, 8),
    ),
    "ppo": Method(("--rule=ppo",), "epochs", (4, 8)),
    "actor_critic": Method(("--rule=actor_critic",), "updates_per_rollout", (2, 4)),
}
RATES = (1e-3, 2.5e-3, 6e-3)


class Point(NamedTuple):
    method: str
    board: str
    rate: float
    reuse: int

    @property
    def directory(self) -> Path:
        return WORKDIR / "search" / "-".join(map(str, self))

    def flags(self) -> list[str]:
        agent = {
            "network.image_encoder": "flat",
            "network.torso": BOARDS[self.board].torso,
            "network.layer_norm": "all",
            "learning_rate": self.rate,
            METHODS[self.method].reuse_key: self.reuse,
        }
        return [*METHODS[self.method].flags, *(f"--config.agent.{k}={v}" for k, v in agent.items())]

    def merit(self) -> float:
        """The mean of the final score and the curve's mean, as final scores alone often tie."""
        merits = []
        for run in read_results(self.directory):
            score = (run["score"] + np.nanmean(run["curve_returns"])) / 2
            merits.append(np.nan_to_num(suites.normalize(run["env"], score) or 0.0))
        return float(np.mean(merits))


def points(method: str, board: str) -> list[Point]:
    return [Point(method, board, *x) for x in itertools.product(RATES, METHODS[method].reuses)]


def best(method: str, board: str) -> Point:
    return max(points(method, board), key=Point.merit)


def search(method: str) -> Iterator[list[str]]:
    """The flags of each call of `evaluate`."""
    for name, board in BOARDS.items():
        for point in points(method, name):
            yield [
                *point.flags(),
                *(f"--env={game}" for game in board.search_games),
                *(f"--steps={board.search_steps}", "--seeds=1", f"--config.seed={SEARCH_SEED}"),
                f"--workdir={point.directory}",
            ]


def test(method: str) -> Iterator[list[str]]:
    yield from search(method)
    for name, board in BOARDS.items():
        for game, episodes in board.test_games.items():
            yield [
                *best(method, name).flags(),
                *(f"--env={game}", f"--steps={board.test_steps}", f"--seeds={TEST_SEEDS}"),
                *(f"--config.episodes={episodes}", f"--workdir={WORKDIR / 'test' / method}"),
            ]


def _search_row(method: str, board: str) -> Mapping[str, str]:
    row = {"method": f"`{method}`", "games": board}
    row["reuse"] = f"`{METHODS[method].reuse_key}` " + ", ".join(map(str, METHODS[method].reuses))
    for rate, at_rate in itertools.groupby(points(method, board), lambda point: point.rate):
        cells = (
            f"**{p.merit():.2f}**" if p == best(method, board) else f"{p.merit():.2f}"
            for p in at_rate
        )
        row[f"rate {rate:g}"] = ", ".join(cells)
    return row


def write_tables() -> None:
    records = [
        record | {"method": method}
        for method in METHODS
        for record in read_results(WORKDIR / "test" / method)
    ]
    scores = summary.normalized_scores(records)
    blocks = {
        "hardware": pages.hardware(WORKDIR / "test" / "minidisco"),
        "iqm": pages.markdown(summary.iqm_rows(scores)),
        "improvement": pages.markdown(summary.improvement_rows(scores)),
        "scores": pages.score_table(records),
        "search": pages.markdown([_search_row(m, board) for board in BOARDS for m in METHODS]),
    }
    pages.save(WORKDIR, blocks)
    with plots.styled():
        plots.learning_curves(records).savefig(WORKDIR / "curves.png", dpi=110)


def main(*names: str) -> int:
    parts = {f"{stage.__name__}/{m}": (stage, m) for stage in (search, test) for m in METHODS}
    for name in set(names) - parts.keys():
        sys.exit(f"error: {unknown_name('part', name, parts)}")
    for stage, method in map(parts.__getitem__, names or parts):
        for flags in stage(method):
            if status := evaluate.main(flags):
                return status
    if not names:
        write_tables()
    return 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
