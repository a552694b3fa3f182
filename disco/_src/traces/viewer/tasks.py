"""What an episode was asked to do, and how the viewer knows the same task when it comes again."""

import hashlib
import json
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax

from disco._src.core import trees
from disco._src.core.conversation import Message, task_of
from disco._src.traces.trace import Trace

_PLACEHOLDER = re.compile(r"^\[\w+]$", re.MULTILINE)  # What an import leaves of an image.


class TaskKey(NamedTuple):
    """Digests. Two episodes had the same task if all three are equal, and `start` is known."""

    prompt: str
    later: str  # What the user said after the first answer, such as a question after examples.
    start: str | None  # The state or the directory that it opened in.


def opening_of(trace: Trace) -> tuple[Message, ...]:
    """The messages before the agent's first turn. They include the examples that a prompt gave."""
    if trace.conversation is None:
        return ()
    messages, prompt = trace.conversation.messages, trace.conversation.prompt
    if task_of(prompt) == trace.task:
        return prompt
    answers = (i for i, x in enumerate(messages) if x.role == "assistant" and i > len(prompt))
    return next((messages[:i] for i in answers if task_of(messages[:i]) == trace.task), prompt)


def later_questions(trace: Trace) -> list[str]:
    messages = trace.conversation.messages if trace.conversation else ()
    return [x.content for x in messages[len(opening_of(trace)) :] if x.role == "user"]


def task_key(trace: Trace, prompt: dict[str, str]) -> TaskKey:
    """`prompt` is the trace's `prompt_data`."""
    return TaskKey(_digest(prompt), _digest(later_questions(trace)), _start(trace))


def group_key(keys: Sequence[TaskKey]) -> TaskKey:
    """Neither the order of a group's episodes nor their number counts."""
    prompts, later, starts = map(set, zip(*keys, strict=True))
    start = None if None in starts else _digest(sorted(starts))
    return TaskKey(_digest(sorted(prompts)), _digest(sorted(later)), start)


def _start(trace: Trace) -> str | None:
    origin = trace.origin
    if trace.start:
        return trace.start
    if trace.rollout is None:  # Tools and media reach beyond the text.
        messages = trace.conversation.messages if trace.conversation else ()
        is_all_text = not any(x.calls or _PLACEHOLDER.search(x.content) for x in messages)
        return "" if is_all_text else None
    if origin.env is None or not origin.shared_starts:
        return None
    # A recording's seed and group decide its start, of which an observation may show only a part.
    seen = trees.digest(jax.tree.map(lambda x: x[0], trace.rollout.observation))
    return _digest([origin.env, origin.task_digest, origin.seed, trace.group, seen])


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:12]
