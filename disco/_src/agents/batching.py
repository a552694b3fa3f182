"""When a CPU gains from training several agents under `vmap`.

A small agent's time goes to the number of operations, which a batch shares. Several larger agents
no longer fit in a core's cache. docs/performance.md has the measurements.
"""

import math

import jax

from disco._src.agents import rollout
from disco._src.agents.agent import Agent
from disco._src.envs.base import Environment

_MOST_PARAMETERS, _MOST_STEPS = 2**14, 2**11  # The steps of a rollout or of an update.
_BATCH, _BATCHED_COST = 4, 0.85  # A lifetime's in such a batch, over its cost alone.
# A batch may round differently. So in a smaller run, a seed's result is always the same.
_FEWEST_LIFETIMES = 16


def is_small(agent: Agent) -> bool:
    """Convolutions and costly resets batch poorly, and so may a torso of the user's own."""
    env, settings = agent.env, agent.settings
    if not isinstance(env, Environment) or env.costly_reset or settings.network.module:
        return False
    observation = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct((1, *x.shape), x.dtype), rollout.observation_shapes(env)
    )
    params = jax.eval_shape(agent.network.init, jax.random.key(0), observation)
    steps = settings.rollout_length * max(settings.num_envs, settings.trajectories_per_batch)
    is_dense = all(weights.ndim <= 2 for weights in params.leaves)
    return is_dense and params.vector.size <= _MOST_PARAMETERS and steps <= _MOST_STEPS


def small_batch(lifetimes: int, cores: int) -> int:
    """How many small agents a core should train at once: one, if a batch would leave it idle."""
    batched = math.ceil(lifetimes / (_BATCH * cores)) * _BATCH * _BATCHED_COST
    pays = lifetimes >= _FEWEST_LIFETIMES and batched < math.ceil(lifetimes / cores)
    return _BATCH if pays else 1
