"""The inner loop: act, store, update."""

import functools
from typing import Literal, NamedTuple, Self

import jax
import jax.numpy as jnp
import pydantic
from jax.typing import ArrayLike

from disco import rollout, trees
from disco.envs.base import Environment
from disco.learner import Learner, LearnerState
from disco.maths.optimizers import agent_optimizer
from disco.networks.network import Network, NetworkSettings
from disco.replay import Replay
from disco.rollout import ActorState, Episodes, Policy
from disco.rules.base import Rule
from disco.settings import Count, NonNegative, Positive, PositiveCount, Settings, Share, Size
from disco.types import Key, Rollout, Tree


class AgentSettings(Settings):
    network: NetworkSettings = NetworkSettings()

    optimizer: Literal["adam", "sgd"] = "adam"
    """The agent's optimiser."""
    learning_rate: NonNegative = 3e-3
    """The agent's learning rate."""
    final_rate_share: Share = 1.0
    """Over the agent's life the rate falls in a line to this share of itself."""
    max_update: Positive = 1.0
    """Each element of an update is clipped to this, before the learning rate scales it."""
    adam_epsilon: Positive = 1e-8
    """Added to Adam's denominator."""
    adam_epsilon_root: NonNegative = 1e-10
    """Added under that denominator's square root."""

    num_envs: Size = 16
    """Environments that the agent acts in at once: the trajectories of one rollout."""
    rollout_length: Size = 16
    """Steps of each trajectory."""
    updates_per_rollout: Size = 1
    """Updates after each rollout, each on a new batch and with new targets."""
    batch_size: Size | None = None
    """Trajectories in a batch, or None for as many as num_envs."""
    fresh_share: Share = 1.0
    """Share of a batch that comes from the latest rollout. The rest is replayed."""
    replay_capacity: PositiveCount = 1024
    """Trajectories that replay holds."""
    replay_warmup: Count = 0
    """Updates wait until replay holds this many trajectories."""

    @property
    def steps_per_rollout(self) -> int:
        return self.num_envs * self.rollout_length

    @property
    def trajectories_per_batch(self) -> int:
        return self.batch_size or self.num_envs

    @property
    def fresh_per_batch(self) -> int:
        return round(self.fresh_share * self.trajectories_per_batch)

    @property
    def uses_replay(self) -> bool:
        """False if every batch is simply the latest rollout."""
        whole_rollout = self.fresh_per_batch == self.trajectories_per_batch == self.num_envs
        return self.replay_warmup > 0 or not whole_rollout

    @pydantic.model_validator(mode="after")
    def _check_batch(self) -> Self:
        if self.fresh_per_batch > self.num_envs:
            raise ValueError(
                f"batch_size and fresh_share ask for {self.fresh_per_batch} fresh trajectories, "
                f"but num_envs gives only {self.num_envs}"
            )
        if self.uses_replay and self.replay_capacity < max(self.num_envs, self.replay_warmup):
            raise ValueError("replay_capacity must be at least num_envs and replay_warmup")
        return self


class AgentState(NamedTuple):
    learner: LearnerState
    actor: ActorState
    replay: Replay | None


class Updates(NamedTuple):
    """A record of U updates: all that is needed to differentiate through them later."""

    learner: LearnerState  # [U, ...]: the state before each update.
    batch: Rollout  # [U, ...]
    rate_share: jax.Array  # [U]: of the initial learning rate.
    applied: jax.Array | None  # [U] bool: false during replay's warm-up. None if there is none.


class Experience(NamedTuple):
    """What happened in one `Agent.step`. Under `jit`, the parts that go unused cost nothing."""

    rollout: Rollout
    episodes: Episodes
    updates: Updates


class Agent:
    """A learner that gathers its own data in one environment. Every method is pure."""

    def __init__(self, env: Environment, rule: Rule, settings: AgentSettings):
        self.env, self.settings = env, settings
        self.network = Network(settings.network, rule.heads(env.num_actions), env.num_actions)
        optimizer = agent_optimizer(
            settings.optimizer,
            settings.learning_rate,
            settings.max_update,
            settings.adam_epsilon,
            settings.adam_epsilon_root,
        )
        self.learner = Learner(self.network, rule, optimizer)

    def init(self, task: Tree, key: Key) -> AgentState:
        """A newborn agent."""
        actor_key, learner_key = jax.random.split(key)
        actor = self.start_actor(task, self.settings.num_envs, actor_key)
        learner = self.learner.init(learner_key, actor.observation)
        replay = None
        if self.settings.uses_replay:
            _, example, _ = jax.eval_shape(self._act, learner.params, task, actor, key)
            replay = Replay.empty(example, self.settings.replay_capacity)
        return AgentState(learner, actor, replay)

    def step(
        self, rule_params: Tree, task: Tree, state: AgentState, key: Key, age: ArrayLike = 0.0
    ) -> tuple[AgentState, Experience]:
        """Collects one rollout, stores it, and updates. `age` [] is the share of life gone by."""
        settings = self.settings
        rate_share = 1 - (1 - settings.final_rate_share) * jnp.asarray(age)
        act_key, batch_key = jax.random.split(key)
        actor, fresh, episodes = self._act(state.learner.params, task, state.actor, act_key)
        replay = None if state.replay is None else state.replay.add(fresh)

        def learn(learner: LearnerState, key: Key) -> tuple[LearnerState, Updates]:
            batch, ready = fresh, None
            if replay is not None:
                sizes = settings.trajectories_per_batch, settings.fresh_per_batch, settings.num_envs
                batch = replay.sample(key, *sizes)
                ready = replay.size >= settings.replay_warmup if settings.replay_warmup else None
            record = Updates(learner, batch, rate_share, ready)
            return self.apply(rule_params, record)[0], record

        batch_keys = jax.random.split(batch_key, settings.updates_per_rollout)
        learner, updates = jax.lax.scan(learn, state.learner, batch_keys)
        return AgentState(learner, actor, replay), Experience(fresh, episodes, updates)

    def apply(self, rule_params: Tree, update: Updates) -> tuple[LearnerState, jax.Array]:
        """Carries out one recorded update: the state after it, and the rule's penalty []."""
        result = self.learner.update(rule_params, update.learner, update.batch, update.rate_share)
        if update.applied is None:
            return result
        return trees.where(update.applied, result, (update.learner, 0.0))

    def policy(self, params: Tree) -> Policy:
        return functools.partial(self.network.policy, params)

    def start_actor(self, task: Tree, num_envs: int, key: Key) -> ActorState:
        return rollout.start(self.env, task, num_envs, key, self.network.initial_memory(num_envs))

    def _act(
        self, params: Tree, task: Tree, actor: ActorState, key: Key
    ) -> tuple[ActorState, Rollout, Episodes]:
        length = self.settings.rollout_length
        return rollout.collect(self.env, task, self.policy(params), actor, length, key)
