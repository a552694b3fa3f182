"""The distribution of generated tasks, in three splits that share no task."""

import zlib

import numpy as np

from disco.envs.families import FAMILIES, NUM_STATES
from disco.envs.tabular import Tabular, TabularTask, exact_scores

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


def _draw_task(split: str, family: str, number: int, family_index: int) -> TabularTask:
    # Seeded by name, so that a task stays the same when families or tasks are added.
    rng = np.random.default_rng([zlib.crc32(f"{split}/{family}".encode()), number])
    while True:
        process = FAMILIES[family](rng)
        random, optimal = np.array(exact_scores(process))
        if optimal - random >= _MIN_SCORE_GAP:
            break
    scale = np.exp(rng.uniform(np.log(0.3), np.log(3.0)))
    noise = rng.choice([0.0, rng.uniform(0.1, 0.5)])
    process = process._replace(reward=scale * process.reward, reward_noise=scale * noise)
    return TabularTask(process, _observations(rng), exact_scores(process), family_index)


def generated(split: str, family: str | None = None) -> Tabular:
    """The tasks of one split: of every family, or of the one named."""
    families = tuple(FAMILIES) if family is None else (family,)
    tasks = [
        _draw_task(split, name, number, family_index)
        for family_index, name in enumerate(families)
        for number in range(TASKS_PER_FAMILY[split])
    ]
    return Tabular(tasks, families)
