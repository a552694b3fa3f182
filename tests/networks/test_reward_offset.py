"""A constant is taken out of the rewards only while no policy is seen to change its total."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from builders import KEY, assert_close, spell

import disco
from disco._src.core.packing import unpacked
from disco._src.envs.wrappers import Wrapper
from disco._src.networks import normalization

TOGETHER, ALONE, NEVER = ("...T...T",) * 2, ("...T....", "......T."), ("..C_....", ".....C_.")
REWARDS = np.array([[0, 0, 0, -1, 0, 0, 0, 1], [0, 0, 0, -1, 0, 0, 0, -1]], np.float32).T


def as_seen(*rollouts, normalized=False):
    """The last rollout's rewards. Each rollout is its trajectories' letters and its rewards."""
    statistics = {"reward_offset": jnp.zeros((3, 2))}
    statistics |= {"reward": jnp.zeros(3)} if normalized else {}
    for letters, reward in rollouts:
        batch = dataclasses.replace(spell(*letters), reward=reward[:, : len(letters)])
        statistics = normalization.after({"statistics": statistics}, batch)
    return normalization.reward(batch.reward, statistics)


@pytest.mark.parametrize("letters", [TOGETHER, NEVER, ("...T_...",) * 2])
@pytest.mark.parametrize("offset", [0, 10, -10, 1e5])
def test_with_one_length_or_no_termination_the_offset_is_gone(letters, offset):
    assert_close(as_seen((letters, REWARDS + offset), (letters, offset - REWARDS)), -REWARDS, 1e-6)


@pytest.mark.parametrize(
    "lives", [[ALONE], [TOGETHER, ALONE], [ALONE, TOGETHER, NEVER], [TOGETHER[:1]]]
)
def test_once_a_copy_has_terminated_alone_the_pay_for_each_step_stays(lives):
    seen = as_seen(*((letters, REWARDS + 10) for letters in lives))
    np.testing.assert_array_equal(seen, REWARDS[:, : len(lives[0])] + 10)


def test_an_offset_within_three_deviations_stays_and_a_far_one_stays_gone():
    near, far = (x * REWARDS.std() for x in (2.9, 3.1))
    assert_close(as_seen((TOGETHER, REWARDS + near)), REWARDS + near, 1e-6)
    later = as_seen((TOGETHER, REWARDS + far), (TOGETHER, 50 * REWARDS + far))
    assert_close(later, 50 * REWARDS, 1e-6)


def test_rewards_are_normalised_without_their_offset():
    seen = as_seen((TOGETHER, REWARDS + 10), normalized=True)
    assert_close(seen, REWARDS / np.sqrt(np.mean(REWARDS**2)), 1e-5)


class Paid(Wrapper):
    """Catch, whose task is added to each reward."""

    def step(self, task, state, action, key):
        step = super().step(None, state, action, key)
        return dataclasses.replace(step, reward=step.reward + task)


def test_minidisco3_learns_the_same_whatever_is_added_to_the_rewards_of_catch():
    rule = disco.load_rule("minidisco3").updated({}, {"updates_per_rollout": 2})
    agent = disco.Agent(Paid(disco.make_env("catch")), rule.rule, rule.agent)

    @jax.jit
    def learned(offset):
        life = disco.train_lifetime(agent, rule.params, {}, offset, KEY, rollouts=3)
        layers = unpacked(life.state.learner.params)
        return {name: x for name, x in layers.items() if name not in ("statistics", "units")}

    plain = learned(0.0)
    for offset in (10.0, -1000.0):
        assert_close(learned(offset), plain, 1e-6)
