"""The meta-step: one jitted function from a rule and its population to a better rule."""

import itertools
from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from disco import trees
from disco.agent import Agent, AgentSettings
from disco.compilation import Compiled
from disco.envs.base import Environment
from disco.errors import InputError
from disco.meta.metrics import Metrics, summarize
from disco.meta.optimizer import agreement, mean_over_agents, rule_optimizer
from disco.meta.population import Group, Member, Report
from disco.meta.settings import DiscoverySettings
from disco.rules.base import Rule
from disco.types import Array, Key, Tree


class DiscoveryState(NamedTuple):
    step: Array  # [] int: meta-steps taken.
    key: Key  # Never changes: each draw folds in the step and the agent's index.
    rule_params: Tree
    optimizer_state: Tree
    members: tuple[Member, ...]  # [N, ...] for each environment.


class StepReport(NamedTuple):
    agents: tuple[Report, ...]  # [N] for each environment.
    agreement: Array  # []


class Discovery:
    """Improves a rule by meta-gradients, over a population of agents in the named `envs`."""

    def __init__(
        self,
        rule: Rule,
        envs: Mapping[str, Environment],
        agent: AgentSettings,
        settings: DiscoverySettings,
    ):
        size = settings.population.size
        if not 1 <= len(envs) <= size:
            raise InputError(
                f"a population of {size} needs 1 to {size} environments, and there are {len(envs)}"
            )
        if not jax.tree.leaves(jax.eval_shape(rule.init_params, jax.random.key(0))):
            raise InputError(f"the rule {type(rule).__name__} has no parameters to discover")
        self._rule, self._envs = rule, dict(envs)
        edges = [size * i // len(envs) for i in range(len(envs) + 1)]
        self._groups = [
            Group(Agent(env, rule, agent), range(*span), settings)
            for env, span in zip(envs.values(), itertools.pairwise(edges), strict=True)
        ]
        self._optimizer = rule_optimizer(settings.meta_optimizer, settings.meta_steps)
        self._compiled_init = Compiled(self._init, "the rule and its population")
        self._compiled_step = Compiled(self.meta_step, "one meta-step", donate=(0,))

    def init(self, key: Key) -> DiscoveryState:
        """A rule with random weights, and a population that its first step will bear."""
        return self._compiled_init(key)

    def compile(self, state: DiscoveryState) -> jax.stages.Compiled:
        """Compiles the meta-step now, which the first `step` would otherwise do."""
        return self._compiled_step.program(state)

    def step(self, state: DiscoveryState) -> tuple[DiscoveryState, Metrics]:
        """Runs the compiled meta-step. It reuses the memory of `state`, so drop that."""
        state, report = self._compiled_step(state)
        report = jax.device_get(report)
        return state, summarize(self._envs, report.agents, float(report.agreement))

    def meta_step(self, state: DiscoveryState) -> tuple[DiscoveryState, StepReport]:
        """The pure function behind `step`."""
        key = jax.random.fold_in(state.key, state.step)
        members, gradients, reports = zip(
            *(
                group.step(state.rule_params, members, key)
                for group, members in zip(self._groups, state.members, strict=True)
            ),
            strict=True,
        )
        raw, normalized = jax.tree.map(lambda *groups: jnp.concatenate(groups), *gradients)
        finite = jnp.concatenate([report.finite for report in reports])

        change, optimizer_state = self._optimizer.update(
            mean_over_agents(normalized, finite), state.optimizer_state
        )
        rule_params, optimizer_state = trees.where(
            finite.any(),  # Otherwise momentum alone would move the rule.
            (optax.apply_updates(state.rule_params, change), optimizer_state),
            (state.rule_params, state.optimizer_state),
        )
        state = DiscoveryState(state.step + 1, state.key, rule_params, optimizer_state, members)
        return state, StepReport(reports, agreement(raw, finite))

    def _init(self, key: Key) -> DiscoveryState:
        rule_key, run_key = jax.random.split(key)
        params = self._rule.init_params(rule_key)
        members = tuple(group.unborn(params) for group in self._groups)
        return DiscoveryState(jnp.int32(0), run_key, params, self._optimizer.init(params), members)
