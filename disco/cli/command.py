"""The one way that every command parses its flags and fails."""

import dataclasses
import sys
import textwrap
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import jax
from absl import flags

from disco import compilation
from disco.cli.config import read_text
from disco.cli.progress import say
from disco.errors import InputError, describe, unknown_name
from disco.settings import Settings
from disco.storage.download import cache_dir

Overrides: TypeAlias = dict[str, str]  # The text of each `--config.KEY=VALUE`, by KEY.

_OVERRIDE = "--config."
_MAX_FLAGFILE_DEPTH = 10


@dataclasses.dataclass(frozen=True)
class Command:
    """Call it with the command line's arguments. It returns the exit status."""

    description: str
    define_flags: Callable[[flags.FlagValues], None]
    config_types: Mapping[str, type[Settings]]  # By the prefix of their keys, for `--helpfull`.
    run: Callable[[flags.FlagValues, Overrides], None]

    def __call__(self, arguments: Sequence[str] | None = None) -> int:
        try:
            self._parse_and_run(sys.argv[1:] if arguments is None else arguments)
        except (InputError, flags.Error) as error:
            return _fail(str(error), 2)
        except OSError as error:
            return _fail(f"{error.filename}: {error.strerror}" if error.filename else str(error), 1)
        except (MemoryError, jax.errors.JaxRuntimeError) as error:
            if not isinstance(error, MemoryError) and "RESOURCE_EXHAUSTED" not in str(error):
                raise
            return _fail(f"out of memory; try smaller sizes ({describe(error)})", 1)
        except KeyboardInterrupt:
            return _fail("interrupted; what was finished is in the work directory", 130)
        return 0

    def _parse_and_run(self, arguments: Sequence[str]) -> None:
        values = flags.FlagValues()
        self.define_flags(values)
        flags.DEFINE_string("workdir", None, "The directory to write to.", values)
        flags.DEFINE_bool("overwrite", False, "Replace results that are already there.", values)

        arguments = _expand_flagfiles(arguments)
        if {"-h", "-help", "--help", "--helpshort", "--helpfull"} & set(arguments):
            print(self._help(values, with_keys="--helpfull" in arguments))
            return
        arguments, overrides = _take_overrides(arguments)
        try:
            _, *stray = values(["disco", *arguments])
        except flags.UnrecognizedFlagError as error:
            known = [f"--{name}" for name in values] + [_OVERRIDE + key for key in self._keys()]
            raise unknown_name("flag", f"--{error.flagname}", known) from error
        if stray:
            raise InputError(f"unexpected argument {stray[0]!r}; flags look like --name=value")
        compilation.prepare_process(cache_dir() / "jax")
        self.run(values, overrides)

    def _keys(self) -> dict[str, Any]:
        return {
            key: field
            for prefix, settings_type in self.config_types.items()
            for key, field in settings_type.fields_by_key(prefix).items()
        }

    def _help(self, values: flags.FlagValues, with_keys: bool) -> str:
        entries = [(f"--{name}", values[name].default, values[name].help) for name in values]
        entries += [
            ("--config.KEY=VALUE", None, "Changes one setting. --helpfull lists every key."),
            ("--flagfile", None, "A file of further flags, one on each line."),
        ]
        if with_keys:
            entries += [(_OVERRIDE + k, f.default, f.description) for k, f in self._keys().items()]
        lines = [self.description.strip(), "", "Flags:"]
        for name, default, text in entries:
            lines.append(f"  {name}" if default in (None, []) else f"  {name}={default}")
            for paragraph in text.splitlines():
                lines += textwrap.wrap(
                    paragraph, 96, initial_indent=" " * 6, subsequent_indent=" " * 6
                )
        return "\n".join(lines)


def required(values: flags.FlagValues, name: str) -> Any:
    if not values[name].value:
        raise InputError(f"--{name} is required; see --help")
    return values[name].value


def _fail(message: str, status: int) -> int:
    say("error: " + " ".join(message.split()))
    return status


def _take_valued(
    arguments: Sequence[str], wanted: Callable[[str], bool]
) -> list[tuple[str, str | None]]:
    """Pairs each wanted flag with its value, after `=` or a space, and the rest with None."""
    pairs: list[tuple[str, str | None]] = []
    remaining = iter(arguments)
    for argument in remaining:
        name, equals, value = argument.partition("=")
        if not wanted(name):
            pairs.append((argument, None))
            continue
        if not equals and (value := next(remaining, "--")).startswith("--"):
            raise InputError(f"{name} needs a value, as in {name}=VALUE")
        pairs.append((name, value))
    return pairs


def _take_overrides(arguments: Sequence[str]) -> tuple[list[str], Overrides]:
    pairs = _take_valued(arguments, lambda name: name.startswith(_OVERRIDE))
    overrides = {name.removeprefix(_OVERRIDE): value for name, value in pairs if value is not None}
    return [name for name, value in pairs if value is None], overrides


def _expand_flagfiles(arguments: Sequence[str], depth: int = 0) -> list[str]:
    """As absl does, but before the overrides are taken out, and for files from any editor."""
    expanded = []
    for argument, path in _take_valued(arguments, lambda name: name == "--flagfile"):
        if path is None:
            expanded.append(argument)
            continue
        if depth == _MAX_FLAGFILE_DEPTH:
            raise InputError(f"flag files include each other in a loop, at {path}")
        lines = (line.strip() for line in read_text(Path(path).expanduser()).splitlines())
        kept = [line for line in lines if line and not line.startswith(("#", "//"))]
        expanded += _expand_flagfiles(kept, depth + 1)
    return expanded
