"""The rule's network: everything that is discovered."""

from typing import NamedTuple

import haiku as hk
import jax.numpy as jnp

from disco.maths.linear import Linear
from disco.maths.statistics import masked_mean
from disco.rules.disco.encoder import Embedded, encode
from disco.rules.disco.layers import Embeddings, action_block, backward_lstm
from disco.rules.disco.settings import DiscoSettings
from disco.rules.disco.values import Values
from disco.types import Array, Heads, Rollout


class Proposal(NamedTuple):
    """The network's outputs, as logits."""

    policy: Array  # [T, B, A]
    y: Array  # [T, B, P]
    z: Array  # [T, B, P]


def is_wide(layer: str) -> bool:
    """Whether a layer is among those that do nearly all the arithmetic."""
    return layer in ("trajectory_lstm", "y_target", "z_target") or layer.endswith("_hidden")


def propose(
    settings: DiscoSettings,
    lifetime: hk.LSTMState,
    rollout: Rollout,
    values: Values,
    online: Heads,
    target: Heads,
) -> tuple[Proposal, hk.LSTMState]:
    """The targets for one batch, and the next lifetime state. Call it inside `hk.transform`."""

    def linear(name: str, size: int, deviation: float, bias: float = 0.0) -> hk.Linear:
        w_init, b_init = hk.initializers.TruncatedNormal(deviation), hk.initializers.Constant(bias)
        return hk.Linear(size, w_init=w_init, b_init=b_init, name=name)

    # The encoders. The first feeds the trajectory network, and the last the lifetime network.
    names = ["encoder", "lifetime_encoder"] if settings.lifetime_encoder else ["encoder"]
    sizes = (settings.prediction_size, settings.embedding_size)
    embed_y = Embeddings([f"{name}_y" for name in names], *sizes)
    embed_z = Embeddings([f"{name}_z" for name in names], *sizes)
    embedded = (
        embed_y(online["y"]),
        embed_y(target["y"]),
        embed_z(online["z"]),
        embed_z(target["z"]),
    )
    encodings = [
        encode(name, settings.action_channels, rollout, values, Embedded(*predictions))
        for name, *predictions in zip(names, *embedded, strict=True)
    ]

    # The trajectory network.
    size, deviation = settings.trajectory_size, settings.output_deviation
    hidden = backward_lstm("trajectory_lstm", size, encodings[0].per_step, rollout.continues)
    u = hidden * linear("gate", size, settings.gate_deviation, settings.gate_bias)(lifetime.hidden)
    y = Linear("y_target", size, settings.prediction_size, deviation)(u)
    z = Linear("z_target", size, settings.prediction_size, deviation)(u)
    block = action_block(
        "policy_block", settings.policy_channels, encodings[0].per_action, rollout.step_mask, u
    )
    policy = linear("policy_target", 1, settings.policy_deviation)(block)[..., 0]

    # The lifetime network. Its input layers are linear, so the batch is averaged before them.
    def batch_mean(x: Array) -> Array:
        return masked_mean(x, rollout.valid[..., None], axis=(0, 1))

    summary = [
        batch_mean(encodings[-1].per_step),
        linear("summary", 1, deviation)(batch_mean(u)),
        batch_mean(embed_y(y)[-1][..., None]),
    ]
    x = hk.Linear(settings.lifetime_input_size, name="lifetime_input")(jnp.concatenate(summary))
    _, lifetime = hk.LSTM(settings.lifetime_size, name="lifetime_lstm")(x, lifetime)
    return Proposal(policy, y, z), lifetime
