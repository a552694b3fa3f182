"""Epochs and minibatches: every step is used, and stays with its own targets."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.stats
from builders import KEY, RULES, assert_close, spell, taken_heads
from games import Counter

from disco import Agent, AgentSettings, InputError, Outputs, make_rule
from disco._src.agents import minibatches
from disco._src.core import packing
from disco._src.maths.statistics import masked_mean

NUMBERS = 10 * np.arange(4)[:, None] + np.arange(5)  # [T+1, B]: the time, then the column.


def numbered(recurrent):
    fields = {"observation": NUMBERS, "reward": NUMBERS[:-1], "extras": {"group": np.arange(5)}}
    memory = np.arange(5)[:, None] if recurrent else None
    return dataclasses.replace(spell(*["..."] * 5), memory=memory, **fields)


@pytest.mark.parametrize(("recurrent", "count", "size"), [(False, 15, 7), (True, 5, 2)])
def test_an_epoch_repeats_nothing_and_each_is_shuffled_anew(recurrent, count, size):
    order = np.array(minibatches.shuffle(KEY, numbered(recurrent), epochs=6, minibatches=2))
    assert order.shape == (12, size)
    assert {len(set(epoch)) for epoch in order.reshape(6, -1)} == {2 * size}
    assert set(order.ravel()) == set(range(count))


def test_single_steps_bring_their_targets_and_what_follows_them():
    targets = {"own": -NUMBERS[:-1], "long": -NUMBERS, "scalar": 7.0}
    part, taken = minibatches.take(numbered(False), targets, np.array([13, 1]))
    assert part.observation.tolist() == (-taken["long"]).tolist() == [[23, 1], [33, 11]]
    assert part.reward.tolist() == (-taken["own"]).tolist() == [[23, 1]]
    assert (part.extras["group"].tolist(), taken["scalar"]) == ([3, 1], 7.0)


def test_a_recurrent_agent_keeps_whole_trajectories_with_their_memory():
    part, taken = minibatches.take(numbered(True), -NUMBERS[:-1], np.array([4, 0]))
    assert part.observation.tolist() == NUMBERS[:, [4, 0]].tolist()
    assert (-taken).tolist() == part.reward.tolist() == NUMBERS[:-1, [4, 0]].tolist()
    assert part.memory.tolist() == [[4], [0]]


def test_a_target_that_cannot_be_split_is_explained():
    with pytest.raises(InputError, match=r"\[T, B\] = \[3, 5\], and one has shape \[5\]"):
        minibatches.take(numbered(False), np.zeros(5), np.array([0]))


@pytest.mark.parametrize("name", ["ppo", "disco"])
def test_an_update_is_plain_descent_on_each_minibatch_with_the_first_targets(name):
    changes = {"network": {"torso": 4}, "optimizer": "sgd", "learning_rate": 0.3, "max_update": 1e9}
    changes |= {"num_envs": 3, "rollout_length": 4, "epochs": 2, "minibatches": 2}
    rule = RULES[name]
    agent = Agent(Counter(truncate_at=2, bonus=1.0), rule, AgentSettings().updated(changes))

    @jax.jit
    def both_ways():
        rule_params, before = rule.init_params(KEY), agent.init(None, KEY)
        after, (batch, _, updates) = agent.step(rule_params, None, before, KEY)

        def unroll(params):
            return agent.network.unroll(params, batch.observation, batch.first, None)

        heads = unroll(before.learner.params)
        targets, _ = rule.targets(rule_params, rule.init_state(), batch, Outputs(heads, heads))

        def loss(params, chosen):
            inside = jax.nn.one_hot(chosen, 12).any(axis=0).reshape(4, 3)
            steps = rule.loss(rule_params, targets, batch, taken_heads(rule, batch, unroll(params)))
            return masked_mean(steps, batch.valid & inside)

        def descend(params, chosen):
            return jax.tree.map(lambda p, g: p - 0.3 * g, params, jax.grad(loss)(params, chosen)), 0

        expected, _ = jax.lax.scan(descend, before.learner.params, updates.order[0])
        return after.learner.params.vector, expected.vector

    assert_close(*both_ways())


@pytest.mark.parametrize("length", [2**14, 20_011])
def test_every_epoch_is_another_order_of_all_steps(length):
    orders = np.asarray(minibatches.shuffle(KEY, spell("." * length), 2, 1))
    assert (np.sort(orders) == np.arange(length)).all()
    assert np.abs(np.corrcoef([*orders, np.arange(length)]) - np.eye(3)).max() < 0.05


def test_every_order_of_four_steps_is_as_likely():
    orders = np.asarray(minibatches.shuffle(KEY, spell("...."), 24_000, 1))
    counts = np.unique(orders, axis=0, return_counts=True)[1]
    assert len(counts) == 24
    assert scipy.stats.chisquare(counts).pvalue > 0.001


def test_a_minibatch_mixes_times_and_environments_as_a_draw_without_replacement_does():
    chosen = np.asarray(minibatches.shuffle(KEY, spell(*["." * 64] * 16), 500, 8))  # [4000, 128]
    for sixteenth in (chosen % 16, chosen // 64):
        drawn = (sixteenth[..., None] == np.arange(16)).sum(axis=1)
        assert drawn.var() == pytest.approx(scipy.stats.hypergeom(1024, 64, 128).var(), rel=0.05)


def test_a_large_network_learns_unpacked_as_it_would_packed(monkeypatch):
    changes = {"network": {"torso": (4,)}, "num_envs": 2, "rollout_length": 4, "minibatches": 2}
    settings = AgentSettings().updated(changes | {"max_gradient_norm": 0.1, "weight_decay": 0.1})
    agent = Agent(Counter(), make_rule("ppo"), settings)
    before = jax.jit(agent.init)(None, KEY)

    def learner():
        return jax.jit(lambda state: agent.step({}, None, state, KEY)[0].learner)(before)

    packed = learner()
    monkeypatch.setattr("disco._src.core.packing.LARGE", 2)
    assert not np.allclose(packed.params.vector, before.learner.params.vector)
    assert_close(learner(), packed)


@pytest.mark.parametrize(("dtype", "seen"), [("float32", dict), ("bfloat16", packing.Packed)])
def test_a_large_vector_stays_packed_if_unpacking_would_round_it(dtype, seen):
    packed = packing.pack({"a": np.zeros(packing.LARGE, "float32"), "b": jnp.zeros(1, dtype)})
    packed, given = jax.tree.map(lambda x: x + 1.001, packed), []
    after = packing.unpacking_large(lambda x: given.append(type(x)) or x, packed)
    assert given == [seen]
    np.testing.assert_array_equal(after.vector, packed.vector)
