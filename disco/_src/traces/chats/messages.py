"""Imports one message of a chat, in any of the usual spellings."""

import dataclasses
import json
import re
from typing import Any

import pydantic

from disco._src.core.conversation import Call, Message
from disco._src.traces.chats.fields import Fields, as_text, parsed, without_nulls

_CALLERS = ("function_call", "tool_call")  # Roles whose content is calls.
_ROLES: dict[str, Any] = {
    "system": "system",
    "developer": "developer",
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "model", "ai", *_CALLERS), "assistant"),
    **dict.fromkeys(("tool", "function", "ipython", "observation", "tool_response"), "tool"),
}
_THOUGHTS = ("reasoning_content", "reasoning", "thinking")
# Whether a message is trained on, when each key is true.
_FLAGS = dict.fromkeys(("train", "training", "trainable", "loss", "loss_mask"), True)
_FLAGS |= {"step_loss_mask": True, "masked": False}
TRAINING_FLAGS = _FLAGS.keys() - {"loss"}  # A loss may also be one that was logged.

# The types of a part. Gemini's parts have no type, and hold their value under such a key.
_TEXTS = ("text", "input_text", "output_text", "refusal")
_CALLS = ("functionCall", "function_call", "tool_use", "tool_call")
_REPLIES = ("functionResponse", "function_response", "tool_result")
_MEDIA = ("image", "image_url", "input_image", "input_audio", "audio", "video", "video_url", "file")
_MEDIA_DATA = ("inlineData", "inline_data", "fileData", "file_data")
_UNTYPED = ("text", *_CALLS, *_REPLIES, *_MEDIA_DATA)

MEDIA_NOTE = "images and other media become placeholders, such as [image]"

_LEADING_THOUGHT = re.compile(r"\s*<think>(.*?)</think>\s*", re.DOTALL)


@dataclasses.dataclass
class Turn:
    """A message, with what tells it apart from one that differs only in its media."""

    message: Message
    media: list[Any]


def read_message(given: Fields, role: str = "") -> list[Turn]:
    """Tool replies among its parts become messages of their own. `role` is the default."""
    named = given.take("role", "from") or role or ("user" if "parts" in given.left else "")
    if (named := str(named).strip().lower()) not in _ROLES:
        raise given.error("write system, developer, user, assistant or tool", "role")
    body = _Body(given, _ROLES[named], "content", "value", "parts", "text")
    if refusal := given.take("refusal"):
        body.texts.append(as_text(refusal))
    if key := given.which(*_THOUGHTS):
        body.think(as_text(given.take(*_THOUGHTS) or ""), key)
    text, thought, place = body.text(), "\n".join(body.thoughts), body.thought_place
    if _ROLES[named] == "assistant" and not thought and (tags := _LEADING_THOUGHT.match(text)):
        thought = tags[1].strip()
        start = text.index(thought, tags.start(1))
        place, text = f"{text[:start]}{{}}{tags[0][start + len(thought) :]}", text[tags.end() :]
    calls = given.children("tool_calls", "function_call")
    if named in _CALLERS and text:
        if not isinstance(parsed(text), dict | list):
            raise given.error('write {"name": ..., "arguments": ...} or a list of them', "value")
        text, calls = "", [*given.open_all(text, "value"), *calls]
    message = Message(
        _ROLES[named],
        text,
        thought,
        (*body.calls, *map(_read_call, calls)),
        (_ROLES[named] == "tool" and given.take("tool_call_id", "call_id", kind=str)) or "",
        given.take("name", "tool_name", kind=str) or "",
        _read_weight(given),
        place,
    )
    if body.replies and not (text or thought or message.calls):
        for reply in body.replies:  # They are all that the message holds.
            own = reply.message
            name, call_id = own.name or message.name, own.call_id or message.call_id
            reply.message = Message("tool", own.content, "", (), call_id, name, message.weight)
        return body.replies
    return [*body.replies, Turn(message, body.media)]


def _read_weight(given: Fields) -> float | None:
    """The lowest that any flag states. A list of flags, or a logged loss, stays unread."""
    weights = [given.take("weight", "loss_weight", kind=pydantic.NonNegativeFloat)]
    for key, trained in _FLAGS.items():
        if given.left.get(key) in (0, 1):
            weights.append(float(given.take(key) == trained))
    return min((weight for weight in weights if weight is not None), default=None)


def _read_call(given: Fields) -> Call:
    if given.left.get("type") in ("function", "tool_call"):
        given.take("type")
    function = given.child("function") if "function" in given.left else given
    if not (name := function.take("name", kind=str)):
        raise function.error('write a call as {"name": ..., "arguments": ...}')
    arguments = function.take("arguments", "args", "parameters", "input")
    if isinstance(arguments, dict) and without_nulls(arguments) != arguments:
        given.note("nulls in a call's arguments are kept: remove any that a table filled in")
    text = as_text(arguments)
    value = {} if text.strip() in ("", "null") else parsed(text)
    # A shard is strict JSON, which would turn NaN into null.
    whole = isinstance(value, dict) and value == json.loads(as_text(value), parse_constant=str)
    return Call(given.take("id", kind=str) or "", name, value if whole else text)


class _Body:
    """What a message holds under one of `keys`: text, a list of parts, or other data."""

    def __init__(self, given: Fields, role: str, *keys: str) -> None:
        self._given, self.thought_place = given, ""
        self.texts: list[str] = []
        self.thoughts: list[str] = []
        self.calls: list[Call] = []
        self.replies: list[Turn] = []
        self.media: list[Any] = []
        key, content = given.which(*keys), given.take(*keys)
        items = content if isinstance(content, list) else [content]
        if key == "parts" or _are_parts(content, role):
            for i, item in enumerate(items):
                if item is not None:
                    self._add(given.open({"text": item} if isinstance(item, str) else item, key, i))
            return
        self.texts.append(as_text(content))
        like_parts = any(isinstance(x, dict) and x.get("type") in _TEXTS for x in items)
        if isinstance(content, dict | list) and (role != "tool" or like_parts):
            given.note("content that is neither text nor a list of parts is kept as JSON text")

    def think(self, thought: str, place: str) -> None:
        if thought and thought not in self.thoughts:
            self.thoughts.append(thought)
            self.thought_place = place

    def text(self) -> str:
        if len(texts := list(filter(None, self.texts))) > 1:
            self._given.note("the texts of a message with several are joined by line breaks")
        return "\n".join(texts)

    def _add(self, part: Fields) -> None:
        kind = part.take("type", kind=str) or part.which(*_UNTYPED)
        if kind in _TEXTS:
            text = as_text(part.take("text", "refusal", "content", "value"))
            if isinstance(part.left.get("thought"), bool) and part.take("thought"):
                self.think(text, "")
            else:
                self.texts.append(text)
        elif kind in _THOUGHTS:
            self.think(as_text(part.take(kind, "text", "value")), kind)
        elif kind in _CALLS:
            key = part.which(kind, "value")
            self.calls.append(_read_call(part.child(key) if key else part))
        elif kind in _REPLIES:
            reply = part.child(kind) if kind in part.left else part
            body = _Body(reply, "tool", "response", "content")
            call_id, name = reply.take("tool_use_id", "id", kind=str), reply.take("name", kind=str)
            message = Message("tool", body.text(), call_id=call_id or "", name=name or "")
            self.replies.append(Turn(message, body.media))
        elif kind in _MEDIA + _MEDIA_DATA:
            self.texts.append(f"[{kind}]")
            self.media.append(without_nulls(part.left))
            part.note(MEDIA_NOTE)
        elif kind or part.left:
            raise part.error(
                f"a part of the type {kind or next(iter(part.left))!r} cannot be read; give words "
                "as text, calls as tool_calls, and their results as messages with the role tool"
            )


def _are_parts(content: Any, role: str) -> bool:
    """Content may also be data, such as a tool's list of files with types of their own."""

    def is_part(item: Any) -> bool:
        if not isinstance(item, dict):
            return False
        kind, keys = item.get("type"), {k for k, x in item.items() if x is not None} - {"type"}
        if kind is None:
            return role != "tool" and bool(keys) and keys <= {*_UNTYPED, "thought"}
        if kind in _TEXTS and role == "tool":
            return keys - {"annotations", "cache_control"} == {"text"}
        return role != "tool" or (kind in _MEDIA and keys <= {kind, "source"})

    if not isinstance(content, list):
        return isinstance(content, dict) and content.get("type") in _TEXTS and is_part(content)
    objects = [item for item in content if not isinstance(item, str | None)]
    return all(map(is_part, objects)) if objects else not content and role != "tool"
