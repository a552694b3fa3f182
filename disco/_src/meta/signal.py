"""Tells the signal in a meta-gradient from its noise, and finds conflicts between environments.

Agents' noise is independent. So for the mean gradients g and g′ of two separate groups of agents,
g · g′ estimates the product of their true gradients without bias, whereas g · g adds the noise.
Each environment's agents are split into two such groups, in turn, so that their ages are alike.
"""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from disco._src.core.packing import Packed
from disco._src.core.types import Array
from disco._src.meta.machine.layout import Layout, sum_over_agents
from disco._src.runs.metrics_log import NOISE, SIGNAL, Metrics, product_key

_PAIRS_IN_A_STEP = 64  # On average. With more, their products are logged only every few steps.


class Halves(NamedTuple):
    """Of the 2C halves of C environments' agents."""

    products: Array  # [2C, 2C]: of the sums of their gradients.
    counts: Array  # [2C]: their finite agents.


@jax.named_scope("halves")
def halves(layout: Layout, gradients: Packed, counted: Array) -> Halves:
    """From every device's `gradients` [S, P], of the agents where `counted` [S] holds."""
    sizes = [len(demand.indices) for demand in layout.demands]
    half = np.concatenate([2 * env + np.arange(size) % 2 for env, size in enumerate(sizes)])
    is_in = counted & (layout.own(jnp.asarray(half)) == jnp.arange(2 * len(sizes))[:, None])
    rows = jnp.where(counted[:, None], gradients.vector, 0), jnp.ones(len(counted))
    sums, counts = sum_over_agents(rows, is_in.astype(float))
    return Halves(jnp.matmul(sums, sums.T, precision="highest"), counts)


def signal_metrics(envs: Sequence[str], found: Halves, step: int) -> Metrics:
    """On the host. A signal is a squared norm, and a noise the variance of the mean gradient."""
    products = np.array(found.products, float).reshape(len(envs), 2, len(envs), 2)
    counts = np.array(found.counts, float).reshape(len(envs), 2)
    sums = products.sum(axis=(1, 3))  # [C, C]
    agents = counts.sum(axis=1)  # [C]
    total = agents.sum()
    with np.errstate(divide="ignore", invalid="ignore"):
        between = sums / np.outer(agents, agents)
        signals = np.diag(products[:, 0, :, 1]) / counts.prod(axis=1)
        noises = np.diag(between) - signals
        # Where a half is empty, all the other environments' agents stand in for it.
        with_others = (sums.sum(axis=1) - np.diag(sums)) / (agents * (total - agents))
        known = np.where(counts.all(axis=1), noises, np.diag(between) - with_others)
        noise = np.sum(((agents / total) ** 2 * known)[agents > 0]) if total else np.nan
        values = {SIGNAL: sums.sum() / total**2 - noise, NOISE: noise}
    pairs = list(itertools.combinations(range(len(envs)), 2))
    if pairs:
        values |= {f"{SIGNAL}/{env}": x for env, x in zip(envs, signals, strict=True)}
        values |= {f"{NOISE}/{env}": x for env, x in zip(envs, noises, strict=True)}
        if step % math.ceil(len(pairs) / _PAIRS_IN_A_STEP) == 0:
            values |= {product_key(envs[a], envs[b]): between[a, b] for a, b in pairs}
    return {name: float(x) if np.isfinite(x) else None for name, x in values.items()}
