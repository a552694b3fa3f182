"""What every rule must do, and the symmetries of the DiscoRL rule."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import tiny
from builders import (
    KEY,
    MORE_RULES,
    RULES,
    assert_close,
    initial_params,
    random_outputs,
    randomized,
    spell,
    taken_heads,
)
from scipy.special import softmax

from disco import InputError, Outputs, Trainer, make_rule
from disco._src.maths.statistics import masked_mean

TRAJECTORIES = (".C_..T.", "..T_..C", "_.TT...")
ALL_RULES = RULES | MORE_RULES
every_rule = pytest.mark.parametrize("rule", ALL_RULES.values(), ids=ALL_RULES)


@functools.partial(jax.jit, static_argnums=0)
def _update(rule, params, batch, outputs):
    targets, state = rule.targets(params, rule.init_state(), batch, outputs)

    def loss(heads):
        per_step = rule.loss(params, targets, batch, taken_heads(rule, batch, heads))
        return masked_mean(per_step, batch.valid), per_step

    gradient, per_step = jax.grad(loss, has_aux=True)(outputs.online)
    penalties = (
        rule.update_penalty(targets, batch, outputs),
        rule.validation_penalty(batch, taken_heads(rule, batch, outputs.online)),
    )
    seen = {"loss": jnp.where(batch.valid, per_step, 0), "state": state, "penalties": penalties}
    return targets, seen | {"gradient": gradient}


def update(rule, batch, outputs):
    """The targets, and all that the rest of the library sees of one update."""
    return jax.device_get(_update(rule, initial_params(rule), batch, outputs))


def case(rule, legal=(True, True, True), seed=0):
    rng = np.random.default_rng(seed)
    batch = randomized(spell(*TRAJECTORIES, num_actions=len(legal)), rng, np.tile(legal, (8, 3, 1)))
    return batch, random_outputs(rule, batch, rng)


def with_actions(rule, batch, outputs, order):
    """The same case, where the new action i is the old action `order[i]`."""
    order, declared = np.array(order), rule.heads(3)

    def reorder(heads):
        heads = {
            name: x[:, :, order] if name == "logits" or declared[name].per_action else x
            for name, x in heads.items()
        }
        return heads | ({"aux_pi": heads["aux_pi"][..., order]} if "aux_pi" in heads else {})

    batch = dataclasses.replace(
        batch,
        action=np.argmax(batch.action[..., None] == order, axis=-1).astype(np.int32),
        behaviour_logits=batch.behaviour_logits[..., order],
        action_mask=batch.action_mask[..., order],
    )
    return batch, Outputs(reorder(outputs.online), outputs.target and reorder(outputs.target))


@every_rule
def test_a_fillers_action_reward_and_logits_change_nothing(rule):
    (batch, outputs), (other, _) = case(rule), case(rule, seed=1)
    changed = dataclasses.replace(
        batch,
        action=np.where(batch.valid, batch.action, (batch.action + 1) % 3),
        reward=np.where(batch.valid, batch.reward, 1000 * other.reward),
        behaviour_logits=np.where(
            batch.valid[..., None], batch.behaviour_logits, other.behaviour_logits
        ),
    )
    assert_close(update(rule, changed, outputs)[1], update(rule, batch, outputs)[1], 1e-6)


@pytest.mark.parametrize("name", ["actor_critic", "ppo", "q_lambda", "disco", "residual_disco"])
def test_the_next_episode_changes_no_return_before_a_boundary(name):
    rule = RULES[name]

    def returns(batch, outputs):
        targets, _ = update(rule, batch, outputs)
        if hasattr(targets, "values"):
            return np.stack([targets.values.returns, targets.values.advantage], axis=-1)
        return getattr(targets, "value", targets)

    # The first trajectory's second episode opens at row 3, and the second's at row 4.
    def splice(early, late):
        if np.ndim(early) == 0:
            return early
        after = np.arange(len(early))[:, None] >= np.array([3, 4, 99])
        return np.where(after.reshape(after.shape + (1,) * (early.ndim - 2)), late, early)

    original = returns(*case(rule))
    changed = returns(*jax.tree.map(splice, case(rule), case(rule, seed=1)))
    assert_close((changed[:2, 0], changed[:3, 1]), (original[:2, 0], original[:3, 1]), 1e-6)
    assert np.abs(changed[3:, 0] - original[3:, 0]).min() > 0


@every_rule
def test_a_masked_action_is_as_if_it_did_not_exist(rule):
    batch, outputs = case(rule, legal=(True, False, True))
    _, masked = update(rule, batch, outputs)
    two_actions, two_outputs = with_actions(rule, batch, outputs, [0, 2])
    _, absent = update(rule, dataclasses.replace(two_actions, action_mask=None), two_outputs)
    for part in ("loss", "state", "penalties"):
        assert_close(masked[part], absent[part])
    assert not masked["gradient"]["logits"][..., 1].any()
    assert_close(masked["gradient"]["logits"][..., [0, 2]], absent["gradient"]["logits"])


@every_rule
def test_a_batch_of_nothing_but_fillers_is_harmless(rule):
    batch, outputs = case(rule)
    never = np.zeros_like(batch.valid)
    batch = dataclasses.replace(batch, valid=never, terminated=never, truncated=never)
    _, seen = update(rule, batch, outputs)
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(seen))
    assert not any(leaf.any() for leaf in seen["gradient"].values())


@every_rule
@pytest.mark.parametrize("reward", [0.0, 1e8], ids=["no variance", "beyond the bins"])
def test_extreme_rewards_leave_everything_finite(rule, reward):
    batch, outputs = case(rule)
    batch = dataclasses.replace(batch, reward=np.full_like(batch.reward, reward))
    result = update(rule, batch, jax.tree.map(np.zeros_like, outputs))
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(result))


@pytest.mark.parametrize("name", ["disco", "residual_disco"])
def test_permuting_the_actions_permutes_the_policy_target_and_nothing_else(name):
    rule = RULES[name]
    order, (batch, outputs) = [2, 0, 1], case(rule)
    before, seen_before = update(rule, batch, outputs)
    after, seen_after = update(rule, *with_actions(rule, batch, outputs, order))
    assert np.ptp(before.proposal.policy, axis=-1).mean() > 1e-3
    assert_close(after.policy, before.policy[..., order])
    assert_close((after.proposal.y, after.proposal.z), (before.proposal.y, before.proposal.z))
    assert_close(seen_after["loss"], seen_before["loss"])


def test_a_truncation_resets_the_backward_lstm_but_is_not_a_termination():
    rule = make_rule("disco", RULES["disco"].settings.model_dump() | {"trace_decay": 0.0})
    batch, outputs = case(rule)
    early = update(rule, batch, outputs)[0].proposal.y[:2, 0]

    # Swapping two later trajectories' tails keeps the batch's statistics as they are.
    def swap_tails(x):
        return np.concatenate([x[:3], x[3:, ::-1]]) if np.ndim(x) else x

    swapped = update(rule, *jax.tree.map(swap_tails, (batch, outputs)))[0]
    # The third trajectory's step 2 terminates, so no return there reads the swapped rows.
    assert_close(swapped.proposal.y[:2, 0], early)

    terminal = dataclasses.replace(batch, terminated=batch.terminated | batch.truncated)
    assert np.abs(update(rule, terminal, outputs)[0].proposal.y[:2, 0] - early).max() > 1e-3


def test_the_residual_policy_target_starts_from_the_agents_logits():
    rule = RULES["residual_disco"]
    batch, outputs = case(rule)
    targets, _ = update(rule, batch, outputs)
    assert_close(targets.policy, outputs.online["logits"][:-1] + targets.proposal.policy)


def test_the_actor_critics_loss_on_one_step():
    rule = make_rule("actor_critic", {"entropy_cost": 0.1, "value_cost": 2.0})
    batch = spell("T", "T", reward=3.0)
    batch = dataclasses.replace(batch, reward=np.array([[3.0, -3.0]], np.float32))
    outputs = Outputs({"logits": np.zeros((2, 2, 2)), "value": np.zeros((2, 2))})
    # The advantages are ±3 with a deviation of 3, and h(3) = 1.003.
    expected = np.array([[1, -1]]) * np.log(2) - 0.1 * np.log(2) + 1.003**2
    assert_close(update(rule, batch, outputs)[1]["loss"], expected)


@pytest.mark.parametrize(
    ("probability", "objective"),
    # The ratios are 1.1, 1.8 and 0.2. Only a change that the advantage favours is clipped.
    [(0.55, [1.1, -1.1]), (0.9, [1.2, -1.8]), (0.1, [0.2, -0.8])],
)
def test_ppos_loss_on_one_step(probability, objective):
    rule = make_rule("ppo", {"entropy_cost": 0.1, "value_cost": 2.0})
    batch = dataclasses.replace(spell("T", "T"), reward=np.array([[3.0, -3.0]], np.float32))
    policy = np.array([probability, 1 - probability])
    outputs = Outputs({"logits": np.tile(np.log(policy), (2, 2, 1)), "value": np.zeros((2, 2))})
    expected = -np.array([objective]) + 0.1 * np.sum(policy * np.log(policy)) + 1.003**2
    assert_close(update(rule, batch, outputs)[1]["loss"], expected)


def test_q_lambda_mixes_the_best_legal_value_with_the_rest_of_the_return():
    rule = make_rule("q_lambda", {"discount": 0.5, "trace_decay": 0.25})
    legal = np.array([[1, 1], [1, 0], [1, 1], [0, 0]], bool)[:, None]
    batch = dataclasses.replace(spell("..C", reward=[1, 2, 3]), action_mask=legal)
    q = np.array([[0, 0], [4, 100], [6, 8], [9, 9]], np.float32)[:, None]
    # A dead end is worth 0. Then 2 + (0.75 * 8 + 0.25 * 3) / 2, and 1 + (3 + 0.25 * 5.375) / 2.
    assert_close(
        update(rule, batch, Outputs({"logits": q}))[0][:, 0], np.array([3.171875, 5.375, 3])
    )


@pytest.mark.parametrize(("age", "epsilon"), [(0.0, 1.0), (0.1, 0.6), (0.2, 0.2), (0.9, 0.2)])
def test_q_lambda_explores_among_the_legal_actions_less_and_less(age, epsilon):
    rule = make_rule("q_lambda", {"final_epsilon": 0.2, "exploration_share": 0.2})
    logits = rule.behaviour(np.array([[1.0, -1e9, 2.0]]), np.array([[True, False, True]]), age)
    assert_close(softmax(logits, -1), np.array([[epsilon / 2, 0, 1 - epsilon / 2]]))


@pytest.mark.parametrize("name", ["ppo", "residual_disco"])
def test_a_trainer_descends_the_rules_loss_with_any_network(name):
    rule = RULES[name]
    batch, outputs = case(rule)
    # This network's parameters are its outputs.
    trainer = Trainer(rule, initial_params(rule), lambda params, *_: params, optax.sgd(1.0))
    before = trainer.init(outputs.online)._replace(target_params=outputs.target)
    after, seen = jax.jit(trainer.update)(before, batch), update(rule, batch, outputs)[1]
    assert_close(jax.tree.map(np.subtract, before.params, after.params), seen["gradient"])
    assert_close(after.rule_state, seen["state"])
    with pytest.raises(InputError, match=r"'logits' must be \(8, 3, 3\), and is \(7, 3, 3\)"):
        trainer.update(jax.tree.map(lambda x: x[1:], before._replace(rule_state=None)), batch)


def test_the_target_penalty_is_the_kl_from_the_target_networks_policy():
    settings = RULES["disco"].settings.model_dump()
    rule = make_rule("disco", settings | {"target_kl_penalty": 2.0, "target_mean_penalty": 0.0})
    batch, outputs = case(rule)
    targets, seen = update(rule, batch, outputs)
    p, q = softmax(outputs.target["logits"][:-1], -1), softmax(targets.policy, -1)
    assert_close(seen["penalties"][0], 2 * np.sum(p * np.log(p / q), -1)[batch.valid].mean())


@pytest.mark.parametrize(
    ("kind", "settings", "message"),
    [
        ("actor-critic", {}, "did you mean 'actor_critic'"),
        ("disco", {"discont": 0.9}, "'rule.discont'; did you mean 'rule.discount'"),
        ("disco", {"discount": 1.5}, "rule.discount = 1.5: should be less than or equal to 1"),
        ("games:Counter", {}, "is not a subclass of disco.Rule"),
        ("disco:Rule", {}, "cannot make the rule disco:Rule"),
    ],
)
def test_a_wrong_rule_is_explained(kind, settings, message):
    with pytest.raises(InputError, match=message):
        make_rule(kind, settings)


@pytest.mark.parametrize(
    ("ratio", "advantage", "drift"),
    [
        (2.0, 2.0, 2 - 2 * 0.761594),  # tanh 1
        (np.exp(-0.6), -1.0, 0.6 - 0.6 * 0.761594),
        (np.exp(-0.4), -3.0, 1.2 - 0.6 * 0.964028),  # tanh 2
        (0.5, 2.0, 0.0),  # A change that the advantage does not favour is free.
        (1.5, -1.0, 0.0),
        (1.0, 5.0, 0.0),
    ],
)
def test_dpos_drift_at_points_worked_by_hand(ratio, advantage, drift):
    assert make_rule("dpo").drift({}, np.log(ratio), advantage) == pytest.approx(drift, abs=1e-5)


def test_lpo_starts_as_ppo():
    batch, outputs = case(RULES["ppo"])
    lpo, ppo = (update(rule, batch, outputs)[1] for rule in (MORE_RULES["lpo"], RULES["ppo"]))
    assert_close(lpo, ppo, 2e-4)


@pytest.mark.parametrize("seed", range(3))
def test_any_lpo_drift_is_never_negative_and_is_flat_at_a_ratio_of_one(seed):
    rule, rng = MORE_RULES["lpo"], np.random.default_rng(seed)
    params = jax.tree.map(lambda x: rng.normal(size=x.shape), initial_params(rule))
    log_ratio, advantage = rng.normal(size=(2, 100))
    drift = rule.drift(params, log_ratio, advantage)
    assert drift.min() == 0 < drift.max()
    at_one, slope = jax.value_and_grad(lambda x: rule.drift(params, x, advantage).sum())(0 * drift)
    assert at_one == 0
    assert not slope.any()


def test_lpg_weighs_the_log_probability_by_what_follows_in_the_same_episode():
    rule = MORE_RULES["lpg"]
    batch, outputs = case(rule)
    targets, seen = update(rule, batch, outputs)
    direction = np.eye(3)[batch.action] - softmax(outputs.online["logits"][:-1], -1)
    expected = (batch.valid * targets.weight / batch.valid.sum())[..., None] * direction
    assert_close(-seen["gradient"]["logits"][:-1], expected)

    def weights_with_a_prize_at(step):
        reward = batch.reward + 5 * (np.arange(7) == step)[:, None]
        return update(rule, dataclasses.replace(batch, reward=reward), outputs)[0].weight[0, 1]

    # The second trajectory's first episode ends at step 2.
    assert weights_with_a_prize_at(2) != targets.weight[0, 1] == weights_with_a_prize_at(4)


@pytest.mark.parametrize(
    ("switch", "heads_gone", "layers_gone"),
    [
        ("predictions", {"y", "z"}, {"y_target", "z_target", "encoder_y_hidden"}),
        ("action_values", {"q"}, set()),
        ("aux_policy", {"aux_pi"}, set()),
        ("lifetime_network", set(), {"gate", "lifetime_lstm/linear", "lifetime_encoder_block_0"}),
    ],
)
def test_an_ablation_removes_its_part(switch, heads_gone, layers_gone):
    whole = RULES["disco"]
    rule = make_rule("disco", whole.settings.model_dump() | {switch: False})
    assert whole.heads(2).keys() - rule.heads(2).keys() == heads_gone
    assert (
        layers_gone <= initial_params(whole).keys() - jax.eval_shape(rule.init_params, KEY).keys()
    )


def test_without_action_values_no_return_reaches_the_network():
    values = update(MORE_RULES["no_values"], *case(MORE_RULES["no_values"]))[0].values
    assert not np.any([values.v[1:], values.advantage, values.normalized_advantage])


def test_the_controls_policy_target_on_one_step():
    rule = make_rule(
        "disco", RULES["mixed_disco"].settings.model_dump() | {"hand_written_policy": True}
    )
    batch = dataclasses.replace(spell("T", "T"), reward=np.array([[3.0, -3.0]], np.float32))
    policy = np.array([0.8, 0.2])
    online = {"logits": np.tile(np.log(policy), (2, 2, 1)), "q": np.zeros((2, 2, 2, 1))}
    outputs = Outputs(online, jax.tree.map(np.zeros_like, online), rate_share=0.25)
    # Advantages are ±1 deviation, of an action that had a chance of a half. All q are 0.
    gradient, entropy_weight = np.array([[2, 0], [-2, 0]]), 0.1 * (0.25 * 0.5 + 0.75 * 0.1)
    change = 0.5 * gradient - entropy_weight * np.log(policy) + 0.3 * np.log(0.5 / policy)
    assert_close(update(rule, batch, outputs)[0].policy[0], np.log(policy) + change, 1e-4)


@pytest.mark.parametrize("unit", [1e-4, 1e4])
def test_with_a_reward_size_the_unit_of_reward_does_not_matter(unit):
    rule = RULES["mixed_disco"]
    batch, outputs = case(rule)
    _, scaled = update(rule, dataclasses.replace(batch, reward=unit * batch.reward), outputs)
    assert_close(scaled["gradient"], update(rule, batch, outputs)[1]["gradient"])


def test_a_rule_says_which_optional_work_it_does():
    controller, ppo = map(make_rule, ["controller", "ppo"])
    assert (controller.shapes_step, controller.logs_scalars) == (True, True)
    assert not ppo.shapes_step
    assert not tiny.Reinforce().logs_scalars
