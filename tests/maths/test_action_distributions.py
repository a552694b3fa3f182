"""Gaussian and factored policies, and sampled candidates, against SciPy and arithmetic."""

import dataclasses
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from builders import KEY, assert_close, spell
from scipy import integrate, special, stats

import disco
from disco._src.agents.candidates import among_candidates
from disco._src.maths.distributions import weigh_candidates

MEAN, STD = 0.4, 0.8
DRAW = stats.norm(MEAN, STD)
CLIPPED, SQUASHED = disco.Box(-1, 3), disco.Box(-1, 3, squashed=True)  # Centre 1, scale 2.


def gaussian(box, mean=MEAN, std=STD):
    return disco.policy_distribution({"logits": jnp.array([mean, np.log(std)])}, None, box)


def log_prob(policy, action):
    return float(policy.log_prob(jnp.array([action])))


@pytest.mark.parametrize(
    ("box", "action", "expected"),
    [
        (CLIPPED, 2.0, DRAW.logpdf(0.5) - np.log(2)),
        (CLIPPED, 3.0, DRAW.logsf(1)),
        (CLIPPED, -1.0, DRAW.logcdf(-1)),
        (SQUASHED, 2.0, DRAW.logpdf(np.arctanh(0.5)) - np.log(2 * (1 - 0.5**2))),
        (SQUASHED, 3.0, DRAW.logsf(np.arctanh(0.999))),
        (disco.Box(-np.inf, np.inf), 7.0, DRAW.logpdf(7)),
        (disco.Box(0, np.inf), 0.0, DRAW.logcdf(0)),
        (disco.Box(0, np.finfo(np.float32).max, squashed=True), 2.0, DRAW.logpdf(2)),
        (disco.Box(5, 5), 5.0, 0),
    ],
)
def test_log_probabilities_are_known(box, action, expected):
    assert log_prob(gaussian(box), action) == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("box", [CLIPPED, SQUASHED], ids=["clipped", "squashed"])
def test_samples_follow_log_prob(box):
    policy = gaussian(box)
    samples = jax.vmap(policy.sample_with)(policy.noise(KEY, (100_000,)))
    assert box.holds(np.asarray(samples))
    for low, high in itertools.pairwise([-0.99, 0, 1, 2, 2.99]):
        grid = np.linspace(low, high, 2001)
        mass = np.trapezoid(np.exp(policy.log_prob(grid[:, None])), grid)
        assert np.mean((samples > low) & (samples < high)) == pytest.approx(mass, abs=0.005)
    if not box.squashed:
        assert np.mean(samples == 3) == pytest.approx(np.exp(log_prob(policy, 3.0)), abs=0.005)


def test_entropy_kl_and_mode_are_known():
    other = stats.norm(-0.3, 1.7)
    kl = integrate.quad(lambda x: DRAW.pdf(x) * (DRAW.logpdf(x) - other.logpdf(x)), -9, 9)[0]
    assert gaussian(SQUASHED).kl(gaussian(SQUASHED, -0.3, 1.7)) == pytest.approx(kl, rel=1e-4)
    assert gaussian(CLIPPED).entropy() == pytest.approx(DRAW.entropy() + np.log(2))
    slope = integrate.quad(lambda x: DRAW.pdf(x) * np.log(2 / np.cosh(x) ** 2), -9, 9)[0]
    assert gaussian(SQUASHED).entropy() == pytest.approx(DRAW.entropy() + slope, abs=1e-3)
    assert gaussian(CLIPPED, mean=4).mode() == 3
    assert gaussian(SQUASHED).mode() == pytest.approx(1 + 2 * np.tanh(MEAN))


@pytest.mark.parametrize("box", [CLIPPED, SQUASHED], ids=["clipped", "squashed"])
def test_gradients_stay_finite_far_from_the_mean(box):
    def total(logits):
        policy = disco.policy_distribution({"logits": logits}, None, box)
        return policy.log_prob(jnp.array([[-1.0], [0.0], [3.0]])).sum() + policy.entropy()

    logits = jnp.array(list(itertools.product([-300.0, 0, 300], [-7.0, 0, 2])))
    assert np.isfinite(jax.vmap(jax.grad(total))(logits)).all()


@pytest.mark.parametrize("sizes", [(2, 3, 1), (3, 3)])
def test_independent_parts_are_the_product_of_their_masked_policies(sizes):
    space, legal = disco.MultiDiscrete(sizes), np.array([1, 1, 0, 1, 1, 1], bool)
    p, q = np.random.default_rng(0).normal(size=(2, 6))
    actions = np.array(list(itertools.product(*map(range, sizes))))

    def joint(logits):
        parts = np.split(np.where(legal, logits, -np.inf), np.cumsum(sizes)[:-1])
        return np.prod([special.softmax(x)[actions[:, i]] for i, x in enumerate(parts)], axis=0)

    policy, other = (disco.policy_distribution({"logits": x}, legal, space) for x in (p, q))
    assert_close(np.exp(jax.vmap(policy.log_prob)(actions)), joint(p))
    assert_close(policy.entropy(), stats.entropy(joint(p)))
    assert_close(policy.kl(other), stats.entropy(joint(p), joint(q)))
    assert policy.mode().tolist() == actions[joint(p).argmax()].tolist()
    samples = jax.vmap(policy.sample_with)(policy.noise(KEY, (20_000,)))
    assert_close((samples[:, None] == actions).all(-1).mean(0), joint(p), 0.012)


def test_weights_over_candidates_give_the_means_of_each_policy():
    box, count = disco.Box(-np.inf, np.inf), 20_000
    acted, now, target = (np.float32([[[mean, 0]]]) for mean in (-0.5, 0.0, 0.4))
    batch = dataclasses.replace(
        spell("."), action=np.float32([[[0.25]]]), behaviour_logits=acted, action_space=box
    )
    seen = among_candidates(batch, np.concatenate([now, now]), count, KEY)
    drawn = seen.candidates.action[0, 0, :, 0]
    assert drawn[seen.action[0, 0]] == 0.25
    weighed = weigh_candidates(seen.candidates, np.concatenate([target, target]), box)
    assert special.softmax(weighed[0, 0]) @ drawn == pytest.approx(0.4, abs=0.03)
    assert special.softmax(seen.behaviour_logits[0, 0]) @ drawn == pytest.approx(-0.5, abs=0.03)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: disco.Box(1, 0), "low must be at most high"),
        (lambda: disco.Box(np.nan, 0), "low must be at most high"),
        (lambda: disco.Box([0, 0], [1, 1, 1]), "of one shape"),
        (lambda: disco.Box(np.zeros(40_000), 1), "80,000 numbers"),
        (lambda: disco.MultiDiscrete([2, 0]), "positive integers"),
        (lambda: disco.MultiDiscrete([2.5]), "positive integers"),
    ],
)
def test_a_wrong_space_is_refused(make, message):
    with pytest.raises(disco.InputError, match=message):
        make()
