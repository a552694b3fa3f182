"""The inner loop: act, store, update."""

import copy
import dataclasses
import functools
from collections.abc import Mapping
from typing import NamedTuple, Self, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from disco._src.agents import minibatches, rollout
from disco._src.agents.candidates import among_candidates
from disco._src.agents.idle import misfits
from disco._src.agents.learner import Learner, LearnerState
from disco._src.agents.replay import Replay
from disco._src.agents.rollout import ActorState, Episodes, Policy
from disco._src.agents.settings import AgentSettings
from disco._src.agents.tape import Record, Tape
from disco._src.core import trees
from disco._src.core.errors import InputError, check_known, warn
from disco._src.core.packing import unpacked
from disco._src.core.settings import Settings
from disco._src.core.spaces import ActionSpace
from disco._src.core.types import Key, Rollout, Tree
from disco._src.envs.base import AnyEnvironment, action_space_of
from disco._src.envs.host import HostEnvironment
from disco._src.maths.groups import with_groups
from disco._src.maths.optimizers import agent_optimizer
from disco._src.networks import normalization, units
from disco._src.networks.network import Network
from disco._src.rules.base import Rule, needs_candidates
from disco._src.runtime import cpu

Hyperparameters: TypeAlias = Mapping[str, ArrayLike]
SomeSettings = TypeVar("SomeSettings", bound=Settings)


class AgentState(NamedTuple):
    learner: LearnerState
    actor: ActorState
    replay: Replay | None
    lagged_params: Tree = None  # With `overlap`, those that act next.


class Updates(NamedTuple):
    """A record of U updates: all that is needed to differentiate through them later."""

    learner: LearnerState  # [U, ...]: the state before each update.
    batch: Rollout  # [U, ...]
    rate_share: jax.Array  # [U]: of the initial learning rate.
    order: jax.Array | None  # [U, M, N] int: the minibatches. None if there are none.
    applied: jax.Array | None  # [U] bool: false during replay's warm-up. None if there is none.
    scalars: dict[str, jax.Array]  # [U]: those that the rule logs.
    record: Record  # [U, ...]: of each update's tape.


class Experience(NamedTuple):
    """What happened in one `Agent.step`. Under `jit`, the parts that go unused cost nothing."""

    rollout: Rollout  # With raw rewards.
    episodes: Episodes
    updates: Updates


class Agent:
    """The inner loop: a network that acts in one environment and learns by a rule.

    Every method can be jitted.

    Args:
        env: From `make_env`.
        rule: Gives the loss. Its meta-parameters are an argument of `step`.
        settings: The network, the optimiser and the use of data.
    """

    def __init__(self, env: AnyEnvironment, rule: Rule, settings: AgentSettings):
        if not isinstance(env, AnyEnvironment):
            raise InputError(
                f"{env!r:.60} is no disco.Environment; disco.make_env makes one from a name, or "
                "from the class of a gymnasium.Env"
            )
        _check_fit(env, rule, settings)
        self.env = env
        self._build(rule, settings)

    @property
    def hyperparameters(self) -> dict[str, float]:
        """The real-valued settings that may be traced, by keys such as `agent.learning_rate`."""
        agent, rule = _real_values(self.settings, "agent."), self.learner.rule
        del agent["agent.fresh_share"]  # It decides a shape.
        # A subclass may branch on a setting that its parent does not, so each class must opt in.
        if not vars(type(rule)).get("traced_settings"):
            return agent
        own = _real_values(rule.settings, "rule.")
        return agent | {key: x for key, x in own.items() if key not in rule.fixed_settings()}

    def with_hyperparameters(self, values: Hyperparameters) -> Self:
        """A copy whose settings hold `values`, which may be tracers and are not checked."""
        if not values:
            return self
        check_known("traced hyperparameter", values, self.hyperparameters)
        rule = self.learner.rule
        if any(key.startswith("rule.") for key in values):
            rule = copy.copy(rule)
            rule.settings = _holding(rule.settings, values, "rule.")
        return self.with_rule(rule, _holding(self.settings, values, "agent."))

    def checked_hyperparameters(self, values: Mapping[str, float]) -> dict[str, float]:
        """`values` as floats, if each lies within its setting's bounds."""
        changed = self.with_hyperparameters(values)
        groups = {"agent.": changed.settings, "rule.": changed.learner.rule.settings}
        for prefix, settings in groups.items():
            if any(key.startswith(prefix) for key in values):
                settings.from_dict(settings.model_dump(warnings=False), prefix)
        return {key: float(value) for key, value in values.items()}

    def with_rule(self, rule: Rule, settings: AgentSettings | None = None) -> Self:
        other = copy.copy(self)
        other._build(rule, settings or self.settings)
        return other

    def _build(self, rule: Rule, settings: AgentSettings) -> None:
        self.settings, space = settings, action_space_of(self.env)
        self._samples_actions = needs_candidates(rule, space)
        self.network = network_for(rule, settings, space)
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

    def init(self, task: Tree, key: Key) -> AgentState:
        """The state of a freshly initialised agent on `task`, from `env.sample_task`."""
        actor_key, learner_key = jax.random.split(key)
        actor = self.start_actor(task, self.settings.num_envs, actor_key)
        learner = self.learner.init(learner_key, actor.observation)
        replay = None
        if self.settings.uses_replay:
            _, example, _ = jax.eval_shape(self.act, learner.params, task, actor, key, 0.0)
            replay = Replay.empty(example, self.settings.replay_capacity)
        return AgentState(learner, actor, replay, learner.params if self.settings.overlap else None)

    def step(
        self, rule_params: Tree, task: Tree, state: AgentState, key: Key, age: ArrayLike = 0.0
    ) -> tuple[AgentState, Experience]:
        """Collects a rollout, stores it, and makes its updates.

        Args:
            rule_params: The rule's meta-parameters.
            task: The one that `state` was initialised on.
            state: From `init` or the last step.
            key: A new one for each step.
            age: []: runs from 0 to 1 over a lifetime, and drives the schedules.

        Returns:
            The next state, and a record with the `rollout`.
        """
        overlap, current = self.settings.overlap, state.learner.params
        act_key, learn_key = jax.random.split(key)
        acting = state.lagged_params if overlap else current
        actor, fresh, episodes = self.act(acting, task, state.actor, act_key, age)
        learner, replay, updates = self.learn(
            rule_params, state.learner, state.replay, fresh, learn_key, age
        )
        state = AgentState(learner, actor, replay, current if overlap else None)
        return state, Experience(fresh, episodes, updates)

    def act(
        self, params: Tree, task: Tree, actor: ActorState, key: Key, age: ArrayLike
    ) -> tuple[ActorState, Rollout, Episodes]:
        """The first half of `step`."""
        env, policy, length = self.env, self.policy(params), self.settings.rollout_length

        def behaviour(logits: jax.Array, legal: jax.Array | None) -> jax.Array:
            return self.learner.rule.behaviour(logits, legal, age)

        with jax.named_scope("act"):
            if (size := self.settings.group_size) is None:
                return rollout.collect(env, task, policy, actor, length, key, behaviour=behaviour)
            count = len(actor.first)
            memory = self.network.initial_memory(count)
            groups, episodes = rollout.play_groups(
                env, task, policy, key, length, count // size, size, memory, behaviour
            )
            return actor, groups, episodes

    def learn(
        self,
        rule_params: Tree,
        learner: LearnerState,
        replay: Replay | None,
        fresh: Rollout,
        key: Key,
        age: ArrayLike,
    ) -> tuple[LearnerState, Replay | None, Updates]:
        """The second half of `step`."""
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
            record = Updates(learner, batch, rate, order, ready, done.scalars, kept)
            return after if ready is None else trees.where(ready, after, learner), record

        keys = jax.random.split(key, settings.updates_per_rollout)
        learner, updates = jax.lax.scan(update, learner, keys)
        return learner.holding(statistics), replay, updates

    def as_choices(self, params: Tree, batch: Rollout, key: Key) -> Rollout:
        """`batch`, with sampled candidates for its actions if the rule needs those."""
        if not self._samples_actions:
            return batch
        with jax.named_scope("candidates"):
            logits = self.network.unroll(params, *batch.network_inputs)["logits"]
            key = jax.random.fold_in(key, 3)  # Replay and the shuffle have taken 0 to 2.
            return among_candidates(batch, logits, self.settings.candidates, key)

    def at_once(self, count: int, asked: int | None = None) -> int:
        """How many of `count` such agents to batch under `vmap`. The rest wait in a loop."""
        if isinstance(self.env, HostEnvironment):  # JAX cannot batch a loop that has callbacks.
            return 1
        return asked or cpu.batch_size(count)

    def policy(self, params: Tree) -> Policy:
        """A function from `(observation, first, memory)` [B, ...] to logits [B, A] and memory."""
        return functools.partial(self.network.policy, unpacked(params))

    def start_actor(self, task: Tree, num_envs: int, key: Key) -> ActorState:
        return rollout.start(self.env, task, num_envs, key, self.network.initial_memory(num_envs))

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


def network_for(rule: Rule, settings: AgentSettings, space: ActionSpace) -> Network:
    choices = settings.candidates if needs_candidates(rule, space) else space.policy_size
    return Network(settings.network, rule.heads(choices), space)


def _real_values(settings: Settings, prefix: str) -> dict[str, float]:
    values: dict[str, float] = {}
    for name, value in settings:
        if isinstance(value, Settings):
            values |= _real_values(value, f"{prefix}{name}.")
        elif isinstance(value, float):
            values[prefix + name] = value
    return values


def _holding(settings: SomeSettings, values: Hyperparameters, prefix: str) -> SomeSettings:
    def new(key: str, old: Tree) -> Tree:
        is_group = isinstance(old, Settings)
        return _holding(old, values, f"{key}.") if is_group else values.get(key, old)

    return settings.model_copy(update={name: new(prefix + name, old) for name, old in settings})


def _check_fit(env: AnyEnvironment, rule: Rule, settings: AgentSettings) -> None:
    """Refuses settings that the rule cannot train with, and names those that cannot act."""
    name, space = type(rule).__name__, action_space_of(env)
    sampled, heads = needs_candidates(rule, space), rule.heads(space.policy_size).values()
    if settings.group_size is not None:
        rollout.check_has_groups(env)
    elif rule.needs_groups:
        raise InputError(f"{name} learns from groups: set agent.group_size")
    per_state_only = not any(head.per_action for head in heads)
    if not (per_state_only or sampled or space.kind == "discrete"):
        raise InputError(f"{name} has per-action heads, so for {space} it must sample actions")
    if "logits" in rule.heads(space.policy_size):
        raise InputError(f"{name}.heads names a head 'logits', which is the policy's own name")
    for sentence in misfits(space, rule, settings).values():
        warn(sentence)
