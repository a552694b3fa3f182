"""Causal attention along the paths of prefix trees, in memory that is linear in their tokens.

Keys are read in blocks, with a running softmax (Rabe and Staats 2021; Dao et al. 2022). N is the
number of rows, P of paths, and C the longest path. A segment is up to Q rows of one path, and there
are S of them. H heads of width d hold keys, and R queries of a segment share each.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.ad_checkpoint import checkpoint_name

from disco._src.core.types import Array, Tree

KEPT = "kept"  # Names what a layer's backward pass does not compute again.
BLOCK = 64  # Keys. It divides C.


class Layout(NamedTuple):
    """Where N rows lie. A token's slot is the place of its key and its value."""

    position: Array  # [N] int: in its path.
    place: Array  # [N] int: among the S * Q of the segments.
    rows: Array  # [S, Q] int: the other way round.
    path: Array  # [S] int
    paths: Array  # [P, C] int: the slots of each path's tokens.


def lay_out(
    paths: Sequence[Sequence[int]], starts: Sequence[int], size: int, shape: tuple[int, int]
) -> Layout:
    """The rows are each path's tokens from its start on. `size` is N, and `shape` is P and C."""
    span = 64 if size >= 128 * shape[0] else 16  # Q. Each path pads its last segment.
    position, place = np.zeros((2, size), np.int32)
    rows = np.zeros((size // span + shape[0], span), np.int32)
    path = np.zeros(len(rows), np.int32)
    table = np.zeros(shape, np.int32)
    row = segment = 0
    for number, (slots, start) in enumerate(zip(paths, starts, strict=True)):
        table[number, : len(slots)] = slots
        own = np.arange(len(slots) - start)
        position[row + own] = start + own
        place[row + own] = segment * span + own
        rows.flat[place[row + own]] = row + own
        path[segment:] = number
        row += len(own)
        segment += -(-len(own) // span)
    return Layout(position, place, rows, path, table)  # type: ignore[arg-type]


def attend(query: Array, memory: Array, layout: Layout) -> Array:
    """[N, heads * d], from `query` [N, heads, d] and the keys and values [slots, H, 2 * d]."""
    segments, size = layout.rows.shape
    shared, width = memory.shape[1], query.shape[2]
    grouped = (query * width**-0.5)[layout.rows].transpose(0, 2, 1, 3)
    position = jnp.tile(layout.position[layout.rows], query.shape[1] // shared)
    queries = grouped.reshape(segments, shared, -1, width)
    attended = _attend(queries, memory, position, layout.path, layout.paths)
    attended = attended.reshape(grouped.shape).transpose(0, 2, 1, 3)
    return attended.reshape(segments * size, -1)[layout.place]


def _block(
    number: Array, query: Array, memory: Array, position: Array, path: Array, paths: Array
) -> tuple[Array, Array, Array, Array]:
    """Its slots [S, BLOCK], keys and values [S, H, BLOCK, d], and scores [S, H, R, BLOCK]."""
    slots = jax.lax.dynamic_slice_in_dim(paths, number * BLOCK, BLOCK, axis=1)[path]
    keys, values = jnp.split(memory[slots].transpose(0, 2, 1, 3), 2, axis=-1)
    visible = number * BLOCK + jnp.arange(BLOCK) <= position[:, None, :, None]
    scores = jnp.where(visible, jnp.einsum("shrd,shkd->shrk", query, keys), -1e30)
    return slots, keys, values, scores


def _forward(query: Array, memory: Array, position: Array, *where: Array) -> Tree:
    """[S, H, R, d], like `query`, and what the backward pass needs. `position` is [S, R]."""

    def add_block(number: Array, running: tuple[Array, Array, Array]) -> Tree:
        largest, total, attended = running
        _, _, values, scores = _block(number, query, memory, position, *where)
        new = jnp.maximum(largest, scores.max(axis=-1, keepdims=True))
        weights = jnp.exp(scores - new)
        decay = jnp.exp(largest - new)
        total = decay * total + weights.sum(axis=-1, keepdims=True)
        return new, total, decay * attended + jnp.einsum("shrk,shkd->shrd", weights, values)

    zeros = jnp.zeros_like(query[..., :1])
    start = zeros - 1e30, zeros, jnp.zeros_like(query)
    largest, total, attended = jax.lax.fori_loop(0, position.max() // BLOCK + 1, add_block, start)
    attended = checkpoint_name(attended / total, KEPT)
    log_total = checkpoint_name(largest + jnp.log(total), KEPT)
    return attended, (attended, log_total, query, memory, position, *where)


def _backward(kept: Tree, by_attended: Array) -> Tree:
    """It computes each block's weights again."""
    attended, log_total, query, memory, position, *where = kept
    mean = jnp.sum(by_attended * attended, axis=-1, keepdims=True)

    def add_block(number: Array, gradients: tuple[Array, Array]) -> Tree:
        by_query, by_memory = gradients
        slots, keys, values, scores = _block(number, query, memory, position, *where)
        weights = jnp.exp(scores - log_total)
        by_scores = weights * (jnp.einsum("shrd,shkd->shrk", by_attended, values) - mean)
        by_keys = jnp.einsum("shrk,shrd->skhd", by_scores, query)
        by_values = jnp.einsum("shrk,shrd->skhd", weights, by_attended)
        by_query += jnp.einsum("shrk,shkd->shrd", by_scores, keys)
        return by_query, by_memory.at[slots].add(jnp.concatenate([by_keys, by_values], axis=-1))

    start = jnp.zeros_like(query), jnp.zeros_like(memory)
    return *jax.lax.fori_loop(0, position.max() // BLOCK + 1, add_block, start), None, None, None


@jax.custom_vjp
def _attend(query: Array, memory: Array, position: Array, path: Array, paths: Array) -> Array:
    return _forward(query, memory, position, path, paths)[0]


_attend.defvjp(_forward, _backward)
