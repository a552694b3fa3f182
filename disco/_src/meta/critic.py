"""The outer critic. Its values score an agent's policy, and the agent never sees them."""

import dataclasses
from typing import NamedTuple

import jax
import optax

from disco._src.core.packing import bare, joined
from disco._src.core.types import Array, Head, Key, Rollout, Tree
from disco._src.maths import returns, transforms
from disco._src.maths.distributions import behaviour_policy
from disco._src.maths.optimizers import agent_optimizer
from disco._src.maths.statistics import Moments, masked_mean
from disco._src.meta.settings import CriticSettings
from disco._src.networks import units
from disco._src.networks.network import Network, NetworkSettings


class CriticState(NamedTuple):
    params: Tree
    optimizer_state: Tree
    moments: Moments


class Critic:
    """A feed-forward estimate of the squashed value, learned from the agent's fresh rollouts."""

    def __init__(self, settings: CriticSettings, correct_units: bool = True):
        self._settings = settings
        network = NetworkSettings(
            torso=settings.torso, image_encoder=settings.image_encoder, correct_units=correct_units
        )
        self._network = Network(network, {"value": Head()}, 1)
        self._optimizer = agent_optimizer("adam", settings.learning_rate, max_update=1.0)

    def init(self, key: Key, observation: Tree) -> CriticState:
        """A freshly initialised critic for observations like `observation` [B, ...]."""
        params = self._network.init(key, observation)
        beside = self._network.fresh_units(observation)
        return CriticState(joined(params, beside), self._optimizer.init(params), Moments.zero())

    @jax.named_scope("critic")
    def update(self, state: CriticState, rollout: Rollout) -> tuple[CriticState, Array]:
        """Learns from an on-policy rollout.

        Also returns its advantages [T, B], centred and scaled. They come from the values before
        this update, which have not seen the rollout.
        """
        settings = self._settings
        beside = units.after(state.params, rollout)
        reward = rollout.reward / units.reward_unit(units.of(beside))
        rollout = dataclasses.replace(rollout, reward=reward)

        def loss(params: Tree) -> tuple[Array, Array]:
            heads = self._network.unroll(
                joined(params, beside), rollout.observation, rollout.first, None
            )
            squashed = heads["value"]
            value = transforms.unsquash(jax.lax.stop_gradient(squashed))
            target, advantage = returns.vtrace(
                rollout, behaviour_policy(rollout), value, settings.discount, settings.trace_decay
            )
            error = squashed[:-1] - transforms.squash(target)
            return 0.5 * masked_mean(error**2, rollout.valid), advantage

        gradient, advantage = jax.grad(loss, has_aux=True)(bare(state.params))
        step, optimizer_state = self._optimizer.update(gradient, state.optimizer_state)
        centred = advantage - masked_mean(advantage, rollout.valid)
        moments = state.moments.update(centred, rollout.valid, settings.moment_decay)
        params = joined(optax.apply_updates(bare(state.params), step), beside)
        return CriticState(params, optimizer_state, moments), centred / moments.deviation
