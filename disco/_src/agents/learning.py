"""What an agent does with a rollout. It knows nothing of the environment that gave it."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from disco._src.agents import minibatches
from disco._src.agents.candidates import among_candidates
from disco._src.agents.idle import misfits
from disco._src.agents.learner import Learner, LearnerState
from disco._src.agents.replay import Replay
from disco._src.agents.settings import AgentSettings
from disco._src.agents.tape import Record, Tape
from disco._src.core import trees
from disco._src.core.errors import InputError, warn
from disco._src.core.packing import pack, unpacked
from disco._src.core.spaces import ActionSpace
from disco._src.core.types import Key, Rollout, Tree
from disco._src.maths.groups import with_groups
from disco._src.maths.optimizers import agent_optimizer
from disco._src.networks import normalization, units
from disco._src.networks.network import Network
from disco._src.rules.base import Rule, needs_candidates


class Updates(NamedTuple):
    """A record of U updates: all that is needed to differentiate through them later."""

    learner: LearnerState  # [U, ...]: the state before each update.
    batch: Rollout  # [U, ...]
    rate_share: jax.Array  # [U]: of the initial learning rate.
    order: jax.Array | None  # [U, M, N] int: the minibatches. None if there are none.
    applied: jax.Array | None  # [U] bool: false during replay's warm-up. None if there is none.
    scalars: dict[str, jax.Array]  # [U]: those that the rule logs.
    record: Record  # [U, ...]: of each update's tape.


class Learning:
    """The half of an agent that learns: units, replay, the schedule, and the updates."""

    def __init__(self, network: Network, rule: Rule, settings: AgentSettings):
        self.network = network
        self.settings = settings
        self._samples_actions = needs_candidates(rule, network.space)
        optimizer = agent_optimizer(
            settings.optimizer,
            settings.learning_rate,
            settings.max_update,
            settings.adam_epsilon,
            settings.adam_epsilon_root,
            settings.weight_decay,
            settings.max_gradient_norm,
        )
        self.learner = Learner(self.network, rule, normalization.sparing(optimizer))

    def learn(
        self,
        rule_params: Tree,
        learner: LearnerState,
        replay: Replay | None,
        fresh: Rollout,
        key: Key,
        age: ArrayLike,
    ) -> tuple[LearnerState, Replay | None, Updates]:
        """Stores a `fresh` rollout, and makes its updates. `age` [] runs from 0 to 1."""
        settings = self.settings
        learner = learner.calibrated(fresh, age)
        # Running statistics stay as they were while acting, until this rollout's updates are over.
        statistics = normalization.after(learner.params, fresh)
        # Now, since replay may part a group. Rewards are stored raw, and rescaled in each batch.
        seen = self.as_seen_by_rule(fresh, learner.params, statistics)
        fresh = dataclasses.replace(fresh, extras=seen.extras)
        with jax.named_scope("replay"):
            replay = None if replay is None else replay.add(fresh)

        def update(learner: LearnerState, key: Key) -> tuple[LearnerState, Updates]:
            batch, order, ready = fresh, None, None
            if replay is not None:
                sizes = settings.trajectories_per_batch, settings.fresh_per_batch, settings.num_envs
                with jax.named_scope("replay"):
                    batch = replay.sample(key, *sizes)
                ready = replay.size >= settings.replay_warmup if settings.replay_warmup else None
            if settings.epochs * settings.minibatches > 1:
                shuffle_key = jax.random.fold_in(key, 2)  # Replay splits `key` into 0 and 1.
                whole = self.learner.rule.reads_whole_episodes
                order = minibatches.shuffle(
                    shuffle_key, batch, settings.epochs, settings.minibatches, whole
                )
            batch = self._rescaled(batch, learner.params, statistics)
            rate = settings.rate_share(age)
            batch = self.as_choices(learner.params, batch, key)
            tape = Tape()
            with jax.named_scope("update"):
                done = self.learner.update(rule_params, learner, batch, rate, order, tape=tape)
            after = done.state
            kept = tape.record(most_bytes=trees.num_bytes(learner))
            record = Updates(learner, batch, rate, order, ready, _stacked(done.scalars), kept)
            return after if ready is None else trees.where(ready, after, learner), record

        keys = jax.random.split(key, settings.updates_per_rollout)
        learner, updates = jax.lax.scan(update, learner, keys)
        updates = updates._replace(scalars=unpacked(updates.scalars))
        return learner.holding(statistics), replay, updates

    def as_choices(self, params: Tree, batch: Rollout, key: Key) -> Rollout:
        """`batch`, with sampled candidates for its actions if the rule needs those."""
        if not self._samples_actions:
            return batch
        with jax.named_scope("candidates"):
            logits = self.network.unroll(params, *batch.network_inputs)["logits"]
            key = jax.random.fold_in(key, 3)  # Replay and the shuffle have taken 0 to 2.
            return among_candidates(batch, logits, self.settings.candidates, key)

    def as_seen_by_rule(self, fresh: Rollout, params: Tree, statistics: Tree) -> Rollout:
        """A rollout with its rewards scaled and clipped, and its groups' statistics with them."""
        seen = self._rescaled(fresh, params, statistics)
        return seen if self.settings.group_size is None else with_groups(seen, fresh.extras.group)

    def _rescaled(self, batch: Rollout, params: Tree, statistics: Tree) -> Rollout:
        settings = self.settings
        in_units = units.of(params)
        reward = normalization.reward(batch.reward, statistics, in_units) * settings.reward_scale
        if (limit := settings.reward_limit) is not None:  # It is given in the rewards' own unit.
            reward = jnp.clip(reward, -limit, limit)
        elif not settings.network.normalize_rewards:
            unit = units.reward_unit(in_units, settings.reward_scale)
            is_scale_free = self.learner.rule.ignores_reward_scale
            reward /= units.extreme_reward_unit(in_units) if is_scale_free else unit
        return dataclasses.replace(batch, reward=reward)


def _stacked(scalars: dict[str, jax.Array]) -> Tree:
    """A loop takes a kernel to write each of its results, and a rule may log dozens."""
    return pack(scalars) if scalars else scalars


def check_fit(space: ActionSpace, rule: Rule, settings: AgentSettings) -> None:
    """Refuses settings that the rule cannot train with, and names those that cannot act."""
    name = type(rule).__name__
    sampled, heads = needs_candidates(rule, space), rule.heads(space.policy_size).values()
    if rule.needs_groups and settings.group_size is None:
        raise InputError(f"{name} learns from groups: set agent.group_size")
    per_state_only = not any(head.per_action for head in heads)
    if not (per_state_only or sampled or space.kind == "discrete"):
        raise InputError(f"{name} has per-action heads, so for {space} it must sample actions")
    if "logits" in rule.heads(space.policy_size):
        raise InputError(f"{name}.heads names a head 'logits', which is the policy's own name")
    for sentence in misfits(space, rule, settings).values():
        warn(sentence)
