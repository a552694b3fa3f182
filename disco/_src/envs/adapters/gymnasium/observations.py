"""Turns Gymnasium's observations into arrays, and refuses those that this would change."""

from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import numpy as np
from gymnasium import spaces
from gymnasium.wrappers.utils import create_zero_array

from disco._src.core.byte_bounds import ByteBounds
from disco._src.core.errors import InputError, warn
from disco._src.core.types import Tree
from disco._src.envs.adapters.gymnasium.actions import parts_by_key

Encoder: TypeAlias = Callable[[list[Any]], Tree]  # From B observations to arrays [B, ...].
_FEW_CHANNELS = 4
_WHOLE_IN_FLOAT32 = 2.0**24  # Beyond, it skips whole numbers.


def encoder(space: spaces.Space, channels_at: str | None, name: str = "observation") -> Encoder:
    """Categories become one-hot, and images channels-last."""
    if isinstance(space, spaces.OneOf):
        encode = encoder(_side_by_side(space), channels_at, name)
        blanks = [*map(create_zero_array, space.spaces)]

        def spread(branch: int, value: Any) -> list[Any]:
            return [branch, *(value if i == branch else x for i, x in enumerate(blanks))]

        return lambda values: encode([spread(*pair) for pair in values])
    if isinstance(space, spaces.Dict | spaces.Tuple):
        named = isinstance(space, spaces.Dict)
        pairs = parts_by_key(space).items()
        parts = {key: encoder(part, channels_at, f"{name}[{key!r}]") for key, part in pairs}

        def encode_parts(values: list[Any]) -> Tree:
            try:
                columns = {key: [value[key] for value in values] for key in parts}
            except (LookupError, TypeError):
                raise InputError(f"{name} must have its space's parts {list(parts)}") from None
            arrays = {key: parts[key](column) for key, column in columns.items()}
            return arrays if named else tuple(arrays.values())

        return encode_parts
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        return lambda values: _one_hot(space, values, name)
    if not isinstance(space, spaces.Box | spaces.MultiBinary):
        raise InputError(
            f"its observations hold a {type(space).__name__}, which has no set shape; "
            "drop it with gymnasium.wrappers.FilterObservation, or turn it into a Box"
        )
    if len(space.shape) == 3 and _channels_first(space.shape, channels_at, name):
        return lambda values: np.moveaxis(_cast(space, values, name), 1, -1)
    return lambda values: _cast(space, values, name)


def byte_bounds(space: spaces.Space, channels_at: str | None) -> ByteBounds:
    """Of the uint8 arrays that `encoder` makes."""

    def extreme(space: spaces.Space, end: str) -> Tree:
        """As an encoded observation [1, ...], with each uint8 Box at that `end`."""
        if isinstance(space, spaces.OneOf):
            return extreme(_side_by_side(space), end)
        if isinstance(space, spaces.Dict | spaces.Tuple):
            parts = {key: extreme(part, end) for key, part in parts_by_key(space).items()}
            return parts if isinstance(space, spaces.Dict) else tuple(parts.values())
        if not isinstance(space, spaces.Box) or space.dtype != np.uint8:
            return np.zeros(1)
        return encoder(space, channels_at)([getattr(space, end)])

    def listed(x: np.ndarray) -> list[int]:
        return x.ravel()[: 1 if np.ptp(x) == 0 else None].tolist()

    lows, highs = (jax.tree.leaves(extreme(space, end)) for end in ("low", "high"))
    ends = enumerate(zip(lows, highs, strict=True))
    return {i: (listed(low), listed(high)) for i, (low, high) in ends if low.dtype == np.uint8}


def _side_by_side(space: spaces.OneOf) -> spaces.Tuple:
    """The number of the branch, and then every branch."""
    return spaces.Tuple([spaces.Discrete(len(space.spaces)), *space.spaces])


def _channels_first(shape: tuple[int, ...], channels_at: str | None, name: str) -> bool:
    """Two equal neighbours are the sides of a square. Otherwise the shorter end is the channels."""
    first, middle, last = shape
    legacy = first <= _FEW_CHANNELS < last
    if channels_at is not None:
        return legacy if channels_at == "legacy" else channels_at == "first"
    if first != last and middle in (first, last):
        answer = middle == last and (first < last or last > _FEW_CHANNELS)
        clear = middle > _FEW_CHANNELS or middle == max(shape)
    else:
        few, many = sorted((first, last))
        answer = legacy or first < min(middle, last)
        clear = few <= _FEW_CHANNELS < many or 2 * few <= min(middle, many)
    if not clear:
        warn(
            f"{name} of shape {shape} is read as {first if answer else last} channels; "
            "say where they are with the option channels_at=first or channels_at=last"
        )
    return answer


def _one_hot(space: Any, values: list[Any], name: str) -> np.ndarray:
    """[B, the sum of the sizes] bool"""
    sizes = np.ravel(space.n if isinstance(space, spaces.Discrete) else space.nvec).astype(int)
    given = np.array([np.ravel(value) for value in values])
    hot, numbers = np.zeros((len(values), sizes.sum()), bool), None
    if given.dtype.kind in "biuf" and given.shape[1] == len(sizes):
        numbers = given.astype(float) - np.ravel(space.start)
    if numbers is None or not (fits := (numbers >= 0) & (numbers < sizes) & (given % 1 == 0)).all():
        value = given[0 if numbers is None else fits.all(axis=1).argmin()].squeeze().tolist()
        space_text = " ".join(str(space).split())
        raise InputError(f"{name} is {value!r:.60}, outside {space_text}; correct one of the two")
    np.put_along_axis(hot, numbers.astype(int) + sizes.cumsum() - sizes, True, axis=1)
    return hot


def _check_large(array: np.ndarray, given: np.ndarray, name: str) -> None:
    """Refuses `array` [B, ...] if it is not finite, or has rounded away how `given` varies."""
    if not np.isfinite(array).all():
        raise InputError(f"{name} holds NaN, None or infinity; give finite numbers")
    if (is_lost := (np.ptp(given, axis=0) >= 0.5) & (array == array[0]).all(axis=0)).any():
        raise InputError(
            f"{name} varies about {given[0, is_lost][0]:.4g} by less than float32 can hold; "
            "subtract that offset, or give it as float32 if the variation does not matter"
        )


def _cast(space: Any, values: list[Any], name: str) -> np.ndarray:
    """[B, ...] in the space's type. Its bounds are not checked: a value beyond them is kept."""
    if shapes := set(map(np.shape, values)) - {space.shape}:
        raise InputError(f"{name} has shape {shapes.pop()}, and its space {space.shape}")
    given = np.array(values)
    with np.errstate(all="ignore"):
        given = given.astype(float) if given.dtype == object else given
        array = given.astype(jax.dtypes.canonicalize_dtype(space.dtype), copy=False)
    if array.dtype.kind == "f":
        if not float(np.abs(array).max(initial=0)) < _WHOLE_IN_FLOAT32:
            _check_large(array, given, name)
    elif array is not given:
        # A resized or grey screen may hold fractions of its 255 levels, which do not matter.
        pixels = array.dtype == np.uint8 and len(space.shape) > 1 and array.max() > 1
        if (changed := array != (np.floor(given) if pixels else given)).any():
            raise InputError(
                f"{name} holds {given[changed][0]}, which does not fit in {array.dtype}; "
                "give its space the dtype float32"
            )
    return array
