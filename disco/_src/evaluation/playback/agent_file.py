"""Agent files: a trained network in one .npz, with all that is needed to run it again."""

import dataclasses
import functools
import math
import os
from pathlib import Path
from typing import Self

import jax
import numpy as np
import pydantic

from disco._src.core.byte_bounds import ByteBounds, scaled
from disco._src.core.errors import InputError
from disco._src.core.imports import Trust, check_trusted
from disco._src.core.packing import unpacked
from disco._src.core.paths import user_path
from disco._src.core.settings import Count, Size
from disco._src.core.spaces import ActionSpace, Discrete, StoredSpace
from disco._src.core.trees import named_leaves
from disco._src.core.types import Array, Head, Tree
from disco._src.envs.host import Statistics, from_arrays, to_arrays
from disco._src.migrations.agents import OLD_LAYOUT, upgraded_design
from disco._src.networks import units
from disco._src.networks.network import Network, NetworkSettings
from disco._src.storage import archives
from disco._src.storage.files import validated
from disco._src.traces.trace import Origin

FORMAT = "disco.agent"
FORMAT_VERSION = 5
_PARAMS, _STATISTICS = "params/", "statistics/"


class AgentDesign(pydantic.BaseModel, frozen=True):
    """All of an agent but its parameters."""

    network: NetworkSettings
    heads: dict[str, Head]
    num_actions: Size  # The width of its logits.
    observation: list[tuple[Count, ...]]  # The shape of each leaf.
    greedy: bool  # Whether it is meant to take its likeliest action.
    origin: Origin
    training_step: Count
    optimizer: str | None = None  # What trained it. It is only a record, and never imported.
    action_space: StoredSpace = None
    # What scaled the uint8 observations that it knew. A leaf that is not named is as its
    # environment gives it. None means that all were taken for pixels.
    byte_bounds: ByteBounds | None = {}

    @pydantic.model_validator(mode="after")
    def _bounds_fit(self) -> Self:
        sizes = dict(enumerate(map(math.prod, self.observation)))
        for leaf, ends in (self.byte_bounds or {}).items():
            if leaf not in sizes or any(len(end) not in (1, sizes[leaf]) for end in ends):
                raise ValueError("byte_bounds do not fit the observation")
            if not {*ends[0], *ends[1]} <= set(range(256)):
                raise ValueError("byte_bounds must lie between 0 and 255")
        return self

    @property
    def space(self) -> ActionSpace:
        return self.action_space or Discrete(self.num_actions)


@dataclasses.dataclass(frozen=True)
class StoredAgent:
    """A trained policy."""

    design: AgentDesign
    params: Tree
    statistics: Statistics = ()  # Of the wrappers that it saw its observations through.

    @functools.cached_property
    def network(self) -> Network:
        return Network(self.design.network, self.design.heads, self.design.space)

    def initial_memory(self, batch_size: int) -> Tree:
        """The `memory` to start from: arrays [B, ...], or None for a feed-forward agent."""
        return self.network.initial_memory(batch_size)

    def policy(self, observation: Tree, first: Array, memory: Tree) -> tuple[Array, Tree]:
        """Unmasked logits [B, A] and the next memory, for `observation` and `first` [B, ...]."""
        given, needed = leaf_shapes(observation, 1), self.design.observation
        if advice := layout_advice(given, needed):  # A flat network would not notice.
            raise InputError(f"the agent needs observations {needed}, not {given}{advice}")
        if memory is None and self.initial_memory(1) is not None:
            raise InputError(
                "this agent has a memory; start from initial_memory(batch_size), and then pass "
                "what policy returns"
            )
        observation = scaled(observation, self.design.byte_bounds or {})
        return self.network.policy(self.params, observation, first, memory)


def leaf_shapes(observation: Tree, leading: int) -> list[tuple[int, ...]]:
    """For `AgentDesign.observation`, from observations with so many `leading` axes."""
    return [leaf.shape[leading:] for leaf in jax.tree.leaves(observation)]


def layout_advice(given: list[tuple[int, ...]], needed: list[tuple[int, ...]]) -> str:
    """The end of a message, if images differ only in the order of their axes, and otherwise ""."""
    a, b = ([sorted(x) for x in shapes if len(x) == 3] for shapes in (given, needed))
    if a != b or all(x in needed for x in given if len(x) == 3):
        return ""
    return f"; give a Gymnasium environment the option channels_at=first or last, {OLD_LAYOUT}"


def save_agent(path: str | os.PathLike[str], agent: StoredAgent) -> None:
    arrays = {_PARAMS + name: x for name, x in named_leaves(unpacked(agent.params)).items()}
    arrays |= to_arrays(agent.statistics, _STATISTICS)
    archives.write(Path(path), FORMAT, FORMAT_VERSION, agent.design.model_dump(), arrays)


def load_agent(source: str | os.PathLike[str], allow_import: Trust = False) -> StoredAgent:
    """Loads an agent that `evaluate` or `train_offline` saved.

    Args:
        source: The agent file.
        allow_import: Import the network that the file names: any, or these import paths.

    Returns:
        The agent, with `params`, `policy` and `initial_memory`.
    """
    path = user_path(source)
    if not path.is_file():
        fault = "is a directory" if path.is_dir() else "does not exist"
        raise InputError(f"the agent file {path} {fault}")
    version, metadata, arrays = archives.read_versioned(path, FORMAT, FORMAT_VERSION)
    design = upgraded_design(validated(AgentDesign, metadata, path), version, arrays.keys())
    statistics = from_arrays(arrays, _STATISTICS)
    if any(x.dtype.kind not in "biuf" or np.isnan(x).any() for x in jax.tree.leaves(statistics)):
        raise InputError(f"cannot use the agent file {path}: its statistics are not numbers")
    arrays = {name: x for name, x in arrays.items() if not name.startswith(_STATISTICS)}
    blank = StoredAgent(design, None)
    example = [jax.ShapeDtypeStruct((1, *shape), np.float32) for shape in design.observation]
    weights = {name.removeprefix(_PARAMS): array for name, array in arrays.items()}
    try:
        if (module := design.network.module) is None:
            shapes = jax.eval_shape(blank.network.init, jax.random.key(0), example).shapes()
            if any(name.startswith(f"{units.LAYER}/") for name in weights):
                shapes |= jax.eval_shape(units.fresh, example)
        else:  # It may read an observation by its keys, which are not stored. Haiku checks it.
            check_trusted([module], allow_import)
            shapes = {}
            for name, array in weights.items():
                layer, _, part = name.rpartition("/")
                shapes.setdefault(layer, {})[part] = array
        return StoredAgent(design, archives.fit_params(shapes, weights, "network"), statistics)
    except (ValueError, TypeError, ZeroDivisionError) as error:
        raise InputError(f"cannot use the agent file {path}: {error}") from error
