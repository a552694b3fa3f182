"""What the broad rule's meta-network reads. None of it is a policy update."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from disco._src.core.types import Array, Outputs, Rollout
from disco._src.maths.categorical import at_action, log_probs, mask_logits
from disco._src.maths.statistics import masked_mean
from disco._src.maths.transforms import slog
from disco._src.rules.action_values import target_heads
from disco._src.rules.broad.coefficients import Coefficients
from disco._src.rules.disco.encoder import MetaInputs
from disco._src.rules.disco.values import Values
from disco._src.rules.known_terms import log_proposal

_MAX_ADVANTAGE = 3.0  # In standard deviations.
_MIN_LOG_PROBABILITY = -20.0


class Stream(NamedTuple):
    """Of novelty, or of the reward at a further discount. Advantages are normalised."""

    returns: Array  # [T, B]
    advantage: Array  # [T, B]
    q_advantage: Array  # [T, B, A]


class More(NamedTuple):
    """The broad rule's `Values.more`."""

    coefficients: Coefficients
    visits: Array  # [T, B]: 1 / √n for n visits, less its running mean.
    novelty: Stream
    horizons: tuple[Stream, ...]


def broad_inputs(rollout: Rollout, values: Values, outputs: Outputs) -> MetaInputs:
    """Beside most of Disco103's: log-probabilities, the age, visit counts and other horizons."""
    more: More = values.more
    c = more.coefficients
    action = rollout.action
    online = outputs.online

    def log_policy(logits: Array) -> Array:
        legal = mask_logits(logits[:-1], rollout.legal_actions)
        return jnp.maximum(log_probs(legal), _MIN_LOG_PROBABILITY)

    def clipped(advantage: Array, gain: Array | float = c.advantage_gain) -> Array:
        return jnp.clip(jnp.exp(gain) * advantage, -_MAX_ADVANTAGE, _MAX_ADVANTAGE)

    def centred(advantage: Array) -> Array:
        return advantage - masked_mean(advantage, rollout.valid)

    # The meta-gradient passes through these, or it would miss how they hold the policy back.
    log_pi = log_policy(online["logits"])
    drift = log_policy(jax.lax.stop_gradient(target_heads(outputs)["logits"])) - log_pi
    advantage = clipped(centred(values.advantage))
    per_action = {
        "pi": jnp.exp(log_pi),
        "mu": values.mu,
        "log_pi": jnp.exp(c.log_policy_gain) * (log_pi + log_proposal(rollout)) / 4,
        "drift": jnp.exp(c.drift_gain) * drift,
        "is_taken": jax.nn.one_hot(action, log_pi.shape[-1]),
        "advantage": jnp.broadcast_to(advantage[..., None], log_pi.shape),
        "q_advantage": clipped(values.q_advantage[:-1]),
        "novelty_q_advantage": clipped(more.novelty.q_advantage, 0.0),
    }
    per_step = {
        "pi": at_action(per_action["pi"], action),
        "mu": at_action(values.mu, action),
        "reward": slog(values.reward),
        "goes_on": 1.0 - rollout.terminated,
        "v": slog(values.v[:-1]),
        "next_v": slog(values.v[1:]),
        "age": jnp.broadcast_to(1 - 2 * jnp.asarray(outputs.rate_share), action.shape),
        "visits": slog(4 * more.visits),
        "advantage": advantage,
        "novelty_advantage": clipped(centred(more.novelty.advantage), 0.0),
    }
    for place, stream in enumerate(more.horizons):
        per_action[f"q_advantage_{place}"] = clipped(stream.q_advantage)
        per_step[f"advantage_{place}"] = clipped(centred(stream.advantage))
    if "embedded_y" in online:
        y, z = online["embedded_y"], online["embedded_z"]
        per_action["z"] = z[:-1]
        per_step |= {"y": y[:-1], "next_y": y[1:], "z": at_action(z[:-1], action)}
        per_step["next_mean_z"] = jnp.sum(values.pi * z, axis=-1)[1:]
    return MetaInputs(per_step, per_action)
