"""Finds the hits in gymnax's Seaquest by the cells of its board, with the same results.

gymnax compares each of 100 places for a bullet with each of 100 for a target, four times in a step,
which is most of the step's time.
"""

import types
from typing import Any

import jax.numpy as jnp
from gymnax.environments.minatar import seaquest_helpers

from disco._src.core.types import Array

_REPLACED = "collide_bullets"
_SIDE = seaquest_helpers.BOARD_SIZE + 2  # An entity may be one cell beyond either edge.


def speed_up(env: Any) -> None:
    """Changes this instance alone."""
    for name, method in vars(type(env)).items():
        if isinstance(method, types.FunctionType) and _REPLACED in method.__code__.co_names:
            names = method.__globals__ | {_REPLACED: collide}
            changed = types.FunctionType(
                method.__code__, names, name, method.__defaults__, method.__closure__
            )
            setattr(env, name, types.MethodType(changed, env))


def collide(
    bullets: Array, num_bullets: Array, targets: Array, num_targets: Array
) -> tuple[Array, ...]:
    """The bullets [N, 3] and targets [N, ...] that are left, each with their number, and the hits.

    In each cell that has both, the last bullet destroys the first target.
    """
    places = jnp.arange(len(bullets))
    is_bullet = places < num_bullets
    is_target = places < num_targets
    bullet_cells = _cells(bullets)
    target_cells = _cells(targets)
    last_bullet = jnp.full(_SIDE**2, -1).at[bullet_cells].max(jnp.where(is_bullet, places, -1))
    nobody = len(places)
    first_target = jnp.full(_SIDE**2, nobody)
    first_target = first_target.at[target_cells].min(jnp.where(is_target, places, nobody))

    is_spent = (last_bullet[bullet_cells] == places) & (first_target[bullet_cells] < nobody)
    is_hit = (first_target[target_cells] == places) & (last_bullet[target_cells] >= 0)
    return (
        *seaquest_helpers.compact(bullets, is_bullet & ~is_spent),
        *seaquest_helpers.compact(targets, is_target & ~is_hit),
        is_hit.sum(dtype=jnp.float32),
    )


def _cells(entities: Array) -> Array:
    """[N] int, from rows that begin with x and y."""
    return (entities[:, 0] + 1) * _SIDE + entities[:, 1] + 1
