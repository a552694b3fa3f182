"""The part of a state that is spread over processes one item at a time, such as a population."""

import dataclasses
from collections.abc import Callable, Sequence

from disco._src.core.types import Tree


@dataclasses.dataclass(frozen=True)
class Rows:
    """So many trees of one shape, on the host. To a pytree this is a leaf.

    A checkpoint holds each in a file of its own, so its size does not depend on the devices.
    """

    like: Tree  # The shapes of one.
    count: int
    numbers: Sequence[int]  # Of those that this process has, or is to restore.
    get: Callable[[int], Tree]  # To be saved, a tree may leave parts out. They come back as zeros.
