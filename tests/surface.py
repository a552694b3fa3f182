"""The calls that docs/api.md lists, and a check of each against the code."""

import functools
import inspect
import re
from pathlib import Path

import disco


def documented_calls():
    page = (Path(__file__).parents[1] / "docs" / "api.md").read_text(encoding="utf-8")
    first_cells = " ".join(re.findall(r"^\| (`.*?) \|", page, re.MULTILINE))
    return ["InputError", "__version__", *re.findall(r"`(.*?)`", first_cells)]


def check_call(call):
    """The name exists, takes these arguments in this order, and needs none but those without =."""
    name, has_arguments, arguments = call.removesuffix(")").partition("(")
    found = functools.reduce(getattr, name.split("."), disco)
    if not has_arguments:
        return
    promised = [x for x in arguments.replace(",", " ").split() if not x.startswith("**")]
    positional = promised[: promised.index("*")] if "*" in promised else promised
    real = {k: x for k, x in inspect.signature(found).parameters.items() if k != "self"}
    in_order = [k for k, x in real.items() if x.kind <= x.POSITIONAL_OR_KEYWORD]
    assert in_order[: len(positional)] == [x.rstrip("=") for x in positional], call
    assert {x.rstrip("=") for x in promised} - {"*"} <= real.keys(), call
    needed = {k for k, x in real.items() if x.default is x.empty and x.kind != x.VAR_KEYWORD}
    assert needed <= set(promised), call
