"""The objectives for groups, at points that were worked out by hand.

One group has the rewards 1, 0, so advantages of 1, -1, and episodes of 2 and 1 steps. In a second
both episodes have 1 step, and they tie. Every action had the probability 1/4.
"""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from builders import KEY, spell

import disco
from disco._src.agents import minibatches
from disco._src.maths.groups import with_groups
from disco._src.maths.statistics import masked_mean
from disco._src.rules.groups.group_objective import FEATURES

BATCH = with_groups(
    dataclasses.replace(
        spell(".T", "T_", "T_", "T_", num_actions=2),
        action=np.zeros((2, 4), int),
        reward=np.float32([[0, 0, 1, 1], [1, 0, 0, 0]]),
        behaviour_log_prob=np.full((2, 4), np.log(0.25), np.float32),
    ),
    np.array([0, 0, 1, 1]),
)


def objective(kind, ratios, params=None, **settings):
    """Its value, and its derivative by the log-probability of each of the first group's steps."""
    rule = disco.make_rule(kind, {"entropy_cost": 0} | settings)
    params = params or rule.init_params(KEY)

    def value(log_ratios):
        p = 0.25 * jnp.exp(jnp.zeros((2, 4)).at[(0, 1, 0), (0, 0, 1)].set(log_ratios))
        heads = {"logits": jnp.log(jnp.stack([p, 1 - p], axis=-1))}
        targets, _ = rule.targets(params, None, BATCH, disco.Outputs(heads))
        return -masked_mean(rule.loss(params, targets, BATCH, heads), BATCH.valid)

    return jax.value_and_grad(value)(jnp.log(jnp.array(ratios)))


ROOT = (1.25 * 0.9) ** 0.5  # 1.06


@pytest.mark.parametrize(
    ("kind", "ratios", "settings", "value", "derivatives"),
    [
        # A mean over each episode, and then over 4. 1.25 is clipped to 1.2, and 0.7 to 0.8.
        ("grpo", [1.25, 0.9, 0.7], {}, ((1.2 + 0.9) / 2 - 0.8) / 4, [0, 0.9 / 8, 0]),
        ("grpo", [0.5, 1.0, 1.5], {}, ((0.5 + 1) / 2 - 1.5) / 4, [0.5 / 8, 1 / 8, -1.5 / 4]),
        # Advantages of ±1/2, and a sum over 4 episodes × 2 steps.
        ("dr_grpo", [1.25, 0.9, 1.5], {}, (1.2 + 0.9 - 1.5) / 16, [0, 0.9 / 16, -1.5 / 16]),
        # A mean over the 3 steps of the group that does not tie. The upper clip is 1.28.
        ("dapo", [1.25, 1.3, 0.75], {}, (1.25 + 1.28 - 0.8) / 3, [1.25 / 3, 0, 0]),
        # A mean over all 5 steps of min(r, 2) A log π. No step loses its gradient.
        (
            "cispo",
            [3.0, 1.0, 0.5],
            {"max_ratio": 2},
            (2 * np.log(0.75) + np.log(0.25) - 0.5 * np.log(0.125)) / 5,
            [2 / 5, 1 / 5, -0.5 / 5],
        ),
        # Each episode's geometric mean is clipped to [0.95, 1.07], whatever its steps' ratios.
        ("gspo", [1.25, 0.9, 0.9], {}, (ROOT - 0.95) / 4, [ROOT / 8, ROOT / 8, 0]),
        ("gspo", [1.25, 1.0, 1.5], {}, (1.07 - 1.5) / 4, [0, 0, -1.5 / 4]),
    ],
)
def test_an_objective_and_its_gradient(kind, ratios, settings, value, derivatives):
    found = objective(kind, ratios, **settings)
    np.testing.assert_allclose(np.hstack(found), [value, *derivatives], atol=2e-6)


def test_the_learned_objective_starts_as_cispo_and_scales_each_steps_gradient():
    ratios = [np.exp(0.5), 1.0, np.exp(-0.25)]
    plain = objective("cispo", ratios)[1]
    np.testing.assert_allclose(objective("group_objective", ratios)[1], plain, rtol=1e-6)

    def weights(**named):
        return np.array([named.get(name, 0.0) for name in FEATURES])

    # The log-ratios are 2, 0 and -1 units. The better episode's mean is 1, and the group's is 1/2.
    better = weights(**{"step's rise": -1.0, "episode's rise": 0.5, "group's mean": 9.0})
    worse = weights(**{"step's fall": -0.5, "probability": 1.0})
    found = objective("group_objective", ratios, {"gain": {"better": better, "worse": worse}})[1]
    gains = np.exp([-2 + 0.5, 0.5, -0.5 + 2 * 0.25 * ratios[2] - 1])
    np.testing.assert_allclose(found, gains * plain, rtol=1e-5)


def test_minibatches_keep_episodes_whole_for_a_rule_that_reads_them_so():
    order = minibatches.shuffle(KEY, BATCH, epochs=1, minibatches=2, whole=True)
    assert sorted(np.ravel(order)) == [0, 1, 2, 3]
    part, _ = minibatches.take(BATCH, None, order[0], whole=True)
    np.testing.assert_array_equal(part.reward, BATCH.reward[:, order[0]])

    shapes = []

    class Recording(type(disco.make_rule("gspo"))):
        def loss(self, params, targets, rollout, heads):
            shapes.append(rollout.valid.shape)
            return super().loss(params, targets, rollout, heads)

    sizes = {"group_size": 4, "num_envs": 8, "rollout_length": 7, "minibatches": 2}
    agent = disco.Agent(
        disco.make_env("tools/find_word"), Recording(), disco.AgentSettings(**sizes)
    )
    jax.eval_shape(lambda: agent.step({}, None, agent.init(None, KEY), KEY))
    assert shapes == [(7, 4)]


@pytest.mark.parametrize("settings", [{"entropy_cost": 0.3}, {"kl_cost": 0.3, "forward_kl": True}])
def test_dapos_entropy_bonus_and_kl_move_a_group_that_ties(settings):
    """Both are means over all 5 steps, of which the last two episodes' are tied."""
    rule = disco.make_rule("dapo", {"entropy_cost": 0} | settings)

    def logits(x):
        return {"logits": jnp.stack([x, jnp.zeros_like(x)], axis=-1)}

    def loss(x):
        reference = logits(jnp.zeros((3, 4))) if "kl_cost" in settings else None
        targets, _ = rule.targets({}, None, BATCH, disco.Outputs(logits(x), reference))
        return masked_mean(rule.loss({}, targets, BATCH, logits(x)), BATCH.valid)

    p = 1 / (1 + np.exp(-1))  # At a logit of 1, and beside a reference of 1/2.
    slope = p - 0.5 if "kl_cost" in settings else p * (1 - p)
    found = jax.grad(loss)(jnp.ones((2, 4)))[0, 2:]
    np.testing.assert_allclose(found, [0.3 * slope / 5] * 2, rtol=1e-5)
