"""Runs Disco103 and the baselines on known environments, and writes their tables and figure.

    python -m benchmarks.suites [STAGE...]

Results are kept under runs/benchmarks, and a second call does only what is missing. With stages
named it runs just those, so that several processes can share the work, and leaves the page alone.
"""

import sys
from collections.abc import Sequence
from pathlib import Path

from benchmarks import suites_page
from disco._src.cli import evaluate, meta_train
from disco._src.core.errors import unknown_name

WORKDIR = Path("runs/benchmarks")
QUICKSTART = WORKDIR / "discovery" / "rule.npz"

CLASSIC = ("gymnax/CartPole-v1", "gymnax/Acrobot-v1")
BREAKOUT, SPACE_INVADERS = "gymnax/Breakout-MinAtar", "gymnax/SpaceInvaders-MinAtar"
MEMORY_CHAIN = "gymnax/MemoryChain-bsuite"
# Each game, with the steps of `ppo` and of `disco103`.
OTHER_LIBRARIES = {
    "craftax/Craftax-Classic-Symbolic-v1": (200_000, 10_000),
    "jumanji/Game2048-v1": (300_000, 10_000),
    "gymnasium/FrozenLake-v1": (150_000, 10_000),
    "atari/pong": (2_048, 56),
}


def _flags(rules: Sequence[object], envs: Sequence[str], seeds: int, *more: str) -> list[str]:
    names = [*(f"--rule={rule}" for rule in rules), *(f"--env={env}" for env in envs)]
    return [*names, f"--seeds={seeds}", *more]


def _at_equal_steps(*rules: object) -> list[list[str]]:
    return [
        _flags(rules, CLASSIC, 3, "--steps=200000"),
        _flags(rules, [BREAKOUT], 3, "--steps=500000"),
    ]


def _on_other_libraries(rule: str, column: int) -> list[list[str]]:
    # Emulating a hundred games of Pong would take longer than the rest together.
    few = {"atari/pong": ["--config.episodes=2"]}
    return [
        _flags([rule], [env], 1, f"--steps={steps[column]}", *few.get(env, []))
        for env, steps in OTHER_LIBRARIES.items()
    ]


# The flags of each call of `evaluate`, by the directory that it writes to.
STAGES = {
    "disco103": _at_equal_steps("disco103"),
    "quickstart": _at_equal_steps(QUICKSTART),
    "baselines": _at_equal_steps("ppo", "actor_critic", "q_lambda"),
    "ppo": [_flags(["ppo"], [*CLASSIC, BREAKOUT, SPACE_INVADERS], 5)],
    "disco103_cartpole": [_flags(["disco103"], CLASSIC[:1], 3)],
    "feed_forward": [_flags(["ppo"], [MEMORY_CHAIN], 3, "--steps=100000")],
    "recurrent": [
        _flags(
            ["ppo"], [MEMORY_CHAIN], 3, "--steps=100000", "--config.agent.network.memory_size=32"
        )
    ],
    "libraries": [*_on_other_libraries("ppo", 0), *_on_other_libraries("disco103", 1)],
}


def main(*stages: str) -> int:
    for stage in set(stages) - STAGES.keys():
        sys.exit(f"error: {unknown_name('stage', stage, STAGES)}")
    for stage in stages or STAGES:
        calls = [(evaluate, [*flags, f"--workdir={WORKDIR / stage}"]) for flags in STAGES[stage]]
        if stage == "quickstart":
            calls.insert(0, (meta_train, ["--config=quickstart", f"--workdir={QUICKSTART.parent}"]))
        for command, flags in calls:
            if status := command.main(flags):
                return status
    if not stages:
        suites_page.rewrite(WORKDIR, {str(QUICKSTART): "quickstart"})
    return 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
