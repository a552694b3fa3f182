"""The records that every layer shares.

Shapes use T for steps, B for trajectories and A for actions. Time is the leading axis. Where
actions are not discrete, each has D dimensions, and A is the space's `policy_size`.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any, TypeAlias

import jax
from jax.typing import ArrayLike

from disco._src.core.spaces import VectorSpace

Array: TypeAlias = jax.Array
Key: TypeAlias = jax.Array
Tree: TypeAlias = Any  # A pytree of arrays.
Heads: TypeAlias = Mapping[str, Array]  # A network's outputs by name; "logits" is the policy.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Candidates:
    """K sampled actions at each step, which stand in for a space that cannot be listed."""

    action: Array  # [T+1, B, K, D]: the first is the one that was taken.
    log_proposal: Array  # [T+1, B, K]: the log-probability of drawing each.
    legal: Array | None  # [T+1, B, A] bool: the space's own action mask.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Rollout:
    """T steps of B trajectories. See docs/rollouts.md for a worked table.

    `reward[t]` is what `action[t]` earned from `observation[t]`. After a termination,
    `observation[t + 1]` opens the next episode. After a truncation it is the episode's final
    observation, and step t + 1 is a padding step. A padding step may follow a termination too.
    """

    observation: Tree  # [T+1, B, ...]
    first: Array  # [T+1, B] bool: this observation opens an episode.
    action: Array  # [T, B] int, or [T, B, D] with an `action_space`.
    reward: Array  # [T, B] float
    terminated: Array  # [T, B] bool: the episode ended, and nothing lies beyond.
    truncated: Array  # [T, B] bool: the episode was cut short. Never with `terminated`.
    valid: Array  # [T, B] bool: false on a padding step, which no loss or statistic counts.
    behaviour_logits: Array  # [T, B, A]: the policy that acted.
    action_mask: Array | None = None  # [T+1, B, A] bool: the legal actions.
    memory: Tree = None  # [B, ...]: the recurrent state before it reads `observation[0]`.
    extras: Tree = None  # [B, ...]: anything else that is known of each trajectory.
    # [T, B]: of the action taken. With it `behaviour_logits` may be None, as for a vocabulary.
    behaviour_log_prob: Array | None = None
    # None for discrete actions.
    action_space: VectorSpace | None = dataclasses.field(default=None, metadata={"static": True})
    candidates: Candidates | None = None  # If set, the actions number these.

    @property
    def continues(self) -> Array:
        """[T, B] bool: step t + 1 is a real step of the same episode, so a trace may cross."""
        return self.valid & ~self.terminated & ~self.truncated

    @property
    def network_inputs(self) -> tuple[Tree, Array, Tree, Candidates | None]:
        return self.observation, self.first, self.memory, self.candidates

    @property
    def legal_actions(self) -> Array | None:
        """[T, B, A] bool: the actions that were legal at each step."""
        return None if self.action_mask is None else self.action_mask[:-1]


@dataclasses.dataclass(frozen=True)
class Head:
    """An output that a rule asks of the agent's network, beside the policy's logits."""

    shape: tuple[int, ...] = ()
    per_action: bool = False  # If true, each step has an array [A, *shape].


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Outputs:
    """What each copy of the agent's network makes of a rollout's observations."""

    online: Heads  # [T+1, B, ...]
    target: Heads | None = None  # [T+1, B, ...], if the rule keeps a target network.
    constants: Tree = None  # What `Rule.constants` made of these, if it has been called.
    rate_share: ArrayLike = 1.0  # []: this update's fraction of the initial learning rate.
    _constants_of: tuple[int, ...] = dataclasses.field(default=(), metadata={"static": True})

    def with_constants(self, constants: Tree, rollout: Rollout) -> "Outputs":
        """A copy that holds `constants`, and remembers the objects that they were made from."""
        return dataclasses.replace(self, constants=constants, _constants_of=self._ids(rollout))

    def constants_are_stale(self, rollout: Rollout) -> bool:
        """Whether a wrapping rule has since swapped those objects, as to add a reward."""
        return self._constants_of not in ((), self._ids(rollout))

    def _ids(self, rollout: Rollout) -> tuple[int, ...]:
        return id(rollout), id(self.online), id(self.target)
