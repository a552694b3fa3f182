"""Named suites of environments, with their step budgets and the scores that normalise them.

docs/evaluation.md gives the source of every figure.
"""

from collections.abc import Iterable
from typing import NamedTuple

from disco._src.envs.atari_scores import RANDOM_AND_HUMAN
from disco._src.envs.names import split_options


class Suite(NamedTuple):
    steps: int  # Of each agent's training.
    games: dict[str, tuple[float, float]]  # By name, the scores that count as 0 and as 1.
    prefix: str  # Others with this prefix and suffix share the budget and the rules' defaults.
    suffix: str | tuple[str, ...] = ""
    scoring: dict[str, int] = {}  # noqa: RUF012 (never changed)


_MUJOCO_GAMES = ("Ant", "HalfCheetah", "Hopper", "Humanoid", "Swimmer", "Walker2d")
_PLAYGROUND_GAMES = ("CartpoleSwingup", "PointMass", "ReacherEasy", "CheetahRun", "WalkerWalk")
NO_SUITE = Suite(300_000, {}, "")
SUITES = {
    "classic": Suite(
        500_000,
        {
            "gymnax/CartPole-v1": (22.4, 500),
            "gymnax/Acrobot-v1": (-499, -80),
            "gymnax/MountainCar-v0": (-200, -118),
        },
        "gymnax/",
        ("-v0", "-v1"),
    ),
    "minatar": Suite(
        1_500_000,
        {
            "gymnax/Breakout-MinAtar": (0.4, 28),
            "gymnax/SpaceInvaders-MinAtar": (4.1, 131),
            "gymnax/Asterix-MinAtar": (0.5, 15),
            "gymnax/Freeway-MinAtar": (0.4, 58),
        },
        "gymnax/",
        "-MinAtar",
    ),
    "bsuite": Suite(
        300_000,
        {
            "gymnax/Catch-bsuite": (-0.6, 1),
            "gymnax/DeepSea-bsuite": (-0.001, 0.99),
            "gymnax/MemoryChain-bsuite": (0, 1),
            "gymnax/UmbrellaChain-bsuite": (0, 1),
            "gymnax/DiscountingChain-bsuite:terminal_time_limit=True": (1.02, 1.1),
        },
        "gymnax/",
        "-bsuite",
    ),
    "tools": Suite(
        4_000_000,
        {
            "tools/longest_file": (0.2, 1),
            "tools/find_word": (0.166, 1),
            "tools/follow_chain": (0.165, 1),
        },
        "tools/",
        scoring={"episodes": 2000},
    ),
    "craftax": Suite(1_000_000, {"craftax/Craftax-Classic-Symbolic-v1": (1.4, 22)}, "craftax/"),
    "jumanji": Suite(
        1_000_000, {"jumanji/Snake-v1": (6.2, 143), "jumanji/Maze-v0": (0.29, 1)}, "jumanji/"
    ),
    "mujoco": Suite(
        1_000_000,
        {
            "gymnasium/HalfCheetah-v5": (-280.2, 12_135),
            "gymnasium/Hopper-v5": (-20.3, 3234.3),
            "gymnasium/Walker2d-v5": (1.6, 4592.3),
        },
        "gymnasium/",
        tuple(f"/{game}-v{version}" for game in _MUJOCO_GAMES for version in (4, 5)),
        scoring={"episodes": 32},
    ),
    "playground": Suite(
        2_000_000,
        {f"playground/{game}": (0, 1000) for game in _PLAYGROUND_GAMES},
        "playground/",
        scoring={"episodes": 32},
    ),
    "atari": Suite(
        50_000_000,
        {f"atari/{game}": scores for game, scores in RANDOM_AND_HUMAN.items()},
        "atari/",
        scoring={"episodes": 32, "max_episode_steps": 27_000},  # Half an hour of play.
    ),
}
_REFERENCES = {
    split_options(name)[0]: scores
    for suite in SUITES.values()
    for name, scores in suite.games.items()
} | {"gymnax/FourRooms-misc": (0.45, 1)}


def expand(names: Iterable[str]) -> list[str]:
    """`names`, with each suite replaced by its environments, which all get its options."""
    envs = []
    for name in names:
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
        if base.startswith(suite.prefix) and base.endswith(suite.suffix) and ".py:" not in base:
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
