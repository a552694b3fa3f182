"""reasoning-gym, and OpenEnv's own server on loopback. `.ci/task_packages` runs these."""

import contextlib
import json
import socket
import sys
import threading
from pathlib import Path

import pytest
from doors import assert_learns_to_go_right
from tiny_models import script, tool_call, write_model

import disco
from disco import InputError
from disco.__main__ import main
from disco._src.language.calls import TAGGED_JSON
from disco._src.language.shell.sandbox import SandboxSettings
from disco._src.language.tasks.base import Task
from disco._src.language.tasks.environments import Environments
from disco._src.language.tasks.session import Session
from disco._src.language.tasks.sources import TaskSource
from disco._src.language.tasks.task_file import Uses

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")
SUMS = "chain_sum:min_terms=2,max_terms=2,min_digits=1,max_digits=1"


@pytest.fixture(autouse=True)
def empty_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def gym():
    return pytest.importorskip("reasoning_gym")


def test_without_reasoning_gym_the_error_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "reasoning_gym", None)
    with pytest.raises(InputError, match="pip install reasoning-gym"):
        TaskSource("reasoning_gym/chain_sum", Uses())


def test_a_small_generators_splits_share_no_question(gym):
    train, test = (TaskSource(f"reasoning_gym/{SUMS}", Uses(), x) for x in ("train", "test"))
    trained = {x.text for x in train.batch("train", 0, 1000)}
    tested = {x.text for x in test.all(100)}
    assert len(trained) > 100 and len(tested) > 10  # Of the 200 that there are.
    assert not trained & tested


def test_reasoning_gym_grades_the_answer(gym):
    for task in TaskSource(f"reasoning_gym/{SUMS}", Uses()).all(20):
        first, sign, second, _ = task.text.split()[-4:]
        right = int(first) + int(sign + second)
        assert task.grade(f"Well, <answer>{right}</answer>") == 1
        assert task.grade(f"{first} {sign} {second} = {right}.") == 1
        assert task.grade(f"{right}? No, 77.") < 1
        assert task.grade("None.") == 0


def test_an_answer_that_a_grader_cannot_parse_is_wrong(gym):
    task = TaskSource("reasoning_gym/prime_factorization", Uses()).example
    with pytest.raises(ValueError):
        gym.create_dataset("prime_factorization").score_answer("No idea.", task.columns)
    assert (task.grade("No idea."), task.grade(task.answer)) == (0, 1)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("chain_sun", "did you mean 'chain_sum'"),
        ("chain_sum:terms=2", "terms"),
        ("chain_sum:seed=2", "write --config.seed"),
    ],
)
def test_a_bad_name_or_option_is_refused(gym, name, message):
    with pytest.raises(InputError, match=message):
        TaskSource(f"reasoning_gym/{name}", Uses())


def test_one_command_trains_on_a_generator_and_tests_on_its_other_split(gym, monkeypatch):
    script(monkeypatch, write_model(Path("base"), num_hidden_layers=1), "1")
    keys = {"model.name": "base", "tasks.train": f"reasoning_gym/{SUMS}", "steps": 1}
    flags = [f"--config.{key}={x}" for key, x in keys.items()]
    for _ in range(2):  # The second finds it done.
        assert main(["train_lm", *flags, "--rule=dapo", "--workdir=run", "--writers=none"]) == 0
    records = json.loads(Path("run/results.json").read_text())
    assert [(x["rule"], x["held_out"]) for x in records] == [("start", True), ("dapo", True)]
    tasks = TaskSource(f"reasoning_gym/test/{SUMS}", Uses()).all(32)
    assert records[0]["success"] == sum(x.answer == "1" for x in tasks) / 32 > 0


@pytest.fixture
def openenv():
    return pytest.importorskip("openenv.core.env_server")


@contextlib.contextmanager
def serving(openenv, *classes, sessions=16):
    import uvicorn

    app = openenv.create_fastapi_app(*classes, max_concurrent_envs=sessions)
    server = uvicorn.Server(uvicorn.Config(app, log_level="critical"))
    with socket.create_server(("127.0.0.1", 0)) as listening:
        address = f"http://127.0.0.1:{listening.getsockname()[1]}"
        (thread := threading.Thread(target=server.run, args=([listening],))).start()
        try:
            yield address
        finally:
            server.should_exit = True
            thread.join()


def guessing(openenv):
    class Guess(openenv.Action):
        number: int

    class Hint(openenv.Observation):
        hint: str

    class Guessing(openenv.Environment):
        SUPPORTS_CONCURRENT_SESSIONS = True
        state = openenv.State()

        def reset(self, seed=None, **_):
            self.secret = seed
            return Hint(hint="Guess.", metadata={"secret": seed})

        def step(self, action, **_):
            if action.number == self.secret:
                return Hint(hint="Yes.", reward=1, done=True)
            return Hint(hint="No.", reward=-0.25)

    return Guessing, Guess, Hint


def test_a_servers_step_is_a_tool_and_its_rewards_add_up(openenv):
    with serving(openenv, *guessing(openenv)) as address:
        task = Task((), {"seed": 7})
        environment = Environments(address, SandboxSettings(), False)(task)
        with contextlib.closing(environment):
            (session := Session(task, environment, TAGGED_JSON)).begin("")
            goes_on = [session.take_turn(tool_call("step", number=x)) for x in (3, "a", 7)]
            session.finish()
    [tool] = environment.tools
    assert list(tool["function"]["parameters"]["properties"]) == ["number"]
    first, wrong, bad, right = (x.content for x in session.messages if x.role != "assistant")
    assert (first, wrong, right) == ("Guess.", "No.", "Yes.") and bad.startswith("error: number")
    assert (goes_on, session.is_cut) == ([True, True, False], False)
    assert session.own_rewards == {"server": 0.75}


def test_a_server_with_one_session_says_how_to_play_in_turn(openenv, monkeypatch):
    script(monkeypatch, write_model(Path("base"), num_hidden_layers=1), "No.")
    with serving(openenv, *guessing(openenv), sessions=1) as address:
        tasks = {"environment": address, "test_size": 4}
        config = {"model": {"name": "base"}, "tasks": tasks, "steps": 0}
        with pytest.raises(InputError, match=r"write --config\.episodes\.at_once=1"):
            disco.train_lm(config)
        [record] = disco.train_lm(config | {"episodes": {"at_once": 1}})
    assert record["episodes"] == 4


def test_a_server_that_does_not_answer_is_named():
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"http://127.0.0.1:{closed.getsockname()[1]}"
        with pytest.raises(InputError, match=f"the OpenEnv server at {address} failed"):
            Environments(address, SandboxSettings(), False)


def test_a_server_with_two_tools_trains(openenv):
    import fastmcp

    class Opening(openenv.Observation):
        text: str

    class Doors(openenv.MCPEnvironment):
        SUPPORTS_CONCURRENT_SESSIONS = True
        state = openenv.State()

        def __init__(self):
            tools = fastmcp.FastMCP("doors")
            for name in ("left", "right"):
                tools.tool(lambda: "open", name=name)
            super().__init__(tools)

        def reset(self, seed=None, **_):
            return Opening(text="Go.")

        async def step_async(self, action, **options):
            observation = await super().step_async(action, **options)
            observation.reward = float(action.tool_name == "right")
            return observation

        def _step_impl(self, action, **_):
            raise NotImplementedError

    with serving(openenv, Doors, openenv.CallToolAction, openenv.CallToolObservation) as address:
        assert_learns_to_go_right(address)
