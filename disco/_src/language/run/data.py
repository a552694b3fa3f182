"""The episodes of a language model's warm-up: stored ones, or its tasks' solutions."""

import dataclasses
import hashlib
import itertools
import json
from collections.abc import Iterator
from typing import Any

import jax

from disco._src.core.errors import InputError, warn
from disco._src.core.paths import user_path
from disco._src.core.types import Tree
from disco._src.language.chat import ChatFormat
from disco._src.language.choices import Choice
from disco._src.language.episodes import Episode, episode_of, has_own_tokens, length_of
from disco._src.language.learning import label
from disco._src.language.model import LanguageModel, ModelSettings
from disco._src.language.pretrained import folder as model_folder
from disco._src.language.pretrained import weights as pretrained
from disco._src.language.run.checks import check_within, needs_of_plans
from disco._src.language.run.config import LanguageConfig
from disco._src.language.sampling import Sampler
from disco._src.language.shell import families
from disco._src.language.tasks.base import Task, digest_of
from disco._src.language.tasks.rewards import Progress
from disco._src.language.tasks.sources import TaskSource, shuffled
from disco._src.runtime.progress import say
from disco._src.traces import formats as trace_formats
from disco._src.traces.chats.chat import to_chat
from disco._src.traces.convert import is_foreign
from disco._src.traces.selection import Selection
from disco._src.traces.store import distinct_files
from disco._src.traces.trace import Origin, Trace

MAX_EPISODES = 2**18  # Of a warm-up, which holds their text in memory.
TEST_USE = ", test on "  # In the name of a test's traces, which a copy or an export keeps.
_PLAIN_TEMPLATE: tuple[Any, ...] = (None, {}, {"enable_thinking": False})  # As chats are rendered.


class WarmupData:
    def __init__(self, config: LanguageConfig, tasks: TaskSource, sampler: Sampler):
        """Reads the episodes and the teacher. `check` looks at those that would be learned from."""
        self._config, self._tasks, self._sampler = config, tasks, sampler
        settings, chat = config.warmup, sampler.chat
        self.stored = list(itertools.islice(self._read(), MAX_EPISODES + 1))
        if len(self.stored) > MAX_EPISODES:
            raise InputError(f"warmup.data is past the limit of {MAX_EPISODES:,} episodes")
        if settings.data and not self.stored:
            raise InputError(
                "warmup.data leaves no answer to learn from. A test's episodes, rejected answers "
                "and those of weight 0 are never used"
            )
        if not settings.data and not all(x.solution for x in tasks.all(1)):
            raise InputError(
                f"a task in {tasks.name} has no solution to imitate; give each one, or set "
                "warmup.data, or warmup.steps=0"
            )
        self._solved: dict[str, Trace] = {}  # A file's tasks, by their digest.
        self.teacher: tuple[LanguageModel, Tree] | None = None
        if settings.method == "distillation" and settings.teacher:
            self.teacher = _load_teacher(settings.teacher, config.model, chat)
        elif settings.method == "distillation" and not (
            self.stored and all(has_own_tokens(trace, chat) for trace in self.stored)
        ):
            raise InputError(
                "distillation needs warmup.teacher, or as warmup.data the traces of a model with "
                "the same vocabulary"
            )

    def digest(self) -> str:
        """Of the stored episodes, in their order."""
        digest = hashlib.sha256()
        for trace in self.stored:
            messages = to_chat(trace, "openai", bare=True)["messages"]
            digest.update(json.dumps([messages, trace.reward]).encode())
            for array in jax.tree.leaves(trace.rollout):
                digest.update(array.tobytes())
        return digest.hexdigest()[:16]

    def check(self) -> None:
        """Refuses, before the first update, an episode that a later one could not learn whole."""
        settings = self._config.warmup
        if not (available := len(self.stored) or sum(map(len, self._tasks.listed.values()))):
            return
        # By then the largest family has come round, however the families take turns.
        enough = available * (1 if self.stored else len(self._tasks.families))
        used = self._traces(0, min(settings.steps * settings.batch_size, enough))
        chat, most = self._sampler.chat, self._sampler.model.architecture.max_position_embeddings
        longest = max({id(x): x for x in used}.values(), key=lambda x: length_of(x, chat))
        if (length := length_of(longest, chat)) > most:
            raise InputError(
                f"an episode of the warm-up has {length:,} tokens, and the model reads {most:,}; "
                "remove the longer ones"
            )
        episode_of(longest, chat, settings.max_tokens)  # It refuses one that is past that.

    def batch(self, step: int) -> list[Episode]:
        config, chat = self._config, self._sampler.chat
        traces = self._traces(step, config.warmup.batch_size)
        episodes = [episode_of(trace, chat, config.warmup.max_tokens) for trace in traces]
        if self.teacher is not None:
            label(*self.teacher, episodes, config.episodes.temperature)
        elif config.warmup.method != "distillation":
            for episode in episodes:
                episode.choices = [Choice.certain(x.tokens[0]) for x in episode.choices]
        return episodes

    def _traces(self, step: int, size: int) -> list[Trace]:
        config, stored = self._config, self.stored
        stream = f"warmup {config.seed}"
        if stored:
            places = (divmod(n, len(stored)) for n in range(step * size, (step + 1) * size))
            return [stored[shuffled(f"{stream} {epoch}", len(stored))[at]] for epoch, at in places]
        tasks = self._tasks.batch(stream, step, size, config.warmup.teacher_accuracy)
        return list(map(self._solve if self._tasks.listed else self._demonstrate, tasks))

    def _read(self) -> Iterator[Trace]:
        settings, tests, rejected = self._config.warmup, 0, 0
        for trace in _read_sources(settings.data):
            if (chat := trace.conversation) is None:
                raise InputError(f"the traces of {trace.origin.name} have no text to learn from")
            if TEST_USE in trace.origin.name:
                tests += 1
                continue
            if chat.options.get("label") is False:
                rejected += 1
                continue
            if trace.reward is None and (settings.method == "awr" or settings.rewarded_only):
                raise InputError(f"a chat in {trace.origin.name} has no reward to weigh it by")
            if (options := chat.options.get("chat_template_kwargs")) not in _PLAIN_TEMPLATE:
                raise InputError(
                    f"a chat in {trace.origin.name} has the chat_template_kwargs {options!r:.60}, "
                    "which are not supported; remove them"
                )
            answers = [x for x in chat.messages[1:] if x.role == "assistant"]
            if any(x.thought for x in answers) and not self._sampler.chat.thinks:
                warn(
                    f"the thoughts in {trace.origin.name} are left out, as episodes.thinking is off"
                )
            for weight in {x.weight for x in answers} - {None, 0, 1}:
                raise InputError(
                    f"an answer in {trace.origin.name} has the weight {weight:g}; write 0 or 1, or "
                    "give each chat a reward and set warmup.method=awr"
                )
            wanted = not settings.rewarded_only or (trace.reward or 0) > 0
            if wanted and any(x.weight != 0 for x in answers):
                yield trace
        for count, kind in (tests, "episodes of a test"), (rejected, "rejected answers"):
            if count:
                say(f"The warm-up leaves out {count:,} {kind}.")

    def _demonstrate(self, task: Task) -> Trace:
        sampler, reply = self._sampler, ""
        session = sampler.session(task)
        session.begin(sampler.settings.system or "")
        for turn in task.solution:
            text = turn.replace(families.OUTPUT, next(iter(reply.split()), ""))
            if not session.take_turn(sampler.chat.from_shell(text), sampler.shortened):
                break
            reply = session.messages[-1].content
        session.finish()
        [score] = sampler.rewards.score([session], Progress())
        if score.total is None and task.solution:
            reason = score.fault or "every reward is None"
            raise InputError(f"the solution of {task.text[:40]!r} has no reward: {reason}")
        return Trace(Origin("solutions"), "", reward=score.total, conversation=session.conversation)

    def _solve(self, task: Task) -> Trace:
        """A user's solution, which must be playable, and right if it is to be imitated."""
        if (key := digest_of(task.columns)) in self._solved:
            return self._solved[key]
        sampler, name = self._sampler, self._tasks.name
        trace = self._solved[key] = self._demonstrate(task)
        assert trace.conversation is not None and trace.reward is not None
        messages = trace.conversation.messages
        turns = [sampler.chat.spoken_text(x) for x in messages if x.role == "assistant"]
        check_within(needs_of_plans([turns], sampler.chat), sampler.settings, name)
        if self._config.warmup.method == "imitation" and trace.reward <= 0:
            # A user's rewards may all be costs, so there it only has to beat giving no answer.
            idle = self._demonstrate(dataclasses.replace(task, solution=())).reward or 0
            idle = idle if sampler.rewards.functions else 0
            if trace.reward <= idle:
                seen = " | ".join(
                    sampler.chat.spoken_text(x) for x in messages if x.role in ("assistant", "tool")
                )
                raise InputError(
                    f"the solution of {task.text[:40]!r} in {name} earns {trace.reward:g}, and "
                    f"went {seen!r:.200}; correct it or its check, or raise "
                    "episodes.max_reply_tokens if a reply lost its middle"
                )
        return trace


def _read_sources(names: tuple[str, ...]) -> Iterator[Trace]:
    """Folders of traces, and then files of chats. What is named twice comes once."""
    yield from Selection([x for x in names if not is_foreign(x)], "all", False).read()
    for path in distinct_files(map(user_path, filter(is_foreign, names)), by_name=False):
        if path.suffix.lower() == ".npz":
            raise InputError(f"{path} is no shard of traces; the command convert imports arrays")
        yield from trace_formats.read_chats(path, for_training=True)


def _load_teacher(name: str, own: ModelSettings, chat: ChatFormat) -> tuple[LanguageModel, Tree]:
    adapter = user_path(name)
    is_adapter = (adapter / model_folder.ADAPTER_CONFIG).is_file()
    # A new adapter changes nothing.
    whole = {"name": name, "revision": None, "adapter": None, "lora_rank": 1}
    changes = pretrained.adapter_settings(adapter) if is_adapter else whole
    settings = own.updated(changes, "the teacher's ")
    folder = model_folder.find_model(settings.name, settings.revision)
    if pretrained.read_chat_format(folder).digest != chat.digest:
        raise InputError(f"the teacher {name} has another vocabulary than {own.name}")
    model = pretrained.read_model(folder, settings)
    if is_adapter:
        return model, pretrained.read_adapter(adapter, model)
    return model, model.init(jax.random.key(0))
