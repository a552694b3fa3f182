"""Problems from reasoning-gym's generators (Stojanovski et al. 2025).

Its data sets of neighbouring seeds share their problems, and a small generator repeats itself. So a
hash of the question decides a problem's split, whatever the seed and the options.
"""

import functools
import importlib
import random
import shlex
import sys
import warnings
from typing import Any

from disco._src.core.conversation import Message
from disco._src.core.errors import InputError, check_known, describe
from disco._src.core.imports import blaming
from disco._src.envs.names import split_options
from disco._src.language.tasks.answers import answer_like
from disco._src.language.tasks.base import Task, digest_of

_SPLIT_BY_HASH = ("test", "validation", *["train"] * 6)
_SIZE = 2**31
_MOST_DRAWS = 512


class Generator:
    def __init__(self, name: str):
        """`name` is a data set's, with any options after a colon."""
        self.family, self.options = split_options(name)
        try:
            with warnings.catch_warnings(action="ignore"):  # Some of its dependencies are old.
                library = importlib.import_module("reasoning_gym")
        except ImportError as error:
            raise InputError(
                f"these tasks need reasoning-gym ({describe(error)}); run: "
                f"{shlex.quote(sys.executable)} -m pip install reasoning-gym"
            ) from error
        check_known("data set of reasoning-gym", [self.family], library.factory.DATASETS)
        if self.options.keys() & {"seed", "size"}:
            raise InputError(f"{name} sets seed or size; write --config.seed or tasks.test_size")
        self._create = functools.partial(library.create_dataset, self.family, **self.options)
        with blaming(f"reasoning-gym's {name}"):
            self._grader = self._create(seed=0, size=1)

    def generate(self, split: str, rng: random.Random) -> Task:
        for _ in range(_MOST_DRAWS):
            with blaming(f"reasoning-gym's {self.family}"):
                entry = self._create(seed=rng.randrange(_SIZE), size=1)[0]
            question, answer = entry["question"], entry["answer"]
            if _SPLIT_BY_HASH[int(digest_of(question), 16) % len(_SPLIT_BY_HASH)] == split:
                grade = functools.partial(self._grade, entry)
                answer = None if answer is None else str(answer)
                prompt = (Message("user", question),)
                return Task(prompt, entry, self.family, answer=answer, grade=grade)
        raise InputError(
            f"{self.family} has too few questions for a {split} split; widen its options"
        )

    def _grade(self, entry: dict[str, Any], words: str) -> float:
        """Some generators pay a part for an answer that only contains the right one."""
        try:
            return self._grader.score_answer(answer_like(str(entry["answer"]), words), entry)
        except Exception:  # It cannot parse the answer. To leave that out would raise the score.
            return 0.0
