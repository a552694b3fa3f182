"""Reads the JSON objects of a chat key by key, so that whatever was not read can be named."""

import dataclasses
import functools
import json
from typing import Any

import pydantic

from disco._src.core.errors import InputError

_COERCION = pydantic.ConfigDict(allow_inf_nan=False, coerce_numbers_to_str=True)


@dataclasses.dataclass
class Ledger:
    """What the import of one record left out or changed."""

    opened: list["Fields"] = dataclasses.field(default_factory=list)
    notes: list[str] = dataclasses.field(default_factory=list)

    def unread(self) -> list[str]:
        """Paths such as `messages[].logprobs`."""
        paths = ((*fields.path, key) for fields in self.opened for key in fields.left)
        spelt = ("".join(f".{x}" if isinstance(x, str) else "[]" for x in path) for path in paths)
        return list(dict.fromkeys(path[1:] for path in spelt))


class Fields:
    """A JSON object whose keys are taken out as they are read. A null is an absent key."""

    def __init__(self, value: Any, ledger: Ledger, path: tuple[str | int, ...] = ()) -> None:
        self.ledger, self.path = ledger, path
        if not isinstance(value := parsed(value), dict):
            raise self.error("write a JSON object here")
        # Tables also write NaN for a missing cell, but a reward of NaN is a fault.
        self.left = {k: x for k, x in value.items() if x is not None and (x == x or k == "reward")}
        ledger.opened.append(self)

    def which(self, *keys: str) -> str:
        """The first of `keys` with a value, or else with an empty one, or else ""."""
        present = (key for key in keys if key in self.left)
        return min(present, key=lambda key: self.left[key] in ("", [], {}), default="")

    def take(self, *keys: str, kind: Any = None) -> Any:
        """One value that has several spellings, or None. A spelling that disagrees stays unread."""
        value = self.left.get(key := self.which(*keys))
        for other in keys:
            if other in self.left and self.left[other] in (value, "", [], {}):
                del self.left[other]
        try:
            return value if kind is None or value is None else _adapter(kind).validate_python(value)
        except pydantic.ValidationError as error:
            raise self.error(error.errors()[0]["msg"], key) from None

    def open(self, value: Any, *path: str | int) -> "Fields":
        return Fields(value, self.ledger, (*self.path, *path))

    def child(self, *keys: str) -> "Fields":
        key = self.which(*keys)
        return self.open(self.take(*keys) or {}, key)

    def children(self, *keys: str) -> list["Fields"]:
        key = self.which(*keys)
        return self.open_all(self.take(*keys), key)

    def open_all(self, value: Any, key: str) -> list["Fields"]:
        """A list of objects, or a lone one. Tables often hold either as JSON text."""
        items = value if isinstance(value := parsed(value) or [], list) else [value]
        return [self.open(item, key, i) for i, item in enumerate(items) if item is not None]

    def note(self, change: str) -> None:
        self.ledger.notes.append(change)

    def error(self, advice: str, *path: str) -> InputError:
        where = ".".join(map(str, (*self.path, *path)))
        return InputError(f"{where}: {advice}" if where else advice)


@functools.cache
def _adapter(kind: Any) -> pydantic.TypeAdapter[Any]:
    return pydantic.TypeAdapter(kind, config=_COERCION)


def parsed(value: Any) -> Any:
    """What JSON text holds. Any other value is given back."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        return value


def as_text(value: Any) -> str:
    if value is None or isinstance(value, str):
        return value or ""
    return json.dumps(value, ensure_ascii=False)


def without_nulls(value: Any) -> Any:
    """At every depth, but for the two keys of a JSON schema whose value may be null."""
    if isinstance(value, dict):
        kept = (key for key in value if value[key] is not None or key in ("default", "const"))
        return {key: without_nulls(value[key]) for key in kept}
    return list(map(without_nulls, value)) if isinstance(value, list) else value
