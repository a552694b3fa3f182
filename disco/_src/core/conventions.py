"""Converts rollouts to and from the layouts of other libraries. See docs/rollouts.md.

These run on the host, in NumPy, and refuse what a layout cannot express.
"""

import dataclasses
from typing import Literal, TypeAlias, get_args

import jax
import numpy as np
from jax.typing import ArrayLike

from disco._src.core.errors import InputError, check_known
from disco._src.core.spaces import VectorSpace, box_of
from disco._src.core.types import Rollout, Tree

RewardTiming: TypeAlias = Literal["after_action", "with_observation"]
FinalObservation: TypeAlias = Literal["dropped", "kept"]


@dataclasses.dataclass(frozen=True)
class Convention:
    """How a library lays out its steps.

    reward: "after_action" puts a reward and its flags in the row of the action that earned
        them. "with_observation" puts them one row later, as dm_env does.
    final_observation: "dropped" goes straight on to the next episode. "kept" gives each
        episode's last observation a row of its own, with a dummy action.
    """

    reward: RewardTiming
    final_observation: FinalObservation

    def __post_init__(self) -> None:
        for name, choices in (("reward", RewardTiming), ("final_observation", FinalObservation)):
            check_known(f"{name} convention", [getattr(self, name)], get_args(choices))


@dataclasses.dataclass(frozen=True)
class LoggedSteps:
    """T actions of B trajectories, in some convention.

    R is T where the reward comes after the action, and T+1 where it comes with the observation.
    """

    observation: Tree  # [T+1, B, ...]
    action: ArrayLike  # [T, B], or [T, B, D] with an `action_space`.
    reward: ArrayLike  # [R, B]
    terminated: ArrayLike  # [R, B] bool
    truncated: ArrayLike  # [R, B] bool
    behaviour_logits: ArrayLike  # [T, B, A]
    # No convention's rows say what came before them, so these two do.
    starts_episode: ArrayLike  # [B] bool: `observation[0]` opens an episode.
    starts_with_dummy: ArrayLike = False  # [B] bool: it is a kept final observation.
    action_mask: ArrayLike | None = None  # [T+1, B, A] bool
    action_space: VectorSpace | None = None  # None for discrete actions.


def from_convention(steps: LoggedSteps, convention: Convention) -> Rollout:
    """Converts another library's steps to a rollout.

    Args:
        steps: T actions of B trajectories.
        convention: Their layout. Its dummy steps become padding steps.

    Returns:
        A rollout [T, B] of NumPy arrays.
    """
    action, logits = np.asarray(steps.action), np.asarray(steps.behaviour_logits)
    space, batch = steps.action_space, action.shape[1:2]
    _check_shapes(steps, convention)
    reward = np.asarray(steps.reward)
    terminated = np.asarray(steps.terminated, bool)
    truncated = np.asarray(steps.truncated, bool) & ~terminated
    starts_episode = np.broadcast_to(np.asarray(steps.starts_episode, bool), batch)
    after_end = np.broadcast_to(np.asarray(steps.starts_with_dummy, bool), batch)
    kept = convention.final_observation == "kept"

    if convention.reward == "with_observation":
        # Row 0 tells of a step before these, and matters only if that step ended an episode.
        after_end = after_end | (kept & (terminated[0] | truncated[0]))
        reward, terminated, truncated = reward[1:], terminated[1:], truncated[1:]
    ended = terminated | truncated
    if kept:
        valid = ~np.concatenate([after_end[None], ended])[:-1]
        _refuse(ended & ~valid, "a dummy step ends an episode; are final observations dropped?")
        _refuse((after_end & starts_episode)[None], "a final observation cannot open an episode")
    else:
        valid = np.ones_like(ended)
        _refuse(after_end[None], "there are no dummy steps where final observations are dropped")
        _refuse(truncated, "a truncation needs its final observation, and that was dropped")

    blank = np.zeros((), np.int32) if space is None else space.blank
    action = np.where(valid if space is None else valid[..., None], action, blank)
    if box := box_of(space):  # Libraries log the draw, and give the environment its clipped form.
        choices, values = np.split(action, [-len(box.low)], axis=-1)
        action = np.concatenate([choices, np.clip(values, box.low, box.high)], axis=-1)
    fields: dict[str, Tree] = {
        "observation": steps.observation,
        "first": np.concatenate([starts_episode[None], ~valid if kept else ended]),
        "action": action.astype(blank.dtype),
        "reward": np.where(valid, reward, 0).astype(np.result_type(reward, np.float32)),
        "terminated": terminated,
        "truncated": truncated,
        "valid": valid,
        "behaviour_logits": np.where(valid[..., None], logits, 0),
        "action_mask": None if steps.action_mask is None else np.asarray(steps.action_mask, bool),
    }
    return Rollout(**fields, action_space=space)


def to_convention(rollout: Rollout, convention: Convention) -> LoggedSteps:
    """Converts a rollout to another library's layout, without its memory and extras.

    Args:
        rollout: [T, B].
        convention: The layout. Dropping final observations removes the padding steps, so convert
            trajectories that have different numbers of those one at a time.

    Returns:
        The same steps, as NumPy arrays.
    """
    rollout = jax.tree.map(np.asarray, dataclasses.replace(rollout, memory=None, extras=None))
    if convention.final_observation == "dropped":
        _refuse(rollout.truncated, "a truncation cannot drop its final observation")
        rollout = _without_padding(rollout)
    else:
        ended = rollout.terminated | rollout.truncated
        _refuse(ended & rollout.first[1:], "this episode's final observation was never stored")
        _refuse(~rollout.valid & ~rollout.first[1:], "padding has no place beside one dummy step")

    def in_its_row(outcome: ArrayLike) -> np.ndarray:
        delay = int(convention.reward == "with_observation")
        return np.pad(outcome, ((delay, 0), (0, 0)))

    return LoggedSteps(
        rollout.observation,
        rollout.action,
        in_its_row(np.where(rollout.valid, rollout.reward, 0)),
        in_its_row(rollout.terminated),
        in_its_row(rollout.truncated),
        rollout.behaviour_logits,
        starts_episode=rollout.first[0],
        starts_with_dummy=~rollout.valid[:1].all(axis=0),
        action_mask=rollout.action_mask,
        action_space=rollout.action_space,
    )


def _without_padding(rollout: Rollout) -> Rollout:
    valid = np.asarray(rollout.valid)
    if len(counts := np.unique(valid.sum(axis=0))) > 1:
        raise InputError(
            f"without padding steps the trajectories have {counts[0]} to {counts[-1]} steps; "
            "convert them one at a time"
        )
    unopened = (rollout.terminated[-1:] | ~valid[-1:]) & ~rollout.first[-1]
    _refuse(
        np.concatenate([np.zeros_like(valid[:-1]), unopened]),
        "the rollout stops before the next episode's first observation",
    )
    # Real steps in order, then the last observation.
    keep = np.concatenate([valid, np.ones((1, valid.shape[1]), bool)])
    rows = np.argsort(~keep, axis=0, kind="stable")[: counts[0] + 1]  # [T'+1, B]
    columns = np.arange(valid.shape[1])
    return jax.tree.map(lambda x: x[rows if len(x) == len(keep) else rows[:-1], columns], rollout)


def _check_shapes(steps: LoggedSteps, convention: Convention) -> None:
    if (space := steps.action_space) is not None:
        shapes = np.shape(steps.action)[2:], np.shape(steps.behaviour_logits)[2:]
        if shapes != (space.blank.shape, (space.policy_size,)):
            raise InputError(
                f"for {space}, action must have the shape [T, B, {space.blank.size}], and "
                f"behaviour_logits [T, B, {space.policy_size}]"
            )
    elif np.ndim(steps.action) != 2 or np.ndim(steps.behaviour_logits) != 3:
        raise InputError(
            "action must have the shape [T, B], and behaviour_logits [T, B, A]; "
            "actions [T, B, D] need an action_space"
        )
    length, batch = np.shape(steps.action)[:2]
    rewards = length + (convention.reward == "with_observation")
    rows = {"observation": length + 1, "action_mask": length + 1, "behaviour_logits": length}
    rows |= dict.fromkeys(("reward", "terminated", "truncated"), rewards)
    for name, expected in rows.items():
        for leaf in jax.tree.leaves(getattr(steps, name), is_leaf=lambda x: isinstance(x, list)):
            if np.shape(leaf)[:2] != (expected, batch):
                raise InputError(
                    f"{name} has the shape {np.shape(leaf)}, and with {length} actions in this "
                    f"convention it should begin ({expected}, {batch})"
                )
    if box_of(space) is None and np.any(np.mod(steps.action, 1)):
        raise InputError("the actions are continuous, so give their action_space, a disco.Box")


def _refuse(where: ArrayLike, reason: str) -> None:
    """Raises at the first true entry of `where` [T, B]."""
    for step, trajectory in np.argwhere(where)[:1]:
        raise InputError(f"step {step} of trajectory {trajectory}: {reason}")
