"""MuJoCo in Gymnasium and in Playground against their own loops, and videos."""

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from builders import KEY, assert_close, play

import disco
from experiments import play as play_command


def constant(env, level):
    """A policy that always pushes each actuator by `level`."""
    logits = jnp.repeat(jnp.array([level, -30.0]), len(env.action_space.low))
    return lambda _, first, memory: (jnp.tile(logits, (len(first), 1)), memory)


@pytest.mark.parametrize(("game", "falls"), [("Hopper-v5", True), ("HalfCheetah-v5", False)])
def test_gymnasiums_mujoco_ends_as_in_its_own_loop(game, falls):
    pytest.importorskip("mujoco")
    options = {"reset_noise_scale": 0.0, "max_episode_steps": 40}
    theirs, rewards, ended = gymnasium.make(game, **options), [], ()
    theirs.reset(seed=0)
    while not any(ended):
        last, reward, *ended, _ = theirs.step(-np.ones(theirs.action_space.shape, np.float32))
        rewards.append(reward)
    env, count = disco.make_env(f"gymnasium/{game}", **options), len(rewards)
    _, batch, _ = play(env, count, policy=constant(env, -5.0))
    assert_close(batch.reward[:, 0], np.array(rewards))
    assert [batch.terminated[-1, 0], batch.truncated[-1, 0]] == ended == [falls, not falls]
    assert batch.continues[:-1].all()
    if not falls:
        assert_close(batch.observation[-1, 0], last)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")  # Its imports use names that JAX has deprecated.
def test_playground_ends_as_under_its_own_training_wrapper():
    playground = pytest.importorskip("mujoco_playground")
    from brax.envs.wrappers.training import EpisodeWrapper

    theirs = playground.registry.load("PointMass", config_overrides={"impl": "jax"})
    theirs = EpisodeWrapper(theirs, episode_length=6, action_repeat=2)
    env = disco.make_env("playground/PointMass:episode_length=6,action_repeat=2")
    state, world = jax.jit(env.reset)(None, KEY)[0], jax.jit(theirs.reset)(jax.random.key_data(KEY))
    ours, their_step, action = jax.jit(env.step), jax.jit(theirs.step), jnp.array([1.0, -0.5])
    for time in range(3):
        step, world = ours(None, state, action, KEY), their_step(world, action)
        assert_close((step.observation, step.reward), (world.obs, world.reward))
        assert step.truncated == world.info["truncation"] == (time == 2)
        assert not step.terminated
        state = step.state
    broken = state.world.data.replace(qvel=jnp.nan * state.world.data.qvel)
    step = ours(None, state._replace(world=state.world.replace(data=broken)), action, KEY)
    assert step.terminated
    assert np.isfinite([*step.observation, step.reward]).all()


def saved_agent(folder, env):
    config = {"episodes": 1, "agent": {"network": {"torso": ()}}}
    disco.evaluate(
        "actor_critic", env, steps=0, seeds=1, config=config, save_agents=folder, writers=()
    )
    return [str(next(folder.iterdir())), "--allow_import", "--config.episodes=1"]


@pytest.mark.filterwarnings("ignore:.*pkg_resources", "ignore:.*fork", "ignore::ResourceWarning")
@pytest.mark.parametrize(
    ("env", "name", "shape"),
    [
        ("gymnasium/Pendulum-v1:max_episode_steps=4", "a.mp4", (4, 500, 500, 3)),
        ("gymnax/Pendulum-v1:max_steps_in_episode=3", "a.MP4", (3, 500, 500, 3)),
        ("controls:Quadratic", "new/a.gif", (1, 8, 12, 3)),
    ],
)
def test_a_video_holds_one_episode_as_its_environment_draws_it(tmp_path, capsys, env, name, shape):
    imageio = pytest.importorskip("imageio.v3")
    flags = [*saved_agent(tmp_path / "agents", env), f"--video={tmp_path / name}"]
    assert play_command.main(flags) == 0
    frames = imageio.imread(tmp_path / name, index=...)
    assert frames.shape == shape
    assert ((frames[..., 0] > 180) & (frames[..., 1] < 100)).any(axis=(1, 2)).all()  # Both are red.
    assert play_command.main(flags) == 2
    assert "exists" in capsys.readouterr().err


@pytest.mark.parametrize(("name", "message"), [("a.mp4", "no renderer"), ("a.png", ".mp4 or .gif")])
def test_a_video_that_cannot_be_made_leaves_no_file(tmp_path, capsys, name, message):
    pytest.importorskip("imageio")
    flags = saved_agent(tmp_path / "agents", "controls:Endless")
    assert play_command.main([*flags, f"--video={tmp_path / name}"]) == 2
    assert message in capsys.readouterr().err
    assert [path.name for path in tmp_path.iterdir()] == ["agents"]
