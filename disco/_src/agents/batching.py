"""When a CPU gains from training several agents under `vmap`.

A small agent's time goes to the number of operations, which a batch shares. Several larger agents
no longer fit in a core's cache, and take up to a quarter longer than they do in a loop.
"""

import math

import jax
from jax.extend import core

from disco._src.agents.agent import Agent
from disco._src.agents.settings import steps_at_once
from disco._src.envs.base import Environment

_MOST_PARAMETERS, _MOST_ROWS = 2**14, 2**11  # Rows are the steps of a rollout or of an update.
_BATCH, _BATCHED_COST = 4, 0.85  # A lifetime's in such a batch, over its cost alone.
# A batch may round differently, so a smaller run does not let the cores decide.
_FEWEST_LIFETIMES = 16
# A batch's checkpoint is of no use where other cores choose no batch, so it may hold only seconds.
_MOST_STEPS = 250_000


def is_small(agent: Agent) -> bool:
    """Convolutions and costly resets batch poorly, and so may a torso of the user's own."""
    env, settings, key = agent.env, agent.settings, jax.random.key(0)
    if not isinstance(env, Environment) or env.costly_reset or settings.network.module:
        return False
    task = jax.eval_shape(env.sample_task, key)
    state = jax.eval_shape(agent.init, task, key)
    params, rows = state.learner.params, steps_at_once(settings)
    is_dense = all(weights.ndim <= 2 for weights in params.leaves)
    if not is_dense or params.vector.size > _MOST_PARAMETERS or rows > _MOST_ROWS:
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


def small_batch(lifetimes: int, steps: int, cores: int) -> int:
    """How many small agents a core should train at once: one, if a batch would leave it idle."""
    batched = math.ceil(lifetimes / (_BATCH * cores)) * _BATCH * _BATCHED_COST
    is_allowed = lifetimes >= _FEWEST_LIFETIMES and steps <= _MOST_STEPS
    return _BATCH if is_allowed and batched < math.ceil(lifetimes / cores) else 1
