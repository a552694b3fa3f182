"""The ways in which a model writes its calls of tools, and its thoughts."""

import abc
import json
import re
import shlex
from collections.abc import Sequence
from typing import Any

from disco._src.core.conversation import Call, Message

SHELL_TOOL = "sh"
UNREADABLE = "unreadable"  # The name of a call that could not be read. Its arguments are its text.
_TAGGED = re.compile(r"<tool_call>(.*?)(?:</tool_call>|\Z)", re.DOTALL)

Tools = Sequence[dict[str, Any]]  # JSON schemas, as chat templates take them.


class Syntax(abc.ABC):
    @abc.abstractmethod
    def write(self, words: str, calls: Sequence[Call]) -> str:
        """A turn with at least one call."""

    @abc.abstractmethod
    def split(self, text: str, tools: Tools) -> tuple[str, list[Call]]:
        """A turn's words, and its calls, which have no id yet."""

    def read(self, text: str, tools: Tools) -> Message:
        """A whole turn. Nothing in its thought is a call."""
        thought, place, text = _split_thought(text)
        words, calls = self.split(text, tools) if tools else (text, [])
        return Message("assistant", words.strip(), thought, tuple(calls), thought_place=place)


class Dollar(Syntax):
    """`$ ls`, for a shell. The mark stands before a space or a name, so $18 and $HOME are words."""

    _COMMAND = re.compile(r"\$(?:[a-z][\w-]+)?(?:\s|\Z)")

    def write(self, words: str, calls: Sequence[Call]) -> str:
        """One script, without the words."""
        return "$ " + "\n".join(map(_command, calls))

    def split(self, text: str, tools: Tools) -> tuple[str, list[Call]]:
        if not self.is_command(text := text.strip()):
            return text, []
        return "", [Call("", SHELL_TOOL, {"command": text[1:].strip()})]

    def is_command(self, text: str) -> bool:
        return bool(self._COMMAND.match(text))


class TaggedJSON(Syntax):
    """Hermes's, which Qwen 2.5, Qwen3 and SmolLM3 have."""

    def write(self, words: str, calls: Sequence[Call]) -> str:
        tagged = [f"<tool_call>\n{self._body(call)}\n</tool_call>" for call in calls]
        return "\n".join(filter(None, [words, *tagged]))

    def split(self, text: str, tools: Tools) -> tuple[str, list[Call]]:
        bodies = [body.strip() for body in _TAGGED.findall(text)]
        calls = [self._call(body, tools) or Call("", UNREADABLE, body) for body in bodies]
        return _TAGGED.sub("", text), calls

    def _body(self, call: Call) -> str:
        return _as_json(call, "arguments")

    def _call(self, body: str, tools: Tools) -> Call | None:
        return _from_json(body, "arguments", {})


class TaggedXML(TaggedJSON):
    """Qwen3-Coder's. A value is text if the tool's schema says so, and otherwise JSON."""

    def _body(self, call: Call) -> str:
        arguments = {} if isinstance(call.arguments, str) else call.arguments
        texts = {key: x if isinstance(x, str) else _dumps(x) for key, x in arguments.items()}
        lines = "".join(f"<parameter={key}>\n{x}\n</parameter>\n" for key, x in texts.items())
        return f"<function={call.name}>\n{lines}</function>"

    def _call(self, body: str, tools: Tools) -> Call | None:
        if not (call := re.fullmatch(r"<function=([^>]+)>(.*)</function>", body, re.DOTALL)):
            return None
        schemas = {x["function"]["name"]: x["function"].get("parameters", {}) for x in tools}
        properties = schemas.get(call[1], {}).get("properties", {})
        arguments = {}
        for key, text in re.findall(r"<parameter=([^>]+)>\n?(.*?)\n?</parameter>", call[2], re.S):
            is_text = properties.get(key, {}).get("type") == "string"
            arguments[key] = text if is_text else _loads(text, text)
        return Call("", call[1], arguments)


class BareJSON(Syntax):
    """Llama 3's: the whole turn is one call."""

    def write(self, words: str, calls: Sequence[Call]) -> str:
        return "; ".join(_as_json(call, "parameters") for call in calls)

    def split(self, text: str, tools: Tools) -> tuple[str, list[Call]]:
        call = _from_json(text.strip().removeprefix("<|python_tag|>"), "parameters", None)
        return (text, []) if call is None else ("", [call])


DOLLAR, TAGGED_JSON = Dollar(), TaggedJSON()
NATIVE = (TAGGED_JSON, TaggedXML(), BareJSON())  # Those that chat templates write.


def describe_tools(tools: Tools) -> str:
    """For the system prompt of a model whose template has no place for tools."""
    listed = "\n".join(_dumps(tool["function"]) for tool in tools)
    example = '<tool_call>\n{"name": NAME, "arguments": {...}}\n</tool_call>'
    return f"You have these tools:\n{listed}\nTo call one, write:\n{example}"


def _split_thought(text: str) -> tuple[str, str, str]:
    """The thought, its tags around a {}, and the rest. Some templates write <think> themselves."""
    before, end, after = text.partition("</think>")
    if not end:
        return "", "", text
    inside = before.lstrip().removeprefix("<think>").lstrip()
    thought = inside.rstrip()
    rest = after.lstrip()
    closing = inside.removeprefix(thought) + end + after.removesuffix(rest)
    return thought, before.removesuffix(inside) + "{}" + closing, rest


def _command(call: Call) -> str:
    if isinstance(arguments := call.arguments, str):
        return f"{call.name} {arguments}"
    command = arguments.get("command", arguments.get("cmd"))
    if isinstance(command, list):
        return shlex.join(map(str, command))
    if isinstance(command, str):
        return command
    return f"{call.name} {_dumps(arguments)}"


def _as_json(call: Call, key: str) -> str:
    arguments = call.arguments if isinstance(call.arguments, str) else _dumps(call.arguments)
    return f'{{"name": {_dumps(call.name)}, "{key}": {arguments}}}'


def _from_json(text: str, key: str, if_absent: dict[str, Any] | None) -> Call | None:
    if not isinstance(given := _loads(text, None), dict):
        return None
    name, arguments = given.get("name"), given.get(key, if_absent)
    is_call = name and isinstance(name, str) and isinstance(arguments, dict)
    return Call("", name, arguments) if is_call else None  # type: ignore[arg-type]


def _dumps(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _loads(text: str, otherwise: Any) -> Any:
    """Only what a trace can store again: no NaN, and no infinity."""
    try:
        json.dumps(value := json.loads(text), allow_nan=False)
    except (ValueError, RecursionError):
        return otherwise
    return value
