"""From many agents' meta-gradients to one step of the rule."""

import fnmatch
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
import optax

from disco._src.core import trees
from disco._src.core.errors import unknown_name
from disco._src.core.packing import Packed
from disco._src.core.types import Array, Tree
from disco._src.meta.machine.layout import count_agents, mean_over_agents
from disco._src.meta.settings import MetaOptimizerSettings


def only_trained(shapes: Tree, patterns: Sequence[str]) -> Callable[[Packed], Packed]:
    """A function that zeroes those of the meta-parameters that no pattern names."""
    leaves, names = trees.named_leaves(shapes), set[str]()
    for pattern in patterns:
        if not (found := fnmatch.filter(leaves, pattern.removeprefix("params/"))):
            raise unknown_name("parameter in `trained`", pattern, leaves)
        names.update(found)
    if names == leaves.keys():
        return lambda packed: packed
    kept = np.concatenate([np.full(leaf.size, name in names) for name, leaf in leaves.items()])
    return lambda packed: jax.tree.map(lambda x: jnp.where(kept, x, 0), packed)


def unit_norm(tree: Tree) -> Tree:
    """`tree` scaled to length 1. Zero stays zero."""
    return optax.tree.scale(1 / jnp.maximum(optax.tree.norm(tree), 1e-20), tree)


def per_agent_normalizer(settings: MetaOptimizerSettings) -> optax.GradientTransformation:
    """Puts one agent's meta-gradient on a common scale, so that no environment dominates."""
    if settings.per_agent == "unit_norm":
        return optax.stateless(lambda gradient, _: unit_norm(gradient))
    if settings.per_agent == "adam":
        return optax.chain(optax.scale_by_adam(), optax.clip(1.0))
    return optax.identity()


def rule_optimizer(
    settings: MetaOptimizerSettings, meta_steps: int
) -> optax.GradientTransformation:
    # At a constant rate, runs of any length share one compiled program.
    length = 1 if settings.final_rate_share == 1 else max(meta_steps, 1)
    rate = optax.cosine_decay_schedule(settings.learning_rate, length, settings.final_rate_share)
    return optax.adam(rate) if settings.kind == "adam" else optax.sgd(rate)


@jax.named_scope("agreement")
def agreement(gradients: Tree, counts: Array) -> Array:
    """[]: the mean cosine between two agents' `gradients` [N, ...]. NaN without two to compare."""
    usable = counts & (jax.vmap(optax.tree.norm)(gradients) > 0)
    count = count_agents(usable)
    mean_direction = mean_over_agents(jax.vmap(unit_norm)(gradients), usable)
    # |Σu|² is n plus the sum of the cosines over ordered pairs.
    cosine = (count * optax.tree.norm(mean_direction, squared=True) - 1) / (count - 1)
    return jnp.where(count > 1, cosine, jnp.nan)
