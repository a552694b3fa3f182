"""Returns of every kind, against arithmetic and against the papers' sums written as loops."""

import dataclasses

import hypothesis
import hypothesis.strategies as st
import jax
import numpy as np
import pytest
from builders import assert_close, randomized, spell
from scipy.special import softmax

from disco._src.maths import returns
from disco._src.maths.distributions import behaviour_policy, policy_distribution

retrace, vtrace = jax.jit(returns.retrace), jax.jit(returns.vtrace)


def retrace_on_policy(batch, v, discount):
    q = np.repeat(v[..., None], 2, axis=-1)
    return retrace(batch, behaviour_policy(batch), q, v, discount, 1.0)


def vtrace_on_policy(batch, v, discount):
    return vtrace(batch, behaviour_policy(batch), v, discount, 1.0)[0]


def whole_lambda_returns(batch, v, discount):
    return returns.lambda_returns(batch, v, discount, 1.0)


@pytest.fixture(params=[retrace_on_policy, vtrace_on_policy, whole_lambda_returns])
def targets(request):
    def compute(pattern, reward, values, discount):
        v = np.array(values, np.float32)[:, None]
        return np.asarray(request.param(spell(pattern, reward=reward), v, discount))[:, 0]

    return compute


def test_discounted_returns_up_to_a_termination(targets):
    assert_close(targets("..T", [10, 20, 30], [3, 1, 4, 100], 0.5), np.array([27.5, 35, 30]))


def test_truncation_bootstraps_from_the_final_observation(targets):
    assert targets("C_.", 1, [0, 5, 100, 100], 0.9)[0] == pytest.approx(5.5)


def test_nothing_bootstraps_across_a_termination(targets):
    assert targets("T..", 1, [0, 100, 100, 100], 0.9)[0] == pytest.approx(1)
    assert targets("T_.", 1, [0, 5, 100, 100], 0.9)[0] == pytest.approx(1)


def test_a_truncation_on_the_last_step_is_like_any_other(targets):
    assert_close(targets(".C", 1, [0, 0, 5], 0.9), np.array([1 + 0.9 * 5.5, 5.5]))
    assert_close(targets(".C_.", 1, [0, 0, 5, 100, 100], 0.9)[:2], np.array([1 + 0.9 * 5.5, 5.5]))


PATTERNS = st.lists(st.sampled_from([".", ".", "T", "C_", "T_"]), min_size=8, max_size=8).map(
    lambda parts: "".join(parts)[:8]
)


def random_case(pattern, seed):
    rng = np.random.default_rng(seed)
    batch = randomized(spell(pattern, num_actions=3), rng)
    logits, q = rng.normal(size=(8, 1, 3)), rng.normal(size=(9, 1, 3))
    steps = np.arange(8)
    ratio = (softmax(logits, -1) / softmax(batch.behaviour_logits, -1))[
        steps, 0, batch.action[:, 0]
    ]
    return batch, logits, q, rng.normal(size=(9, 1)), np.minimum(ratio, 1)


def episode_from(pattern, start):
    """The steps from `start` to the end of its episode, or of the rollout."""
    for step in range(start, len(pattern)):
        yield step
        if pattern[step] != ".":
            return


@hypothesis.given(PATTERNS, st.integers(0, 999))
def test_retrace_is_the_sum_of_weighted_errors(pattern, seed):
    batch, logits, q, v, ratio = random_case(pattern, seed)
    ours = np.asarray(
        retrace(batch, policy_distribution({"logits": logits}, batch.legal_actions), q, v, 0.9, 0.8)
    )[:, 0]
    q_taken = q[np.arange(8), 0, batch.action[:, 0]]
    error = batch.reward[:, 0] + 0.9 * ~batch.terminated[:, 0] * v[1:, 0] - q_taken
    for t in np.flatnonzero(batch.valid):
        expected = q_taken[t] + sum(
            np.prod(0.9 * 0.8 * ratio[t + 1 : s + 1]) * error[s] for s in episode_from(pattern, t)
        )
        assert ours[t] == pytest.approx(expected, abs=1e-4)


@hypothesis.given(PATTERNS, st.integers(0, 999))
def test_vtrace_is_the_sum_of_weighted_errors(pattern, seed):
    batch, logits, _, v, ratio = random_case(pattern, seed)
    ours, advantage = (
        np.asarray(x)[:, 0]
        for x in vtrace(
            batch, policy_distribution({"logits": logits}, batch.legal_actions), v, 0.9, 0.8
        )
    )
    v = v[:, 0]
    error = batch.reward[:, 0] + 0.9 * ~batch.terminated[:, 0] * v[1:] - v[:-1]
    for t in np.flatnonzero(batch.valid):
        expected = sum(
            np.prod(0.9 * 0.8 * ratio[t:s]) * ratio[s] * error[s] for s in episode_from(pattern, t)
        )
        assert ours[t] - v[t] == pytest.approx(expected, abs=1e-4)
        # With λ in the bootstrap too, the advantage is that same sum.
        assert advantage[t] == pytest.approx(expected, abs=1e-4)


def test_the_importance_ratio_leaves_out_illegal_actions():
    # Among the legal actions the two policies agree, so the trace is not cut.
    batch = dataclasses.replace(
        spell("..T", reward=[10, 20, 30], num_actions=3),
        action_mask=np.tile([True, False, True], (4, 1, 1)),
    )
    logits = np.tile([0.0, 9.0, 0.0], (3, 1, 1))
    assert vtrace(
        batch,
        policy_distribution({"logits": logits}, batch.legal_actions),
        np.zeros((4, 1)),
        0.5,
        1.0,
    )[0][0, 0] == pytest.approx(27.5)
