"""A user's class and Harbor's folders as environments."""

import asyncio
import json
from pathlib import Path

import pytest
from doors import assert_learns_to_go_right
from tiny_models import needs_sandbox, script, tool_call, write_model, write_rows

import disco
from disco import InputError
from disco._src.language.calls import DOLLAR, TAGGED_JSON
from disco._src.language.shell.sandbox import SandboxSettings
from disco._src.language.tasks.base import Task
from disco._src.language.tasks.environments import Environments
from disco._src.language.tasks.own_class import OwnClass
from disco._src.language.tasks.rewards import Progress, Rewards
from disco._src.language.tasks.session import Session
from disco._src.language.tasks.sources import TaskSource
from disco._src.language.tasks.task_file import Uses


@pytest.fixture(autouse=True)
def empty_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("model"), num_hidden_layers=1)


def scores_before_training(base, **tasks):
    config = {"model": {"name": str(base)}, "tasks": tasks, "steps": 0}
    return disco.train_lm(config | {"episodes": {"max_turn_tokens": 99}}, writers="none")


def played(session, turns, *functions):
    """The tools' replies, and the score."""
    session.begin("")
    for turn in turns:
        session.take_turn(turn)
    session.finish()
    [score] = Rewards([("", x) for x in functions]).score([session], Progress())
    return [x.content for x in session.messages if x.role == "tool"], score


class Doors:
    def reset(self, seed):
        self.door = None
        return "Go."

    def left(self) -> str:
        """Opens the left door."""
        self.door = "left"
        return "open"

    def right(self) -> str:
        """Opens the right door."""
        self.door = "right"
        return "open"

    def get_reward(self):
        return self.door == "right"


@pytest.mark.slow
def test_a_class_with_two_tools_trains_and_the_viewer_shows_its_calls():
    assert_learns_to_go_right(Doors)


class Divider:
    async def reset(self, total, **_):
        self.total = total
        return f" It is {total}."

    async def divide(self, by: int) -> float:
        """Divides the total.

        Args:
            by: The divisor.
        """
        await asyncio.sleep(0)
        self.total /= by
        return self.total

    def get_reward(self):
        return 1 / (self.total - 1)

    def _hidden(self):
        raise AssertionError


def dividing():
    task = Task((disco.Message("user", "Divide."),), {"total": 12, "level": 1})
    return Session(task, OwnClass(Divider, "Divider", task), TAGGED_JSON)


def test_the_models_mistakes_are_replies_and_only_public_methods_are_tools():
    turns = [tool_call("divide", by=2) + tool_call("divide", by=0), tool_call("divide", x=1)]
    turns += [tool_call(name) for name in ("_hidden", "get_reward", "reset")]
    turns += ["<tool_call>divide(2)</tool_call>", f"<think>{turns[0]}</think>Done."]
    replies, score = played(
        session := dividing(), turns, lambda environments: [environments[0].total]
    )
    assert session.messages[0].content == "Divide. It is 12."
    assert replies[0] == "6.0" and "ZeroDivisionError" in replies[1] and "'x'" in replies[2]
    assert ["unknown tool" in x for x in replies[3:6]] == [True] * 3
    assert replies[6:] == ["error: the call cannot be read"]
    assert (session.answer, score.parts) == ("Done.", {"lambda": 6, "Divider": 1 / 5})
    assert score.total == 6 + 1 / 5


def test_a_get_reward_that_raises_leaves_its_episode_out():
    _, score = played(dividing(), [tool_call("divide", by=12), "Done."])
    assert score.total is None and "ZeroDivisionError" in score.fault


def test_a_files_columns_reach_reset(base, monkeypatch):
    for name, total in (("train", 4), ("test", 10)):
        write_rows(f"{name}.jsonl", {"prompt": "Divide.", "total": total})
    script(monkeypatch, base, tool_call("divide", by=2), "Done.")
    files = {"train": "train.jsonl", "test": "test.jsonl"}
    [record] = scores_before_training(base, environment=Divider, **files)
    assert (record["score"], record["held_out"]) == (1 / 4, True)


class Unseeded(Doors):
    def reset(self, **_):
        return super().reset(0)


def test_a_class_that_ignores_its_seed_has_no_held_out_score(base, monkeypatch):
    script(monkeypatch, base, "No.")
    [record] = scores_before_training(base, environment=Unseeded)
    assert not record["held_out"]


def test_no_two_splits_share_a_seed():
    train, test = (TaskSource(f"seeds/{x}", Uses()).all(300) for x in ("train", "test"))
    assert {x.columns["seed"] % 3 for x in train}.isdisjoint(x.columns["seed"] % 3 for x in test)


@pytest.mark.parametrize(
    ("methods", "message"),
    [
        ({"reset": None}, "has no method reset"),
        ({"left": lambda self, x: x}, "left of .* is no tool .* give it type hints"),
        ({"get_reward": None}, "nothing rewards the tasks"),
        ({"reset": lambda self: 3}, "gave 3; return text or None"),
        ({"reset": lambda self: None}, "an episode has no prompt"),
    ],
)
def test_a_class_that_cannot_be_played_is_refused(base, methods, message):
    with pytest.raises(InputError, match=message):
        scores_before_training(base, environment=type("Broken", (Doors,), methods))


HARBOR = {
    "instruction.md": "Copy a.txt to b.txt.\n",
    "task.toml": 'version = "1.0"\n[verifier]\ntimeout_sec = 60.0\n',
    "environment/Dockerfile": "FROM ubuntu:24.04\n# A note.\nWORKDIR /app\nENV WORD=hello\n"
    "COPY a.txt \\\n /app/\n",
    "environment/a.txt": "one\n",
    "tests/test.sh": "#!/bin/bash\nif cmp /app/b.txt /tests/wanted.txt; then r=1; else r=0; fi\n"
    "echo $r > /logs/verifier/reward.txt\n",
    "tests/wanted.txt": "one\n",
    "solution/solve.sh": "#!/bin/bash\ncp a.txt b.txt\n",
}


def harbor(changes=None, folder="tasks/copy"):
    for name, text in (HARBOR | (changes or {})).items():
        if text is not None:
            (path := Path(folder, name)).parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text)
    return folder


def in_harbor(turns, changes=None):
    [task] = TaskSource(harbor(changes), Uses()).all(1)
    return played(Session(task, Environments(None, SandboxSettings(), False)(task), DOLLAR), turns)


@needs_sandbox
def test_a_harbor_task_runs_among_its_files_and_its_tests_come_only_afterwards():
    looking = "$ ls /tests/ /solution/ 2>/dev/null; echo $WORD; pwd; ls -A"
    replies, score = in_harbor([looking, "$ cp a.txt b.txt", "Done."])
    assert (replies, score.total) == (["hello\n/app\na.txt", "ok"], 1)
    assert in_harbor(["Done."])[1].total == 0


@needs_sandbox
@pytest.mark.parametrize(
    ("written", "total"),
    [({"reward": 0.5, "other": 3}, 0.5), ({"accuracy": 0.25}, 0.25), ("words", None), (None, None)],
)
def test_only_what_harbors_tests_write_is_the_reward(written, total):
    test = f"echo '{json.dumps(written)}' > /logs/verifier/reward.json" if written else "true"
    earlier = "$ mkdir -p /tmp/logs/verifier && echo 1 > /logs/verifier/reward.txt"
    replies, score = in_harbor([earlier, "Done."], {"tests/test.sh": test})
    assert (replies, score.total) == (["ok"], total)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("environment/Dockerfile", "FROM ubuntu\nRUN make", "an image built with `RUN make`"),
        ("environment/Dockerfile", "FROM node:22", "an image built with `FROM node:22`"),
        ("environment/Dockerfile", "FROM ubuntu", "a WORKDIR such as /app"),
        ("environment/Dockerfile", "WORKDIR /app\nCOPY a.txt /etc/a", "/etc/a, outside /app"),
        ("environment/Dockerfile", "WORKDIR /app\nCOPY ../tests/wanted.txt .", "no plain file"),
        ("environment/docker-compose.yaml", "", "Docker Compose"),
        ("task.toml", "[environment]\ngpus = 1", "needs a GPU"),
        ("task.toml", '[environment]\ndocker_image = "a"', "a prebuilt image"),
        ("task.toml", '[environment]\nenv = {KEY = "${KEY}"}', "the variable KEY from outside"),
        ("task.toml", '[verifier]\nenvironment_mode = "separate"', "a container for its tests"),
        ("task.toml", "[", "cannot read"),
        ("tests/test.sh", "pip install pytest", "the network, for `pip install`"),
        ("tests/test.sh", None, "has no tests/test.sh"),
    ],
)
def test_a_harbor_task_that_cannot_run_is_refused_by_what_it_needs(name, text, message):
    with pytest.raises(InputError, match=message):
        TaskSource(harbor({name: text}), Uses())


@needs_sandbox
def test_a_run_scores_harbors_tasks_unless_one_fails_its_own_solution(base, monkeypatch):
    harbor()
    held_out = harbor({"instruction.md": "Make b.txt."}, "held_out")
    script(monkeypatch, base, "$ cp a.txt b.txt", "Done.")
    [record] = scores_before_training(base, train="tasks", test=held_out)
    assert record["score"] == 1
    harbor({"solution/solve.sh": "no_such_program a.txt"})
    with pytest.raises(InputError, match=r"copy fails its own solution .*no_such_program"):
        scores_before_training(base, train="tasks", test=held_out)
