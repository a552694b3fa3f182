"""What every network must do, the library's and a user's alike."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import own_parts
import pytest
from builders import KEY, assert_close

from disco import Head, InputError
from disco._src.core import trees
from disco._src.networks.network import Network, NetworkSettings

HEADS = {"value": Head(), "q": Head((2,), per_action=True)}
NETWORKS = {
    "mlp": {"torso": (5,), "activation": "tanh", "dueling": 0.5},
    "gru": {"torso": (5,), "activation": "tanh", "memory_size": 3, "action_heads": "lstm"},
    "attention": {"module": own_parts.Attention},
    "attention and gru": {"module": f"{own_parts.__file__}:Attention", "memory_size": 3},
    "own memory": {"module": "own_parts:Memory"},
    "own memory and gru": {"module": own_parts.Memory, "memory_size": 2},
}
every_network = pytest.mark.parametrize("name", NETWORKS)
FIRST = np.array([[1, 1], [0, 0], [1, 0], [0, 0]], bool)
ACTION = np.array([[0, 2], [1, 1], [2, 0], [0, 1]])


def observations(seed):
    rng = np.random.default_rng(seed)
    return {
        "cue": rng.integers(256, size=(4, 2, 2), dtype=np.uint8),
        "on": rng.random((4, 2)) < 0.5,
    }


@functools.cache
def built(name):
    sizes = {"head_deviation": 1.0, "action_lstm_size": 3, "action_mlp": (4,)}
    network = Network(NetworkSettings(**NETWORKS[name], **sizes), HEADS, 3)
    init = jax.jit(lambda key: network.init(key, trees.index(observations(0), 0)))
    unroll = jax.jit(lambda p, x: network.unroll(p, x, FIRST, network.initial_memory(2)))
    return network, init, init(KEY), unroll


@every_network
def test_it_gives_the_heads_that_the_rule_asks_for(name):
    network, _, params, unroll = built(name)
    every = unroll(params, observations(0))
    assert jax.tree.map(jnp.shape, every) == {
        "logits": (4, 2, 3),
        "value": (4, 2),
        "q": (4, 2, 3, 2),
    }

    @jax.jit
    def at_actions():
        features = network.features(params, observations(0), FIRST, network.initial_memory(2))
        return network.read(params, features, ACTION)["q"]

    assert_close(at_actions(), np.take_along_axis(every["q"], ACTION[..., None, None], 2)[:, :, 0])


@every_network
def test_it_acts_step_by_step_as_it_unrolls(name):
    network, _, params, unroll = built(name)
    memory, act = network.initial_memory(2), jax.jit(network.policy)
    for t, expected in enumerate(unroll(params, observations(0))["logits"]):
        logits, memory = act(params, trees.index(observations(0), t), FIRST[t], memory)
        assert_close(logits, expected)


@every_network
def test_nothing_leaks_between_trajectories_or_episodes_or_from_the_future(name):
    network, _, params, unroll = built(name)
    changed = observations(0)
    changed["cue"][1, 0] += 128
    before, after = (unroll(params, x)["logits"] for x in (observations(0), changed))
    assert np.argwhere(np.abs(before - after).max(-1) > 1e-6).tolist() == [[1, 0]]
    changed = observations(0)
    changed["cue"][1, 1] += 128
    remembered = np.abs(before - unroll(params, changed)["logits"])[2, 1].max() > 1e-6
    assert remembered == (network.initial_memory(2) is not None)


@every_network
def test_the_key_decides_the_parameters_and_every_layer_learns(name):
    _, init, params, unroll = built(name)
    assert (init(KEY).vector == params.vector).all()
    other, params = init(jax.random.key(1)).unpack(), params.unpack()
    assert all((other[layer]["w"] != x["w"]).any() for layer, x in params.items() if "w" in x)
    total = jax.jit(jax.grad(lambda p: sum(x.sum() for x in unroll(p, observations(0)).values())))
    assert all(any(x.any() for x in layer.values()) for layer in total(params).values())


def test_a_users_initialisers_are_kept():
    params = built("attention")[2].unpack()
    assert (params["torso/attention/layer_norm"]["scale"] == 1).all()
    position = params["torso/attention"]["position"]
    assert_close(position @ position.T, np.eye(3))


@pytest.mark.parametrize(
    ("module", "message"),
    [
        ("own_parts:Pooled", r"own_parts:Pooled failed: it must give features \[N, D\]"),
        ("own_parts:Dropout", "own_parts:Dropout failed: .*PRNG"),
        ("own_parts:lion", "is not a subclass of haiku.Module"),
        ("haiku:Linear", "haiku:Linear failed: TypeError: .*output_size"),
        ("own_parts:Atention", "did you mean 'Attention'"),
        ("Attention", "should be an import path, as in my_file.py:Name"),
    ],
)
def test_a_module_that_breaks_the_contract_is_named(module, message):
    def act(x):
        network = Network(NetworkSettings.from_dict({"module": module}), {}, 2)
        return network.policy(network.init(KEY, x), x, np.ones(2, bool), None)

    with pytest.raises(InputError, match=message):
        jax.eval_shape(act, np.zeros((2, 3)))
