"""The distributions of generated tasks, each in three splits that share no task."""

import zlib
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from disco._src.core.errors import InputError
from disco._src.core.types import Tree
from disco._src.envs.generated import (
    arcade,
    bins,
    graded,
    hidden,
    hills,
    juggle,
    motion,
    physics,
    quiz,
    race,
)
from disco._src.envs.generated.families import FAMILIES, NUM_STATES
from disco._src.envs.generated.tabular import Tabular, TabularTask, exact_scores
from disco._src.envs.generated.task_set import TaskSet

TASKS_PER_FAMILY = {"train": 100, "validation": 2, "test": 4}
_OBSERVATION_SIZE = 24
# Where optimal is closer to random than this, a normalised score would be mostly noise.
_MIN_SCORE_GAP = 0.3


def _observations(rng: np.random.Generator) -> np.ndarray:
    """[S, D]: a fixed code for each state, either dense or with two entries set."""
    if rng.random() < 0.5:
        return rng.normal(size=(NUM_STATES, _OBSERVATION_SIZE)) * rng.uniform(0.3, 1.0)
    pairs = np.stack(np.triu_indices(_OBSERVATION_SIZE, k=1), axis=1)
    return np.eye(_OBSERVATION_SIZE)[rng.choice(pairs, NUM_STATES, replace=False)].sum(axis=1)


def _tabular_task(family: str, rng: np.random.Generator, family_index: int) -> TabularTask:
    while True:
        process = FAMILIES[family](rng)
        random, optimal = np.array(exact_scores(process))
        if optimal - random >= _MIN_SCORE_GAP:
            break
    scale = np.exp(rng.uniform(np.log(0.3), np.log(3.0)))
    noise = process.reward_noise or rng.choice([0.0, rng.uniform(0.1, 0.5)])
    process = process._replace(reward=scale * process.reward, reward_noise=scale * noise)
    return TabularTask(process, _observations(rng), exact_scores(process), family_index)


class _Distribution(NamedTuple):
    """Families of tasks that share a shape."""

    families: tuple[str, ...]
    draw_task: Callable[[str, np.random.Generator, int], Tree]  # (family, rng, its index)
    build: Callable[[Sequence[Tree], tuple[str, ...]], TaskSet]
    build_continuous: Callable[[Sequence[Tree], tuple[str, ...]], TaskSet] | None = None


DISTRIBUTIONS = {
    "generated": _Distribution(tuple(FAMILIES), _tabular_task, Tabular),
    "physics": _Distribution(
        physics.FAMILIES, physics.draw_task, physics.Physics, physics.ContinuousPhysics
    ),
    "arcade": _Distribution(arcade.FAMILIES, arcade.draw_task, arcade.Arcade),
    "graded": _Distribution(tuple(graded.FAMILIES), graded.draw_task, graded.Graded),
    "motion": _Distribution(
        motion.FAMILIES, motion.draw_task, motion.Motion, motion.ContinuousMotion
    ),
    "bins": _Distribution(bins.FAMILIES, bins.draw_task, bins.Bins),
    "tolls": _Distribution(tuple(graded.TOLLS), graded.draw_task, graded.Graded),
    "hills": _Distribution(hills.FAMILIES, hills.draw_task, hills.Hills),
    "quiz": _Distribution(quiz.FAMILIES, quiz.draw_task, quiz.Quiz),
    "race": _Distribution(race.FAMILIES, race.draw_task, race.Race),
    "juggle": _Distribution(juggle.FAMILIES, juggle.draw_task, juggle.Juggle),
    "hidden": _Distribution(tuple(hidden.FAMILIES), hidden.draw_task, graded.Graded),
}


def generated(
    name: str,
    split: str,
    family: str | None = None,
    /,
    families: int | None = None,
    continuous: bool = False,
) -> TaskSet:
    """The tasks of one split: of the `family` named, or of the first `families`, by default all."""
    distribution = DISTRIBUTIONS[name]
    if not isinstance(continuous, int):
        raise InputError(f"continuous is True or False, not {continuous!r}")
    if (build := distribution.build_continuous if continuous else distribution.build) is None:
        raise InputError("only the physics and motion tasks have continuous actions")
    chosen = distribution.families if family is None else (family,)
    if families is not None and (type(families) is not int or not 1 <= families <= len(chosen)):
        raise InputError(f"families is a number from 1 to {len(chosen)}, not {families!r}")
    tasks = [
        distribution.draw_task(family, _task_rng(split, family, number), index)
        for index, family in enumerate(chosen[:families])
        for number in range(TASKS_PER_FAMILY[split])
    ]
    return build(tasks, chosen[:families])


def _task_rng(split: str, family: str, number: int) -> np.random.Generator:
    """Seeded by name, so that a task stays the same when families or tasks are added."""
    return np.random.default_rng([zlib.crc32(f"{split}/{family}".encode()), number])
