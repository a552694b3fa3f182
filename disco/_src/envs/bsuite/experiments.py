"""bsuite's 23 experiments, each with its categories and its settings in bsuite's order."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from disco._src.core.types import Tree
from disco._src.envs.bsuite import basic, chains, control
from disco._src.envs.bsuite.game import Game
from disco._src.envs.bsuite.mnist_files import read_digits

CATEGORIES = (
    "basic",
    "credit_assignment",
    "exploration",
    "generalization",
    "memory",
    "noise",
    "scale",
)
MNIST = "mnist_bandit"
_RUNS = range(20)
_RUNS_AT_A_LEVEL = range(4)
_NOISES = (0.1, 0.3, 1.0, 3.0, 10.0)
_SCALES = (0.001, 0.03, 1.0, 30.0, 1000.0)
_SIZES = range(10, 51, 2)
_LENGTHS = (*range(1, 11), 12, 14, 17, 20, 25, *range(30, 101, 10))


class Row(NamedTuple):
    """One setting."""

    value: Any  # What its game is made from: a size, a length, a seed, or just its number.
    scale: float = 1.0
    noise: float = 0.0


class Experiment(NamedTuple):
    game: str  # What other libraries call it.
    make: Callable[[Any], tuple[Game, Tree]]  # From a row's value, or for MNIST from its folder.
    rows: Sequence[Row]
    categories: tuple[str, ...]

    @property
    def episodes(self) -> int:
        """The budget of each setting."""
        return Game.episodes if self.game == MNIST else self.make(self.rows[0].value)[0].episodes


class Place(NamedTuple):
    """Where a setting stands."""

    name: str  # The experiment's.
    experiment: Experiment
    row: Row


def _bandit(seed: int) -> tuple[Game, Tree]:
    game = basic.Bandit()
    return game, game.shuffled(seed)


def _mnist(folder: str) -> tuple[Game, Tree]:
    return basic.Mnist(), read_digits(folder)


def _deep_sea(is_stochastic: bool, size: int) -> tuple[Game, Tree]:
    game = chains.DeepSea(size)
    return game, game.sea(is_stochastic)


def _swingup(number: int) -> tuple[Game, Tree]:
    difficulty = number / len(_RUNS)
    return control.Swingup(), control.Target(np.float32(difficulty), np.float32(1 - difficulty))


def _discounting_chain(number: int) -> tuple[Game, Tree]:
    game = chains.DiscountingChain()
    return game, np.int32(number % game.num_actions)


def _over(
    values: Sequence[int], game: str, make: Callable[[Any], Any], *categories: str
) -> Experiment:
    return Experiment(game, make, [*map(Row, values)], categories)


def _thrice(
    name: str, game: str, make: Callable[[Any], Any], *categories: str
) -> dict[str, Experiment]:
    """A basic experiment, the same with noisy rewards, and the same with scaled ones."""
    noisy = [Row(run, noise=level) for level in _NOISES for run in _RUNS_AT_A_LEVEL]
    scaled = [Row(run, scale=level) for level in _SCALES for run in _RUNS_AT_A_LEVEL]
    return {
        name: _over(_RUNS, game, make, "basic", *categories),
        f"{name}_noise": Experiment(game, make, noisy, ("noise", *categories[:1])),
        f"{name}_scale": Experiment(game, make, scaled, ("scale", *categories[:1])),
    }


EXPERIMENTS: dict[str, Experiment] = {
    **_thrice("bandit", "simple_bandit", _bandit),
    **_thrice(
        "cartpole",
        "cartpole",
        lambda _: (control.Cartpole(), None),
        "generalization",
        "credit_assignment",  # bsuite leaves it off the noisy and the scaled one.
    ),
    "cartpole_swingup": _over(_RUNS, "cartpole_swingup", _swingup, "exploration", "generalization"),
    **_thrice("catch", "catch", lambda _: (basic.Catch(), None), "credit_assignment"),
    "deep_sea": _over(_SIZES, "deep_sea", functools.partial(_deep_sea, False), "exploration"),
    "deep_sea_stochastic": _over(
        _SIZES, "deep_sea", functools.partial(_deep_sea, True), "exploration", "noise"
    ),
    "discounting_chain": _over(_RUNS, "discounting_chain", _discounting_chain, "credit_assignment"),
    "memory_len": _over(
        _LENGTHS, "memory_chain", lambda delay: (chains.MemoryChain(1), np.int32(delay)), "memory"
    ),
    "memory_size": _over(
        [bits for bits in _LENGTHS if bits <= 40],
        "memory_chain",
        lambda bits: (chains.MemoryChain(bits), np.int32(2)),
        "memory",
    ),
    **_thrice("mnist", MNIST, _mnist, "generalization"),
    **_thrice(
        "mountain_car", "mountain_car", lambda _: (control.MountainCar(), None), "generalization"
    ),
    "umbrella_distract": _over(
        _LENGTHS,
        "umbrella_chain",
        lambda distractors: (chains.UmbrellaChain(distractors), np.int32(20)),
        "credit_assignment",
        "noise",
    ),
    "umbrella_length": _over(
        _LENGTHS,
        "umbrella_chain",
        lambda length: (chains.UmbrellaChain(20), np.int32(length)),
        "credit_assignment",
        "noise",
    ),
}

# By bsuite's own name for each.
SETTINGS = {
    f"{name}/{number}": Place(name, experiment, row)
    for name, experiment in EXPERIMENTS.items()
    for number, row in enumerate(experiment.rows)
}


def _sample(experiment: Experiment) -> Sequence[int]:
    """The numbers of about a third of its settings, spread evenly over its range."""
    numbers = range(len(experiment.rows))
    if any(row.noise or row.scale != 1 for row in experiment.rows):
        return numbers[::2]  # Two runs at each level.
    if "basic" in experiment.categories or experiment.game == "discounting_chain":
        return numbers[:5]  # The rest are like these.
    return numbers[1::3]


QUICK = {name: _sample(experiment) for name, experiment in EXPERIMENTS.items()}
