"""What every policy distribution must do. Each case lists the actions that it may take."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from builders import KEY, MORE_RULES, RULES, assert_close, random_outputs, randomized, spell

import disco

CASES = {
    "categorical": (None, [0, 1, 2, 3]),
    "masked": (np.array([True, False, True, True]), [0, 2, 3]),
    "one legal action": (np.array([False, False, True, False]), [2]),
}
every_case = pytest.mark.parametrize(("legal", "support"), CASES.values(), ids=CASES)


def policy(legal, seed=0, scale=1.0):
    """A batch [2, 3]."""
    logits = scale * np.random.default_rng(seed).normal(size=(2, 3, 4))
    return disco.policy_distribution({"logits": jnp.asarray(logits)}, legal)


def log_probs(distribution, support):
    """[S, 2, 3]"""
    return np.stack([distribution.log_prob(np.full((2, 3), action)) for action in support])


@every_case
def test_entropy_kl_and_mode_follow_from_log_prob(legal, support):
    p, q = policy(legal), policy(legal, seed=1)
    log_p, log_q = log_probs(p, support), log_probs(q, support)
    assert_close(np.exp(log_p).sum(0), np.ones((2, 3)))
    assert_close(p.entropy(), -(np.exp(log_p) * log_p).sum(0))
    assert_close(p.kl(q), (np.exp(log_p) * (log_p - log_q)).sum(0))
    assert (p.mode() == np.array(support)[log_p.argmax(0)]).all()


@every_case
def test_samples_follow_log_prob_whether_their_noise_is_drawn_singly_or_ahead(legal, support):
    p = policy(legal)
    singly = jax.vmap(p.sample)(jax.random.split(KEY, 20_000))
    for samples in (singly, jax.vmap(p.sample_with)(p.noise(KEY, (20_000,)))):
        assert np.isin(samples, support).all()
        frequency = np.stack([np.mean(samples == action, axis=0) for action in support])
        assert_close(frequency, np.exp(log_probs(p, support)), 0.012)


@every_case
def test_it_is_a_pytree_whose_gradients_stay_finite_when_it_is_nearly_certain(legal, support):
    def everything(p, q):
        return jnp.sum(p.entropy() + p.kl(q) + q.kl(p) + p.log_prob(q.mode()))

    value, gradients = jax.jit(jax.value_and_grad(everything, (0, 1)))(
        policy(legal, 0, 1e4), policy(legal, 1)
    )
    assert all(np.isfinite(x).all() for x in jax.tree.leaves((value, gradients)))


def trained(rule, batch, outputs):
    params = jax.jit(rule.init_params)(KEY)
    trainer = disco.Trainer(rule, params, lambda params, *_: params, optax.sgd(1.0))
    return jax.jit(trainer.update)(trainer.init(outputs.online), batch).params


@pytest.mark.parametrize("name", ["ppo", "actor_critic", "lpo", "disco"])
def test_the_taken_actions_log_probability_can_stand_for_all_the_logits(name):
    rule, rng = (RULES | MORE_RULES)[name], np.random.default_rng(0)
    dense = randomized(spell("..T.", ".C_.", num_actions=5), rng)
    taken = disco.policy_distribution({"logits": dense.behaviour_logits}).log_prob(dense.action)
    sparse = dataclasses.replace(dense, behaviour_logits=None, behaviour_log_prob=taken)
    outputs = random_outputs(rule, dense, rng)
    if name == "disco":
        with pytest.raises(disco.InputError, match="every action's probability"):
            trained(rule, sparse, outputs)
    else:
        assert_close(trained(rule, sparse, outputs), trained(rule, dense, outputs))
