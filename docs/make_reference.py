"""Writes docs/reference.md and docs/api.md from the code: python -m docs.make_reference"""

import typing
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from pydantic.fields import FieldInfo

from disco import AgentSettings
from disco.__main__ import COMMANDS
from disco._src.offline.rules import AWRSettings
from disco._src.rules.table import KINDS
from docs import make_api

PAGE = Path(__file__).with_name("reference.md")
_INTRODUCTION = """# Flags and config keys

`python -m docs.make_reference` writes this page from the code, and each command's `--helpfull`
prints its part.

A key is set in a config file, or by `--config.KEY=VALUE`. The defaults here are the library's. A
[bundled config](discovery.md) has its own values, and in `evaluate` each rule brings
[its own agent](rules.md). An unknown key or a value
out of bounds is refused by name."""
_AGENT = "Every command that trains agents has these. [Agents](agents.md) explains them."


def config_keys() -> dict[str, dict[str, FieldInfo]]:
    """By their owner: a command, the agent, or a kind of rule."""
    keys = {
        name: command.config_types[""].fields_by_key()
        for name, command in COMMANDS.items()
        if command.config_types
        and name not in ("quickstart", "sweep", "tune")  # They take others'.
    }
    agent = AgentSettings.fields_by_key("agent.")
    keys = {name: {k: x for k, x in its.items() if k not in agent} for name, its in keys.items()}
    rules = {kind: rule.settings_type for kind, rule in KINDS.items()} | {"awr": AWRSettings}
    own = {kind: x.fields_by_key("rule.") for kind, x in rules.items()}
    own["control"] = {key: x for key, x in own["control"].items() if key not in own["disco"]}
    parents = {"broad": own["disco"], "disco_controller": own["disco"] | own["controller"]}
    for kind, inherited in parents.items():
        own[kind] = {
            key: x
            for key, x in own[kind].items()
            if key not in inherited or x.default != inherited[key].default
        }
    return keys | {"agent": agent} | own


def _table(noun: str, entries: Iterable[tuple[str, Any, str]]) -> str:
    rows = [f"| {noun} | default | meaning |", "|---|---|---|"]
    for name, default, text in entries:
        shown = (
            "" if default in ([], {}) or (default is None and noun == "flag") else f"`{default}`"
        )
        plain = " ".join(text.split()).replace("|", r"\|").replace("*", r"\*").replace("<", "&lt;")
        rows.append(f"| `{name}` | {shown} | {plain} |")
    return "\n".join(rows)


def choices(field: FieldInfo) -> list[Any]:
    kinds = (field.annotation, *typing.get_args(field.annotation))
    literals = (kind for kind in kinds if typing.get_origin(kind) is typing.Literal)
    named = [value for kind in literals for value in typing.get_args(kind)]
    return [False, True, *named] if named and bool in kinds else named


def _key_table(fields: Mapping[str, FieldInfo]) -> str:
    def text(field: FieldInfo) -> str:
        named = ", ".join(f"`{value}`" for value in choices(field))
        return f"{field.description} Choices: {named}." if named else str(field.description)

    return _table("key", ((key, field.default, text(field)) for key, field in fields.items()))


def _parts() -> Iterator[str]:
    keys = config_keys()
    yield from (_INTRODUCTION, "## Commands")
    for name, command in COMMANDS.items():
        yield from (f"### {name}", command.description.splitlines()[0])
        yield _table("flag", command.flag_entries())
        if name in keys:
            yield _key_table(keys.pop(name))
        elif command.config_types:
            yield "Its keys are those of the commands that it runs."
    yield from ("## The agent", _AGENT, _key_table(keys.pop("agent")), "## Rules")
    for kind, fields in keys.items():
        yield from (f"### {kind}", *["It has `disco`'s keys too."] * kind.startswith("control"))
        yield _key_table(fields)


def render() -> str:
    return "\n\n".join(_parts()) + "\n"


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8")
    make_api.PAGE.write_text(make_api.render(), encoding="utf-8")
