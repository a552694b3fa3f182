"""A Python environment's identity follows what it pays, and not what names or counts its runs."""

import time

import gymnasium
import numpy as np
import pytest

import disco
from disco._src.core.identity import same
from disco._src.envs.identity import env_identity

SOURCE = """
import enum, os, pathlib, tempfile, time
import gymnasium, numpy as np

GIVEN = float(os.environ["GIVEN"])
{top}

class Env(gymnasium.Env):
    observation_space = gymnasium.spaces.Box(0, 1, (1,))
    action_space = gymnasium.spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        self.time = 0
        return np.zeros(1, np.float32), {{}}

    def step(self, action, path="pay.txt"):
        self.time += 1
        ends = self.time == {length}
        return np.zeros(1, np.float32), float(ends and {pay}), ends, False, {{}}
"""
COUNTING = "X = {'pay': GIVEN, 'count': 0}\ndef pay():\n    X['count'] += 1\n    return X['pay']"


@pytest.fixture
def identity_of(tmp_path, monkeypatch):
    def identity_of(folder, given, top, pay, length):
        (project := tmp_path / folder).mkdir()
        monkeypatch.chdir(project)
        monkeypatch.setenv("GIVEN", str(given))
        (project / "pay.txt").write_text(str(given))
        (project / "mine.py").write_text(SOURCE.format(top=top, pay=pay, length=length))
        return env_identity(disco.make_env("mine.py:Env"))

    return identity_of


@pytest.mark.parametrize(
    ("top", "pay", "length"),
    [
        (COUNTING, "pay()", 30),
        ("", "float(pathlib.Path('pay' + '.TXT'.lower()).read_text())", 200),
        # No trial reaches the end of these.
        ("", "float(pathlib.Path(path).read_text())", 10_000),
        ("KEY = 'GIVEN'", "float(os.environ[KEY])", 10_000),
        (
            "class K(enum.Enum):\n    A = 1\n    def pay(self): return GIVEN\nA = K.A",
            "A.pay()",
            10_000,
        ),
        ("X = np.array([('a', GIVEN)], [('s', object), ('p', float)])", "X[0]['p']", 10_000),
    ],
)
def test_an_input_that_acts_late_counts(top, pay, length, identity_of):
    first = identity_of("a", 1, top, pay, length)
    assert same(first, identity_of("moved", 1, top, pay, length))
    assert not same(first, identity_of("b", 100, top, pay, length))


@pytest.mark.parametrize(
    ("top", "pay"),
    [
        ("START = time.time()", "START > 0"),
        ("LOGS = tempfile.mkdtemp(dir=os.getcwd())", "bool(LOGS)"),
        (f"NAME = '{time.strftime('%Y%m%d')}-1200%02d' % GIVEN", "bool(NAME)"),
        ("real = GIVEN", "self.time.real"),
        ("HERE = pathlib.Path(__file__).parent", "HERE.exists()"),
        ("PAID = [0] * int(GIVEN)", "PAID.append(1) is None"),
    ],
)
def test_what_names_or_logs_a_run_does_not_count(top, pay, identity_of):
    assert same(identity_of("a", 1, top, pay, 30), identity_of("b", 2, top, pay, 30))


CACHE = {}


class Cached(gymnasium.Env):
    observation_space = gymnasium.spaces.Box(0, 1, (1,))
    action_space = gymnasium.spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        return np.zeros(1, np.float32), {}

    def step(self, action):
        return self.reset()[0], CACHE.setdefault(int(action), 1.0), True, False, {}


def test_a_cache_that_an_earlier_run_filled_does_not_count():
    env = disco.make_env(Cached)
    CACHE.clear()
    assert env_identity(env) == env_identity(env)
