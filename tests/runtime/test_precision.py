"""Only networks take an accelerator's tensor cores, and bfloat16 changes only the wide products."""

import collections
import dataclasses
from pathlib import Path
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from builders import KEY, RULES, SMALL_DISCO, initial_params
from jax.extend import core
from jax.interpreters import partial_eval

from disco import (
    Agent,
    AgentSettings,
    Discovery,
    DiscoverySettings,
    InputError,
    make_env,
    make_rule,
)
from disco._src.envs.catch import Catch
from disco._src.maths.linear import product
from disco._src.meta.gradient import Validation, meta_gradient
from disco._src.meta.objective import Objective
from disco._src.runtime.gpu import cards
from disco._src.runtime.precision import full_precision, tensor_cores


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
    """What the matrix products and convolutions ask for, by the file that wrote them."""
    found = collections.defaultdict(set)

    def visit(jaxpr):
        for equation in jaxpr.eqns:
            if equation.primitive.name in ("dot_general", "conv_general_dilated"):
                files = [Path(x.file_name) for x in equation.source_info.traceback.frames]
                callers = [x for x in files if {"disco", "tests"} & set(x.parts[-5:])]
                writer = next(x.stem for x in callers if x.stem not in ("linear", "categorical"))
                found[writer].add(equation.params["precision"][0].name)
            for inner in core.jaxprs_in_params(equation.params):
                visit(inner)

    whole = jax.make_jaxpr(function)(*arguments).jaxpr
    visit(partial_eval.dce_jaxpr(whole, [True] * len(whole.outvars))[0])
    return found


class Turning(Catch):
    """Its physics has a matrix product."""

    def step(self, task, state, action, key):
        step = super().step(task, state, action, key)
        return dataclasses.replace(step, reward=step.reward * (jnp.ones(2) @ jnp.full(2, 0.5)))


@pytest.mark.parametrize(
    ("backend", "chosen", "in_networks", "elsewhere"),
    [
        ("gpu", None, "HIGH", "HIGHEST"),
        ("cpu", None, "HIGHEST", "HIGHEST"),
        ("gpu", "highest", "HIGHEST", "HIGHEST"),
        ("tpu", "bfloat16", "DEFAULT", "DEFAULT"),
    ],
)
def test_the_scopes_nest_and_the_users_choice_wins(backend, chosen, in_networks, elsewhere):
    square = jax.jit(lambda x: x @ x)

    @full_precision
    def program(x):
        return square(tensor_cores(square)(x))

    with (
        mock.patch.object(jax, "default_backend", lambda: backend),
        jax.default_matmul_precision(chosen),
    ):
        calls = jax.make_jaxpr(program)(np.ones((2, 2))).eqns
    found = [call.params["jaxpr"].eqns[0].params["precision"][0].name for call in calls]
    assert found == [in_networks, elsewhere]


@pytest.mark.slow
def test_in_a_meta_step_the_networks_take_tensor_cores_and_the_environment_does_not():
    network = {"torso": (4,), "image_encoder": "conv", "memory_size": 2}
    agent = AgentSettings().updated({"network": network, "num_envs": 2, "rollout_length": 3})
    settings = DiscoverySettings.from_dict({"population": {"size": 1}})
    with cards.tracing_for("gpu"):
        rule = make_rule("disco", SMALL_DISCO | {"num_bins": 201})  # A few need no product.
        discovery = Discovery(rule, {"": Turning(5, 5)}, agent, settings, jax.devices()[:1])
        found = precisions(discovery.meta_step, discovery.state_shapes())
    assert found["images"] == found["layers"] == found["torso"] == {"HIGH"}
    assert found["test_precision"] == {"HIGHEST"}
    assert found["transforms"] == {"HIGHEST"}  # A value is a sum over bins, which cancel.


def test_another_precision_is_refused():
    with pytest.raises(InputError, match=r"precision.*'float32' or 'bfloat16'"):
        make_rule("disco", {"precision": "float16"})
