"""Observations and rewards in any units are learned from, and ordinary ones pass as they are."""

import dataclasses
import functools

import gymnasium
import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from builders import KEY, assert_close, assert_identical, spell

import disco
from disco.__main__ import main
from disco._src.evaluation.results import read_results
from disco._src.meta.critic import Critic
from disco._src.meta.settings import CriticSettings
from disco._src.networks import units
from disco._src.rules.novelty import Novelty

ORDINARY = {"offset": 0.0, "scale": 1.0, "noise": 0.3, "prize": 1.0}
ODD = [
    *({"offset": x} for x in (2.0, 30.0, 1e3, -1e6)),
    *({"scale": x} for x in (1e-6, 1e-2, 1e3, 1e6)),
    *({"prize": x} for x in (1e-12, 1e-6, 1e-3, 1e3, 1e6)),
    {"noise": 1e3},
    {"offset": 1.0, "scale": 1e-3, "prize": 1e6},
]


class Cues(disco.Environment):
    """Pays for naming one of four cues, beside a leaf of noise. The task holds the units."""

    num_actions = 4

    def sample_task(self, key):
        return ORDINARY

    def reset(self, task, key):
        cue_key, noise_key = jax.random.split(key)
        cue = jax.random.randint(cue_key, (), 0, 4)
        shown = task["offset"] + task["scale"] * jax.nn.one_hot(cue, 4)
        return cue, {"cue": shown, "noise": task["noise"] * jax.random.normal(noise_key, (1,))}

    def step(self, task, cue, action, key):
        return disco.Step(*self.reset(task, key), task["prize"] * (action == cue), True)


class Plain(disco.Rule):
    """A user's rule that normalises nothing."""

    def heads(self, num_actions):
        return {"value": disco.Head()}

    def targets(self, params, state, rollout, outputs):
        return rollout.reward - outputs.online["value"][:-1], state

    def loss(self, params, advantage, rollout, heads):
        log_pi = disco.policy_distribution(heads).log_prob(rollout.action)
        return (heads["value"] - rollout.reward) ** 2 - advantage * log_pi


@functools.cache
def lifetime(name, **network):
    """From a task to a lifetime of 2,560 steps."""
    stored = disco.load_rule(f"{__file__}:Plain" if name == "own" else name)
    changes = {"num_envs": 8, "rollout_length": 8, "network": {"torso": (32,), **network}}
    changes |= {} if name == "minidisco2" else {"learning_rate": 1e-2}
    agent = disco.Agent(Cues(), stored.rule, stored.agent.updated(changes))
    return jax.jit(lambda x: disco.train_lifetime(agent, stored.params, {}, x, KEY, 40, points=4))


@pytest.mark.parametrize("odd", ODD, ids=str)
@pytest.mark.parametrize("name", ["ppo", "minidisco2", "q_lambda", "own"])
def test_a_rule_learns_in_any_units(name, odd):
    task = ORDINARY | odd
    assert lifetime(name)(task).curve.returns[-1] / task["prize"] > 0.8  # At random, 0.25.


@pytest.mark.parametrize("odd", [{"scale": 1e-7}, {"offset": 1e4}, {"prize": 1e-14}], ids=str)
def test_running_statistics_serve_any_units_too(odd):
    task = ORDINARY | odd
    lived = lifetime("own", normalize_observations=True, normalize_rewards=True)(task)
    assert lived.curve.returns[-1] / task["prize"] > 0.8


def test_ordinary_units_train_the_agent_that_no_correction_would():
    task = {"offset": -0.5, "scale": 3.0, "noise": 0.1, "prize": 5.0}
    corrected = lifetime("own")(task).state.learner.params
    assert_close(
        corrected.vector, lifetime("own", correct_units=False)(task).state.learner.params.vector
    )


def batch_of(observation, reward=0.0):
    """From `observation` [T+1, B, ...]."""
    steps, count = jax.tree.leaves(observation)[0].shape[:2]
    batch = spell(*["." * (steps - 1)] * count)
    reward = np.broadcast_to(np.float32(reward), batch.valid.shape)
    return dataclasses.replace(batch, observation=observation, reward=reward)


def judged(*batches, rule="ppo", age=0.0, **settings):
    """An agent, and its learner once it has been shown these batches."""
    agent = disco.Agent(Cues(), disco.make_rule(rule), disco.AgentSettings.from_dict(settings))

    @jax.jit
    def show(batches):
        learner = agent.learner.init(KEY, jax.tree.map(lambda x: x[0], batches[0].observation))
        for batch in batches:
            learner = learner.calibrated(batch, age)
        return learner

    return agent, show(batches)


def read(*observations, at=-1, age=0.0):
    """[T+1, B, ...]: one of these as the network reads it, when it has been shown them all."""
    _, learner = judged(*map(batch_of, observations), age=age, network={"torso": ()})
    kept = units.of(learner.params)
    [x], _ = units.corrected(units.as_floats([observations[at]], kept), kept)
    return np.reshape(x, observations[at].shape)


def standard(x, axes=(0, 1)):
    centred = x - x.mean(axes, dtype=float)
    return centred / np.abs(centred).max(axes)


def test_each_feature_of_an_odd_array_is_centred_and_divided_by_its_spread():
    rng = np.random.default_rng(0)
    for _ in range(5):
        scale = 10.0 ** rng.uniform(-9, 9, size=6)
        x = (scale * (rng.normal(size=(4, 3, 6)) + rng.uniform(-100, 100, size=6))).astype("f4")
        assert_close(read(x), standard(x), 1e-4)


@pytest.mark.parametrize(("dtype", "offset"), [("uint8", 0), ("uint8", 200), ("int32", 10**9 + 37)])
def test_an_image_has_one_unit_for_each_channel(dtype, offset):
    x = (offset + np.random.default_rng(0).integers(2, size=(3, 2, 5, 5, 2))).astype(dtype)
    assert_close(read(x), standard(x, (0, 1, 2, 3)), 1e-4)


def test_a_screen_and_small_counts_pass_as_they_are():
    rng = np.random.default_rng(0)
    screen = rng.integers(80, 240, size=(3, 2, 6, 6, 3)).astype("uint8")
    assert_close(read(screen), screen / 255, 1e-7)
    counts = rng.integers(15, size=(9, 4, 3)).astype("int32")
    assert_identical(read(counts), counts.astype("f4"))


RAMP = np.linspace(-1, 1, 8, dtype="f4").reshape(4, 2, 1)
PENALISED = np.resize([-1e6, 1, 0], RAMP[1:].shape[:2])


def test_a_feature_is_judged_when_it_first_varies():
    before = np.concatenate([RAMP, 0 * RAMP], -1)
    after = np.concatenate([RAMP, 1e5 * RAMP], -1)
    assert_close(read(before, after), np.concatenate([RAMP, RAMP], -1))


def test_a_unit_only_widens_and_an_ordinary_feature_keeps_its_own():
    assert_close(read(1e3 * RAMP, 3e3 * RAMP), 3 * RAMP)
    assert_close(read(1e3 * RAMP, 1e5 * RAMP, 1e3 * RAMP, at=1), 4 * RAMP)
    assert_identical(read(RAMP, 1e-6 * RAMP, 500 * RAMP), 500 * RAMP)


def test_a_count_that_grows_is_corrected_only_while_there_is_time_to_learn_it_again():
    assert_close(read(RAMP, 500 + RAMP), RAMP, 1e-4)
    assert_identical(read(RAMP, 500 + RAMP, age=0.9), 500 + RAMP)


def test_the_zeros_of_an_earlier_checkpoint_never_correct_anything():
    batch = batch_of(1e6 * RAMP, reward=1e6)
    agent, learner = judged(batch)
    resumed = learner.joined(jax.tree.map(jnp.zeros_like, learner.params.beside)).calibrated(batch)
    unroll = jax.jit(lambda x: agent.network.unroll(x.params, *batch.network_inputs))
    assert_close(unroll(resumed), unroll(resumed.bare()))
    assert_identical(agent.as_seen_by_rule(batch, resumed.params, None).reward, batch.reward)


class Tokens(hk.Module):
    def __call__(self, observation):
        return hk.Embed(900, 2)(observation[:, 0].astype(int))


def test_a_torso_of_ones_own_reads_what_the_environment_gave():
    batch = batch_of(np.arange(100, 900, 100).reshape(4, 2, 1))
    agent, learner = judged(batch, network={"module": Tokens})
    unroll = jax.jit(lambda x: agent.network.unroll(x.params, *batch.network_inputs))
    assert_close(unroll(learner), unroll(learner.bare()))


@pytest.mark.parametrize(
    ("rewards", "settings", "seen"),
    [
        ([0, 0, 3e6], {}, 1),  # A sparse prize.
        ([1e-6, 3e-6], {}, 3),
        ([-1e-3], {}, -1e-3),  # A small cost, whose prize may be ordinary.
        ([-1e-3, 1], {}, 1),
        ([-1e-3, 1e-3], {}, 1),
        ([-1e-6], {}, -1),
        ([-1e-6, 1], {}, 4),
        ([-1, 500], {}, 500),
        ([-1, 1e6], {}, 1),
        ([1, -1e6, 1], {}, 1),  # A penalty for a forbidden move.
        ([PENALISED, 1], {}, 1),
        ([1], {"reward_scale": 1e3}, 1e3),
        ([1e6], {"reward_scale": 2e-6}, 2),
        ([1e6], {"reward_scale": 1e-3}, 1e3),
        ([500], {"reward_scale": 0.1}, 50),
        ([1e6], {"reward_scale": 0.1}, 0.1),
        ([1e6], {"reward_limit": 5e5}, 5e5),
        ([1e6], {"network": {"correct_units": False}}, 1e6),
    ],
    ids=str,
)
def test_the_last_reward_as_the_rule_sees_it(rewards, settings, seen):
    batches = [batch_of(RAMP, reward) for reward in rewards]
    agent, learner = judged(*batches, **settings)
    found = agent.as_seen_by_rule(batches[-1], learner.params, None).reward
    np.testing.assert_allclose(found, seen, rtol=1e-5)


@pytest.mark.parametrize("torso", [(4,), (300, 300)], ids=["packed", "by layer"])
def test_weight_decay_leaves_running_statistics_alone(torso):
    """An offset that they take out again then changes nothing."""
    network = {"torso": torso, "normalize_observations": True}
    changes = {"network": network, "optimizer": "sgd", "learning_rate": 0.1, "weight_decay": 0.1}
    settings = disco.AgentSettings.from_dict(changes | {"epochs": 2, "rollout_length": 4})
    agent = disco.Agent(Cues(), Plain(), settings)

    @jax.jit
    def logits_layer(offset):
        lived = disco.train_lifetime(agent, {}, {}, ORDINARY | {"offset": offset}, KEY, 3)
        return lived.state.learner.params.unpack()["head_logits"]

    assert_close(logits_layer(100.0), logits_layer(1000.0), 1e-3)


def test_novelty_is_the_same_in_any_units():
    x = np.random.default_rng(0).integers(2, size=(6, 5, 4)).astype("f4")
    error = jax.jit(lambda x: Novelty.untrained().measure(x, jnp.ones((6, 5), bool), 1e-3)[0])
    assert_close(error(1e-6 * x), error(x), 1e-3)
    assert_close(error(x + 1e4), error(x), 1e-2)


def test_the_outer_critic_of_a_discovery_gives_the_same_advantages_in_any_units():
    critic = Critic(CriticSettings(torso=(4,)))
    rng = np.random.default_rng(0)
    x = rng.normal(size=(5, 3, 2))
    reward = rng.normal(size=(4, 3))

    @jax.jit
    def advantage(batch):
        state, _ = critic.update(critic.init(KEY, batch.observation[0]), batch)
        return critic.update(state, batch)[1]

    huge = advantage(batch_of(1e6 * x, 1e6 * reward))
    assert_close(huge, advantage(batch_of(1e-6 * x, 1e-6 * reward)), 1e-3)
    assert np.std(huge) == pytest.approx(1, abs=0.1)


@pytest.mark.slow
def test_a_discovery_takes_the_same_step_in_any_units():
    def gradient_norm(**odd):
        class Odd(Cues):
            def sample_task(self, key):
                return jax.tree.map(jnp.float32, ORDINARY | odd)

        sizes = {"prediction_size": 2, "embedding_size": 2, "trajectory_size": 4}
        rule = disco.make_rule("lpg", sizes | {"policy_deviation": 0.3})
        agent = disco.AgentSettings.from_dict({"network": {"torso": (8,)}, "rollout_length": 4})
        inner = {"rollouts": 2, "validation_length": 4, "critic": {"torso": (4,)}}
        outer = {"population": {"size": 1}, "meta_gradient": inner}
        discovery = disco.Discovery(
            rule, {"a": Odd()}, agent, disco.DiscoverySettings.from_dict(outer)
        )
        return discovery.step(discovery.init(KEY, rule.init_params(KEY)))[1]["gradient_norm"]

    expected = gradient_norm(offset=30.0, prize=1e-6)
    assert expected > 0
    assert gradient_norm(offset=1e3, prize=1e6) == pytest.approx(expected, rel=1e-2)


class HostCues(gymnasium.Env):
    """As `Cues`, with 1,000 added and a prize of a million."""

    observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (4,))
    action_space = gymnasium.spaces.Discrete(4)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue = self.np_random.integers(4)
        return 1000 + np.eye(4, dtype="f4")[self.cue], {}

    def step(self, action):
        reward = 1e6 * (action == self.cue)
        return self.reset()[0], reward, True, False, {}


def test_a_host_environment_is_scored_raw_and_its_saved_agent_plays_as_well(tmp_path):
    flags = ["--rule=actor_critic", f"--env={__file__}:HostCues", "--steps=6000", "--seeds=1"]
    flags += ["--config.agent.rollout_length=8", f"--save_agents={tmp_path / 'agents'}"]
    assert main(["evaluate", *flags, f"--workdir={tmp_path / 'run'}"]) == 0
    [record] = read_results(tmp_path / "run")
    assert 0.9e6 < record["score"] <= 1.0001e6
    [agent] = map(disco.load_agent, tmp_path.glob("agents/*.npz"))
    logits, _ = agent.policy(1000 + jnp.eye(4), jnp.ones(4, bool), None)
    assert np.diag(jax.nn.softmax(logits)).min() > 0.8
