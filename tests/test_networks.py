"""The image encoders, and which of them an observation gets."""

import haiku as hk
import jax
import numpy as np
import pytest
from builders import KEY, assert_close

from disco.networks.images import Convolution
from disco.networks.network import Network, NetworkSettings


def weight_shapes(observation, **settings):
    network = Network(NetworkSettings(torso=(7,), **settings), {}, 2)
    batch = jax.tree.map(lambda x: x[None], observation)
    params = jax.eval_shape(network.init, KEY, batch)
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
        ((84, 84, 4), "auto", 15, 11 * 11 * 32),
        ((84, 84, 4), "conv", 3, 7 * 7 * 64),
        ((36, 36, 1), "conv", 3, 64),
    ],
)
def test_the_encoder_follows_from_the_shape(shape, encoder, convolutions, features):
    shapes = weight_shapes(np.zeros(shape, np.uint8), image_encoder=encoder)
    assert sum(len(shape) == 4 for shape in shapes.values()) == convolutions
    assert shapes["torso_0"] == (features, 7)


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
