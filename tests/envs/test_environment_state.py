"""What an environment learns in training reaches scoring, saved agents, traces and checkpoints."""

import collections
import json
import random

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces, wrappers

import disco
from disco import InputError, make_env
from disco._src.evaluation.lifetimes.checkpoints import LifetimeCheckpoints
from disco._src.runtime.signals import Paused
from experiments import play

RULE = disco.make_rule("actor_critic")
AGENT = {"network": {"torso": ()}, "num_envs": 8, "rollout_length": 8, "learning_rate": 0.3}
ONE = np.ones(1, np.float32)


class Cue(gymnasium.Env):
    """One step, which pays 1 for naming the cue. A first observation normalises to about 0."""

    action_space, observation_space = spaces.Discrete(2), spaces.Box(-np.inf, np.inf, (1,))

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.cue = self.draw()
        return self.observe(), {}

    def step(self, action):
        return self.observe(), self.pay(float(action == self.cue)), True, False, {}

    def draw(self):
        return int(self.np_random.integers(2))

    def observe(self):
        return ONE * (10 + 2 * self.cue)

    def pay(self, reward):
        return reward


class Mean:
    def __init__(self):
        self.count = 0
        self.value = None

    def less(self, x):
        self.count += 1
        self.value = x if self.value is None else self.value + (x - self.value) / self.count
        return x - self.value


class Centring(gymnasium.Wrapper):
    def __init__(self, env):
        super().__init__(env)
        self.mean = Mean()

    def reset(self, **options):
        observation, info = self.env.reset(**options)
        return self.mean.less(observation), info


class SelfCentring(Cue):
    def __init__(self):
        self.kept = {"mean": Mean()}

    def observe(self):
        return self.kept["mean"].less(super().observe())


NOISE = np.random.default_rng()


class UnseededCentring(SelfCentring):
    def reset(self, seed=None, options=None):
        self.cue = int(NOISE.integers(2))
        return self.observe() + np.float32(random.random() / 100), {}

    def step(self, action):
        return super().step(action)


def normalized():
    return wrappers.NormalizeReward(wrappers.NormalizeObservation(Cue()))


def evaluator(build, **scoring):
    agent = disco.AgentSettings().updated(AGENT)
    return disco.Evaluator(make_env(build), RULE, agent, disco.ScoringSettings(**scoring))


@pytest.mark.parametrize(
    "build", [normalized, lambda: Centring(Cue()), SelfCentring, UnseededCentring]
)
def test_scoring_goes_on_from_the_statistics_of_training(build):
    [result] = evaluator(build, deterministic=True).run({}, [0], 2560)
    assert result.score == 1
    assert 0.9 < result.curve_returns[-1] <= 1


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved")
    disco.evaluate(
        "actor_critic",
        f"{__name__}:normalized",
        steps=2560,
        seeds=1,
        config={"agent": AGENT, "traces": {"ages": (1.0,)}},
        save_traces=folder / "traces",
        save_agents=folder / "agents",
        writers=(),
    )
    return folder


def test_a_saved_agent_and_its_traces_have_the_statistics(saved, capsys):
    [path] = (saved / "agents").iterdir()
    flags = [str(path), "--allow_import", "--config.deterministic=True", "--config.episodes=50"]
    assert play.main([*flags, f"--save_traces={saved / 'played'}"]) == 0
    assert ": 1.000 over 50 episodes" in capsys.readouterr().out
    for folder, least in (("traces", 0.9), ("played", 1)):
        traces = list(disco.read_traces(saved / folder))
        assert {trace.reward for trace in traces} <= {0, 1}
        assert np.mean([trace.reward for trace in traces]) >= least
        assert all(0.7 < abs(trace.rollout.observation[0].item()) < 1.3 for trace in traces)


def test_an_agent_is_not_played_without_its_statistics_or_their_wrapper(saved, capsys):
    [path] = (saved / "agents").iterdir()
    assert play.main([str(path), f"--env={__name__}:Cue"]) == 2
    assert "through NormalizeObservation, which" in capsys.readouterr().err
    with np.load(path) as arrays:
        np.savez(saved / "bare.npz", **{k: arrays[k] for k in arrays if "/obs_rms/" not in k})
    assert play.main([str(saved / "bare.npz"), "--allow_import"]) == 2
    assert "the agent holds none" in capsys.readouterr().err


class Last:
    ages = ()

    def see(self, moment):
        self.statistics = moment.statistics


def test_a_resumed_lifetime_goes_on_from_its_statistics(tmp_path):
    updates, last = [], Last()

    def stop_half_way(count):
        updates.append(count)
        if sum(updates) >= 10:
            raise Paused(15)

    with LifetimeCheckpoints(tmp_path, 600, None) as store:
        with pytest.raises(Paused):
            evaluator(normalized).run({}, [0], 1280, stop_half_way, checkpoints=store.of())
        evaluator(normalized).run({}, [0], 1280, callback=last, checkpoints=store.of())
    counts = [numbers["NormalizeObservation/obs_rms/count"] for numbers in last.statistics]
    # Each copy saw two observations at each of its 160 steps, and one at each of its two starts.
    np.testing.assert_allclose(counts, [322] * 8, atol=0.01)


class Rescaling(gymnasium.Wrapper):
    """A reward normaliser as people copy it, which is no RewardWrapper."""

    def __init__(self, env):
        super().__init__(env)
        self.total = 1.0

    def step(self, action):
        observation, reward, *rest = self.env.step(action)
        self.total += reward
        return observation, reward / self.total, *rest


class Paying(Cue):
    def pay(self, reward):
        return 3.0


def test_a_reward_normaliser_of_ones_own_is_scored_beneath():
    [result] = evaluator(lambda: Rescaling(Paying())).run({}, [0], 64)
    assert (result.score, result.curve_returns) == (3, [3])


class Sparse(Cue):
    def pay(self, reward):
        return 0.0


def test_a_reward_normaliser_is_found_though_the_game_seldom_pays():
    assert make_env(lambda: Rescaling(Sparse())).scored_beneath == "Rescaling"


@pytest.mark.parametrize(("name", "has_changed"), [("normalized", True), ("Cue", False)])
def test_scores_that_0_2_got_wrong_are_not_reused(name, has_changed, tmp_path):
    def run():
        options = {"steps": 0, "seeds": 1, "workdir": tmp_path, "writers": ()}
        return disco.evaluate("actor_critic", f"{__name__}:{name}", **options).records

    score = run()[0]["score"]
    stored = json.loads((tmp_path / "results.json").read_text())
    for record in stored:
        del record["identity"], record["env_identity"]
    (tmp_path / "results.json").write_text(json.dumps(stored))
    if has_changed:
        with pytest.raises(InputError, match="normalized has changed since"):
            run()
    else:
        assert run()[0]["score"] == score


class SelfRescaling(Cue):
    def __init__(self):
        self.total = 1.0

    def pay(self, reward):
        self.total += 1
        return 1 / self.total


class Windowed(Cue):
    def __init__(self):
        self.window = collections.deque(maxlen=100)

    def observe(self):
        self.window.append(super().observe())
        return self.window[-1] / len(self.window)


class Shared(Paying):
    board = np.zeros(1, np.float32)

    def reset(self, seed=None, options=None):
        self.board[:] = 0
        return self.board, {}

    def step(self, action):
        self.board += 1
        return self.board, 0.0, False, False, {}


@pytest.mark.parametrize(
    ("build", "words"),
    [
        (SelfRescaling, "SelfRescaling.total that outlasts a reset changes its rewards"),
        (Windowed, "state that cannot be saved"),
        (Shared, "stepping one copy changes another"),
    ],
)
def test_state_that_would_spoil_the_score_is_refused(build, words):
    with pytest.raises(InputError, match=words):
        make_env(build)
    assert make_env(build, check_state=False).num_actions == 2


class Levels(Cue):
    """Each reset opens the next of five levels, and a level pays its number."""

    def __init__(self):
        self.level = 0

    def draw(self):
        self.level += 1
        return self.level % 5

    def pay(self, reward):
        return float(self.cue)


class OwnGenerator(Levels):
    def __init__(self):
        self.rng = np.random.RandomState(0)

    def draw(self):
        return self.rng.randint(5)


@pytest.mark.parametrize(("build", "tolerance"), [(Levels, 0), (OwnGenerator, 0.5)])
def test_scoring_does_not_play_one_first_episode_again_and_again(build, tolerance):
    [result] = evaluator(build).run({}, [0], 0)
    assert result.score == pytest.approx(2, abs=tolerance)


class Chancy(Cue):
    def draw(self):
        return int(random.SystemRandom().random() < 0.05)


def test_chance_that_no_seed_controls_is_not_taken_for_state():
    assert not any(make_env(Chancy).needs_statistics for _ in range(20))


class Straying(Cue):
    """Its third episode alone is a little off, as happens in a Box2D world."""

    def __init__(self):
        self.seen = []

    def step(self, action):
        self.seen.append(action)
        return ONE + 0.01 * (16 < len(self.seen) <= 24), 0.0, False, False, {}


def test_a_simulator_that_strays_once_is_not_refused():
    assert not make_env(Straying).needs_statistics


def test_the_check_leaves_the_global_generators_as_they_were():
    before = random.getstate(), np.random.get_state()[1].tolist()
    make_env(Cue)
    assert (random.getstate(), np.random.get_state()[1].tolist()) == before


class LateLevels(Cue):
    """Ten levels in turn, of 20 steps. Level n pays n at its end."""

    level = -1

    def reset(self, seed=None, options=None):
        self.level = (self.level + 1) % 10
        self.time = 0
        return ONE, {}

    def step(self, action):
        self.time += 1
        return ONE, self.level * (self.time == 20), self.time == 20, False, {}


class DrawnOnce(Cue):
    """As written, every instance pays the same."""

    def __init__(self):
        self.rng = np.random.default_rng(7)
        self.prize = None

    def pay(self, reward):
        return self.prize

    def draw(self):
        self.prize = self.prize or self.rng.random()
        return 0


@pytest.mark.parametrize(
    ("kind", "steps", "expected"),
    [(LateLevels, 20, [*range(10)]), (DrawnOnce, 1, [np.random.default_rng(7).random()] * 10)],
)
def test_new_copies_play_the_episodes_that_one_copy_would(kind, steps, expected):
    copies = make_env(kind).open(10)
    copies.reset(1)
    paid = sum(copies.step(np.zeros(10, int)).reward for _ in range(steps))
    assert sorted(paid) == expected
