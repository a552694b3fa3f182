"""The `disco` command of an installed package: `disco meta_train --config=smoke ...`."""

import dataclasses
import re
import sys
from collections.abc import Sequence

from disco._src.cli import (
    analyze,
    convert,
    evaluate,
    meta_train,
    play,
    quickstart,
    report,
    sweep,
    train_lm,
    train_offline,
    tune,
    view,
)
from disco._src.cli.command import fail
from disco._src.core.errors import unknown_name
from disco._src.core.version import __version__

COMMANDS = {
    module.__name__.rpartition(".")[2]: module.main
    for module in (
        quickstart,
        meta_train,
        evaluate,
        tune,
        analyze,
        sweep,
        report,
        view,
        convert,
        train_offline,
        play,
        train_lm,
    )
}


def main(arguments: Sequence[str] | None = None) -> int:
    name, *rest = (sys.argv[1:] if arguments is None else arguments) or ["--help"]
    if name == "--version":
        print(__version__)
        return 0
    if name in ("-h", "--help", "help"):
        print("usage: disco COMMAND [FLAGS]. Each command has a --help of its own.\n")
        for name, command in COMMANDS.items():
            print(f"{name}\n    {command.description.splitlines()[0]}")
        return 0
    if name not in COMMANDS:
        return fail(str(unknown_name("command", name, COMMANDS)), 2)
    if "" not in sys.path:  # As under `python -m`, users' modules are found where they work.
        sys.path.append("")
    command = COMMANDS[name]
    description = re.sub(r"(python -m )?experiments\.", "disco ", command.description)
    description = re.sub(r"configs/(\w+)\.py", r"\1", description)
    return dataclasses.replace(command, description=description)(rest)


if __name__ == "__main__":
    sys.exit(main())
