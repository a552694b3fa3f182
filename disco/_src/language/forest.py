"""Episodes as prefix trees, so that tokens which several share are computed once.

A group is one tree. Its episodes share the prompt, and often their first commands and replies too.
"""

from collections.abc import Iterable, Sequence

import numpy as np

from disco._src.language.llama import Layout

ROOT = -1


def padded_size(size: int, least: int = 8) -> int:
    """The next of 8, 12, 16, 24, 32 and so on. Each size is compiled once."""
    power = max(1 << (size - 1).bit_length(), least)
    return power * 3 // 4 if least < power and size <= power * 3 // 4 else power


class PrefixTree:
    """Its nodes are numbered as they are added, so a parent comes before its children."""

    def __init__(self) -> None:
        self.tokens: list[int] = []
        self.parents: list[int] = []
        self.positions: list[int] = []
        # By node, [D]: the input of the lowest trained layer. Learning starts from there.
        self.frozen_outputs: list[np.ndarray] = []
        self._children: dict[tuple[int, int], int] = {}
        self._ancestors = np.zeros((0, 0), bool)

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
        if (node := len(self)) == len(self._ancestors):
            self._ancestors = np.pad(self._ancestors, (0, max(node, 64)))
        if parent != ROOT:
            self._ancestors[node] = self._ancestors[parent]
        self._ancestors[node, node] = True
        self.tokens.append(token)
        self.parents.append(parent)
        self.positions.append(0 if parent == ROOT else self.positions[parent] + 1)

    def ancestors(self, start: int) -> np.ndarray:
        """[nodes - start, nodes] bool: for each node from `start` on, itself and those above it."""
        return self._ancestors[start : len(self), : len(self)]


def lay_out(
    trees: Sequence[PrefixTree], starts: Sequence[int], queries: int, nodes: int
) -> tuple[np.ndarray, Layout]:
    """The tokens [N] of each tree's nodes from its start on, tree by tree, and their layout."""
    size = padded_size(sum(map(len, trees)) - sum(starts))
    tokens, position, number, node, query = np.zeros((5, size), np.int32)
    rows = np.zeros((len(trees), queries), np.int32)
    visible, done = np.zeros((len(trees), queries, nodes), bool), 0
    for index, (tree, start) in enumerate(zip(trees, starts, strict=True)):
        places = np.arange(count := len(tree) - start)
        its, done = done + places, done + count
        tokens[its], position[its] = tree.tokens[start:], tree.positions[start:]
        number[its], node[its], query[its], rows[index, :count] = index, start + places, places, its
        visible[index, :count, : len(tree)] = tree.ancestors(start)
    number[done:] = len(trees)
    return tokens, Layout(position, number, node, query, rows, visible)  # type: ignore[arg-type]
