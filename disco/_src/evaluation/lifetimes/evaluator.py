"""Whole lifetimes of fresh agents, spread over the devices."""

import copy
import dataclasses
import functools
import math
import threading
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np

from disco._src.agents import batching
from disco._src.agents.agent import Agent, AgentState
from disco._src.agents.lifetime import CURVE_POINTS, Curve, curve_edges
from disco._src.agents.settings import AgentSettings, steps_at_once
from disco._src.core import trees
from disco._src.core.errors import InputError
from disco._src.core.settings import PositiveCount, Settings, Size
from disco._src.core.types import Array, Tree
from disco._src.envs.base import AnyEnvironment, list_evaluation_tasks
from disco._src.envs.host import HostEnvironment, Statistics
from disco._src.evaluation.lifetimes.resuming import (
    Lifetimes,
    Outcome,
    Schedule,
    Store,
    finish,
    handles_of,
    take,
)
from disco._src.evaluation.lifetimes.scoring import Score, score_episodes
from disco._src.evaluation.lifetimes.training import Algorithm, Life, Span, Training, for_each_agent
from disco._src.evaluation.summary.statistics import area_under_curve, mean_curve
from disco._src.maths.mapping import even_part
from disco._src.rules.base import Rule
from disco._src.runtime.compilation import Compiled
from disco._src.runtime.devices import COPIED, SPLIT, Devices, gather
from disco._src.runtime.limits import device_memory
from disco._src.runtime.threads import Progress, alone_on_cpu, num_cores, side_by_side

_CORES = threading.Semaphore(num_cores())  # Evaluators that run side by side share them.
_BYTES_PER_UNIT = 64  # Generous: an update holds a few copies of each input and activation.


class ScoringSettings(Settings):
    """How a lifetime's final policy is scored."""

    episodes: Size = 100
    """Whole episodes that the final policy is scored on."""
    max_episode_steps: PositiveCount = 10_000
    """Scoring ends an episode that lasts this long, and reports it as unfinished."""
    deterministic: bool = False
    """Scores the policy's mode in place of its draws: the likeliest action, or a Gaussian's mean.
    A rule that learns action values alone, such as q_lambda, is always scored so."""


@dataclasses.dataclass(frozen=True)
class Result:
    """One seed's run. Where an environment has several evaluation tasks, the mean over them."""

    seed: int
    steps: int  # Environment steps of each agent's training, padding steps included.
    score: float  # Mean raw return of the final policy. NaN if an agent turned non-finite.
    normalized_score: float | None  # 0 is random and 1 optimal, where those are known.
    task_scores: list[float]  # The score on each task.
    normalized_task_scores: list[float] | None
    family_scores: dict[str, float]  # The normalised score on each family of tasks.
    unfinished_episodes: int
    curve_steps: list[int]
    curve_returns: list[float]  # Of training episodes since the last point. NaN if none ended.
    curve_scalars: dict[str, list[float]]  # The means of those that the rule logs.
    seconds: float  # Of training, without compiling. Agents that train together share the time.
    area: float = math.nan  # Under the learning curve, over its length: the mean training return.
    normalized_area: float | None = None
    # How many training episodes each of `curve_returns` is the mean of.
    curve_episodes: list[float] = dataclasses.field(default_factory=list)


class AgentSnapshot(NamedTuple):
    """One agent at one point of its life. The arrays are on the host."""

    seed: int
    task_number: int
    task: Tree
    params: Tree
    steps: int
    is_last: bool
    statistics: Statistics = ()  # Those of a host environment's wrappers, which the policy needs.


class Callback(Protocol):
    ages: Sequence[float]  # Shares of a life, rounded to the curve's points. Its end is seen too.

    def see(self, moment: AgentSnapshot) -> None: ...


class Member(NamedTuple):
    """One of a population of algorithms that share a design."""

    rule_params: Tree
    hyperparameters: Mapping[str, float] | None = None


class Evaluator:
    """Compiles once for an environment, a rule and an agent, and trains and scores fresh agents.

    New meta-parameters or `hyperparameters` compile nothing. On a CPU each core takes one lifetime
    after another, or four of many small ones. Otherwise they are batched, and spread over
    `devices`, by default all.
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
        self._env, self._rule, self._agent = env, rule, Agent(env, rule, agent)
        self._host = env if isinstance(env, HostEnvironment) else None
        if self._host and self._host.needs_statistics and jax.process_count() > 1:
            raise InputError(
                f"{self._host.name} keeps running statistics, which processes cannot share; run it "
                "in one, or drop that wrapper and set agent.network.normalize_observations=True"
            )
        self._scoring, self._agents_at_once = scoring or ScoringSettings(), agents_at_once
        self._threaded = devices is None and alone_on_cpu()
        self._devices = mesh = Devices(jax.devices()[:1] if self._threaded else devices)
        self._small_batch: int | None = None  # See `sized_for`.
        self._is_small = functools.cache(functools.partial(batching.is_small, self._agent))
        self._draw_all = Compiled(jax.vmap(self._draw), "the tasks of all seeds")
        self._init_all = for_each_agent(self._init, mesh, "the agents")
        self._training = Training(self._agent, mesh)
        self._score_all = for_each_agent(self._score, mesh, "scoring")

    @property
    def hyperparameters(self) -> dict[str, float]:
        """Those that `run` can change, with their defaults."""
        return self._agent.hyperparameters

    @property
    def design(self) -> Hashable:
        """Evaluators of one environment with equal designs can stand in for each other."""
        blank = self._agent.with_hyperparameters(dict.fromkeys(self.hyperparameters, -1.0))
        return type(self._rule), repr(blank.learner.rule.settings), blank.settings, self._scoring

    @property
    def threads(self) -> int:
        """How many batches train side by side."""
        return min(num_cores(), self._room) if self._threaded else 1

    def seeds_at_once(self, num_seeds: int) -> int:
        """The fewest that fill a batch."""
        if self._small_batch:
            return self._small_batch // math.gcd(self._small_batch, self._num_tasks)
        return math.ceil(self._batch_size(num_seeds * self._num_tasks) / self._num_tasks)

    def real_steps(self, steps: int) -> int:
        """`steps`, rounded up to whole rollouts."""
        return self._num_rollouts(steps) * self._agent.settings.steps_per_rollout

    def num_updates(self, num_seeds: int, steps: int) -> int:
        """The updates of all agents together: what `on_progress` will add up to."""
        per_agent = self._num_rollouts(steps) * self._agent.settings.updates_per_rollout
        return num_seeds * self._num_tasks * per_agent

    def run(
        self,
        rule_params: Tree,
        seeds: Sequence[int],
        steps: int,
        on_progress: Progress = lambda updates: None,
        callback: Callback | None = None,
        *,
        hyperparameters: Mapping[str, float] | None = None,
        checkpoints: Store | None = None,
    ) -> list[Result]:
        """Trains fresh agents for whole lifetimes, and scores their final policies.

        Args:
            rule_params: The rule's meta-parameters.
            seeds: Each has an agent on every one of the environment's evaluation tasks.
            steps: Environment steps of each lifetime, rounded up to whole rollouts.
            on_progress: Is told of the updates as they are made.
            callback: Is shown the agents along the way.
            hyperparameters: New values, as in `{"agent.learning_rate": 1e-3}`.
            checkpoints: Where `evaluate` and `discover` keep unfinished lifetimes.

        Returns:
            One result for each seed.
        """
        member = Member(rule_params, hyperparameters)
        return self.run_population([member], seeds, steps, on_progress, callback, checkpoints)[0]

    def run_population(
        self,
        members: Sequence[tuple[Tree, Mapping[str, float] | None]],
        seeds: Sequence[int],
        steps: int,
        on_progress: Progress = lambda updates: None,
        callback: Callback | None = None,
        checkpoints: Store | None = None,
    ) -> list[list[Result]]:
        """As `run` for each of `members`, which are pairs of meta-parameters and hyperparameters.

        All meet the same tasks and random numbers, in one compiled program.
        """
        if not len(members) or not len(seeds):
            return [[] for _ in members]
        settings, rollouts = self._agent.settings, self._num_rollouts(steps)
        algorithm, lives = self._algorithm(members), self._lives(len(members), seeds)
        shape = len(members), self._num_tasks, len(seeds)
        total = math.prod(shape)
        size = sized_for(self, len(members) * len(seeds), steps)._batch_size(total)
        everything = trees.digest((members, seeds, steps)) if checkpoints else ""
        ages = () if callback is None else (*callback.ages, 1)
        edges, shown = curve_edges(rollouts).tolist(), {round(age * CURVE_POINTS) for age in ages}
        watched = {edge for number, edge in enumerate(edges) if number in shown}
        schedule = Schedule(rollouts, watched, self._training.rollouts_per_call)

        def train(rows: range, report: Progress) -> tuple[Tree, Curve | None, np.ndarray]:
            def show(state: AgentState, edge: int) -> None:
                if callback is None or edge not in watched:
                    return
                params, when = gather(state.learner.params), edge * settings.steps_per_rollout
                kept: list[Statistics] = [()] * len(rows)
                if host := self._host:
                    kept = [host.for_agent(host.statistics(x)) for x in handles_of(state)]
                for row, numbers in zip(rows, kept, strict=False):
                    _, task_number, place = map(int, np.unravel_index(row, shape))
                    its = take(lives.task, row), take(params, row - rows.start)
                    moment = AgentSnapshot(seeds[place], task_number, *its, when, edge == rollouts)
                    callback.see(moment._replace(statistics=numbers))

            def on_rollouts(count: int) -> None:
                report(len(rows) * count * settings.updates_per_rollout)

            # The last batch is filled up with repeats of its last agent.
            padded = np.minimum(rows.start + np.arange(size), total - 1)
            batch, name = (
                self._devices.put(take(lives, padded), SPLIT),
                trees.digest((everything, padded)),
            )
            advance = functools.partial(self._training.advance, algorithm, batch)

            def score(state: AgentState) -> Outcome:
                if host := self._host:  # Training's copies close, and scoring's take over.
                    for handle in handles_of(state):
                        host.hand_on(host.statistics(handle), handle)
                outcome = gather(self._score_all(algorithm, batch, state))
                self._env.raise_if_failed()
                return outcome

            with _CORES:
                done = Lifetimes(self._init_all(algorithm, batch), host=self._host)
                restore = functools.partial(done.restored, devices=self._devices, schedule=schedule)
                done = (checkpoints and checkpoints.load(name, restore)) or done
                del restore  # It holds the fresh state.
                finish(done, schedule, advance, score, show, on_rollouts, checkpoints, name)
            curve = take(done.curve, np.s_[:, schedule.points])
            return done.outcome, curve, np.full(size, done.seconds / len(rows))

        jobs = [functools.partial(train, range(total)[i : i + size]) for i in range(0, total, size)]
        done = dict(side_by_side(jobs, self.threads if len(jobs) > 1 else 1, on_progress))
        everyone = _concatenate([done[place] for place in sorted(done)])
        curve_steps = [edges[point + 1] * settings.steps_per_rollout for point in schedule.points]
        return [
            [
                self._result(seed, curve_steps, *take(everyone, rows))
                for seed, rows in zip(seeds, by_task.T, strict=True)
            ]
            for by_task in np.arange(total).reshape(shape)
        ]

    def first_rollouts(
        self, rule_params: Tree, count: int
    ) -> tuple[jax.stages.Compiled, tuple[Any, ...]]:
        """For a profile: the training program, and arguments for `count` rollouts of new agents."""
        rows = np.zeros(self._batch_size(1), int)
        batch = self._devices.put(take(self._lives(1, [0]), rows), SPLIT)
        algorithm, span = self._algorithm([Member(rule_params)]), Span(0, count, count)
        return self._training.prepare(algorithm, batch, self._init_all(algorithm, batch), span)

    @functools.cached_property
    def _num_tasks(self) -> int:
        return len(jax.eval_shape(lambda: tasks_of(self._env, 0)))

    @functools.cached_property
    def _room(self) -> int:
        """The agents that a device's memory safely holds, with their activations."""
        key = jax.random.key(0)
        state = jax.eval_shape(lambda: self._agent.init(self._env.sample_task(key), key))
        settings, observation = self._agent.settings, state.actor.observation
        inputs = sum(x.size for x in jax.tree.leaves(observation)) // settings.num_envs
        heads = sum(map(math.prod, self._agent.network.output_shapes(settings.candidates).values()))
        steps = steps_at_once(settings)
        activations = _BYTES_PER_UNIT * steps * (inputs + heads + sum(settings.network.torso))
        needed = 2 * trees.num_bytes(state) + activations
        return max(device_memory(self._devices.local_count) // (2 * needed), 1)

    def _batch_size(self, total: int) -> int:
        """Over all devices, for `total` lifetimes."""
        if self._small_batch:
            return self._small_batch
        at_once = self._agent.at_once(total, self._agents_at_once)
        if at_once > 1 and not self._agents_at_once:
            at_once = min(at_once, self._room)
        return self._devices.padded(even_part(total, at_once * self._devices.count))

    def _algorithm(self, members: Sequence[tuple[Tree, Mapping[str, float] | None]]) -> Algorithm:
        check = self._agent.checked_hyperparameters
        each = [Algorithm(x, self.hyperparameters | check(values or {})) for x, values in members]
        return self._devices.put(jax.tree.map(lambda *x: np.stack(x), *each), COPIED)

    def _lives(self, num_members: int, seeds: Sequence[int]) -> Life:
        """[members * tasks * seeds]"""
        lives = _concatenate(self._draw_all(np.asarray(seeds, np.uint32)))
        return _concatenate([lives._replace(member=lives.member + i) for i in range(num_members)])

    def _num_rollouts(self, steps: int) -> int:
        return math.ceil(steps / self._agent.settings.steps_per_rollout)

    def _draw(self, seed: Array) -> list[Life]:
        """One life for each of the seed's tasks."""
        tasks, (_, life_key) = tasks_of(self._env, seed), jax.random.split(jax.random.key(seed))
        keys = jax.random.key_data(jax.random.split(life_key, (len(tasks), 3)))
        return [
            Life(task, x[0], x[1], x[2], jnp.int32(0)) for task, x in zip(tasks, keys, strict=True)
        ]

    def _init(self, algorithm: Algorithm, life: Life) -> AgentState:
        agent = self._agent.with_hyperparameters(algorithm.of(life).hyperparameters)
        return agent.init(life.task, jax.random.wrap_key_data(life.init_key))

    def _score(self, algorithm: Algorithm, life: Life, state: AgentState) -> Outcome:
        agent = self._agent.with_hyperparameters(algorithm.of(life).hyperparameters)
        task, params, episodes = life.task, state.learner.params, self._scoring.episodes
        mean_return, unfinished = score_episodes(
            self._env,
            task,
            agent.policy(params),
            agent.network.initial_memory(episodes),
            episodes,
            self._scoring.max_episode_steps,
            jax.random.wrap_key_data(life.scoring_key),
            self._rule.greedy or self._scoring.deterministic,
            state.actor.env_state.handle if self._host else None,
        )
        # NaN logits still pick an action, and its return would pass for a real score.
        mean_return = jnp.where(trees.all_finite(params), mean_return, jnp.nan)
        known = self._env.reference_scores(task)
        references = None if known is None else jnp.array(known, float)
        return Outcome(Score(mean_return, unfinished), references, self._env.family(task))

    def _result(
        self,
        seed: int,
        curve_steps: list[int],
        outcome: Outcome,
        curve: Curve | None,
        seconds: np.ndarray,
    ) -> Result:
        """One seed's result, from arrays [tasks, ...]. An empty lifetime has no `curve`."""
        (score, references, family), normalized, normalized_area = outcome, None, None
        scalars = {name: x / curve.rollouts for name, x in curve.scalars.items()} if curve else {}
        with np.errstate(invalid="ignore", divide="ignore"):
            returns = np.transpose(curve.returns) if curve else np.empty((0, len(family)))
            areas = np.array([area_under_curve(curve_steps, of_task) for of_task in returns.T])
            areas[np.isnan(score.mean_return)] = np.nan
            if references is not None:
                random, span = references[:, 0], references[:, 1] - references[:, 0]
                normalized = (score.mean_return - random) / span
                normalized_area = float(np.mean((areas - random) / span))
        return Result(
            seed=seed,
            steps=curve_steps[-1] if curve_steps else 0,
            score=float(score.mean_return.mean()),
            normalized_score=None if normalized is None else float(normalized.mean()),
            task_scores=score.mean_return.tolist(),
            normalized_task_scores=None if normalized is None else normalized.tolist(),
            family_scores={
                name: float(normalized[family == index].mean())
                for index, name in enumerate(self._env.families)
                if normalized is not None and index in family
            },
            unfinished_episodes=int(score.unfinished.sum()),
            curve_steps=curve_steps,
            curve_returns=mean_curve(returns).tolist(),
            curve_scalars={name: x.mean(axis=0).tolist() for name, x in scalars.items()},
            seconds=float(seconds.sum()),
            area=float(areas.mean()),
            normalized_area=normalized_area,
            curve_episodes=np.mean(curve.episodes.number, axis=0).tolist() if curve else [],
        )


def sized_for(evaluator: Evaluator, runs: int, steps: int) -> Evaluator:
    """For so many `runs` in all, however they are split into calls. It shares the programs."""
    if not evaluator._threaded or evaluator._agents_at_once or evaluator._small_batch:
        return evaluator
    size = batching.small_batch(runs * evaluator._num_tasks, steps, num_cores())
    if size == 1 or not evaluator._is_small():
        return evaluator
    sized = copy.copy(evaluator)
    sized._small_batch = size
    return sized


def tasks_of(env: AnyEnvironment, seed: Array | int) -> list[Tree]:
    """Those that a run with this seed trains its agents on."""
    return list_evaluation_tasks(env, jax.random.split(jax.random.key(seed))[0])


def _concatenate(batches: Sequence[Tree]) -> Tree:
    return jax.tree.map(lambda *leaves: np.concatenate(leaves), *batches)
