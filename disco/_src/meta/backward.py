"""The backward pass through one recorded update, derived from `Learner.update` itself.

It is reverse mode over that function, with two savings that hold whatever the function does.
The values on the update's tape are not computed again. And no sensitivity is computed to a part of
the agent that the rule has not yet touched, as its parameters in a meta-step's first update.
"""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp

from disco._src.agents.agent import Updates
from disco._src.agents.learner import Learner, LearnerState
from disco._src.agents.tape import Tape
from disco._src.core import trees
from disco._src.core.types import Array, Tree
from disco._src.maths.derivatives import mixed_mode_grad
from disco._src.maths.staging import Stage, Staged
from disco._src.meta.settings import Mode

Sensitivity = list[Array]  # The meta-loss's gradient by each float leaf of a LearnerState.


class Pulled(NamedTuple):
    before: Sensitivity
    rule_gradient: Tree  # This update's part of the meta-gradient.
    penalty: Array  # []: this update's part of the meta-loss.


def floats(state: LearnerState) -> list[Array]:
    """The leaves of `state` that have a sensitivity."""
    return trees.split_floats(state)[0]


def pull_back(
    learner: Learner,
    rule_params: Tree,
    update: Updates,
    after: Sensitivity,
    penalty_weight: float,
    position: Array,
    num_updates: int,
    mode: Mode,
) -> Pulled:
    """Carries the sensitivity `after` one update to before it.

    `position` [] int counts the earlier ones of this meta-step's `num_updates`. The sensitivity to
    what the meta-parameters have not yet touched is left at zero, since nothing reads it.
    """
    before, join = trees.split_floats(update.learner)
    grad = mixed_mode_grad if mode == "forward_over_reverse" else jax.grad

    def redo(before: Sensitivity, rule_params: Tree) -> tuple[Sensitivity, Array]:
        tape = Tape(None if mode == "reverse_over_reverse" else update.record)
        inputs = update.batch, update.rate_share, update.order
        done = learner.update(rule_params, join(before), *inputs, tape=tape, grad=grad)
        return floats(done.state), penalty_weight * done.penalty

    def backward(after: Sensitivity) -> Pulled:
        (_, penalty), pull = jax.vjp(redo, before, rule_params)
        sensitivity, rule_gradient = pull((after, jnp.ones_like(penalty)))
        return Pulled(sensitivity, rule_gradient, penalty)

    with jax.named_scope("update_backward"):
        staged = Staged(backward, after)
        stages = _stages(staged.inputs_of_outputs(), len(after), position, num_updates)
        # Only the objective and these stages write a sensitivity. The compiler drops the others.
        num_params = len(trees.split_floats(update.learner.params)[0])
        written = {*range(num_params), *(place for _, places in stages for place in places)}
        after = [x if place in written else jnp.zeros_like(x) for place, x in enumerate(after)]
        pulled = staged.run(stages, after)
    if update.applied is None:
        return pulled
    skipped = Pulled(after, trees.zeros(rule_params), jnp.zeros(()))
    return trees.where(update.applied, pulled, skipped)


def _stages(
    reads: Sequence[set[int]], num_leaves: int, position: Array, num_updates: int
) -> list[Stage]:
    """First the meta-gradient. Then the sensitivities to the leaves that the rule can have touched
    after one update, after two, and so on.

    Output i of the backward pass `reads` the sensitivity to leaf j if leaf j depends on input i.
    """
    latest = list(range(num_leaves, len(reads)))
    stages: list[Stage] = [(True, latest)]
    for updates in range(1, num_updates):
        touched = set(itertools.chain.from_iterable(places for _, places in stages))
        latest = sorted(set[int]().union(*(reads[place] for place in latest)) - touched)
        if not latest:
            break
        stages.append((position >= updates, latest))
    return stages
