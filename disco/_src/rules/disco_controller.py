"""The controller, with DiscoRL's meta-network added to its policy target."""

from collections.abc import Mapping
from typing import Annotated, Literal, NamedTuple, Self

import jax
import jax.numpy as jnp
import pydantic
from jax.typing import ArrayLike

from disco._src.core.settings import Idle, NonNegative, Size, Sizes
from disco._src.core.types import Array, Head, Heads, Key, Outputs, Rollout, Tree
from disco._src.maths.categorical import mask_logits
from disco._src.rules.action_values import target_heads, value_of
from disco._src.rules.controller.rule import Controller, ControllerState, ControllerTargets
from disco._src.rules.controller.settings import ControllerSettings
from disco._src.rules.controller.values import Combined, Estimates, combined
from disco._src.rules.disco.network import Proposal
from disco._src.rules.disco.rule import DiscoRule, DiscoTargets
from disco._src.rules.disco.settings import DiscoSettings
from disco._src.rules.disco.values import Values
from disco._src.rules.optional import Advantages
from disco._src.runtime.precision import full_precision


class DiscoControllerSettings(ControllerSettings, DiscoSettings):  # type: ignore[misc]
    """The controller's, and those of a small meta-network."""

    trajectory_network: bool = True
    """Whether the meta-network acts. A stage of discovery may leave it off, and keep its weights
    for a later one."""
    prediction_size: Size = 8
    """Size of the predictions y and z, whose meaning the rule discovers."""
    embedding_size: Size = 8
    """Hidden width of the MLPs that turn y and z into one number each."""
    action_channels: Annotated[Sizes, pydantic.Field(min_length=1)] = (8, 4)
    """Channels of the encoder's action blocks."""
    trajectory_size: Size = 16
    """Units of the LSTM that reads a trajectory backwards."""
    policy_channels: Size = 8
    """Channels of the action block that adds to the policy target."""
    policy_deviation: NonNegative = 0.0
    """Initial standard deviation of the weights that add to the policy target."""
    lifetime_network: bool = False
    """Whether the meta-network keeps its LSTM that takes a step per update, beside the map."""
    aux_policy: bool = False
    """Whether the agent predicts the next step's policy."""
    action_values: Literal[True] = True
    """The agent always has action values."""
    y_cost: NonNegative = 0.1
    """Weight of the y target in the agent's loss."""
    z_cost: NonNegative = 0.1
    """Weight of the z target in the agent's loss."""

    def _idle(self) -> Idle:
        of_network = "y_cost z_cost prediction_* embedding_size trajectory_size *_channels"
        return [
            *DiscoSettings._idle(self),
            (of_network, not self.trajectory_network, "rule.trajectory_network is off"),
            ("residual_policy hand_written_policy", True, "a controller's target is always so"),
        ]

    @pydantic.model_validator(mode="after")
    def _check_terms(self) -> Self:
        if self.known_terms:
            raise ValueError("a controller weighs the known terms itself; leave known_terms off")
        return self


class BothTargets(NamedTuple):
    controller: ControllerTargets  # Its policy target holds the meta-network's part too.
    disco: DiscoTargets


class DiscoController(Controller):
    """The meta-network adds to the logits of the controller's π̂, and trains y and z."""

    settings_type = DiscoControllerSettings
    settings: DiscoControllerSettings
    traced_settings = True

    @property
    def _disco(self) -> DiscoRule:
        """It holds the meta-network. The controller's loss trains the policy and the values."""
        predictions = self.settings.predictions and self.settings.trajectory_network
        changes = {"predictions": predictions, "action_values": False, "policy_cost": 0.0}
        return DiscoRule(self.settings.model_copy(update=changes))

    def heads(self, num_actions: int) -> Mapping[str, Head]:
        return {**self._disco.heads(num_actions), **super().heads(num_actions)}

    def init_params(self, key: Key) -> Tree:
        return DiscoRule(self.settings).init_params(key) | super().init_params(key)

    def init_state(self) -> ControllerState:
        return super().init_state()._replace(lifetime=self._disco.init_state().lifetime)

    @full_precision
    def targets(
        self, params: Tree, state: ControllerState, rollout: Rollout, outputs: Outputs
    ) -> tuple[Tree, ControllerState]:
        own, state, found = self._targets(params, state, rollout, outputs)
        both = combined(found, own.coefficients.bonus * outputs.rate_share, rollout)
        values = self._values(found, both, rollout, outputs)
        proposal = Proposal(jnp.zeros_like(own.policy), None, None)
        lifetime = state.lifetime
        if self.settings.trajectory_network:
            proposal, lifetime = self._disco._propose(params, lifetime, rollout, values, outputs)
        policy = mask_logits(own.policy + proposal.policy, rollout.legal_actions)
        next_policy = jax.lax.stop_gradient(outputs.online["logits"][1:])
        disco = DiscoTargets(policy, next_policy, proposal, values)
        return BothTargets(own._replace(policy=policy), disco), state._replace(lifetime=lifetime)

    def _values(
        self, found: Estimates, both: Combined, rollout: Rollout, outputs: Outputs
    ) -> Values:
        """As the meta-network reads them."""
        online, target = jax.lax.stop_gradient((outputs.online, target_heads(outputs)))
        return Values(
            reward=found.reward,
            pi=found.pi,
            target_pi=jax.nn.softmax(mask_logits(target["logits"], rollout.action_mask)),
            mu=both.mu,
            v=jnp.sum(found.pi * value_of(self.settings, online["q"]), axis=-1) + found.offset,
            target_q=found.q[0],
            returns=found.returns[0],
            advantage=both.advantage,
            normalized_advantage=both.advantage,
            q_advantage=both.q_advantage,
            normalized_q_advantage=both.q_advantage,
            deviation=jnp.ones(()),
        )

    def loss(self, params: Tree, targets: Tree, rollout: Rollout, heads: Heads) -> Array:
        of_predictions = self._disco.loss(params, targets.disco, rollout, heads)
        return of_predictions + super().loss(params, targets.controller, rollout, heads)

    def logged_scalars(
        self, params: Tree, targets: Tree, rollout: Rollout, outputs: Outputs
    ) -> Mapping[str, ArrayLike]:
        return super().logged_scalars(params, targets.controller, rollout, outputs)

    def update_penalty(self, targets: Tree, rollout: Rollout, outputs: Outputs) -> Array:
        return self._disco.update_penalty(targets.disco, rollout, outputs)

    def validation_penalty(self, rollout: Rollout, heads: Heads) -> Array:
        return self._disco.validation_penalty(rollout, heads)

    def advantages(self, targets: Tree) -> Advantages:
        return targets.controller.advantages
