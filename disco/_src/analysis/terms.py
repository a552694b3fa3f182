"""How much of a policy's update is a sum of familiar ones."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import pydantic

from disco._src.core.types import Array, Outputs, Rollout
from disco._src.maths import returns
from disco._src.maths.distributions import Distribution, logits_at_steps, policy_at_steps, policy_of
from disco._src.maths.statistics import standardize
from disco._src.rules.optional import Advantages

_DISCOUNT = 0.99  # Of the returns that stand in for a rule that has no advantages.


class Explanation(pydantic.BaseModel):
    """Fractions are of the update's sum of squares."""

    explained: float | None  # By all terms together. None if the policy is not updated at all.
    coefficients: dict[str, float]
    explained_alone: dict[str, float]


def familiar_updates(
    batch: Rollout, outputs: Outputs, advantages: Advantages | None
) -> dict[str, Array]:
    """[T, B, A] each: gradients by the logits. A term whose input the rule lacks is left out."""

    if advantages is None:
        to_go = returns.lambda_returns(batch, jnp.zeros(batch.first.shape), _DISCOUNT, 1.0)
        advantages = Advantages(standardize(to_go, batch.valid))

    def raising(gain: Callable[[Distribution], Array]) -> Array:
        def total(logits: Array) -> Array:
            return gain(policy_of({"logits": logits}, batch)).sum()

        return jax.grad(total)(outputs.online["logits"][:-1])

    taken, per_action = advantages
    terms = {
        "policy_gradient": raising(lambda policy: taken * policy.log_prob(batch.action)),
        "entropy": raising(lambda policy: policy.entropy()),
    }
    if per_action is not None:
        pi = jax.nn.softmax(logits_at_steps(outputs.online, batch))
        terms["q_values"] = pi * (per_action - jnp.sum(pi * per_action, axis=-1, keepdims=True))
    if outputs.target is not None:
        target = policy_at_steps(outputs.target, batch)
        terms["target_pull"] = raising(lambda policy: -target.kl(policy))
    return terms


def explain(update: np.ndarray, terms: dict[str, np.ndarray], valid: np.ndarray) -> Explanation:
    """Least squares of `update` on `terms`, all [T, B, A], over the `valid` [T, B] steps."""
    y = update[valid].ravel().astype(np.float64)
    columns = {name: x[valid].ravel().astype(np.float64) for name, x in terms.items()}
    if not y.any():
        return Explanation(explained=None, coefficients={}, explained_alone={})

    def fit(*chosen: np.ndarray) -> tuple[np.ndarray, float]:
        x = np.stack(chosen, axis=-1)
        coefficients = np.linalg.lstsq(x, y)[0]
        return coefficients, 1 - np.sum((y - x @ coefficients) ** 2) / np.sum(y**2)

    coefficients, explained = fit(*columns.values())
    return Explanation(
        explained=explained,
        coefficients=dict(zip(columns, coefficients, strict=True)),
        explained_alone={name: fit(x)[1] for name, x in columns.items()},
    )
