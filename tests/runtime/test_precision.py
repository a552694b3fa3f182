"""float32 means the same on every device, and bfloat16 changes only the wide products."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from builders import KEY, RULES, SMALL_DISCO, initial_params
from jax.extend import core

from disco import (
    Agent,
    AgentSettings,
    Discovery,
    DiscoverySettings,
    InputError,
    make_env,
    make_rule,
)
from disco._src.maths.linear import product
from disco._src.meta.gradient import Validation, meta_gradient
from disco._src.meta.objective import Objective


def one_meta_gradient(precision):
    network = {"torso": (8,), "action_heads": "lstm", "action_lstm_size": 4, "action_mlp": (4,)}
    network |= {"image_encoder": "conv", "channels": 2, "precision": precision}
    settings = {"network": network, "num_envs": 4, "rollout_length": 6, "optimizer": "sgd"}
    rule = make_rule("disco", SMALL_DISCO | {"precision": precision})
    agent = Agent(make_env("catch/5x5"), rule, AgentSettings.from_dict(settings))

    def run(rule_params):
        state, experience = agent.step(rule_params, None, agent.init(None, KEY), KEY)
        validation = Validation(experience.rollout, experience.rollout.reward)
        gradient, _ = meta_gradient(
            agent, rule_params, experience.updates, state.learner, validation, Objective(0.1)
        )
        return state, experience.updates.record.values[-1], gradient

    return jax.jit(run)


def products_in_bfloat16(jaxpr):
    for equation in jaxpr.eqns:
        if equation.primitive.name == "dot_general":
            narrow = any(factor.aval.dtype == jnp.bfloat16 for factor in equation.invars)
            yield narrow or "BF16" in str(equation.params["precision"])
        for inner in core.jaxprs_in_params(equation.params):
            yield from products_in_bfloat16(inner)


@pytest.mark.slow
def test_bfloat16_gives_nearly_the_same_gradients_and_keeps_float32():
    programs = [one_meta_gradient(precision) for precision in ("float32", "bfloat16")]
    params = initial_params(RULES["disco"])
    (_, *exact), (state, *rounded) = (program(params) for program in programs)
    for a, b in zip(exact, rounded, strict=True):
        error = optax.tree.norm(optax.tree.sub(a, b)) / optax.tree.norm(a)
        assert 1e-5 < error < 0.05
    kept = {leaf.dtype for leaf in jax.tree.leaves((state, rounded))}
    assert {dtype for dtype in kept if jnp.issubdtype(dtype, jnp.floating)} == {np.dtype("float32")}
    shares = [
        np.mean(list(products_in_bfloat16(program.trace(params).jaxpr.jaxpr)))
        for program in programs
    ]
    assert shares[0] == 0 < 0.5 < shares[1]


def test_the_factors_are_rounded_and_the_result_is_not():
    x, w = np.float32([[1.001, 2**-12]]), jnp.ones((2, 1), jnp.bfloat16)
    assert jax.jit(product)(x, w).item() == 1 + 2**-12


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_an_accelerator_is_asked_for_bfloat16_both_ways(monkeypatch, platform):
    monkeypatch.setattr(jax, "default_backend", lambda: platform)
    both = jax.jit(jax.value_and_grad(lambda x, w: product(x, w).sum(), (0, 1)))
    traced = both.trace(np.ones((4, 4), np.float32), np.ones((4, 4), jnp.bfloat16))
    assert traced.lower(lowering_platforms=(platform,)).as_text().count("type = bf16, rhs") == 3


def precisions(function, *arguments):
    """What each matrix product and convolution asks a GPU for."""
    text = jax.jit(function).trace(*arguments).lower(lowering_platforms=("cuda",)).as_text()
    lines = [x for x in text.splitlines() if re.search(r"stablehlo.(dot_general|convolution)", x)]
    assert len(lines) > 5
    return {(re.findall("HIGHEST|HIGH", line) or ["DEFAULT"])[0] for line in lines}


@pytest.mark.slow
def test_float32_is_float32_on_an_accelerator_unless_the_user_says_otherwise(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    network = {"torso": (4,), "image_encoder": "conv", "memory_size": 2}
    settings = AgentSettings().updated({"network": network, "num_envs": 2, "rollout_length": 3})
    rule, env = make_rule("disco", SMALL_DISCO), make_env("catch/5x5")
    agent, params = Agent(env, rule, settings), jax.eval_shape(rule.init_params, KEY)

    def in_a_users_jit(params):
        return agent.step(params, None, agent.init(None, KEY), KEY)[0]

    assert precisions(in_a_users_jit, params) == {"HIGHEST"}
    discovery = Discovery(rule, {"": env}, settings, DiscoverySettings(), jax.devices()[:1])
    assert precisions(discovery.meta_step, discovery.state_shapes()) == {"HIGHEST"}
    with jax.default_matmul_precision("tensorfloat32"):
        assert "HIGH" in precisions(in_a_users_jit, params)


def test_another_precision_is_refused():
    with pytest.raises(InputError, match=r"precision.*'float32' or 'bfloat16'"):
        make_rule("disco", {"precision": "float16"})
