"""How a meta-step's program and memory grow, and that it stays on the device. No timings."""

import functools
import re

import jax
import pytest
from builders import KEY, RULES
from jax.experimental import serialize_executable
from tiny import Reinforce

from disco import AgentSettings, Discovery, DiscoverySettings, make_env
from disco._src.core import trees
from disco._src.runtime import compilation

AGENT = AgentSettings().updated({"network": {"torso": (256, 256)}, "rollout_length": 4})


def discovery(rule, size, rollouts):
    settings = {
        "population": {"size": size, "lifetimes": 512, "agents_at_once": 1},
        "meta_gradient": {"rollouts": rollouts, "validation_length": 4, "critic": {"torso": ()}},
    }
    envs = {"catch": make_env("catch/3x3")}
    return Discovery(rule, envs, AGENT, DiscoverySettings.from_dict(settings), jax.devices()[:1])


@functools.cache
def operations(size, rollouts):
    run = discovery(RULES["disco"], size, rollouts)
    text = jax.jit(run.meta_step).lower(run.state_shapes()).as_text()
    return sorted(re.findall(r"stablehlo\.\w+|\w*callback\w*", text))


@pytest.mark.slow
def test_the_program_does_not_grow_with_the_population_or_the_updates():
    assert len(operations(3, 3)) > 1000
    assert len(operations(30, 30)) == pytest.approx(len(operations(3, 3)), rel=0.02)


def test_a_meta_step_on_a_jittable_game_never_calls_the_host():
    assert not [name for name in operations(3, 3) if re.search("callback|feed|send|recv", name)]


class Following(Reinforce):
    target_decay = 0.9


@pytest.mark.slow
def test_an_update_adds_at_most_twice_an_agent_and_an_agent_adds_only_itself():
    def temporary(size, rollouts):
        return discovery(Following(), size, rollouts).step_cost().temporary_bytes

    [member] = discovery(Following(), 2, 4).member_shapes
    agent, base = trees.num_bytes(member.agent.learner), temporary(2, 4)
    assert 0.5 * agent < (temporary(2, 24) - base) / 20 < 2 * agent
    assert (temporary(22, 4) - base) / 20 < 0.1 * agent


def test_nothing_is_compiled_after_the_first_meta_step():
    run, events = discovery(Reinforce(), 2, 2), []

    def note(event, seconds, **about):
        events.append(event)

    jax.monitoring.register_event_duration_secs_listener(note)
    try:
        state, _ = run.step(run.init(KEY))
        assert any("compile" in event for event in events)
        events.clear()
        rebirths = 0
        for _ in range(8):
            state, metrics = run.step(state)
            rebirths += metrics["rebirths"]
    finally:
        jax.monitoring.unregister_event_duration_listener(note)
    assert rebirths > 0
    assert not events


def test_a_program_with_much_working_memory_can_be_stored_in_the_cache():
    def reverse(x):
        return [jax.numpy.sort(x * k)[::-1] @ x for k in (1, 2)]

    x = jax.ShapeDtypeStruct((2**24,), "float32")
    program = compilation.Compiled(reverse, "it").program(x)
    assert program.memory_analysis().temp_size_in_bytes > 2**26
    assert serialize_executable.serialize(program)[0]
