"""Other people's formats of traces: chats as JSON, and logged arrays."""

import collections
import dataclasses
import functools
import hashlib
import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from disco._src.core.conventions import Convention, LoggedSteps, from_convention
from disco._src.core.errors import InputError, check_known, warn
from disco._src.core.spaces import Box, MultiDiscrete
from disco._src.storage import archives, files
from disco._src.traces.chats.chat import Dialect, to_chat
from disco._src.traces.chats.fields import Ledger
from disco._src.traces.chats.records import from_chat, holds_records, training_fault
from disco._src.traces.trace import Origin, Trace, space_of, traces_of

MAX_LINE_LETTERS = 2**24
_NEEDED = ("observation", "action", "reward", "terminated", "truncated")
_SPACE_ARRAYS = ("action_low", "action_high", "action_sizes")
_MAX_ACTIONS = 4096
_MAX_NAMED_KEYS = 200


def digest_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:8]


def write_chats(path: Path, traces: Iterable[Trace], dialect: Dialect, bare: bool) -> int:
    """Streams the traces into one file, and gives their number."""
    count, weighted = 0, False
    with files.replacing(path) as file:
        for trace in traces:
            if trace.conversation is None:
                raise InputError(f"the traces of {trace.origin.name} have no text, so are no chats")
            file.write(json.dumps(record := to_chat(trace, dialect, bare)).encode() + b"\n")
            count += 1
            weighted |= any(x.get("weight", 1) != 1 for x in record["messages"])
        if not count:
            raise InputError("no trace is left to export")
    if weighted and dialect == "transformers":
        warn(
            f"{path}: chat templates ignore a message's weight, so apply it in your trainer's loss"
        )
    return count


def read_chats(path: Path, for_training: bool = False) -> Iterator[Trace]:
    """Streams a file of conversations, then warns once of all that was left out or changed."""
    origin, count = Origin(path.name, digest=digest_of(path), knows_policy=False), 0
    unread, notes = dict[str, None](), dict[str, None]()  # Sets that keep their order.
    for place, given in json_records(path, "conversation"):
        try:
            traces = from_chat(given, origin, ledger := Ledger())
        except InputError as error:
            raise InputError(f"{place} is no conversation: {error}") from error
        except RecursionError:
            raise InputError(f"{place} is nested too deeply") from None
        if for_training and (fault := training_fault(ledger)):
            raise InputError(f"{place} cannot be trained on: {fault}")
        if len(unread) <= _MAX_NAMED_KEYS:
            unread |= dict.fromkeys(ledger.unread())
        notes |= dict.fromkeys(ledger.notes)
        count += 1
        yield from traces
    if not count:
        raise InputError(f"{path} holds no conversation")
    if unread:
        named = ", ".join(map(repr, list(unread)[:_MAX_NAMED_KEYS]))
        warn(f"{path}: keys not kept: {named}{' and more' * (len(unread) > _MAX_NAMED_KEYS)}")
    for note in notes:
        warn(f"{path}: {note}")


def json_records(path: Path, noun: str) -> Iterator[tuple[str, Any]]:
    """Those of JSON Lines or of one JSON document, each after a name for its place."""
    for number, (place, line) in enumerate(_lines(path)):
        if whole := not number and (line == "{" or (line[0] == "[" and line[-1] in "[{,}")):
            place, line = str(path), files.read_text(path, files.MAX_RECORDS_BYTES)
        try:
            given = files.parse_json(line, place)
        except InputError as error:
            raise InputError(f"{error}; write one whole {noun} on each line") from error
        if holds_records(given):
            yield from ((f"record {i} of {place}", item) for i, item in enumerate(given, 1))
        else:
            yield place, given
        if whole:
            return


def _lines(path: Path) -> Iterator[tuple[str, str]]:
    """Those that are not blank, each after a name for its place."""
    with path.open("rb") as file:
        encoding = files.encoding_of(file.read(2))
    with path.open(encoding=encoding) as text:
        lines = iter(functools.partial(text.readline, MAX_LINE_LETTERS + 1), "")
        try:
            for number, line in enumerate(lines, 1):
                place = f"line {number} of {path}"
                if len(line) > MAX_LINE_LETTERS:
                    raise InputError(f"{place} is past the limit of {MAX_LINE_LETTERS:,} letters")
                if line := line.lstrip("\ufeff").strip():  # Joined files may each have a mark.
                    yield place, line
        except UnicodeError as error:
            raise InputError(f"{path} is not UTF-8 text; save it as UTF-8") from error


def read_logged(path: Path, convention: Convention, num_actions: int | None) -> Iterator[Trace]:
    """The episodes of an .npz file whose arrays are named as the fields of `LoggedSteps`."""
    arrays: dict[str, Any] = archives.read_arrays(path)
    for name, array in arrays.items():
        if array.dtype.kind not in "biuf":
            raise InputError(f"{path}: {name} holds {array.dtype} in place of numbers")
    # Sorted, as the network reads a dictionary that an environment gives.
    if parts := sorted(name for name in arrays if name.startswith("observation/")):
        leaves = ((name.removeprefix("observation/"), arrays.pop(name)) for name in parts)
        arrays["observation"] = collections.OrderedDict(leaves)
    origin = Origin(
        path.name,
        digest=digest_of(path),
        knows_policy="behaviour_logits" in arrays,
        shared_starts=False,
    )
    try:
        rollout = from_convention(_as_steps(arrays, num_actions), convention)
        choices = (space := space_of(rollout)).policy_size
        if not space.holds(np.asarray(rollout.action)):
            bounds = rollout.action_space or f"0 to {choices - 1}"
            raise InputError(f"an action lies outside {bounds}")
        if rollout.action_mask is not None and rollout.action_mask.shape[2:] != (choices,):
            raise InputError(f"action_mask does not have {choices} actions")
        if not rollout.valid.any():
            raise InputError("it holds no step")
    except ValueError as error:
        raise InputError(f"{path}: {error}") from error
    return traces_of(rollout, origin)


def _as_steps(arrays: dict[str, Any], num_actions: int | None) -> LoggedSteps:
    fields = [x.name for x in dataclasses.fields(LoggedSteps) if x.name != "action_space"]
    check_known("array", arrays, [*fields, *_SPACE_ARRAYS])
    if missing := [name for name in _NEEDED if name not in arrays]:
        raise InputError(f"it has no array {', '.join(missing)}")
    for name in ("reward", "terminated", "truncated"):
        if arrays[name].ndim != 2:
            raise InputError(f"{name} must have the shape [T, B], and has {arrays[name].shape}")
    space = _take_space(arrays)
    if "behaviour_logits" in arrays:
        logits = arrays["behaviour_logits"].astype(np.float32)
    elif space is not None:
        logits = np.broadcast_to(np.float32(0), (*arrays["action"].shape[:2], space.policy_size))
    elif num_actions is None or not 1 <= num_actions <= _MAX_ACTIONS:
        raise InputError(f"without behaviour_logits, give --num_actions, up to {_MAX_ACTIONS}")
    else:
        logits = np.broadcast_to(np.float32(0), (*arrays["action"].shape, num_actions))
    arrays = {"starts_episode": True} | arrays | {"behaviour_logits": logits}
    return LoggedSteps(**arrays, action_space=space)


def _take_space(arrays: dict[str, Any]) -> MultiDiscrete | Box | None:
    """Removes the arrays that describe actions [T, B, D]."""
    action, given = arrays["action"], {x: arrays.pop(x) for x in _SPACE_ARRAYS if x in arrays}
    if not given and action.ndim < 3 and not np.any(np.mod(action, 1)):
        return None
    if action.ndim == 2:
        action = arrays["action"] = action[..., None]
    if given.keys() == {"action_low", "action_high"}:
        low, high = given.values()
        return Box(np.broadcast_to(low, action.shape[2:]) if low.size == 1 else low, high)
    if given.keys() == {"action_sizes"} and not np.any(np.mod(given["action_sizes"], 1)):
        return MultiDiscrete(given["action_sizes"].astype(int))
    raise InputError(
        "continuous actions need the arrays action_low and action_high, and actions in several "
        "discrete parts need the whole numbers action_sizes"
    )
