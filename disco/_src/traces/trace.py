"""One episode with all that is known of it, and the ways between episodes and rollouts."""

import dataclasses
import hashlib
import json
from collections.abc import Iterator, Sequence
from typing import Any, Self

import jax
import numpy as np

from disco._src.core.conversation import Conversation
from disco._src.core.spaces import ActionSpace, Discrete
from disco._src.core.types import Rollout, Tree

# The fields of a Rollout that have a row for each observation, and for each step.
OBSERVATION_FIELDS = ("observation", "first", "action_mask")
STEP_FIELDS = ("action", "reward", "terminated", "truncated", "valid", "behaviour_logits")


@dataclasses.dataclass(frozen=True)
class Origin:
    """What made some traces: one agent over its lifetime, or one imported file."""

    name: str  # For people.
    env: str | None = None
    seed: int = 0
    task_number: int = 0  # Among that seed's evaluation tasks.
    task_digest: str = ""  # Tells tasks apart, where the environment has several.
    digest: str = ""  # Of the settings, or the file's content.
    knows_policy: bool = True  # If false, the behaviour logits are zeros that mean nothing.
    shared_starts: bool = True  # Whether a group's episodes open in the same state.

    def identified_by(self, *settings: Any) -> Self:
        """A copy whose digest is that of its name and of `settings`, which may be any JSON."""
        text = json.dumps([self.name, settings], sort_keys=True)
        return dataclasses.replace(self, digest=hashlib.sha256(text.encode()).hexdigest()[:8])


@dataclasses.dataclass(frozen=True)
class Trace:
    origin: Origin
    group: str  # Traces with the same origin, training step and group belong together.
    training_step: int = 0  # Environment steps that the agent had learned from.
    task: str = ""
    reward: float | None = None  # The return, raw.
    rollout: Rollout | None = None  # [L, 1] NumPy arrays, without padding steps.
    conversation: Conversation | None = None
    # A digest of what the episode opened in, beyond its prompt: an environment's state, or a
    # directory's files. Empty if it is not known.
    start: str = ""
    family: str = ""  # The kind of task, where a run has several.


def episodes_of(rollout: Rollout) -> Iterator[tuple[int, Rollout]]:
    """Each episode of a rollout, or what the rollout holds of it, with its trajectory's number."""
    rollout = jax.tree.map(np.asarray, dataclasses.replace(rollout, memory=None, extras=None))
    valid, continues = np.asarray(rollout.valid), np.asarray(rollout.continues)
    opens = valid & np.concatenate([np.ones_like(valid[:1]), ~continues[:-1]])
    closes = valid & np.concatenate([~(continues[:-1] & valid[1:]), np.ones_like(valid[:1])])
    for (column, start), (_, last) in zip(np.argwhere(opens.T), np.argwhere(closes.T), strict=True):
        yield int(column), part(rollout, start, last + 1, slice(column, column + 1))


def part(
    rollout: Rollout,
    start: int,
    stop: int,
    columns: slice = slice(None),
    observations_ahead: int = 0,
) -> Rollout:
    """Steps [start, stop) of some trajectories, as views of the same NumPy arrays."""

    def rows(name: str, span: slice) -> Tree:
        if isinstance(field := getattr(rollout, name), np.ndarray):  # Far faster than a tree map.
            return field[span, columns]
        return jax.tree.map(lambda x: x[span, columns], field)

    observed = slice(start + observations_ahead, stop + observations_ahead + 1)
    fields = {name: rows(name, observed) for name in OBSERVATION_FIELDS}
    fields |= {name: rows(name, slice(start, stop)) for name in STEP_FIELDS}
    return Rollout(**fields, action_space=rollout.action_space)


def padded_batch(episodes: Sequence[Rollout], length: int, width: int) -> Rollout:
    """[length, width], from episodes [L, 1]. Padding steps take up the rest."""

    def padded(extra: int, *arrays: np.ndarray) -> np.ndarray:
        result = np.zeros((length + extra, width, *arrays[0].shape[2:]), arrays[0].dtype)
        for column, array in enumerate(arrays):
            result[: len(array), column] = array[:, 0]
        return result

    def field(name: str) -> Tree:
        extra = int(name in OBSERVATION_FIELDS)
        return jax.tree.map(lambda *x: padded(extra, *x), *(getattr(e, name) for e in episodes))

    fields = {name: field(name) for name in OBSERVATION_FIELDS + STEP_FIELDS}
    return Rollout(**fields, action_space=episodes[0].action_space)


def space_of(rollout: Rollout) -> ActionSpace:
    return rollout.action_space or Discrete(rollout.behaviour_logits.shape[-1])


def layout(rollout: Rollout | None) -> Tree:
    """What episodes must share to lie in the same arrays."""
    if rollout is None:
        return None
    leaves = jax.tree.leaves((rollout.observation, rollout.action_mask, rollout.behaviour_logits))
    return rollout.action_space, *((leaf.shape[2:], leaf.dtype) for leaf in leaves)


def traces_of(rollout: Rollout, origin: Origin, group_size: int = 8) -> Iterator[Trace]:
    """The episodes of any rollout. Each `group_size` in a row are called a group."""
    for number, (_, episode) in enumerate(episodes_of(rollout)):
        reward = float(episode.reward.sum())
        yield Trace(origin, str(number // group_size), reward=reward, rollout=episode)
