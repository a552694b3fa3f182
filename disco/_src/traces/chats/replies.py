"""Pairs the tool replies of an imported chat with their calls."""

import collections
import dataclasses
import itertools
from collections.abc import Sequence

from disco._src.core.conversation import Message
from disco._src.traces.chats.fields import Ledger


def link_replies(messages: Sequence[Message], ledger: Ledger) -> tuple[Message, ...]:
    """Gives each call an id, and each reply its call's: by id, then by name, then in order."""
    calls = [call for message in messages for call in message.calls]
    ids, numbers = [call.id for call in calls], itertools.count()
    owned = [[next(numbers) for _ in message.calls] for message in messages]
    known, answered = set(ids) - {""}, dict[int, int]()  # A reply's call, by their numbers.
    queues: dict[tuple[str, str], collections.deque[int]] = {}
    done = set[int]()

    def pair(reply: int, by: str, value: str) -> None:
        """With the first open call in that queue, if the reply has none yet."""
        queue = queues.get((by, value))
        while queue and reply not in answered:
            if (call := queue.popleft()) not in done:
                answered[reply], ids[call] = call, ids[call] or messages[reply].call_id
                done.add(call)

    for role, run in itertools.groupby(range(len(messages)), lambda i: messages[i].role):
        if role == "assistant":
            queues = collections.defaultdict(collections.deque)
            for call in (call for i in run for call in owned[i]):
                for key in ("id", ids[call]), ("name", calls[call].name), ("order", ""):
                    queues[key].append(call)
        elif role == "tool":
            replies = list(run)
            for i in replies:
                if messages[i].call_id in known:
                    pair(i, "id", messages[i].call_id)
            # An id that no call has can only belong to a call without one.
            lacking = bool(queues.get(("id", "")))
            loose = [i for i in replies if messages[i].call_id not in known]
            loose = [i for i in loose if lacking or not messages[i].call_id]
            for i in loose:
                pair(i, "name", messages[i].name)
            if any(messages[i].name and i not in answered for i in loose):
                ledger.notes.append("replies whose name is no open call's are matched in order")
            for i in loose:
                pair(i, "order", "")
    taken = known | {message.call_id for message in messages}
    fresh = (name for n in itertools.count() if (name := f"call_{n:04d}") not in taken)
    ids = [given or next(fresh) for given in ids]
    return tuple(
        dataclasses.replace(
            message,
            calls=tuple(dataclasses.replace(calls[call], id=ids[call]) for call in owned[i]),
            call_id=message.call_id or (ids[answered[i]] if i in answered else ""),
        )
        for i, message in enumerate(messages)
    )
