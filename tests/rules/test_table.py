"""The controller's table: its rows, its entries against plain recursions, and when it is silent."""

import dataclasses
import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from builders import assert_close, spell

from disco._src.rules.controller import rows
from disco._src.rules.controller.table import MAX_ACTIONS, Table

place = jax.jit(rows.place)
DEPTH = 4
PATHS = list(itertools.product((0, 1), repeat=DEPTH))


def tree(paths, rewards, ending="T"):
    """One episode down a binary tree for each path. `rewards` [31] are for reaching each node."""
    action = np.array(paths, np.int32).T
    nodes = np.stack(
        [*itertools.accumulate(action, lambda n, a: 2 * n + 1 + a, initial=0 * action[0])]
    )
    batch = spell(*["." * (DEPTH - 1) + ending] * len(paths))
    reward = np.asarray(rewards, np.float32)[nodes[1:]]
    if ending == "T":
        nodes[-1] = 0
    return dataclasses.replace(batch, observation=np.eye(31)[nodes], action=action, reward=reward)


@functools.partial(jax.jit, static_argnames="times")
def advised(batch, need=1.0, times=60, table=None):
    """The last advice and the table, after seeing `batch` so many times."""

    def again(table, _):
        advice, table = table.advise(batch, 2, need)
        return table, advice

    table, advice = jax.lax.scan(again, table or Table.empty(), length=times)
    return jax.tree.map(lambda x: x[-1], advice), table


def entries(table, nodes):
    """[N, 2 actions, 2]"""
    row, _ = place(table.tags, np.eye(31)[np.array(nodes)][None])
    return np.asarray(table.entries)[row[0], :2]


@pytest.mark.parametrize("kind", ["one_hot", "integers", "reals", "tree"])
def test_observations_share_a_row_only_if_they_are_equal(kind):
    rng = np.random.default_rng(0)
    grid = np.stack(np.divmod(np.arange(900), 30), -1)
    distinct = {
        "one_hot": np.eye(900, dtype=np.float32).reshape(900, 30, 30),
        "integers": grid,
        "reals": rng.normal(size=(900, 1)),
        "tree": {"row": grid[:, 0].astype(np.uint8), "column": np.eye(30, dtype=bool)[grid[:, 1]]},
    }[kind]
    which = rng.integers(900, size=(40, 50))
    observation, tags = jax.tree.map(lambda x: x[which], distinct), rows.no_tags()
    for _ in range(4):  # Some lose their row to another at first.
        row, tags = place(tags, observation)
    assert (row < rows.ROWS).all()
    pairs = {*zip(which.ravel(), np.ravel(row), strict=True)}
    assert len(pairs) == len({*which.ravel()}) == len({*np.ravel(row)}) == (tags > 0).sum()


def test_a_full_table_keeps_its_rows_and_takes_no_more():
    rng, tags = np.random.default_rng(0), rows.no_tags()
    early = rng.normal(size=(1, 20_000, 2))
    before, tags = place(tags, early)
    for _ in range(8):
        _, tags = place(tags, rng.normal(size=early.shape))
    assert (tags > 0).all()
    after, _ = place(tags, early)
    np.testing.assert_array_equal(after, before)
    assert (place(tags, rng.normal(size=early.shape))[0] == rows.ROWS).all()


@pytest.mark.parametrize("seed", range(3))
def test_values_are_those_of_backward_induction_and_the_advice_follows_them(seed):
    rewards = np.random.default_rng(seed).normal(size=31)

    def value(node):
        """Of moving to it."""
        return rewards[node] + (
            node < 15 and 0.9998 * max(value(2 * node + 1), value(2 * node + 2))
        )

    expected = np.array([value(node) for node in range(1, 31)]).reshape(15, 2)
    table = None
    for _ in range(12):  # One path at a time, as two that share a step write one entry.
        for path in PATHS:
            _, table = advised(tree([path], rewards), times=2, table=table)
    assert_close(entries(table, range(15))[..., 1], expected, 1e-3)
    advice, _ = advised(tree(PATHS, rewards), need=0.0, times=1, table=table)
    assert advice.exact[0, 0].argmax() == expected[0].argmax()
    assert advice.exact[0, 0].max() == 0 > advice.exact[0, 0].min() >= -1


def test_the_promise_is_discounted_by_the_steps_to_the_one_untried_action():
    advice, table = advised(tree(PATHS[:-1], np.zeros(31)), times=40)
    assert entries(table, [14])[0, 1, 0] == 1
    for _ in range(30):
        for path in PATHS[:-1]:
            advice, table = advised(
                tree([path], np.zeros(31)), times=1, table=table._replace(idle=0.0)
            )
    promise = entries(table, [0, 2, 6, 14])[..., 0]
    assert_close(promise[:, 1], 0.96 ** np.arange(3, -1, -1), 1e-2)
    assert_close(promise[:, 0], np.zeros(4), 1e-2)
    trust = (3 / 4) ** 2  # In the last of this path's four observations, one action is untried.
    assert_close(advice.frontier[:, 0], np.tile([-trust, 0], (4, 1)), 1e-2)


def test_the_frontier_is_silent_once_all_is_tried_or_nothing_new_comes_or_there_is_no_need():
    some = tree(PATHS[:8], np.zeros(31))
    idle, known = 59, 8  # Nothing was new after the first of 60 batches.
    expected = -((3 / 4) ** 2) * np.exp(-((idle / (100 + known)) ** 2))
    assert advised(some)[0].frontier.min() == pytest.approx(expected, rel=1e-2)
    assert abs(advised(tree(PATHS, np.zeros(31)))[0].frontier).max() < 1e-3
    assert abs(advised(some, times=400)[0].frontier).max() < 1e-3
    assert not advised(some, need=0.0)[0].frontier.any()


def test_an_illegal_action_is_no_frontier():
    legal = np.ones((DEPTH + 1, 8, 2), bool)
    legal[[0, -1], :, 1] = False
    _, table = advised(dataclasses.replace(tree(PATHS[:8], np.zeros(31)), action_mask=legal))
    assert entries(table, [0, 1, 3, 4])[1:, :, 0].max() < 1e-3


def test_values_advise_only_where_they_are_certain_sums():
    rewards = np.zeros(31)
    rewards[[1, 30]] = 1.0, 1.2  # At once, or more at the end of the other branch.
    advice, table = advised(tree(PATHS[::15], rewards), need=0.0)
    assert advice.exact[0, 0, 0] < advice.exact[0, 0, 1] == 0
    sure = advised(
        tree(PATHS, rewards), need=0.0, times=1, table=advised(tree(PATHS, rewards), table=table)[1]
    )
    assert sure[0].exact.min() < -0.9
    assert not advised(tree(PATHS, rewards, "C"), need=0.0)[0].exact.any()
    rng = np.random.default_rng(0)
    for _ in range(60):
        noisy = tree(PATHS, rewards + rng.normal(size=31))
        advice, table = advised(noisy, need=0.0, times=1, table=table)
    assert abs(advice.exact).mean() < 0.1


def test_the_rewards_unit_changes_no_advice():
    rewards = np.random.default_rng(0).normal(size=31)
    plain, scaled = (advised(tree(PATHS, x * rewards), need=0.0)[0] for x in (1, 1024))
    assert plain.exact.min() < -0.5
    assert_close(plain, scaled, 1e-5)


def test_observations_that_never_recur_get_no_advice_however_often_they_are_replayed():
    batch = tree(PATHS, np.arange(31))
    observation = np.random.default_rng(0).normal(size=batch.observation.shape)
    advice, _ = advised(dataclasses.replace(batch, observation=observation))
    assert not advice.frontier.any() and not advice.exact.any()


def test_too_many_actions_get_no_advice():
    advice, table = Table.empty().advise(tree(PATHS, np.arange(31)), MAX_ACTIONS + 1, jnp.ones(()))
    assert advice == (0, 0) and not table.tags.any()


def test_values_are_silent_for_good_once_episodes_have_gone_in_circles():
    batch = tree(PATHS, np.random.default_rng(0).normal(size=31))
    advice, table = advised(batch, need=0.0)
    assert advice.exact.min() < -0.5
    circling = batch.observation.copy()
    circling[2] = circling[0]
    _, table = advised(dataclasses.replace(batch, observation=circling), need=0.0, table=table)
    assert abs(advised(batch, need=0.0, times=400, table=table)[0].exact).max() < 1e-6


def test_an_observation_that_recurs_in_the_next_episode_is_no_circle():
    batch = spell(*[".T.T"] * 2, reward=[0, 1, 0, 1])
    observation = np.broadcast_to(np.eye(2)[[0, 1, 0, 1, 0]][:, None], (5, 2, 2))
    action = np.array([[0, 1]] * 4, np.int32)
    batch = dataclasses.replace(
        batch, observation=observation, action=action, reward=batch.reward * action
    )
    assert (advised(batch, need=0.0, times=200)[0].exact[1, :, 0] < -0.9).all()
