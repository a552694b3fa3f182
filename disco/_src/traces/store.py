"""A directory of traces, in shards that each stand alone. docs/formats.md gives the format."""

import collections
import filecmp
import os
import re
import time
import uuid
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
import pydantic

from disco._src.core.conversation import Conversation, Message
from disco._src.core.errors import InputError
from disco._src.core.paths import user_path
from disco._src.core.spaces import Discrete, StoredSpace, VectorSpace, box_of
from disco._src.core.trees import named_leaves
from disco._src.core.types import Rollout
from disco._src.migrations.spaces import upgraded_space
from disco._src.storage import archives, files
from disco._src.traces.trace import OBSERVATION_FIELDS, STEP_FIELDS, Origin, Trace, layout, part

FORMAT = "disco.traces"
FORMAT_VERSION = 5
SUFFIX = ".traces.npz"
# A reader holds one shard, and a writer too.
_SHARD_TRACES, _SHARD_BYTES = 2048, 2**24
_KINDS = {"action": "iuf", "reward": "f", "behaviour_logits": "f"}  # The other fields are bool.


class _Entry(pydantic.BaseModel):
    group: str
    training_step: pydantic.NonNegativeInt
    task: str
    reward: float | None
    length: pydantic.NonNegativeInt  # Its steps in the arrays. 0 for a trace that is only text.
    messages: tuple[Message, ...] | None
    tools: pydantic.NonNegativeInt  # Its place in `tool_sets`.
    options: dict[str, Any] = {}
    start: str = ""
    family: str = ""


class _Index(pydantic.BaseModel):
    origin: Origin
    tool_sets: list[tuple[dict[str, Any], ...]]
    traces: list[_Entry]
    action_space: StoredSpace = None


def run_folder(origin: Origin) -> str:
    """A name that any file system takes, and that no other origin has."""
    words = re.sub(r"\W+", "_", origin.name, flags=re.ASCII).strip("_")
    return f"{words[-120:]}-{origin.digest}".lstrip("-")


def write_traces(
    directory: str | os.PathLike[str], traces: Iterable[Trace], name: str | None = None
) -> int:
    """Streams `traces` into new shards, and gives their number.

    Given a `name`, it replaces the shards that the same call wrote earlier.
    """
    folder, count = user_path(directory), 0
    folder.mkdir(parents=True, exist_ok=True)
    stem = name or f"{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex[:8]}"
    for number, shard in enumerate(_shards(traces)):
        _write_shard(folder / f"{stem}-{number:05d}{SUFFIX}", shard)
        count += len(shard)
    return count


def _shards(traces: Iterable[Trace]) -> Iterator[list[Trace]]:
    """Traces of several origins may come in any order, and fill shards side by side."""
    waiting: dict[Any, list[Trace]] = {}
    count = size = 0
    for trace in traces:
        waiting.setdefault((trace.origin, layout(trace.rollout)), []).append(trace)
        count, size = count + 1, size + _size(trace)
        if count == _SHARD_TRACES or size >= _SHARD_BYTES:
            yield from waiting.values()
            waiting, count, size = {}, 0, 0
    yield from waiting.values()


def _size(trace: Trace) -> int:
    """Roughly, in bytes."""
    messages = trace.conversation.messages if trace.conversation else ()
    words = sum(len(m.content) + len(m.thought) + len(str(m.calls or "")) for m in messages)
    return words + sum(leaf.nbytes for leaf in jax.tree.leaves(trace.rollout))


def _write_shard(path: Path, traces: Sequence[Trace]) -> None:
    tool_sets: list[tuple[dict[str, Any], ...]] = []
    entries = []
    for trace in traces:
        if (tools := trace.conversation.tools if trace.conversation else ()) not in tool_sets:
            tool_sets.append(tools)
        entries.append(
            _Entry(
                group=trace.group,
                training_step=trace.training_step,
                task=trace.task,
                reward=trace.reward,
                length=0 if trace.rollout is None else len(trace.rollout.action),
                messages=trace.conversation.messages if trace.conversation else None,
                tools=tool_sets.index(tools),
                options=trace.conversation.options if trace.conversation else {},
                start=trace.start,
                family=trace.family,
            )
        )
    arrays = jax.tree.map(lambda *x: np.concatenate(x)[:, 0], *(trace.rollout for trace in traces))
    space = arrays and arrays.action_space
    index = _Index(origin=traces[0].origin, tool_sets=tool_sets, traces=entries, action_space=space)
    metadata = index.model_dump(exclude_defaults=True)
    archives.write(path, FORMAT, FORMAT_VERSION, metadata, named_leaves(arrays), compress=True)


def find_shards(directory: str | os.PathLike[str]) -> list[Path]:
    """At any depth, or the one that is named. What a killed writer left is hidden, and ignored."""
    root = user_path(directory)
    if root.is_file() and root.name.endswith(SUFFIX):
        return [root]
    if not root.is_dir():
        fault = "is not a directory of traces" if root.exists() else "does not exist"
        raise InputError(f"{root} {fault}")
    found, seen = [], set[Path]()
    for folder, folders, names in os.walk(root, followlinks=True):
        if (real := Path(folder).resolve()) in seen:  # A link may lead back, or to a place twice.
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        found += [Path(folder, x) for x in sorted(names) if x.endswith(SUFFIX) and x[0] != "."]
    if not found:
        raise InputError(f"{root} holds no traces; evaluate --save_traces=DIR records some")
    return distinct_files(found)


def distinct_files(paths: Iterable[Path], by_name: bool = True) -> list[Path]:
    """Without links and copies. If `by_name`, a copy has the name of its original.

    Two shards of one run may hold the same bytes, where a policy plays the same episodes again.
    """
    kept: list[Path] = []
    alike = collections.defaultdict[tuple[str, int], list[Path]](list)
    for path in paths:
        try:
            others = alike[path.resolve().name if by_name else "", path.stat().st_size]
            if any(filecmp.cmp(path, other, shallow=False) for other in others):
                continue
            others.append(path)
        except OSError:
            pass  # Its reader says what is wrong with it.
        kept.append(path)
    return kept


def read_traces(
    directory: str | os.PathLike[str], on_damage: Callable[[str], object] = warnings.warn
) -> Iterator[Trace]:
    """Streams stored episodes, holding one shard in memory at a time.

    Args:
        directory: Is searched at any depth.
        on_damage: Is told why a shard cannot be read. That shard is skipped.

    Returns:
        The traces, each with its `origin`, `reward`, `rollout` and `conversation`.
    """
    return read_shards(find_shards(directory), on_damage)


def read_shards(paths: Iterable[Path], on_damage: Callable[[str], object]) -> Iterator[Trace]:
    for path in paths:
        try:
            traces = _read_shard(path)
        except InputError as error:
            on_damage(str(error))
        except OSError as error:
            on_damage(f"{path}: {error.strerror}")
        else:
            yield from traces


def _read_shard(path: Path) -> list[Trace]:
    version, metadata, arrays = archives.read_versioned(path, FORMAT, FORMAT_VERSION)
    index = files.validated(_Index, metadata, path)
    lengths = [entry.length for entry in index.traces]
    space = upgraded_space(index.action_space, version)
    has_tools = all(e.tools < len(index.tool_sets) for e in index.traces)
    if not (has_tools and _fit(arrays, lengths, space)):
        raise InputError(f"{path} is damaged: its arrays do not fit its index")
    whole, traces, start = _as_rollout(arrays, space) if arrays else None, [], 0
    for number, entry in enumerate(index.traces):
        # Each earlier trace has one more observation than it has steps.
        rollout = whole and part(whole, start, start + entry.length, observations_ahead=number)
        start += entry.length
        tools = index.tool_sets[entry.tools]
        text = (
            None if entry.messages is None else Conversation(entry.messages, tools, entry.options)
        )
        about = entry.group, entry.training_step, entry.task, entry.reward
        traces.append(Trace(index.origin, *about, rollout, text, entry.start, entry.family))
    return traces


def _fit(arrays: Mapping[str, np.ndarray], lengths: list[int], given: VectorSpace | None) -> bool:
    if not arrays:
        return not any(lengths)
    if not all(lengths) or not arrays.keys() >= {"first", *STEP_FIELDS}:
        return False
    choices, steps = arrays["behaviour_logits"].shape[1:], sum(lengths)
    if len(choices) != 1 or (space := given or Discrete(*choices)).policy_size != choices[0]:
        return False
    widths = {"behaviour_logits": choices, "action_mask": choices, "action": space.blank.shape}
    for name, array in arrays.items():
        rows = steps + len(lengths) * (name not in STEP_FIELDS)
        if name.partition("/")[0] == "observation":
            if array.shape[:1] != (rows,) or array.dtype.kind not in "biuf":
                return False
        elif array.dtype.kind not in _KINDS.get(name, "b") or array.shape != (
            (rows, *widths.get(name, ()))
        ):
            return False
    is_real = arrays["action"].dtype.kind == "f"
    return is_real == (box_of(space) is not None) and space.holds(arrays["action"])


def _as_rollout(arrays: Mapping[str, np.ndarray], space: VectorSpace | None) -> Rollout:
    columns: dict[str, Any] = {name: array[:, None] for name, array in arrays.items()}
    # A network reads an observation's leaves in order, which a plain dictionary would sort.
    leaves = collections.OrderedDict(
        (name.removeprefix("observation/"), array)
        for name, array in columns.items()
        if name.startswith("observation/")
    )
    columns.setdefault("observation", leaves or None)
    fields: dict[str, Any] = {name: columns.get(name) for name in OBSERVATION_FIELDS + STEP_FIELDS}
    return Rollout(**fields, action_space=space)
