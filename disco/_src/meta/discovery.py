"""A discovery's population on its devices, with the meta-step of step.py as one program."""

import functools
import itertools
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from disco._src.agents.agent import Agent
from disco._src.agents.settings import AgentSettings
from disco._src.core.errors import InputError
from disco._src.core.imports import import_subclass
from disco._src.core.packing import pack
from disco._src.core.types import Array, Key, Tree
from disco._src.envs.base import AnyEnvironment, action_space_of
from disco._src.meta.estimator import Estimator
from disco._src.meta.evolution.estimator import Evolution
from disco._src.meta.metrics import summarize
from disco._src.meta.optimizer import only_trained, rule_optimizer
from disco._src.meta.population import Cohort
from disco._src.meta.settings import DiscoverySettings, lifetimes_by_env
from disco._src.meta.sharding import Shard, place
from disco._src.meta.step import DiscoveryState, MetaGradient, StepReport, meta_step
from disco._src.rules.base import Rule
from disco._src.runs.metrics_log import Metrics
from disco._src.runtime.compilation import Compiled, Cost
from disco._src.runtime.devices import COPIED, SPLIT, Devices
from disco._src.runtime.precision import full_precision
from disco._src.runtime.threads import alone_on_cpu

_ESTIMATORS: dict[str, type[Estimator]] = {"meta_gradient": MetaGradient, "evolution": Evolution}
_LAYOUT: Tree = DiscoveryState(COPIED, COPIED, COPIED, COPIED, SPLIT, COPIED)  # type: ignore[arg-type]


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
        self._rule, self._envs = rule, dict(envs)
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
        limits = [one.at_once(size, settings.population.agents_at_once) for one in agents]
        placements = place(list(map(len, indices)), limits, mesh.count)
        only_trained(shapes, settings.trained)  # It refuses a pattern that names nothing.
        name = settings.estimator
        kind = _ESTIMATORS.get(name) or import_subclass(name, Estimator)  # type: ignore[type-abstract]
        cohort = functools.partial(Cohort, settings=settings, estimator_type=kind)
        lifetimes = lifetimes_by_env(settings.population, len(envs))
        self._shards = list(map(Shard, indices, placements))
        self._cohorts = list(map(cohort, envs, agents, self._shards, lifetimes))
        self._optimizer = rule_optimizer(settings.meta_optimizer, settings.meta_steps)
        self._init = mesh.map(self._init_on_device, COPIED, _LAYOUT)
        self._compiled_init = Compiled(self._init, "the rule and its population")
        evolves = issubclass(kind, Evolution)
        self._compiled_step = Compiled(self.meta_step, "one meta-step", (0,), lifetimes=evolves)
        self._rotate = jax.jit(self._rotated, static_argnums=1)

    @property
    def num_slots(self) -> int:
        """The agents that are computed: the population, and the padding that fills its batches."""
        return sum(shard.placement.computed for shard in self._shards)

    def in_order(self, state: DiscoveryState) -> DiscoveryState:
        """For a checkpoint: `state` with each cohort's agents before its padding."""
        return self._rotate(state, -1) if self._is_rotated else state

    def in_place(self, state: DiscoveryState) -> DiscoveryState:
        """The inverse of `in_order`."""
        return self._rotate(state, 1) if self._is_rotated else state

    @property
    def _is_rotated(self) -> bool:
        return any(shard.placement.first_device for shard in self._shards)

    def _rotated(self, state: DiscoveryState, direction: int) -> DiscoveryState:
        def rotate(members: Tree) -> Tree:
            pairs = zip(self._shards, members, strict=True)
            return tuple(shard.rotated(its, direction) for shard, its in pairs)

        return state._replace(members=self.devices.map(rotate, (SPLIT,), SPLIT)(state.members))

    def init(self, key: Key, rule_params: Tree = None) -> DiscoveryState:
        """The state before the first meta-step, which initialises the population.

        Args:
            key: Decides every draw of the discovery.
            rule_params: The meta-parameters to start from. By default they are random.
        """
        inputs = self.devices.put((jax.random.key_data(key), rule_params), COPIED)
        return self._compiled_init(*inputs)

    def state_shapes(self) -> DiscoveryState:
        """The shape and the devices of each array of a state, without allocating any."""
        return self._state_shapes

    @functools.cached_property
    def _state_shapes(self) -> DiscoveryState:
        key_data = jax.random.key_data(jax.random.key(0))
        return self.devices.shapes(jax.eval_shape(self._init, key_data, None), _LAYOUT)

    def step_cost(self) -> Cost:
        """The memory and the arithmetic of one meta-step. It compiles, but does not run."""
        return self._compiled_step.cost(self.state_shapes())

    def compile(self) -> jax.stages.Compiled:
        """Compiles the meta-step now, which the first `step` would otherwise do."""
        return self._compiled_step.program(self.state_shapes())

    def step(self, state: DiscoveryState) -> tuple[DiscoveryState, Metrics]:
        """Runs one meta-step, and gives the next state and the step's metrics.

        The input state is donated: copy any array that you want to keep.
        """
        state, report = self._compiled_step(state)
        agents = jax.device_get(report.agents)
        self.raise_if_failed()
        for cohort, reports in zip(self._cohorts, agents, strict=True):
            cohort.check_groups(reports)
        return state, summarize(self._envs, agents, float(report.agreement))

    def raise_if_failed(self) -> None:
        """Raises what a host game raised inside `meta_step`. `step` does so itself."""
        for env in self._envs.values():
            env.raise_if_failed()

    @full_precision
    def meta_step(self, state: DiscoveryState) -> tuple[DiscoveryState, StepReport]:
        """The pure function behind `step`."""
        on_device = functools.partial(meta_step, self._cohorts, self._optimizer)
        return self.devices.map(on_device, (_LAYOUT,), (_LAYOUT, COPIED))(state)

    def _init_on_device(self, key_data: Array, params: Tree) -> DiscoveryState:
        rule_key, run_key = jax.random.split(jax.random.wrap_key_data(key_data))
        params = self._rule.init_params(rule_key) if params is None else params
        members, regrets = zip(*(cohort.blank(params) for cohort in self._cohorts), strict=True)
        return DiscoveryState(
            jnp.int32(0),
            jax.random.key_data(run_key),
            params,
            self._optimizer.init(pack(params)),
            members,
            regrets,
        )


def _divide(size: int, shares: Sequence[int]) -> list[range]:
    """Each environment's places in the population."""
    edges = [size * x // sum(shares) for x in itertools.accumulate(shares, initial=0)]
    if not all(indices := [range(*ends) for ends in itertools.pairwise(edges)]):
        raise InputError(f"with these population.shares, {size} agents leave an environment none")
    return indices
