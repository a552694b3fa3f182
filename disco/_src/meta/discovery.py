"""The meta-step: one jitted function from a rule and its population to a better rule."""

import functools
import itertools
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from disco._src.agents.agent import Agent
from disco._src.agents.settings import AgentSettings
from disco._src.core import trees
from disco._src.core.errors import InputError
from disco._src.core.packing import Packed, pack
from disco._src.core.types import Array, Key, Tree
from disco._src.envs.base import AnyEnvironment, action_space_of
from disco._src.meta.curriculum import remember
from disco._src.meta.metrics import Metrics, summarize
from disco._src.meta.optimizer import agreement, mean_over_agents, only_trained, rule_optimizer
from disco._src.meta.placement import place
from disco._src.meta.population import Cohort, Report
from disco._src.meta.settings import DiscoverySettings, lifetimes_by_env
from disco._src.rules.base import Rule
from disco._src.runtime.compilation import Compiled, Cost
from disco._src.runtime.devices import AXIS, COPIED, SPLIT, Devices
from disco._src.runtime.precision import full_precision
from disco._src.runtime.threads import alone_on_cpu


class DiscoveryState(NamedTuple):
    step: Array  # [] int: meta-steps taken.
    key_data: Array  # Never changes: each draw folds in the step and the agent's index.
    rule_params: Tree
    optimizer_state: Tree
    members: Tree  # A Member [N, ...] for each environment, padded to divide among the devices.
    regrets: Tree  # For each environment, its curriculum's tasks or None.


_LAYOUT: Tree = DiscoveryState(COPIED, COPIED, COPIED, COPIED, SPLIT, COPIED)  # type: ignore[arg-type]


class StepReport(NamedTuple):
    agents: tuple[Report, ...]  # [N] for each environment, without the padding.
    gradient: Packed  # The mean of the agents' normalised meta-gradients.
    agreement: Array  # []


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
        cohort = functools.partial(
            Cohort, settings=settings, trained=only_trained(shapes, settings.trained)
        )
        lifetimes = lifetimes_by_env(settings.population, len(envs))
        self._cohorts = list(map(cohort, envs, agents, indices, placements, lifetimes))
        self._optimizer = rule_optimizer(settings.meta_optimizer, settings.meta_steps)
        self._init = mesh.map(self._init_on_device, COPIED, _LAYOUT)
        self._compiled_init = Compiled(self._init, "the rule and its population")
        evolves = settings.estimator == "evolution"
        self._compiled_step = Compiled(self.meta_step, "one meta-step", (0,), lifetimes=evolves)
        self._rotate = jax.jit(self._rotated, static_argnums=1)

    @property
    def num_slots(self) -> int:
        """The agents that are computed: the population, and the padding that fills its batches."""
        return sum(cohort.placement.computed for cohort in self._cohorts)

    def in_order(self, state: DiscoveryState) -> DiscoveryState:
        """For a checkpoint: `state` with each cohort's agents before its padding."""
        return self._rotate(state, -1) if self._is_rotated else state

    def in_place(self, state: DiscoveryState) -> DiscoveryState:
        """The inverse of `in_order`."""
        return self._rotate(state, 1) if self._is_rotated else state

    @property
    def _is_rotated(self) -> bool:
        return any(cohort.placement.first_device for cohort in self._cohorts)

    def _rotated(self, state: DiscoveryState, direction: int) -> DiscoveryState:
        def rotate(members: Tree) -> Tree:
            pairs = zip(self._cohorts, members, strict=True)
            return tuple(cohort.rotated(its, direction) for cohort, its in pairs)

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
        return self.devices.map(self._step_on_device, (_LAYOUT,), (_LAYOUT, COPIED))(state)

    def _step_on_device(self, state: DiscoveryState) -> tuple[DiscoveryState, StepReport]:
        key = jax.random.fold_in(jax.random.wrap_key_data(state.key_data), state.step)
        stepped = [
            cohort.step(state.rule_params, before, known, key)
            for cohort, before, known in zip(
                self._cohorts, state.members, state.regrets, strict=True
            )
        ]
        # A device that gathered one cohort's reports early would wait there for the others.
        own: Tree = jax.lax.optimization_barrier([report for *_, report in stepped])
        reports = list(map(Cohort.gathered, self._cohorts, own))
        regrets = [
            x and its.regret and remember(x, its.regret)
            for x, its in zip(state.regrets, reports, strict=True)
        ]

        fitness, finite = _joined([(report.fitness, report.finite) for report in reports])
        weights = self._cohorts[0].estimator.weights(fitness, finite)
        members, gradients = [], []
        for number, (cohort, (after, direction, report)) in enumerate(
            zip(self._cohorts, stepped, strict=True)
        ):
            local, whole = cohort.local_indices(), slice(cohort.indices.start, cohort.indices.stop)
            raw = jax.vmap(optax.tree.scale)(weights.at[local].get(mode="clip"), direction)
            after, normalized = cohort.normalize(after, raw)
            members.append(after)
            gradients.append((raw, normalized, report.finite & (local < whole.stop)))
            norms = reports[number].gradient_norm * jnp.abs(weights[whole])
            reports[number] = reports[number]._replace(gradient_norm=norms)
        raw, normalized, counted = _joined(gradients)

        with jax.named_scope("meta_optimizer"):
            mean, before = mean_over_agents(normalized, counted), pack(state.rule_params)
            change, optimizer_state = self._optimizer.update(mean, state.optimizer_state)
            after, optimizer_state = trees.where(
                jax.lax.psum(counted.sum(), AXIS) > 0,  # Or momentum alone would move the rule.
                (optax.apply_updates(before, change), optimizer_state),
                (before, state.optimizer_state),
            )
        state = DiscoveryState(
            state.step + 1,
            state.key_data,
            after.unpack(),
            optimizer_state,
            tuple(members),
            tuple(regrets),
        )
        return state, StepReport(tuple(reports), mean, agreement(raw, counted))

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


def _joined(cohorts: Sequence[Tree]) -> Tree:
    return jax.tree.map(lambda *leaves: jnp.concatenate(leaves), *cohorts)
