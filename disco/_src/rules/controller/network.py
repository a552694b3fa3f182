"""The lifetime network: from an agent's statistics to the coefficients of its update."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from disco._src.core.types import Array, Key, Tree
from disco._src.rules.controller.settings import ControllerSettings
from disco._src.rules.controller.statistics import INPUTS, NUM_CLOCKS


class Coefficients(NamedTuple):
    """Each is [], and ControllerSettings says what it does."""

    advantage_weight: Array
    q_weight: Array
    entropy_weight: Array
    final_entropy_weight: Array
    negative_weight: Array
    advantage_floor: Array
    reward_size: Array
    value_cost: Array
    bonus: Array
    novelty_cost: Array
    step_size: Array
    # These lie between 0 and 1.
    target_pull_weight: Array
    discount: Array
    trace_decay: Array
    correction: Array
    greed: Array
    optimism: Array
    centring: Array
    novelty_discount: Array


_NAMES = Coefficients._fields
_IS_FRACTION = np.arange(len(_NAMES)) >= _NAMES.index("target_pull_weight")
# An output of 1 adds this to a coefficient's log or logit. One σ then suits them all.
_UNITS = np.array(
    [
        {"optimism": 0.5, "step_size": 1, "discount": 1, "q_weight": 1, "reward_size": 1}.get(
            x, 1.5
        )
        for x in _NAMES
    ]
)
_MAX_CHANGE = 6.0
_ROWS = {"constants": 1, "age": NUM_CLOCKS, "statistics": len(INPUTS) - NUM_CLOCKS}
NUM_ROWS = sum(_ROWS.values())
# An input whose deviation over a lifetime is under 0.3 counts as a constant to that lifetime.
_LEAST_VARIANCE = 0.3**2


def init_params(settings: ControllerSettings, key: Key) -> dict[str, Array]:
    """They give the coefficients that `settings` hold."""
    params = {name: jnp.zeros((rows, len(_NAMES))) for name, rows in _ROWS.items()}
    if (size := settings.hidden_size) is not None:
        params["hidden"] = jax.random.normal(key, (NUM_ROWS, size))
        params["output"] = jnp.zeros((size, len(_NAMES)))
    return params


def with_bias(inputs: Array) -> Array:
    """[12]: what each row of the linear map is multiplied by, from `inputs` [11]."""
    return jnp.concatenate([jnp.ones(1), inputs])


def coefficients(settings: ControllerSettings, params: Tree, x: Array) -> Coefficients:
    """`x` [12] is from `with_bias`."""
    output = jnp.sum(x[:, None] * _linear_map(params), axis=0)
    if (size := settings.hidden_size) is not None:
        output += jnp.tanh(x @ params["hidden"]) @ params["output"] / np.sqrt(size)
    factor = jnp.exp(jnp.clip(_UNITS * output, -_MAX_CHANGE, _MAX_CHANGE))
    start = jnp.array([getattr(settings, name) for name in _NAMES], float)
    # The factor multiplies a weight, and a fraction's odds.
    return Coefficients(*(start * factor / (1 + _IS_FRACTION * start * (factor - 1))))


def along_inputs(noise: Tree, products: Array) -> Tree:
    """The part of the map's `noise` that inputs with the mean outer `products` [12, 12] read."""
    linear = _linear_map(noise)
    is_perturbed = linear.any(axis=1)
    products *= is_perturbed * is_perturbed[:, None]
    kept = jnp.linalg.solve(products + _LEAST_VARIANCE * jnp.eye(NUM_ROWS), products @ linear)
    return noise | dict(zip(_ROWS, jax.lax.split(kept, list(_ROWS.values())), strict=True))


def _linear_map(params: Tree) -> Array:
    """[12, C]"""
    return jnp.concatenate([params[name] for name in _ROWS])
