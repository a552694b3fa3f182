"""Finds what would make a language model's score mean nothing: a leak, or a limit too low."""

import heapq
from collections.abc import Iterable, Iterator, Mapping, Sequence

from disco._src.core.errors import InputError
from disco._src.language.calls import DOLLAR
from disco._src.language.chat import ChatFormat
from disco._src.language.run.config import LanguageConfig
from disco._src.language.sampling import EpisodeSettings, Sampler
from disco._src.language.shell import families
from disco._src.language.tasks.base import Task
from disco._src.language.tasks.harbor import Harbor, HarborTask
from disco._src.language.tasks.rewards import Progress, Rewards
from disco._src.language.tasks.sources import TaskSource
from disco._src.traces.trace import Trace

_MEASURED = 64  # The prompts with the most letters, whose tokens are counted before a run.
_MOST_COMPARED = 2**15  # Generated training tasks that a file of test tasks is compared with.


def find_leak(
    config: LanguageConfig, train: TaskSource, test: TaskSource, stored: Sequence[Trace]
) -> str | None:
    """A sentence on a test task that is trained on. A task is its prompt and its start."""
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
    return _words(task.text), task.start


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
        plans.append(tuple(map(chat.from_shell, task.solution)))
        if has_own_reward or task.answer is None:
            continue
        answer = task.answer.strip()
        if task.shell and DOLLAR.is_command(answer) and chat.syntax is DOLLAR:
            raise InputError(
                f"the answer {answer[:40]!r} would be run as a command; ask for it in another "
                "form, such as without its $"
            )
        plans.append((answer,))
        texts = task.shell.files.values() if task.shell else ()
        if answer not in task.text and any(answer in text for text in texts):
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


def check_plays(source: TaskSource, sampler: Sampler) -> None:
    """Refuses tasks that have no reward, or that the model, the sandbox or a reward cannot take."""
    tasks, functions = source.all(1), sampler.rewards.functions
    environment = sampler.environment_of(source.example)
    if not (functions or environment.reward_name or all(task.grade for task in tasks)):
        raise InputError(
            f"nothing rewards the tasks of {source.name}; give the environment a method "
            "get_reward(self), or write --config.tasks.reward=my_file.py:function"
        )
    for function in functions:
        if function.reads_files and not source.example.shell:
            raise InputError(
                f"the reward {function.name} takes a task, an answer and files, and {source.name} "
                f"has no shell; write it as def {function.name}(completions, **kwargs)"
            )
        function.check_takes({key: 0 for task in tasks for key in task.columns}, source.name)
    for task in heapq.nlargest(_MEASURED, tasks, lambda x: sum(len(y.content) for y in x.prompt)):
        sampler.check_reads(task)


def check_harbor_solutions(source: TaskSource, sampler: Sampler) -> None:
    """A task whose own solution fails here needs something that only its image has."""
    for task in source.all(1):
        if not (isinstance(task.shell, HarborTask) and "solve.sh" in task.shell.solution):
            continue
        session = sampler.session(task)
        assert isinstance(session.environment, Harbor)
        output = session.environment.solve()
        session.finish()
        [score] = Rewards().score([session], Progress())
        if not (score.total or 0) > 0:
            raise InputError(
                f"the Harbor task {task.shell.folder} fails its own solution in the sandbox "
                f"({score.fault or output.strip() or 'it earns 0'!r:.300}); install the programs "
                "that it needs in /usr, raise the sandbox's caps, or leave it out"
            )
