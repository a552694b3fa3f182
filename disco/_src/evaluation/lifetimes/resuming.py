"""How far a batch of lifetimes has come, where it may stop, and the arrays that save it."""

import dataclasses
import itertools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple, Protocol, TypeAlias

import jax
import numpy as np

from disco._src.agents.agent import AgentState
from disco._src.agents.lifetime import CURVE_POINTS, Curve, curve_edges
from disco._src.agents.rollout import Episodes
from disco._src.core import trees
from disco._src.core.types import Tree
from disco._src.envs.host import HostEnvironment, from_arrays, to_arrays
from disco._src.evaluation.lifetimes.result import FinalScore
from disco._src.evaluation.lifetimes.scoring import Score
from disco._src.migrations.runs import with_units
from disco._src.runtime.devices import SPLIT, Devices, gather

Arrays: TypeAlias = Mapping[str, Any]  # Of NumPy arrays.

_SECONDS_PER_CALL = 0.25  # Long enough to hide the cost of a call, and no delay to an interrupt.


class Store(Protocol):
    """Keeps the checkpoints of one run's batches. Every process must make the same calls."""

    def timer(self) -> Callable[[], bool]:
        """A function that is true once each time that a checkpoint falls due."""

    def load(self, name: str, parse: Callable[[Arrays], Any], whole: int | None = None) -> Any:
        """None if there is no such checkpoint. `whole` is the size of a run's only batch."""

    def save(self, name: str, arrays: Arrays, can_wait: bool = False) -> None: ...

    def discard(self) -> None: ...


class Schedule(NamedTuple):
    """Where training comes back to the host, counted in rollouts."""

    lifetime: int
    watched: Collection[int]  # Edges of the curve at which the agents are shown.
    per_call: int

    @property
    def points(self) -> np.ndarray:
        """Those of the curve's P that hold a rollout."""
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
    rollouts: int = 0
    seconds: float = 0.0
    curve: Curve | None = None  # [N, P]
    final: FinalScore | None = None  # [N]
    host: HostEnvironment | None = None  # Its wrappers' statistics are kept with the state.

    def to_arrays(self) -> Arrays:
        """A state's leaves become bytes, since NumPy's files lack some of JAX's types."""
        parts = {"rollouts": self.rollouts, "seconds": self.seconds, "outcome": self.final}
        if self.curve is not None:  # [K, N, 1], for the K points that have begun.
            begun = self.curve.rollouts[0] > 0
            parts["curves"] = jax.tree.map(lambda x: x.T[begun, :, None], self.curve)
        arrays = {name: np.asarray(x) for name, x in trees.named_leaves(parts).items()}
        if self.host and self.state:
            for row, handle in enumerate(handles_of(self.state)):
                arrays |= to_arrays(self.host.statistics(handle), f"statistics/{row}/")
        leaves = _typed_leaves(self.state)
        plain = [jax.random.key_data(x) if trees.is_key(x) else x for x in leaves.values()]
        as_bytes = (np.ravel(x).view(np.uint8) for x in gather(plain))
        return arrays | dict(zip(leaves, as_bytes, strict=True))

    def restored(self, arrays: Arrays, devices: Devices, schedule: Schedule) -> "BatchState":
        """What `to_arrays` was called on. Raises a KeyError if this batch's state is unlike it."""
        arrays = with_units(arrays, _typed_leaves(self.state))

        def under(prefix: str) -> dict[str, Any]:
            return {k.removeprefix(prefix): x for k, x in arrays.items() if k.startswith(prefix)}

        def place(name: str, like: Any) -> jax.Array:
            plain = jax.random.key_data(like) if trees.is_key(like) else like
            leaf = devices.put(arrays[name].view(plain.dtype).reshape(plain.shape), SPLIT)
            return leaf if plain is like else jax.random.wrap_key_data(leaf, dtype=like.dtype)

        def spread(begun: np.ndarray) -> np.ndarray:
            curve = np.zeros((begun.shape[1], CURVE_POINTS), begun.dtype)
            curve[:, schedule.points[: len(begun)]] = begun[..., 0].T
            return curve

        saved = BatchState(None, int(arrays["rollouts"]), float(arrays["seconds"]), host=self.host)
        if saved.rollouts:
            episodes, counts = Episodes(**under("curves/episodes/")), arrays["curves/rollouts"]
            saved.curve = jax.tree.map(spread, Curve(episodes, under("curves/scalars/"), counts))
        if score := under("outcome/score/"):
            others = arrays.get("outcome/references"), arrays["outcome/family"]
            saved.final = FinalScore(Score(**score), *others)
        else:
            leaves = itertools.starmap(place, _typed_leaves(self.state).items())
            saved.state = jax.tree.unflatten(jax.tree.structure(self.state), leaves)
        if self.host and saved.state:
            for row, handle in enumerate(handles_of(saved.state)):
                self.host.hand_on(from_arrays(arrays, f"statistics/{row}/"), handle)
        return saved


def handles_of(state: AgentState) -> np.ndarray:
    """[N, 2]: of each agent's host environments."""
    return gather(state.actor.env_state.handle)


def take(tree: Tree, rows: np.ndarray | int | tuple[Any, ...]) -> Tree:
    return jax.tree.map(lambda leaf: leaf[rows], tree)


def concatenate(batches: Sequence[Tree]) -> Tree:
    return jax.tree.map(lambda *leaves: np.concatenate(leaves), *batches)


def _typed_leaves(state: AgentState | None) -> dict[str, jax.Array]:
    named = trees.named_leaves(state).items()
    return {f"state/{name} {x.dtype}{list(x.shape)}": x for name, x in named}
