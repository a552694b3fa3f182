"""Which agents are small enough to gain from a batch under `vmap`, even on a CPU."""

import jax
from jax.extend import core

from disco._src.agents.agent import Agent
from disco._src.agents.settings import steps_at_once
from disco._src.envs.base import Environment
from disco._src.runtime import cpu


def is_small(agent: Agent) -> bool:
    """Convolutions and costly resets batch poorly, and so may a torso of the user's own."""
    env, settings, key = agent.env, agent.settings, jax.random.key(0)
    if not isinstance(env, Environment) or env.costly_reset or settings.network.module:
        return False
    task = jax.eval_shape(env.sample_task, key)
    state = jax.eval_shape(agent.init, task, key)
    params, rows = state.learner.params, steps_at_once(settings)
    is_dense = all(weights.ndim <= 2 for weights in params.leaves)
    if not is_dense or not cpu.fits_cache(params.vector.size, rows):
        return False
    rule_params = jax.eval_shape(agent.learner.rule.init_params, key)
    return not _calls_out(jax.make_jaxpr(agent.step)(rule_params, task, state, key).jaxpr)


def _calls_out(jaxpr: core.Jaxpr) -> bool:
    """Under `vmap` a callback may be refused, or be made where its condition does not hold."""
    return bool(jaxpr.effects) or any(
        equation.primitive.name in ("pure_callback", "ffi_call")
        or any(map(_calls_out, core.jaxprs_in_params(equation.params)))
        for equation in jaxpr.eqns
    )
