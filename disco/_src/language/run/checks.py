"""Finds what would make a language model's score mean nothing: a leak, or a limit too low."""

from collections.abc import Iterable, Iterator, Mapping, Sequence

from disco._src.core.errors import InputError
from disco._src.language.chat import ChatFormat
from disco._src.language.run.config import LanguageConfig
from disco._src.language.run.tasks import TaskSource
from disco._src.language.sampling import EpisodeSettings
from disco._src.language.shell import families
from disco._src.language.shell.tasks import Task, is_command
from disco._src.traces.trace import Trace

_MOST_COMPARED = 2**15  # Generated training tasks that a file of test tasks is compared with.


def find_leak(
    config: LanguageConfig, train: TaskSource, test: TaskSource, stored: Sequence[Trace]
) -> str | None:
    """A sentence on a test task that is trained on. A task is its prompt and its files."""
    imitates_tasks = config.warmup.steps and not config.warmup.data
    trains_on_tasks = config.steps or imitates_tasks
    if trains_on_tasks and not test.listed and train.name == test.name:
        for family in set(train.families) & set(test.families):
            return f"tasks.train and tasks.test are both drawn from {test.name}/{family}"
    tested = {_opening(task) for task in test.all(config.tasks.test_size)}
    trained = set(map(_opening, _trained_tasks(config, train, test)))
    if trains_on_tasks and (shared := tested & trained):
        return f"the task {min(shared)[0][:40]!r} is in both {train.name} and {test.name}"
    # A chat does not say what files it had, so only a prompt that training lacks gives it away.
    prompts = {prompt for prompt, _ in tested} - {prompt for prompt, _ in trained - tested}
    for trace in stored:
        assert trace.conversation is not None
        for text in (_words(x.content) for x in trace.conversation.messages if x.role == "user"):
            if (text, trace.start) in tested if trace.start else text in prompts:
                return f"the task {text[:40]!r} is in both {trace.origin.name} and {test.name}"
    return None


def _words(text: str) -> str:
    return " ".join(text.split())


def _opening(task: Task) -> tuple[str, str]:
    return _words(task.prompt), task.start


def _trained_tasks(config: LanguageConfig, train: TaskSource, test: TaskSource) -> Iterator[Task]:
    if train.listed:
        yield from train.all(1)
    elif test.listed:  # Generated splits share no wording.
        warmup = config.warmup
        for stream, count in (
            ("train", config.steps * config.num_groups),
            ("warmup", warmup.steps * warmup.batch_size),
        ):
            yield from train.batch(f"{stream} {config.seed}", 0, min(count, _MOST_COMPARED))


def needs_of(tasks: Iterable[Task], chat: ChatFormat, has_own_reward: bool) -> dict[str, int]:
    """By key of EpisodeSettings, the least that lets a model give each answer and solution."""
    plans, read = [], [0]  # `read` has the tokens of each answer that must be read from a file.
    for task in tasks:
        plans.append(task.solution)
        if has_own_reward or task.check is None or task.check.answer is None:
            continue
        if is_command(answer := task.check.answer.strip()):
            raise InputError(
                f"the answer {answer[:40]!r} would be run as a command; ask for it in another "
                "form, such as without its $"
            )
        plans.append((answer,))
        if answer not in task.prompt and any(answer in text for text in task.files.values()):
            read.append(len(chat.turn(answer)) - 1)
    return needs_of_plans(plans, chat) | {"max_reply_tokens": max(read)}


def needs_of_plans(plans: Sequence[Sequence[str]], chat: ChatFormat) -> dict[str, int]:
    """Each of `plans` is the turns of one episode."""
    turns = {turn.replace(families.OUTPUT, "").strip() for plan in plans for turn in plan}
    return {
        "max_turns": max(map(len, plans), default=0),
        "max_turn_tokens": max((len(chat.turn(turn)) for turn in turns), default=0),
    }


def check_within(needs: Mapping[str, int], settings: EpisodeSettings, name: str) -> None:
    """`name` is that of the tasks."""
    short = {key: size for key, size in needs.items() if size > getattr(settings, key)}
    if flags := " ".join(f"--config.episodes.{key}={size}" for key, size in short.items()):
        raise InputError(
            f"a right answer or a solution in {name} would be cut off; write {flags}, or more"
        )
