"""The inner loop: act, store, update."""

import copy
import functools
from collections.abc import Mapping
from typing import NamedTuple, Self, TypeAlias, TypeVar

import jax
from jax.typing import ArrayLike

from disco._src.agents import rollout
from disco._src.agents.learner import LearnerState
from disco._src.agents.learning import Learning, Updates, check_fit
from disco._src.agents.replay import Replay
from disco._src.agents.rollout import ActorState, Episodes, Policy
from disco._src.agents.settings import AgentSettings
from disco._src.core.errors import InputError, check_known
from disco._src.core.packing import unpacked
from disco._src.core.settings import Settings
from disco._src.core.spaces import ActionSpace
from disco._src.core.types import Key, Rollout, Tree
from disco._src.envs.base import AnyEnvironment, action_space_of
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


class Experience(NamedTuple):
    """What happened in one `Agent.step`. Under `jit`, the parts that go unused cost nothing."""

    rollout: Rollout  # With raw rewards.
    episodes: Episodes
    updates: Updates


class Agent(Learning):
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
        if settings.group_size is not None:
            rollout.check_has_groups(env)
        check_fit(action_space_of(env), rule, settings)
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
        space = action_space_of(self.env)
        super().__init__(network_for(rule, settings, space), rule, settings)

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
            groups, episodes, log = rollout.play_groups(
                env, task, policy, key, length, count // size, size, memory, behaviour, actor.log
            )
            return actor._replace(log=log), groups, episodes

    def at_once(self, count: int, asked: int | None = None) -> int:
        """How many of `count` such agents to batch under `vmap`. The rest wait in a loop."""
        return asked or cpu.batch_size(count)

    def policy(self, params: Tree) -> Policy:
        """A function from `(observation, first, memory)` [B, ...] to logits [B, A] and memory."""
        return functools.partial(self.network.policy, unpacked(params))

    def start_actor(self, task: Tree, num_envs: int, key: Key) -> ActorState:
        return rollout.start(self.env, task, num_envs, key, self.network.initial_memory(num_envs))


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
