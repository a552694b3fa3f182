"""Exports a trace as the chat record that fine-tuning libraries read."""

import dataclasses
import json
from typing import Any, Literal, TypeAlias

from disco._src.core.conversation import Call, Message
from disco._src.traces.trace import Trace

# OpenAI's fine-tuning format, or what Hugging Face's chat templates take.
Dialect: TypeAlias = Literal["openai", "transformers"]


def cut_answer(trace: Trace) -> int | None:
    """The number of the last message, if it is an answer that a limit on its length cut off."""
    if trace.rollout is None or trace.conversation is None or not trace.conversation.messages:
        return None
    *earlier, last = trace.conversation.messages
    is_cut = trace.rollout.truncated[-1, 0] and not trace.rollout.terminated[-1, 0]
    return len(earlier) if is_cut and last.role == "assistant" and not last.calls else None


def to_chat(trace: Trace, dialect: Dialect, bare: bool = False) -> dict[str, Any]:
    """A `bare` record has only what a trainer reads: messages, tools and options."""
    chat = trace.conversation
    assert chat is not None
    messages, waiting = [], list[Call]()  # Some logs give several calls one id.
    cut = cut_answer(trace)
    for number, message in enumerate(chat.messages):
        if number == cut:  # Or a trainer would teach a model to stop halfway.
            message = dataclasses.replace(message, weight=0)
        waiting[:0] = message.calls
        fitting = (x for x in waiting if x.id == message.call_id and message.name in ("", x.name))
        if answered := next(fitting, None):
            waiting.remove(answered)
        messages.append(_write_message(message, dialect, answered.name if answered else ""))
    record = {"messages": messages} | ({"tools": chat.tools} if chat.tools else {}) | chat.options
    if bare:
        return record
    about = {"group": trace.group, "training_step": trace.training_step, "run": trace.origin.name}
    about |= {key: x for key, x in (("start", trace.start), ("family", trace.family)) if x}
    return record | {"reward": trace.reward} | about | {"run_id": trace.origin.digest}


def _write_message(message: Message, dialect: Dialect, tool: str) -> dict[str, Any]:
    def write_call(call: Call) -> dict[str, Any]:
        arguments = call.arguments
        if dialect == "openai" and not isinstance(arguments, str):
            arguments = json.dumps(arguments, ensure_ascii=False)
        function = {"name": call.name, "arguments": arguments}
        return {"id": call.id, "type": "function", "function": function}

    written: dict[str, Any] = {"role": message.role, "content": message.content}
    place, name = "", message.name
    if dialect == "transformers":  # Each template reads a thought in one place, and no other.
        place, name = message.thought_place, name or tool
    if "{}" in place:
        written["content"] = place.replace("{}", message.thought) + message.content
    elif message.thought:
        written[place or "reasoning_content"] = message.thought
    # Only answers are trained on by default, and OpenAI's format gives no other message a weight.
    if (weight := message.weight) or (weight == 0 and message.role == "assistant"):
        written["weight"] = int(weight) if weight in (0, 1) else weight  # OpenAI takes integers.
    calls = list(map(write_call, message.calls))
    optional = {"name": name, "tool_calls": calls, "tool_call_id": message.call_id}
    return written | {key: value for key, value in optional.items() if value}
