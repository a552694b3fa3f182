"""Policies as objects, so that agents and rules need not ask what kind of action they have."""

import abc
import dataclasses
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import log_ndtr

from disco._src.core.errors import InputError
from disco._src.core.spaces import ActionSpace, Box, Mixed, MultiDiscrete
from disco._src.core.types import Array, Candidates, Heads, Key, Rollout
from disco._src.maths import categorical

_SQUASH_MARGIN = 1e-3
_FAR = 100.0  # Standard deviations.
_NODES, _WEIGHTS = np.polynomial.hermite_e.hermegauss(16)  # For a mean under a Gaussian.


class Distribution(abc.ABC):
    """A batch [...] of distributions over actions. Results and their gradients are finite."""

    @abc.abstractmethod
    def log_prob(self, action: Array) -> Array:
        """[...]"""

    def plausibility(self, action: Array) -> Array:
        """[...]: from 0 to 1, however many dimensions an action has."""
        return jnp.exp(self.log_prob(action))

    @abc.abstractmethod
    def entropy(self) -> Array:
        """[...]: in nats."""

    @abc.abstractmethod
    def kl(self, other: Self) -> Array:
        """[...]: KL(self ‖ other)."""

    @abc.abstractmethod
    def mode(self) -> Array:
        """The likeliest actions."""

    @abc.abstractmethod
    def noise(self, key: Key, leading: tuple[int, ...] = ()) -> Array:
        """[*leading, ...]: noise for `sample_with`. One draw for many steps is much faster."""

    @abc.abstractmethod
    def sample_with(self, noise: Array) -> Array:
        """The actions that one step's `noise` picks."""

    def sample(self, key: Key) -> Array:
        return self.sample_with(self.noise(key))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Categorical(Distribution):
    """Unlike distrax's, it stays finite where actions are masked, and picks without a gather."""

    logits: Array  # [..., A], masked.

    def log_prob(self, action: Array) -> Array:
        return categorical.log_prob(self.logits, action)

    def entropy(self) -> Array:
        return categorical.entropy(self.logits)

    def kl(self, other: Self) -> Array:
        return categorical.kl(self.logits, other.logits)

    def mode(self) -> Array:
        return jnp.argmax(self.logits, axis=-1).astype(jnp.int32)

    def noise(self, key: Key, leading: tuple[int, ...] = ()) -> Array:
        return jax.random.gumbel(key, leading + self.logits.shape)

    def sample_with(self, noise: Array) -> Array:
        return Categorical(self.logits + noise).mode()


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class MultiCategorical(Distribution):
    """Independent parts. Its actions are [..., D] int."""

    parts: Categorical  # [..., D]: choices that a part lacks are masked.

    @classmethod
    def of(cls, space: MultiDiscrete, logits: Array) -> Self:
        """From masked `logits` [..., A], which hold the parts side by side."""
        sizes, choice = np.array(space.sizes)[:, None], np.arange(max(space.sizes))
        if (sizes == len(choice)).all():
            return cls(Categorical(logits.reshape(*logits.shape[:-1], len(sizes), -1)))
        places = np.cumsum(sizes)[:, None] - sizes + np.minimum(choice, sizes - 1)
        # Below any mask, so that a part with no legal choice still picks one of its own.
        return cls(Categorical(jnp.where(choice < sizes, logits[..., places], -jnp.inf)))

    def log_prob(self, action: Array) -> Array:
        return self.parts.log_prob(action).sum(axis=-1)

    def plausibility(self, action: Array) -> Array:
        return jnp.exp(self.parts.log_prob(action).mean(axis=-1))

    def entropy(self) -> Array:
        return self.parts.entropy().sum(axis=-1)

    def kl(self, other: Self) -> Array:
        return self.parts.kl(other.parts).sum(axis=-1)

    def mode(self) -> Array:
        return self.parts.mode()

    def noise(self, key: Key, leading: tuple[int, ...] = ()) -> Array:
        return self.parts.noise(key, leading)

    def sample_with(self, noise: Array) -> Array:
        return self.parts.sample_with(noise)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Gaussian(Distribution):
    """A diagonal Gaussian that is held within a box. Its actions [..., D] are the environment's.

    An action at a bound has the probability of the whole tail beyond it (Fujita and Maeda 2018).
    The KL, and a clipped dimension's entropy, are those of the Gaussian before it is held.
    """

    mean: Array  # [..., D]: in units of the box's `scale`, from its `centre`.
    log_std: Array  # [..., D]
    box: Box = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(cls, box: Box, logits: Array) -> Self:
        """From `logits` [..., 2D]: the means, and then the log deviations."""
        mean, log_std = jnp.split(logits, 2, axis=-1)
        return cls(mean, log_std, box)

    def log_prob(self, action: Array) -> Array:
        z, log_slope = self._standardized(action)
        log_p = -0.5 * z**2 - self.log_std - 0.5 * np.log(2 * np.pi) - log_slope
        low, high = self._edges
        if np.isfinite([low, high]).any():
            # Farther out, the derivative of log_ndtr is lost to rounding.
            tail = log_ndtr(jnp.clip(jnp.where(action <= low, z, -z), -_FAR, _FAR))
            log_p = jnp.where((action <= low) | (action >= high), tail, log_p)
        return self._total(log_p)

    def plausibility(self, action: Array) -> Array:
        return jnp.exp(-0.5 * jnp.mean(self._standardized(action)[0] ** 2, axis=-1))

    def entropy(self) -> Array:
        entropy = self.log_std + 0.5 * np.log(2 * np.pi * np.e) + np.log(self.box.scale)
        if self._is_squashed.any():
            u = self.mean[..., None] + jnp.exp(self.log_std)[..., None] * _NODES
            log_slope = 2 * (np.log(2) - u - jax.nn.softplus(-2 * u))
            entropy += self._is_squashed * jnp.sum(log_slope * _WEIGHTS / _WEIGHTS.sum(), axis=-1)
        return self._total(entropy)

    def kl(self, other: Self) -> Array:
        log_ratio = self.log_std - other.log_std
        distance = (self.mean - other.mean) * jnp.exp(-other.log_std)
        return self._total(0.5 * (jnp.expm1(2 * log_ratio) + distance**2) - log_ratio)

    def mode(self) -> Array:
        return self.sample_with(jnp.zeros(()))

    def noise(self, key: Key, leading: tuple[int, ...] = ()) -> Array:
        return jax.random.normal(key, leading + self.mean.shape)

    def sample_with(self, noise: Array) -> Array:
        x = self.mean + jnp.exp(self.log_std) * noise
        if self._is_squashed.any():
            x = jnp.where(self._is_squashed, jnp.tanh(x), x)
        return jnp.clip(self.box.centre + self.box.scale * x, *self._edges)

    @property
    def _is_squashed(self) -> np.ndarray:
        """[D] bool"""
        return self.box.squashed & self.box.is_bounded & np.less(self.box.low, self.box.high)

    @property
    def _edges(self) -> np.ndarray:
        """[2, D]: the least and greatest actions. Nearer ±1, float32 could not undo tanh."""
        margin = self._is_squashed * self.box.scale * _SQUASH_MARGIN
        return np.array([self.box.low + margin, self.box.high - margin], np.float32)

    def _standardized(self, action: Array) -> tuple[Array, Array]:
        """[..., D]: the noise that gives `action`, and the log of its slope in the draw."""
        x = (jnp.clip(action, *self._edges) - self.box.centre) / self.box.scale
        log_slope = jnp.log(self.box.scale)
        if self._is_squashed.any():
            inside = jnp.clip(self._is_squashed * x, _SQUASH_MARGIN - 1, 1 - _SQUASH_MARGIN)
            x = jnp.where(self._is_squashed, jnp.arctanh(inside), x)
            log_slope += jnp.log1p(-(inside**2))
        return (x - self.mean) * jnp.exp(-self.log_std), log_slope

    def _total(self, x: Array) -> Array:
        """[...]: over the dimensions that leave a choice."""
        return jnp.sum(x, axis=-1, where=np.less(self.box.low, self.box.high))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Product(Distribution):
    """Discrete parts and real values, independent of each other. Its actions are [..., D] float."""

    parts: MultiCategorical
    values: Gaussian
    space: Mixed = dataclasses.field(metadata={"static": True})

    def log_prob(self, action: Array) -> Array:
        choices, values = self.space.split(action)
        return self.parts.log_prob(choices) + self.values.log_prob(values)

    def plausibility(self, action: Array) -> Array:
        choices, values = self.space.split(action)
        return (self.parts.plausibility(choices) + self.values.plausibility(values)) / 2

    def entropy(self) -> Array:
        return self.parts.entropy() + self.values.entropy()

    def kl(self, other: Self) -> Array:
        return self.parts.kl(other.parts) + self.values.kl(other.values)

    def mode(self) -> Array:
        return jnp.concatenate([self.parts.mode(), self.values.mode()], axis=-1)

    def noise(self, key: Key, leading: tuple[int, ...] = ()) -> Array:
        """The parts' noise, flattened, and then the values'."""
        parts_key, values_key = jax.random.split(key)
        of_parts = jax.lax.collapse(self.parts.noise(parts_key, leading), -2)
        return jnp.concatenate([of_parts, self.values.noise(values_key, leading)], axis=-1)

    def sample_with(self, noise: Array) -> Array:
        count = noise.shape[-1] - len(self.space.box.low)
        of_parts, of_values = jnp.split(noise, [count], axis=-1)
        of_parts = of_parts.reshape(*noise.shape[:-1], len(self.space.parts.sizes), -1)
        drawn = self.parts.sample_with(of_parts), self.values.sample_with(of_values)
        return jnp.concatenate(drawn, axis=-1)


def policy_distribution(
    heads: Heads, legal: Array | None = None, action_space: ActionSpace | None = None
) -> Distribution:
    """The policy that a network's outputs stand for.

    Args:
        heads: The outputs [...], as `Rule.loss` gets them.
        legal: [..., A] bool, such as `Rollout.legal_actions`. Other actions get no probability.
        action_space: `Rollout.action_space`, which is None for discrete actions.

    Returns:
        An object with `sample(key)`, `log_prob(action)`, `entropy()`, `kl(other)` and `mode()`.
    """
    logits = categorical.mask_logits(heads["logits"], legal)
    if isinstance(action_space, Mixed):
        of_parts, of_box = jnp.split(logits, [action_space.parts.policy_size], axis=-1)
        parts = MultiCategorical.of(action_space.parts, of_parts)
        return Product(parts, Gaussian.of(action_space.box, of_box), action_space)
    if isinstance(action_space, Box):
        return Gaussian.of(action_space, logits)
    if isinstance(action_space, MultiDiscrete):
        return MultiCategorical.of(action_space, logits)
    return Categorical(logits)


def log_probs_of(
    actions: Array, logits: Array, legal: Array | None, space: ActionSpace | None
) -> Array:
    """[T, B, K]: of `actions` [T, B, K, D], under the policy of `logits` [T, B, A]."""
    return jax.vmap(policy_distribution({"logits": logits}, legal, space).log_prob, 2, 2)(actions)


def weigh_candidates(candidates: Candidates, logits: Array, space: ActionSpace | None) -> Array:
    """[T, B, K]: a policy's logits over `candidates`, which are their log importance weights."""
    log_p = log_probs_of(candidates.action, logits, candidates.legal, space)
    return log_p - candidates.log_proposal


def policy_of(heads: Heads, rollout: Rollout) -> Distribution:
    """[T, B]: the policy where the rollout acted, from `heads` [T, B, ...]."""
    return policy_distribution(heads, rollout.legal_actions, rollout.action_space)


def policy_at_steps(heads: Heads, rollout: Rollout) -> Distribution:
    """[T, B]: the same, from `heads` [T+1, B, ...]."""
    return policy_of({"logits": heads["logits"][:-1]}, rollout)


def logits_at_steps(heads: Heads, rollout: Rollout) -> Array:
    """[T, B, A]: that policy's masked logits, where actions are discrete."""
    return categorical.mask_logits(heads["logits"][:-1], rollout.legal_actions)


def behaviour_logits(rollout: Rollout) -> Array:
    """[T, B, A]: masked."""
    if rollout.behaviour_logits is None:
        raise InputError("this rule reads every action's probability, so it needs behaviour_logits")
    return categorical.mask_logits(rollout.behaviour_logits, rollout.legal_actions)


def behaviour_policy(rollout: Rollout) -> Distribution:
    """[T, B]: the whole policy that acted, for a rule that needs more than its `log_prob`."""
    return policy_distribution({"logits": behaviour_logits(rollout)}, None, rollout.action_space)


def behaviour_log_prob(rollout: Rollout) -> Array:
    """[T, B]: log μ(a), of the actions taken."""
    if rollout.behaviour_log_prob is not None:
        return rollout.behaviour_log_prob
    return behaviour_policy(rollout).log_prob(rollout.action)
