"""A language model's work directory, which holds one run with one set of inputs."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from disco._src.core.errors import InputError
from disco._src.core.identity import of_host
from disco._src.core.imports import file_digests
from disco._src.core.paths import user_path
from disco._src.core.settings import flatten
from disco._src.language.pretrained.folder import ADAPTER_WEIGHTS
from disco._src.language.run.config import LanguageConfig
from disco._src.language.run.language_run import LanguageRun
from disco._src.migrations.runs import changed_input_file
from disco._src.runs import workdir as files
from disco._src.runs.checkpoints import latest_step
from disco._src.runs.continuity import Part, Stated, check_same_run
from disco._src.runs.directory import WAYS_OUT
from disco._src.runs.run_record import read_starts, record_start
from disco._src.runtime.progress import say
from disco._src.traces.selection import TEST_TRACES

WARMUP, TRACES = files.WARMUP, "traces"
OWN_FILES = (WARMUP, TRACES, TEST_TRACES, "adapter", "model", *files.RUN_FILES)
_MODEL, _REVISION = "model.name", "model.revision"  # Version 0.2.0's starts hold neither.
# They change no result beyond rounding. `_parts` compares what the model holds.
_FREE = (_REVISION, "model.pass_tokens", "episodes.at_once", "warmup.max_tokens")
_CODE = ("tasks.reward", "tasks.environment", "rule.kind", "sandbox.backend")


def check_spares_inputs(run: LanguageRun, directory: Path) -> None:
    config, written = run.config, [(directory / name).resolve() for name in OWN_FILES]
    models = config.model.name, config.model.adapter, config.warmup.teacher, config.init_rule
    for name in filter(None, (*models, *config.warmup.data, config.tasks.train, config.tasks.test)):
        source = user_path(name).resolve()
        if source == directory.resolve() or any(map(source.is_relative_to, written)):
            raise InputError(f"a run in {directory} would replace {name}; choose another --workdir")
    for name in config.warmup.data:
        if directory.resolve().is_relative_to(user_path(name).resolve()):
            raise InputError(
                f"{directory} lies inside warmup.data, so the run would learn from its own traces; "
                f"name the folders in {name} that hold the data, or choose another --workdir"
            )


def check_is_ours(directory: Path) -> None:
    """Even --overwrite spares a folder such as model/ that no run of this command wrote."""
    if not files.holds_language_model(directory):
        for name in (name for name in OWN_FILES if (directory / name).exists()):
            raise InputError(f"{directory} already holds {name}; choose another --workdir")


def has_progress(directory: Path) -> bool:
    """Whether a start left a checkpoint, a score or RL's weights. If not, a run begins afresh."""
    saved = (directory / name for name in (files.RESULTS, "adapter", "model"))
    return any(map(latest_step, (directory, directory / WARMUP))) or any(map(Path.exists, saved))


def check_holds(run: LanguageRun, directory: Path, keep_results: bool) -> None:
    """Refuses a directory of another config or other inputs. `keep_results` excuses only code."""
    settings = flatten(run.config.model_dump())
    names = {key: np.ravel(settings[key] or run.rule_name).tolist() for key in run.inputs}
    code = file_digests([name for key in _CODE for name in names.get(key, ())])

    def find_parts() -> list[Part]:
        return _parts(run, directory, names, code) if has_progress(directory) else []

    check_same_run(directory, _stated(run, directory), find_parts, code, keep_results)


def _stated(run: LanguageRun, directory: Path) -> list[Stated]:
    """`steps` may grow."""
    if not (path := directory / files.CONFIG).exists():
        return []
    found = LanguageConfig.from_dict(files.read_config(path)).model_dump()
    if found["rule"].get("kind") == run.config.rule["kind"]:
        found["rule"] = run.rule_defaults | found["rule"]
    free = [*_FREE, *["steps"] * (run.config.steps > found["steps"])]
    return [Stated(f"{directory} holds a run that", found, run.config.model_dump(), free)]


def allow_steps(run: LanguageRun, directory: Path) -> None:
    """Stores a larger number of steps. The other keys stay as they were written."""
    stored = files.read_config(directory / files.CONFIG)
    if stored["steps"] != run.config.steps:
        files.write_config(directory, stored | {"steps": run.config.steps})


def _parts(
    run: LanguageRun, directory: Path, names: Mapping[str, list[str]], code: Mapping[str, str]
) -> list[Part]:
    """Those inputs that are code. It refuses any other that has changed under its name."""
    starts = read_starts(directory)
    before = starts[-1].code if starts else {}
    if _MODEL not in before:
        _check_same_files({name: x for name, x in before.items() if name not in code}, directory)
    parts = []
    for key, digest in run.inputs.items():
        named = f"{', '.join(names[key])} ({key})"
        if key in _CODE:
            stored = of_host(before[key]) if key in before else None
            parts.append(Part(named, stored, of_host(digest)))
        elif _MODEL in before and before.get(key) != digest:
            pin = ""
            if key == _MODEL and before.get(_REVISION) != run.revision:
                pin = f"resume with --config.{_REVISION}={before.get(_REVISION)}, or "
            raise InputError(
                f"{named} has changed since the run in {directory} began; {pin}{WAYS_OUT}"
            )
    return parts


def _check_same_files(digests: Mapping[str, str], directory: Path) -> None:
    if name := changed_input_file(digests, ADAPTER_WEIGHTS):
        raise InputError(f"{name} has changed since the run in {directory} began; {WAYS_OUT}")
    say(f"{directory} has no record of its base model's content, which is taken to be unchanged.")


def record(run: LanguageRun, directory: Path) -> None:
    record_start(directory, run.inputs | ({_REVISION: run.revision} if run.revision else {}))


def first_config(directory: Path) -> dict[str, Any]:
    """The stored config, with the digests of the inputs if the first start recorded them."""
    config, first = files.read_config(directory / files.CONFIG), read_starts(directory)[0].code
    inputs = {key: digest for key, digest in first.items() if key != _REVISION}
    return config | ({"inputs": inputs} if _MODEL in inputs else {})
