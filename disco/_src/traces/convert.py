"""Exports traces as chats, and imports chats or logged arrays as traces."""

import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from disco._src.core.conventions import Convention
from disco._src.core.errors import InputError
from disco._src.core.paths import user_path
from disco._src.migrations.chats import refuse_earlier_import
from disco._src.runtime.progress import say
from disco._src.traces import formats as trace_formats
from disco._src.traces.chats.chat import Dialect
from disco._src.traces.selection import Selection, warn_of_damage
from disco._src.traces.store import SUFFIX, read_traces, run_folder, write_traces
from disco._src.traces.trace import Origin, Trace

_CHAT_READER = 3  # Raise it when the same file would be read differently.


def is_foreign(source: str) -> bool:
    """Whether it is a file in another format than that of our traces."""
    return user_path(source).is_file() and not source.endswith(SUFFIX)


def export_chats(traces: Selection, output: Path, dialect: Dialect, bare: bool) -> None:
    output.parent.mkdir(parents=True, exist_ok=True)
    count = trace_formats.write_chats(output, traces.read(), dialect, bare)
    say(f"Saved {count:,} conversations in {output}")


def import_file(
    name: str, output: Path, reward: Any, final_observation: Any, num_actions: int | None
) -> None:
    """The last three arguments describe an .npz file of arrays."""
    source = user_path(name)
    if output.exists() and not output.is_dir():
        raise InputError(f"{output} is a file, and imported traces need a directory")
    digest = trace_formats.digest_of(source)

    def folder_for(*reader: object) -> Path:
        return output / run_folder(Origin(source.name).identified_by(digest, *reader))

    if source.suffix.lower() == ".npz":
        if not (reward and final_observation):
            missing = "final_observation" if reward else "reward"
            raise InputError(f"--{missing} is required; see --help")
        folder = folder_for(reward, final_observation, num_actions)
        convention = Convention(reward, final_observation)
        traces = trace_formats.read_logged(source, convention, num_actions)
    else:
        refuse_earlier_import(source, folder_for)
        folder = folder_for(_CHAT_READER)
        traces = trace_formats.read_chats(source)
    if folder.exists():
        return say(f"{folder} already holds {source}. To import it again, delete that folder.")
    # The folder appears whole or not at all, so a bad line leaves nothing behind.
    partial = output / f".{uuid.uuid4().hex}.partial"
    try:
        count = write_traces(partial, traces, "imported")
        partial.rename(folder)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
    say(f"Saved {count:,} episodes in {folder}")


def read_source(source: Path) -> Iterator[Trace]:
    """A folder of traces, or a file of chats."""
    if not is_foreign(str(source)):
        return read_traces(source, warn_of_damage)
    if source.suffix.lower() == ".npz":
        raise InputError(f"{source} is no shard of traces; the command convert imports arrays")
    return trace_formats.read_chats(source)
