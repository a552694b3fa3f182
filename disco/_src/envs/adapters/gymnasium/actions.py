"""Gymnasium's action spaces as ours, and our actions as Gymnasium's."""

import copy
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from gymnasium import spaces

from disco._src.core.errors import InputError
from disco._src.core.spaces import ActionSpace, Box, Discrete, Mixed, MultiDiscrete
from disco._src.envs.adapters import actions

Decode: TypeAlias = Callable[[np.ndarray], Any]  # It gives a new object, which a step may change.
_FEWEST_VALUES = 256  # That float32 must tell apart in each dimension of a box.


class _Leaf(NamedTuple):
    """A space that holds no others. It has discrete parts or real values, and never both."""

    decode: Decode  # From its own columns of an action.
    sizes: tuple[int, ...] = ()
    box: spaces.Box | None = None


def translate(space: Any, discretize: int | None, factored: Any) -> tuple[ActionSpace, Decode]:
    """Several discrete parts are numbered as one choice, unless `factored` or they are too many."""
    if not isinstance(factored, int | None):
        raise InputError(f"factored is True or False, not {factored!r}")
    if not any(isinstance(x, spaces.Box) for x in leaves_of(space)):
        actions.refuse_needless(discretize)
    leaves = [_leaf(x, discretize) for x in leaves_of(space)]
    sizes = [size for leaf in leaves for size in leaf.sizes]
    boxes = [leaf.box for leaf in leaves if leaf.box is not None]
    if factored and (not sizes or isinstance(space, spaces.Discrete)):
        raise InputError("factored is for actions of several discrete parts, so leave it out")
    decode = _decoder(space, leaves)
    if boxes:
        low = np.concatenate([x.low.ravel() for x in boxes])
        high = np.concatenate([x.high.ravel() for x in boxes])
        if sizes and factored is not None and not factored:
            raise InputError("beside real values, discrete parts are independent: drop factored")
        return Mixed(MultiDiscrete(sizes), Box(low, high)) if sizes else Box(low, high), decode
    if isinstance(space, spaces.Discrete):
        factored = False
    if factored or (factored is None and math.prod(sizes) > actions.MAX_ACTIONS):
        return MultiDiscrete(sizes), decode
    listed = [*map(decode, actions.combinations(sizes))]
    fresh = copy.deepcopy if parts_by_key(space) else copy.copy
    return Discrete(len(listed)), lambda action: fresh(listed[action])


def parts_by_key(space: Any) -> dict[Any, spaces.Space]:
    """The spaces that a composite holds. Any other holds none."""
    if isinstance(space, spaces.Dict):
        return dict(space.spaces)
    return dict(enumerate(space.spaces)) if isinstance(space, spaces.Tuple | spaces.OneOf) else {}


def leaves_of(space: Any) -> Iterator[spaces.Space]:
    """In order. A OneOf is the choice of a branch, and then every branch."""
    if isinstance(space, spaces.OneOf):
        yield spaces.Discrete(len(space.spaces))
    if not (parts := parts_by_key(space)):
        yield space
    for part in parts.values():
        yield from leaves_of(part)


def part_sizes(space: spaces.Space, discretize: int | None) -> tuple[int, ...]:
    """The choices in each discrete part."""
    return tuple(size for x in leaves_of(space) for size in _leaf(x, discretize).sizes)


def _leaf(space: Any, discretize: int | None) -> _Leaf:
    def counted_from(start: Any) -> Decode:
        return lambda action: (action.astype(int).reshape(space.shape) + start).astype(space.dtype)

    if isinstance(space, spaces.Discrete):
        return _Leaf(lambda action: int(action[0]) + int(space.start), (int(space.n),))
    if isinstance(space, spaces.MultiBinary):
        return _Leaf(counted_from(0), (2,) * math.prod(space.shape))
    if isinstance(space, spaces.MultiDiscrete):
        return _Leaf(counted_from(space.start), tuple(space.nvec.ravel().tolist()))
    if not isinstance(space, spaces.Box):
        raise InputError(
            f"its actions hold a {type(space).__name__}, which has no set shape; "
            "offer a Box, Discrete or MultiDiscrete through a gymnasium.ActionWrapper"
        )
    if discretize is not None:
        grid = actions.levels(space.low, space.high, space.shape, discretize)  # [N, D]

        def from_grid(action: np.ndarray) -> np.ndarray:
            values = grid[action.astype(int), np.arange(len(action))]
            return values.reshape(space.shape).astype(space.dtype)

        return _Leaf(from_grid, (discretize,) * grid.shape[1])
    if space.low.dtype.kind in "biu":
        if not space.is_bounded():
            raise InputError("its actions are whole numbers without bounds; give them bounds")
        sizes = np.ravel(space.high.astype(float) - space.low + 1)
        return _Leaf(counted_from(space.low), tuple(map(int, sizes)))
    _check_resolution(space)

    def held(action: np.ndarray) -> np.ndarray:
        # In float32, a bound may lie just outside the space's own.
        values = action.reshape(space.shape).astype(space.dtype)
        return values.clip(space.low, space.high, out=values)

    return _Leaf(held, box=space)


def _check_resolution(space: spaces.Box) -> None:
    """Our actions are float32, which would hold few of the values of a narrow box far from 0."""
    with np.errstate(all="ignore"):
        gap = np.spacing(np.maximum(abs(space.low), abs(space.high)).astype(np.float32))
        is_coarse = (space.low < space.high) & (space.high - space.low < _FEWEST_VALUES * gap)
    if space.low.itemsize > 4 and is_coarse.any():
        raise InputError(
            "its actions' box is too narrow for its distance from 0, as they are drawn in float32; "
            "wrap it in gymnasium.wrappers.RescaleAction(env, -1.0, 1.0)"
        )


def _decoder(space: spaces.Space, leaves: list[_Leaf]) -> Decode:
    """From actions [D]: every discrete part, and then every real value."""
    if not parts_by_key(space):
        return leaves[0].decode
    columns, part, value = [], 0, sum(len(leaf.sizes) for leaf in leaves)
    for leaf in leaves:
        if leaf.box is None:
            columns.append(slice(part, part := part + len(leaf.sizes)))
        else:
            columns.append(slice(value, value := value + leaf.box.low.size))

    def decode(action: np.ndarray) -> Any:
        pairs = zip(leaves, columns, strict=True)
        return _assembled(space, (leaf.decode(action[its]) for leaf, its in pairs))

    return decode


def _assembled(space: spaces.Space, values: Iterator[Any]) -> Any:
    """An action of `space`, from those of its leaves."""
    if isinstance(space, spaces.Dict):
        return {key: _assembled(part, values) for key, part in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(_assembled(part, values) for part in space)
    if isinstance(space, spaces.OneOf):
        branch = next(values)
        return branch, [_assembled(part, values) for part in space.spaces][branch]
    return next(values)
