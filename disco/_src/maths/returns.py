"""Returns over a rollout.

A termination stops the bootstrap and the trace. A truncation stops only the trace: the next
observation is the episode's final one, so its value is the right thing to bootstrap from.
"""

import jax
import jax.numpy as jnp
import rlax

from disco._src.core.types import Array, Rollout
from disco._src.maths import categorical
from disco._src.maths.distributions import Distribution, behaviour_log_prob
from disco._src.runtime import cpu


def _discounts(rollout: Rollout, discount: float) -> Array:
    """[T, B]"""
    return jnp.where(rollout.terminated, 0.0, discount).astype(float)


def _importance_ratio(rollout: Rollout, policy: Distribution) -> Array:
    """[T, B]: π(a_t) / μ(a_t), clipped at 1."""
    return jnp.exp(jnp.minimum(policy.log_prob(rollout.action) - behaviour_log_prob(rollout), 0))


def traced_returns(q: Array, v: Array, reward: Array, discount: Array, trace: Array) -> Array:
    """[T, B]: Gₜ = rₜ + γₜ (vₜ₊₁ + cₜ₊₁ (Gₜ₊₁ − qₜ₊₁)), which ends at r + γ v.

    `v` is of the next observation. It is [T, B], as are `reward` and `discount`. `q` and the
    `trace` c are of the next step, and [T−1, B].
    """
    if cpu.in_use():
        over_batch = jax.vmap(rlax.general_off_policy_returns_from_q_and_v, in_axes=1, out_axes=1)
        return over_batch(q, v, reward, discount, trace)
    # A loop would launch kernels at each step. Here Gₜ = totalₜ + carriedₜ Gₜ₊ₙ, and n doubles.
    q, trace = (jnp.pad(x, ((0, 1), (0, 0))) for x in (q, trace))
    total = reward + discount * (v - trace * q)
    carried = discount * trace
    for n in (2**i for i in range((len(total) - 1).bit_length())):
        total += carried * jnp.pad(total[n:], ((0, n), (0, 0)))
        carried *= jnp.pad(carried[n:], ((0, n), (0, 0)))
    return total


def lambda_returns(rollout: Rollout, v: Array, discount: float, trace_decay: float) -> Array:
    """Computes λ-returns. Less `v[:-1]`, they are GAE's advantages (Schulman et al. 2016).

    A termination stops the bootstrap and the trace, and a truncation only the trace.

    Args:
        rollout: [T, B].
        v: [T+1, B]: the value of each observation.
        discount: γ.
        trace_decay: λ.

    Returns:
        [T, B]: the return from each step.
    """
    lambda_t = trace_decay * rollout.continues.astype(v.dtype)
    discount_t = _discounts(rollout, discount)
    if not cpu.in_use():
        return traced_returns(v[1:-1], v[1:], rollout.reward, discount_t, lambda_t[:-1])
    over_batch = jax.vmap(rlax.lambda_returns, in_axes=1, out_axes=1)
    return over_batch(rollout.reward, discount_t, v[1:], lambda_t)


def retrace(
    rollout: Rollout, policy: Distribution, q: Array, v: Array, discount: float, trace_decay: float
) -> Array:
    """[T, B]: Retrace returns (Munos et al. 2016).

    `policy` is [T, B], `q` [T+1, B, A] and `v` [T+1, B].
    """
    q_t = categorical.at_action(q[:-1], rollout.action)[1:]
    c_t = jnp.where(rollout.continues[:-1], trace_decay * _importance_ratio(rollout, policy)[1:], 0)
    return traced_returns(q_t, v[1:], rollout.reward, _discounts(rollout, discount), c_t)


def vtrace(
    rollout: Rollout, policy: Distribution, v: Array, discount: float, trace_decay: float
) -> tuple[Array, Array]:
    """V-trace (Espeholt et al. 2018), from `policy` [T, B] and `v` [T+1, B].

    Returns the value targets and the policy-gradient advantages, both [T, B].
    """
    lambda_t = trace_decay * rollout.continues.astype(v.dtype)
    discount_t = _discounts(rollout, discount)
    rho = _importance_ratio(rollout, policy)
    over_batch = jax.vmap(rlax.vtrace_td_error_and_advantage, in_axes=1, out_axes=1)
    result = over_batch(v[:-1], v[1:], rollout.reward, discount_t, rho, lambda_t)
    return v[:-1] + result.errors, result.pg_advantage
