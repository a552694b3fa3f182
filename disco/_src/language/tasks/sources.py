"""The tasks that a language model is trained or tested on."""

import collections
import functools
import random
from collections.abc import Callable
from typing import Any

from disco._src.core.errors import InputError, check_known
from disco._src.core.paths import user_path
from disco._src.language.shell import families
from disco._src.language.tasks import harbor
from disco._src.language.tasks.base import Task
from disco._src.language.tasks.reasoning import Generator
from disco._src.language.tasks.task_file import Uses, read_tasks

SHELL, REASONING_GYM, SEEDS = "shell", "reasoning_gym", "seeds"
SPLITS = families.SPLITS


def generator_of(name: str) -> str | None:
    """SHELL, REASONING_GYM or SEEDS, or None for the name of a file or a folder."""
    top = name.partition("/")[0]
    is_file = bool(user_path(name.partition(":")[0]).suffix)
    return top if top in (SHELL, REASONING_GYM, SEEDS) and not is_file else None


def held_out_from(name: str) -> str | None:
    """The test split of a generator other than the shell's."""
    if (top := generator_of(name)) in (None, SHELL):
        return None
    return "/".join(filter(None, [top, "test", _split_and_rest(name, "train")[1]]))


def _split_and_rest(name: str, default: str) -> tuple[str, str]:
    """Only reasoning-gym's names may leave out their split."""
    top, _, rest = name.partition("/")
    split, _, after = rest.partition("/")
    if top == REASONING_GYM and split not in SPLITS:
        return default, rest
    check_known(f"split of {top}", [split], SPLITS)
    return split, after


class TaskSource:
    """A split of generated tasks, or those that a file or a folder lists."""

    def __init__(self, name: str, uses: Uses, role: str = "train"):
        self.name = name
        self.listed: dict[str, list[Task]] = collections.defaultdict(list)
        self.generator = generator_of(name)
        self._options: dict[str, Any] = {}
        if self.generator:
            self._split, rest = _split_and_rest(name, role)
            self.name = f"{self.generator}/{self._split}"
            self.families, self._generate = self._generated(rest)
            return
        path = user_path(name)
        if not path.exists():
            raise InputError(
                f"the tasks {name} are no file or folder, and no name such as shell/train or "
                "reasoning_gym/chain_sum"
            )
        for task in harbor.read_folders(path) if path.is_dir() else read_tasks(path, uses):
            self.listed[task.family].append(task)
        self.families = list(self.listed)

    def _generated(
        self, rest: str
    ) -> tuple[list[str], Callable[[str, random.Random, float], Task]]:
        """Its families, and what makes a task of one, given the teacher's accuracy."""
        split = self._split
        if self.generator == REASONING_GYM:
            problems = Generator(rest)
            self._options = problems.options
            return [problems.family], lambda _, rng, __: problems.generate(split, rng)
        if self.generator == SEEDS:
            return ["episodes"], lambda family, rng, _: _seeded(family, split, rng)
        chosen = [rest] if rest else list(families.FAMILIES)
        check_known("family", chosen, families.FAMILIES)
        return chosen, lambda x, rng, accuracy: families.generate(x, split, rng, accuracy).as_task()

    def batch(self, stream: str, step: int, size: int, accuracy: float = 1.0) -> list[Task]:
        """The families take turns, and a file's tasks each come once before any comes again."""
        tasks = []
        for number in range(step * size, (step + 1) * size):
            turn, place = divmod(number, len(self.families))
            if listed := self.listed.get(family := self.families[place]):
                epoch, place = divmod(turn, len(listed))
                tasks.append(listed[shuffled(f"{stream} {family} {epoch}", len(listed))[place]])
            else:
                rng = random.Random(f"{stream} {family} {turn}")
                tasks.append(self._generate(family, rng, accuracy))
        return tasks

    def all(self, size: int) -> list[Task]:
        """A file's tasks, or `size` of each family that are always the same."""
        listed = [task for tasks in self.listed.values() for task in tasks]
        return listed or self.batch("test", 0, size * len(self.families))

    @functools.cached_property
    def example(self) -> Task:
        """All its tasks have the same kind of environment."""
        return self.all(1)[0]

    def content(self) -> object:
        """As JSON: what a file says, however it is laid out, or else the families."""
        if not self.listed:
            return [self.families, self._options] if self._options else self.families
        return [[task.columns, task.start] for task in self.all(1)]


def _seeded(family: str, split: str, rng: random.Random) -> Task:
    """For an environment that makes its own tasks. No two splits share a seed."""
    seed = rng.randrange(SPLITS.index(split), 2**31, len(SPLITS))
    return Task((), {"seed": seed}, family, start=str(seed), is_chat=True)


@functools.lru_cache(maxsize=64)
def shuffled(seed: str, count: int) -> list[int]:
    return random.Random(seed).sample(range(count), count)
