"""The base of every group of settings: frozen, typed, bounded and documented."""

import ast
import fnmatch
import json
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Annotated, Any, Self, TypeAlias

import pydantic

from disco._src.core.errors import IdleSettingError, InputError, shown, unknown_name, warn
from disco._src.core.paths import without_folder


def _refuse_truth_value(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("should be a number")
    return value


def _as_sequence(value: Any) -> Any:
    # People type `64` or `(64)` for the tuple `(64,)`.
    return value if isinstance(value, list | tuple) else (value,)


_NUMBER = pydantic.BeforeValidator(_refuse_truth_value)
ONE_OR_MORE = pydantic.BeforeValidator(_as_sequence)

Size = Annotated[int, pydantic.Field(ge=1, le=2**20), _NUMBER]
Sizes = Annotated[tuple[Size, ...], ONE_OR_MORE]
Count = Annotated[int, pydantic.Field(ge=0, le=2**31 - 1), _NUMBER]
PositiveCount = Annotated[int, pydantic.Field(ge=1, le=2**31 - 1), _NUMBER]
Real = Annotated[float, _NUMBER]
Positive = Annotated[float, pydantic.Field(gt=0), _NUMBER]
NonNegative = Annotated[float, pydantic.Field(ge=0), _NUMBER]
Fraction = Annotated[float, pydantic.Field(ge=0, le=1), _NUMBER]
Decay = Annotated[float, pydantic.Field(ge=0, lt=1), _NUMBER]
# JSON stores a number that is not finite as null.
Measured = Annotated[float, pydantic.BeforeValidator(lambda x: float("nan") if x is None else x)]

# Rows of: patterns of keys, parted by spaces; whether those keys cannot act; and why not.
Idle: TypeAlias = Sequence[tuple[str, bool, str]]


class Settings(pydantic.BaseModel):
    """Subclass this and list the fields. The string under each field is its help text."""

    model_config = pydantic.ConfigDict(
        frozen=True,
        extra="forbid",
        allow_inf_nan=False,
        use_attribute_docstrings=True,
        defer_build=True,
    )

    @classmethod
    def defaults(cls) -> dict[str, Any]:
        """What a stored file means by a key that it lacks, which a later version added."""
        return cls.model_construct().model_dump()

    @classmethod
    def from_dict(cls, values: Mapping[str, Any], prefix: str = "") -> Self:
        """Checks and converts `values`. Errors name the key, with `prefix` before it."""
        try:
            return cls.model_validate(values)
        except pydantic.ValidationError as error:
            problem = error.errors()[0]
        path = [part for part in problem["loc"] if isinstance(part, str)]
        key = (prefix + ".".join(path)).rstrip(".")
        if problem["type"] == "extra_forbidden":
            if "." in path[-1] and key in cls.fields_by_key(prefix):
                raise InputError(f"{path[-1]!r} is one key here; nest each part in the one before")
            raise unknown_name("config key", key, cls.fields_by_key(prefix))
        if problem["type"] == "model_type":
            raise InputError(f"{key} is a group of settings, not one value")
        reason = problem["msg"].removeprefix("Value error, ").removeprefix("Input ")
        if isinstance(problem["input"], Mapping):
            raise InputError(f"{key}: {reason}" if key else reason)
        raise InputError(f"{key} = {shown(problem['input'])}: {reason}")

    @classmethod
    def fields_by_key(cls, prefix: str = "") -> dict[str, pydantic.fields.FieldInfo]:
        """Every setting, nested ones too, by its dotted key."""
        fields: dict[str, pydantic.fields.FieldInfo] = {}
        for name, field in cls.model_fields.items():
            if isinstance(field.default, Settings):
                fields |= field.default.fields_by_key(f"{prefix}{name}.")
            else:
                fields[prefix + name] = field
        return fields

    def _idle(self) -> Idle:
        """Subclasses list the settings that others can switch off."""
        return []

    def idle(self, prefix: str, more: Idle = ()) -> dict[str, str]:
        """By key, a sentence on each setting that differs from its default, and yet cannot act."""
        found: dict[str, str] = {}
        for patterns, reason in ((keys, why) for keys, idle, why in [*self._idle(), *more] if idle):
            values = flatten(self.model_dump())
            defaults = flatten(self.defaults())
            for key in (k for part in patterns.split() for k in fnmatch.filter(values, part)):
                if values[key] != defaults.get(key):
                    sentence = f"{prefix}{key} = {values[key]} has no effect, because {reason}"
                    found.setdefault(prefix + key, sentence)
        return found

    def warn_of_idle(self, prefix: str) -> None:
        for sentence in self.idle(prefix).values():
            warn(sentence)

    def updated(self, changes: Mapping[str, Any], prefix: str = "") -> Self:
        """A checked copy with `changes`, which may be nested and partial."""
        return self.from_dict(merge(self.model_dump(), changes), prefix)


def refuse_idle(uses: Sequence[Mapping[str, str]], given: Collection[str]) -> None:
    """Refuses a `given` key that is idle in all of its `uses`, each from `Settings.idle`."""
    for key in sorted(given):
        if uses and all(key in idle for idle in uses):
            raise IdleSettingError(f"{uses[0][key]}; leave it out, or change that")


def is_off(value: Any) -> bool:
    """Whether a setting is None or 0, as far as is known while tracing."""
    return value is None or (isinstance(value, int | float) and value == 0)


def merge(base: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """Lays one nested dictionary over another."""
    merged = dict(base)
    for key, value in changes.items():
        both_nested = isinstance(value, Mapping) and isinstance(merged.get(key), Mapping)
        merged[key] = merge(merged[key], value) if both_nested else value
    return merged


def nested(values: Mapping[str, Any]) -> dict[str, Any]:
    """The inverse of `flatten`: each dotted key, at any depth, becomes dictionaries."""
    whole: dict[str, Any] = {}
    for key, value in values.items():
        value = nested(value) if isinstance(value, Mapping) else value
        for part in reversed(key.split(".")):
            value = {part: value}
        whole = merge(whole, value)
    return whole


def flatten(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested settings by dotted key, with tuples as the lists that JSON makes of them."""
    flat: dict[str, Any] = {}
    for key, value in values.items():
        if isinstance(value, Mapping):
            flat |= flatten(value, f"{prefix}{key}.")
        else:
            flat[prefix + key] = json.loads(json.dumps(value))
    return flat


def differences(
    old: Mapping[str, Any], new: Mapping[str, Any], ignored: Collection[str] = ()
) -> list[str]:
    """A phrase for each key whose value differs. A file of code may have moved to any folder."""
    old, new = flatten(old), flatten(new)
    return [
        f"{key} ({old.get(key)} there, {new.get(key)} here)"
        for key in old | new
        if key not in ignored and _unplaced(old.get(key)) != _unplaced(new.get(key))
    ]


def _unplaced(value: Any) -> Any:
    return without_folder(value) if isinstance(value, str) else value


def split_values(text: str) -> list[str]:
    """Splits at commas, but not inside brackets or before an environment's `option=value`."""
    parts, depth = [""], 0
    for position, character in enumerate(text):
        depth += (character in "([{") - (character in ")]}")
        if character == "," and depth == 0 and not re.match(r"\s*\w+\s*=", text[position + 1 :]):
            parts.append("")
        else:
            parts[-1] += character
    return [part.strip() for part in parts if part.strip()]


def parse_options(text: str, as_text: Collection[str] = ()) -> dict[str, Any]:
    """`a=1,b=(2, 3)` as a dictionary. Only a comma that opens another option splits.

    The keys `as_text` hold names, which stay as they are typed even if they look like numbers.
    """
    options: dict[str, Any] = {}
    for option in filter(None, re.split(r",\s*(?=[\w-]+\s*=)", text)):
        key, _, typed = map(str.strip, option.partition("="))
        value = parse_value(typed)
        if key in as_text and not isinstance(value, str):
            value = typed
        if options.get(key, value) != value:
            raise InputError(f"{text} gives {key} twice, with different values")
        options[key] = value
    return options


def parse_value(text: str) -> Any:
    """A value as typed on a command line: a Python literal, or else the text itself."""
    words = {"true": True, "false": False, "none": None, "null": None}
    text = text.strip()
    if text.lower() in words:
        return words[text.lower()]
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return text
