"""The meta-network: everything that is discovered."""

from collections.abc import Callable
from typing import NamedTuple

import haiku as hk
import jax.numpy as jnp
from jax.typing import DTypeLike

from disco._src.core.errors import InputError
from disco._src.core.types import Array, Heads, Outputs, Rollout
from disco._src.maths.linear import Linear
from disco._src.maths.statistics import masked_mean
from disco._src.rules.disco.encoder import MetaInputs, encode
from disco._src.rules.disco.layers import Embeddings, action_block
from disco._src.rules.disco.settings import DiscoSettings
from disco._src.rules.disco.values import Values
from disco._src.rules.known_terms import NAMES, known_terms, mix


class Proposal(NamedTuple):
    """The meta-network's outputs, as logits."""

    policy: Array  # [T, B, A]
    y: Array | None  # [T, B, P]
    z: Array | None  # [T, B, P]


def is_wide(layer: str) -> bool:
    """Whether a layer is among those that do nearly all the arithmetic."""
    return layer in ("trajectory_lstm", "y_target", "z_target") or layer.endswith("_hidden")


def propose(
    settings: DiscoSettings,
    inputs: Callable[[Rollout, Values, Outputs], MetaInputs],
    trajectory_network: Callable[[Array, Array], Array],
    lifetime: hk.LSTMState,
    rollout: Rollout,
    values: Values,
    outputs: Outputs,
) -> tuple[Proposal, hk.LSTMState]:
    """The targets for one batch, and the next lifetime state. Call it inside `hk.transform`.

    u = trajectory_network(encode(inputs)) ⊙ gate(lifetime state), and each target is read from u.
    """
    online = outputs.online
    target = outputs.target or {}

    def linear(name: str, size: int, stddev: float, bias: float = 0.0) -> hk.Linear:
        w_init, b_init = hk.initializers.TruncatedNormal(stddev), hk.initializers.Constant(bias)
        return hk.Linear(size, w_init=w_init, b_init=b_init, name=name)

    # The encoders. The first feeds the trajectory network, and the last the lifetime network.
    own_encoder = settings.lifetime_network and settings.lifetime_encoder
    names = ["encoder", "lifetime_encoder"] if own_encoder else ["encoder"]
    seen = [outputs] * len(names)
    if settings.predictions:
        sizes = (settings.prediction_size, settings.embedding_size)
        embed_y = Embeddings([f"{name}_y" for name in names], *sizes)
        embed_z = Embeddings([f"{name}_z" for name in names], *sizes)

        def embedded(heads: Heads) -> list[Heads]:
            pairs = zip(embed_y(heads["y"]), embed_z(heads["z"]), strict=True)
            return [{**heads, "embedded_y": y, "embedded_z": z} for y, z in pairs]

        both = zip(embedded(online), embedded(target), strict=True)
        seen = [Outputs(*heads, rate_share=outputs.rate_share) for heads in both]
    encodings = [
        encode(name, settings, rollout, inputs(rollout, values, its))
        for name, its in zip(names, seen, strict=True)
    ]

    # The trajectory network.
    u = trajectory_network(encodings[0].per_step, rollout.continues)
    if jnp.shape(u)[:-1] != rollout.action.shape:
        raise InputError(
            f"a trajectory network must give [T, B, H] with [T, B] = {list(rollout.action.shape)}, "
            f"and gave {list(jnp.shape(u))}"
        )
    size = u.shape[-1]
    stddev = settings.output_deviation
    if settings.lifetime_network:
        u *= linear("gate", size, settings.gate_deviation, settings.gate_bias)(lifetime.hidden)
    y = z = None
    if settings.predictions:
        y = Linear("y_target", size, settings.prediction_size, stddev)(u)
        z = Linear("z_target", size, settings.prediction_size, stddev)(u)
    block = action_block(
        "policy_block", settings.policy_channels, encodings[0].per_action, rollout.legal_actions, u
    )
    policy = linear("policy_target", 1, settings.policy_deviation)(block)[..., 0]
    if settings.known_terms:
        terms = jnp.concatenate(
            [policy[..., None], known_terms(rollout, values, online, target)], -1
        )
        policy = mix(terms, _mixture(policy.dtype), outputs.rate_share)
    if not settings.lifetime_network:
        return Proposal(policy, y, z), lifetime

    # The lifetime network. Its input layers are linear, so the batch is averaged before them.
    def batch_mean(x: Array) -> Array:
        return masked_mean(x, rollout.valid[..., None], axis=(0, 1))

    summary = [
        batch_mean(encodings[-1].per_step),
        linear("summary", 1, stddev)(batch_mean(u)),
    ]
    if y is not None:
        summary.append(batch_mean(embed_y(y)[-1][..., None]))
    x = hk.Linear(settings.lifetime_input_size, name="lifetime_input")(jnp.concatenate(summary))
    _, lifetime = hk.LSTM(settings.lifetime_size, name="lifetime_lstm")(x, lifetime)
    return Proposal(policy, y, z), lifetime


def _mixture(dtype: DTypeLike) -> Array:
    """[5, 2]: the early and late weights of the meta-network's output and of the known terms.

    They decide much of a rule's character, and are few enough to evolve.
    """
    with hk.name_scope("mixture"):
        gain = hk.get_parameter("network", (2,), dtype, jnp.ones)
        return jnp.stack(
            [gain, *(hk.get_parameter(name, (2,), dtype, jnp.zeros) for name in NAMES)]
        )
