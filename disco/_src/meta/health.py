"""Tells when a discovery cannot learn, or is learning nothing, and why."""

from collections.abc import Sequence

import jax
import optax

from disco._src.agents import rollout
from disco._src.agents.agent import Agent
from disco._src.core import trees
from disco._src.core.errors import InputError, warn
from disco._src.core.imports import is_import_path
from disco._src.core.types import Array, Key, Tree
from disco._src.meta.settings import DiscoverySettings, MetaGradientSettings
from disco._src.runs.metrics_log import Metrics
from disco._src.runtime.limits import check_fits

_PATIENCE = 5  # Meta-steps.
_LEAST_BYTES_OF_A_STEP = 16  # Its action, reward, flags and one logit.


def check_learning(rows: Sequence[Metrics], settings: DiscoverySettings, finished: bool) -> None:
    """Checks the metrics so far, after the first few meta-steps and at the end.

    It raises if the rule had nothing to learn from, and warns if it may have had too little.
    """
    if not rows or not (finished or rows[-1]["step"] == _PATIENCE):
        return
    if not (rows := [row for row in rows if "gradient_norm" in row]):
        return
    if all(row["gradient_norm"] is None for row in rows):
        raise InputError(
            f"every agent turned non-finite in each of {len(rows)} meta-steps, so nothing was "
            f"learned; look for NaN or infinite rewards or observations in "
            f"{', '.join(rows[-1]['non_finite_envs'])}, or lower agent.learning_rate"
        )
    evolves = settings.estimator == "evolution"
    known = dict.fromkeys(key for row in rows for key, x in row.items() if x is not None)
    trained_in = [key.partition("/")[2] for key in known if key.startswith("gradient_norm/")]
    endless = [env for env in trained_in if f"episode_return/{env}" not in known]
    if endless and (finished or (evolves and not settings.evolution.rollouts)):
        message = (
            f"no episode of {', '.join(endless)} ended; give the environment a time limit, or "
            "raise population.lifetimes above agent.num_envs times the length of an episode"
        )
        if evolves and endless == trained_in:
            raise InputError(f"evolution has no returns to compare: {message}")
        warn(message)
    if not any(row["gradient_norm"] for row in rows):
        cause = (
            "each antithetic pair scored the same; are there rewards, and is evolution.deviation "
            "large enough?"
            if evolves
            else "do the `trained` meta-parameters reach the loss only through Rule.constants, a "
            "stop_gradient, a step function or a sign-based optimiser, or is agent.learning_rate 0?"
        )
        warn(f"the rule's gradient has been exactly zero in every meta-step: {cause}")


def check_differentiable(agent: Agent, settings: MetaGradientSettings) -> None:
    """Refuses at once what the compiler would take a minute to, or what would learn nothing."""
    inner = agent.settings
    batches = settings.rollouts * inner.updates_per_rollout
    steps = batches * inner.trajectories_per_batch * inner.rollout_length
    check_fits(steps * _LEAST_BYTES_OF_A_STEP, "the batches of one meta-gradient")
    if is_import_path(inner.optimizer) and not agent.learner.rule.shapes_step:
        _refuse_if_flat(agent)


def _refuse_if_flat(agent: Agent) -> None:
    """An optimiser that steps by signs, as Lion does, has a derivative of 0 almost everywhere."""

    def sensitivity(key: Key) -> Array:
        optimizer, observation = agent.learner.optimizer, rollout.observation_shapes(agent.env)
        params = agent.network.init(key, trees.zeros(observation, 1))
        first, second = (optax.tree.random_like(k, params) for k in jax.random.split(key))

        def third_step(gradient: Tree) -> Array:
            state = optimizer.init(params)
            for its in (first, gradient, gradient):
                step, state = optimizer.update(its, state, params)
            return optax.tree.vdot(step, first)

        return optax.tree.norm(jax.grad(third_step)(second))

    if agent.settings.learning_rate and jax.jit(sensitivity)(jax.random.key(0)) == 0:
        raise InputError(
            f"the step of {agent.settings.optimizer} has no derivative by the gradient, so no "
            "meta-gradient reaches the rule through it; choose another agent.optimizer, or "
            "estimator=evolution, which needs none"
        )
