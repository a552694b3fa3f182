"""What a language model learns from: tasks, and episodes for its warm-up."""

import collections
import functools
import itertools
import random
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax

from disco._src.core.errors import InputError, check_known, warn
from disco._src.core.types import Tree
from disco._src.envs.shell import families
from disco._src.envs.shell.tasks import Session, Task
from disco._src.language.chat import ChatFormat
from disco._src.language.choices import Choice
from disco._src.language.episodes import Episode, episode_of, has_own_tokens
from disco._src.language.model import LanguageModel, ModelSettings
from disco._src.language.sampling import Sampler, label
from disco._src.runs.convert import read_source
from disco._src.runs.lm_config import LanguageConfig
from disco._src.storage import pretrained
from disco._src.storage.task_file import read_tasks
from disco._src.traces.trace import Origin, Trace

MAX_EPISODES = 2**18  # Of a warm-up, which holds their text in memory.


class TaskSource:
    """A split of the generated tasks, one family of it, or a file."""

    def __init__(self, name: str, has_own_reward: bool):
        self.name, self.path = name, Path(name).expanduser()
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
                tasks.append(listed[_order(f"{stream} {family} {epoch}", len(listed))[place]])
            else:
                rng = random.Random(f"{stream} {family} {turn}")
                tasks.append(families.generate(family, self._split, rng, accuracy))
        return tasks

    def all(self, size: int) -> list[Task]:
        """A file's tasks, or `size` of each family that are always the same."""
        listed = [task for tasks in self.listed.values() for task in tasks]
        return listed or self.batch("test", 0, size * len(self.families))


@functools.lru_cache(maxsize=64)
def _order(seed: str, count: int) -> list[int]:
    return random.Random(seed).sample(range(count), count)


class WarmupData:
    def __init__(self, config: LanguageConfig, tasks: TaskSource, sampler: Sampler):
        self._config, self._tasks, self._sampler = config, tasks, sampler
        settings, chat = config.warmup, sampler.chat
        self._traces = list(itertools.islice(self._read(), MAX_EPISODES + 1))
        if len(self._traces) > MAX_EPISODES:
            raise InputError(f"warmup.data is past the limit of {MAX_EPISODES:,} episodes")
        if settings.data and not self._traces:
            raise InputError("warmup.data leaves no answer to learn from")
        if not settings.data and not all(x.solution for x in tasks.all(1)):
            raise InputError(
                f"a task in {tasks.name} has no solution to imitate; give each one, or set "
                "warmup.data, or warmup.steps=0"
            )
        for task in tasks.all(1) if tasks.listed and not settings.data else ():
            _warn_if_unplayable(task, sampler)
        self._teacher: tuple[LanguageModel, Tree] | None = None
        if settings.method == "distillation" and settings.teacher:
            self._teacher = _load_teacher(settings.teacher, config.model, chat)
        elif settings.method == "distillation" and not (
            self._traces and all(has_own_tokens(trace, chat) for trace in self._traces)
        ):
            raise InputError(
                "distillation needs warmup.teacher, or as warmup.data the traces of a model with "
                "the same vocabulary"
            )

    def batch(self, step: int) -> list[Episode]:
        """Those of which nothing is left after the cut are left out."""
        config, size = self._config, self._config.warmup.batch_size
        stream, stored = f"warmup {config.seed}", self._traces
        if stored:
            places = (divmod(n, len(stored)) for n in range(step * size, (step + 1) * size))
            traces = [stored[_order(f"{stream} {epoch}", len(stored))[at]] for epoch, at in places]
        else:
            tasks = self._tasks.batch(stream, step, size, config.warmup.teacher_accuracy)
            traces = list(map(self._demonstrate, tasks))
        episodes = [episode_of(x, self._sampler.chat, config.warmup.max_tokens) for x in traces]
        if not (episodes := [episode for episode in episodes if episode.nodes]):
            raise InputError("no answer of a batch starts within warmup.max_tokens; raise that")
        if self._teacher is not None:
            label(*self._teacher, episodes, config.episodes.temperature)
        elif config.warmup.method != "distillation":
            for episode in episodes:
                episode.choices = [Choice.certain(x.tokens[0]) for x in episode.choices]
        return episodes

    def _read(self) -> Iterator[Trace]:
        settings = self._config.warmup
        for trace in (x for name in settings.data for x in read_source(Path(name).expanduser())):
            if trace.conversation is None:
                raise InputError(f"the traces of {trace.origin.name} have no text to learn from")
            if trace.reward is None and (settings.method == "awr" or settings.rewarded_only):
                raise InputError(f"a chat in {trace.origin.name} has no reward to weigh it by")
            answers = [x for x in trace.conversation.messages[1:] if x.role == "assistant"]
            if any(x.thought for x in answers):
                warn(f"the thoughts in {trace.origin.name} are left out")
            if any(x.weight not in (None, 0, 1) for x in answers):
                warn(f"in {trace.origin.name}, a weight other than 0 counts as 1")
            wanted = not settings.rewarded_only or (trace.reward or 0) > 0
            if wanted and any(x.weight != 0 for x in answers):
                yield trace

    def _demonstrate(self, task: Task) -> Trace:
        sampler = self._sampler
        session = Session(task, sampler.sandbox, sampler.settings.system)
        reply: Any = ""
        for turn in task.solution:
            text = turn.replace(families.OUTPUT, next(iter(reply.split()), ""))
            if (reply := session.take_turn(text, sampler.shortened)) is None:
                break
        reward = session.reward(sampler.reward)
        if self._tasks.listed and reward <= 0:
            warn(f"some solutions in {self._tasks.name} earn no reward, and are still imitated")
        return Trace(Origin("solutions"), "", reward=reward, conversation=session.conversation)


def _warn_if_unplayable(task: Task, sampler: Sampler) -> None:
    lengths = [len(sampler.chat.turn(x)) for x in task.solution if families.OUTPUT not in x]
    for key, size in ("max_turns", len(task.solution)), ("max_turn_tokens", max([0, *lengths])):
        if size > (cap := getattr(sampler.settings, key)):
            warn(f"some solutions are past episodes.{key} = {cap}, so the model cannot play them")


def _load_teacher(name: str, own: ModelSettings, chat: ChatFormat) -> tuple[LanguageModel, Tree]:
    adapter = Path(name).expanduser()
    is_adapter = (adapter / pretrained.ADAPTER_CONFIG).is_file()
    changes = pretrained.adapter_settings(adapter) if is_adapter else {"name": name, "lora_rank": 1}
    settings = own.updated(changes, "the teacher's ")
    folder = pretrained.find_model(settings.name)
    if pretrained.read_chat_format(folder).digest != chat.digest:
        raise InputError(f"the teacher {name} has another vocabulary than {own.name}")
    model = pretrained.read_model(folder, settings)
    return model, pretrained.read_adapter(adapter, model) if is_adapter else model.init(
        jax.random.key(0)
    )
