"""Groups of whole episodes, and GRPO."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from builders import KEY, SMALL_DISCO, assert_close, random_outputs, spell, uniform_policy
from hypothesis import given, settings
from hypothesis import strategies as st

import disco
from disco._src.maths.groups import with_groups


class Countdown(disco.Environment):
    """Starts at a random number, and pays it at each step. Action 1 ends the episode."""

    num_actions = 2

    def reset(self, task, key):
        start = jax.random.uniform(key)
        return (start, 0), jnp.array([start, 0])

    def step(self, task, state, action, key):
        start, time = state[0], state[1] + 1
        return disco.Step((start, time), jnp.array([start, time]), start, action == 1, time == 3)


@pytest.mark.parametrize("length", [2, 5])
def test_each_trajectory_is_one_whole_episode_and_a_group_shares_its_start(length):
    env = Countdown()
    collect = jax.jit(
        lambda: disco.collect_groups(
            env, None, uniform_policy(env), KEY, length=length, num_groups=6
        )
    )
    groups = jax.device_get(collect())
    starts = groups.observation[0, :, 0].reshape(6, 8)
    assert (starts == starts[:, :1]).all()
    assert len(set(starts[:, 0])) == 6
    for column, start in enumerate(starts.ravel()):
        actions = groups.action[: min(length, 3), column].tolist()
        steps = actions.index(1) + 1 if 1 in actions else len(actions)
        time, stopped = np.arange(length), 1 in actions
        assert groups.valid[:, column].tolist() == (time < steps).tolist()
        assert groups.terminated[:, column].tolist() == (stopped & (time == steps - 1)).tolist()
        assert (
            groups.truncated[:, column].tolist() == ((not stopped) & (time == steps - 1)).tolist()
        )
        assert groups.first[:, column].tolist() == [True] + [False] * length
        assert groups.observation[:, column, 1].tolist() == [
            min(t, steps) for t in range(length + 1)
        ]
        assert_close(groups.reward[:, column], start * (time < steps))
    returns = groups.reward.sum(axis=0).reshape(6, 8)
    assert_close(groups.extras.margin, (returns - returns.mean(axis=1, keepdims=True)).ravel())


def test_rewards_1_0_0_1_give_advantages_1_minus_1_minus_1_1():
    batch = one_step_group([1, 0, 0, 1])
    assert targets_of(batch).advantage.tolist() == [[1, -1, -1, 1]]
    assert targets_of(batch, variant="dr_grpo").advantage.tolist() == [[0.5, -0.5, -0.5, 0.5]]
    others = targets_of(batch, variant="leave_one_out").advantage
    assert_close(others, np.array([[1 - 1 / 3, -2 / 3, -2 / 3, 1 - 1 / 3]]))


@settings(max_examples=25)
@given(st.floats(-1e6, 1e6, width=32))
def test_equal_rewards_give_no_advantage(reward):
    found = one_step_group([reward] * 7).extras
    assert found.advantage.tolist() == found.margin.tolist() == [0] * 7


@pytest.mark.parametrize(
    ("first", "second", "advantage"),
    [
        ([0.1, 0.6], [0.7], 0),
        ([0.1, 0.6, -0.7], [0], 0),
        ([0.1] * 1000, [100], 0),
        ([1.000001], [1], 1),
        ([2e-12], [1e-12], 1),
        ([1e6 + 1], [1e6], 1),
        ([0.1] * 1000 + [0.001], [100], 1),
        ([np.inf], [1], np.nan),
        ([np.nan], [1], np.nan),
    ],
)
def test_rounding_gives_no_advantage_and_a_small_real_difference_does(first, second, advantage):
    reward = np.zeros((1001, 4), np.float32)
    reward[: len(first), 0], reward[: len(second), 1] = first, second
    reward[0, 2:] = 1e9, 0  # Another group's scale must not matter.
    batch = dataclasses.replace(spell(*["." * 1000 + "T"] * 4), reward=reward)
    found = jax.jit(with_groups)(batch, np.array([0, 0, 1, 1])).extras.advantage
    np.testing.assert_allclose(found, [advantage, -advantage, 1, -1], rtol=1e-6)


def one_step_group(rewards):
    batch = dataclasses.replace(spell(*"T" * len(rewards)), reward=np.float32([rewards]))
    return with_groups(batch, np.zeros(len(rewards), int))


def targets_of(batch, **settings):
    rule = disco.make_rule("grpo", settings)
    outputs = random_outputs(rule, batch, np.random.default_rng(0))
    return rule.targets({}, None, batch, outputs)[0]


def mean_loss(batch, probability, reference=None, **settings):
    """Each episode took action 0 at a probability of 0.5, which is now `probability` [B]."""

    def logits(p, rows):
        return np.log(np.broadcast_to(np.stack([p, 1 - p], -1), (rows, len(p), 2)))

    rule, length = disco.make_rule("grpo", {"entropy_cost": 0} | settings), len(batch.action)
    target = None if reference is None else {"logits": logits(np.array(reference), length + 1)}
    targets, _ = rule.targets({}, None, batch, disco.Outputs({}, target))
    loss = rule.loss({}, targets, batch, {"logits": logits(np.array(probability), length)})
    return np.sum(loss * batch.valid) / batch.valid.sum()


def test_the_ratio_is_clipped_only_where_that_is_the_worse_case():
    batch = one_step_group([1, 0, 0, 1])
    ratios = np.array([1.5, 1.5, 0.5, 0.5])
    assert_close(mean_loss(batch, ratios / 2), -(1.2 - 1.5 - 0.8 + 0.5) / 4)


def test_grpo_weighs_episodes_alike_and_dr_grpo_steps():
    batch = spell("T___", "..T_")
    batch = dataclasses.replace(batch, reward=np.float32(batch.terminated * [1, 0]))
    batch, now = with_groups(batch, np.zeros(2, int)), [0.55, 0.45]  # Ratios of 1.1 and 0.9.
    assert_close(mean_loss(batch, now), -(1.1 - 0.9) / 2)
    assert_close(mean_loss(batch, now, variant="dr_grpo"), -0.5 * (1.1 - 3 * 0.9) / (2 * 4))


def test_the_kl_is_from_the_reference():
    loss = mean_loss(one_step_group([1, 1]), [0.5, 0.5], reference=[0.2, 0.2], kl_cost=0.1)
    assert_close(loss, 0.1 * (0.5 * np.log(0.5 / 0.2) + 0.5 * np.log(0.5 / 0.8)))


def test_the_forward_kl_is_to_the_policy():
    settings = {"kl_cost": 0.1, "forward_kl": True}
    loss = mean_loss(one_step_group([1, 1]), [0.5, 0.5], reference=[0.2, 0.2], **settings)
    assert_close(loss, 0.1 * (0.2 * np.log(0.2 / 0.5) + 0.8 * np.log(0.8 / 0.5)))


def test_the_reference_stays_the_first_policy():
    sizes = disco.AgentSettings(group_size=4, num_envs=8, rollout_length=3, network={"torso": ()})
    agent = disco.Agent(Countdown(), disco.make_rule("grpo", {"kl_cost": 0.1}), sizes)
    born, step = jax.jit(agent.init)(None, KEY), jax.jit(agent.step)
    later, experience = step({}, None, step({}, None, born, KEY)[0], KEY)
    assert (later.learner.target_params.vector == born.learner.params.vector).all()
    assert (later.learner.params.vector != born.learner.params.vector).any()
    assert experience.episodes.number == 8


@pytest.mark.slow
def test_a_discovered_rule_reads_the_advantage_only_if_asked():
    batch = one_step_group([1, 0, 0, 1])
    flipped = dataclasses.replace(batch, extras=one_step_group([0, 1, 1, 0]).extras)
    for asked in (False, True):
        rule = disco.make_rule("disco", SMALL_DISCO | {"group_advantage": asked})
        outputs, params = (
            random_outputs(rule, batch, np.random.default_rng(0)),
            jax.jit(rule.init_params)(KEY),
        )
        targets = jax.jit(rule.targets)
        one, other = (targets(params, rule.init_state(), x, outputs)[0] for x in (batch, flipped))
        assert (one.policy != other.policy).any() == asked


@pytest.mark.parametrize(
    ("env", "changes", "message"),
    [
        ("catch", {}, "GRPO learns from groups: set agent.group_size"),
        ("catch", {"group_size": 5}, "num_envs is 16, which groups of 5 do not fill"),
        ("gymnasium/FrozenLake-v1", {"group_size": 4}, "need a jittable environment"),
    ],
)
def test_groups_that_cannot_be_had_are_refused(env, changes, message):
    with pytest.raises(disco.InputError, match=message):
        disco.Agent(
            disco.make_env(env), disco.make_rule("grpo"), disco.AgentSettings.from_dict(changes)
        )
