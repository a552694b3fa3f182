"""Episodes as prefix trees, so that tokens which several share are computed once.

A group is one tree. Its episodes share the prompt, and often their first commands and replies too.
"""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from disco._src.language.attention import BLOCK, Layout, lay_out

ROOT = -1


def padded_size(size: int, least: int = 8, fine_from: float = 2048) -> int:
    """The next of 8, 12, 16, 24, 32 and so on, and later in finer steps. Each is compiled once."""
    power = 1 << (size - 1).bit_length()
    step = max(power // (4 if power <= fine_from else 16), 1)
    return max(-(-size // step) * step, least)


def padded_length(tokens: int) -> int:
    """Of a table of paths. Attention skips its padding, so few sizes will do."""
    return max(1 << (tokens - 1).bit_length(), 4 * BLOCK)


class PrefixTree:
    """Its nodes are numbered as they are added, so a parent comes before its children."""

    def __init__(self) -> None:
        self.tokens: list[int] = []
        self.parents: list[int] = []
        self.positions: list[int] = []
        # By node, [D]: the input of the lowest trained layer. Learning starts from there.
        self.frozen_outputs: dict[int, np.ndarray] = {}
        self._children: dict[tuple[int, int], int] = {}

    def __len__(self) -> int:
        return len(self.tokens)

    def extend(self, node: int, tokens: Iterable[int]) -> int:
        """The node that `tokens` lead to from `node`, which may be ROOT."""
        for token in tokens:
            if (child := self._children.setdefault((node, token), len(self))) == len(self):
                self._add(node, token)
            node = child
        return node

    def _add(self, parent: int, token: int) -> None:
        self.tokens.append(token)
        self.parents.append(parent)
        self.positions.append(0 if parent == ROOT else self.positions[parent] + 1)

    def path(self, node: int) -> list[int]:
        """The nodes from the top down to `node`."""
        nodes = []
        while node != ROOT:
            nodes.append(node)
            node = self.parents[node]
        return nodes[::-1]


class Place(NamedTuple):
    tree: PrefixTree
    node: int


class Forest:
    """Paths through some trees, with one row for each node on any of them."""

    def __init__(self, ends: Iterable[Place] = ()):
        self.rows: dict[tuple[PrefixTree, int], int] = {}
        self._paths: list[list[int]] = []  # Of rows.
        self._starts: list[int] = []  # Where each leaves the earlier paths.
        for end in ends:
            self.add(end)

    @property
    def tokens(self) -> list[int]:
        return [tree.tokens[node] for tree, node in self.rows]

    def size_with(self, end: Place) -> int:
        return len(self.rows) + sum((end.tree, x) not in self.rows for x in end.tree.path(end.node))

    def add(self, end: Place) -> None:
        before, nodes = len(self.rows), end.tree.path(end.node)
        self._paths.append([self.rows.setdefault((end.tree, x), len(self.rows)) for x in nodes])
        self._starts.append(len(nodes) - (len(self.rows) - before))

    def lay_out(self) -> tuple[np.ndarray, Layout]:
        """The rows' tokens [N], and their layout."""
        tokens = np.zeros(padded_size(len(self.rows), 64), np.int32)
        tokens[: len(self.rows)] = self.tokens
        shape = padded_size(len(self._paths)), padded_length(max(map(len, self._paths)))
        return tokens, lay_out(self._paths, self._starts, len(tokens), shape)
