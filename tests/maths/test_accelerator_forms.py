"""The forms that save an accelerator's launches give what the plain ones give."""

from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from builders import (
    KEY,
    MORE_RULES,
    assert_close,
    assert_identical,
    initial_params,
    randomized,
    spell,
)
from games import Counter

import disco
from disco._src.core import trees
from disco._src.maths import loops, returns
from disco._src.runtime import cpu


def both_ways(function, *arguments):
    """Its results as a CPU and as an accelerator would compute them, and the second's program."""
    found = []
    for on_cpu in (True, False):
        with mock.patch.object(cpu, "in_use", return_value=on_cpu):
            traced = jax.jit(lambda *x: function(*x)).trace(*arguments)
        found.append(traced.lower().compile()(*arguments))
    return *found, str(traced.jaxpr)


@pytest.mark.parametrize("pattern", [".", "T.", "..C_.T..", "....T...C_..T_..."])
def test_returns_need_no_loop(pattern):
    rng = np.random.default_rng(0)
    batch = randomized(spell(pattern, "." * len(pattern)), rng)
    v = rng.normal(size=(len(pattern) + 1, 2)).astype(np.float32)
    q, trace = rng.random((2, len(pattern) - 1, 2), np.float32)

    def both_kinds(v):
        traced = returns.traced_returns(q, v[1:], batch.reward, 0.9 * ~batch.terminated, trace)
        return traced, returns.lambda_returns(batch, v, 0.9, 0.8)

    looped, doubled, program = both_ways(lambda v: (both_kinds(v), jax.jacrev(both_kinds)(v)), v)
    assert_close(doubled, looped)
    assert "scan" not in program


def test_a_scan_that_joins_its_results_gives_the_same():
    def body(total, x):
        results = {"b": x > 2, "a": (x * total, x.astype(int), jnp.full((2, 600), x), None)}
        return total + x, results | {"c": jnp.arange(3) * x, "d": jnp.zeros((0, 2))}

    plain, joined, _ = both_ways(lambda xs: loops.scan(body, 1.0, xs), jnp.arange(5.0))
    assert_identical(joined, plain)


@pytest.mark.slow
@pytest.mark.parametrize("size", [16, 20])
def test_an_agent_learns_alike_on_either_path(size):
    settings = MORE_RULES["controller"].settings.model_dump() | {"trajectory_size": size}
    rule = disco.make_rule("disco_controller", settings)
    inner = {"network": {"torso": (16, 16)}, "num_envs": 2, "rollout_length": 5, "optimizer": "sgd"}
    env = Counter(terminate_at=3, bonus=1.0)
    agent = disco.Agent(env, rule, disco.AgentSettings(**inner, learning_rate=0.1))

    def step(params, state):
        after, seen = agent.step(params, None, state, KEY)
        change = after.learner.params.vector - state.learner.params.vector
        return change / jnp.abs(change).max(), seen.rollout, seen.updates.scalars

    state = jax.jit(agent.init)(None, KEY)
    plain, fused, _ = both_ways(step, initial_params(rule), state)
    assert trees.all_finite(plain)
    assert_close(fused, plain, 1e-4)
