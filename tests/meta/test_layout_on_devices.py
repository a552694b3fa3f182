"""Memory and work divide over devices. All is found from shapes."""

import functools

import hypothesis
import hypothesis.strategies as st
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from builders import KEY, agents_of, assert_close, assert_identical
from games import CuedBandit
from tiny import Reinforce

import disco
from disco._src.core import trees
from disco._src.meta.machine import footprint, layout
from disco._src.meta.machine.blocks import Blocks
from disco._src.meta.machine.launches import serial_launches
from disco._src.meta.machine.placement import Load, place
from disco._src.meta.run.discovery_run import DiscoveryRun
from disco._src.runtime import cpu, flops
from disco._src.runtime.devices import AXIS, Devices
from disco._src.runtime.gpu.launches import Launches, Wait


def imagined(count):
    """Devices that can be traced for, but hold nothing."""
    devices = Devices()
    devices._mesh = jax.sharding.AbstractMesh((count,), (AXIS,))
    devices.count = devices.local_count = count
    return devices


@functools.cache
def member_shapes(config, stage):
    run = DiscoveryRun(config, {"validation.envs": ()}, allow_idle=True).stages[stage]
    return run, run.discovery.member_shapes


@pytest.mark.slow
@pytest.mark.parametrize("on_cpu", [True, False], ids=["cpu", "accelerator"])
@pytest.mark.parametrize(
    ("config", "stage", "size"),
    [
        ("paper", 0, 128),
        *(("minidisco2:gpu", 0, x) for x in (264, 100)),
        ("minidisco2:gpu", 1, 1012),
    ],
)
def test_the_state_divides_and_no_device_is_idle(monkeypatch, config, stage, size, on_cpu):
    run, shapes = member_shapes(config, stage)
    settings = run.config.updated({"population": {"size": size}})
    monkeypatch.setattr(cpu, "in_use", lambda: on_cpu)

    def whole_state(count):
        monkeypatch.setattr("disco._src.meta.discovery.Devices", lambda _: imagined(count))
        discovery = disco.Discovery(run.rule, run._made, settings.agent, settings)
        discovery.member_shapes = shapes
        assert discovery.layout.counts.sum(axis=0).min() > 0
        return trees.num_bytes(discovery.state_shapes()), discovery.checkpoint_bytes

    on_one, checkpoint = whole_state(1)
    assert checkpoint == pytest.approx(on_one, rel=0.01)
    for count in (8, 16):
        state, its_checkpoint = whole_state(count)
        assert state <= 1.3 * on_one
        assert its_checkpoint == checkpoint
    if settings.estimator == "evolution":
        assert checkpoint < 100_000  # The rule alone.


_LOADS = st.builds(
    Load,
    agents=st.integers(1, 60),
    num_bytes=st.tuples(st.integers(0, 1000)),
    rollouts=st.floats(1, 100),
    batch=st.sampled_from([1, 4, 1000]),
)


@hypothesis.given(st.lists(_LOADS, min_size=1, max_size=12), st.integers(1, 20))
def test_any_mixture_divides_over_any_count_to_within_one_agent(loads, devices):
    counts = place(loads, devices)
    assert counts.sum(axis=1).tolist() == [load.agents for load in loads]
    assert np.count_nonzero(counts.sum(axis=0)) == min(devices, counts.sum())
    sizes = np.array([max(load.num_bytes[0], 1) for load in loads])
    even = sizes @ counts.sum(axis=1) / devices
    fullest = (np.array([load.num_bytes[0] for load in loads]) @ counts).max()
    assert fullest <= max(1.25 * even, even + sizes.max())


def test_nine_cheap_batches_take_two_turns_on_eight_devices_and_the_shortest_share():
    loads = [Load(46, [0], rollouts, 1000) for rollouts in range(11, 20)]
    present = place(loads, 8) > 0
    assert sorted(np.arange(11, 20) @ present) == [13, 14, 15, 16, 17, 18, 19, 11 + 12]


def test_agents_that_fill_a_device_are_dealt_out_evenly():
    counts = place([Load(43, [9], 20, 1), Load(43, [9], 20, 1), Load(42, [200], 20, 1)], 8)
    assert counts.sum(axis=0).tolist() == [16] * 8
    assert np.ptp(counts, axis=1).tolist() == [1, 1, 1]


def test_an_agent_of_any_types_comes_back_from_its_block():
    tree = {
        "floats": (jnp.arange(300.0).reshape(3, 100), jnp.float32(np.nan), jnp.zeros((0, 2))),
        "others": (jnp.arange(5) % 2 == 0, jnp.arange(3, dtype=jnp.bfloat16), jnp.int32(-7)),
        "keys": (jax.random.split(KEY), jax.random.key(1, impl="rbg")),
    }
    blocks = Blocks(jax.eval_shape(lambda: tree))
    assert blocks.heights == {"float32": 3, "bool": 1, "bfloat16": 1, "int32": 1, "uint32": 1}
    after = jax.jit(blocks.unpack)(jax.jit(blocks.pack)(tree))
    assert [x.dtype for x in after["keys"]] == [x.dtype for x in tree["keys"]]
    assert_identical(trees.without_keys(after), trees.without_keys(tree))


def test_a_footprint_counts_what_is_live_at_once():
    def program(x):  # [1000] float32
        def step(x, _):
            return x + jnp.outer(x, x)[0], x

        _ = jnp.zeros(10**7)
        return jax.lax.scan(step, x, length=500)[1]

    peak = footprint.peak_bytes(jax.make_jaxpr(program)(jnp.zeros(1000)).jaxpr)
    assert peak == pytest.approx(4 * (1000 * 1000 + 500 * 1000), rel=0.01)


def test_by_default_an_accelerator_takes_its_agents_in_parts_that_fit(monkeypatch):
    agent = disco.AgentSettings(network={"torso": (64,)}, num_envs=64, rollout_length=4)
    outer = {"rollouts": 1, "validation_length": 4, "critic": {"torso": ()}}
    settings = disco.DiscoverySettings(population={"size": 13}, meta_gradient=outer)
    monkeypatch.setattr(cpu, "batch_size", lambda count: count)

    def step_within(memory):
        monkeypatch.setattr(layout, "device_memory", lambda _: memory)
        discovery = disco.Discovery(Reinforce(), {"a": CuedBandit()}, agent, settings)
        used = discovery.compile().memory_analysis()
        state, _ = discovery.step(discovery.init(KEY))
        found = state.rule_params, agents_of(discovery, state)[0]["agent"].learner.params
        return used.temp_size_in_bytes + used.output_size_in_bytes, found

    at_once, together = step_within(10**12)
    used, in_parts = step_within(at_once // 2)
    assert at_once / 8 < used < at_once / 2
    assert_close(in_parts, together, 1e-4)


def test_the_busiest_device_launches_its_own_cohorts_lifetimes():
    demands = [
        layout.Demand(range(4 * i, 4 * i + 4), None, x, 9, True, 9) for i, x in enumerate((10, 30))
    ]
    apart = layout.Layout(demands, 0, imagined(2))
    waits = []
    for cohort, (arm, rollout) in enumerate([(120, 100), (70, 50)]):
        skip = f"jit(meta_step)/environment_{cohort}/while/body/skip_padding/cond"
        waits += [Wait("branch", skip, 1, False, arm)]
        waits += [Wait("loop", f"{skip}/branch_1_fun/lifetime/while", 1, False, rollout)]
    counted = Launches(5 + 120 + 70, tuple(waits))
    assert serial_launches(apart, counted) == 5 + 20 + 30 * 50


def test_the_parts_that_a_device_skips_count_no_arithmetic(monkeypatch):
    agent = disco.AgentSettings(network={"torso": (64,)}, rollout_length=4)
    outer = {"rollouts": 1, "validation_length": 4, "critic": {"torso": ()}}
    population = {"size": 5, "agents_at_once": 1}
    settings = disco.DiscoverySettings(population=population, meta_gradient=outer)

    def count_on(count):
        monkeypatch.setattr("disco._src.meta.discovery.Devices", lambda _: imagined(count))
        discovery = disco.Discovery(Reinforce(), {"a": CuedBandit()}, agent, settings)
        return flops.count(jax.make_jaxpr(discovery.meta_step)(discovery.state_shapes()).jaxpr)

    assert count_on(4) == pytest.approx(count_on(1), rel=0.01)  # With the skipped, 8 / 5 of it.
