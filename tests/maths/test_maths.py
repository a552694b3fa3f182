"""Distributions, value transforms, running statistics and the agents' optimiser."""

import functools

import hypothesis
import hypothesis.strategies as st
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.special
from builders import assert_close, assert_identical

from disco._src.core.packing import pack
from disco._src.maths import categorical, transforms
from disco._src.maths.linear import affine
from disco._src.maths.optimizers import agent_optimizer, clip_by_norm
from disco._src.maths.statistics import Moments, masked_mean

WITH_IMPOSSIBLE_ACTION = np.array([0.0, 0.0, -np.inf], np.float32)


def test_an_impossible_action_adds_no_entropy_or_divergence():
    logits = WITH_IMPOSSIBLE_ACTION
    assert categorical.entropy(logits) == pytest.approx(0.6931, abs=1e-4)
    assert categorical.kl(logits, logits) == 0


@pytest.mark.parametrize("derivative", [jax.grad, jax.hessian])
def test_an_impossible_action_leaves_derivatives_finite(derivative):
    def both(logits):
        return categorical.entropy(logits) + categorical.kl(logits, logits[np.array([1, 0, 2])])

    assert np.isfinite(jax.jit(derivative(both))(WITH_IMPOSSIBLE_ACTION)).all()


def test_kl_runs_from_its_first_argument_to_its_second():
    expected = 0.9 * np.log(0.9 / 0.5) + 0.1 * np.log(0.1 / 0.5)
    assert categorical.kl(np.log([0.9, 0.1]), np.zeros(2)) == pytest.approx(expected, rel=1e-5)


def test_at_action_picks_along_the_axis_after_the_batch():
    values = np.arange(24.0).reshape(2, 3, 4)
    assert_close(categorical.at_action(values, jnp.array([2, 0])), values[[0, 1], [2, 0]])


def test_squash_and_its_inverse_keep_float32_precision():
    assert transforms.squash(jnp.array(-8.0)) == pytest.approx(-2.008)
    values = jnp.array([-5e4, -3.0, -0.25, 0.0, 0.5, 17.0, 9e4])
    assert_close(transforms.unsquash(transforms.squash(values)), values, 3e-6)


def test_a_value_is_split_between_its_two_nearest_bins():
    # h(3) = 1.003, and the bins are -4, -2, 0, 2 and 4.
    assert_close(
        transforms.value_to_bins(jnp.array(3.0), 4, 5), np.array([0, 0, 0.4985, 0.5015, 0])
    )


def test_values_beyond_the_bins_fall_in_the_outermost():
    bins = transforms.value_to_bins(jnp.array([-1e9, 1e9]), 4, 5)
    assert bins.tolist() == [[1, 0, 0, 0, 0], [0, 0, 0, 0, 1]]


def test_bins_give_their_value_back():
    values = jnp.array([-700.0, -1.5, 0.0, 0.3, 42.0])
    logits = jnp.log(transforms.value_to_bins(values, 300, 601))
    assert_close(transforms.value_from_bins(logits, 300), values, 1e-4)


def test_a_masked_mean_ignores_even_nan_and_is_zero_over_nothing():
    x = jnp.array([1.0, np.nan, 5.0])
    assert masked_mean(x, jnp.array([True, False, True])) == 3
    assert masked_mean(x, jnp.zeros(3, bool)) == 0


def test_moments_are_debiased_moving_averages_of_the_valid_entries():
    moments = Moments.zero().update(jnp.array([1.0, 3.0, 99.0]), jnp.array([1, 1, 0], bool), 0.5)
    assert (moments.mean, moments.deviation) == pytest.approx((2, 1), abs=1e-5)
    assert moments.update(jnp.array([8.0]), jnp.array([False]), 0.5) == moments
    assert moments.update(jnp.array([8.0]), jnp.array([True]), 0.5).mean == pytest.approx(6)


def test_zero_variance_normalises_to_something_finite():
    x = jnp.full(4, 0.3)
    assert np.abs(Moments.zero().update(x, jnp.ones(4, bool), 0.99).normalize(x)).max() < 0.1


def test_the_agents_adam_steps_as_optax_does():
    ours, theirs = agent_optimizer("adam", 0.1, 100.0, 1e-8, 1e-4), optax.adam(0.1, eps_root=1e-4)
    states = ours.init(jnp.zeros(3)), theirs.init(jnp.zeros(3))
    for gradient in np.random.default_rng(0).normal(size=(5, 3)).astype(np.float32):
        steps, states = zip(
            ours.update(gradient, states[0]), theirs.update(gradient, states[1]), strict=True
        )
        assert_close(*steps)


def test_updates_are_clipped_before_the_learning_rate():
    optimizer = agent_optimizer("sgd", 0.1, max_update=1.0)
    gradient = jnp.array([0.5, -30.0])
    assert_close(optimizer.update(gradient, optimizer.init(gradient))[0], np.array([-0.05, 0.1]))


def test_weight_decay_and_clipping_step_as_optaxs_adamw_does():
    ours = agent_optimizer("adam", 0.1, 100.0, weight_decay=0.3, max_gradient_norm=2.0)
    theirs = optax.chain(optax.clip_by_global_norm(2.0), optax.adamw(0.1, weight_decay=0.3))

    def descend(optimizer):
        params = jnp.array([1.0, -2.0])
        state = optimizer.init(params)
        for gradient in jnp.array([[30.0, 40.0], [0.3, -0.1]]):
            step, state = optimizer.update(gradient, state, params)
            params += step
        return params

    assert_close(*(jax.jit(descend, static_argnums=0)(optimizer) for optimizer in (ours, theirs)))


def test_clipping_has_a_finite_derivative_at_a_gradient_of_zero():
    derivative = jax.jacobian(lambda g: clip_by_norm(1.0).update(g, ())[0])(jnp.zeros(2))
    assert_close(derivative, np.eye(2))


@pytest.mark.parametrize("offset", [0, 1000])
def test_the_quick_forms_for_wide_distributions_are_the_plain_ones(offset):
    rng = np.random.default_rng(0)
    p, q = (offset + 5 * rng.normal(size=(2, 4, 50))).astype(np.float32)
    values = rng.normal(size=(50, 2)).astype(np.float32)
    log_p, log_q = (scipy.special.log_softmax(x.astype(float), axis=-1) for x in (p, q))
    assert_close(categorical.dense_kl(p, q), np.sum(np.exp(log_p) * (log_p - log_q), axis=-1))
    assert_close(categorical.expectation(p, values), np.exp(log_p) @ values)
    slope = jax.grad(lambda q: categorical.dense_kl(p, q).sum())(q)
    assert_close(slope, np.exp(log_q) - np.exp(log_p))


@hypothesis.given(st.lists(st.lists(st.integers(1, 3), max_size=3), min_size=1, max_size=4))
@hypothesis.settings(max_examples=10)
def test_a_packed_tree_unpacks_to_itself_even_when_stacked(shapes):
    rng = np.random.default_rng(0)
    tree = {str(i): rng.normal(size=shape).astype(np.float32) for i, shape in enumerate(shapes)}
    tree["narrow"] = np.ones(2, np.float16)
    assert_identical(pack(tree).unpack(), tree)
    twice = functools.partial(jax.tree.map, lambda x: np.stack([x, -x]))
    assert_identical(twice(pack(tree)).unpack(), twice(tree))


@pytest.mark.parametrize("varied", [(0, 1, 2), (0,), (1,), (2,)])
@pytest.mark.parametrize("outputs", [5, 2], ids=["widening", "narrowing"])
def test_a_small_affine_layer_has_the_plain_ones_derivatives(varied, outputs):
    rng, shapes = np.random.default_rng(0), [(2, 3, 4), (4, outputs), (outputs,)]
    inputs = [rng.normal(size=shape).astype(np.float32) for shape in shapes]

    def two_orders(layer):
        first = jax.grad(lambda *x: jnp.sin(layer(*x)).sum(), varied)
        return jax.jit(lambda *x: jax.jvp(first, x, x))(*inputs)

    assert_close(two_orders(affine), two_orders(lambda x, w, b: x @ w + b), 1e-4)
