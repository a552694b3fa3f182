"""A discovery's population on its devices, with the meta-step of step.py as one program."""

import dataclasses
import functools
import itertools
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from disco._src.agents.agent import Agent
from disco._src.agents.settings import AgentSettings, steps_at_once
from disco._src.core import trees
from disco._src.core.errors import InputError
from disco._src.core.imports import import_subclass
from disco._src.core.packing import pack
from disco._src.core.types import Array, Key, Tree
from disco._src.envs.base import AnyEnvironment, Environment, action_space_of
from disco._src.meta.estimator import Estimator
from disco._src.meta.evolution.estimator import Evolution
from disco._src.meta.machine import saving
from disco._src.meta.machine.layout import Demand, Layout
from disco._src.meta.metrics import summarize
from disco._src.meta.optimizer import only_trained, per_agent_normalizer, rule_optimizer
from disco._src.meta.population import Cohort, Member
from disco._src.meta.settings import DiscoverySettings, lifetimes_by_env
from disco._src.meta.step import DiscoveryState, MetaGradient, StepReport, meta_step
from disco._src.rules.base import Rule
from disco._src.runs.metrics_log import Metrics
from disco._src.runtime import cpu
from disco._src.runtime.caching import memo
from disco._src.runtime.compilation import Compiled, Cost
from disco._src.runtime.devices import COPIED, SPLIT, Devices
from disco._src.runtime.limits import device_memory
from disco._src.runtime.precision import full_precision
from disco._src.runtime.threads import alone_on_cpu
from disco._src.storage.rows import Rows

_ESTIMATORS: dict[str, type[Estimator]] = {"meta_gradient": MetaGradient, "evolution": Evolution}
_LAYOUT: Tree = DiscoveryState(COPIED, COPIED, COPIED, COPIED, SPLIT, SPLIT, COPIED)  # type: ignore[arg-type]
# The multiplications of a network's forward pass that take an accelerator about as long as the
# launches of its kernels. This is reckoned from an H100's data sheet, and has not been timed.
_NEARLY_FREE = 2**33


class SavedState(NamedTuple):
    """A DiscoveryState as a checkpoint holds it, whatever the devices."""

    step: Array
    key_data: Array
    rule_params: Tree
    optimizer_state: Tree
    members: Tree  # Rows for each environment, of which there are none if no agent outlives a step.
    regrets: Tree


class Discovery:
    """Improves a rule over a population of agents in the named `envs`.

    The population is spread over `devices`, by default all. Their number changes only rounding.
    """

    def __init__(
        self,
        rule: Rule,
        envs: Mapping[str, AnyEnvironment],
        agent: AgentSettings,
        settings: DiscoverySettings,
        devices: Sequence[Any] | None = None,
    ):
        size = settings.population.size
        if not 1 <= len(envs) <= size:
            raise InputError(
                f"a population of {size} needs 1 to {size} environments, and there are {len(envs)}"
            )
        shapes = jax.eval_shape(rule.init_params, jax.random.key(0))
        if not jax.tree.leaves(shapes):
            raise InputError(f"the rule {type(rule).__name__} has no parameters to discover")
        settings.warn_of_idle("")
        self._rule = rule
        self._rule_shapes = shapes
        self._envs = dict(envs)
        self._settings = settings
        if devices is None and alone_on_cpu():
            devices = jax.devices()[:size]
        self.devices = mesh = Devices(devices)
        for key in ("shares", "env_lifetimes"):
            if len(given := getattr(settings.population, key) or envs) != len(envs):
                raise InputError(
                    f"population.{key} has {len(given)} entries, for {len(envs)} environments"
                )
        indices = _divide(size, settings.population.shares or (1,) * len(envs))
        with warnings.catch_warnings():
            # Where actions are sampled, that layer reads them, whatever it does for discrete ones.
            if any(action_space_of(env).kind != "discrete" for env in envs.values()):
                warnings.filterwarnings("ignore", r"agent\.network\.action_lstm_size .* is linear")
            agents = [Agent(env, rule, agent) for env in envs.values()]
        only_trained(shapes, settings.trained)  # It refuses a pattern that names nothing.
        name = settings.estimator
        kind = _ESTIMATORS.get(name) or import_subclass(name, Estimator)  # type: ignore[type-abstract]
        cohort = functools.partial(Cohort, settings=settings, estimator_type=kind)
        lifetimes = lifetimes_by_env(settings.population, len(envs))
        self._cohorts = list(map(cohort, envs, agents, indices, lifetimes))
        self._optimizer = rule_optimizer(settings.meta_optimizer, settings.meta_steps)
        self._init = mesh.map(self._init_on_device, COPIED, _LAYOUT)
        own = {key: getattr(settings, key) for key in DiscoverySettings.model_fields}
        room = None if cpu.in_use() else device_memory()  # It decides the size of a part.
        self._recipe = recipe = None
        if all(isinstance(env, Environment) for env in envs.values()):
            self._recipe = recipe = memo.recipe_of(rule, envs, agent, own, mesh.count, room)
        self._compiled_init = Compiled(self._init, "the rule and its population", recipe=recipe)
        evolves = issubclass(kind, Evolution)
        self._compiled_step = Compiled(
            self.meta_step, "one meta-step", (0,), lifetimes=evolves, recipe=recipe
        )

    @functools.cached_property
    def member_shapes(self) -> list[Member]:
        """For each environment, those of one agent."""

        def blank() -> list[Member]:
            return [trees.zeros(x.member_shapes(self._rule_shapes)) for x in self._cohorts]

        return memo.remembered_shapes(self._recipe, "members", blank)

    @functools.cached_property
    def layout(self) -> Layout:
        """Which devices have which agents."""
        population = self._settings.population
        demands = []
        for cohort, member in zip(self._cohorts, self.member_shapes, strict=True):
            agent = cohort.agent
            forward = member.agent.learner.params.vector.size * steps_at_once(agent.settings)
            demand = Demand(
                indices=cohort.indices,
                shapes=member if cohort.keeps_members else None,
                rollouts=cohort.rollouts_per_step,
                at_once=agent.at_once(population.size, population.agents_at_once),
                must_fit=population.agents_at_once is None,
                nearly_free=max(_NEARLY_FREE // forward, 1),
            )
            demands.append(demand)
        return Layout(demands, trees.num_bytes(self._kept_normalizer), self.devices)

    def agents(self, state: DiscoveryState) -> tuple[Rows, ...]:
        """For each environment, the agents of `state` that are on this process's devices."""
        if self._cohorts[0].keeps_members:
            return saving.agents_of(self.layout, state.members, state.normalizers)
        return tuple(saving.no_agents(member, self._normalizer) for member in self.member_shapes)

    def with_agents(self, state: DiscoveryState, agents: Sequence[Rows]) -> DiscoveryState:
        """The inverse of `agents`. Those that are not given are born in the next meta-step."""
        shapes = self.state_shapes()
        placed = saving.placed(self.layout, agents, (shapes.members, shapes.normalizers))
        return state._replace(members=placed[0], normalizers=placed[1])

    def saved(self, state: DiscoveryState) -> SavedState:
        """For a checkpoint. `state` may be shapes."""
        return SavedState(*state[:4], tuple(map(living, self.agents(state))), state.regrets)

    @property
    def checkpoint_bytes(self) -> int:
        """The most that one holds, before compression."""
        state = self.state_shapes()
        shared = state._replace(members=None, normalizers=None)
        agents = [(len(x.indices), (x.shapes, self._kept_normalizer)) for x in self.layout.demands]
        return trees.num_bytes(shared) + sum(count * trees.num_bytes(x) for count, x in agents)

    def resumed(self, saved: SavedState) -> DiscoveryState:
        """The inverse of `saved`."""
        state = DiscoveryState(*saved[:4], None, None, saved.regrets)
        return self.with_agents(state, list(map(_in_whole_steps, self._cohorts, saved.members)))

    def init(self, key: Key, rule_params: Tree = None) -> DiscoveryState:
        """The state before the first meta-step, which initialises the population.

        Args:
            key: Decides every draw of the discovery.
            rule_params: The meta-parameters to start from. By default they are random.
        """
        return self._compiled_init(*self._inputs_of_init(key, rule_params))

    def compile_init(self, rule_params: Tree = None) -> None:
        """Compiles now what `init` would for such `rule_params`."""
        self._compiled_init.program(*self._inputs_of_init(jax.random.key(0), rule_params))

    def _inputs_of_init(self, key: Key, rule_params: Tree) -> Tree:
        return self.devices.put((jax.random.key_data(key), rule_params), COPIED)

    def state_shapes(self) -> DiscoveryState:
        """The shape and the devices of each array of a state, without allocating any."""
        return self._state_shapes

    @functools.cached_property
    def _state_shapes(self) -> DiscoveryState:
        key_data = jax.random.key_data(jax.random.key(0))
        shapes = memo.remembered_shapes(self._recipe, "state", lambda: self._init(key_data, None))
        return self.devices.shapes(shapes, _LAYOUT)

    def step_cost(self) -> Cost:
        """The memory and the arithmetic of one meta-step. It compiles, but does not run."""
        return self._compiled_step.cost(self.state_shapes())

    def compile(self, meanwhile: Callable[[], object] = lambda: None) -> jax.stages.Compiled:
        """Compiles the meta-step now, which the first `step` would otherwise do.

        `meanwhile` is called as XLA begins, which leaves the interpreter free for other threads.
        """
        return self._compiled_step.program(self.state_shapes(), meanwhile=meanwhile)

    def step(self, state: DiscoveryState) -> tuple[DiscoveryState, Metrics]:
        """Runs one meta-step, and gives the next state and the step's metrics.

        The input state is donated: copy any array that you want to keep.
        """
        state, report = self._compiled_step(state)
        report = jax.device_get(report._replace(gradient=None))
        self.raise_if_failed()
        for cohort, reports in zip(self._cohorts, report.agents, strict=True):
            cohort.check_groups(reports)
        return state, summarize(self._envs, report)

    def raise_if_failed(self) -> None:
        """Raises what a host game raised inside `meta_step`. `step` does so itself."""
        for env in self._envs.values():
            env.raise_if_failed()

    @full_precision
    def meta_step(self, state: DiscoveryState) -> tuple[DiscoveryState, StepReport]:
        """The pure function behind `step`."""
        on_device = functools.partial(meta_step, self._cohorts, self.layout, self._optimizer)
        return self.devices.map(on_device, (_LAYOUT,), (_LAYOUT, COPIED))(state)

    def _init_on_device(self, key_data: Array, params: Tree) -> DiscoveryState:
        rule_key, run_key = jax.random.split(jax.random.wrap_key_data(key_data))
        params = self._rule.init_params(rule_key) if params is None else params
        return DiscoveryState(
            step=jnp.int32(0),
            key_data=jax.random.key_data(run_key),
            rule_params=params,
            optimizer_state=self._optimizer.init(pack(params)),
            members=self.layout.blank(),
            normalizers=trees.zeros(self._kept_normalizer, self.layout.num_slots),
            regrets=tuple(cohort.no_regrets() for cohort in self._cohorts),
        )

    @functools.cached_property
    def _normalizer(self) -> Tree:
        """The shapes of one agent's."""
        normalizer = per_agent_normalizer(self._settings.meta_optimizer)
        return jax.eval_shape(lambda params: normalizer.init(pack(params)), self._rule_shapes)

    @property
    def _kept_normalizer(self) -> Tree:
        return self._normalizer if self._cohorts[0].keeps_members else None


def living(agents: Rows) -> Rows:
    """Of an agent that the next meta-step resets, only its count of births matters."""

    def get(number: int) -> dict[str, Any]:
        agent = agents.get(number)
        return {"births": agent["births"]} if agent["clock"].is_over else agent

    return dataclasses.replace(agents, get=get)


def _in_whole_steps(cohort: Cohort, agents: Rows) -> Rows:
    """Each lifetime ends with a meta-step, even if a fork has changed the rollouts of one."""

    def get(number: int) -> dict[str, Any]:
        agent = agents.get(number)
        lived, lifetime = agent["clock"]
        rest = (lived - lifetime) % cohort.estimator.rollouts if lived < lifetime else 0
        return agent | {"clock": agent["clock"]._replace(lifetime=lifetime + rest)}

    return dataclasses.replace(agents, get=get)


def _divide(size: int, shares: Sequence[int]) -> list[range]:
    """Each environment's places in the population."""
    edges = [size * x // sum(shares) for x in itertools.accumulate(shares, initial=0)]
    if not all(indices := [range(*ends) for ends in itertools.pairwise(edges)]):
        raise InputError(f"with these population.shares, {size} agents leave an environment none")
    return indices
