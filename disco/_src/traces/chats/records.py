"""Imports one record of a chat dataset, in any of the usual layouts."""

import dataclasses
import hashlib
import itertools
import json
from collections.abc import Iterator, Sequence
from typing import Any

import pydantic

from disco._src.core.conversation import Conversation, Message, prompt_length, task_of
from disco._src.traces.chats.fields import Fields, Ledger, as_text, parsed, without_nulls
from disco._src.traces.chats.messages import MEDIA_NOTE, TRAINING_FLAGS, Turn, read_message
from disco._src.traces.chats.replies import link_replies
from disco._src.traces.trace import Origin, Trace

_MESSAGES = ("messages", "conversations", "conversation", "contents")
_PROMPTS = ("prompt", "instruction", "input")
_ANSWERS = ("completion", "output", "response")
_PAIR = (
    ("chosen", "chosen_messages", "preferred_output"),
    ("rejected", "rejected_messages", "non_preferred_output"),
)
_SYSTEMS = ("system", "systemInstruction", "system_instruction")
_OPTIONS = ("parallel_tool_calls", "tool_choice", "chat_template_kwargs")
_MEDIA = ("image", "images", "videos", "audios")
_EMPTY: tuple[Any, ...] = ("", [], {})


def holds_records(value: Any) -> bool:
    """Whether it is a list of conversations, and not a list of one's messages."""
    first = value[0] if isinstance(value, list) and value else None
    keys = {*_MESSAGES, *_PROMPTS, *_PAIR[0]}
    is_record = isinstance(first, dict) and not first.get("role") and keys & first.keys()
    return isinstance(first, list) or bool(is_record)


def training_fault(ledger: Ledger) -> str | None:
    """Whether a record lost what tells a good answer from a bad one, or a part of its task."""
    judging = {"label", "labels", "kto_tag", *_PAIR[1], *TRAINING_FLAGS}
    unread = {key for fields in ledger.opened for key, x in fields.left.items() if x not in _EMPTY}
    for key in sorted(unread & judging):
        return (
            f"its {key} cannot be read, so a bad answer could be learned; write a label or a flag "
            "as true or false, and a pair as chosen and rejected, or remove that key"
        )
    if MEDIA_NOTE in ledger.notes or unread & set(_MEDIA):
        return "it has an image or other media, and the model reads only text"
    return None


def from_chat(given: Any, origin: Origin, ledger: Ledger) -> list[Trace]:
    """One trace, or two for a preference pair. `ledger` learns what they do not hold as given."""
    record = Fields({"messages": given} if isinstance(given, list) else given, ledger)
    metadata = record.open({})
    if isinstance(parsed(record.left.get("metadata")), dict):
        metadata = record.child("metadata")
    # OpenAI's preference pairs keep their messages and tools one level down.
    nested = record.which(*_PAIR[1]) and isinstance(record.left.get("input"), dict)
    request = record.child("input") if nested else record

    def about(*keys: str, kind: Any) -> Any:
        return (record if record.which(*keys) else metadata).take(*keys, kind=kind)

    prompt, answers = _read_turns(record, request)
    system = _read_system(request, [*prompt, *answers[0]])
    tools = tuple(_read_tools(request if request.which("tools", "functions") else metadata))
    options = {key: without_nulls(request.take(key)) for key in _OPTIONS if key in request.left}
    labels: list[bool | None] = [True, False] if len(answers) == 2 else [None]
    reward = about("reward", kind=float) if len(answers) == 1 else None
    if len(answers) == 1 and record.left.get(record.which("kto_tag", "label")) in (0, 1):
        labels = [bool(record.take("kto_tag", "label"))]
    if reward is None and labels != [None]:
        record.note("preferences become label and a reward of 1 or 0; see --rewarded_only")
    group = about("group", "group_id", kind=str)
    step = about("training_step", "step", kind=pydantic.NonNegativeInt) or 0
    run = about("run", kind=str)
    run_id = about("run_id", kind=str)
    if run or run_id:  # The run is then the same in whichever file its records lie.
        origin = dataclasses.replace(origin, name=run or run_id, digest=run_id or "")
    # Other data sets use these two words for other things, so only an export's are read.
    known = {key: about(key, kind=str) or "" for key in ("start", "family") if run_id}
    traces = []
    media = [record.left[key] for key in _MEDIA if record.left.get(key)]
    for answer, label in zip(answers, labels, strict=True):
        turns = [*system, *prompt, *answer]
        messages = link_replies([turn.message for turn in turns], ledger)
        if not any(m.content or m.thought or m.calls for m in messages) and ledger.unread():
            raise record.error(f"it has no words; write them as content, not {ledger.unread()}")
        opening = len(system + prompt) if prompt else prompt_length([m.role for m in messages])
        chat = Conversation(messages, tools, options | ({} if label is None else {"label": label}))
        score = float(label) if reward is None and label is not None else reward
        group = group or _digest(turns[:opening], media)
        task = task_of(messages[:opening])
        traces.append(Trace(origin, group, step, task, score, None, chat, **known))
    return traces


def _digest(prompt: Sequence[Turn], media: list[Any]) -> str:
    """Without a group, conversations that open alike form one."""
    said = [[x.message.role, x.message.content, *x.media] for x in prompt]
    calls = [[call.name, call.arguments] for x in prompt for call in x.message.calls]
    return hashlib.sha256(json.dumps(said + calls + media, sort_keys=True).encode()).hexdigest()[:8]


def _turns(record: Fields, keys: Sequence[str], role: str = "") -> list[Turn]:
    """The messages under a key. Given a `role`, plain text there is one message."""
    key, value = record.which(*keys), record.take(*keys)
    is_message = isinstance(value, dict) and value.keys() & {"role", "from", "content", "parts"}
    if role and key and not (isinstance(value, list) or is_message):
        return read_message(record.open({"content": as_text(value)}, key), role)
    return [turn for given in record.open_all(value, key) for turn in read_message(given, role)]


def _read_turns(record: Fields, request: Fields) -> tuple[list[Turn], list[list[Turn]]]:
    """The prompt, where the layout sets one apart, and each answer to it."""
    if "completions" in record.left and not record.which(*_MESSAGES, *_ANSWERS):
        raise record.error("write each answer on a line, with a completion and one label")
    is_pair = all(isinstance(record.left.get(record.which(*x)), str | list | dict) for x in _PAIR)
    answers = [_turns(record, keys, "assistant") for keys in _PAIR] if is_pair else []
    if answers and all(x and x[0].message.role != "assistant" for x in answers):  # Whole chats.
        same = itertools.takewhile(lambda x: x[0] == x[1], zip(*answers, strict=False))
        shared = min(len(list(same)), *(len(answer) - 1 for answer in answers))
        prompt, answers = answers[0][:shared], [answer[shared:] for answer in answers]
    elif (prompt := _turns(request, _MESSAGES)) and answers:
        if prompt[-1:] == answers[0]:
            prompt.pop()
        elif prompt[-1].message.role == "assistant":
            raise record.error("end them before the chosen or rejected answer", "messages")
    elif prompt:
        if prompt[-1].message.role == "user" and record.left.get(record.which(*_ANSWERS)):
            answers = [_turns(record, _ANSWERS, "assistant")]
        elif "kto_tag" in record.left:  # It judges the last message alone.
            prompt, answers = prompt[:-1], [prompt[-1:]]
        else:
            return [], [prompt]
    else:
        is_alpaca = record.which(*_PROMPTS) == "instruction"
        complete = record.which(*_PROMPTS) and (answers or record.which(*_ANSWERS))
        prompt, answers = _read_prompt(record), answers or [_turns(record, _ANSWERS, "assistant")]
        if not (complete and (prompt or all(answers))):
            advice = "write messages, or a prompt with a completion or with chosen and rejected"
            raise record.error(advice, "messages")
        if is_alpaca and len(answers) == 1 and "kto_tag" not in record.left:
            return prompt, answers  # Its history is trained on.
    for turn in prompt:
        if turn.message.role == "assistant" and turn.message.weight is None:
            turn.message = dataclasses.replace(turn.message, weight=0.0)
            record.note("answers within a prompt get the weight 0, so that they are not trained on")
    return prompt, answers


def _read_prompt(record: Fields) -> list[Turn]:
    """With Alpaca's `input`, which follows the instruction, and its `history`."""
    if record.which(*_PROMPTS) == "instruction" and record.left.get("input"):
        record.left["instruction"] = "\n".join(as_text(record.take(key)) for key in _PROMPTS[1:])
    history = parsed(record.left.get("history")) or []
    if isinstance(history, list) and all(isinstance(x, list) and len(x) == 2 for x in history):
        record.take("history")
    else:
        history = []
    earlier = [(Message("user", as_text(x)), Message("assistant", as_text(y))) for x, y in history]
    return [Turn(x, []) for pair in earlier for x in pair] + _turns(record, _PROMPTS, "user")


def _read_system(record: Fields, turns: Sequence[Turn]) -> list[Turn]:
    """A system message takes the column's place, which then stays unread unless they agree."""
    value = record.left.get(key := record.which(*_SYSTEMS))
    if value and turns and (first := turns[0].message).role == "system":
        if value == first.content:
            record.take(*_SYSTEMS)
        return []
    if not record.take(*_SYSTEMS):
        return []
    given = value if isinstance(value, dict) else {"content": value}
    return read_message(record.open(given | {"role": "system"}, key))  # Gemini ignores its role.


def _read_tools(record: Fields) -> Iterator[dict[str, Any]]:
    """Each function as {"type": "function", "function": schema}, which both dialects take."""
    for entry in record.children("tools", "functions"):
        declared = entry.children("functionDeclarations", "function_declarations")
        for tool in declared or [entry]:
            schema, tool.left = without_nulls(tool.left), {}
            is_flat = "name" in schema and "function" not in schema
            if is_flat and schema.get("type", "function") == "function":
                renamed = {"input_schema": "parameters"}
                function = {renamed.get(k, k): x for k, x in schema.items() if k != "type"}
                schema = {"type": "function", "function": function}
            if schema:
                yield schema
