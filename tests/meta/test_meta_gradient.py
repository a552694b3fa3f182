"""The meta-gradient equals finite differences, and survives what Adam would make infinite."""

import dataclasses
import functools
import inspect
import textwrap
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import optax
import own_parts
import pytest
from builders import KEY, MORE_RULES, RULES, SMALL_DISCO, assert_close, initial_params
from controls import Drift
from games import Counter
from tiny import Reinforce

from disco import (
    Agent,
    AgentSettings,
    Discovery,
    DiscoverySettings,
    InputError,
    Objective,
    make_env,
    make_rule,
)
from disco._src.agents import learner as learners
from disco._src.core import trees
from disco._src.core.packing import pack
from disco._src.meta import optimizer
from disco._src.meta.gradient import Validation, meta_gradient, validation_loss
from disco._src.meta.machine import layout
from disco._src.meta.settings import MetaOptimizerSettings
from disco._src.runtime.devices import COPIED, SPLIT, Devices

OBJECTIVE = Objective(entropy_cost=0.1)
SMALL = AgentSettings().updated(
    {"network": {"torso": (6,), "head_deviation": 0.5}, "num_envs": 3, "rollout_length": 5}
)


def record(agent):
    """A rule's parameters, three updates that it made, their result, and a validation rollout."""
    rng = np.random.default_rng(0)
    # Fresh biases are exactly zero, which would put some ReLUs on their kink.
    noisy = jax.tree.map(
        lambda x: jnp.asarray(np.asarray(x) + 0.1 * rng.normal(size=np.shape(x))),
        initial_params(agent.learner.rule),
    )
    return noisy, *jax.jit(functools.partial(live, agent))(noisy)


def live(agent, rule_params):
    task_key, birth_key, life_key, advantage_key = jax.random.split(KEY, 4)
    task = agent.env.sample_task(task_key)
    _, experience = jax.lax.scan(
        lambda state, key: agent.step(rule_params, task, state, key),
        agent.init(task, birth_key),
        jax.random.split(life_key, 4),
    )
    updates = jax.tree.map(lambda x: x[:, 0], experience.updates)
    last = trees.index(updates, 3)
    validation = Validation(last.batch, jax.random.normal(advantage_key, last.batch.reward.shape))
    return jax.tree.map(lambda x: x[:3], updates), last.learner, validation


def plain_meta_loss(agent, rule_params, updates, validation, objective=OBJECTIVE):
    """The updates redone from their first state, in a Python loop."""
    learner, total = trees.index(updates.learner, 0), 0
    for index, weight in enumerate(objective.weights(3)):
        batch, order = trees.index((updates.batch, updates.order), index)
        learner, penalty, *_ = agent.learner.update(rule_params, learner, batch, order=order)
        total += penalty / 3
        if weight:
            total += weight * validation_loss(agent, learner.params, validation, objective).total
    return total


def project_stops(replacement):
    """Swaps the `stop_gradient` that this project calls. Other libraries keep theirs."""
    real = jax.lax.stop_gradient

    def stop(x):
        module = inspect.currentframe().f_back.f_globals["__name__"]
        # A softmax's shift cancels whether or not it is stopped.
        # The agent's units do not depend on the rule's parameters.
        kept = "disco._src.maths.categorical", "disco._src.networks.units"
        ours = module.startswith("disco.") and module not in kept
        return replacement(x) if ours else real(x)

    return mock.patch.object(jax.lax, "stop_gradient", stop)


EVERY_PATH = make_rule("disco", SMALL_DISCO | {"residual_policy": True})


@pytest.mark.parametrize(
    ("rule", "env"),
    [
        (EVERY_PATH, Counter(truncate_at=4, reward=-0.5, bonus=1.0, legal=[1, 0, 1])),
        pytest.param(EVERY_PATH, Drift(), marks=pytest.mark.slow),
        (MORE_RULES["lpg"], Drift()),
    ],
    ids=["discrete", "sampled actions", "gaussian"],
)
def test_the_meta_gradient_equals_finite_differences(rule, env):
    changes = {"optimizer": "sgd", "learning_rate": 0.5, "max_update": 1e9}
    if env.action_space is not None:
        changes |= {"learning_rate": 0.05, "network": {"min_std": 0.2}}
    agent = Agent(env, rule, SMALL.updated(changes))

    @jax.jit
    def loss_with_stops_held(base, perturbed, updates, validation):
        held = []
        with project_stops(lambda x: held.append(x) or x):
            plain_meta_loss(agent, base, updates, validation)
        with project_stops(lambda x: held.pop(0)):
            return plain_meta_loss(agent, perturbed, updates, validation)

    with jax.enable_x64():
        rule_params, updates, final, validation = record(agent)
        gradient, loss = jax.jit(meta_gradient, static_argnums=(0, 5))(
            agent, rule_params, updates, final, validation, OBJECTIVE
        )
        rule_params, gradient = jax.device_get((rule_params, gradient.unpack()))
        assert {leaf.dtype for leaf in jax.tree.leaves(gradient)} == {np.dtype("float64")}

        def loss_at(params):
            return float(loss_with_stops_held(rule_params, params, updates, validation))

        assert loss_at(rule_params) == pytest.approx(float(loss.total), rel=1e-9)
        rng, epsilon, slopes = np.random.default_rng(0), 2e-6, []
        for layer, arrays in rule_params.items():
            for part, array in arrays.items():
                direction = rng.normal(size=array.shape)
                up, down = (
                    loss_at(rule_params | {layer: arrays | {part: array + step * direction}})
                    for step in (epsilon, -epsilon)
                )
                slopes.append(np.sum(gradient[layer][part] * direction))
                difference = (up - down) / (2 * epsilon)
                assert slopes[-1] == pytest.approx(difference, rel=1e-5, abs=5e-10), (layer, part)
        assert np.mean(np.abs(slopes) > 1e-8) > 0.7  # Or the comparison would say little.


def test_a_parameter_whose_gradient_is_zero_leaves_adams_meta_gradient_finite():
    # The generated bandits leave some actions illegal, so their weights get no gradient.
    agent = Agent(
        make_env("generated/validation/bandit"),
        RULES["residual_disco"],
        SMALL.updated({"adam_epsilon_root": 0.0}),
    )
    recorded = record(agent)
    second_moments = recorded[2].optimizer_state[0].nu
    assert any((leaf == 0).any() for leaf in jax.tree.leaves(second_moments))
    gradient, _ = jax.jit(meta_gradient, static_argnums=(0, 5))(agent, *recorded, OBJECTIVE)
    assert 0 < optax.tree.norm(gradient) < np.inf


def on_one_device(function):
    return jax.jit(Devices(jax.devices()[:1]).map(function, SPLIT, COPIED))


def test_the_mean_leaves_out_agents_that_are_not_finite():
    gradients = jnp.array([[1.0, -1.0], [np.nan, np.inf], [3.0, -5.0]])
    assert on_one_device(layout.mean_over_agents)(
        gradients, jnp.array([True, False, True])
    ).tolist() == [2, -3]


@pytest.mark.parametrize(
    ("per_agent", "expected"), [("unit_norm", [0.6, -0.8]), ("adam", [1, -1]), ("none", [30, -40])]
)
def test_each_agents_gradient_is_normalised(per_agent, expected):
    normalizer = optimizer.per_agent_normalizer(MetaOptimizerSettings(per_agent=per_agent))
    gradient = jnp.array([30.0, -40.0])
    assert_close(normalizer.update(gradient, normalizer.init(gradient))[0], np.array(expected))
    zero = jnp.zeros(2)
    assert not normalizer.update(zero, normalizer.init(zero))[0].any()


@pytest.mark.parametrize(("share", "rates"), [(1.0, [2, 2, 2]), (0.5, [2, 1.5, 1])])
def test_the_rules_rate_follows_a_cosine_and_only_then_is_the_runs_length_compiled_in(share, rates):
    settings = MetaOptimizerSettings(kind="sgd", learning_rate=2, final_rate_share=share)
    short, long = (optimizer.rule_optimizer(settings, steps) for steps in (2, 7))
    one = jnp.ones(())
    state = short.init(one)
    for rate in rates:
        step, state = short.update(one, state)
        assert step == pytest.approx(-rate)
    programs = {str(jax.make_jaxpr(x.update)(one, state)) for x in (short, long)}
    assert (len(programs) == 1) == (share == 1)


def test_agreement_is_the_mean_cosine_between_pairs_of_agents():
    gradients = jnp.array([[2.0, 0.0], [3.0, 4.0], [0.0, -1.0], [np.nan, 1.0], [0.0, 0.0]])
    finite = jnp.array([True, True, True, False, True])
    assert on_one_device(optimizer.agreement)(gradients, finite) == pytest.approx(
        (0.6 + 0 - 0.8) / 3, abs=1e-6
    )
    assert np.isnan(on_one_device(optimizer.agreement)(gradients[:1], finite[:1]))


@pytest.mark.parametrize(
    ("rule", "changes", "mode"),
    [
        (own_parts.LearnedStepSize, {"optimizer": "optax:adam"}, "auto"),
        (own_parts.LearnedOptimizer, {"minibatches": 2}, "forward_over_reverse"),
        pytest.param(
            Reinforce,
            {"network": {"module": own_parts.Attention}, "optimizer": own_parts.lamb},
            "auto",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_through_a_shaped_step_or_a_users_parts_it_equals_finite_differences(rule, changes, mode):
    env = Counter(truncate_at=4, reward=-0.5, bonus=1.0, legal=[1, 0, 1])
    settings = SMALL.updated({"optimizer": "sgd", "learning_rate": 0.1}).updated(changes)
    assert_equals_finite_differences(Agent(env, rule(), settings), mode=mode)


def assert_equals_finite_differences(agent, objective=OBJECTIVE, mode="auto"):
    with jax.enable_x64():
        params, updates, final, validation = record(agent)
        differentiate = jax.jit(meta_gradient, static_argnums=(0, 5, 6))
        gradient, loss = differentiate(agent, params, updates, final, validation, objective, mode)

        @jax.jit
        def loss_at(shift):
            moved = dataclasses.replace(pack(params), vector=pack(params).vector + shift).unpack()
            return plain_meta_loss(agent, moved, updates, validation, objective)

        shifts = 1e-5 * np.eye(len(gradient.vector))
        differences = [(loss_at(shift) - loss_at(-shift)) / 2e-5 for shift in shifts]
        assert np.abs(gradient.vector).min() > 1e-5
        np.testing.assert_allclose(gradient.vector, differences, rtol=1e-4)
        np.testing.assert_allclose(loss.total, loss_at(0 * shifts[0]), rtol=1e-9)
    return gradient.vector


class Anchored(Reinforce):
    """Its loss also reads the target network, so that every path of an update counts."""

    target_decay = 0.5

    def targets(self, params, state, rollout, outputs):
        weights, state = super().targets(params, state, rollout, outputs)
        return (weights, outputs.target["logits"][:-1]), state

    def loss(self, params, targets, rollout, heads):
        pull = jnp.sum((heads["logits"] - targets[1]) ** 2, axis=-1)
        return super().loss(params, targets[0], rollout, heads) + pull


def anchored():
    env = Counter(truncate_at=4, reward=-0.5, bonus=1.0, legal=[1, 0, 1])
    return Agent(env, Anchored(), SMALL.updated({"optimizer": "sgd", "learning_rate": 0.1}))


EDITS = {
    "another gradient": (
        "        after = self.descend(rule_params, after, gradient,",
        "        after = self.descend(rule_params, after, jax.tree.map(jnp.sinh, gradient),",
    ),
    "a second step": (
        "        else:\n",
        "            again = self._forward(after.params, batch, tape)\n"
        "            _, gradient = self._gradient(rule_params, again, targets, batch, tape)\n"
        "            after = self.descend(rule_params, after, gradient, rate_share, batch)\n"
        "        else:\n",
    ),
    "a target network that follows at once": (
        "self.follow(state, after)",
        "self.follow(state._replace(params=after.params), after)",
    ),
}


@functools.cache
def unedited_gradient():
    return assert_equals_finite_differences(anchored())


@pytest.mark.parametrize("edit", EDITS)
def test_the_default_meta_gradient_follows_an_edit_to_the_update(edit, monkeypatch):
    before, (old, new) = unedited_gradient(), EDITS[edit]
    source = inspect.getsource(learners.Learner.update)
    assert source.count(old) == 1
    names = dict(vars(learners))
    exec(textwrap.dedent(source.replace(old, new)), names)
    monkeypatch.setattr(learners.Learner, "update", names["update"])
    after = assert_equals_finite_differences(anchored())
    assert not np.allclose(after, before, rtol=1e-3, atol=0)


class EveryUpdate(Objective):
    def loss(self, heads, rollout, advantage):
        return super().loss(heads, rollout, advantage) + heads["logits"][..., 0] ** 2

    def weights(self, num_updates):
        return [0.5, 2.0, 1.0]


def test_an_objective_that_weighs_every_update_equals_finite_differences():
    assert_equals_finite_differences(anchored(), EveryUpdate(0.1))


def test_an_optimiser_that_steps_by_signs_is_refused():
    def discovery(optimizer):
        settings = SMALL.updated({"optimizer": optimizer})
        return Discovery(Reinforce(), {"a": Counter()}, settings, DiscoverySettings())

    discovery(optax.adamw)
    with pytest.raises(InputError, match=r"optax:lion has no derivative .* estimator=evolution"):
        discovery(optax.lion)
