"""Finds where a Gymnasium environment gives its legal actions, and reads them as flags."""

import re
from collections.abc import Iterator, Mapping, Set
from typing import Any, NamedTuple

import gymnasium
import numpy as np
from gymnasium import spaces, wrappers

from disco._src.core.errors import InputError, describe
from disco._src.core.spaces import ActionSpace, Box, parts_of
from disco._src.envs.adapters.gymnasium.actions import part_sizes, parts_by_key
from disco._src.envs.adapters.gymnasium.wrappers import layers

_NAMES = re.compile(
    r"(get_)?((valid|legal|avail|available|allowed)_(actions|moves|(actions?_)?masks?)"
    r"|actions?_masks?)"
)
# Gymnasium, sb3-contrib, RLlib and PettingZoo define these. Any other name may mean something else.
_STANDARD = ("action_mask", "action_masks")
_TO_IGNORE = "the option use_action_mask=False ignores it"


class Seen(NamedTuple):
    """One environment, and what its last reset or step returned."""

    env: gymnasium.Env
    observation: Any
    info: Mapping[str, Any]


class _Source(NamedTuple):
    place: str  # A field of Seen.
    name: str

    def __str__(self) -> str:
        return f"env.{self.name}" if self.place == "env" else f"{self.place}[{self.name!r}]"

    def get(self, seen: Seen) -> Any:
        if self.place != "env":
            return getattr(seen, self.place).get(self.name)
        value = seen.env.get_wrapper_attr(self.name)
        return value() if callable(value) else value


class MaskReader:
    """Picks its sources from a first reset. An action is legal if all of them allow it.

    `wanted` is the option use_action_mask: a bool, or the name of the one source to read.
    `discretize` and `factored` are the options that `space` was made with.
    """

    def __init__(
        self,
        first: Seen,
        space: ActionSpace,
        wanted: bool | str,
        discretize: int | None,
        factored: bool | None,
    ):
        if isinstance(space, Box) and isinstance(wanted, str):
            raise InputError("real-valued actions cannot have an action mask")
        wanted, num_actions = False if isinstance(space, Box) else wanted, space.policy_size
        self._space, self._wanted = first.env.action_space, wanted
        self._is_factored = parts_of(space) is not None
        self._is_combined_by_choice = factored is not None and not factored
        self._discretize = discretize
        self._everything = np.ones(num_actions, bool)
        self._sizes = [num_actions]  # Of each part of an action.
        if self._is_factored or not isinstance(self._space, spaces.Box):
            self._sizes = list(part_sizes(self._space, discretize))
        self._known = set(first.info)
        self._sources: list[_Source] = []
        unread = {}
        for source in self._candidates(first):
            try:
                self._try(source, first)
                self._sources.append(source)
            except Exception as error:
                unread[source] = describe(error)
        if self._sources:
            return
        for source, reason in unread.items():
            raise InputError(f"{source} cannot be read as an action mask: {reason}; {_TO_IGNORE}")
        if isinstance(wanted, str):
            raise InputError(f"use_action_mask: no key or attribute {wanted!r} exists after reset")
        inner = getattr(first.env.unwrapped, "observation_space", None)
        if wanted and isinstance(inner, spaces.Dict) and "action_mask" in inner.spaces:
            raise InputError(
                "a wrapper hides observation['action_mask']: copy it to info['action_mask'] "
                f"first; {_TO_IGNORE}"
            )

    def read(self, seen: Seen, final: bool) -> np.ndarray | None:
        """[A] bool, or None if it has no mask. Nothing is taken in a `final` state."""
        if not self._sources:
            for name in seen.info if self._wanted else ():
                if name not in self._known and _NAMES.fullmatch(str(name)):
                    raise InputError(f"info[{name!r}] must be given from reset on; {_TO_IGNORE}")
            return None
        legal = self._everything
        for source in self._sources:
            try:
                if source.place == "info" and source.name not in seen.info:
                    raise InputError(
                        "it is missing from a later info: give it after every reset and step, "
                        "as None where all actions are legal"
                    )
                legal = legal & self._flags(source, source.get(seen))
                if not legal.any():
                    raise InputError(
                        "it allows no action though the episode goes on: mark legal actions "
                        "True, and end the episode or allow a pass when there is none"
                    )
            except Exception as error:
                if final:  # Other libraries never ask here, so there may be no answer.
                    return self._everything
                raise InputError(f"{source}: {describe(error)}; {_TO_IGNORE}") from error
        return legal

    def _candidates(self, first: Seen) -> list[_Source]:
        keys = first.observation if isinstance(first.observation, Mapping) else {}
        attributes = sorted({name for layer in layers(first.env) for name in dir(layer)})
        places = {"info": first.info, "observation": keys, "env": attributes}
        sources = [_Source(place, name) for place, names in places.items() for name in names]
        if isinstance(self._wanted, str) or not self._wanted:
            return [source for source in sources if source.name == self._wanted]
        sources = [source for source in sources if _NAMES.fullmatch(str(source.name))]
        if "obs" in keys and "mask" in keys:  # Tianshou's way.
            sources.append(_Source("observation", "mask"))
        return [source for source in sources if source.name in _STANDARD] or sources

    def _try(self, source: _Source, first: Seen) -> None:
        """Raises unless the source can be read, and is known to speak of the agent's actions."""
        insist = f"if it is the agent's mask, add the option use_action_mask={source.name}"
        for layer in layers(first.env) if self._wanted is True else ():
            if source.place == "env" and hasattr(layer, source.name):
                if source.name not in _STANDARD and not callable(getattr(layer, source.name)):
                    raise InputError(insist)
                break
            if _changes_actions(layer) and _comes_from_beneath(source, layer):
                raise InputError(f"{type(layer).__name__} changes the actions; {insist}")
        self._flags(source, source.get(first))

    def _flags(self, source: _Source, mask: Any) -> np.ndarray:
        """[A] bool. None allows everything."""
        if mask is None:
            return self._everything
        if parts_by_key(self._space) and _mirrors(self._space, mask):
            mask = tuple(self._by_leaf(self._space, mask))
        sizes, count, parts = self._sizes, len(self._everything), _parts(mask)
        flat, lengths = np.concatenate(parts), [len(part) for part in parts]
        if flat.dtype.kind not in "biuf":
            raise InputError(f"it must hold flags or action numbers, not {flat.dtype.name}")
        if isinstance(self._space, spaces.Discrete) and self._lists_actions(source, flat):
            return np.isin(np.arange(count) + int(self._space.start), flat)
        if not (flat >= 0).all():
            raise InputError("it must hold flags; for one that is added to logits, give mask == 0")
        if self._is_factored:
            if lengths not in (sizes, [sum(sizes)]):
                raise InputError(f"it must hold one mask for each part, of lengths {sizes}")
            of_values = self._everything[sum(sizes) :]
            return np.concatenate([*_by_part(flat, sizes), of_values]) & flat.any()
        by_part = len(sizes) > 1 and lengths in (sizes, [sum(sizes)])
        joint = len(flat) == count and len(set(lengths)) == 1
        # Both fit sizes [2, 2]. In info only a sequence of parts, Gymnasium's form, is clear.
        unclear = lengths != sizes or isinstance(mask, np.ndarray)
        if by_part and joint and unclear and source.place == "info":
            if not self._is_combined_by_choice:
                raise InputError(
                    "add the option factored=True if it holds a mask for each part of an action, "
                    f"or factored=False if it holds a flag for each of the {count} combinations"
                )
        elif by_part:
            legal = np.array(flat.any())
            for part in _by_part(flat, sizes):
                legal = np.logical_and.outer(legal, part)
            return legal.ravel()
        if not joint:
            other = f", or a tuple of masks of lengths {sizes}" if len(sizes) > 1 else ""
            raise InputError(f"it must hold one flag for each of the {count} actions{other}")
        return flat > 0

    def _by_leaf(self, space: spaces.Space, mask: Any) -> Iterator[np.ndarray]:
        """The flags of each discrete part, from a `mask` that is nested as `space` is."""
        sizes = part_sizes(space, self._discretize)
        if mask is None or not sizes:
            yield from (np.ones(size, bool) for size in sizes)
        elif not (parts := parts_by_key(space)):
            yield from _parts(mask)
        elif not _mirrors(space, mask):
            raise InputError(f"it must hold a mask or None for each of the parts {list(parts)}")
        else:
            if isinstance(space, spaces.OneOf):
                yield np.ones(len(parts), bool)
            for key, part in parts.items():
                its = mask.get(key) if isinstance(mask, Mapping) else mask[key]
                yield from self._by_leaf(part, its)

    def _lists_actions(self, source: _Source, flat: np.ndarray) -> bool:
        """Whether `flat` holds action numbers. Unlike three or more flags, those never repeat."""
        count, named_mask = len(self._everything), "mask" in source.name
        if flat.dtype == bool or (named_mask and not (len(flat) == count and flat.max() > 1)):
            return False
        numbers = (flat - getattr(self._space, "start", 0)).tolist()
        if not named_mask and count == len(flat) == 2 and numbers != [0, 1]:
            raise InputError("give flags as booleans, or action numbers in rising order")
        listed = len(set(numbers) & set(range(count))) == len(flat)
        if listed and named_mask:
            raise InputError("it lists action numbers: give flags, or call it legal_actions")
        return listed


def _mirrors(space: spaces.Space, mask: Any) -> bool:
    """Whether `mask` has an entry for each space in a composite. A dictionary may lack some."""
    parts = parts_by_key(space)
    if isinstance(mask, Mapping):
        return mask.keys() <= parts.keys()
    is_nested = isinstance(mask, tuple | list) and not any(map(np.isscalar, mask))
    return is_nested and len(mask) == len(parts) and not isinstance(space, spaces.Dict)


def _changes_actions(layer: Any) -> bool:
    """A sticky action is an earlier one, so the numbers keep their meaning."""
    return isinstance(layer, gymnasium.ActionWrapper) and type(layer) is not wrappers.StickyAction


def _comes_from_beneath(source: _Source, layer: gymnasium.Wrapper) -> bool:
    """Whether the mask passes through this wrapper, which has no `step` to translate it in."""
    if source.place == "env":
        return True
    if type(layer).step is not gymnasium.ActionWrapper.step:
        return False
    inner = getattr(Seen(layer.env, *layer.env.reset()), source.place)
    return isinstance(inner, Mapping) and source.name in inner


def _by_part(flat: np.ndarray, sizes: list[int]) -> list[np.ndarray]:
    parts = np.split(flat > 0, np.cumsum(sizes[:-1], dtype=int))
    for part in parts:
        part[0] |= not part.any()  # Gymnasium's default for a part with no choice.
    return parts


def _parts(mask: Any) -> list[np.ndarray]:
    """The innermost rows of nested sequences or of an array."""
    if not isinstance(mask, tuple | list):
        mask = list(mask) if isinstance(mask, Set) else np.atleast_1d(mask)
    if len(mask) and np.iterable(mask[0]) and not isinstance(mask[0], str | Mapping):
        return [row for part in mask for row in _parts(part)]
    return [np.array(list(mask) if getattr(mask, "dtype", None) == np.object_ else mask)]
