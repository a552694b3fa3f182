"""Replay stores whole trajectories, forgets the oldest, and mixes in the fresh ones."""

import dataclasses

import jax
import numpy as np
import pytest
from builders import KEY, spell

from disco._src.agents.replay import Replay


def numbered(first_number, count):
    """Trajectories whose every field tells their number."""
    numbers = np.arange(first_number, first_number + count, dtype=np.float32)
    return dataclasses.replace(
        spell(*["..."] * count),
        observation={"x": np.arange(4)[:, None] / 10 + numbers},
        reward=np.tile(numbers, (3, 1)),
        memory=numbers[:, None],
    )


def filled(capacity, rollouts, count):
    replay = Replay.empty(numbered(0, count), capacity)
    for index in range(rollouts):
        replay = replay.add(numbered(1 + index * count, count))
    return replay


def draw(replay, *sizes, key=KEY):
    return replay.sample(key, *sizes).reward[0].astype(int).tolist()


def test_a_trajectory_comes_back_whole():
    batch = filled(8, 2, 3).sample(KEY, 20, 0, 3)
    numbers = batch.memory[:, 0]
    np.testing.assert_array_equal(batch.reward, np.tile(numbers, (3, 1)))
    np.testing.assert_allclose(batch.observation["x"], np.arange(4)[:, None] / 10 + numbers, 1e-6)


@pytest.mark.parametrize(
    ("capacity", "rollouts", "kept"),
    [(8, 1, range(1, 4)), (8, 5, range(8, 16)), (9, 5, range(7, 16))],
)
def test_draws_are_uniform_over_the_newest_and_never_blank(capacity, rollouts, kept):
    numbers, counts = np.unique(draw(filled(capacity, rollouts, 3), 4000, 0, 3), return_counts=True)
    assert numbers.tolist() == list(kept)
    np.testing.assert_allclose(counts / 4000, 1 / len(kept), atol=0.03)


def test_the_fresh_share_is_different_trajectories_of_the_latest_rollout():
    replay = filled(8, 3, 3)  # The latest rollout wraps round the end of the buffer.
    assert sorted(draw(replay, 6, 3, 3)[:3]) == [7, 8, 9]
    pairs = {frozenset(draw(replay, 6, 2, 3, key=key)[:2]) for key in jax.random.split(KEY, 20)}
    assert pairs == {frozenset(pair) for pair in [(7, 8), (7, 9), (8, 9)]}
