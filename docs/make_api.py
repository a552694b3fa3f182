"""Makes docs/api.md from the names in public_api.txt and their docstrings."""

import functools
import inspect
import re
from pathlib import Path

import disco

PAGE, _NAMES = Path(__file__).with_name("api.md"), Path(__file__).with_name("public_api.txt")
_INTRODUCTION = """# The Python API

`python -m docs.make_reference` writes this page from the code. Everything here is imported from
`disco`. These names, and the [flags and config keys](reference.md), keep working in later releases.
`disco._src`, and any member that is not listed, may change. A trailing `=` marks a default.

Bad input raises `InputError`, a `ValueError` whose message is one line. `__version__` is the
release. `disco.__main__.main(["evaluate", ...])` runs a command, and returns its exit status."""


def _description(name: str) -> str:
    """A docstring, or else the comment beside or above a class's attribute."""
    *owners, member = name.split(".")
    owner = functools.reduce(getattr, owners, disco)
    found = getattr(disco, member) if owner is disco else inspect.getattr_static(owner, member)
    if not owners or inspect.isroutine(found) or isinstance(found, property):
        return inspect.getdoc(getattr(owner, member)) or ""
    assert isinstance(owner, type)
    source = inspect.getsource(next(base for base in owner.__mro__ if member in vars(base)))
    match = re.search(rf"((?:    # .*\n)*)    {member}[: ].*?(  # .*)?\n", source)
    return "".join(match.groups("")).replace("# ", "") if match else ""


def _cell(call: str) -> str:
    if not (text := _description(call.partition("(")[0])):
        raise ValueError(f"{call} needs a docstring, or a comment")
    promised = re.findall(r"\w+", call.partition("(")[2])
    argument = re.compile(r"\n    (\w+): .*(\n        .*)*")
    text = argument.sub(lambda found: found[0] * (found[1] in promised), text)
    text = re.sub(r"\n    (\w+): ", r"<br>`\1`: ", text.replace("<", "&lt;").replace("Args:", ""))
    return " ".join(text.replace("Returns:", "<br>Returns:").replace("|", r"\|").split())


def render() -> str:
    lines = [_INTRODUCTION]
    for line in filter(None, _NAMES.read_text(encoding="utf-8").splitlines()[1:]):
        if line.startswith("["):
            lines += [f"\n## {line.strip('[]')}\n", "| name | what it is |", "|---|---|"]
        else:
            lines.append(f"| `{line}` | {_cell(line)} |")
    return "\n".join(lines) + "\n"
