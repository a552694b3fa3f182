"""What every optimiser must do, the library's and a user's alike."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import own_parts
import pytest
from builders import assert_close

from disco import AgentSettings, InputError
from disco._src.core.packing import pack
from disco._src.maths.optimizers import agent_optimizer

# Each, and the plain optax that it must step as.
OPTIMIZERS = {
    "adam": optax.adam,
    "sgd": optax.sgd,
    "own_parts:lion": own_parts.lion,
    "own_parts:lamb": own_parts.lamb,
    "optax:adamw": optax.adamw,
    "optax:rmsprop": optax.rmsprop,
}
every_optimizer = pytest.mark.parametrize("kind", OPTIMIZERS)


def draw(seed):
    rng = np.random.default_rng(seed)
    return {
        "a": {"w": rng.normal(size=(2, 3)), "b": rng.normal(size=3)},
        "c": {"w": rng.normal(size=(1, 2))},
    }


def descend(optimizer, params, gradients):
    state = optimizer.init(params)
    for gradient in gradients:
        step, state = optimizer.update(gradient, state, params)
        params = optax.apply_updates(params, step)
    return params


@every_optimizer
def test_on_one_vector_it_steps_as_optax_does_on_the_layers_at_a_traced_rate(kind):
    @jax.jit
    def both(rate, params, gradients):
        ours = descend(agent_optimizer(kind, rate, 1e9), pack(params), map(pack, gradients))
        return ours.unpack(), descend(OPTIMIZERS[kind](0.1), params, gradients)

    assert_close(*both(0.1, draw(0), [draw(1), draw(2), draw(3)]))


@every_optimizer
def test_the_agents_clipping_and_weight_decay_apply(kind):
    @jax.jit
    def both(params, gradient):
        ours = agent_optimizer(kind, 0.1, 1e9, weight_decay=0.5, max_gradient_norm=0.2)
        clipped = optax.tree.scale(0.2 / optax.tree.norm(gradient), gradient)
        plain = descend(OPTIMIZERS[kind](0.1), params, [clipped])
        found = descend(ours, pack(params), [pack(gradient)]).unpack()
        return found, optax.tree.add_scale(plain, -0.05, params)

    assert_close(*both(draw(0), draw(1)))


@every_optimizer
def test_a_gradient_of_zero_leaves_the_meta_gradient_finite(kind):
    def final(scale):
        gradients = [
            optax.tree.scale(scale, draw(n)) | {"c": {"w": scale * jnp.zeros((1, 2))}}
            for n in (1, 2)
        ]
        return descend(
            agent_optimizer(kind, 0.1, 1e9), pack(draw(0)), map(pack, gradients)
        ).vector.sum()

    assert np.isfinite(jax.jit(jax.grad(final))(1.0))


def test_a_live_function_is_stored_by_name_and_two_lambdas_stay_apart():
    assert AgentSettings(optimizer=optax.lion).optimizer == "optax:lion"
    assert AgentSettings(optimizer=own_parts.lamb).model_dump()["optimizer"] == "own_parts:lamb"
    names = [
        AgentSettings(optimizer=lambda rate, k=k: optax.sgd(k * rate)).optimizer for k in (1, 2, 1)
    ]
    assert names[0] == names[2] != names[1]
    steps = [
        descend(agent_optimizer(name, 1.0, 1.0), jnp.zeros(()), [jnp.ones(())]) for name in names
    ]
    assert steps == [-1, -2, -1]


@pytest.mark.parametrize(
    ("kind", "message"),
    [
        ("lion", "should be 'adam', 'sgd', or an import path such as optax:lion"),
        ("math:sqrt", "math:sqrt, as a function .* not an optax transformation"),
        ("optax:identity", "optax:identity, as a function of the learning rate, failed: TypeError"),
        ("optax:polyak_sgd", "the optimiser optax:polyak_sgd failed: TypeError"),
        ("unimportable:lambda_0", "was a lambda .* define it at the top level of a file"),
    ],
)
def test_a_wrong_optimiser_is_named(kind, message):
    with pytest.raises(InputError, match=message):
        checked = AgentSettings.from_dict({"optimizer": kind}).optimizer
        descend(agent_optimizer(checked, 0.1, 1.0), jnp.ones(1), [jnp.ones(1)])
