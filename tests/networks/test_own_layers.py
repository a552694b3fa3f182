"""A controller makes the same update whatever a network's layers are called, and however nested."""

import dataclasses
import functools

import flax.linen as nn
import haiku as hk
import jax
import jax.flatten_util
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from builders import KEY, assert_close, randomized, spell
from flax import nnx

import disco

STORED = disco.load_rule("minidisco2")
WIDTH = 5  # Also the inputs', so that no shape tells a matrix from its transpose.
OUTPUTS = STORED.rule.output_shapes(3)
NAMES = ["torso_0", "torso_1", *(f"head_{name}" for name in OUTPUTS)]
SIZES = [WIDTH, WIDTH, *(int(np.prod(shape)) for shape in OUTPUTS.values())]
RNG = np.random.default_rng(0)
PAIRS = [(RNG.normal(size=(WIDTH, n)) / 3, RNG.normal(size=n) / 3) for n in SIZES]
BATCH = randomized(spell("...T..", "..T...", num_actions=3), RNG)
BATCH = dataclasses.replace(BATCH, observation=RNG.normal(size=(*BATCH.first.shape, WIDTH)))


def outputs(layers, x):
    x = jnp.tanh(layers[1](jax.nn.relu(layers[0](x))))
    heads = zip(OUTPUTS.items(), layers[2:], strict=True)
    return {name: head(x).reshape(*x.shape[:-1], *shape) for (name, shape), head in heads}


def from_pairs(pairs, x):
    return outputs([lambda x, w=w, b=b: x @ w + b for w, b in pairs], x)


def updated(params, apply):
    trainer = disco.Trainer(
        STORED.rule, STORED.params, lambda p, x, *_: apply(p, x), optax.sgd(0.01)
    )
    return jax.jit(lambda p: trainer.update(trainer.init(p), BATCH).params)(params)


@functools.cache
def expected():
    """Under the names that the library's own networks have."""

    def pairs(params):
        return [(params[name]["w"], params[name]["b"]) for name in NAMES]

    params = {name: {"w": w, "b": b} for name, (w, b) in zip(NAMES, PAIRS, strict=True)}
    return pairs(updated(params, lambda p, x: from_pairs(pairs(p), x)))


def test_the_update_is_the_optimisers_step_shaped_layer_by_layer():
    """The plain step comes from the same rule with every shaping coefficient at rest."""
    rest = {"policy_step": 1.0, "value_step": 1.0, "shrinkage": 0.0, "whitening": 0.0}
    start = STORED.rule.init_params(KEY)

    def steps(changes):
        rule = STORED.updated(changes, {}).rule
        trainer = disco.Trainer(rule, start, lambda p, x, *_: from_pairs(p, x), optax.sgd(0.01))
        after = jax.jit(lambda p: trainer.update(trainer.init(p), BATCH).params)(PAIRS)
        return jax.tree.map(np.subtract, after, PAIRS)

    first, second, policy, *values = steps(rest)
    u, sizes, v = np.linalg.svd(np.vstack(first), full_matrices=False)
    damped = sizes / (1 + 33 * sizes**2 / np.sum(sizes**2))
    joined = u * damped @ v * np.linalg.norm(sizes) / np.linalg.norm(damped)
    torso = [
        (w - 2.5 * np.sqrt(np.mean(w**2)) * before, b)
        for (w, b), (before, _) in zip([(joined[:-1], joined[-1]), second], PAIRS, strict=False)
    ]
    heads = [optax.tree.scale(2.1, policy), *optax.tree.scale(1.05, values)]
    assert_close(steps({}), torso + heads, 1e-4)


def in_a_tuple():
    return list(updated(tuple(PAIRS), from_pairs))


def as_flax_linen():
    class Net(nn.Module):
        @nn.compact
        def __call__(self, x):
            return outputs([nn.Dense(size) for size in SIZES], x)

    layers = {f"Dense_{i}": {"kernel": w, "bias": b} for i, (w, b) in enumerate(PAIRS)}
    after = updated({"params": layers}, Net().apply)["params"]
    return [(after[name]["kernel"], after[name]["bias"]) for name in layers]


def as_flax_nnx():
    layers = nnx.List([nnx.Linear(WIDTH, size, rngs=nnx.Rngs(0)) for size in SIZES])
    for layer, (w, b) in zip(layers, PAIRS, strict=True):
        layer.kernel[...] = jnp.asarray(w)
        layer.bias[...] = jnp.asarray(b)
    graph, state = nnx.split(layers)
    after = updated(state, lambda p, x: outputs(list(nnx.merge(graph, p)), x))
    return [(layer.kernel[...], layer.bias[...]) for layer in nnx.merge(graph, after)]


def as_pytorch():
    def pairs(params):
        return [(params[f"{i}.weight"].T, params[f"{i}.bias"]) for i in range(len(PAIRS))]

    params = {f"{i}.weight": w.T for i, (w, _) in enumerate(PAIRS)}
    params |= {f"{i}.bias": b for i, (_, b) in enumerate(PAIRS)}
    return pairs(updated(params, jax.jit(lambda p, x: from_pairs(pairs(p), x))))


def as_equinox_under_a_scan():
    def apply(params, x):
        one = functools.partial(outputs, [lambda x, w=w, b=b: w @ x + b for w, b in params])
        return jax.lax.map(jax.vmap(one), x)

    return [(w.T, b) for w, b in updated([(w.T, b) for w, b in PAIRS], apply)]


@pytest.mark.parametrize(
    "layout", [in_a_tuple, as_flax_linen, as_flax_nnx, as_pytorch, as_equinox_under_a_scan]
)
def test_every_layout_of_parameters_gets_the_same_update(layout):
    assert np.abs(expected()[0][0] - PAIRS[0][0]).max() > 1e-3
    assert_close(layout(), expected())


def test_one_layer_for_every_output_is_refused():
    def apply(params, x):
        parts = jnp.split(jnp.tanh(x @ params[0]) @ params[1], len(OUTPUTS), -1)
        pairs = zip(OUTPUTS.items(), parts, strict=True)
        return {name: part.reshape(*x.shape[:2], *shape) for (name, shape), part in pairs}

    with pytest.raises(disco.InputError, match="give the logits a last layer of their own"):
        updated((np.ones((WIDTH, 4)), np.ones((4, 3 * len(OUTPUTS)))), apply)


def test_parameters_in_one_vector_are_refused():
    vector, unravel = jax.flatten_util.ravel_pytree(PAIRS)
    with pytest.raises(disco.InputError, match="with arrays of its own"):
        updated(vector, lambda p, x: from_pairs(unravel(p), x))


class Torso(hk.Module):
    def __call__(self, observation):
        return jax.nn.relu(hk.Linear(4)(jax.nn.relu(hk.Linear(6)(observation))))


def test_a_torso_of_ones_own_learns_as_the_same_built_in_one_does():
    def learner(network):
        settings = disco.AgentSettings.from_dict({"network": network, "optimizer": "sgd"})
        return disco.Agent(disco.make_env("catch/4x3"), STORED.rule, settings).learner

    def after(learner, params):
        return jax.jit(lambda p: learner.update(STORED.params, learner.start(p), BATCH))(params)[
            0
        ].params

    def renamed(params):
        names = {"torso_0": "torso/torso/linear_1", "torso_1": "torso/torso/linear"}
        return {names.get(name, name): layer for name, layer in params.items()}

    built_in = learner({"torso": (6, 4)})
    params = jax.jit(built_in.network.init)(KEY, BATCH.observation[0])
    params = {name: params.unpack()[name] for name in params.shapes()}
    assert_close(
        after(learner({"module": Torso}), renamed(params)), renamed(after(built_in, params))
    )
