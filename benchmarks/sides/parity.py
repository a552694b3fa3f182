"""One update and its meta-gradient on the device, beside the same in float64 on the CPU."""

from typing import Any

import jax
import numpy as np

import disco
from disco._src.core import trees
from disco._src.core.packing import Packed, bare, joined, pack
from disco._src.core.types import Tree
from disco._src.meta.gradient import Validation, meta_gradient
from disco._src.runtime.precision import full_precision


def errors(stored: disco.StoredRule, precision: str | None) -> dict[str, float]:
    """Of an update's gradient and of its meta-gradient, relative to their lengths.

    `precision` is that of the device's products, or None for disco's own choice.
    """
    network = stored.agent.network.updated({"head_deviation": 0.3})
    settings = disco.AgentSettings(network=network, optimizer="sgd", learning_rate=0.1)
    agent, key = disco.Agent(disco.make_env("catch"), stored.rule, settings), jax.random.key(0)

    def start() -> Tree:
        state = agent.init(None, key)
        return state.learner, agent.act(state.learner.params, None, state.actor, key, 0.0)[1]

    @jax.jit
    @full_precision
    def gradients(params: Tree, learner: Tree, batch: disco.Rollout) -> Tree:
        after, _, updates = agent.learn(params, learner, None, batch, jax.random.key(0), 0.0)
        validation = Validation(batch, batch.reward)
        found, _ = meta_gradient(agent, params, updates, after, validation, disco.Objective(0.1))
        first = agent.learner.update(params, learner, trees.index(updates.batch, 0))
        return {"gradient": first.gradient.vector, "meta-gradient": found.vector}

    inputs = jax.device_get((stored.params, *jax.jit(start)()))
    with jax.default_matmul_precision(precision):
        ours = jax.device_get(gradients(*inputs))
    with jax.enable_x64(), jax.default_device(jax.devices("cpu")[0]):
        exact = jax.device_get(gradients(*_in_float64(inputs)))
    return {k: float(np.linalg.norm(ours[k] - x) / np.linalg.norm(x)) for k, x in exact.items()}


def _in_float64(tree: Tree) -> Tree:
    def widen(x: Any) -> Any:
        if isinstance(x, Packed):  # It unpacks to the types that it was packed from.
            return joined(pack(_in_float64(bare(x).unpack())), _in_float64(x.beside))
        return x.astype(float) if x.dtype.kind == "f" else x

    return jax.tree.map(widen, tree, is_leaf=lambda x: isinstance(x, Packed))
