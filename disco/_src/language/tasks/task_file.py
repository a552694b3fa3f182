"""A user's tasks, as JSON lines or Parquet: questions under their usual columns, or shell tasks."""

import functools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from disco._src.core.conversation import Message
from disco._src.core.errors import InputError, unknown_name
from disco._src.language.pretrained.folder import extra, reading
from disco._src.language.shell.tasks import ShellTask
from disco._src.language.tasks import answers
from disco._src.language.tasks.base import Task, digest_of
from disco._src.storage import files
from disco._src.traces.chats.fields import Fields, Ledger
from disco._src.traces.chats.messages import read_message
from disco._src.traces.formats import json_records

FORMAT_VERSION = 1
MAX_BYTES = 2**28
_PROMPTS = ("question", "problem", "query", "messages")  # Where there is no `prompt`.
_ANSWERS = ("answer", "ground_truth", "reward_model")  # verl's holds a `ground_truth`.
_MEDIA = ("image", "images")

_Row = dict[str, Any]


class Uses(NamedTuple):
    """What the user has set beside a file. It decides what the columns mean."""

    shell: bool = False  # The shell is asked for, or a reward function reads its files.
    rewards: bool = False
    environment: bool = False  # A class or a server.


def read_tasks(path: Path, uses: Uses) -> list[Task]:
    if path.stat().st_size > MAX_BYTES:
        raise InputError(f"{path} is larger than the limit of {MAX_BYTES >> 20} MiB")
    is_parquet = path.suffix.lower() in (".parquet", ".pq")
    if path.suffix.lower() in (".csv", ".tsv", ".xlsx", ".arrow"):
        raise InputError(f"{path} is not read; save it as JSON lines or as Parquet")
    rows = list(_parquet_rows(path) if is_parquet else json_records(path, "task"))
    if not rows:
        raise InputError(f"{path} holds no task")
    for place, row in rows:
        _check_row(row, place)
    blanks = dict.fromkeys(key for _, row in rows for key in row)
    if not (uses.shell or _are_shell_tasks([row for _, row in rows], uses)):
        return [_question(blanks | row, place, uses) for place, row in rows]
    if is_parquet:  # It gives each task every other's file names, with null for their text.
        raise InputError(f"{path} holds shell tasks; save those as JSON lines")
    return [_shell_task(row, place, uses.rewards).as_task() for place, row in rows]


def _are_shell_tasks(rows: list[_Row], uses: Uses) -> bool:
    """A question may have a column `check` of its own, for the user's rewards or environment."""
    keys = {key for row in rows for key in row}
    if uses.environment or "check" not in keys or keys & {*_PROMPTS, *_ANSWERS}:
        return False
    return not uses.rewards or any(isinstance(row.get("files"), dict) for row in rows)


def _parquet_rows(path: Path) -> Iterator[tuple[str, _Row]]:
    with reading(path), extra("pyarrow.parquet").ParquetFile(path) as file:
        groups = map(file.metadata.row_group, range(file.num_row_groups))
        if sum(group.total_byte_size for group in groups) > 4 * MAX_BYTES:
            raise InputError(f"{path} unpacks to over {4 * MAX_BYTES >> 20} MiB")
        rows = file.read().to_pylist(maps_as_pydicts="strict")
    return ((f"row {number} of {path}", row) for number, row in enumerate(rows, 1))


def _check_row(row: Any, place: str) -> None:
    if not isinstance(row, dict):
        raise InputError(f'{place} is no task; write an object, such as {{"prompt": "..."}}')
    for key, value in row.items():
        text = json.dumps([key, value], ensure_ascii=False, default=repr)
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InputError(
                f"{place}: {key!a} holds {text[error.start]!a}, which is half a character; "
                "remove it, or restore its other half"
            ) from None


def _shell_task(row: _Row, place: str, has_own_reward: bool) -> ShellTask:
    """Only a user's own reward function can read further keys, or do without a check."""
    row = files.without_version(row, FORMAT_VERSION, place)
    row = {key: x for key, x in row.items() if x is not None}  # As tables export a blank.
    for key in () if has_own_reward else row.keys() - ShellTask.model_fields.keys():
        raise InputError(f"{place}: {unknown_name('key', key, ShellTask.model_fields)}")
    task = files.validated(ShellTask, row, place, "is no shell task")
    if task.check is None and not has_own_reward:
        raise InputError(f"{place} has no check; give it one, or set tasks.reward")
    return task


def _question(row: _Row, place: str, uses: Uses) -> Task:
    for name in filter(row.get, _MEDIA):
        raise InputError(f"{place} has the column {name}, and only text can be trained on")
    key = "prompt" if "prompt" in row else _one_of(_PROMPTS, row, place, "prompt")
    if key is None and not uses.environment:
        raise InputError(
            f"{place} has no prompt; name that column prompt or question. It has {', '.join(row)}"
        )
    prompt = _prompt(row[key], f"the {key} in {place}") if key else ()
    answer = None if uses.rewards else _answer(row, place, is_needed=not uses.environment)
    others = {name: x for name, x in row.items() if name != key}
    return Task(
        prompt,
        row,
        start=digest_of(others) if uses.environment else "",
        answer=answer,
        grade=None if answer is None else functools.partial(answers.grade, answer),
        is_chat=not key or not isinstance(row[key], str),
    )


def _one_of(keys: tuple[str, ...], row: _Row, place: str, wanted: str) -> str | None:
    if len(present := [key for key in keys if key in row]) > 1:
        raise InputError(f"{place} has {' and '.join(present)}; name the one to use {wanted}")
    return next(iter(present), None)


def _prompt(given: Any, place: str) -> tuple[Message, ...]:
    if isinstance(given, str) and given.strip():
        return (Message("user", given),)
    if not (isinstance(given, list) and given):
        raise InputError(f"{place} is {given!r:.40}; write text, or a list of messages")
    try:
        turns = [turn for x in given for turn in read_message(Fields(x, Ledger()))]
    except InputError as error:
        raise InputError(f"{place} is no list of messages: {error}") from error
    if any(turn.media for turn in turns):
        raise InputError(f"{place} has an image or other media, and only text can be trained on")
    if turns[-1].message.role == "assistant":
        raise InputError(f"{place} ends with an answer; move that to a column named answer")
    return tuple(turn.message for turn in turns)


def _answer(row: _Row, place: str, is_needed: bool) -> str | None:
    key = "answer" if "answer" in row else _one_of(_ANSWERS, row, place, "answer")
    given = row[key] if key else None
    if isinstance(given, dict):
        given = given.get("ground_truth")
    is_plain = isinstance(given, str | int | float) and given == given
    if is_plain and (answer := answers.final_answer(str(given))):
        return answer
    if is_needed:
        raise InputError(
            f"{place} has no answer that is text or a number; give it one in a column named "
            "answer, or write --config.tasks.reward=my_file.py:function"
        )
    return None
