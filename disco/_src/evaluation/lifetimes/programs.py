"""The compiled programs of a lifetime, and how many lifetimes they take at once."""

import copy
import functools
import math
import zlib
from collections.abc import Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from disco._src.agents import batching
from disco._src.agents.agent import Agent, AgentState
from disco._src.agents.episode_log import EpisodeLog
from disco._src.agents.settings import AgentSettings, steps_at_once
from disco._src.core import trees
from disco._src.core.errors import InputError
from disco._src.core.settings import PositiveCount, Settings, Size
from disco._src.core.types import Array, Tree
from disco._src.envs.base import AnyEnvironment, Environment, list_evaluation_tasks
from disco._src.envs.batch import MOST_BYTES_AHEAD
from disco._src.envs.bsuite.game import Game, Setting, logged_episodes
from disco._src.envs.host import HostEnvironment
from disco._src.evaluation.lifetimes.result import FinalScore
from disco._src.evaluation.lifetimes.resuming import handles_of
from disco._src.evaluation.lifetimes.scoring import Score, score_episodes
from disco._src.evaluation.lifetimes.training import (
    AgentSpec,
    Algorithm,
    Call,
    Span,
    Training,
    batched,
    for_each_agent,
    shapes_for_each_agent,
)
from disco._src.maths.mapping import even_part
from disco._src.rules.base import Rule
from disco._src.runtime import cpu
from disco._src.runtime.caching import memo
from disco._src.runtime.compilation import Compiled
from disco._src.runtime.devices import COPIED, SPLIT, Devices, gather
from disco._src.runtime.limits import device_memory
from disco._src.runtime.threads import alone_on_cpu, num_cores

_BYTES_PER_UNIT = 64  # Generous: an update holds a few copies of each input and activation.
_COPIES_OF_EPISODE = 4  # Its state before and after a step, and the step's own.
_SEEDS_KEPT = 256
_MOST_HOST_COPIES = 4096  # An emulator or a robot takes a few megabytes.


class ScoringSettings(Settings):
    """How a lifetime's final policy is scored."""

    episodes: Size = 100
    """Whole episodes that the final policy is scored on."""
    max_episode_steps: PositiveCount = 10_000
    """Scoring ends an episode that lasts this long, and reports it as unfinished."""
    deterministic: bool = False
    """Scores the policy's mode in place of its draws: the likeliest action, or a Gaussian's mean.
    A rule that learns action values alone, such as q_lambda, is always scored so."""


class Programs:
    """For one environment, rule and agent: those that `init`, train and `score` a batch of agents.

    Meta-parameters, hyperparameters, tasks, seeds and the length of a life are all their arguments.
    If the environment is a `Game` of bsuite, each agent takes a setting's task, and its life is
    counted in episodes.
    """

    def __init__(
        self,
        env: AnyEnvironment,
        rule: Rule,
        agent: AgentSettings,
        scoring: ScoringSettings | None = None,
        devices: Sequence[Any] | None = None,
        agents_at_once: int | None = None,
    ):
        """`agents_at_once` limits a device's batch. By default its memory or its cores do."""
        self.env = env
        self._rule = rule
        self.agent = Agent(env, rule, agent)
        self.host = env if isinstance(env, HostEnvironment) else None
        if self.host and self.host.needs_statistics and jax.process_count() > 1:
            raise InputError(
                f"{self.host.name} keeps running statistics, which processes cannot share; run it "
                "in one, or drop that wrapper and set agent.network.normalize_observations=True"
            )
        self._scoring = scoring or ScoringSettings()
        self._agents_at_once = agents_at_once
        self.is_threaded = devices is None and alone_on_cpu()  # Each core has its own batch.
        self._recipe = None if self.host else memo.recipe_of(env, self.design)
        draw = Compiled(self._draw, "a seed's tasks", recipe=self._recipe)
        self._specs_of = functools.lru_cache(_SEEDS_KEPT)(
            lambda seed: jax.device_get(draw(np.uint32(seed)))
        )
        self._layouts: dict[int, Programs] = {}  # By the size of each batch that it has had.
        self._make_programs(Devices(jax.devices()[:1] if self.is_threaded else devices))

    def _make_programs(self, devices: Devices) -> None:
        self.devices = devices
        self._init_all = for_each_agent(self._init, devices, "the agents", recipe=self._recipe)
        self.training = Training(self.agent, devices, self._recipe)
        self._score_all = for_each_agent(self._score, devices, "scoring", recipe=self._recipe)

    @property
    def hyperparameters(self) -> dict[str, float]:
        """Those that `run` can change, with their defaults."""
        return self.agent.hyperparameters

    @property
    def design(self) -> Hashable:
        """Programs of one environment with equal designs can stand in for each other."""
        blank = self.agent.with_hyperparameters(dict.fromkeys(self.hyperparameters, -1.0))
        return type(self._rule), repr(blank.learner.rule.settings), blank.settings, self._scoring

    @property
    def threads(self) -> int:
        """How many batches train side by side."""
        if self.is_threaded:
            return min(num_cores(), self._room)
        return self.devices.count if jax.process_count() == 1 else 1

    @property
    def own_devices(self) -> list[Any]:
        """Those that one of its batches has to itself, in the one order of all devices."""
        return [] if self.is_threaded else sorted(self.devices.members, key=lambda x: x.id)

    @functools.cached_property
    def num_tasks(self) -> int:
        return len(memo.remembered_shapes(self._recipe, "tasks", lambda: tasks_of(self.env, 0)))

    def small_batch(self, runs: int) -> int | None:
        """The lifetimes that a core takes at once, if so many `runs` gain from more than one.

        It may trace an agent's whole step.
        """
        if not self.is_threaded or self._agents_at_once:
            return None
        size = cpu.small_batch(runs * self.num_tasks, num_cores())
        return size if size > 1 and self._is_small else None

    def laid_out(self, total: int, taken: int = 0) -> tuple["Programs", int]:
        """The size of the batches of `total` lifetimes, and before it the programs for them.

        A batch that would leave some devices only repeats leaves them to other batches. It takes
        those that follow the devices that have been `taken`, counting round.
        """
        at_once = self._agents_at_once or cpu.batch_size(total)
        if at_once > 1 and not self._agents_at_once:
            at_once = min(at_once, self._room, self._room_on_host)
        count = self.devices.count
        size = even_part(total, at_once * count)
        if jax.process_count() > 1 or size == count == 1:
            return self, self.devices.padded(size)
        # To fill a batch up by half or less is quicker than to compile another.
        if fitting := [x for x in self._layouts if size <= x < 2 * size]:
            return self._layouts[min(fitting)], min(fitting)
        on_each = math.ceil(size / count)
        width = math.ceil(size / on_each)
        programs = self
        if width < count:
            first = taken % count if taken % count + width <= count else 0
            programs = copy.copy(self)
            programs._make_programs(Devices(self.devices.members[first : first + width]))
        return self._layouts.setdefault(width * on_each, programs), width * on_each

    def num_rollouts(self, steps: int) -> int:
        return math.ceil(steps / self.agent.settings.steps_per_rollout)

    def lifetime(self, steps: int) -> int:
        """The length of a life of `steps`, as a `Span` counts it."""
        return self.env.episodes if isinstance(self.env, Game) else self.num_rollouts(steps)

    def real_steps(self, steps: int) -> int:
        """`steps`, rounded up to whole rollouts."""
        return self.num_rollouts(steps) * self.agent.settings.steps_per_rollout

    def num_updates(self, num_seeds: int, steps: int) -> int:
        """The updates of all agents together: what `on_progress` will add up to."""
        per_agent = self.num_rollouts(steps) * self.agent.settings.updates_per_rollout
        return num_seeds * self.num_tasks * per_agent

    def checked(self, algorithm: Algorithm) -> Algorithm:
        """On the host, with every hyperparameter checked or given its default."""
        given: Any = algorithm.hyperparameters
        values = self.hyperparameters | self.agent.checked_hyperparameters(given)
        return Algorithm(jax.device_get(algorithm.rule_params), values)

    def inputs(
        self, agents: Sequence[tuple[Algorithm, int | Setting, int]], shares_weights: bool
    ) -> tuple[Tree, AgentSpec]:
        """On the host, the shared meta-parameters and the specs [N] of N `agents`.

        Each agent is a `checked` algorithm, the number of a task or else a setting, and a seed.
        """
        specs = [
            _with_algorithm(self._spec(task, seed), algorithm, shares_weights)
            for algorithm, task, seed in agents
        ]
        shared = agents[0][0].rule_params if shares_weights else None
        return shared, jax.tree.map(lambda *x: np.stack(x), *specs)

    def calls(self, rule_params: Tree, size: int, shares_weights: bool) -> list[Call]:
        """Those that start, train and score a batch of `size`. It only traces."""
        algorithm = jax.eval_shape(lambda x: x, Algorithm(rule_params, self.hyperparameters))
        drawn, *_ = jax.eval_shape(self._draw, np.uint32(0))
        spec = _with_algorithm(drawn, algorithm, shares_weights)
        specs = self.devices.shapes(batched(spec, size), SPLIT)
        shared = self.devices.shapes(algorithm.rule_params, COPIED) if shares_weights else None
        states = shapes_for_each_agent(self._init, self.devices, None, specs)
        return [
            Call("starting", self._init_all, (None, specs)),
            *self.training.calls(shared, specs, states),
            Call("scoring", self._score_all, (None, specs, states)),
        ]

    def compile(self, weights: Tree, specs: AgentSpec, rollouts: int, training: bool) -> None:
        """Those that start and score these agents, and maybe `training` for so many `rollouts`."""
        states = self._init_all.program(None, specs).out_info
        if training and not self.host:
            self.training.prepare(weights, specs, states, Span(0, rollouts, rollouts))
        self._score_all.program(None, specs, states)

    def init(self, specs: AgentSpec) -> AgentState:
        """[N, ...]"""
        return self._init_all(None, specs)

    def score(self, specs: AgentSpec, states: AgentState) -> FinalScore:
        """[N], on the host."""
        if host := self.host:  # Training's copies close, and scoring's take over.
            for handle in handles_of(states):
                host.hand_on(host.statistics(handle), handle)
        final = gather(self._score_all(None, specs, states))
        self.env.raise_if_failed()
        return final

    def first_rollouts(
        self,
        rule_params: Tree,
        count: int,
        steps: int,
        small_batch: int | None,
        setting: Setting | None = None,
    ) -> tuple[jax.stages.Compiled, tuple[Any, ...]]:
        """For a profile: the program that trains lives of `steps`, and arguments for their first
        `count` rollouts.
        """
        algorithm = self.checked(Algorithm(rule_params, {}))
        agents = [(algorithm, setting or 0, 0)] * (small_batch or self.devices.count)
        weights, specs = self.inputs(agents, shares_weights=True)
        weights = self.devices.put(weights, COPIED)
        specs = self.devices.put(specs, SPLIT)
        span = Span(0, count, max(count, self.lifetime(steps)))
        return self.training.prepare(weights, specs, self.init(specs), span)

    @functools.cached_property
    def _is_small(self) -> bool:
        return memo.remembered(self._recipe, "is small", lambda: batching.is_small(self.agent))

    @functools.cached_property
    def _room(self) -> int:
        """The agents that a device's memory safely holds, with their activations."""
        key = jax.random.key(0)
        state = memo.remembered_shapes(
            self._recipe, "an agent", lambda: self.agent.init(self.env.sample_task(key), key)
        )
        settings = self.agent.settings
        inputs = sum(x.size for x in jax.tree.leaves(state.actor.observation)) // settings.num_envs
        heads = sum(map(math.prod, self.agent.network.output_shapes(settings.candidates).values()))
        layers = inputs + sum(settings.network.torso)
        training = _BYTES_PER_UNIT * steps_at_once(settings) * (layers + heads)
        episode = trees.num_bytes(state.actor) // settings.num_envs
        if isinstance(self.env, Environment):  # A rollout draws its openings ahead.
            openings = episode * settings.steps_per_rollout
            training += min(openings, MOST_BYTES_AHEAD) if self.env.costly_reset else openings
        scoring = self._scoring.episodes * (_COPIES_OF_EPISODE * episode + _BYTES_PER_UNIT * layers)
        weights = memo.remembered_shapes(
            self._recipe, "weights", lambda: self._rule.init_params(key)
        )
        needed = 2 * trees.num_bytes((state, weights)) + max(training, scoring)
        return max(device_memory(self.devices.local_count) // (2 * needed), 1)

    @property
    def _room_on_host(self) -> int:
        """The agents on each device whose host environments may be open together."""
        if not self.host:
            return self._room
        copies = max(self.agent.settings.num_envs, self._scoring.episodes)
        return max(_MOST_HOST_COPIES // (copies * self.devices.local_count), 1)

    def _spec(self, task: int | Setting, seed: int) -> AgentSpec:
        if not isinstance(task, Setting):
            return self._specs_of(seed)[task]
        # Many settings are alike, and must still be independent runs.
        key = jax.random.fold_in(jax.random.key(np.uint32(seed)), zlib.crc32(task.name.encode()))
        keys = np.asarray(jax.random.key_data(jax.random.split(key, 3)))
        return AgentSpec(task.task, keys[0], keys[1], keys[2], {})

    def _draw(self, seed: Array) -> list[AgentSpec]:
        """One for each of the seed's tasks."""
        tasks, (_, life_key) = tasks_of(self.env, seed), jax.random.split(jax.random.key(seed))
        keys = jax.random.key_data(jax.random.split(life_key, (len(tasks), 3)))
        return [AgentSpec(task, x[0], x[1], x[2], {}) for task, x in zip(tasks, keys, strict=True)]

    def _init(self, _: None, spec: AgentSpec) -> AgentState:
        agent = self.agent.with_hyperparameters(spec.hyperparameters)
        state = agent.init(spec.task, jax.random.wrap_key_data(spec.init_key))
        if not isinstance(self.env, Game):
            return state
        log = EpisodeLog.empty(logged_episodes(self.env.episodes))
        return state._replace(actor=state.actor._replace(log=log))

    def _score(self, _: None, spec: AgentSpec, state: AgentState) -> FinalScore:
        agent = self.agent.with_hyperparameters(spec.hyperparameters)
        task, params, episodes = spec.task, state.learner.params, self._scoring.episodes
        mean_return, unfinished = score_episodes(
            self.env,
            task,
            agent.policy(params),
            agent.network.initial_memory(episodes),
            episodes,
            self._scoring.max_episode_steps,
            jax.random.wrap_key_data(spec.scoring_key),
            self._rule.greedy or self._scoring.deterministic,
            state.actor.env_state.handle if self.host else None,
        )
        # NaN logits still pick an action, and its return would pass for a real score.
        mean_return = jnp.where(trees.all_finite(params), mean_return, jnp.nan)
        known = self.env.reference_scores(task)
        references = None if known is None else jnp.array(known, float)
        score = Score(mean_return, unfinished)
        return FinalScore(score, references, self.env.family(task), state.actor.log)


def _with_algorithm(spec: AgentSpec, algorithm: Algorithm, shares_weights: bool) -> AgentSpec:
    own = None if shares_weights else algorithm.rule_params
    return spec._replace(hyperparameters=algorithm.hyperparameters, rule_params=own)


def tasks_of(env: AnyEnvironment, seed: Array | int) -> list[Tree]:
    """Those that a run with this seed trains its agents on."""
    return list_evaluation_tasks(env, jax.random.split(jax.random.key(seed))[0])
