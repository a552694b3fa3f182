"""Each shortcut of the backward pass gives what plain reverse mode gives."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from builders import KEY, RULES, assert_close, initial_params
from games import Counter

from disco import Agent, AgentSettings, Objective
from disco._src.agents.tape import Tape
from disco._src.core import trees
from disco._src.core.packing import pack
from disco._src.maths.derivatives import mixed_mode_grad
from disco._src.maths.staging import Staged
from disco._src.meta.gradient import Validation, meta_gradient, validation_loss
from disco._src.runtime import flops

W = np.random.default_rng(0).normal(size=(3, 3)).astype(np.float32)


def three_outputs(x, y):
    shared = jnp.tanh(x @ W)
    return shared.sum(), shared @ y, y @ W


def test_a_stage_that_is_not_needed_gives_zeros_and_no_stage_repeats_work():
    def staged(needed):
        return Staged(three_outputs, W, W + 1).run([(True, [0]), (needed, [1])], W, W + 1)

    first, second, _ = three_outputs(W, W + 1)
    assert_close(jax.jit(staged)(True), (first, second, 0 * W))
    assert_close(jax.jit(staged)(False), (first, 0 * W, 0 * W))
    assert flops.count(jax.make_jaxpr(staged)(True).jaxpr) == 2 * (2 * 3**3)
    assert Staged(three_outputs, W, W).inputs_of_outputs() == [{0}, {0, 1}, {1}]


def test_a_kept_value_is_the_recorded_one_and_has_its_own_derivative():
    (first := Tape()).keep({"product": W, "count": jnp.int32(3)})

    def square(x):
        kept = Tape(first.record(0)).keep({"product": x @ W.T, "count": jnp.int32(0)})
        return kept["count"] * jnp.sum(kept["product"] ** 2) / 2

    value_and_slope = jax.value_and_grad(square)
    assert_close(value_and_slope(W + 1), (3 * np.sum(W**2) / 2, 3 * W @ W))
    assert flops.count(jax.make_jaxpr(value_and_slope)(W).jaxpr) == 2 * 3**3  # Backward alone.


def test_mixed_mode_gives_the_second_derivatives():
    def loss(x, scale, power):
        return jnp.sum(scale * x**3 * power)

    def outer(x, scale):
        return jnp.sum(mixed_mode_grad(loss)(x, scale, jnp.int32(2)) * W)

    # The gradient is 6 scale x², so the outer loss is Σ 6 scale x² W.
    x = W + 1
    assert_close(jax.grad(outer, (0, 1))(x, 0.5), (6 * x * W, np.sum(6 * x**2 * W)), 1e-4)


_SLOW_TARGET = RULES["residual_disco"]
# Its target network follows closely, or three updates would leave that path below the tolerance.
RULE = type(_SLOW_TARGET)(_SLOW_TARGET.settings.updated({"target_decay": 0.2}))
SMALL = AgentSettings().updated(
    {
        "network": {"torso": (5,), "head_deviation": 0.5},
        "num_envs": 3,
        "rollout_length": 4,
        "learning_rate": 0.1,
        "adam_epsilon": 1e-2,
    }
)
# At least four of the five updates count, so that the target network's path does too.
AGENTS = {
    "replay": {
        "network": {
            "action_heads": "lstm",
            "activate_torso": False,
            "action_lstm_size": 3,
            "action_mlp": (),
        },
        "replay_warmup": 6,
        "replay_capacity": 9,
        "max_update": 0.5,
        "max_gradient_norm": 0.3,
        "weight_decay": 0.1,
        "final_rate_share": 0.5,
    },
    "wide": {"network": {"torso": (24,)}},
    "recurrent minibatches": {"network": {"memory_size": 2}, "minibatches": 3},
}


@functools.cache
def by_plain_reverse_mode(name, count=5):
    """The arguments of `meta_gradient` for some updates, and the loss and gradient to expect."""
    env = Counter(truncate_at=3, reward=-0.5, bonus=1.0, legal=[1, 0, 1])
    agent = Agent(env, RULE, SMALL.updated(AGENTS[name]))

    @jax.jit
    def record(rule_params):
        step = functools.partial(agent.step, rule_params, None, age=0.3)
        keys = jax.random.split(KEY, count)
        state, experience = jax.lax.scan(step, agent.init(None, KEY), keys)
        updates = jax.tree.map(lambda x: x[:, 0], experience.updates)
        batch = trees.index(updates.batch, count - 1)
        return updates, state.learner, Validation(batch, jax.random.normal(KEY, batch.reward.shape))

    def redone_loss(rule_params, updates, validation):
        def redo(state, update):
            arguments = update.batch, update.rate_share, update.order
            after, penalty, *_ = agent.learner.update(rule_params, state, *arguments)
            applied = True if update.applied is None else update.applied
            return trees.where(applied, (after, penalty), (state, 0.0))

        final, penalties = jax.lax.scan(redo, trees.index(updates.learner, 0), updates)
        return (
            validation_loss(agent, final.params, validation, Objective(0.1)).total
            + penalties.mean()
        )

    params = initial_params(RULE)
    updates, final, validation = record(params)
    loss, gradient = jax.jit(jax.value_and_grad(redone_loss))(params, updates, validation)
    return (
        (agent, params, updates, final, validation, Objective(0.1)),
        loss,
        jax.jit(pack)(gradient),
    )


@pytest.mark.parametrize(
    ("name", "count", "mode"),
    [
        ("replay", 5, "auto"),
        ("wide", 3, "auto"),
        ("wide", 2, "auto"),
        pytest.param("wide", 1, "auto", marks=pytest.mark.slow),
        pytest.param("wide", 2, "reverse_over_reverse", marks=pytest.mark.slow),
        pytest.param("replay", 5, "forward_over_reverse", marks=pytest.mark.slow),
        pytest.param("recurrent minibatches", 5, "forward_over_reverse", marks=pytest.mark.slow),
    ],
)
def test_the_meta_gradient_is_that_of_plain_reverse_mode(name, count, mode):
    arguments, plain_loss, plain = by_plain_reverse_mode(name, count)
    gradient, loss = jax.jit(meta_gradient, static_argnums=(0, 5, 6))(*arguments, mode)
    assert_close(loss.total, plain_loss)
    assert optax.tree.norm(plain) > 1e-3
    assert optax.tree.norm(optax.tree.sub(gradient, plain)) < 1e-4 * optax.tree.norm(plain)


def test_heads_are_recorded_only_where_they_take_less_memory_than_the_agent():
    for name, count, is_recorded in [("wide", 3, True), ("replay", 5, False)]:
        updates = by_plain_reverse_mode(name, count)[0][2]
        assert (updates.record.heads is not None) == is_recorded
        assert trees.num_bytes(updates.record.heads) <= trees.num_bytes(updates.learner)


def test_the_recorded_heads_are_the_networks_even_if_the_rule_writes_into_them():
    class Scribbler(type(RULE)):
        def targets(self, params, state, rollout, outputs):
            for heads in outputs.online, outputs.target:
                heads["logits"] = 4 * heads["logits"]
            return super().targets(params, state, rollout, outputs)

        def loss(self, params, targets, rollout, heads):
            heads["logits"], heads["own"] = 4 * heads["logits"], heads["logits"]
            return super().loss(params, targets, rollout, heads)

    agent, params, updates, *_ = by_plain_reverse_mode("wide", 2)[0]
    learner = Agent(agent.env, Scribbler(RULE.settings), agent.settings).learner
    update = trees.index(updates, 0)

    def heads():
        learner.update(params, update.learner, update.batch, tape=(tape := Tape()))
        return tape.record(2**30).heads

    assert_close(jax.jit(heads)(), update.record.heads)


def test_recorded_heads_spare_the_backward_pass_a_whole_pass_of_the_target_network():
    agent, params, updates, *others = by_plain_reverse_mode("wide", 2)[0]

    def cost(function, *arguments):
        return flops.count(jax.make_jaxpr(function)(*arguments).jaxpr)

    def target_pass(update):
        heads = agent.network.unroll(update.learner.target_params, *update.batch.network_inputs)
        return heads["y"], heads["z"]

    kept, dropped = (
        cost(lambda its: meta_gradient(agent, params, its, *others), its)
        for its in (updates, updates._replace(record=updates.record._replace(heads=None)))
    )
    assert dropped - kept >= 2 * cost(target_pass, trees.index(updates, 0))
