"""Learned Policy Gradient (Oh et al. 2020): a rule that is given no value function."""

from collections.abc import Mapping
from typing import NamedTuple

import haiku as hk
import jax
import jax.numpy as jnp

from disco._src.core.settings import Fraction, NonNegative, Settings, Size
from disco._src.core.spaces import ALL_KINDS
from disco._src.core.types import Array, Head, Heads, Key, Outputs, Rollout, Tree
from disco._src.maths import categorical, transforms
from disco._src.maths.distributions import policy_at_steps, policy_of
from disco._src.maths.linear import Linear
from disco._src.maths.statistics import masked_mean
from disco._src.rules.base import Rule
from disco._src.rules.disco.layers import Embeddings, backward_lstm


class LPGSettings(Settings):
    prediction_size: Size = 30
    """Size of the prediction y, whose meaning the rule discovers."""
    embedding_size: Size = 16
    """Hidden width of the MLP that turns y into one number."""
    trajectory_size: Size = 256
    """Units of the LSTM that reads a trajectory backwards."""
    discount: Fraction = 0.99
    """The discount γ, which is only one of the LSTM's inputs."""
    policy_deviation: NonNegative = 0.0
    """Initial standard deviation of the weights of the policy's update. At 0 there is none."""
    y_cost: NonNegative = 0.5
    """Weight of the y target in the agent's loss."""
    output_penalty: NonNegative = 1e-3
    """Weight in the meta-loss of the squares of both outputs."""
    prediction_entropy_bonus: NonNegative = 1e-3
    """Weight in the meta-loss of the entropy of y."""


class LPGTargets(NamedTuple):
    weight: Array  # [T, B]: of the gradient of log π(a).
    y: Array  # [T, B, P] logits


class LPG(Rule):
    """An LSTM reads rewards and predictions backwards, and says how to move each step's action."""

    settings_type = LPGSettings
    settings: LPGSettings
    traced_settings = True
    action_kinds = ALL_KINDS

    def heads(self, num_actions: int) -> Mapping[str, Head]:
        return {"y": Head((self.settings.prediction_size,))}

    def init_params(self, key: Key) -> Tree:
        step, y = jnp.zeros((1, 1)), jnp.zeros((2, 1, self.settings.prediction_size))
        return hk.transform(self._propose).init(key, step, step, step, y, step > 0)

    def targets(
        self, params: Tree, state: None, rollout: Rollout, outputs: Outputs
    ) -> tuple[LPGTargets, None]:
        probability = policy_at_steps(outputs.online, rollout).plausibility(rollout.action)
        inputs = rollout.reward, rollout.terminated, probability, outputs.online["y"]
        return hk.transform(self._propose).apply(params, None, *inputs, rollout.continues), None

    def loss(self, params: Tree, targets: LPGTargets, rollout: Rollout, heads: Heads) -> Array:
        policy = policy_of(heads, rollout)
        prediction = categorical.dense_kl(heads["y"], targets.y)
        return self.settings.y_cost * prediction - targets.weight * policy.log_prob(rollout.action)

    def update_penalty(self, targets: LPGTargets, rollout: Rollout, outputs: Outputs) -> Array:
        squares = targets.weight**2 + jnp.sum(jax.nn.softmax(targets.y) ** 2, axis=-1)
        return self.settings.output_penalty * masked_mean(squares, rollout.valid)

    def validation_penalty(self, rollout: Rollout, heads: Heads) -> Array:
        entropy = masked_mean(categorical.entropy(heads["y"]), rollout.valid)
        return -self.settings.prediction_entropy_bonus * entropy

    def _propose(
        self, reward: Array, terminated: Array, probability: Array, y: Array, continues: Array
    ) -> LPGTargets:
        """`y` is [T+1, B, P], and the rest [T, B]."""
        settings, size = self.settings, self.settings.trajectory_size
        [embedded] = Embeddings(["y"], settings.prediction_size, settings.embedding_size)(y)
        inputs = [
            transforms.slog(reward),
            terminated,
            jnp.full_like(probability, settings.discount),
            probability,
            embedded[:-1],
            jnp.where(terminated, 0, embedded[1:]),  # What follows is another episode's.
        ]
        hidden = backward_lstm("trajectory_lstm", size, jnp.stack(inputs, axis=-1), continues)
        weight = Linear("policy_weight", size, 1, settings.policy_deviation)(hidden)[..., 0]
        return LPGTargets(weight, Linear("y_target", size, settings.prediction_size)(hidden))
