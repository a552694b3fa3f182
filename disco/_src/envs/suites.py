"""The built-in suites, from suite_files/: what an environment's name alone says of it."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from disco._src.envs.bsuite import names as bsuite
from disco._src.envs.names import split_options
from disco._src.envs.suite_file import read_suite_file

FOLDER = Path(__file__).parent / "suite_files"
_NAMES = (
    "classic",
    "minatar",
    "bsuite",
    "tools",
    "craftax",
    "jumanji",
    "mujoco",
    "playground",
    "atari",
)


class Suite(NamedTuple):
    steps: int  # Of each agent's training.
    games: dict[str, tuple[float, float]]  # By name, the scores that count as 0 and as 1.
    covers: str  # Others whose names match this pattern share the budget and the rules' defaults.
    scoring: dict[str, int]


def _read(name: str) -> Suite:
    file = read_suite_file(FOLDER / f"{name}.toml", name)
    assert file.shared.steps and file.covers, name
    games = {game.env: game.references for game in file.splits["test"] if game.references}
    return Suite(file.shared.steps, games, file.covers, file.shared.scoring)


NO_SUITE = Suite(300_000, {}, "", {})
SUITES = {name: _read(name) for name in _NAMES}
_REFERENCES = {
    split_options(name)[0]: scores
    for suite in SUITES.values()
    for name, scores in suite.games.items()
} | {"gymnax/FourRooms-misc": (0.45, 1)}


def expand(names: Iterable[str]) -> list[str]:
    """`names`, with each suite replaced by its environments, which all get its options."""
    envs = []
    for name in names:
        if bsuite.is_bsuite(name):
            envs += bsuite.expand(name)
            continue
        base, _, options = map(str.strip, name.partition(":"))
        if base not in SUITES or not (name.strip() == base or "=" in options):
            envs.append(name)
            continue
        for env in SUITES[base].games:
            envs.append(f"{env}{',' if ':' in env else ':'}{options}" if options else env)
    return list(dict.fromkeys(envs))


def suite_of(env: str) -> str | None:
    base, options = split_options(env)
    if base.startswith("gymnasium/") and "discretize" in options:  # That is another game.
        return None
    for name, suite in SUITES.items():
        if re.fullmatch(suite.covers, base) and ".py:" not in base:
            return name
    return None


def reference_scores(env: str) -> tuple[float, float] | None:
    """None for an environment outside the suites, or if its options may change its scores."""
    base, options = split_options(env)
    return (
        None if options.keys() - {"terminal_time_limit", "num_threads"} else _REFERENCES.get(base)
    )


def normalize(env: str, score: float) -> float | None:
    if (references := reference_scores(env)) is None:
        return None
    low, high = references
    return (score - low) / (high - low)
