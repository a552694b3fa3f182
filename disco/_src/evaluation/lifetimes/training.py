"""Takes a batch of agents through a part of their lives."""

import functools
import math
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from disco._src.agents.agent import Agent, AgentState, Experience, Hyperparameters
from disco._src.agents.lifetime import CURVE_POINTS, Curve, train_lifetime
from disco._src.agents.rollout import check_groups_ended
from disco._src.core.packing import LARGE
from disco._src.core.types import Array, Key, Tree
from disco._src.envs.bsuite.game import Game
from disco._src.envs.host import HostEnvironment
from disco._src.evaluation.lifetimes.overlap import train_overlapped
from disco._src.maths.mapping import each
from disco._src.runtime import cpu
from disco._src.runtime.caching.memo import Recipe
from disco._src.runtime.compilation import Compiled
from disco._src.runtime.devices import COPIED, SPLIT, Devices, gather
from disco._src.runtime.threads import is_only_job

# Progress, interrupts and a host game's failure are all seen between two calls of a program.
_STEPS_PER_CALL, _HOST_STEPS_PER_CALL = 16_384, 1024
_CALLS_PER_BUDGET = 100  # Of episodes. In bsuite a call then has up to about 10,000 steps.
_MANY_MINIBATCHES = 8  # In an update, which packs a large network only after the last.


class Algorithm(NamedTuple):
    """What trains an agent. New values compile nothing."""

    rule_params: Tree
    hyperparameters: Hyperparameters


class AgentSpec(NamedTuple):
    """One agent to be trained. Keys are held as plain numbers, which the host can rearrange."""

    task: Tree
    init_key: Array
    training_key: Array
    scoring_key: Array
    hyperparameters: Hyperparameters
    rule_params: Tree = None  # None where its batch shares them, which keeps products large.

    def weights(self, shared: Tree) -> Tree:
        """Its rule's meta-parameters, where `shared` are those of its batch."""
        return shared if self.rule_params is None else self.rule_params


class Span(NamedTuple):
    """A part of a lifetime, counted in rollouts, or in episodes where the budget is."""

    start: int
    stop: int
    lifetime: int


class Trained(NamedTuple):
    states: AgentState  # [N, ...]
    curve: Curve  # [N, P], on the host.
    seconds: float  # Without compiling.
    rollouts: int  # Of the lifetime so far, counted as its `Span` is.


class Call(NamedTuple):
    """A program, with the shapes of its arguments on their devices."""

    what: str
    program: Compiled
    arguments: tuple[Any, ...]


def for_each_agent(
    function: Callable[..., Tree], devices: Devices, what: str, **options: Any
) -> Compiled:
    """Compiles `function(shared, *one agent's)` to take `(shared, *[N, ...] of all agents)`."""

    def for_all(shared: Tree, *agents: Tree) -> Tree:
        # A branch on a lone agent's task would make an accelerator wait for the host.
        mapping = each if cpu.in_use() else jax.vmap
        return mapping(functools.partial(function, shared))(*agents)

    def on_devices(shared: Tree, *agents: Tree) -> Tree:
        return devices.map(for_all, (COPIED, *[SPLIT] * len(agents)), SPLIT)(shared, *agents)

    return Compiled(on_devices, what, **options)


def shapes_for_each_agent(
    function: Callable[..., Tree], devices: Devices, shared: Tree, *agents: Tree
) -> Tree:
    """[N, ...]: of what `for_each_agent` gives."""
    one = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[1:], x.dtype), agents)
    shared = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), shared)
    size = len(jax.tree.leaves(agents)[0])
    return devices.shapes(batched(jax.eval_shape(function, shared, *one), size), SPLIT)


def batched(shapes: Tree, size: int) -> Tree:
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct((size, *x.shape), x.dtype), shapes)


class Training:
    def __init__(self, agent: Agent, devices: Devices, recipe: Recipe = None):
        self._agent, self._devices = agent, devices
        on_host = isinstance(agent.env, HostEnvironment)
        self._overlapped = on_host and agent.settings.overlap
        steps_per_call = _HOST_STEPS_PER_CALL if on_host else _STEPS_PER_CALL
        self.rollouts_per_call = math.ceil(steps_per_call / agent.settings.steps_per_rollout)
        if isinstance(agent.env, Game):
            self.rollouts_per_call = agent.env.episodes // _CALLS_PER_BUDGET
        train = functools.partial(
            for_each_agent, self._train, devices, "training", donate=(2,), recipe=recipe
        )
        self._train_all = train(lifetimes=True)
        self._train_threaded = train(lifetimes=True, threaded=True)
        self._train_briefly = train()
        self._act_all = for_each_agent(self._act, devices, "training", donate=(3,))
        self._learn_all = for_each_agent(self._learn, devices, "training", donate=(3,))

    def advance(
        self,
        weights: Tree,
        specs: AgentSpec,
        states: AgentState,
        span: Span,
        so_far: Curve | None,
        should_pause: Callable[[int], bool],
    ) -> Trained:
        """`states` [N, ...] are donated, and the span's curve is added to `so_far`.

        `weights` are the batch's shared meta-parameters. `should_pause` is told of each few
        rollouts, and may end the span early.
        """
        if self._overlapped:
            return self._advance_overlapped(weights, specs, states, span, so_far, should_pause)
        curves, seconds = [so_far], 0.0
        for start in range(span.start, span.stop, self.rollouts_per_call):
            part = span._replace(start=start, stop=min(start + self.rollouts_per_call, span.stop))
            program, arguments = self.prepare(weights, specs, states, part)
            started = time.monotonic()
            states, curve = program(*arguments)
            curves.append(curve := gather(curve))
            seconds += time.monotonic() - started
            self._agent.env.raise_if_failed()
            self._check_groups(curve)
            if should_pause(part.stop - part.start):
                break
        return Trained(states, _total(curves), seconds, part.stop)

    def prepare(
        self, weights: Tree, specs: AgentSpec, states: AgentState, span: Span
    ) -> tuple[jax.stages.Compiled, tuple[Any, ...]]:
        """The program that trains for `span` in one call, and its arguments."""
        arguments = (weights, self._devices.put(span, COPIED)), specs, states
        return self._program_for(states, span.lifetime).program(*arguments), arguments

    def calls(self, weights: Tree, specs: AgentSpec, states: AgentState) -> list[Call]:
        """Those of `advance`, from the shapes of its arguments."""
        number = jax.ShapeDtypeStruct((), jnp.result_type(int))
        shared = weights, self._devices.shapes(Span(number, number, number), COPIED)  # type: ignore[arg-type]
        if not self._overlapped:
            return [Call("training", self._train_all, (shared, specs, states))]
        acting = shared, specs, states.lagged_params, states.actor
        _, played = shapes_for_each_agent(self._act, self._devices, *acting)
        learning = shared, specs, states.learner, states.replay, played
        return [Call("acting", self._act_all, acting), Call("learning", self._learn_all, learning)]

    def _check_groups(self, curve: Curve) -> None:
        settings = self._agent.settings
        if settings.group_size is not None:
            played = int(curve.rollouts.sum()) * settings.num_envs
            check_groups_ended(int(curve.episodes.number.sum()), played, settings.rollout_length)

    def _program_for(self, states: AgentState, rollouts: int) -> Compiled:
        """For `states` [N, ...] that live for so many `rollouts`."""
        agents = states.learner.params.vector.shape[0]
        steps = agents * rollouts * self._agent.settings.steps_per_rollout
        if states.actor.log is None and cpu.is_brief(steps):
            return self._train_briefly
        return self._train_threaded if self._gains_from_threads(states) else self._train_all

    def _gains_from_threads(self, states: AgentState) -> bool:
        """Where other agents want the cores, threads cost up to a tenth."""
        (agents, parameters), settings = states.learner.params.vector.shape, self._agent.settings
        seldom_packs = settings.epochs * settings.minibatches >= _MANY_MINIBATCHES
        return agents == 1 and is_only_job() and parameters >= LARGE and seldom_packs

    def _advance_overlapped(
        self,
        weights: Tree,
        specs: AgentSpec,
        states: AgentState,
        span: Span,
        so_far: Curve | None,
        should_pause: Callable[[int], bool],
    ) -> Trained:
        def shared(number: int) -> Tree:
            return weights, self._devices.put(span._replace(start=number), COPIED)

        def act(number: int, params: Tree, actor: Tree) -> Tree:
            return act_all(shared(number), specs, params, actor)

        def learn(number: int, learner: Tree, replay: Tree, played: Tree) -> Tree:
            self._agent.env.raise_if_failed()
            return learn_all(shared(number), specs, learner, replay, played)

        act_all = self._act_all.program(shared(0), specs, states.lagged_params, states.actor)
        _, played = act_all.out_info
        learn_all = self._learn_all.program(shared(0), specs, states.learner, states.replay, played)
        started = time.monotonic()
        numbers = range(span.start, span.stop)
        states, curves = train_overlapped(act, learn, states, numbers, lambda: should_pause(1))
        curve, seconds = _total([so_far, *gather(curves)]), time.monotonic() - started
        self._agent.env.raise_if_failed()
        return Trained(states, curve, seconds, span.start + len(curves))

    def _train(self, shared: Tree, spec: AgentSpec, state: AgentState) -> tuple[AgentState, Curve]:
        weights, span = shared  # With one span for the batch, the loop selects nothing by agent.
        key = jax.random.wrap_key_data(spec.training_key)
        algorithm = spec.weights(weights), spec.hyperparameters
        part = state, span.start, span.stop
        lived = train_lifetime(self._agent, *algorithm, spec.task, key, span.lifetime, resume=part)
        return lived.state, lived.curve

    # The two halves of `Agent.step`, for the span's first rollout.

    def _act(self, shared: Tree, spec: AgentSpec, params: Tree, actor: Tree) -> Tree:
        agent, (key, _), age = self._at(shared, spec)
        actor, *played = agent.act(params, spec.task, actor, key, age)
        return actor, played

    def _learn(
        self, shared: Tree, spec: AgentSpec, learner: Tree, replay: Tree, played: Tree
    ) -> Tree:
        (agent, (_, key), age), (fresh, episodes) = self._at(shared, spec), played
        weights, span = shared
        *state, updates = agent.learn(spec.weights(weights), learner, replay, fresh, key, age)
        curve = Curve.of(Experience(fresh, episodes, updates))
        return *state, curve.placed(span.start, span.lifetime, CURVE_POINTS)

    def _at(self, shared: Tree, spec: AgentSpec) -> tuple[Agent, Key, Array]:
        _, span = shared
        key = jax.random.wrap_key_data(spec.training_key)
        keys = jax.random.split(jax.random.fold_in(key, span.start))
        agent = self._agent.with_hyperparameters(spec.hyperparameters)
        return agent, keys, span.start / span.lifetime


def _total(curves: list[Curve | None]) -> Curve:
    return jax.tree.map(lambda *parts: sum(parts), *filter(None, curves))
