"""The image encoders, and which of them an observation gets."""

import haiku as hk
import jax
import numpy as np
import pytest
import scipy.stats
from builders import KEY, assert_close

from disco import Head
from disco._src.networks.images import Convolution
from disco._src.networks.network import Network, NetworkSettings
from disco._src.runtime import flops


def weight_shapes(observation, **settings):
    network = Network(NetworkSettings(torso=(7,), **settings), {}, 2)
    batch = jax.tree.map(lambda x: x[None], observation)
    params = jax.eval_shape(lambda: network.init(KEY, batch).unpack())
    return {name: layer["w"].shape for name, layer in params.items() if "w" in layer}


@pytest.mark.parametrize("backend", ["cpu", "gpu"])
@pytest.mark.parametrize(("kernel", "stride", "pad"), [(3, 1, True), (3, 1, False), (4, 2, False)])
def test_either_way_of_convolving_is_haikus(monkeypatch, backend, kernel, stride, pad):
    monkeypatch.setattr(jax, "default_backend", lambda: backend)
    rng = np.random.default_rng(0)
    x, w, b = (rng.normal(size=s) for s in [(2, 9, 12, 3), (kernel, kernel, 3, 5), (5,)])
    ours = hk.transform(lambda x: Convolution("c")(x, 5, kernel, stride, pad))
    padding = "SAME" if pad else "VALID"
    theirs = hk.transform(lambda x: hk.Conv2D(5, kernel, stride, padding=padding, name="c")(x))
    assert_close(
        *(jax.jit(f.apply)({"c": {"w": w, "b": b}}, None, x) for f in (ours, theirs)), 1e-4
    )


@pytest.mark.parametrize(
    ("shape", "encoder", "convolutions", "features"),
    [
        ((4,), "auto", 0, 4),
        ((10, 5), "auto", 0, 50),
        ((6, 3, 3), "auto", 0, 54),
        ((10, 10, 4), "auto", 1, 8 * 8 * 16),
        ((10, 10, 4), "flat", 0, 400),
        ((10, 5), "conv", 1, 8 * 3 * 16),
        ((4,), "resnet", 0, 4),
        ((84, 84, 4), "auto", 1, 8 * 8 * 32),
        ((30, 40, 3), "auto", 1, 8 * 8 * 16),
        ((30, 40, 3), "conv_or_resnet", 1, 28 * 38 * 16),
        ((84, 84, 4), "conv_or_resnet", 15, 11 * 11 * 32),
        ((84, 84, 4), "conv", 3, 7 * 7 * 64),
        ((36, 36, 1), "conv", 3, 64),
    ],
)
def test_the_encoder_follows_from_the_shape(shape, encoder, convolutions, features):
    shapes = weight_shapes(np.zeros(shape, np.uint8), image_encoder=encoder)
    assert sum(len(shape) == 4 for shape in shapes.values()) == convolutions
    assert shapes["torso_0"] == (features, 7)


@pytest.mark.parametrize("shape", [(17, 16, 1), (30, 40, 3), (5, 300, 2), (210, 160, 3)])
def test_the_default_network_reads_every_pixel_at_about_a_flat_ones_cost(shape):
    x, first = np.ones((1, *shape), np.float32), np.ones(1, bool)

    def policy(**settings):
        network = Network(NetworkSettings(**settings), {}, 2)
        return lambda x: network.policy(network.init(KEY, x), x, first, None)[0].sum()

    default, flat = (
        flops.count(jax.make_jaxpr(policy(image_encoder=name))(x).jaxpr)
        for name in ("auto", "flat")
    )
    assert default < flat + 2e6
    if shape[0] == 17:  # Its patches do not divide it.
        assert np.all(jax.jit(jax.grad(policy()))(x) != 0)


def test_each_image_of_a_dictionary_has_its_own_encoder_and_the_rest_go_round():
    observation = {"near": np.zeros((5, 5, 2)), "far": np.zeros((6, 6, 1)), "speed": np.zeros(3)}
    assert weight_shapes(observation, channels=(4,))["torso_0"] == (9 * 4 + 16 * 4 + 3, 7)


def test_a_recurrent_resnet_acts_as_it_unrolls():
    settings = NetworkSettings(
        image_encoder="resnet", channels=(3,), torso=(5,), memory_size=4, head_deviation=1.0
    )
    network, first = Network(settings, {}, 2), np.array([[True, True], [False, True]])
    pixels = np.random.default_rng(0).integers(256, size=(2, 2, 6, 7, 3), dtype=np.uint8)

    @jax.jit
    def both_ways():
        params, memory = network.init(KEY, pixels[0]), network.initial_memory(2)
        early, later_memory = network.policy(params, pixels[0], first[0], memory)
        late, _ = network.policy(params, pixels[1], first[1], later_memory)
        return [early, late], list(network.unroll(params, pixels, first, memory)["logits"])

    acted, unrolled = both_ways()
    assert_close(acted, unrolled)
    assert np.abs(acted[0][0] - acted[0][1]).max() > 1e-3


@pytest.mark.parametrize(("rows", "folded"), [(1, False), (50, True)])
def test_a_linear_last_layer_gives_the_same_heads_folded_or_not(rows, folded):
    settings = NetworkSettings(torso=(6, 9), activate_torso=False)
    network, rng = Network(settings, {"y": Head((4,))}, 2), np.random.default_rng(0)
    x, first = rng.normal(size=(1, rows, 3)), np.ones((1, rows), bool)
    shapes = jax.eval_shape(lambda: network.init(KEY, x[0]).unpack())
    params = jax.tree.map(lambda leaf: rng.normal(size=leaf.shape), shapes)

    def layer(name, x):
        return x @ params[name]["w"] + params[name]["b"]

    embedding = layer("torso_1", np.maximum(layer("torso_0", x), 0))
    unroll = jax.jit(lambda params: network.unroll(params, x, first, None))
    assert_close(unroll(params), {h: layer(f"head_{h}", embedding) for h in ("logits", "y")}, 1e-4)
    plain = 2 * rows * (3 * 6 + 6 * 9 + 9 * 6)
    assert (flops.count(unroll.trace(params).jaxpr.jaxpr) < plain) == folded


def test_narrow_wide_and_dueling_heads_are_their_own_layers():
    heads = {"q": Head((3,), per_action=True), "wide": Head((70,)), "y": Head()}
    network, rng = (
        Network(NetworkSettings(torso=(), dueling=0.2), heads, 2),
        np.random.default_rng(0),
    )
    x, first = rng.normal(size=(1, 5, 4)), np.ones((1, 5), bool)
    shapes = jax.eval_shape(lambda: network.init(KEY, x[0]).unpack())
    params = jax.tree.map(lambda leaf: rng.normal(size=leaf.shape), shapes)
    plain = {name.removeprefix("head_"): x @ its["w"] + its["b"] for name, its in params.items()}
    q = plain.pop("q_shared")[:, :, None] + 0.2 * plain["q"].reshape(1, 5, 2, 3)
    found = jax.jit(network.unroll)(params, x, first, None)
    assert_close(found, plain | {"q": q, "y": plain["y"][..., 0]}, 1e-4)


def test_one_actions_lstm_heads_are_its_share_of_all():
    settings = NetworkSettings(torso=(5,), action_heads="lstm", action_lstm_size=4)
    network = Network(settings, {"q": Head((2,), per_action=True)}, 3)
    rng = np.random.default_rng(0)
    x, action = rng.normal(size=(2, 4, 3)), rng.integers(3, size=(2, 4))

    @jax.jit
    def both_ways():
        params = network.init(KEY, x[0])
        features = network.features(params, x, np.ones((2, 4), bool), None)
        return [network.read(params, features, chosen)["q"] for chosen in (None, action)]

    every, taken = both_ways()
    assert_close(taken, np.take_along_axis(every, action[..., None, None], 2)[:, :, 0])
    assert np.abs(every[:, :, 0] - every[:, :, 1]).max() > 1e-3


def test_fresh_weights_have_each_layers_deviation_and_biases_are_zero():
    network = Network(NetworkSettings(torso=(400, 100), head_deviation=0.3), {}, 50)
    params = jax.jit(lambda: network.init(KEY, np.zeros((1, 25))).unpack())()
    cut = scipy.stats.truncnorm(-2, 2).std()
    expected = {"torso_0": cut / 5, "torso_1": cut / 20, "head_logits": cut * 0.3}
    assert {name: x["w"].std() for name, x in params.items()} == pytest.approx(expected, rel=0.03)
    assert not any(layer["b"].any() for layer in params.values())
