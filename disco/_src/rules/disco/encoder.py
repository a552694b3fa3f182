"""The encoder: describes each step by numbers that mean the same in every environment."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from disco._src.core.errors import InputError
from disco._src.core.types import Array, Outputs, Rollout
from disco._src.maths.categorical import at_action
from disco._src.maths.groups import group_advantage
from disco._src.maths.statistics import masked_mean
from disco._src.maths.transforms import slog
from disco._src.rules.disco.layers import action_block
from disco._src.rules.disco.settings import DiscoSettings
from disco._src.rules.disco.values import Values


class MetaInputs(NamedTuple):
    """What the meta-network reads, by name. The order of the names is that of its weights' rows.

    Args:
        per_step: Each is [T, B].
        per_action: Each is [T, B, A].
    """

    per_step: dict[str, Array]
    per_action: dict[str, Array]


class Encoding(NamedTuple):
    per_step: Array  # [T, B, F + 2C], where F is 23 for the published rule.
    per_action: Array  # [T, B, A, C]


def published_inputs(
    settings: DiscoSettings, rollout: Rollout, values: Values, outputs: Outputs
) -> MetaInputs:
    """Those of Disco103. `slog` is sign(x) log(1 + |x|)."""
    action = rollout.action
    networks = {"": outputs.online, "target_": outputs.target or {}}
    predictions = networks if settings.predictions else {}
    per_action = {
        "pi": values.pi[:-1],
        "mu": values.mu,
        "target_pi": values.target_pi[:-1],
        **{f"{prefix}z": heads["embedded_z"][:-1] for prefix, heads in predictions.items()},
        "target_q": slog(values.target_q[:-1]),
        "q_advantage": slog(values.q_advantage[:-1]),
        "normalized_q_advantage": values.normalized_q_advantage[:-1],
        "is_taken": jax.nn.one_hot(action, values.pi.shape[-1]),
    }
    per_step = {
        "pi": at_action(values.pi[:-1], action),
        "mu": at_action(values.mu, action),
        "reward": slog(values.reward),
        "goes_on": 1.0 - rollout.terminated,
        "v": slog(values.v[:-1]),
        "next_v": slog(values.v[1:]),
        "advantage": slog(values.advantage),
        "normalized_advantage": values.normalized_advantage,
        "target_pi": at_action(values.target_pi[:-1], action),
    }
    for prefix, heads in predictions.items():
        per_step[f"{prefix}y"] = heads["embedded_y"][:-1]
        per_step[f"{prefix}next_y"] = heads["embedded_y"][1:]
    for prefix, heads in predictions.items():
        z = heads["embedded_z"]
        mean = jnp.sum(values.pi * z, axis=-1)
        # The floor is finite in case a final observation has no legal action.
        best = jnp.max(z, axis=-1, where=rollout.action_mask, initial=-1e3)
        per_step[f"{prefix}z"] = at_action(z[:-1], action)
        per_step |= {f"{prefix}mean_z": mean[:-1], f"{prefix}next_mean_z": mean[1:]}
        per_step |= {f"{prefix}best_z": best[:-1], f"{prefix}next_best_z": best[1:]}
    if settings.group_advantage:
        per_step["group_advantage"] = group_advantage(rollout)
    return MetaInputs(per_step, per_action)


def encode(name: str, settings: DiscoSettings, rollout: Rollout, inputs: MetaInputs) -> Encoding:
    """Action blocks read `per_action`. Their mean, and the taken action's, join `per_step`."""
    legal = rollout.legal_actions
    steps = rollout.action.shape
    per_step = _stacked("per_step", inputs.per_step, steps)
    actions = (*steps, rollout.behaviour_logits.shape[-1])
    per_action = _stacked("per_action", inputs.per_action, actions)
    for depth, width in enumerate(settings.action_channels):
        per_action = action_block(f"{name}_block_{depth}", width, per_action, legal)
    mean_action = masked_mean(per_action, None if legal is None else legal[..., None], axis=-2)
    parts = [per_step, mean_action, at_action(per_action, rollout.action)]
    return Encoding(jnp.concatenate(parts, axis=-1), per_action)


def _stacked(group: str, inputs: dict[str, Array], shape: tuple[int, ...]) -> Array:
    """[*shape, F]"""
    for name, x in inputs.items():
        if jnp.shape(x) != shape:
            raise InputError(
                f"the meta-network's input {group}[{name!r}] must have the shape {list(shape)}, "
                f"and has {list(jnp.shape(x))}"
            )
    return jnp.stack(list(inputs.values()), axis=-1)
