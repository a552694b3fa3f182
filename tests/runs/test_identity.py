"""A work directory never gives the results of one computation for another."""

import json
import random
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import optax
import pytest
import tiny

import disco
from disco.__main__ import main
from disco._src.core import identity
from disco._src.core.fingerprint import fingerprint

ROOT = Path(__file__).parents[2]
# Whatever the agent does, an episode pays the sum of four numbers, each from another place.
SOURCE = """
import pathlib

import gymnasium
import jax.numpy as jnp
import numpy as np

import disco
import knobs

GLOBAL = {global_}
STEPS = []
FILE = pathlib.Path("pay.txt")


def pay(from_file):
    return {constant} + GLOBAL + knobs.IMPORTED + from_file


class Jitted(disco.Environment):
    num_actions = 2

    def __init__(self):
        self.from_file = float(pathlib.Path("pay.txt").read_text())

    def reset(self, task, key):
        return 0, jnp.ones(1)

    def step(self, task, state, action, key):
        return disco.Step(state, jnp.ones(1), pay(self.from_file), True)


class Python(gymnasium.Env):
    observation_space = gymnasium.spaces.Box(0, 1, (1,))
    action_space = gymnasium.spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        return np.ones(1, np.float32), {{}}

    def step(self, action):
        STEPS.append(action)
        return self.reset()[0], pay(float(pathlib.Path("pay.txt").read_text())), True, False, {{}}


class Late(Python):
    \"""It pays once, at the end of an episode that is longer than any trial, and is not seeded.\"""

    def __init__(self):
        self.from_file = float(pathlib.Path("pay" + ".TXT".lower()).read_text())

    def reset(self, seed=None, options=None):
        self.time = 0
        return np.random.default_rng().random(1, np.float32), {{}}

    def step(self, action):
        self.time += 1
        ends = self.time == 40
        return np.ones(1, np.float32), pay(self.from_file) * ends, ends, False, {{}}


class Lazy(Late):
    \"""It reads its file only as it pays, and keeps a log.\"""

    def __init__(self):
        self.from_file = 0

    def step(self, action):
        if self.time == 39:
            self.from_file = float(FILE.read_text())
            self.log()
        return super().step(action)

    def log(self):
        with open("log.txt", "a") as file:
            print("paid", file=file)
"""
PLACES = ("constant", "global_", "imported", "file")
SMALL = {"agent": {"network": {"torso": ()}, "num_envs": 2, "rollout_length": 2}, "episodes": 2}
FLAGS = ["--steps=4", "--config.agent.network.torso=()", "--config.episodes=2", "--writers=none"]


@pytest.fixture(autouse=True)
def write(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "knobs", knobs := type(sys)("knobs"))

    def write(constant=1, global_=0, imported=0, file=0, ending=""):
        Path("mine.py").write_text(SOURCE.format(constant=constant, global_=global_) + ending)
        Path("pay.txt").write_text(str(file))
        knobs.IMPORTED = imported

    write()
    return write


def scores(env="mine.py:Jitted", rules="actor_critic", **options):
    options = {"steps": 4, "seeds": 1, "workdir": "w", "config": SMALL, "writers": ()} | options
    return [x["score"] for x in disco.evaluate(rules, env, **options).records]


@pytest.mark.filterwarnings("ignore:no episode of")
@pytest.mark.parametrize("env", [f"mine.py:{x}" for x in ("Jitted", "Python", "Late", "Lazy")])
def test_no_single_change_returns_the_first_runs_score(env, write):
    rng = random.Random(env)
    first = {place: rng.randint(1, 9) for place in PLACES}
    write(**first)
    assert scores(env) == [sum(first.values())]
    stored = Path("w/results.json").read_text()
    for place in rng.sample(PLACES * 2, 8):
        write(**first | {place: first[place] + rng.choice([0.25, 1, 100])})
        with pytest.raises(disco.InputError, match=f"the environment {env} has changed"):
            scores(env, seeds=rng.choice([1, 2]))
    write(**first)
    for key, value in {
        "agent.learning_rate": rng.random(),
        "agent.network.normalize_rewards": True,
        "rule.discount": rng.random(),
        "episodes": 3,
    }.items():
        with pytest.raises(disco.InputError, match=f"differs in .*{key.rpartition('.')[2]}"):
            scores(env, overrides={key: value})
    assert scores(env) == [sum(first.values())]
    assert Path("w/results.json").read_text() == stored


@pytest.mark.parametrize("env", ["mine.py:Jitted", "mine.py:Python"])
def test_a_comment_or_unused_code_changes_nothing(env, write, capsys):
    scores(env)
    write(ending="# A comment.\n\n\ndef unused():\n    return 3\n")
    capsys.readouterr()
    assert scores(env, seeds=2) == [1, 1]
    said = capsys.readouterr().err
    assert "already holds 1 of these runs" in said
    assert ("only the code, its globals and a short play" in said) == env.endswith("Python")


def test_another_rule_is_not_compared_on_an_edited_environment(write):
    scores()
    write(constant=100)
    with pytest.raises(disco.InputError, match=r"the environment mine\.py:Jitted has changed"):
        scores(rules="minidisco", config=None)
    assert scores(overwrite=True) == [100]


def test_a_user_can_vouch_for_a_change(write):
    scores()
    write(constant=100)
    assert scores(seeds=2, keep_results=True) == [1, 100]
    records = json.loads(Path("w/results.json").read_text())
    assert len({(x["identity"], x["env_identity"]) for x in records}) == 1


FACTOR = 1.0


def scaled_adam(rate):
    return optax.adam(FACTOR * rate)


@pytest.mark.parametrize("optimizer", [scaled_adam, lambda rate: optax.adam(FACTOR * rate)])
def test_an_optimiser_that_reads_a_changed_global_is_another(optimizer, monkeypatch):
    scores("catch/3x3", overrides={"agent.optimizer": optimizer})
    monkeypatch.setitem(globals(), "FACTOR", 0.0)
    with pytest.raises(disco.InputError, match=r"agent, has changed|differs in agent\.optimizer"):
        scores("catch/3x3", overrides={"agent.optimizer": optimizer})


def test_an_edit_to_a_built_in_rule_is_noticed(monkeypatch):
    scores()
    kind = type(disco.make_rule("actor_critic"))
    loss = kind.loss
    monkeypatch.setattr(kind, "loss", lambda *arguments: 2 * loss(*arguments))
    with pytest.raises(disco.InputError, match="the code of actor_critic, or of its agent, has"):
        scores()


RULE = """
import disco
class Mine(type(disco.make_rule("actor_critic"))):
    def loss(self, *arguments):
        return {} * super().loss(*arguments)
"""


def test_an_edited_rule_is_not_pooled_with_its_runs_on_other_environments():
    Path("rule.py").write_text(RULE.format(1))
    scores(rules="rule.py:Mine")
    Path("rule.py").write_text(RULE.format(2))
    with pytest.raises(disco.InputError, match=r"the code of rule\.py:Mine"):
        scores("catch/3x3", rules="rule.py:Mine")


class Weighed(type(disco.make_rule("actor_critic"))):
    def __init__(self, settings=None, weights=(1.0,)):
        super().__init__(settings)
        self.weights = np.array(weights)

    def loss(self, *arguments):
        return self.weights[0] * super().loss(*arguments)


def test_what_an_instance_holds_is_neither_dropped_nor_shared():
    with pytest.raises(disco.InputError, match=r"Weighed\.weights would be lost"):
        scores(rules=Weighed(weights=[0.0]))
    agent = disco.load_rule("actor_critic").agent
    rules = {
        name: disco.StoredRule("test_identity:Weighed", Weighed(weights=[weight]), {}, agent)
        for name, weight in (("learns", 1.0), ("idles", 0.0))
    }
    learns, idles = scores("catch/3x3", rules, steps=8192, config=None)
    assert learns > 0.8 > 0 > idles


def test_unfinished_lifetimes_of_other_code_are_not_resumed(write, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("disco._src.evaluation.evaluate.write_results", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            scores()
    assert list(Path("w/lifetimes").iterdir())
    write(constant=100)
    with pytest.raises(disco.InputError, match="has changed"):
        scores()


def test_runs_of_other_code_do_not_replace_each_others_agents(write):
    scores(save_agents="agents", workdir="a")
    write(constant=100)
    scores(save_agents="agents", workdir="b")
    assert len(list(Path("agents").iterdir())) == 2


@pytest.mark.parametrize(
    "command",
    [
        ["tune", "--rule=actor_critic", "--trials=1", "--seeds=1", "--test_seeds=0", *FLAGS],
        ["analyze", "--rule=actor_critic", "--steps=512", "--config.snapshots=2"],
        ["meta_train", f"--config={tiny.__file__}", "--config.meta_steps=1"],
    ],
    ids=lambda command: command[0],
)
def test_every_command_refuses_an_edited_environment(command, write, capsys):
    flag = "--config.envs" if command[0] == "meta_train" else "--env"
    command = [*command, f"{flag}=mine.py:Jitted", "--workdir=w"]
    assert main(command) == 0
    write(ending="# A comment.\n")
    assert main(command) == 0
    write(imported=5)
    assert main(command) == 2
    assert "environment mine.py:Jitted has changed" in capsys.readouterr().err
    assert main([*command, "--keep_results"]) == 0


def test_a_discovery_refuses_another_first_rule_or_suite(capsys):
    def save(weight):
        rule, agent = tiny.Reinforce(), disco.AgentSettings.from_dict(tiny.get_config()["agent"])
        params = rule.init_params(None) | {"weight": np.float32(weight)}
        disco.save_rule("start.npz", disco.StoredRule(tiny.RULE, rule, params, agent))

    def discover(suite="s.toml"):
        changes = {"init_rule": "start.npz", "envs": suite, "meta_steps": 0}
        disco.discover(tiny.get_config() | changes, "w", allow_import=True, writers=())

    save(1)
    Path("s.toml").write_text('train = ["catch/3x3"]')
    discover()
    discover(str(Path("s.toml").resolve()))
    assert "already holds" in capsys.readouterr().err
    Path("s.toml").write_text('train = ["catch/3x3", "catch/4x3"]')
    with pytest.raises(disco.InputError, match="the suite of training environments has changed"):
        discover()
    Path("s.toml").write_text('train = ["catch/3x3"]')
    save(2)
    with pytest.raises(disco.InputError, match="the content of init_rule has changed"):
        discover()


@pytest.mark.parametrize("name", ["s.toml", "mine.py:Jitted"])
def test_one_file_by_several_paths_is_one_environment(name):
    Path("s.toml").write_text('test = ["mine.py:Jitted"]')
    for spelled in (name, f"{Path.cwd()}/{name}", [f"./{name}", f"w/../{name}"]):
        assert scores(spelled) == [1]
    assert len(json.loads(Path("w/results.json").read_text())) == 1
    assert len(json.loads(Path("w/run.json").read_text())["starts"]) == 1


def test_records_without_an_identity_are_checked_by_their_files_and_never_silently(write, capsys):
    scores()
    path = Path("w/results.json")
    [record] = json.loads(path.read_text())
    path.write_text(json.dumps([{k: x for k, x in record.items() if "identity" not in k}]))
    assert scores() == [1]
    assert "does not record what its code computed" in capsys.readouterr().err
    write(constant=100)
    with pytest.raises(disco.InputError, match=r"mine\.py has changed"):
        scores()


def test_after_an_upgrade_the_users_code_decides(write, monkeypatch, capsys):
    scores()
    monkeypatch.setattr(identity, "__version__", "99.0")
    assert scores() == [1]
    assert "another disco, JAX or kind of device" in capsys.readouterr().err
    write(global_=1)
    with pytest.raises(disco.InputError, match="has changed"):
        scores()


class Node:
    def __init__(self, value):
        self.value, self.neighbours = value, {self}


def closure(value):
    return lambda: value


@pytest.mark.parametrize(
    ("one", "other"),
    [
        (closure(np.zeros(5000)), closure(np.eye(1, 5000, 2500)[0])),
        (lambda *, x=1: x, lambda *, x=2: x),
        (lambda: lambda: 1, lambda: lambda: 2),
        (closure(optax.linear_schedule(1, 0, 9)), closure(optax.linear_schedule(1, 0, 8))),
        (closure({"a", "b"}), closure({"a", "c"})),
        (closure(1), closure(1.0)),
        (lambda: dict(a=1), lambda: dict(b=1)),  # noqa: C408
        (Node(1), Node(2)),
    ],
)
def test_fingerprints_tell_functions_apart(one, other):
    assert fingerprint(one) != fingerprint(other)
    assert fingerprint(one) == fingerprint(one)


@pytest.mark.slow
def test_identities_are_the_same_in_every_process():
    Path("knobs.py").write_text("IMPORTED = len({'a', 'b', 'c'})")
    script = """
        import disco
        from disco._src.envs.identity import env_identity
        from disco._src.evaluation.identity import agent_identity
        names = ["mine.py:Jitted", "mine.py:Python", "mine.py:Late", "gymnasium/CartPole-v1"]
        for name in [*names, "gymnax/Breakout-MinAtar", "graded/test", "gymnax/Pendulum-v1"]:
            env = disco.make_env(name)
            print(env_identity(env))
            for stored in map(disco.load_rule, ["ppo", "minidisco2"]):
                print(agent_identity(disco.Agent(env, stored.rule, stored.agent)))
    """
    command = [sys.executable, "-c", f"import sys; sys.path += [{str(ROOT)!r}]"]
    command[-1] += textwrap.dedent(script)
    first, second = (subprocess.check_output(command, text=True).split() for _ in range(2))
    assert first == second
    assert len(set(first[::3])) == 7
