"""The broad rule: that it starts neutral, and that each thing left to discovery acts."""

import dataclasses
import functools

import jax
import jax.flatten_util
import numpy as np
import pytest
from builders import assert_close, initial_params, random_outputs, randomized, spell, taken_heads
from scipy.special import expit, logit, softmax

import disco
from disco._src.maths.transforms import unsquash
from disco._src.networks.network import Network, NetworkSettings
from disco._src.rules.broad.coefficients import Coefficients
from disco._src.rules.optional import StepInputs

RULE = disco.make_rule("broad")
OF_STEP = ("step", "policy_step", "value_step", "shrinkage", "whitening")


def case(*trajectories, rule=RULE, seed=0):
    rng = np.random.default_rng(seed)
    batch = randomized(spell(*trajectories or (".C_..T.", "..T_..C"), num_actions=3), rng)
    batch = dataclasses.replace(batch, observation=rng.integers(2, size=(*batch.first.shape, 2)))
    return batch, dataclasses.replace(random_outputs(rule, batch, rng), rate_share=0.5)


def params_with(rule=RULE, trained=False, **coefficients):
    """If `trained`, the meta-network's weights are random, so that it has an output."""
    params, rng = initial_params(rule), np.random.default_rng(0)
    neutral = params["coefficients"]
    if trained:
        params = jax.tree.map(lambda x: x + 0.3 * rng.normal(size=x.shape), params)
    return params | {"coefficients": {k: x + coefficients.get(k, 0) for k, x in neutral.items()}}


@functools.partial(jax.jit, static_argnums=0)
def update(rule, params, batch, outputs):
    targets, _ = rule.targets(params, rule.init_state(), batch, outputs)
    loss = rule.loss(params, targets, batch, taken_heads(rule, batch, outputs.online))
    return targets, jax.numpy.where(batch.valid, loss, 0)


def shaped(**coefficients):
    """An optimiser's step, and what the rule makes of it."""
    rng = np.random.default_rng(0)
    shapes = {"torso_0": (5, 4), "torso_1": (4, 4), "head_logits": (4, 3), "head_q": (4, 3)}
    step = {k: {"w": rng.normal(size=x), "b": rng.normal(size=x[1])} for k, x in shapes.items()}
    layers = functools.partial(Network(NetworkSettings(), {}, 3).layers, step)
    inputs = StepInputs(step, None, step, None, None, 1.0, layers)
    return step, RULE.shape_step(params_with(**coefficients), inputs)[0]


def test_before_discovery_it_leaves_the_policy_and_the_step_alone():
    batch, outputs = case()
    targets, _ = update(RULE, params_with(), batch, outputs)
    assert_close(targets.policy, outputs.online["logits"][:-1])
    assert_close(*shaped())


@pytest.mark.parametrize("shift", [0.0, 0.7])
def test_each_horizons_return_matches_a_plain_loop(shift):
    batch, outputs = case("..T..")
    values = update(RULE, params_with(discount=shift), batch, outputs)[0].values
    reward = 0.25 * batch.reward[:, 0] / np.sqrt(np.mean(batch.reward**2))
    pi, mu = (softmax(x[:, 0], -1) for x in (outputs.online["logits"], batch.behaviour_logits))
    for head, discount, actual in [
        ("q", expit(logit(0.98) + shift), values.returns),
        ("horizons", 0.8, values.more.horizons[0].returns),
    ]:
        q, expected = np.array(unsquash(outputs.target[head][:, 0, :, 0])), np.zeros(5)
        for t in reversed(range(5)):
            ahead = pi[t + 1] @ q[t + 1]
            if t < 4:
                a = batch.action[t + 1, 0]
                trace = 0.8 * min(1, pi[t + 1, a] / mu[t + 1, a])
                ahead += trace * (expected[t + 1] - q[t + 1, a])
            expected[t] = reward[t] + (t != 2) * discount * ahead
        assert_close(actual[:, 0], expected, 1e-4)


@pytest.mark.parametrize("name", Coefficients._fields)
def test_each_coefficient_changes_the_loss_or_else_the_step(name):
    losses = [update(RULE, params_with(trained=True, **x), *case())[1] for x in ({}, {name: 0.3})]
    steps = [jax.flatten_util.ravel_pytree(x)[0] for x in shaped(**{name: 0.3})]
    changed = [float(abs(new - old).max()) > 1e-4 for old, new in (losses, steps)]
    assert changed == [name not in OF_STEP, name in OF_STEP]


def test_each_kind_of_layer_has_its_own_step():
    step, actual = shaped(step=np.log(2), policy_step=np.log(3), value_step=np.log(0.5))
    factors = {"torso_0": 2, "torso_1": 2, "head_logits": 6, "head_q": 1}
    assert_close(actual, {k: {j: factors[k] * x for j, x in step[k].items()} for k in step})


def test_meta_gradients_reach_the_meta_network_and_no_coefficient():
    batch, outputs = case()
    total = jax.jit(jax.grad(lambda params: update(RULE, params, batch, outputs)[1].sum()))
    gradient = total(params_with(trained=True))
    assert not any(gradient.pop("coefficients").values())
    assert all(any(x.any() for x in layer.values()) for layer in gradient.values())


def test_without_action_values_no_hand_written_return_reaches_the_meta_network():
    rule = disco.make_rule("broad", {"action_values": False})
    values = update(rule, params_with(rule, bonus=0.5), *case(rule=rule))[0].values
    assert set(rule.heads(3)) == {"y", "z"}
    assert not values.advantage.any()
    assert not values.q_advantage.any()
    assert values.reward.any()
