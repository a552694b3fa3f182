"""The generated shell tasks, and a user's file of them."""

import collections
import json
import random
import re

import pytest
from tiny_models import needs_sandbox

from disco import InputError
from disco._src.language.calls import DOLLAR
from disco._src.language.shell import families
from disco._src.language.shell.sandbox import Sandbox, SandboxSettings
from disco._src.language.shell.tasks import Shell, ShellTask
from disco._src.language.tasks.rewards import Progress, Rewards
from disco._src.language.tasks.session import Session
from disco._src.language.tasks.sources import TaskSource
from disco._src.language.tasks.task_file import Uses

pytestmark = needs_sandbox
TASK = {"prompt": "Count to é.", "files": {"a": "1\n"}, "check": {"answer": 1}}


@pytest.fixture(scope="module")
def shell():
    return Sandbox(SandboxSettings())


def played(shell, task, turns):
    session = Session(task.as_task(), Shell(shell, task.files, task.check), DOLLAR)
    session.begin("")
    for turn in turns:
        session.take_turn(turn.replace(families.OUTPUT, session.messages[-1].content.split()[0]))
    return session


def reward(shell, task, turns):
    session = played(shell, task, turns)
    return session.environment.reward(session.answer)


@pytest.mark.parametrize("family", families.FAMILIES)
def test_a_familys_own_plan_solves_it_and_a_wrong_command_does_not(shell, family):
    wrong = 0
    for seed in range(6):
        split = families.SPLITS[seed % 3]
        task = families.generate(family, split, random.Random(seed))
        guess = families.generate(family, split, random.Random(seed), teacher_accuracy=0).solution
        assert reward(shell, task, task.solution) == 1
        also_right = {"first_line": ("cat",), "follow_pointer": ("head", "tail")}.get(family, ())
        is_right = guess == task.solution or guess[0].split()[1] in also_right
        assert reward(shell, task, guess) == is_right
        assert reward(shell, task, ["done"]) == 0
        wrong += guess != task.solution
    assert wrong


def test_the_splits_share_no_wording_file_name_or_word():
    splits_of = collections.defaultdict(set)
    for split in families.SPLITS:
        for task in TaskSource(f"shell/{split}", Uses()).all(50):
            for word in (*task.shell.files, *"".join(task.shell.files.values()).split()):
                splits_of[word].add(split)
        for family in families.FAMILIES.values():
            for wording in family.wordings_of(split):
                splits_of[wording].add(split)
    assert {len(splits) for splits in splits_of.values()} == {1}


@pytest.mark.parametrize(
    ("check", "turns", "paid"),
    [
        ({"answer": "1"}, ["$ cat a", " 1\n"], 1),
        ({"answer": "1"}, ["$ cat a"], 0),
        *(({"answer": x}, [x], 1) for x in ("$18", "$.50", "$x + y$", "$\\pi$", "$HOME")),
        ({"files": {"a": None, "./b": "1\n"}}, ["$mv a b"], 1),
        ({"files": {"a": None, "b": "1\n"}}, ["$ cp a b"], 0),
        ({"files": {"b": "1\n"}}, ["$ ln -s a b"], 0),
        ({"files": {"b": None}}, ["$ ln -s a b"], 0),
        ({"files": {"a": None}}, ["$ rm a; mkdir a"], 0),
        ('test "$ANSWER" = "$(cat b)"', ["$ echo 2 >b", "2"], 1),
        ('test "$ANSWER" = 2', ['2" -o "$(exit 0)'], 0),
    ],
)
def test_checks(shell, check, turns, paid):
    assert reward(shell, ShellTask(**TASK | {"check": check}), turns) == paid


def test_a_reward_function_gets_the_task_the_answer_and_the_files(shell):
    session = played(shell, ShellTask(**TASK, level=3), ["$ mv a b", "yes"])
    given = []
    Rewards([("", lambda *arguments: given.extend(arguments))]).score([session], Progress())
    task, *rest = given
    assert (task["level"], rest) == (3, ["yes", {"b": "1\n"}])


def test_every_batch_has_each_family_and_a_files_tasks_all_come_before_any_repeats(tmp_path):
    rows = [TASK | {"prompt": f"{x}{n}", "family": x} for x in "ab" for n in range(3)]
    (path := tmp_path / "tasks.jsonl").write_text("\n".join(map(json.dumps, rows)))
    batches = [TaskSource(str(path), Uses()).batch("seed", step, 2) for step in range(3)]
    assert [[task.family for task in batch] for batch in batches] == [["a", "b"]] * 3
    assert len({task.text for batch in batches for task in batch}) == 6


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    "text",
    [
        f"{json.dumps(TASK, ensure_ascii=False)}\r\n\r\n" * 2,
        json.dumps([TASK, TASK | {"solution": None}], indent=2),
        json.dumps([TASK, TASK]),
    ],
)
def test_a_file_is_read_however_it_was_saved(tmp_path, text, encoding):
    (path := tmp_path / "tasks.jsonl").write_text(text, encoding, newline="")
    assert TaskSource(str(path), Uses()).all(1) == [ShellTask(**TASK).as_task()] * 2


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"files": {"../a": ""}}, "inside the task's directory"),
        ({"files": {"/etc/a": ""}}, "inside the task's directory"),
        ({"files": {"a": "", "a/b": ""}}, "a is both a file and a folder"),
        ({"files": {"a": "\ud800"}}, "'files' holds '\\ud800', which is half a character"),
        ({"prompt": "Smile \ud83d"}, "half a character"),
        ({"check": {"answer": "\ud83d"}}, "half a character"),
        ({"solution": ["\ud83d"]}, "half a character"),
        ({"family": "\ud83d"}, "half a character"),
        ({"files": {"\ud83d": ""}}, "half a character"),
        ({"\ud83d": 1}, "half a character"),
        ({"check": None}, "has no check"),
        ({"check": {}}, "should have an answer, files or a command"),
        ({"check": {"answr": "1"}}, "answr"),
        ({"file": {}}, "did you mean 'files'"),
        ({"prompt": " "}, "prompt"),
        ({"format_version": 2}, "newer version"),
    ],
)
def test_a_bad_task_is_refused_by_its_line(tmp_path, change, message):
    (path := tmp_path / "tasks.jsonl").write_text(
        f"{json.dumps(TASK)}\n{json.dumps(TASK | change)}"
    )
    with pytest.raises(InputError, match=f"line 2 of .*{re.escape(message)}"):
        TaskSource(str(path), Uses())


def test_an_integer_of_5000_digits_is_refused_by_its_line(tmp_path):
    (path := tmp_path / "tasks.jsonl").write_text(json.dumps(TASK).replace("1}", "9" * 5000 + "}"))
    with pytest.raises(InputError, match=r"line 1 of .*4300 digits"):
        TaskSource(str(path), Uses())
