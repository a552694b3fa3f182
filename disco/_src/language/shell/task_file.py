"""A user's shell tasks, as JSON lines."""

import json
from pathlib import Path

from disco._src.core.errors import InputError, unknown_name
from disco._src.language.shell.tasks import Task
from disco._src.storage import files
from disco._src.traces.formats import json_records

FORMAT_VERSION = 1
MAX_BYTES = 2**28


def read_tasks(path: Path, has_own_reward: bool) -> list[Task]:
    """Only a user's own reward function can read further keys, or do without a check."""
    if path.stat().st_size > MAX_BYTES:
        raise InputError(f"{path} is larger than the limit of {MAX_BYTES >> 20} MiB")
    tasks = []
    for place, given in json_records(path, "task"):
        given = files.without_version(given, FORMAT_VERSION, place)
        given = {key: x for key, x in given.items() if x is not None}  # As tables export a blank.
        for key, value in given.items():
            _check_whole_characters(json.dumps([key, value], ensure_ascii=False), key, place)
        for key in () if has_own_reward else given.keys() - Task.model_fields.keys():
            raise InputError(f"{place}: {unknown_name('key', key, Task.model_fields)}")
        tasks.append(task := files.validated(Task, given, place, "is no task"))
        if task.check is None and not has_own_reward:
            raise InputError(f"{place} has no check; give it one, or set tasks.reward")
    if not tasks:
        raise InputError(f"{path} holds no task")
    return tasks


def _check_whole_characters(text: str, key: str, place: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InputError(
            f"{place}: {key!a} holds {text[error.start]!a}, which is half a character; "
            "remove it, or restore its other half"
        ) from None
