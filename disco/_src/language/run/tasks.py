"""The tasks that a language model is trained or tested on."""

import collections
import functools
import random

from disco._src.core.errors import InputError, check_known
from disco._src.core.paths import user_path
from disco._src.language.shell import families
from disco._src.language.shell.task_file import read_tasks
from disco._src.language.shell.tasks import Task


class TaskSource:
    """A split of the generated tasks, one family of it, or a file."""

    def __init__(self, name: str, has_own_reward: bool):
        self.name, self.path = name, user_path(name)
        self.listed: dict[str, list[Task]] = collections.defaultdict(list)
        top, _, rest = name.partition("/")
        if top == "shell" and not self.path.suffix:
            self._split, _, family = rest.partition("/")
            check_known("split of shell", [self._split], families.SPLITS)
            self.families = [family] if family else list(families.FAMILIES)
            check_known("family", self.families, families.FAMILIES)
            self.name = f"shell/{self._split}"
        elif self.path.is_file():
            for task in read_tasks(self.path, has_own_reward):
                self.listed[task.family].append(task)
            self.families = list(self.listed)
        else:
            raise InputError(f"the tasks {name} are no file, and no split such as shell/train")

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
                tasks.append(families.generate(family, self._split, rng, accuracy))
        return tasks

    def all(self, size: int) -> list[Task]:
        """A file's tasks, or `size` of each family that are always the same."""
        listed = [task for tasks in self.listed.values() for task in tasks]
        return listed or self.batch("test", 0, size * len(self.families))

    def content(self) -> object:
        """As JSON: what a file says, however it is laid out, or else the families."""
        return [task.model_dump() for task in self.all(1)] if self.listed else self.families


@functools.lru_cache(maxsize=64)
def shuffled(seed: str, count: int) -> list[int]:
    return random.Random(seed).sample(range(count), count)
