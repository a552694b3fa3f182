"""From a command line, with its flag files and `--config.KEY=VALUE`s, to checked flags."""

import re
import typing
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

from absl import flags

from disco._src.cli.flags import Flags
from disco._src.core.errors import InputError, unknown_name
from disco._src.core.paths import user_path
from disco._src.core.settings import parse_value
from disco._src.storage.files import read_text

OVERRIDE = "--config."
_MAX_FLAGFILE_DEPTH = 10
_DEFINERS: dict[Any, Any] = {
    bool: flags.DEFINE_bool,
    float: flags.DEFINE_float,
    tuple[str, ...]: flags.DEFINE_multi_string,
}
# What a shell would act on, and a flag file would take as part of a value.
_SHELL_SYNTAX = {
    r"\s--?[a-z][\w.]*(=|\s|$)": "has several flags; put each on a line of its own",
    r"\\$": "ends in a backslash; leave that out",
    r"\s(#(?!\d)|//)": "ends in a comment; put that on a line of its own",
    r"""^["']|^[^=]*=(["']).*\1$""": "has quotes; leave them out, even around spaces",
    r"^-[^=\s]*\s": "has a space after the flag's name; write --name=value",
    r"\$[{(A-Z]": "has a shell variable, which is not expanded; write out its value",
}

FlagsT = TypeVar("FlagsT", bound=Flags)


class _Line(str):
    """An argument from a flag file, which a later one may replace."""


def flag_fields(flags_type: type[Flags]) -> dict[str, Any]:
    return {name: field for name, field in flags_type.model_fields.items() if not field.exclude}


def parse(flags_type: type[FlagsT], arguments: Sequence[str], keys: Mapping[str, Any]) -> FlagsT:
    """`keys` are the command's `--config.KEY`s with their defaults, if it takes any."""
    _refuse_dropped(arguments, keys)
    fields, values = flag_fields(flags_type), flags.FlagValues()
    values.set_gnu_getopt()  # Flags may follow operands.
    for name, field in fields.items():
        _DEFINERS.get(field.annotation, flags.DEFINE_string)(name, None, "", flag_values=values)
    pairs = list(_take_valued(arguments, lambda name: bool(keys) and name.startswith(OVERRIDE)))
    try:
        _, *operands = values(["disco", *(name for name, value in pairs if value is None)])
    except flags.UnrecognizedFlagError as error:
        known = [*(f"--{name}" for name in fields), *keys]
        raise unknown_name("flag", f"--{error.flagname}", known, "--help lists them") from error
    except flags.Error as error:
        raise InputError(str(error)) from error

    given = {name: values[name].value for name in fields if values[name].present}
    for name, value in given.items():
        kind = fields[name].annotation
        if isinstance(value, str) and str not in (kind, *typing.get_args(kind)):
            given[name] = parse_value(value)  # So 1e6 is an integer.
    overrides = {name.removeprefix(OVERRIDE): value for name, value in pairs if value is not None}
    return flags_type.from_dict(given | {"operands": operands, "overrides": overrides}, "--")


def _refuse_dropped(arguments: Sequence[str], keys: Mapping[str, Any]) -> None:
    """A repeated flag keeps its last value. Where one may well mean both, that must be clear."""

    def holds_names(key: str) -> bool:
        return isinstance(keys.get(key), tuple) and all(isinstance(x, str) for x in keys[key])

    typed = [x for x in arguments if not isinstance(x, _Line)]
    given: dict[str, str] = {}
    for name, value in _take_valued(typed, holds_names):
        if value is None or parse_value(value) == ():
            given.pop(name, None)
        elif (first := given.setdefault(name, value)) != value:
            raise InputError(f"{name} is given twice; for both, write {name}={first},{value}")


def expand_flagfiles(arguments: Sequence[str], depth: int = 0) -> Iterator[str]:
    """As absl does, but for files from any editor, and refusing lines meant for a shell."""
    for argument, path in _take_valued(arguments, lambda name: name == "--flagfile"):
        if path is None:
            yield argument
        elif depth == _MAX_FLAGFILE_DEPTH:
            raise InputError(f"flag files include each other in a loop, at {path}")
        else:
            yield from expand_flagfiles(list(_read_flagfile(path)), depth + 1)


def _read_flagfile(path: str) -> Iterator[str]:
    lines = map(str.strip, read_text(user_path(path)).splitlines())
    for number, line in enumerate(lines, start=1):
        if not line or line.startswith(("#", "//")):
            continue
        # A setting that is a Python literal may have Python's quotes and comments.
        value = line.partition("=")[2].strip()
        literal = (
            line.startswith((OVERRIDE, "--steps=", "--seeds=")) and parse_value(value) != value
        )
        for pattern, fault in _SHELL_SYNTAX.items():
            if not literal and re.search(pattern, line):
                raise InputError(f"line {number} of {path}, `{line}`, {fault}")
        yield _Line(line)


def _take_valued(
    arguments: Sequence[str], wanted: Callable[[str], bool]
) -> Iterator[tuple[str, str | None]]:
    """Pairs each wanted flag with its value, after `=` or a space, and the rest with None."""
    remaining = iter(arguments)
    for argument in remaining:
        name, equals, value = argument.partition("=")
        if wanted(name) and not equals and (value := next(remaining, "--")).startswith("--"):
            raise InputError(f"{name} needs a value, as in {name}=VALUE")
        yield (name, value) if wanted(name) else (argument, None)
