"""The controller: that it starts as the control, what it reads, and what its coefficients do."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from builders import KEY, assert_close, random_outputs, randomized, spell, taken_heads
from scipy.special import expit, logit, softmax

import disco
from disco._src.maths.transforms import squash, unsquash
from disco._src.networks.network import Network, NetworkSettings
from disco._src.rules.controller import network, steps
from disco._src.rules.controller.counts import Counts
from disco._src.rules.controller.statistics import INPUTS, Life
from disco._src.rules.optional import StepInputs

RULE = disco.make_rule("controller")
PARAMS = jax.jit(RULE.init_params)(KEY)
NAMES = network.coefficient_names(RULE.settings)
PLAIN = {"correction": 1, "greed": 0, "centring": 0, "bonus": 0, "novelty_cost": 0}


def case(*trajectories, seed=0):
    rng = np.random.default_rng(seed)
    batch = randomized(spell(*trajectories or (".C_..T.", "..T_..C"), num_actions=3), rng)
    batch = dataclasses.replace(batch, observation=rng.integers(2, size=(*batch.first.shape, 2)))
    return batch, dataclasses.replace(random_outputs(RULE, batch, rng), rate_share=0.5)


@functools.partial(jax.jit, static_argnums=0)
def _update(rule, params, state, batch, outputs):
    targets, state = rule.targets(params, state, batch, outputs)
    loss = rule.loss(params, targets, batch, taken_heads(rule, batch, outputs.online))
    return targets, state, jnp.where(batch.valid, loss, 0)


@jax.jit
def _update_with(values, state, batch, outputs):
    rule = type(RULE)(RULE.settings.model_copy(update=values))
    return _update.__wrapped__(rule, PARAMS, state, batch, outputs)


def update(batch, outputs, state=None, **changes):
    """One compiled program serves every value of the coefficients."""
    values = {name: float(changes.get(name, getattr(RULE.settings, name))) for name in NAMES}
    return _update_with(values, RULE.init_state() if state is None else state, batch, outputs)


def test_without_its_new_terms_it_is_the_control():
    shared = RULE.settings.model_dump(
        include=set(disco.load_rule("control").rule.settings.defaults())
    )
    switches = {"hand_written_policy": True, "predictions": False, "aux_policy": False}
    control = disco.make_rule("control", shared | switches | {"lifetime_network": False})
    batch, outputs = case()
    expected, _, loss = _update(
        control, control.init_params(KEY), control.init_state(), batch, outputs
    )
    targets, _, its_loss = update(batch, outputs, **PLAIN, advantage_floor=0)
    assert_close(targets.returns[batch.valid], expected.values.returns[batch.valid], 1e-4)
    assert_close(
        (targets.policy[batch.valid], its_loss), (expected.policy[batch.valid], loss), 1e-4
    )


def test_returns_match_a_plain_loop():
    batch, outputs = case("..T..")
    greed, correction, centring, discount, decay = 0.4, 0.6, 0.7, 0.9, 0.8
    targets, *_ = update(
        batch,
        outputs,
        greed=greed,
        correction=correction,
        centring=centring,
        discount=discount,
        trace_decay=decay,
    )
    reward = 0.25 * batch.reward[:, 0] / np.sqrt(np.mean(batch.reward**2))
    offset = centring * reward.mean() / (1 - discount * 4 / 5)
    q = np.array(unsquash(outputs.target["q"][:, 0, :, 0])) + offset
    pi, mu = (softmax(x[:, 0], -1) for x in (outputs.online["logits"], batch.behaviour_logits))
    v, expected = (1 - greed) * (pi * q).sum(-1) + greed * q.max(-1), np.zeros(5)
    for t in reversed(range(5)):
        ahead = v[t + 1]
        if t < 4:
            a = batch.action[t + 1, 0]
            trace = decay * (1 - correction + correction * min(1, pi[t + 1, a] / mu[t + 1, a]))
            ahead += trace * (expected[t + 1] - q[t + 1, a])
        expected[t] = reward[t] + (t != 2) * discount * ahead
    assert_close(targets.returns[:, 0], expected - offset, 1e-4)


def test_the_return_of_novelty_is_the_centred_bonus_and_runs_on_across_endings():
    batch, outputs = case("....T")
    cells = np.array([0, 0, 0, 0, 1, 0]).reshape(6, 1, 1)
    batch = dataclasses.replace(batch, observation=cells, action=0 * batch.action)
    target = outputs.target | {"novelty": np.full((6, 1, 3), squash(8.0), np.float32)}
    outputs = dataclasses.replace(outputs, target=target)
    targets, *_ = update(batch, outputs, novelty_discount=0.5, trace_decay=0)
    novelty = np.array([4, 4, 4, 4, 1]) ** -0.5
    expected = 0.25 * (novelty / novelty.mean() - 1) + 0.5 * 8
    assert_close(unsquash(targets.novelty_returns[:, 0]), expected, 1e-4)


def test_optimism_weighs_good_surprises_against_bad_ones():
    batch, outputs = case()
    (targets, _, even), (*_, hopeful), (*_, policy_only) = (
        update(batch, outputs, **PLAIN | x) for x in ({}, {"optimism": 0.8}, {"value_cost": 0})
    )
    is_good = squash(targets.returns) > taken_heads(RULE, batch, outputs.online)["q"][..., 0]
    assert_close(hopeful - policy_only, np.where(is_good, 1.6, 0.4) * (even - policy_only), 1e-4)


def test_the_rewards_unit_changes_nothing_over_many_updates():
    def last(unit):
        state = None
        for seed in range(12):
            batch, outputs = case(seed=seed)
            batch = dataclasses.replace(batch, reward=unit * batch.reward)
            targets, state, loss = update(batch, outputs, state)
        return targets.inputs, loss

    assert_close(last(1e-4), last(1e5), 1e-3)
    assert np.count_nonzero(last(1)[0]) >= len(INPUTS) - 1  # Age is at its usual value.


def test_inputs_tell_a_rare_reward_from_a_steady_cost():
    def inputs(reward):
        batch, outputs = case()
        batch, state = dataclasses.replace(batch, reward=reward.astype(np.float32)), None
        for _ in range(10):
            targets, state, _ = update(batch, outputs, state)
        return dict(zip(INPUTS, targets.inputs, strict=True))

    rare, cost, none = (
        inputs(np.eye(14)[0].reshape(7, 2)),
        inputs(-np.ones((7, 2))),
        inputs(np.zeros((7, 2))),
    )
    assert_close(rare["log_reward_density"], np.tanh((np.log(1 / 12) + 2.5) / 2.5), 1e-4)
    assert_close(rare["reward_variability"], np.tanh((11 / 12 - 0.6) / 0.4), 1e-4)
    assert_close(cost["reward_sign"], np.tanh(-1.3 / 0.8), 1e-4)
    assert_close(cost["reward_variability"], none["reward_variability"], 1e-3)
    assert np.isfinite([*none.values()]).all()


def test_an_output_multiplies_a_weight_and_the_odds_of_a_fraction():
    params = jax.tree.map(np.array, PARAMS["controller"])
    params["constants"][0, NAMES.index("step_size")] = 0.5
    params["statistics"][0, NAMES.index("discount")] = -2.0
    params["age"][0, NAMES.index("bonus")] = 1e6
    c = network.coefficients(RULE.settings, params, network.with_bias(jnp.full(len(INPUTS), 0.5)))
    assert_close((c.step_size, c.discount), (np.exp(0.5), expit(logit(0.9814) - 1)))
    assert_close((c.bonus, c.greed), (0.3 * np.exp(6), 0.1))


def test_the_step_size_scales_the_agents_step():
    _, state, _ = update(*case(), step_size=0.3)
    inputs = StepInputs({"w": jnp.ones(2)}, None, None, None, state, 1.0, None)
    assert_close(RULE.shape_step(PARAMS, inputs)[0]["w"], np.full(2, 0.3))


def test_noise_that_no_input_read_is_dropped():
    rng = np.random.default_rng(0)
    noise = jax.tree.map(lambda x: rng.normal(size=x.shape), PARAMS["controller"])
    x = np.append(1, rng.uniform(-1, 1, len(INPUTS)))  # A lifetime whose inputs never change.

    def rows(params):
        return np.concatenate([params[name] for name in ("constants", "age", "statistics")])

    kept = rows(network.along_inputs(noise, jnp.outer(x, x)))
    assert_close(kept, np.outer(x, x @ rows(noise)) / (x @ x + 0.09), 1e-4)
    only_constants = noise | {name: 0 * noise[name] for name in ("age", "statistics")}
    kept = rows(network.along_inputs(only_constants, jnp.outer(x, x)))
    assert_close(kept, rows(only_constants) / 1.09, 1e-4)


@pytest.mark.parametrize("width", [40, 700])
def test_counts_are_those_of_a_dictionary_whatever_the_observations_unit(width):
    rng, add = np.random.default_rng(0), jax.jit(Counts.add)
    codes, counts, table = 5 + 1e-2 * np.eye(width)[:12], Counts.zero(), {}
    for number in range(6):
        batch = randomized(spell(".C_.....", "........"), rng)
        states = rng.integers(3 + 2 * min(number, 4), size=(9, 2))  # New ones keep appearing.
        visits, counts = add(counts, dataclasses.replace(batch, observation={"x": codes[states]}))
        pairs = list(zip(states[:-1][batch.valid], batch.action[batch.valid], strict=True))
        for pair in pairs:
            table[pair] = table.get(pair, 0) + 1
        assert visits[batch.valid].tolist() == [table[pair] for pair in pairs]


@pytest.mark.slow
def test_a_recurrent_agent_with_masks_and_minibatches_learns_by_the_shipped_rule():
    shipped = disco.load_rule("minidisco2")
    changes = {
        "network": {"torso": (16,), "memory_size": 4},
        "minibatches": 2,
        "updates_per_rollout": 4,
    }
    agent = shipped.agent.updated(changes)
    env = disco.make_env("generated/validation/bandit")
    [result] = disco.Evaluator(env, shipped.rule, agent).run(shipped.params, [0], 4000)
    assert result.normalized_score > 0.8
    assert result.curve_scalars["rule/bonus"][-1] < result.curve_scalars["rule/bonus"][1]


def layers(seed, inputs=5):
    rng = np.random.default_rng(seed)
    shapes = {"torso_0": (inputs, 7), "torso_1": (7, 6), "head_logits": (6, 3), "head_q": (6, 3)}
    return {k: {"w": rng.normal(size=x), "b": rng.normal(size=x[1])} for k, x in shapes.items()}


def finder(params):
    return functools.partial(Network(NetworkSettings(), {}, 3).layers, params)


def shaped(step, params=None, **settings):
    rule = disco.make_rule("controller", settings)
    inputs = StepInputs(step, None, params or step, None, rule.init_state(), 1.0, finder(step))
    return rule.shape_step(None, inputs)[0]


def test_each_kind_of_head_has_its_own_step():
    step = layers(0)
    factors = {"torso_0": 1, "torso_1": 1, "head_logits": 3, "head_q": 0.5}
    expected = {k: {name: factors[k] * x for name, x in its.items()} for k, its in step.items()}
    assert_close(shaped(step, policy_step=3, value_step=0.5), expected)


def test_the_torsos_matrices_shrink_by_their_steps_size_and_never_past_zero():
    step, params = layers(0), layers(1)
    expected = jax.tree.map(np.copy, step)
    for name in ("torso_0", "torso_1"):
        expected[name]["w"] -= 0.1 * np.sqrt(np.mean(step[name]["w"] ** 2)) * params[name]["w"]
    assert_close(shaped(step, params, shrinkage=0.1), expected)
    most = shaped(step, params, shrinkage=1e3)["torso_1"]["w"]
    assert_close(most, step["torso_1"]["w"] - params["torso_1"]["w"])


def test_an_agent_that_takes_no_step_stays_as_it_is():
    still = jax.tree.map(np.zeros_like, layers(0))
    assert_close(shaped(still, layers(1), shrinkage=5, whitening=30), still, 1e-8)


def test_whitening_divides_each_singular_value_by_its_energy_and_keeps_the_length():
    step = layers(0)
    u, sizes, v = np.linalg.svd(np.vstack([*step["torso_0"].values()]), full_matrices=False)
    damped = sizes / (1 + 30 * sizes**2 / np.sum(sizes**2))
    joined = u * damped @ v * np.linalg.norm(sizes) / np.linalg.norm(damped)
    expected = step | {"torso_0": {"w": joined[:-1], "b": joined[-1]}}
    assert_close(shaped(step, whitening=30), expected, 1e-4)
    wide = layers(0, inputs=65)
    assert_close(shaped(wide, whitening=30), wide)


def test_meta_gradients_are_finite_where_the_step_is_zero():
    def total(step, strength):
        shaping = steps.Shaping(None, None, strength, strength)
        return optax.tree.sum(steps.shaped(step, layers(1), 1.0, shaping, finder(step)))

    still = jax.tree.map(np.zeros_like, layers(0))
    gradients = jax.jit(jax.grad(total, (0, 1)))(still, 2.0)
    assert all(np.isfinite(x).all() for x in jax.tree.leaves(gradients))


def test_the_layers_that_are_shaped_by_name_are_those_of_a_network():
    settings = disco.AgentSettings(network={"separate_policy": True})
    network = disco.Agent(disco.make_env("catch/4x3"), RULE, settings).network
    shapes = jax.eval_shape(network.init, KEY, jnp.zeros((1, 5))).shapes()
    step = jax.tree.map(lambda x: np.random.default_rng(0).normal(size=x.shape), shapes)

    def changed(**settings):
        after = shaped(step, **settings)
        return {name for name in step if not np.allclose(after[name]["w"], step[name]["w"])}

    assert changed(whitening=30) == {"torso_0", "policy_torso_0"}
    assert changed(policy_step=2) == {"head_logits"}
    assert changed(value_step=2) == {"head_q", "head_novelty"}


def test_freshness_mixes_the_online_values_into_the_targets():
    batch, outputs = case()
    rule = disco.make_rule("controller", {"freshness": 0.25})
    found, *_ = _update(rule, rule.init_params(KEY), rule.init_state(), batch, outputs)
    mixed = {x: 0.25 * outputs.online[x] + 0.75 * outputs.target[x] for x in ("q", "novelty")}
    expected, *_ = update(batch, dataclasses.replace(outputs, target=outputs.target | mixed))
    assert_close(*((x.returns, x.novelty_returns, x.policy) for x in (found, expected)), 1e-4)


def test_the_length_of_a_lifetime_is_known_from_its_start_to_its_end():
    def length(updates, rate_share):
        return Life.new()._replace(updates=jnp.float32(updates)).length(rate_share)

    for updates in (8, 200, 1999):
        assert_close(length(updates, 1 - updates / 2000), np.tanh((np.log(2000) - 6.7) / 1.5), 1e-3)
    assert_close((length(3, 1.0), length(50, 1.0)), (0.0, 1.0))


def test_patience_lengthens_a_short_horizon_with_the_root_of_the_updates():
    batch, outputs = case()
    rule = disco.make_rule("controller", {"discount": 0.9, "patience": 0.5})
    params, state = rule.init_params(KEY), rule.init_state()
    for updates, horizon in (0, 10), (100, 10), (1600, 20), (40_000, 100), (1e9, 333):
        older = state._replace(life=state.life._replace(updates=jnp.float32(updates)))
        found, *_ = _update(rule, params, older, batch, outputs)
        expected, *_ = update(batch, outputs, older, discount=1 - 1 / horizon)
        assert_close(1 / (1 - found.coefficients.discount), horizon, 1e-4)
        assert_close(found.returns, expected.returns, 1e-3)


def test_only_the_terms_that_are_set_have_weights():
    rule = disco.make_rule("controller", {"shrinkage": 2, "freshness": 0.5, "reads_length": True})
    params = jax.tree.map(np.array, rule.init_params(KEY)["controller"])
    assert params["length"].shape == (1, len(NAMES) + 2)
    params["length"][0, -2:] = 1, -1
    c = network.coefficients(rule.settings, params, np.eye(len(INPUTS) + 2)[-1])
    assert_close((c.shrinkage, c.freshness), (2 * np.exp(1.5), expit(-1.5)))
    assert c.whitening is None


def test_a_wide_coefficient_moves_twice_as_far_and_must_exist():
    rule = disco.make_rule("controller", {"wide": "bonus"})
    params = jax.tree.map(np.ones_like, PARAMS["controller"])
    c = network.coefficients(rule.settings, params, np.eye(len(INPUTS) + 1)[0])
    assert_close((c.bonus, c.novelty_cost), (0.3 * np.exp(3), 0.2 * np.exp(1.5)))
    with pytest.raises(disco.InputError, match=r"rule\.wide.*shrinkage"):
        disco.make_rule("controller", {"wide": "shrinkage"}).init_params(KEY)


def test_a_constant_coefficient_ignores_the_whole_network_and_must_exist():
    rule = disco.make_rule("controller", {"constant": "bonus", "hidden_size": 1})
    params = jax.tree.map(np.ones_like, network.init_params(rule.settings, KEY))
    c = network.coefficients(rule.settings, params, np.eye(len(INPUTS) + 1)[0])
    assert_close((c.bonus, c.novelty_cost), (0.3, 0.2 * np.exp(1.5 * (1 + np.tanh(1)))))
    state = rule.init_state()
    state = state._replace(input_products=jnp.eye(len(state.input_products)))
    noise = rule.effective_noise({"controller": params}, state)["controller"]
    is_bonus = [name == "bonus" for name in network.coefficient_names(rule.settings)]
    for rows in ("constants", "output"):
        assert (noise[rows][0] == 0).tolist() == is_bonus
    with pytest.raises(disco.InputError, match=r"rule\.constant.*gamma"):
        disco.make_rule("controller", {"constant": "gamma"}).init_params(KEY)


def test_control2_is_the_shipped_rule_with_its_starting_coefficients_whatever_the_inputs():
    shipped, control = disco.load_rule("minidisco2"), disco.load_rule("control2")
    settings = shipped.rule.settings
    without_floor = settings.model_copy(update={"patience": None})
    assert (control.rule.settings, control.agent) == (without_floor, shipped.agent)
    inputs = network.with_bias(
        np.random.default_rng(0).normal(size=len(network.input_names(settings)))
    )
    starts = {name: getattr(settings, name) for name in network.coefficient_names(settings)}
    for stored, is_constant in (control, True), (shipped, False):
        values = network.coefficients(settings, stored.params["controller"], inputs)._asdict()
        assert (
            {k: float(x) for k, x in values.items() if x is not None} == pytest.approx(starts)
        ) == is_constant
    assert (shipped.has_seen("hills/train"), control.has_seen("hills/train")) == ("training", None)
    assert control.has_seen("gymnax/CartPole-v1") == "tuning"


def test_a_fresh_meta_network_changes_no_target_of_a_controller():
    shipped = disco.load_rule("minidisco2")
    extended = shipped.as_kind("disco_controller", {"trajectory_size": 2})
    batch, _ = case()
    outputs = random_outputs(extended.rule, batch, np.random.default_rng(0))
    alone, both = (
        _update(x.rule, x.params, x.rule.init_state(), batch, outputs)[0]
        for x in (shipped, extended)
    )
    assert_close(both.controller, alone)
    with pytest.raises(disco.InputError, match="init_rule is a 'controller'"):
        shipped.as_kind("disco", {})


def test_settling_slows_the_step_the_bonus_and_the_entropy_with_a_constant_rate():
    rule = disco.make_rule("controller", {"settling": 100.0})
    batch, outputs = case()
    outputs = dataclasses.replace(outputs, rate_share=1.0)
    state = rule.init_state()
    state = state._replace(life=state.life._replace(updates=jnp.array(300.0)))
    targets, after, _ = _update(rule, PARAMS, state, batch, outputs)
    halfway, _, _ = _update(
        RULE, PARAMS, state, batch, dataclasses.replace(outputs, rate_share=0.5)
    )
    assert_close(targets.policy, halfway.policy, 1e-5)
    assert after.step_size == pytest.approx(0.5)


def test_a_stored_controller_gains_and_loses_terms_and_keeps_the_others_weights():
    stored = disco.load_rule("minidisco2")
    changed = stored.updated({"shrinkage": None, "exact_weight": 3.0}, {})
    x = network.with_bias(jnp.linspace(-1, 1, len(INPUTS) + 1))
    old, new = (
        network.coefficients(s.rule.settings, s.params["controller"], x) for s in (stored, changed)
    )
    assert_close(new, old._replace(shrinkage=None, exact_weight=3.0), 1e-6)


def test_a_changed_starting_value_leaves_the_weights_and_their_digest():
    stored = disco.load_rule("minidisco2")
    assert stored.updated({"bonus": 0.1}, {}).digest == stored.digest


@pytest.mark.slow
@pytest.mark.parametrize(
    ("env", "rule", "network"),
    [
        ("hidden/validation/signpost", {}, {"history": ()}),
        ("hidden/validation/harvest", {"exact_weight": 0.0}, {}),
    ],
)
def test_minidisco3_solves_what_it_cannot_without_the_part_for_it(env, rule, network):
    whole = disco.load_rule("minidisco3")
    rules = {"whole": whole, "part": whole.updated(rule, {"network": network})}
    scores = {
        x["rule"]: x["normalized_score"]
        for x in disco.evaluate(rules, env, steps=32_768, seeds=1).records
    }
    assert scores["whole"] > 0.75 > 0.45 > scores["part"]


@pytest.mark.slow
def test_meta_gradients_reach_the_weights_of_a_table_and_a_history():
    config = {
        "init_rule": "minidisco3",
        "envs": "catch/3x3",
        "meta_steps": 3,
        "agent": {"network": {"torso": (8,)}, "updates_per_rollout": 2, "rollout_length": 8},
        "population": {"size": 1},
        "validation": {"envs": ()},
    }
    start = disco.load_rule("minidisco3")
    moved = (
        disco.discover(config).rule.params["controller"]["constants"]
        - start.params["controller"]["constants"]
    )
    assert np.isfinite(moved).all()
    assert moved[0, -3:].all()


@pytest.mark.slow
def test_minidisco3_pays_to_explore_a_chain_that_dithering_never_ends():
    [run] = disco.evaluate("minidisco3", "bsuite/deep_sea/6", seeds=1).records  # One in 2²².
    assert run["episode_log"]["total_return"][-1] > 0.8 * run["episode_budget"]
