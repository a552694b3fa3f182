"""Two rivals: PPO with RND, and the control with its weights as settings."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from builders import KEY, MORE_RULES, SMALL_DISCO, assert_close, random_outputs, randomized, spell

import disco
from disco._src.maths.transforms import squash, unsquash
from disco._src.rules.novelty import Novelty


def case(rule, *trajectories):
    rng = np.random.default_rng(0)
    batch = randomized(spell(*trajectories), rng)
    batch = dataclasses.replace(batch, observation=rng.normal(size=(*batch.first.shape, 3)))
    return batch, random_outputs(rule, batch, rng)


def targets(rule, batch, outputs):
    def compute():
        return rule.targets(rule.init_params(KEY), rule.init_state(), batch, outputs)[0]

    return jax.jit(compute)()


@pytest.mark.parametrize("width", [12, 700])
def test_what_was_seen_often_is_less_new_than_what_was_seen_once(width):
    states = {"cell": np.eye(width, dtype=bool)[[0, 1, 2, width - 1]]}
    measure, novelty = jax.jit(Novelty.measure), Novelty.untrained()
    every_state = jax.tree.map(lambda x: x[None], states)
    error, novelty = measure(novelty, every_state, np.ones((1, 4), bool), 1e-2)
    assert error.max() < 5 * error.min()
    for _ in range(150):  # The last is now a padding step, which teaches nothing.
        error, novelty = measure(novelty, every_state, np.array([[1, 1, 1, 0]], bool), 1e-2)
    assert error[0, 3] > 100 * error[0, :3].max()


def test_observations_are_whitened_by_the_moments_of_all_so_far():
    x, novelty = np.random.default_rng(0).normal(3, [1, 10], (5, 4, 6, 2)), Novelty.untrained()
    for batch in x:
        _, novelty = jax.jit(Novelty.measure)(novelty, batch, np.ones((4, 6), bool), 0.0)
    assert_close((novelty.mean[:2], novelty.variance[:2]), (x.mean((0, 1, 2)), x.var((0, 1, 2))))


def test_without_its_bonus_rnd_has_ppos_advantages():
    rnd = disco.make_rule("ppo_rnd", {"bonus": 0})
    batch, outputs = case(rnd, ".C_..T.", "..T_..C")
    ours, ppo = (targets(x, batch, outputs) for x in (rnd, disco.make_rule("ppo")))
    assert_close(ours[:3], tuple(ppo))
    with_bonus = targets(disco.make_rule("ppo_rnd"), batch, outputs)
    assert np.abs(with_bonus.advantage - ppo.advantage).max() > 0.01


def test_the_return_of_novelty_runs_on_across_endings():
    rnd = disco.make_rule("ppo_rnd", {"novelty_discount": 0.5, "trace_decay": 1})
    batch, outputs = case(rnd, ".T.")
    batch = dataclasses.replace(batch, observation=np.ones((4, 1, 3)))  # None is newer than usual.
    outputs = disco.Outputs(outputs.online | {"novelty_value": squash(jnp.full((4, 1), 8.0))})
    assert_close(unsquash(targets(rnd, batch, outputs).novelty_value[:, 0]), [1, 2, 4], 1e-3)


def test_the_control_starts_as_the_hand_written_policy_and_its_weights_act():
    settings = SMALL_DISCO | {"hand_written_policy": True}
    batch, outputs = case(MORE_RULES["control"], ".C_..T.")
    outputs = dataclasses.replace(outputs, rate_share=0.5)
    before = targets(MORE_RULES["control"], batch, outputs).policy
    assert_close(targets(disco.make_rule("control", settings), batch, outputs).policy, before)
    changed = disco.make_rule("control", settings | {"final_entropy_weight": 2.1})
    log_policy = jax.nn.log_softmax(outputs.online["logits"][:-1])
    assert_close(targets(changed, batch, outputs).policy, before - 0.5 * 2 * 0.1 * log_policy)
    assert disco.load_rule("control").rule.settings.hand_written_policy
