"""Traces of compiled programs, in the JSON that ui.perfetto.dev opens."""

import gzip
import json
import re
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, TypeAlias

import jax

from disco._src.runtime.gpu.launches import ROLLOUT
from disco._src.storage.files import replacing

FORMAT_VERSION = 1

Events: TypeAlias = list[dict[str, Any]]

_INSTRUCTION = re.compile(r'^\s*(?:ROOT )?%(\S+) = .*op_name="([^"]*)"', re.MULTILINE)
# JAX wraps a scope's name in those of its transformations: transpose(jvp(rule)).
_SCOPE = re.compile(r"((?:transpose\(|jvp\(|vmap\()*)([A-Za-z]\w*)\)*")
_NOT_SCOPES = re.compile(r"while|body|cond|closed_call|shard_map|branch_\d+_fun|custom_\w+")
# These only mark loops for a dry run's counts, and would stand before nearly every name.
_MARKS = re.compile(rf"lifetime|environment_\d+|skip_padding|{ROLLOUT}")


def record(program: jax.stages.Compiled, *arguments: Any) -> Events:
    """Traces one call. Each operation is named by the scopes that hold it."""
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder, create_perfetto_trace=True, profiler_options=options):
            jax.block_until_ready(program(*arguments))
        (path,) = Path(folder).rglob("perfetto_trace.json.gz")
        events = json.loads(gzip.decompress(path.read_bytes()))["traceEvents"]

    # On a CPU, XLA's own events carry only names such as fusion.412.
    origins = dict(_INSTRUCTION.findall(program.as_text() or ""))
    for event in events:
        if origin := origins.get(event.get("args", {}).get("hlo_op")):
            *path_in, operation = origin.split("/")
            event["args"]["origin"] = origin
            event["name"] = f"{'/'.join(dict.fromkeys(_scopes(path_in)))}: {operation}".lstrip(": ")
    return [event for event in events if event]


def _scopes(parts: list[str]) -> Iterator[str]:
    for match in map(_SCOPE.fullmatch, parts):
        if match and not (_NOT_SCOPES.fullmatch(match[2]) or _MARKS.fullmatch(match[2])):
            yield f"{match[2]} (backward)" if "transpose" in match[1] else match[2]


def write_profile(path: Path, recordings: Mapping[str, Events]) -> None:
    """One trace, in which each recording's processes carry its name."""
    events, processes = [], dict[tuple[str, int], int]()
    for title, recorded in recordings.items():
        for event in recorded:
            number = processes.setdefault((title, event["pid"]), len(processes) + 1)
            events.append(event | {"pid": number})
            if event["name"] == "process_name":
                events[-1]["args"] = {"name": f"{title} {event['args']['name']}"}
    trace = {"otherData": {"format_version": FORMAT_VERSION}, "traceEvents": events}
    with replacing(path) as file:
        file.write(gzip.compress(json.dumps(trace).encode(), compresslevel=6))
