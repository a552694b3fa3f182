"""A table of the observations that recur exactly, which advises the policy in two ways.

A network's values blur over a long way, and a table's do not. So it can show the way to actions
that are not yet tried, as R-max does (Brafman and Tennenholtz 2002). Where outcomes are certain it
can also tell which action pays most by the episode's end, as episodic control does (Blundell et
al. 2016). It is silent where observations seldom recur, or are too many to exhaust.
"""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from disco._src.core.types import Array, Rollout
from disco._src.maths.statistics import masked_mean
from disco._src.rules.controller import rows

MAX_ACTIONS = 16  # With more, there is too much to try.
_MOST_KNOWN = 2500  # Observations at which the advice has fallen to 1 / e.
# The frontier's advice has fallen as far after so many updates with no new action, and one more for
# each observation, since a large table is slow to learn where all is tried.
_PATIENCE = 100
_RATE = 0.5  # Of an entry toward its target.
_DECAY = 0.98  # Of the moving averages.
# Each is a promise and a value.
_DISCOUNTS = np.array([0.96, 0.9998])
_UNTRIED, _ILLEGAL = np.array([1, -np.inf]), np.array([0, -np.inf])
_MOST_CIRCLING = 0.03  # Of the steps, at which the exact advice has fallen to 1 / e.
_FAINT = 0.02  # A smaller promise is not worth following.
_CLEAR_PROMISE = 0.06  # A clear gap between two promises, as a fraction of the larger.
# A clear gap between two values, in the root mean squares of values and of their errors.
_CLEAR_VALUE, _CLEAR_ERRORS = 0.03, 5.0


class Advice(NamedTuple):
    """[T, B, A]: 0 for the best action, and down to -1 for one that is surely worse."""

    frontier: Array
    exact: Array


class _Record(NamedTuple):
    """[]: moving averages over batches."""

    squared_error: Array  # Of the values.
    squared_value: Array
    terminated: Array
    ended: Array
    circling: Array  # Steps that lead to an observation that the episode has had before.


class Table(NamedTuple):
    tags: Array  # [ROWS]
    # [ROWS, MAX_ACTIONS, 2]: each action's promise and value. The promise is the discounted chance
    # of reaching an untried action, so 1 for such an action. The value is -∞ until some way from
    # the action to a termination is known.
    entries: Array
    record: Array  # [5]: as `_Record`.
    idle: Array  # []: updates since an action was tried for the first time.

    @classmethod
    def empty(cls) -> Self:
        entries = jnp.broadcast_to(_UNTRIED, (rows.ROWS, MAX_ACTIONS, 2))
        return cls(rows.no_tags(), entries, jnp.zeros(len(_Record._fields)), jnp.zeros(()))

    def advise(self, rollout: Rollout, num_actions: int, need: Array) -> tuple[Advice, Self]:
        """The advice on a batch, and the table with that batch taken in.

        `need` [] is for exploring, from 0 to 1.
        """
        can_list = rollout.candidates is None and num_actions <= MAX_ACTIONS
        if not (can_list and jax.tree.leaves(rollout.observation)):
            return Advice(jnp.zeros(()), jnp.zeros(())), self
        row, tags = rows.place(self.tags, rollout.observation)
        kept = self.entries.at[row, :num_actions].get(mode="clip")
        worth = jnp.where((row < rows.ROWS)[..., None, None], kept, _UNTRIED)  # [T+1, B, A, 2]
        tried = worth[:-1, ..., 0] < 1
        if rollout.action_mask is not None:
            worth = jnp.where(rollout.action_mask[..., None], worth, _ILLEGAL)

        taken = jax.nn.one_hot(rollout.action, num_actions, dtype=bool)[..., None]
        old = jnp.where(taken, worth[:-1], -jnp.inf).max(axis=-2)  # [T, B, 2]
        target = _targets(rollout, worth, taken)
        are_known = jnp.isfinite(old) & jnp.isfinite(target)
        error = jnp.where(are_known, target - old, 0)
        new = jnp.where(are_known, old + _RATE * error, jnp.maximum(old, target))
        where = jnp.where(rollout.valid, row[:-1], rows.ROWS), rollout.action
        entries = self.entries.at[where].set(new, mode="drop")

        steps = _Record(
            squared_error=error[..., 1] ** 2,
            squared_value=jnp.where(are_known, new, 0)[..., 1] ** 2,
            terminated=rollout.terminated,
            ended=rollout.terminated | rollout.truncated,
            circling=_circling(row, rollout),
        )
        means = masked_mean(jnp.stack(steps), rollout.valid, axis=(1, 2))
        record = means + _DECAY * (self.record - means)
        record = record.at[-1].max(self.record[-1])  # A good policy hides the circles.
        idle = jnp.where(jnp.any(rollout.valid & (old[..., 0] == 1)), 0, self.idle + 1)

        # Replay repeats a step, but only a second visit can try a second action.
        recurs = masked_mean(jnp.sum(tried | taken[..., 0], axis=-1) > 1, rollout.valid)
        known = jnp.sum(tags > 0)
        trust = recurs**2 * jnp.exp(-((known / _MOST_KNOWN) ** 4))
        promise, value = jnp.moveaxis(jnp.where(taken, new[..., None, :], worth[:-1]), -1, 0)
        need *= jnp.exp(-((idle / (_PATIENCE + known)) ** 2))
        advice = _advice(promise, value, _Record(*record), need, trust)
        return advice, type(self)(tags, entries, record, idle)


def _circling(row: Array, rollout: Rollout) -> Array:
    """[T, B] bool, from the rows [T+1, B] of a batch's observations."""
    episode = jnp.cumsum(rollout.first, axis=0)
    are_same = (row[1:, None] == row[:-1]) & (episode[1:, None] == episode[:-1])  # [T, T, B]
    is_earlier = np.tri(len(are_same), dtype=bool)[..., None]
    return (are_same & is_earlier).any(axis=1) & (row[1:] < rows.ROWS) & rollout.continues


def _targets(rollout: Rollout, worth: Array, taken: Array) -> Array:
    """[T, B, 2], from the entries [T+1, B, A, 2] of a batch's observations.

    Each is a reward and the discounted best a step on. There the action `taken` [T, B, A, 1] counts
    with its own target, so one batch carries news along a whole trajectory.
    """
    goes_on = rollout.continues.at[-1].set(False)[..., None]
    is_next = jnp.roll(taken, -1, axis=0) & goes_on[..., None]
    other = jnp.where(is_next, _ILLEGAL, worth[1:]).max(axis=-2)
    other = jnp.where(rollout.terminated[..., None], 0, other)
    reward = rollout.reward[..., None] * np.array([0, 1])

    def back(later: Array, step: tuple[Array, Array, Array]) -> tuple[Array, Array]:
        reward, other, goes_on = step
        now = reward + _DISCOUNTS * jnp.where(goes_on, jnp.maximum(other, later), other)
        return now, now

    return jax.lax.scan(back, other[-1], (reward, other, goes_on), reverse=True)[1]


def _advice(promise: Array, value: Array, record: _Record, need: Array, trust: Array) -> Advice:
    """From `promise` and `value` [T, B, A], and the `trust` [] in the whole table."""
    best = promise.max(axis=-1, keepdims=True)
    is_open = best**2 / (best**2 + _FAINT**2) * need
    frontier = is_open * jnp.tanh((promise - best) / (_CLEAR_PROMISE * best + 1e-12))

    gap = jnp.where(jnp.isinf(value), 0, value - value.max(axis=-1, keepdims=True))
    clear = _CLEAR_VALUE**2 * record.squared_value + _CLEAR_ERRORS**2 * record.squared_error
    # Without terminations values grow and grow, and the action that was backed up last seems best.
    are_sums = (record.terminated / (record.ended + 1e-12)) ** 2
    # Likewise in a circle, which an undiscounted value cannot tell from the way to its reward.
    are_sums *= jnp.exp(-((record.circling / _MOST_CIRCLING) ** 2))
    # While there is more to find, exact values would only keep the agent from paying to look.
    exact = -are_sums * (1 - is_open) ** 2 * gap**2 / (gap**2 + clear + 1e-30)
    return Advice(trust * frontier, trust * exact)
