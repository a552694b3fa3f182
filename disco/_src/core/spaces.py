"""The kinds of action. Each space is hashable, so that it can be a static part of a rollout."""

import dataclasses
import numbers
from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, Literal, TypeAlias

import numpy as np
import pydantic
from numpy.typing import ArrayLike

from disco._src.core.errors import InputError

ActionKind: TypeAlias = Literal["discrete", "multi_discrete", "box", "mixed"]
ALL_KINDS: tuple[ActionKind, ...] = ("discrete", "multi_discrete", "box", "mixed")
MAX_POLICY_SIZE = 2**16
_NO_BOUND = 1e38  # Libraries write the largest float where they mean no bound.


@dataclasses.dataclass(frozen=True)
class Discrete:
    """One of `size` actions, as an integer []."""

    size: int
    kind: ClassVar[ActionKind] = "discrete"

    @property
    def policy_size(self) -> int:
        """P: the numbers that describe a policy at one observation, which are its "logits"."""
        return self.size

    @property
    def blank(self) -> np.ndarray:
        """Some action, which shows their shape and type."""
        return np.zeros((), np.int32)

    def holds(self, actions: np.ndarray) -> bool:
        return bool(np.isin(actions, range(self.size)).all())

    def __str__(self) -> str:
        return f"{self.size} actions"


@dataclasses.dataclass(frozen=True, init=False)
class MultiDiscrete:
    """Actions [D] of independent parts. Masks and logits hold the parts' choices side by side.

    Args:
        sizes: The number of choices in each part.
    """

    sizes: tuple[int, ...]
    kind: ClassVar[ActionKind] = "multi_discrete"

    def __init__(self, sizes: Sequence[int]):
        given = np.ravel(sizes).tolist()
        if not given or not all(type(x) is int and x > 0 for x in given):
            raise InputError(f"sizes must be one or more positive integers, not {sizes!r:.60}")
        object.__setattr__(self, "sizes", tuple(given))
        _check_size(self)

    @property
    def policy_size(self) -> int:
        return sum(self.sizes)

    @property
    def blank(self) -> np.ndarray:
        return np.zeros(len(self.sizes), np.int32)

    def holds(self, actions: np.ndarray) -> bool:
        return bool(np.all((actions >= 0) & (actions < self.sizes) & (actions % 1 == 0)))

    def __str__(self) -> str:
        return f"actions in parts of {list(self.sizes)}"


@dataclasses.dataclass(frozen=True, init=False)
class Box:
    """Real-valued actions [D]. A policy is a Gaussian that is held within the bounds.

    Args:
        low: [D]: the least value in each dimension, or -inf. One number stands for all.
        high: [D]: likewise the greatest, or inf.
        squashed: Whether tanh holds it where both bounds are finite. Otherwise it is clipped.
    """

    low: tuple[float, ...]
    high: tuple[float, ...]
    squashed: bool
    kind: ClassVar[ActionKind] = "box"

    def __init__(self, low: ArrayLike, high: ArrayLike, squashed: bool = False):
        try:
            ends = np.array(np.broadcast_arrays(low, high), float).reshape(2, -1)
        except (TypeError, ValueError) as error:
            raise InputError("low and high must be numbers, of one shape") from error
        if not ((ends[0] <= ends[1]) & (ends[0] < np.inf) & (ends[1] > -np.inf)).all():
            raise InputError("low must be at most high in every dimension")
        # As actions are float32, so that one at a bound is equal to it.
        least, most = np.clip(ends, -3e38, 3e38).astype(np.float32)
        least = np.where(least > -_NO_BOUND, least, -np.inf)
        most = np.where(most < _NO_BOUND, most, np.inf)
        object.__setattr__(self, "low", tuple(least.tolist()))
        object.__setattr__(self, "high", tuple(most.tolist()))
        object.__setattr__(self, "squashed", bool(squashed))
        _check_size(self)

    @property
    def policy_size(self) -> int:
        """The means, and then the logs of the standard deviations."""
        return 2 * len(self.low)

    @property
    def blank(self) -> np.ndarray:
        return self.centre.astype(np.float32)

    @property
    def is_bounded(self) -> np.ndarray:
        """[D] bool"""
        return np.isfinite(np.subtract(self.high, self.low))

    @property
    def centre(self) -> np.ndarray:
        """[D]: what a policy's 0 stands for."""
        low, high = np.where(self.is_bounded, [self.low, self.high], 0)
        return np.clip((low + high) / 2, self.low, self.high)

    @property
    def scale(self) -> np.ndarray:
        """[D]: what its 1 stands for: half the width, where there is one."""
        width = np.subtract(self.high, self.low)
        return np.where(self.is_bounded & (width > 0), width / 2, 1)

    def holds(self, actions: np.ndarray) -> bool:
        actions = actions.astype(np.float32)
        return bool(np.all(np.isfinite(actions) & (actions >= self.low) & (actions <= self.high)))

    def __str__(self) -> str:
        low, high = (np.array2string(np.array(x), threshold=8) for x in (self.low, self.high))
        return f"{'squashed ' * self.squashed}real-valued actions from {low} to {high}"


@dataclasses.dataclass(frozen=True)
class Mixed:
    """Actions [D] of floats: the numbers of the discrete parts' choices, and then real values.

    Logits and masks hold the parts' and then the box's. A mask is true for all of the box's.

    Args:
        parts: The discrete parts.
        box: The real values.
    """

    parts: MultiDiscrete
    box: Box
    kind: ClassVar[ActionKind] = "mixed"

    def __post_init__(self) -> None:
        if not (isinstance(self.parts, MultiDiscrete) and isinstance(self.box, Box)):
            raise InputError("Mixed takes a disco.MultiDiscrete and then a disco.Box")
        _check_size(self)

    @property
    def policy_size(self) -> int:
        return self.parts.policy_size + self.box.policy_size

    @property
    def blank(self) -> np.ndarray:
        return np.concatenate([self.parts.blank, self.box.blank], dtype=np.float32)

    def split(self, actions: Any) -> tuple[Any, Any]:
        """The parts' actions [..., D1] int, and the box's [..., D2]."""
        count = len(self.parts.sizes)
        return actions[..., :count].astype(np.int32), actions[..., count:]

    def holds(self, actions: np.ndarray) -> bool:
        count = len(self.parts.sizes)
        return self.parts.holds(actions[..., :count]) and self.box.holds(actions[..., count:])

    def __str__(self) -> str:
        return f"{self.parts} with {self.box}"


VectorSpace: TypeAlias = MultiDiscrete | Box | Mixed  # Those whose actions are [D].
ActionSpace: TypeAlias = Discrete | VectorSpace


def box_of(space: ActionSpace | None) -> Box | None:
    """Its real values, if it has any."""
    if isinstance(space, Mixed):
        return space.box
    return space if isinstance(space, Box) else None


def parts_of(space: ActionSpace | None) -> MultiDiscrete | None:
    """Its independent discrete parts, if it has any."""
    if isinstance(space, Mixed):
        return space.parts
    return space if isinstance(space, MultiDiscrete) else None


def as_space(actions: int | ActionSpace) -> ActionSpace:
    """A number stands for so many discrete actions."""
    return Discrete(int(actions)) if isinstance(actions, numbers.Integral) else actions  # type: ignore[return-value]


def unless_discrete(space: ActionSpace) -> VectorSpace | None:
    """As `Rollout.action_space` has it."""
    return None if isinstance(space, Discrete) else space


def _to_record(space: VectorSpace | None) -> dict[str, Any] | None:
    """For JSON, which has no infinity."""
    if isinstance(space, Mixed):
        return {"parts": _to_record(space.parts), "box": _to_record(space.box)}
    if isinstance(space, Box):
        low, high = ([x if np.isfinite(x) else None for x in xs] for xs in (space.low, space.high))
        return {"low": low, "high": high, "squashed": space.squashed}
    return None if space is None else {"sizes": list(space.sizes)}


def _from_record(record: Any) -> VectorSpace | None:
    match record:
        case None | MultiDiscrete() | Box() | Mixed():
            return record
        case {"parts": {"sizes": _} as parts, "box": {"low": _} as box}:
            return Mixed(_from_record(parts), _from_record(box))  # type: ignore[arg-type]
        case {"sizes": [*sizes]}:
            return MultiDiscrete(sizes)
        case {"low": [*low], "high": [*high], "squashed": bool(squashed)}:
            low = [-np.inf if x is None else x for x in low]
            return Box(low, [np.inf if x is None else x for x in high], squashed)
    raise InputError(f"{record!r:.60} is no action space")


# A field of a stored record. It is None for discrete actions.
StoredSpace: TypeAlias = Annotated[
    VectorSpace | None,
    pydantic.PlainValidator(_from_record),
    pydantic.PlainSerializer(_to_record),
]


def _check_size(space: ActionSpace) -> None:
    if not 0 < (size := space.policy_size) <= MAX_POLICY_SIZE:
        raise InputError(
            f"its policy needs {size:,} numbers; the range is 1 to {MAX_POLICY_SIZE:,}"
        )
