"""The collector keeps the rollout format at every kind of episode boundary."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from builders import KEY, play, spell
from games import Counter, Scripted

from disco import make_env
from disco._src.agents import rollout
from disco._src.envs.wrappers import TerminalTimeLimit

FLAGS = ("first", "terminated", "truncated", "valid")


def assert_boundaries(batch, pattern):
    for flag in FLAGS:
        np.testing.assert_array_equal(getattr(batch, flag), getattr(spell(pattern), flag), flag)


def action_is_step_number(observation, first, memory):
    return 100 * jax.nn.one_hot(observation[:, 0].astype(int) % 3, 3), memory


def test_termination_costs_no_step():
    _, batch, _ = play(Counter(terminate_at=3), 7)
    assert batch.observation[:, 0, 0].tolist() == [0, 1, 2, 0, 1, 2, 0, 1]
    assert_boundaries(batch, "..T..T.")


def test_truncation_keeps_the_final_observation_and_then_a_filler():
    _, batch, _ = play(Counter(truncate_at=3), 6)
    assert batch.observation[:, 0, 0].tolist() == [0, 1, 2, 3, 0, 1, 2]
    assert batch.reward[:, 0].tolist() == [1, 1, 1, 0, 1, 1]
    assert_boundaries(batch, "..C_..")


def test_a_filler_never_ends_an_episode():
    # Stepping on from the final observation would reach this game's terminal state.
    assert_boundaries(play(Counter(truncate_at=2, terminate_at=3), 6)[1], ".C_.C_")


def test_termination_wins_when_both_flags_are_raised():
    assert_boundaries(play(Counter(terminate_at=2, truncate_at=2), 4)[1], ".T.T")


def test_a_time_limit_can_be_made_terminal():
    assert_boundaries(play(TerminalTimeLimit(Counter(truncate_at=2)), 4)[1], ".T.T")


def test_every_step_of_a_bandit_is_valid():
    assert_boundaries(play(Counter(terminate_at=1), 4)[1], "TTTT")


def test_the_reward_follows_its_action():
    _, batch, _ = play(Counter(terminate_at=3, reward=0.0, bonus=10.0), 20, num_envs=4)
    assert len(np.unique(batch.action)) == 3
    np.testing.assert_array_equal(batch.reward, 10 * batch.action)


def test_a_truncation_on_the_last_step_leaves_its_filler_to_the_next_rollout():
    env = Counter(truncate_at=3)
    actor, early, _ = play(env, 3)
    _, late, _ = play(env, 3, actor=actor)
    assert early.observation[-1, 0, 0] == late.observation[0, 0, 0] == 3
    assert_boundaries(early, "..C")
    assert_boundaries(late, "_..")


@pytest.mark.parametrize("ending", [{"terminate_at": 4}, {"truncate_at": 4}, {"truncate_at": 3}])
def test_two_rollouts_hold_the_transitions_of_one_of_twice_the_length(ending):
    env, policy = Counter(bonus=1.0, **ending), action_is_step_number
    actor, early, _ = play(env, 4, policy=policy)
    _, late, _ = play(env, 4, policy=policy, actor=actor)
    _, whole, _ = play(env, 8, policy=policy)
    for a, b, both in zip(*map(jax.tree.leaves, (early, late, whole)), strict=True):
        np.testing.assert_array_equal(np.concatenate([a[:4], b]), both)


def test_a_masked_action_is_never_taken():
    def favours_the_illegal(observation, first, memory):
        return jnp.tile(jnp.array([0.0, 50.0, 0.0]), (len(first), 1)), memory

    _, batch, _ = play(Counter(legal=[1, 0, 1]), 50, num_envs=8, policy=favours_the_illegal)
    assert set(np.unique(batch.action)) == {0, 2}
    assert not jax.nn.softmax(batch.behaviour_logits)[..., 1].any()
    assert batch.action_mask.shape == (51, 8, 3)


def test_actions_are_drawn_from_the_policy():
    def policy(observation, first, memory):
        return jnp.tile(jnp.log(jnp.array([0.1, 0.2, 0.7])), (len(first), 1)), memory

    _, batch, _ = play(Counter(), 100, num_envs=100, policy=policy)
    shares = np.bincount(np.ravel(batch.action)) / batch.action.size
    np.testing.assert_allclose(shares, [0.1, 0.2, 0.7], atol=0.02)


def test_episodes_and_environments_do_not_share_random_numbers():
    _, batch, _ = play(make_env("catch/2x50"), 8, num_envs=8)
    columns = np.array(batch.observation[:, :, 0]).argmax(axis=-1)  # [T+1, B]
    assert min(len(set(line)) for line in [*columns, *columns.T]) >= 5


def test_a_return_spans_rollouts():
    env = Counter(terminate_at=3)
    actor, _, early = play(env, 2)
    _, _, late = play(env, 2, actor=actor)
    assert early.number == 0
    assert (late.total_return, late.number) == (3, 1)


def test_each_episode_counts_once_whichever_step_it_ends_on():
    env = Scripted()
    state = {"left": jnp.array([1, 1, 1, 2]), "pay": jnp.array([0.0, 0.0, 0.0, 4.0])}
    actor = rollout.start(env, None, 4, KEY)._replace(env_state=state)
    _, _, episodes = play(env, 3, actor=actor)
    assert episodes.total_return / episodes.number == 2
