"""Our bsuite is the package's, step for step, and its names stand for the right settings."""

import functools

import bsuite_peer
import jax
import numpy as np
import pytest

import disco
from disco import InputError, make_env
from disco._src.envs import suites
from disco._src.envs.bsuite.experiments import CATEGORIES, EXPERIMENTS, SETTINGS
from disco._src.envs.bsuite.game import logged_episodes
from disco._src.envs.names import same_environment
from disco._src.meta.run.config import load_discovery_config
from disco._src.runs.objects import named_envs


@pytest.fixture(scope="module")
def mnist(tmp_path_factory):
    return bsuite_peer.write_mnist(tmp_path_factory.mktemp("mnist"))


def ours(bsuite_id, mnist):
    return make_env(f"bsuite/{bsuite_id}" + f":mnist={mnist}" * bsuite_id.startswith("mnist"))


class OurDraws:
    """In place of the package's generator. It asks for each distribution, and we give the luck."""

    def load(self, uniform, normal=np.nan):
        self.left, self.normal = np.array(uniform, float), float(normal)

    def _take(self, size):
        """A vector comes from the end, as the umbrella's last step leaves its first draw unused."""
        if size is None:
            taken, self.left = self.left[0], self.left[1:]
        elif self.vector_comes_first:
            taken, self.left = self.left[:size], self.left[size:]
        else:
            taken, self.left = self.left[len(self.left) - size :], self.left[:0]
        return taken

    def rand(self):
        return self._take(None)

    def randn(self):
        return self.normal

    def uniform(self, low, high):
        return low + (high - low) * self.rand()

    def randint(self, count):
        return int(count * self.rand())

    def binomial(self, trials, chance, size=None):
        assert trials == 1
        return 1 * (self._take(size) < chance)


@functools.cache
def programs(game):
    def reset(task, key):
        key, own = jax.random.split(key)
        return key, game.reset(task, own), game.opening_draws(own)

    def step(task, state, action, key):
        key, own = jax.random.split(key)
        return key, game.step(task, state, action, own), game.step_draws(own)

    return jax.jit(reset), jax.jit(step)


def expert(name, env, seen):
    """An action that reaches the parts of a game which chance seldom does."""
    x = seen.ravel()
    if name.startswith("deep_sea"):
        return env.task.own.right.ravel()[x.argmax()]
    if name.startswith("mountain_car"):
        return 2 * (x[1] >= 0)
    if name.startswith("cartpole") and x[3] > 0.8:
        return 2 * (x[2] + 0.3 * x[4] + 0.1 * x[0] + 0.3 * x[1] > 0)
    if name.startswith("cartpole"):  # It pumps until the pole has the energy to stand.
        lacks = x[4] ** 2 / 3 + 9.8 * (x[3] - 1) < 0
        return 2 * (x[4] * x[3] * (1 if lacks else -1) + 2 * x[0] + 2 * x[1] < 0)
    return None


def play_both(bsuite_id, mnist, monkeypatch, slips):
    """An episode for each chance of a random action. Gives each one's length and score."""
    env, theirs = ours(bsuite_id, mnist), bsuite_peer.load(bsuite_id, mnist, monkeypatch)
    inner = getattr(theirs, "raw_env", theirs)
    draws = theirs._rng = inner._rng = OurDraws()
    draws.vector_comes_first = bsuite_id.startswith("memory")
    assert env.num_actions == theirs.action_spec().num_values
    assert env.game.episodes == theirs.bsuite_num_episodes

    (reset, step), task = programs(env.game), jax.device_put(env.task)
    rng, key = np.random.default_rng(0), jax.random.key(len(bsuite_id))
    episodes, total_return = [], 0.0
    for slip in slips:
        key, (state, seen), uniform = reset(task, key)
        draws.load(uniform)
        expected, rewards, scores = theirs.reset(), [], []
        while True:
            seen = np.asarray(seen)
            assert (seen.shape, seen.dtype) == (expected.observation.shape, np.float32)
            assert abs(seen - expected.observation).max() < 1e-5
            if expected.last():
                break
            # float32 would drift away from float64, as a pole is chaotic.
            if hasattr(state, "spin"):
                numbers = (*map(float, state[:4]), inner._state.time_elapsed)
                inner._state = type(inner._state)(*numbers)
            action = expert(bsuite_id, env, seen)
            if action is None or rng.random() < slip:
                action = rng.integers(env.num_actions)
            key, result, step_draws = step(task, state, np.int32(action), key)
            draws.load(*step_draws)
            expected = theirs.step(int(action))
            assert (bool(result.terminated), bool(result.truncated)) == (expected.last(), False)
            assert expected.discount == 1 - expected.last()
            rewards.append((float(result.reward), expected.reward))
            scores.append(float(result.score))
            state, seen = result.state, result.observation

        ours_paid, theirs_paid = np.transpose(rewards) / env.task.scale
        np.testing.assert_allclose(ours_paid, theirs_paid, atol=1e-5)
        episodes.append((len(scores), sum(scores)))
        total_return += sum(theirs_paid)
        logged = bsuite_peer.measure(theirs.bsuite_info(), len(episodes), total_return)
        assert sum(score for _, score in episodes) == pytest.approx(logged, abs=1e-3)
    lengths, scores = np.transpose(episodes)
    assert lengths.max() <= env.longest
    return lengths, scores


@pytest.mark.parametrize(
    "bsuite_id",
    [
        *("bandit/0", "bandit/19", "bandit_noise/13", "bandit_scale/2"),
        *("catch/0", "catch_noise/19", "catch_scale/17", "mnist/0", "mnist_noise/5"),
        *("deep_sea/0", "deep_sea/20", "deep_sea_stochastic/0", "deep_sea_stochastic/3"),
        *("memory_len/0", "memory_len/1", "memory_len/13", "memory_size/4", "memory_size/16"),
        *("umbrella_length/0", "umbrella_length/11", "umbrella_distract/0", "umbrella_distract/22"),
        *("discounting_chain/2", "discounting_chain/19"),
    ],
)
def test_a_game_of_set_length_is_the_packages(bsuite_id, mnist, monkeypatch):
    count = 40 if bsuite_id.startswith(("bandit", "mnist")) else 8
    lengths, scores = play_both(bsuite_id, mnist, monkeypatch, [0, 0.1, 1] * count)
    assert set(lengths) == {ours(bsuite_id, mnist).longest}
    assert len(set(scores.round(3))) > 1  # It has met both success and failure.


@pytest.mark.parametrize("bsuite_id", ["cartpole/0", "cartpole_noise/7", "cartpole_scale/19"])
def test_cartpole_is_the_packages_until_the_pole_falls_or_time_is_up(bsuite_id, monkeypatch):
    lengths, scores = play_both(bsuite_id, "", monkeypatch, [0, 0.8, 1, 1])
    assert lengths[0] == scores[0] == 1001
    assert scores[-1] == lengths[-1] - 1 < 500


@pytest.mark.parametrize("bsuite_id", ["cartpole_swingup/0", "cartpole_swingup/7"])
def test_swingup_is_the_packages_with_the_pole_up_and_off_the_track(bsuite_id, monkeypatch):
    lengths, scores = play_both(bsuite_id, "", monkeypatch, [0, 0, 1, 1])
    assert lengths.max() == 1001 > lengths.min()
    assert scores.max() > 0 > scores.min()


@pytest.mark.parametrize("bsuite_id", ["mountain_car/0", "mountain_car_noise/9"])
def test_mountain_car_is_the_packages_at_the_wall_and_the_goal(bsuite_id, monkeypatch):
    lengths, scores = play_both(bsuite_id, "", monkeypatch, [0, 0, 0.3, 1])
    assert lengths[0] < 200 and lengths[-1] == 1000
    assert list(scores) == list(-lengths)


def test_all_468_settings_have_the_packages_parameters(mnist, monkeypatch):
    sweep = bsuite_peer.module("sweep")
    assert sorted(SETTINGS) == sorted(sweep.SWEEP) and len(SETTINGS) == 468
    assert set(sweep.TAGS) == set(CATEGORIES)
    for name, (_, experiment, _) in SETTINGS.items():
        env, given = ours(name, mnist), sweep.SETTINGS[name]
        assert {tag for tag in CATEGORIES if name in sweep.TAGS[tag]} == {*experiment.categories}
        assert experiment.episodes == env.game.episodes == sweep.EPISODES[name]
        assert env.task.scale == np.float32(given.get("reward_scale", 1))
        assert env.task.noise == np.float32(given.get("noise_scale", 0))
        if name.startswith("mnist"):
            continue
        theirs, own = bsuite_peer.load(name, mnist, monkeypatch), env.task.own
        match experiment.game:
            case "simple_bandit":
                np.testing.assert_allclose(own, theirs._rewards, atol=1e-7)
            case "cartpole_swingup":
                np.testing.assert_allclose(own, [*given.values()], atol=1e-7)
            case "deep_sea":
                np.testing.assert_array_equal(own.right, theirs._action_mapping)
                assert own.is_stochastic != theirs._deterministic
            case "discounting_chain":
                assert own == theirs._rewards.argmax()
            case "memory_chain":
                assert (own, env.game.bits) == (theirs._memory_length, theirs._num_bits)
            case "umbrella_chain":
                assert (own, env.game.distractors) == (theirs._chain_length, theirs._n_distractor)


def test_the_log_has_the_packages_rows():
    is_logged = bsuite_peer.module("utils.wrappers")._logarithmic_logging
    expected = [x for x in range(1, 10_001) if is_logged(x)]
    assert logged_episodes(10_000) == expected
    assert logged_episodes(1000) == [x for x in expected if x <= 1000]


def test_the_draws_are_uniform_and_normal_and_independent():
    game = make_env("bsuite/deep_sea_stochastic/0").game
    uniform, normal = jax.vmap(game.step_draws)(jax.random.split(jax.random.key(0), 10_000))
    np.testing.assert_allclose([uniform.mean(), uniform.var()], [1 / 2, 1 / 12], atol=0.01)
    np.testing.assert_allclose([normal.mean(), normal.var()], [0, 1], atol=0.05)
    assert abs(np.corrcoef(uniform[:, 0], normal)[0, 1]) < 0.04


def test_a_name_stands_for_its_settings_and_mnist_needs_its_folder():
    def count(name):
        return len(named_envs(name))

    assert [count("bsuite/all"), count("bsuite/all:mnist=digits")] == [408, 468]
    assert [count("bsuite/memory"), count("bsuite/deep_sea"), count("bsuite/catch/3")] == [
        40,
        21,
        1,
    ]
    assert suites.expand(["bsuite/basic:mnist=a/b"])[59:61] == [
        "bsuite/catch/19",
        "bsuite/mnist/0:mnist=a/b",
    ]
    assert {x.split("/")[1] for x in named_envs("bsuite/quick:mnist=a")} == set(EXPERIMENTS)
    assert count("bsuite/quick") == 156
    assert named_envs("bsuite/quick").keys() < named_envs("bsuite/all").keys()
    assert all(name.startswith("gymnax/") for name in named_envs("bsuite"))
    assert suites.expand(["bsuite/mine.py:Env"]) == ["bsuite/mine.py:Env"]


def test_settings_share_a_game_unless_their_shapes_differ():
    games = {make_env(name).game for name in named_envs("bsuite/all")}
    # Six games of one shape, 21 seas, 17 numbers of bits and 23 numbers of distractors.
    assert len(games) == 6 + 21 + 17 + 23
    assert len({make_env(name).game for name in named_envs("bsuite/quick")}) == 6 + 7 + 7 + 8


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("bsuite/deepsea/0", "did you mean 'deep_sea'"),
        ("bsuite/catch/20", "has the settings 0 to 19, and no 20"),
        ("bsuite/all/3", "unknown experiment of bsuite 'all'"),
        ("bsuite/catch", "it is a suite; name one of its environments, such as bsuite/catch/0"),
        ("bsuite/catch/0:rows=3", "unknown option 'rows'"),
        ("bsuite/mnist/0", "add :mnist=FOLDER"),
        ("bsuite/mnist/0:mnist=no/such", "mnist=no/such is no folder"),
        ("zoo", "is a suite"),
    ],
)
def test_a_wrong_name_is_explained(name, message):
    with pytest.raises(InputError, match=message):
        make_env(name)


def test_files_that_are_not_mnists_are_refused(tmp_path):
    def refusal():
        with pytest.raises(InputError) as error:
            make_env("bsuite/mnist/0", mnist=tmp_path)
        return str(error.value)

    images, labels = tmp_path / "train-images-idx3-ubyte.gz", tmp_path / "train-labels-idx1-ubyte"
    assert "holds neither train-images-idx3-ubyte nor" in refusal()
    images.write_text("<html>")
    bsuite_peer.write_idx(labels, np.zeros(10_000))
    assert f"{labels} is not MNIST's file" in refusal()
    bsuite_peer.write_idx(labels, np.full(60_000, 25))
    assert "the label 25, which is no digit" in refusal()
    bsuite_peer.write_idx(labels, np.zeros(60_000))
    assert f"cannot read {images}" in refusal()


@pytest.mark.parametrize(
    ("setting", "other", "same"),
    [
        ("bsuite/catch_noise/3", "catch/8x8", True),
        ("bsuite/deep_sea_stochastic/0", "gymnax/DeepSea-bsuite:size=4", True),
        ("bsuite/memory_size/2", "gymnax/MemoryChain-bsuite", True),
        ("bsuite/umbrella_length/2", "gymnax/UmbrellaChain-bsuite", True),
        ("bsuite/discounting_chain/0", "gymnax/DiscountingChain-bsuite", True),
        ("bsuite/mnist/0:mnist=a/b", "gymnax/MNISTBandit-bsuite", True),
        ("bsuite/cartpole_scale/0", "gymnasium/CartPole-v1", True),
        ("bsuite/catch/0", "bsuite/bandit/0", False),
    ],
)
def test_a_setting_is_known_as_its_game_in_other_libraries(setting, other, same):
    assert same_environment(setting, other) == same


@pytest.mark.parametrize("name", ["bsuite/quick", "bsuite/deep_sea/3", "zoo/test"])
def test_a_discovery_refuses_to_train_or_validate_on_a_benchmark(name):
    for config in ({"envs": name}, {"envs": "graded/train", "validation": {"envs": name}}):
        with pytest.raises(InputError, match="test split"):
            load_discovery_config({"meta_steps": 1, **config}, {})


def test_a_tuning_refuses_a_setting_under_any_name_and_a_copy_of_what_it_is_tested_on():
    for envs in ("bsuite/catch/0", {"mine": make_env("bsuite/catch/0")}):
        with pytest.raises(InputError, match=r"test split.*cannot be used for tuning$"):
            disco.tune("ppo", envs)
    for env, test in (("catch/3x3", "bsuite/quick"), ("gymnax/Acrobot-v1", "zoo")):
        with pytest.raises(InputError, match=f"{env} is in the test split of"):
            disco.tune("ppo", env, test_envs=test)
