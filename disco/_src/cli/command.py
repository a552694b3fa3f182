"""The one way that every command starts, gives help and fails."""

import dataclasses
import gc
import os
import signal
import sys
import textwrap
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax

from disco._src.cli import parsing
from disco._src.cli.flags import Flags, ProcessFlags
from disco._src.core.errors import InputError, describe, is_out_of_memory
from disco._src.core.settings import Settings
from disco._src.runs.process import prepare_process
from disco._src.runs.run_record import recording_arguments
from disco._src.runtime import collector, processes
from disco._src.runtime.caching import memo
from disco._src.runtime.progress import warnings_as_lines
from disco._src.runtime.signals import Stopped, stopping_at_once

_HELP = {"-h", "-help", "--help", "--helpshort", "--helpfull"}


class Entry(NamedTuple):
    """A flag or a config key, as the help lists it."""

    name: str
    default: Any
    text: str


@dataclasses.dataclass(frozen=True)
class Command:
    """Call it with the command line's arguments. It returns the exit status."""

    description: str
    flags_type: type[Flags]
    config_types: Mapping[str, type[Settings]]  # By the prefix of their keys, for `--helpfull`.
    run: Callable[[Any], int | None]
    takes_operands: bool = False

    def __call__(self, arguments: Sequence[str] | None = None) -> int:
        arguments = sys.argv[1:] if arguments is None else arguments
        collector.freeze_imports()
        try:
            arguments = list(parsing.expand_flagfiles(arguments))
            if _HELP & set(arguments):
                print(self._help(with_keys="--helpfull" in arguments))
                return 0
            flags = self.parse(arguments)
            prepare_process()
            with stopping_at_once(), warnings_as_lines(), recording_arguments(arguments):
                if isinstance(flags, ProcessFlags):
                    processes.join(**flags.pick(*parsing.flag_fields(ProcessFlags)))
                status = self.run(flags) or 0
            if memo.is_on():  # So no object of the user's waits to be closed by a collection.
                gc.freeze()  # Or the exit would walk them all.
            return status
        except InputError as error:
            return fail(str(error), 2)
        except Exception as error:
            if is_out_of_memory(error):
                return fail(f"out of memory; try smaller sizes ({describe(error):.300})", 1)
            if isinstance(error, OSError):
                return fail(f"{error.filename}: {error.strerror}" if error.filename else error, 1)
            if isinstance(error, jax.errors.JaxRuntimeError) and jax.distributed.is_initialized():
                return fail(f"another process may have failed ({describe(error)})", 1)
            raise
        except KeyboardInterrupt as interrupt:
            stop = interrupt if isinstance(interrupt, Stopped) else Stopped(signal.SIGINT)
            but = " but without --overwrite" if "--overwrite" in arguments else ""
            message = f"Stopped. To go on, give the same command and --workdir{but}."
            return _leave(message, 128 + stop.signal_number, alone=not stop.together)

    def parse(self, arguments: Sequence[str]) -> Any:
        keys = {x.name: x.default for x in self.key_entries()}
        flags = parsing.parse(self.flags_type, arguments, keys)
        if flags.operands and not self.takes_operands:
            stray = flags.operands[0]
            raise InputError(f"unexpected argument {stray!r}; flags look like --name=value")
        return flags

    def flag_entries(self) -> list[Entry]:
        entries = []
        for name, field in parsing.flag_fields(self.flags_type).items():
            default, text = field.default, field.description
            if isinstance(default, tuple):
                default, text = ",".join(default) or None, f"{text} It may be given several times."
            entries.append(Entry(f"--{name}", default, text))
        entries.append(Entry("--flagfile", None, "A file of further flags, one on each line."))
        if self.config_types:
            text = "Changes one setting. --helpfull lists every key."
            entries.append(Entry(f"{parsing.OVERRIDE}KEY=VALUE", None, text))
        return entries

    def key_entries(self) -> list[Entry]:
        return [
            Entry(parsing.OVERRIDE + key, field.default, field.description or "")
            for prefix, settings_type in self.config_types.items()
            for key, field in settings_type.fields_by_key(prefix).items()
        ]

    def _help(self, with_keys: bool) -> str:
        lines = [self.description.strip(), "", "Flags:"]
        for name, default, text in self.flag_entries() + self.key_entries() * with_keys:
            lines.append(f"  {name}" if default is None else f"  {name}={default}")
            lines.append(textwrap.indent(textwrap.fill(text, 110), " " * 6))
        return "\n".join(lines)


def fail(message: object, status: int) -> int:
    return _leave("error: " + " ".join(str(message).split()), status, alone=True)


def _leave(message: str, status: int, alone: bool) -> int:
    print(message, file=sys.stderr, flush=True)
    if alone and jax.distributed.is_initialized():
        os._exit(status)  # An orderly exit would wait for processes that are waiting for this one.
    return status
