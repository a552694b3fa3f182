"""The action-value head and the target network, as DiscoRL and the controller have them."""

from typing import Protocol

import jax

from disco._src.core.types import Array, Heads, Outputs, Rollout
from disco._src.maths import categorical, transforms
from disco._src.maths.statistics import masked_mean

REWARD_DECAY = 0.9995  # Slow, because values must be learned anew when the scale changes.


class Bins(Protocol):
    """The settings that say what the head holds."""

    @property
    def num_bins(self) -> int: ...

    @property
    def value_limit(self) -> float: ...


def value_loss(settings: Bins, returns: Array, head: Array) -> Array:
    """[...], from `returns` [...] and `head` [..., bins]."""
    if settings.num_bins == 1:
        return 0.5 * (head[..., 0] - transforms.squash(returns)) ** 2
    two_hot = transforms.value_to_bins(returns, settings.value_limit, settings.num_bins)
    return categorical.cross_entropy(two_hot, head)


def value_of(settings: Bins, head: Array) -> Array:
    """[...], from `head` [..., bins]."""
    if settings.num_bins == 1:
        return transforms.unsquash(head[..., 0])
    return transforms.value_from_bins(head, settings.value_limit)


def target_heads(outputs: Outputs) -> Heads:
    if outputs.target is None:
        raise ValueError("this rule reads a target network, and outputs.target is None")
    return outputs.target


def drift(policy: Array, rollout: Rollout, outputs: Outputs) -> Array:
    """[]: the mean KL(target network's policy ‖ `policy`), for masked logits [T, B, A]."""
    slow_logits = jax.lax.stop_gradient(target_heads(outputs)["logits"][:-1])
    slow_logits = categorical.mask_logits(slow_logits, rollout.legal_actions)
    return masked_mean(categorical.kl(slow_logits, policy), rollout.valid)
