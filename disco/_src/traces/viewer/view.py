"""Makes the viewer's page, with each episode once however its sources overlap."""

import collections
import itertools
import json
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import TypeAlias

from disco._src.core.paths import user_path
from disco._src.runtime.progress import say
from disco._src.storage import ownership
from disco._src.traces.convert import is_foreign, read_source
from disco._src.traces.selection import warn_of_damage
from disco._src.traces.store import distinct_files, find_shards, read_shards
from disco._src.traces.trace import Trace

_Source: TypeAlias = Callable[[], Iterator[Trace]]
_Part: TypeAlias = tuple[str, str, int]  # A run's name and digest, and a training step.


def view(sources: Sequence[str], output: Path, groups: int | None) -> None:
    from disco._src.traces.viewer import page as viewer  # Importing matplotlib takes a second.

    runs = viewer.gather(_each_once(_open(sources)), groups)
    ownership.save({output: viewer.render(runs).encode()})
    say(f"Saved {output}")


def _open(names: Sequence[str]) -> list[_Source]:
    """All shards are one source, and the first, since they hold more than their export does."""
    paths = list(map(user_path, names))
    found = (find_shards(path) for path in paths if not is_foreign(str(path)))
    shards = distinct_files(itertools.chain.from_iterable(found))
    chats = distinct_files((path for path in paths if is_foreign(str(path))), by_name=False)
    stored: list[_Source] = [partial(read_shards, shards, warn_of_damage)] if shards else []
    return stored + [partial(read_source, path) for path in chats]


def _each_once(sources: Sequence[_Source]) -> Iterator[Trace]:
    """Leaves out a source's part of a training step, if another source holds all of that part.

    Single episodes are not compared, since a policy may well play the same one twice.
    """
    held = [_episodes_by_part(source) if len(sources) > 1 else {} for source in sources]
    for place, source in enumerate(sources):
        repeated = {
            part
            for part, own in held[place].items()
            for other, its in enumerate(held)
            if part in its and (own < its[part] or (other < place and own == its[part]))
        }
        yield from (trace for trace in source() if _part(trace) not in repeated)


def _episodes_by_part(source: _Source) -> dict[_Part, collections.Counter[int]]:
    """Episodes are known by what an export keeps of them."""
    parts = collections.defaultdict[_Part, collections.Counter[int]](collections.Counter)
    for trace in source():
        messages = trace.conversation.messages if trace.conversation else ()
        said = [(x.role, x.content, [call.arguments for call in x.calls]) for x in messages]
        parts[_part(trace)][hash(json.dumps([trace.group, trace.reward, said]))] += 1
    return parts


def _part(trace: Trace) -> _Part:
    return trace.origin.name, trace.origin.digest, trace.training_step
