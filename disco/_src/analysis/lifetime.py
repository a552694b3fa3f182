"""Trains one agent with a rule, and examines the rule at several points of that lifetime."""

import dataclasses
import itertools
import math
from collections.abc import Callable
from typing import Annotated, NamedTuple

import jax
import numpy as np
import pydantic

from disco._src.agents import rollout
from disco._src.agents.agent import Agent, AgentState
from disco._src.agents.learner import LearnerState
from disco._src.agents.lifetime import CURVE_POINTS, Curve, train_lifetime
from disco._src.analysis import probes
from disco._src.analysis.sensitivity import sensitivities
from disco._src.analysis.terms import Explanation, explain, familiar_updates
from disco._src.analysis.updates import updates
from disco._src.core import trees
from disco._src.core.errors import InputError
from disco._src.core.settings import Count, Measured, Settings, Size
from disco._src.core.types import Array, Heads, Key, Outputs, Rollout, Tree
from disco._src.envs.host import HostEnvironment
from disco._src.maths.distributions import behaviour_policy
from disco._src.networks import normalization
from disco._src.runtime.caching import memo
from disco._src.runtime.compilation import Compiled

_STEPS_PER_CALL = 4096  # Progress and interrupts are seen between two calls.


class AnalysisSettings(Settings):
    seed: Count = 0
    """Decides the task, the agent, and the batches that are examined."""
    snapshots: Annotated[Size, pydantic.Field(le=100)] = 5
    """Evenly spaced points of the agent's lifetime, the last at its end."""
    trajectories: Annotated[Size, pydantic.Field(ge=2)] = 64
    """Played afresh at each of them."""
    probe_length: Size = 128
    """Steps of each that the probes read. A batch of the agent's own length follows them."""


class Snapshot(pydantic.BaseModel):
    steps: int
    mean_return: float | None  # Of the training episodes that ended since the last snapshot.
    terms: Explanation
    sensitivity: dict[str, dict[str, list[float]]]  # By head, input and steps ahead.
    probes: dict[str, dict[str, float | None]]  # R², by head and by what is foretold.
    # Those that the rule logs: means over successive parts of the span since the last snapshot.
    scalars: dict[str, list[Measured]] = {}


class _Measured(NamedTuple):
    update: Array  # [T, B, A]
    terms: dict[str, Array]  # [T, B, A]
    valid: Array  # [T, B]
    sensitivity: Tree
    played: Rollout  # [L, B]
    entropy: Array  # [L, B]
    predictions: Heads  # [L, B, ...]


class Analysis:
    def __init__(self, agent: Agent, rule_params: Tree, settings: AnalysisSettings, steps: int):
        self._agent, self._rule_params, self._settings = agent, rule_params, settings
        if settings.trajectories % (agent.settings.group_size or 1):
            raise InputError("trajectories must be a multiple of agent.group_size")
        self.rollouts = math.ceil(steps / agent.settings.steps_per_rollout)
        if self.rollouts < settings.snapshots:
            least = settings.snapshots * agent.settings.steps_per_rollout
            raise InputError(f"{settings.snapshots} snapshots need --steps={least} or more")

    def run(self, on_progress: Callable[[int], object] = lambda rollouts: None) -> list[Snapshot]:
        agent, count = self._agent, self._settings.snapshots
        key = jax.random.key(self._settings.seed)
        task_key, init_key, train_key, key = jax.random.split(key, 4)
        parts = agent.env, agent.learner.rule, agent.settings, self._settings, self.rollouts
        recipe = None if isinstance(agent.env, HostEnvironment) else memo.recipe_of(*parts)
        task = Compiled(agent.env.sample_task, "the task", recipe=recipe)(task_key)
        state = Compiled(agent.init, "the agent", recipe=recipe)(task, init_key)
        initial = state.learner.params
        train = Compiled(self._train, "training", recipe=recipe)
        measure = Compiled(self._measure, "the analysis", recipe=recipe)
        per_call = math.ceil(_STEPS_PER_CALL / agent.settings.steps_per_rollout)
        per_call, snapshots = min(per_call, math.ceil(self.rollouts / CURVE_POINTS)), []
        for begin, end in itertools.pairwise(self.rollouts * i // count for i in range(count + 1)):
            curves = []
            for start in range(begin, end, per_call):
                span = np.array([start, min(start + per_call, end)])
                state, curve = train(self._rule_params, task, state, span, train_key)
                curves.append(jax.device_get(curve))
                agent.env.raise_if_failed()
                on_progress(int(span[1] - start))
            steps, age = end * agent.settings.steps_per_rollout, np.float32(end / self.rollouts)
            inputs = self._rule_params, task, state.learner, initial, age
            handle = self._handed_on(state)
            measured = jax.device_get(measure(*inputs, jax.random.fold_in(key, end), handle))
            agent.env.raise_if_failed()
            if not all(np.isfinite(x).all() for x in jax.tree.leaves(measured)):
                raise InputError(f"the agent turned non-finite within {steps:,} steps")
            snapshots.append(_summarize(steps, curves, measured))
        rollout.stop(agent.env, state.actor)
        return snapshots

    def _handed_on(self, state: AgentState) -> np.ndarray | None:
        """A handle [2] of host copies that open with the statistics of training's wrappers."""
        if not isinstance(env := self._agent.env, HostEnvironment):
            return None
        return env.hand_on(env.statistics(np.asarray(state.actor.env_state.handle)))

    def _train(
        self, rule_params: Tree, task: Tree, state: AgentState, span: Array, key: Key
    ) -> tuple[AgentState, Curve]:
        part = state, span[0], span[1]
        state, curve, _ = train_lifetime(
            self._agent, rule_params, {}, task, key, self.rollouts, points=1, resume=part
        )
        return state, trees.index(curve, 0)

    def _measure(
        self,
        rule_params: Tree,
        task: Tree,
        state: LearnerState,
        initial: Tree,
        age: Array,
        key: Key,
        handle: Array | None,
    ) -> _Measured:
        agent, learner, rule = self._agent, self._agent.learner, self._agent.learner.rule
        start_key, play_key, batch_key, nudge_key = jax.random.split(key, 4)
        count = self._settings.trajectories
        memory = agent.network.initial_memory(count)
        actor = rollout.start(agent.env, task, count, start_key, memory, handle=handle)
        actor, played, _ = rollout.collect(
            agent.env,
            task,
            agent.policy(state.params),
            actor,
            self._settings.probe_length,
            play_key,
            behaviour=lambda logits, legal: rule.behaviour(logits, legal, age),
        )
        actor, batch, _ = agent.act(state.params, task, actor, batch_key, age)
        rollout.stop(agent.env, actor)
        batch = agent.as_seen_by_rule(batch, state.params, normalization.after(state.params, batch))
        batch = agent.as_choices(state.params, batch, batch_key)

        def unroll(params: Tree) -> Heads:
            return agent.network.unroll(params, *batch.network_inputs)

        target = None if rule.target_decay is None else unroll(state.target_params)
        outputs = Outputs(unroll(state.params), target, rate_share=agent.settings.rate_share(age))
        heads = learner.taken_heads(state.params, batch)

        def update(batch: Rollout, outputs: Outputs) -> tuple[Heads, Tree]:
            return updates(rule, rule_params, state.rule_state, batch, outputs, heads)

        direction, targets = update(batch, outputs)
        predictions = dict(learner.taken_heads(state.params, played))
        # Any features of the observation predict something, so untrained ones are the control.
        untrained = learner.taken_heads(initial, played)
        return _Measured(
            update=direction["logits"],
            terms=familiar_updates(batch, outputs, rule.advantages(targets)),
            valid=batch.valid,
            sensitivity=sensitivities(lambda *x: update(*x)[0], batch, outputs, nudge_key),
            played=dataclasses.replace(played, observation=None),
            entropy=behaviour_policy(played).entropy(),
            predictions=predictions | {f"{name} at birth": x for name, x in untrained.items()},
        )


def _summarize(steps: int, curves: list[Curve], measured: Tree) -> Snapshot:
    episodes, scalars, rollouts = jax.tree.map(lambda *parts: np.stack(parts), *curves)
    total_return, number = map(np.sum, episodes)
    futures = probes.futures(measured.played, measured.entropy)
    return Snapshot(
        steps=steps,
        mean_return=float(total_return / number) if number else None,
        terms=explain(measured.update, measured.terms, measured.valid),
        sensitivity=jax.tree.map(np.ndarray.tolist, measured.sensitivity),
        probes={
            name: {what: probes.probe(head, future) for what, future in futures.items()}
            for name, head in measured.predictions.items()
        },
        scalars={k.removeprefix("rule/"): (x / rollouts).tolist() for k, x in scalars.items()},
    )
