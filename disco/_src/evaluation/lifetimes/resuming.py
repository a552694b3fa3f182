"""How far a batch of lifetimes has come, where it may stop, and the arrays that save it."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol, TypeAlias

import jax
import numpy as np

from disco._src.agents.agent import AgentState
from disco._src.agents.episode_log import EpisodeLog
from disco._src.agents.lifetime import CURVE_POINTS, Curve, curve_edges
from disco._src.agents.rollout import Episodes
from disco._src.core import trees
from disco._src.core.types import Tree
from disco._src.envs.host import HostEnvironment, Statistics, from_arrays, to_arrays
from disco._src.evaluation.lifetimes.result import FinalScore
from disco._src.evaluation.lifetimes.scoring import Score
from disco._src.migrations.runs import with_units
from disco._src.runtime.devices import SPLIT, Devices, gather

Arrays: TypeAlias = Mapping[str, Any]  # Of NumPy arrays.

_SECONDS_PER_CALL = 0.25  # Long enough to hide the cost of a call, and no delay to an interrupt.
_STATISTICS = "statistics/0/"


class Saved(NamedTuple):
    """One lifetime's checkpoint, of which only the `stage` has been read."""

    stage: tuple[int, bool]  # Its rollouts so far, and whether it has been scored.
    load: Callable[[Callable[[Arrays], Any]], Any]  # What a parser makes of its arrays.


class Store(Protocol):
    """Keeps the checkpoints of one run's lifetimes. Every process must make the same calls.

    A lifetime is known by the `digest` of its run's inputs, and by its row among their `total`.
    """

    def timer(self) -> Callable[[], bool]:
        """A function that is true once each time that a checkpoint falls due."""

    def find(self, digest: str, total: int) -> dict[int, Saved]:
        """Those that it holds, by row."""

    def save(self, digest: str, row: int, arrays: Arrays, can_wait: bool = False) -> None: ...

    def discard(self) -> None: ...


class Schedule(NamedTuple):
    """Where training comes back to the host, counted as a `Span` is."""

    lifetime: int
    watched: Collection[int]  # Edges of the curve at which the agents are shown.
    per_call: int

    @property
    def points(self) -> np.ndarray:
        """Those of the curve's P that hold a rollout, or an episode of the budget."""
        return np.flatnonzero(np.diff(curve_edges(self.lifetime)))

    def next_stop(self, done: int, seconds: float) -> int:
        """The next edge, or the last that one quick call reaches.

        A call never ends within a part because of the pace, which would change how sums round.
        """
        reach = done
        if seconds and jax.process_count() == 1:  # Several must make the same calls.
            reach += int(min(_SECONDS_PER_CALL * done / seconds, self.per_call))
        reach = min([reach, *(edge for edge in self.watched if edge > done)])
        edges = curve_edges(self.lifetime)
        return int(max(edges[edges > done][0], edges[edges <= reach][-1]))


@dataclasses.dataclass
class BatchState:
    """How far a batch of N agents has come."""

    state: AgentState | None  # [N, ...]. None once they have been scored.
    rollouts: int = 0  # Or episodes, where the budget is in those.
    seconds: float = 0.0
    curve: Curve | None = None  # [N, P]
    final: FinalScore | None = None  # [N]
    host: HostEnvironment | None = None  # Its wrappers' statistics are kept with the state.

    def to_arrays(self, count: int, schedule: Schedule) -> Iterator[Arrays]:
        """Those of each of the first `count` agents, as a batch of one.

        A state's leaves become bytes, since NumPy's files lack some of JAX's types.
        """
        names = _leaves_of_one(self.state)
        leaves = gather([_plain(x) for x in jax.tree.leaves(self.state)])
        handles = handles_of(self.state) if self.host and self.state else None
        points = schedule.points
        begun = np.s_[points[curve_edges(schedule.lifetime)[points] < self.rollouts], :, None]
        for row in range(count):
            final, curve, own = take((self.final, self.curve, leaves), np.s_[row : row + 1])
            parts = {"rollouts": self.rollouts, "seconds": self.seconds / count, "outcome": final}
            if curve is not None:  # [K, 1, 1], for the K points that have begun.
                parts["curves"] = take(jax.tree.map(np.transpose, curve), begun)
            arrays = {name: np.asarray(x) for name, x in trees.named_leaves(parts).items()}
            if self.host and handles is not None:
                arrays |= to_arrays(self.host.statistics(handles[row]), _STATISTICS)
            as_bytes = (np.ravel(x).view(np.uint8) for x in own)
            yield arrays | dict(zip(names, as_bytes, strict=True))

    def restore(self, saved: Sequence[Saved], devices: Devices, schedule: Schedule) -> None:
        """Replaces a fresh state by these lifetimes, with repeats of the last to fill it up."""
        size = len(jax.tree.leaves(self.state)[0])
        structure = jax.tree.structure(self.state)
        like = _leaves_of_one(self.state)
        self.state = None  # Before the saved one takes its memory.
        ones = [x.load(functools.partial(_parse, like, schedule)) for x in saved]
        self.rollouts, _ = saved[0].stage
        self.seconds = sum(one.seconds for one in ones)
        filled = ones + ones[-1:] * (size - len(ones))
        self.curve, self.final, leaves = concatenate([(x.curve, x.final, x.leaves) for x in filled])
        if self.final is not None:
            return
        if self.host:
            handles = jax.tree.unflatten(structure, leaves).actor.env_state.handle
            handles[len(ones) :] = 0  # A repeat must not take the statistics of its original.
            for one, handle in zip(ones, handles, strict=False):
                self.host.hand_on(one.statistics, handle)
        placed = map(_typed, devices.put(leaves, SPLIT), like.values())
        self.state = jax.tree.unflatten(structure, placed)


class _One(NamedTuple):
    """A saved lifetime, on the host."""

    seconds: float
    curve: Curve | None  # [1, P]
    final: FinalScore | None  # [1]
    leaves: list[np.ndarray] | None  # [1, ...]: its state's, unless it has been scored.
    statistics: Statistics


def _parse(like: Mapping[str, jax.ShapeDtypeStruct], schedule: Schedule, arrays: Arrays) -> _One:
    """Raises a KeyError unless the state has leaves `like` these."""
    arrays = with_units(arrays, like)

    def under(prefix: str) -> dict[str, Any]:
        return {k.removeprefix(prefix): x for k, x in arrays.items() if k.startswith(prefix)}

    def leaf(name: str, shape: jax.ShapeDtypeStruct) -> np.ndarray:
        plain = jax.eval_shape(_plain, shape) if trees.is_key(shape) else shape
        return arrays[name].view(plain.dtype).reshape(plain.shape)

    def spread(begun: np.ndarray) -> np.ndarray:
        curve = np.zeros((1, CURVE_POINTS), begun.dtype)
        curve[:, schedule.points[: len(begun)]] = begun[..., 0].T
        return curve

    curve = final = leaves = None
    if int(arrays["rollouts"]):
        episodes = Episodes(**under("curves/episodes/"))
        begun = Curve(episodes, under("curves/scalars/"), arrays["curves/rollouts"])
        curve = jax.tree.map(spread, begun)
    if score := under("outcome/score/"):
        references = arrays.get("outcome/references")
        log = EpisodeLog(**logged) if (logged := under("outcome/log/")) else None
        final = FinalScore(Score(**score), references, arrays["outcome/family"], log)
    else:
        leaves = list(itertools.starmap(leaf, like.items()))
    return _One(float(arrays["seconds"]), curve, final, leaves, from_arrays(arrays, _STATISTICS))


def handles_of(state: AgentState) -> np.ndarray:
    """[N, 2]: of each agent's host environments."""
    return gather(state.actor.env_state.handle)


def take(tree: Tree, rows: np.ndarray | int | slice | tuple[Any, ...]) -> Tree:
    return jax.tree.map(lambda leaf: leaf[rows], tree)


def concatenate(batches: Sequence[Tree]) -> Tree:
    return jax.tree.map(lambda *leaves: np.concatenate(leaves), *batches)


def _leaves_of_one(state: AgentState | None) -> dict[str, jax.ShapeDtypeStruct]:
    """The shapes [1, ...] of one agent of `state` [N, ...], by their names in a checkpoint."""
    named = trees.named_leaves(state).items()
    shapes = {name: jax.ShapeDtypeStruct((1, *x.shape[1:]), x.dtype) for name, x in named}
    return {f"state/{name} {x.dtype}{list(x.shape)}": x for name, x in shapes.items()}


def _plain(leaf: jax.Array) -> jax.Array:
    return jax.random.key_data(leaf) if trees.is_key(leaf) else leaf


def _typed(plain: jax.Array, like: jax.ShapeDtypeStruct) -> jax.Array:
    return jax.random.wrap_key_data(plain, dtype=like.dtype) if trees.is_key(like) else plain
