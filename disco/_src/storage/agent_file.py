"""Agent files: a trained network in one .npz, with all that is needed to run it again."""

import dataclasses
import functools
import os
from pathlib import Path

import jax
import numpy as np
import pydantic

from disco._src.core.errors import InputError
from disco._src.core.imports import Trust, check_trusted
from disco._src.core.packing import unpacked
from disco._src.core.settings import Count, Size
from disco._src.core.spaces import ActionSpace, Discrete, StoredSpace
from disco._src.core.trees import named_leaves
from disco._src.core.types import Array, Head, Tree
from disco._src.networks import images
from disco._src.networks.network import Network, NetworkSettings
from disco._src.storage import archives
from disco._src.storage.files import validated
from disco._src.traces.trace import Origin

FORMAT = "disco.agent"
FORMAT_VERSION = 3  # Written only for actions that are not discrete.
_PARAMS = "params/"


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

    @property
    def space(self) -> ActionSpace:
        return self.action_space or Discrete(self.num_actions)


@dataclasses.dataclass(frozen=True)
class StoredAgent:
    """A trained policy."""

    design: AgentDesign
    params: Tree

    @functools.cached_property
    def network(self) -> Network:
        return Network(self.design.network, self.design.heads, self.design.space)

    def initial_memory(self, batch_size: int) -> Array | None:
        """[B, M], or None for a feed-forward agent."""
        return self.network.initial_memory(batch_size)

    def policy(self, observation: Tree, first: Array, memory: Tree) -> tuple[Array, Tree]:
        """Unmasked logits [B, A] and the next memory, for `observation` and `first` [B, ...]."""
        given, needed = leaf_shapes(observation, 1), self.design.observation
        if advice := layout_advice(given, needed):  # A flat network would not notice.
            raise InputError(f"the agent needs observations {needed}, not {given}{advice}")
        return self.network.policy(self.params, observation, first, memory)


def leaf_shapes(observation: Tree, leading: int) -> list[tuple[int, ...]]:
    """For `AgentDesign.observation`, from observations with so many `leading` axes."""
    return [leaf.shape[leading:] for leaf in jax.tree.leaves(observation)]


def layout_advice(given: list[tuple[int, ...]], needed: list[tuple[int, ...]]) -> str:
    """The end of a message, if images differ only in the order of their axes, and otherwise ""."""
    a, b = ([sorted(x) for x in shapes if len(x) == 3] for shapes in (given, needed))
    if a != b or all(x in needed for x in given if len(x) == 3):
        return ""
    return (
        "; give a Gymnasium environment the option channels_at=first or last, or for an agent "
        "saved by disco 0.1.0, NAME:channels_at=legacy"
    )


def save_agent(path: str | os.PathLike[str], agent: StoredAgent) -> None:
    arrays = {_PARAMS + name: x for name, x in named_leaves(unpacked(agent.params)).items()}
    version = FORMAT_VERSION if agent.design.action_space else 2
    archives.write(Path(path), FORMAT, version, agent.design.model_dump(), arrays)


def load_agent(source: str | os.PathLike[str], allow_import: Trust = False) -> StoredAgent:
    """Loads an agent that `evaluate` or `train_offline` saved.

    Args:
        source: The agent file.
        allow_import: Import the network that the file names: any, or these import paths.

    Returns:
        The agent, with `params`, `policy` and `initial_memory`.
    """
    path = Path(source).expanduser()
    if not path.is_file():
        fault = "is a directory" if path.is_dir() else "does not exist"
        raise InputError(f"the agent file {path} {fault}")
    metadata, arrays = archives.read(path, FORMAT, FORMAT_VERSION)
    design = validated(AgentDesign, metadata, path)
    unpatched = not any(images.PATCH_LAYER in name for name in arrays)  # As in version 1.
    large = any(map(images.is_large, design.observation)) and not design.network.module
    if design.network.image_encoder == "auto" and unpatched and large:
        network = design.network.updated({"image_encoder": images.AUTO_IN_0_1})
        design = design.model_copy(update={"network": network})
    blank = StoredAgent(design, None)
    example = [jax.ShapeDtypeStruct((1, *shape), np.float32) for shape in design.observation]
    weights = {name.removeprefix(_PARAMS): array for name, array in arrays.items()}
    try:
        if (module := design.network.module) is None:
            shapes = jax.eval_shape(blank.network.init, jax.random.key(0), example).shapes()
        else:  # It may read an observation by its keys, which are not stored. Haiku checks it.
            check_trusted([module], allow_import)
            shapes = {}
            for name, array in weights.items():
                layer, _, part = name.rpartition("/")
                shapes.setdefault(layer, {})[part] = array
        return StoredAgent(design, archives.fit_params(shapes, weights, "network"))
    except (ValueError, TypeError, ZeroDivisionError) as error:
        raise InputError(f"cannot use the agent file {path}: {error}") from error
