"""Programs compiled for cards that are not there."""

import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import pytest

from disco import InputError
from disco._src.runtime import cpu, flops
from disco._src.runtime.compilation import Compiled
from disco._src.runtime.devices import COPIED, SPLIT, Devices
from disco._src.runtime.gpu import cards, compiler, launches
from disco._src.runtime.limits import device_memory

needs_compiler = pytest.mark.skipif(not compiler.is_installed(), reason="needs the extra cards")


def cost_of(function, shape=(8, 8)):
    devices = Devices()
    x = devices.shapes(jax.ShapeDtypeStruct(shape, jnp.float32), SPLIT)
    return Compiled(devices.map(function, SPLIT, SPLIT), "a toy").cost(x)


def repeated(function, length):
    return lambda x: jax.lax.scan(lambda x, _: (function(x), None), x, length=length)[0]


def layer(x):
    return jnp.tanh(x @ x)


@needs_compiler
def test_launches_and_flops_grow_with_the_lengths_of_nested_loops():
    with cards.absent("h100"):
        costs = [cost_of(repeated(repeated(layer, inner), 10)) for inner in (100, 200, 300)]
    first, second, third = (cost.launches.kernels for cost in costs)
    # A round has a product, a tanh and a counter, and at most two copies.
    assert third - second == second - first in (3000, 4000, 5000)
    assert costs[0].flops == 1000 * 2 * 8**3
    assert not costs[0].launches.waits


@needs_compiler
def test_each_kind_of_wait_is_found_and_placed():
    def step(x):
        x = jax.lax.while_loop(lambda x: x.sum() < 3, layer, x)
        return jax.pure_callback(lambda x: x, x, x)

    def program(x):
        with jax.named_scope(launches.ROLLOUT):
            x = repeated(step, 7)(x)
        return jax.lax.switch(x[0, 0].astype(int), [layer, repeated(layer, 50), jnp.sin], x)

    with cards.absent("a100"):
        counts = cost_of(repeated(program, 3)).launches
    found = {wait.kind: (wait.times, wait.in_rollout) for wait in counts.waits}
    assert found == {"loop": (21, True), "callback": (21, True), "branch": (3, False)}
    assert (counts.num_waits, counts.num_waits_in_rollouts) == (45, 42)
    assert max(wait.launches for wait in counts.waits) >= 100


@needs_compiler
@pytest.mark.parametrize("name", cards.CARDS)
def test_memory_divides_among_the_cards(name):
    with cards.absent(name, 4):
        cost = cost_of(jnp.sin, (4000, 1000))
    assert (cost.input_bytes, cost.output_bytes) == (4_000_000, 4_000_000)


@needs_compiler
def test_the_accelerators_path_is_traced_only_inside(monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.5")
    path = jax.jit(lambda x: x[: 1 if cpu.in_use() else 2])
    before = path.eval_shape(jnp.ones(3)).shape
    with cards.absent("h100", 8):
        assert path.eval_shape(jnp.ones(3)).shape == (2,)
        assert Devices().count == 8
        assert Devices().shapes(jnp.ones(3), COPIED).sharding.num_devices == 8
        assert device_memory(8) == 84.9e9 / 2
    assert path.eval_shape(jnp.ones(3)).shape == before
    assert Devices().count == jax.device_count()


@needs_compiler
def test_the_extra_is_silent_and_unloaded_without_a_card():
    if jax.default_backend() != "cpu":
        pytest.skip("there is a card")
    program = "import disco, jax; jax.devices(); print(open('/proc/self/maps').read())"
    environment = {name: x for name, x in os.environ.items() if name != "JAX_PLATFORMS"}
    done = subprocess.run(
        [sys.executable, "-c", program], env=environment, capture_output=True, text=True, check=True
    )
    assert done.stderr == ""
    assert "xla_cuda_plugin" not in done.stdout


def test_an_unknown_card_is_refused():
    with pytest.raises(InputError, match=r"'h101' is not one of .*h100"), cards.absent("h101"):
        pass


def test_a_convolution_counts_as_the_products_of_its_windows():
    x, w = jnp.ones((2, 9, 9, 3)), jnp.ones((3, 3, 3, 5))

    def convolve(x, w):
        numbers = ("NHWC", "HWIO", "NHWC")
        return jax.lax.conv_general_dilated(x, w, (2, 2), "VALID", dimension_numbers=numbers).sum()

    forward = 2 * (2 * 4 * 4) * 27 * 5
    assert flops.count(jax.make_jaxpr(convolve)(x, w).jaxpr) == forward
    assert flops.count(jax.make_jaxpr(jax.grad(convolve, 1))(x, w).jaxpr) == forward
