"""Whole lifetimes of fresh agents, with the seeds under `vmap`."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from disco import trees
from disco.agent import Agent, AgentSettings, AgentState
from disco.compilation import Compiled
from disco.envs.base import Environment
from disco.evaluation.scoring import Score, score_policy
from disco.rollout import Episodes
from disco.rules.base import Rule
from disco.settings import PositiveCount, Settings, Size
from disco.types import Array, Key, Tree

_CURVE_POINTS = 20


class ScoringSettings(Settings):
    episodes: Size = 100
    """Whole episodes that the final policy is scored on."""
    max_episode_steps: PositiveCount = 10_000
    """Scoring ends an episode that lasts this long, and reports it as unfinished."""


@dataclasses.dataclass(frozen=True)
class Result:
    """One seed's run. Where an environment has several evaluation tasks, the mean over them."""

    seed: int
    steps: int  # Environment steps of each agent's training, fillers included.
    score: float  # Mean raw return of the final policy. NaN if an agent turned non-finite.
    normalized_score: float | None  # 0 is random and 1 optimal, where those are known.
    task_scores: list[float]  # The score on each task.
    family_scores: dict[str, float]  # The normalised score on each family of tasks.
    unfinished_episodes: int
    curve_steps: list[int]
    curve_returns: list[float]  # Of training episodes since the last point. NaN if none ended.


class _Span(NamedTuple):
    """The part of a life between two points of its curve, counted in rollouts."""

    start: int
    stop: int
    lifetime: int


class Evaluator:
    """Compiles once for an environment, a rule and an agent, then takes any rule parameters."""

    def __init__(
        self,
        env: Environment,
        rule: Rule,
        agent: AgentSettings,
        scoring: ScoringSettings | None = None,
    ):
        self._env, self._rule, self._agent = env, rule, Agent(env, rule, agent)
        self._scoring = scoring or ScoringSettings()
        self._draw_all = Compiled(jax.vmap(self._draw), "the tasks of all seeds")
        self._init_all = Compiled(jax.vmap(self._agent.init), "the agents of all seeds")
        self._train_all = Compiled(
            jax.vmap(self._train, in_axes=(None, 0, 0, 0, None)), "training", donate=(2,)
        )
        self._score_all = Compiled(jax.vmap(self._score), "scoring")

    def num_updates(self, steps: int) -> int:
        """The updates of one seed, over all its tasks: what `on_progress` will add up to."""
        tasks = len(jax.eval_shape(self._env.evaluation_tasks, jax.random.key(0)))
        return tasks * self._num_rollouts(steps) * self._agent.settings.updates_per_rollout

    def run(
        self,
        rule_params: Tree,
        seeds: Sequence[int],
        steps: int,
        on_progress: Callable[[int], object] = lambda updates: None,
    ) -> list[Result]:
        """Trains for `steps`, rounded up to whole rollouts, and scores. One result per seed."""
        rollouts = self._num_rollouts(steps)
        edges = sorted({rollouts * i // _CURVE_POINTS for i in range(_CURVE_POINTS + 1)})
        lives = []
        for task, (init_keys, train_keys, score_keys) in self._draw_all(
            np.asarray(seeds, np.uint32)
        ):
            state, spans = self._init_all(task, init_keys), []
            for start, stop in itertools.pairwise(edges):
                span = _Span(start, stop, rollouts)
                state, episodes = self._train_all(rule_params, task, state, train_keys, span)
                spans.append(jax.device_get(episodes))
                on_progress((stop - start) * self._agent.settings.updates_per_rollout)
            lives.append((*jax.device_get(self._score_all(task, state, score_keys)), spans))

        curve_steps = [edge * self._agent.settings.steps_per_rollout for edge in edges[1:]]
        return [self._result(seed, i, lives, curve_steps) for i, seed in enumerate(seeds)]

    def _num_rollouts(self, steps: int) -> int:
        return math.ceil(steps / self._agent.settings.steps_per_rollout)

    def _draw(self, seed: Array) -> list[tuple[Tree, tuple[Key, ...]]]:
        """Each task of one seed, with the keys for its agent's birth, training and scoring."""
        task_key, life_key = jax.random.split(jax.random.key(seed))
        tasks = self._env.evaluation_tasks(task_key)
        keys = jax.random.split(life_key, (len(tasks), 3))
        return [(task, tuple(keys[number])) for number, task in enumerate(tasks)]

    def _train(
        self, rule_params: Tree, task: Tree, state: AgentState, key: Key, span: _Span
    ) -> tuple[AgentState, Episodes]:
        def step(count: Array, carry: tuple[AgentState, Episodes]) -> tuple[AgentState, Episodes]:
            step_key, age = jax.random.fold_in(key, count), count / span.lifetime
            state, experience = self._agent.step(rule_params, task, carry[0], step_key, age)
            return state, jax.tree.map(jnp.add, carry[1], experience.episodes)

        none = Episodes(jnp.zeros(()), jnp.zeros((), int))
        return jax.lax.fori_loop(span.start, span.stop, step, (state, none))

    def _score(self, task: Tree, state: AgentState, key: Key) -> tuple[Score, Array | None, Array]:
        """The score, the normalised score [] and the task's family []."""
        start_key, play_key = jax.random.split(key)
        params = state.learner.params
        actor = self._agent.start_actor(task, self._scoring.episodes, start_key)
        mean_return, unfinished = score_policy(
            self._env,
            task,
            self._agent.policy(params),
            actor,
            self._scoring.max_episode_steps,
            play_key,
            self._rule.greedy,
        )
        # NaN logits still pick an action, and its return would pass for a real score.
        mean_return = jnp.where(trees.all_finite(params), mean_return, jnp.nan)
        normalized = None
        if (reference := self._env.reference_scores(task)) is not None:
            random, optimal = map(jnp.asarray, reference)
            normalized = (mean_return - random) / (optimal - random)
        return Score(mean_return, unfinished), normalized, self._env.family(task)

    def _result(self, seed: int, i: int, lives: list[Tree], curve_steps: list[int]) -> Result:
        """Gathers entry `i` of every task's arrays."""
        score, normalized, family, spans = jax.tree.map(
            lambda *tasks: np.stack(tasks)[:, i], *lives
        )  # Every leaf is [tasks].
        with np.errstate(invalid="ignore"):
            curve = [float(np.mean(span.total_return / span.number)) for span in spans]
        return Result(
            seed=seed,
            steps=curve_steps[-1] if curve_steps else 0,
            score=float(score.mean_return.mean()),
            normalized_score=None if normalized is None else float(normalized.mean()),
            task_scores=score.mean_return.tolist(),
            family_scores={
                name: float(normalized[family == index].mean())
                for index, name in enumerate(self._env.families)
                if normalized is not None and index in family
            },
            unfinished_episodes=int(score.unfinished.sum()),
            curve_steps=curve_steps,
            curve_returns=curve,
        )
