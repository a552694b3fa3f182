"""The lifetime network: from an agent's statistics to the coefficients of its update."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from disco._src.core.errors import check_known
from disco._src.core.types import Array, Key, Tree
from disco._src.rules.controller.settings import ControllerSettings
from disco._src.rules.controller.statistics import INPUTS, LENGTH, NUM_CLOCKS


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
    target_pull_weight: Array
    discount: Array
    trace_decay: Array
    correction: Array
    greed: Array
    optimism: Array
    centring: Array
    novelty_discount: Array
    policy_step: Array | None = None
    value_step: Array | None = None
    shrinkage: Array | None = None
    whitening: Array | None = None
    freshness: Array | None = None
    history_step: Array | None = None
    frontier_weight: Array | None = None
    exact_weight: Array | None = None


_FRACTIONS = (
    *("target_pull_weight", "discount", "trace_decay", "correction", "greed", "optimism"),
    *("centring", "novelty_discount", "freshness"),
)
# An output of 1 adds so much to a coefficient's log or logit. One σ then suits them all.
_USUAL_UNIT = 1.5
_UNITS = {"optimism": 0.5} | dict.fromkeys(
    ("step_size", "discount", "q_weight", "reward_size", "policy_step", "value_step"), 1.0
)
_MAX_CHANGE = 6.0
_MOST_PATIENT_HORIZON = 333
_ROWS = {"constants": 1, "age": NUM_CLOCKS, "statistics": len(INPUTS) - NUM_CLOCKS, "length": 1}
# An input whose deviation over a lifetime is under 0.3 counts as a constant to that lifetime.
_LEAST_VARIANCE = 0.3**2


def input_names(settings: ControllerSettings) -> tuple[str, ...]:
    """The I inputs. The map has a row for a bias, and then one for each."""
    return INPUTS + (LENGTH,) * settings.reads_length


def coefficient_names(settings: ControllerSettings) -> list[str]:
    """The C columns of the map."""
    names = [name for name in Coefficients._fields if getattr(settings, name) is not None]
    check_known("coefficient in rule.wide", settings.wide, names)
    check_known("coefficient in rule.constant", settings.constant, names)
    return names


def init_params(settings: ControllerSettings, key: Key) -> dict[str, Array]:
    """They give the coefficients that `settings` hold."""
    columns = len(coefficient_names(settings))
    params = {name: jnp.zeros((rows, columns)) for name, rows in _ROWS.items()}
    if not settings.reads_length:
        del params["length"]
    if (size := settings.hidden_size) is not None:
        params["hidden"] = jax.random.normal(key, (1 + len(input_names(settings)), size))
        params["output"] = jnp.zeros((size, columns))
    return params


def with_bias(inputs: Array) -> Array:
    """[I + 1]: what each row of the linear map is multiplied by, from `inputs` [I]."""
    return jnp.concatenate([jnp.ones(1), inputs])


def coefficients(settings: ControllerSettings, params: Tree, x: Array) -> Coefficients:
    """`x` [I + 1] is from `with_bias`."""
    output = jnp.sum(x[:, None] * linear_map(params), axis=0)
    if (size := settings.hidden_size) is not None:
        output += jnp.tanh(x @ params["hidden"]) @ params["output"] / np.sqrt(size)
    names = coefficient_names(settings)
    units = np.array([_UNITS.get(name, _USUAL_UNIT) for name in names])
    units *= (1 + np.isin(names, settings.wide)) * ~np.isin(names, settings.constant)
    factor = jnp.exp(jnp.clip(units * output, -_MAX_CHANGE, _MAX_CHANGE))
    start = jnp.array([getattr(settings, name) for name in names], float)
    # The factor multiplies a weight, and a fraction's odds.
    values = start * factor / (1 + np.isin(names, _FRACTIONS) * start * (factor - 1))
    return Coefficients(**dict(zip(names, values, strict=True)))


def with_patience(c: Coefficients, patience: float | None, updates: Array) -> Coefficients:
    """More data can support a longer horizon (Jiang et al. 2015). `updates` is []."""
    if patience is None:
        return c
    horizon = jnp.clip(patience * jnp.sqrt(updates), 1, _MOST_PATIENT_HORIZON)
    return c._replace(discount=jnp.maximum(c.discount, 1 - 1 / horizon))


def calm(settling: float | None, updates: Array) -> ArrayLike:
    """[]: falls from 1 with the `updates` [] so far, as stochastic approximation's steps do."""
    return 1.0 if settling is None else jax.lax.rsqrt(1 + updates / settling)


def along_inputs(noise: Tree, products: Array) -> Tree:
    """The part of the map's `noise` that inputs with these mean `products` [I + 1, I + 1] read."""
    linear, rows = linear_map(noise), {name: n for name, n in _ROWS.items() if name in noise}
    is_perturbed = linear.any(axis=1)
    products *= is_perturbed * is_perturbed[:, None]
    kept = jnp.linalg.solve(products + _LEAST_VARIANCE * jnp.eye(len(linear)), products @ linear)
    return noise | dict(zip(rows, jax.lax.split(kept, list(rows.values())), strict=True))


def without(settings: ControllerSettings, params: Tree, names: Sequence[str]) -> Tree:
    """`params`, with 0 for the weights that set these coefficients."""
    kept = ~np.isin(coefficient_names(settings), names)
    return {name: x if name == "hidden" else x * kept for name, x in params.items()}


def adopted(settings: ControllerSettings, former: ControllerSettings, params: Tree) -> Tree:
    """`params` of the `former` settings, with columns of 0 for the coefficients that are new."""
    had = coefficient_names(former)
    columns = [had.index(name) if name in had else -1 for name in coefficient_names(settings)]
    padded = {name: np.pad(x, [(0, 0), (0, 1)]) for name, x in params.items() if name != "hidden"}
    return params | {name: x[:, columns] for name, x in padded.items()}


def linear_map(params: Tree) -> Array:
    """[I + 1, C]"""
    return jnp.concatenate([params[name] for name in _ROWS if name in params])
