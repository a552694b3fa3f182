"""Samples a turn of many episodes in one compiled loop, with a cache of keys and values.

Each node of a prefix tree that has been read has a slot in the cache, so a group's prompt is
stored once. Slot 0 takes what padding writes. B is the number of speakers, and C the longest path.
"""

import math
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from disco._src.core.errors import InputError
from disco._src.core.types import Array, Tree
from disco._src.language import llama
from disco._src.language.attention import Layout, lay_out
from disco._src.language.choices import NUM_CHOICES, Choice, choices_of, draw, likeliest_of
from disco._src.language.forest import Place, PrefixTree, padded_length, padded_size
from disco._src.language.llama import Architecture
from disco._src.language.model import LanguageModel, Weights

_READ_ROWS, _READ_PATHS = 192, 24  # Prompts and replies are read in pieces of one shape.
_FEWEST_SLOTS = 1024
_FEWEST_ROWS = 8


class Cache(NamedTuple):
    memory: Array  # [slots * depth, shared heads, 2 * head_dim]: keys and values.
    frozen_outputs: Array  # [slots, D]: of the lower layers.


class _Turn(NamedTuple):
    cache: Cache
    used: Array  # [] int: slots.
    token: Array  # [B] int: the one to read next.
    position: Array  # [B] int: of that token.
    going: Array  # [B] bool
    paths: Array  # [B, C] int: slots.
    # By the position of the token before, the choice that followed it.
    tokens: Array  # [B, C, K] int
    log_probs: Array  # [B, C, K + 1]


class _Rules(NamedTuple):
    seeds: Array  # [B, 2] uint32
    stop: Array  # [B] int: the position of the last token that may be spoken.
    ends: Array  # [E] int: tokens that end a turn.
    temperature: Array  # []
    is_greedy: Array  # [] bool
    fewest: Array  # [] int: the loop ends once only so many still speak.


def _advance(
    model: Architecture, weights: Weights, cache: Cache, tokens: Array, slots: Array, layout: Layout
) -> tuple[Array, Cache]:
    """[N, D]: the last layer's output after `tokens` [N], which take the `slots` [N]."""
    x = llama.embed(weights.embedding, tokens)
    x, memory = llama.read_cached(model, weights.lower, 0, x, layout, slots, cache.memory)
    frozen_outputs = cache.frozen_outputs.at[slots].set(x)
    first = len(jax.tree.leaves(weights.lower)[0]) if weights.lower else 0
    x, memory = llama.read_cached(model, weights.upper, first, x, layout, slots, memory)
    return x, Cache(memory, frozen_outputs)


def _sample(model: Architecture, weights: Weights, turn: _Turn, rules: _Rules) -> _Turn:
    rows = jnp.arange(len(turn.token))

    def speak(turn: _Turn) -> _Turn:
        slots = jnp.where(turn.going, turn.used + jnp.cumsum(turn.going) - 1, 0)
        paths = turn.paths.at[rows, turn.position].set(slots)
        layout = Layout(turn.position * turn.going, rows, rows[:, None], rows, paths)
        hidden, cache = _advance(model, weights, turn.cache, turn.token, slots, layout)

        logits = llama.logits(model, weights.output, hidden) / rules.temperature
        likeliest = likeliest_of(logits)
        keys = jax.random.wrap_key_data(rules.seeds, impl="threefry2x32")
        drawn = jax.vmap(draw)(jax.vmap(jax.random.fold_in)(keys, turn.position), logits)
        # With a slice in place of this sum, XLA sorts the whole vocabulary.
        first = likeliest.sum(axis=1, where=jnp.arange(NUM_CHOICES) == 0)
        token = jnp.where(rules.is_greedy, first, drawn)
        tokens, log_probs = choices_of(logits, likeliest, token)

        position = turn.position + turn.going
        return _Turn(
            cache=cache,
            used=turn.used + turn.going.sum(),
            token=token,
            position=position,
            going=turn.going & (position < rules.stop) & (token[:, None] != rules.ends).all(axis=1),
            paths=paths,
            tokens=turn.tokens.at[rows, turn.position].set(tokens),
            log_probs=turn.log_probs.at[rows, turn.position].set(log_probs),
        )

    return jax.lax.while_loop(lambda turn: turn.going.sum() > rules.fewest, speak, turn)


advance, sample = llama.compiled(_advance, "cache"), llama.compiled(_sample, "turn")


class Decoder:
    """Continues the paths of growing trees, and reads each node once."""

    def __init__(
        self, model: LanguageModel, params: Tree, temperature: float, ends: Collection[int]
    ):
        self._model = model
        self._weights = model.weights(params)
        self._temperature = temperature
        self._ends = np.array(sorted(ends), np.int32)
        self._slots: dict[tuple[PrefixTree, int], int] = {}
        self._used = 1
        self._cache: Cache | None = None

    def speak(
        self, places: Sequence[Place], limits: Sequence[int], seeds: np.ndarray | None
    ) -> list[list[Choice]]:
        """A turn after each place, of at most its limit of tokens. All but the last join its tree.

        With no `seeds` [B, 2], every token is the likeliest.
        """
        stops = [tree.positions[node] + x for (tree, node), x in zip(places, limits, strict=True)]
        width = padded_length(max(stops) + 1)
        unread = self._give_slots(places)
        self._make_room(self._used + sum(limits))
        for piece in _pieces(unread):
            self._read(piece, width)

        places = list(places)
        said: list[list[Choice]] = [[] for _ in places]
        going = list(range(len(places)))
        while going:  # It goes round again only to drop the rows of the many that have ended.
            own_seeds = None if seeds is None else seeds[going]
            turn = self._sample([places[x] for x in going], np.take(stops, going), own_seeds, width)
            for row, number in enumerate(going):
                places[number] = self._record(places[number], turn, row, said[number])
            going = [number for row, number in enumerate(going) if turn.going[row]]
        return said

    def leave_frozen_outputs(self) -> None:
        """In the trees, for learning."""
        if self._cache is not None:
            outputs = np.asarray(self._cache.frozen_outputs)[: self._used].copy()
            for (tree, node), slot in self._slots.items():
                tree.frozen_outputs[node] = outputs[slot]

    def _give_slots(self, places: Sequence[Place]) -> list["_Unread"]:
        """To the new nodes above each place. The loop reads the place's own token."""
        unread = []
        for tree, end in places:
            *nodes, _ = tree.path(end)
            new = [node for node in nodes if (tree, node) not in self._slots]
            self._slots |= {(tree, node): self._used + x for x, node in enumerate(new)}
            self._used += len(new)
            self._model.check_tokens([tree.tokens[node] for node in (*new, end)])
            slots = [self._slots[tree, node] for node in nodes]
            unread.append(_Unread(slots, [tree.tokens[node] for node in new]))
        return unread

    def _make_room(self, slots: int) -> None:
        model = self._model.architecture
        if self._cache is not None and slots <= len(self._cache.frozen_outputs):
            return
        size = padded_size(slots, _FEWEST_SLOTS, math.inf)  # A spare slot takes no time.
        memory = size * model.num_hidden_layers, model.num_key_value_heads, 2 * model.head_dim
        shapes = memory, (size, model.hidden_size)
        if self._cache is None:
            self._cache = Cache(*(jnp.zeros(x, device=self._model.on_every_device) for x in shapes))
        else:
            self._cache = Cache(*map(_lengthened, self._cache, (x[0] for x in shapes)))

    def _read(self, piece: Sequence["_Unread"], width: int) -> None:
        starts = [len(x.slots) - len(x.tokens) for x in piece]
        layout = lay_out([x.slots for x in piece], starts, _READ_ROWS, (_READ_PATHS, width))
        tokens, slots = np.zeros((2, _READ_ROWS), np.int32)
        count = sum(len(x.tokens) for x in piece)
        tokens[:count] = [token for x in piece for token in x.tokens]
        slots[:count] = [slot for x in piece for slot in x.slots[-len(x.tokens) :]]
        inputs = self._weights, self._cache, tokens, slots, layout
        _, self._cache = advance(self._model.architecture, *inputs)

    def _sample(
        self, places: Sequence[Place], stops: np.ndarray, seeds: np.ndarray | None, width: int
    ) -> _Turn:
        """On the host, and without its cache."""
        count = len(places)
        size = padded_size(count, _FEWEST_ROWS)
        token, position, stop = np.zeros((3, size), np.int32)
        paths = np.zeros((size, width), np.int32)
        for row, (tree, end) in enumerate(places):
            *nodes, _ = tree.path(end)
            token[row], position[row], stop[row] = tree.tokens[end], len(nodes), stops[row]
            paths[row, : len(nodes)] = [self._slots[tree, node] for node in nodes]
        padded_seeds = np.zeros((size, 2), np.uint32)
        padded_seeds[:count] = 0 if seeds is None else seeds
        fewest = 0 if size == _FEWEST_ROWS else max(size // 4, _FEWEST_ROWS)
        rules: Tree = padded_seeds, stop, self._ends, self._temperature, seeds is None, fewest
        tokens = np.zeros((size, width, NUM_CHOICES), np.int32)
        log_probs = np.zeros((size, width, NUM_CHOICES + 1), np.float32)
        going = np.arange(size) < count
        start: Tree = self._cache, self._used, token, position, going, paths, tokens, log_probs

        turn = sample(self._model.architecture, self._weights, _Turn(*start), _Rules(*rules))
        self._cache = turn.cache
        turn = jax.device_get(turn._replace(cache=None))
        self._used = int(turn.used)
        return turn

    def _record(self, place: Place, turn: _Turn, row: int, said: list[Choice]) -> Place:
        """Adds a row's choices to `said` and to its tree, and gives its new place."""
        tree, node = place
        span = slice(tree.positions[node], int(turn.position[row]))
        tokens, log_probs = np.array(turn.tokens[row, span]), np.array(turn.log_probs[row, span])
        if not np.isfinite(log_probs).all():
            raise InputError("the model's logits are not finite; is a learning rate too high?")
        said += map(Choice, tokens, log_probs)
        for count, slot in enumerate(turn.paths[row, span].tolist(), 1):
            self._slots.setdefault((tree, node), slot)
            if count < len(tokens) or turn.going[row]:
                node = tree.extend(node, [int(tokens[count - 1, 0])])
        return Place(tree, node)


class _Unread(NamedTuple):
    slots: list[int]  # Of a whole path.
    tokens: list[int]  # Its last ones.


def _pieces(paths: Sequence[_Unread]) -> Iterator[list[_Unread]]:
    """In order, so that a token is read with those above it, or after them."""
    piece: list[_Unread] = []
    room = _READ_ROWS
    for slots, tokens in paths:
        while tokens:
            now, tokens = tokens[:room], tokens[room:]
            piece.append(_Unread(slots[: len(slots) - len(tokens)], now))
            room -= len(now)
            if not room or len(piece) == _READ_PATHS:
                yield piece
                piece, room = [], _READ_ROWS
    if piece:
        yield piece


def _lengthened(x: Array, length: int) -> Array:
    return jnp.pad(x, [(0, length - len(x))] + [(0, 0)] * (x.ndim - 1))
