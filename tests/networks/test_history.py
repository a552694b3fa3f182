"""The running averages of an episode's observations, and the soft standardisation."""

import jax
import numpy as np
import pytest
from builders import KEY, assert_close

from disco._src.core.packing import pack, unpacked
from disco._src.networks import history
from disco._src.networks.network import Network, NetworkSettings

DECAYS = (0.0, 0.7, 1.0)
T, B = 9, 3


def episodes(*shape):
    rng = np.random.default_rng(0)
    first = rng.random((T, B)) < 0.3
    first[0] = True
    return rng.normal(size=(T, B, *shape)).astype(np.float32), first


def test_averages_and_the_clock_are_those_of_a_plain_loop():
    x, first = episodes(2)
    (averages, clock), _ = history.unroll(DECAYS, x.reshape(-1, 2), first, history.blank(DECAYS, B))
    for t, b in np.ndindex(T, B):
        opened = np.flatnonzero(first[: t + 1, b])[-1]
        middle = x[opened, b]
        for seen in x[opened:t, b]:
            middle = 0.7 * middle + 0.3 * seen
        expected = np.concatenate([x[max(t - 1, opened), b], middle, x[opened, b]])
        assert_close(averages[t * B + b], expected, 1e-5)
        assert_close(
            clock[t * B + b], np.array([4, 1, 1]) * np.array([0, 0.6, 0.95]) ** (t - opened), 1e-5
        )


@pytest.mark.parametrize(
    ("shape", "changes"),
    [
        ((4,), {}),
        ((100,), {"memory_size": 5}),
        ((4,), {"separate_policy": True, "torso": (8,), "activate_torso": False}),
        ((6, 6, 2), {"image_encoder": "conv"}),
    ],
)
def test_acting_step_by_step_gives_the_logits_of_an_unroll_and_they_read_the_past(shape, changes):
    network = Network(NetworkSettings(history=DECAYS, **changes), {}, 3)
    x, first = episodes(*shape)
    rng = np.random.default_rng(1)
    params = jax.tree.map(lambda w: rng.normal(size=w.shape) / 3, unpacked(network.init(KEY, x[0])))
    unroll = jax.jit(
        lambda x: network.unroll(params, x, first, network.initial_memory(B))["logits"]
    )
    whole, memory, act = unroll(x), network.initial_memory(B), jax.jit(network.policy)
    for t in range(T):
        logits, memory = act(params, x[t], first[t], memory)
        assert_close(logits, whole[t], 1e-4)
    x[0] += 1
    in_first_episode = np.cumsum(first, axis=0) == 1
    np.testing.assert_array_equal(abs(unroll(x) - whole).max(-1) > 1e-6, in_first_episode)


def test_a_new_network_ignores_the_averages_and_their_weights_are_named_for_the_step():
    network = Network(NetworkSettings(history=DECAYS), {}, 3)
    x, first = episodes(4)
    params = unpacked(network.init(KEY, x[0]))
    [place] = network.layers(params, x, first, network.initial_memory(B)).history
    np.testing.assert_array_equal(jax.tree.leaves(params)[place], np.zeros((3 * 4, 64)))


def test_soft_standardisation_is_bounded_and_keeps_the_order():
    settings = NetworkSettings(normalize_observations="soft", torso=(), correct_units=False)
    network = Network(settings, {}, 1)
    x = np.array([5.0, 7.0, 11.0, -1.0, 5e6], np.float32).reshape(1, -1, 1)
    params = unpacked(network.init(KEY, x[0]))
    params["statistics"] = {"observation_0": np.array([[10.0], [5.0], [4.0]])}
    params["head_logits"] = {"w": np.ones((1, 1)), "b": np.zeros(1)}
    logits = network.unroll(pack(params), x, np.ones((1, 5), bool), None)["logits"]
    assert_close(logits.ravel(), np.array([0, 0.75, 1.5, -1.5, 3]), 1e-4)
