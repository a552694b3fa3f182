"""Catch, what is special to gymnax, and finding an environment by name."""

import gymnax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from builders import KEY, assert_close, play

from disco import InputError, make_env


def follow_the_ball(board, first, memory):
    ball = jnp.argmax(board[:, :-1].sum(axis=1), axis=-1)
    paddle = jnp.argmax(board[:, -1], axis=-1)
    return 100 * jax.nn.one_hot(1 + jnp.sign(ball - paddle), 3), memory


@pytest.mark.parametrize(("rows", "columns", "optimal"), [(8, 8, 1), (10, 5, 1), (2, 6, 0)])
def test_catch_plays_to_its_reference_scores(rows, columns, optimal):
    env = make_env(f"catch/{rows}x{columns}")
    scores = env.reference_scores(None)
    assert scores == pytest.approx((2 / columns - 1, optimal))
    for policy, expected in ((None, scores.random), (follow_the_ball, scores.optimal)):
        _, batch, episodes = play(env, 2 * (rows - 1), 2000, policy)
        assert batch.observation.shape[2:] == (rows, columns)
        assert episodes.number == 4000
        assert episodes.total_return / 4000 == pytest.approx(expected, abs=0.05)


def test_discretized_actions_span_the_range():
    env = make_env("gymnax/Pendulum-v1:discretize=5")
    state, _ = env.reset(None, KEY)
    torques = jax.vmap(lambda action: env.step(None, state, action, KEY).state.last_u)
    assert torques(jnp.arange(5)).tolist() == [-2, -1, 0, 1, 2]


def test_a_truncated_episode_ends_on_gymnaxs_own_final_observation():
    env = make_env("gymnax/CartPole-v1:max_steps_in_episode=1")
    theirs, params = gymnax.make("CartPole-v1")
    state, _ = env.reset(None, KEY)
    *_, info = theirs.step(KEY, state, 0, params.replace(max_steps_in_episode=1))
    np.testing.assert_allclose(
        env.step(None, state, 0, KEY).observation, info["final_observation"], atol=1e-6
    )


def test_deep_sea_raises_both_flags_and_is_terminated():
    _, batch, _ = play(make_env("gymnax/DeepSea-bsuite:size=4,max_steps_in_episode=4"), 8)
    assert batch.observation.shape[2:] == (4, 4)
    assert np.flatnonzero(batch.terminated).tolist() == [3, 7]
    assert not batch.truncated.any()


def test_a_time_limit_becomes_terminal_on_request():
    name = "gymnax/DiscountingChain-bsuite:max_steps_in_episode=3"
    assert play(make_env(name), 3)[1].truncated[2].all()
    assert play(make_env(name + ",terminal_time_limit=True"), 3)[1].terminated[2].all()


@pytest.mark.parametrize("game", gymnax.registered_envs)
def test_every_gymnax_game_is_collected_and_continuous_ones_as_a_grid_too(game):
    if game == "MNISTBandit-bsuite":
        pytest.skip("it downloads MNIST")
    theirs, params = gymnax.make(game)
    if not isinstance(theirs.action_space(params), gymnax.environments.spaces.Discrete):
        env, box = make_env(f"gymnax/{game}"), theirs.action_space(params)
        assert_close(np.array(env.action_space.high), np.broadcast_to(box.high, box.shape).ravel())
        assert env.action_space.blank.size == np.prod(box.shape)
        env = make_env(f"gymnax/{game}:discretize=3")
        assert env.num_actions == 3 ** np.prod(theirs.action_space(params).shape)
    else:
        env = make_env(f"gymnax/{game}")
        assert env.num_actions == theirs.num_actions
    _, batch, _ = jax.eval_shape(lambda: play(env, 3, 2))
    assert (batch.reward.shape, batch.reward.dtype) == ((3, 2), np.float32)
    assert batch.behaviour_logits.shape == (3, 2, env.num_actions)


def test_a_users_environment_loads_from_a_module_or_a_file_with_options(request):
    for source in ("games", request.path.parents[1] / "games.py"):
        env = make_env(f"{source}:Counter:legal=(1, 0, 1), terminate_at=2")
        assert (env.legal, env.terminate_at) == ((1, 0, 1), 2)


@pytest.mark.parametrize("key", ["squash", "factored", "discretize", "terminal_time_limit"])
def test_an_option_that_is_both_ours_and_the_constructors_is_refused(key):
    def build(squash=False, factored=False, discretize=False, terminal_time_limit=False):
        return make_env("catch/3x3")

    with pytest.raises(InputError, match=f"{key} is both .* passes {key}=True"):
        make_env(build, **{key: True})
    assert make_env(lambda: build(**{key: True})).num_actions == 3


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("gymnax/Cartpole-v1", "'gymnax/Cartpole-v1'; did you mean 'gymnax/CartPole-v1'"),
        ("CartPole-v1", "did you mean 'gymnax/CartPole-v1'"),
        ("generated/tset", "did you mean 'generated/test'"),
        ("catch/1x5", "Catch has 2 to 1000 rows"),
        ("catch/99999999x5", "Catch has 2 to 1000 rows"),
        ("gymnax/CartPole-v1:gravty=1", "unknown option 'gravty'; did you mean 'gravity'"),
        ("catch:terminal_time_limit=maybe", "terminal_time_limit is True or False"),
        ("minatar", "minatar is a suite; name one of its environments"),
        ("gymnasium/Hopper-v5,catch", "for several, give --env once for each"),
        ("minatr", "did you mean 'minatar'"),
        ("FrozenLake-v1", "did you mean 'gymnasium/FrozenLake-v1'"),
        ("gymnasium/FrozenLak-v1", "Did you mean: `FrozenLake`"),
        ("gymnasium/FrozenLake-v1:slippery=1", "unexpected keyword argument 'slippery'"),
        ("gymnasium/CartPole-v1:squash=True", "squash is for real-valued actions"),
        (
            "gymnasium/Pendulum-v1:factored=True",
            "factored is for actions of several discrete parts",
        ),
        ("arcade/train:continuous=True", "only the physics and motion tasks have continuous"),
        ("gymnasium/Pendulum-v1:discretize=1", "discretize is a whole number of at least 2"),
        ("gymnax/Reacher-misc:discretize=1000", "1,000,000 actions, and the limit is 4,096"),
        ("gymnax/CartPole-v1:discretize=3", "its actions are discrete already"),
        ("no_such_module:Env", "cannot import no_such_module"),
        ("games:Countr", "did you mean 'Counter'"),
        ("builtins:dict", "it is a dict, not a disco.Environment or gymnasium.Env"),
    ],
)
def test_a_wrong_name_is_explained(name, message):
    with pytest.raises(InputError, match=message):
        make_env(name)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("num_actions = 2.5", "num_actions must be a positive integer"),
        ("def reset(self, task, key): return 0", r"reset must return \(state, observation\)"),
        ("def step(self, *_): return 0, 0, 0, 0", "step must return a disco.Step"),
        ("def step(self, *_): return Step(0, jnp.ones(2), 0, 0)", "the observation has shape"),
        ("def step(self, *_): return Step(0, jnp.ones(1), jnp.ones(2), 0)", "reward must be a"),
        ("def action_mask(self, *_): return jnp.ones(2)", r"mask has shape \(2,\), not \(3,\)"),
        ("def step(self, task, state, action, key): return 1 if action else 0", "TracerBool"),
    ],
)
def test_a_broken_environment_is_caught_when_it_is_made(tmp_path, fault, message):
    path = tmp_path / "broken.py"
    path.write_text(f"from games import Counter, Step, jnp\nclass Broken(Counter):\n    {fault}\n")
    with pytest.raises(InputError, match=message):
        make_env(f"{path}:Broken")
