"""Older agent files. An agent must play the game that it learned on, and see it as it did."""

import dataclasses
from collections.abc import Collection
from typing import Any

from disco._src.migrations.environments import game_of_0_2
from disco._src.migrations.spaces import upgraded_space
from disco._src.networks import images

AUTO_IN_0_1 = "conv_or_resnet"  # What stored agents and runs of 0.1.0 mean by "auto".
# Ends the advice on an image whose axes are in another order than the agent's.
OLD_LAYOUT = "or for an agent saved by disco 0.1.0, NAME:channels_at=legacy"


def upgraded_design(design: Any, version: int, arrays: Collection[str]) -> Any:
    """Today's `AgentDesign` for that of a file of this `version`, which has the named `arrays`."""
    if version >= 4:
        return design
    name = design.origin.env
    changes = {
        "origin": dataclasses.replace(design.origin, env=name and game_of_0_2(name)),
        "action_space": upgraded_space(design.action_space, version),
        "byte_bounds": None,  # Every uint8 was taken for a pixel.
    }
    if _lacks_patches(design, arrays):
        changes["network"] = design.network.updated({"image_encoder": AUTO_IN_0_1})
    return design.model_copy(update=changes)


def _lacks_patches(design: Any, arrays: Collection[str]) -> bool:
    """Whether today's "auto" would have patches, which version 1 had not."""
    if design.network.module or design.network.image_encoder != "auto":
        return False
    has_patches = any(images.PATCH_LAYER in name for name in arrays)
    return not has_patches and any(map(images.is_large, design.observation))
