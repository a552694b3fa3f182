"""The files of a work directory, and its lock. docs/formats.md describes them."""

import contextlib
import shutil
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import filelock

from disco._src.core.errors import InputError
from disco._src.migrations.language import upgraded_language_config
from disco._src.migrations.rules import upgraded_config
from disco._src.runtime.devices import is_leader
from disco._src.storage.files import read_object, write_json

RULE = "rule.npz"
UNTRAINED_RULE = "untrained_rule.npz"
BEST_RULE = "best_rule.npz"
RULE_HISTORY = "rule_history"
CONFIG = "config.json"
METRICS = "metrics.jsonl"
TENSORBOARD = "tensorboard"
EVALUATION_BOARD = "tensorboard_evaluation"
CHECKPOINTS = "checkpoints"
EARLIER_STAGE = "earlier_stage"
LIFETIMES = "lifetimes"
VALIDATION_LIFETIMES = "validation_lifetimes"
RESULTS = "results.json"
PLOT = "curves.png"
RADAR = "bsuite.png"
ANALYSIS = "analysis.json"
ANALYSIS_PAGE = "analysis.html"
RUN_RECORD = "run.json"
SWEEP = "sweep.json"
HELD_OUT = "held_out"  # In a study, it holds the evaluation of all its rules, and STUDY.
STUDY = "study.json"
STUDY_PAGE = "report.html"
STUDY_EXPORT = "figures"
EVOLUTION = "evolution"  # In a tuning, it holds a discovery for each rule that evolves.
TUNING = "tuning.json"
TRIAL_LIFETIMES = "trial_lifetimes"
WARMUP = "warmup"  # Of a language model: a key of its config, and that stage's folder.
LOG = "log.txt"
PROFILE = "profile.json.gz"
_RULES = (RULE, UNTRAINED_RULE, BEST_RULE, RULE_HISTORY)
DISCOVERY_FILES = (*_RULES, METRICS, TENSORBOARD, CHECKPOINTS, CONFIG)
_EVALUATION_FILES = (RESULTS, PLOT, RADAR, EVALUATION_BOARD, LIFETIMES, VALIDATION_LIFETIMES)
_OTHER_FILES = (ANALYSIS, ANALYSIS_PAGE, RUN_RECORD, PROFILE, EARLIER_STAGE)
RUN_FILES = (*_EVALUATION_FILES, *_OTHER_FILES, *DISCOVERY_FILES)
_LOCK = ".lock"

CONFIG_VERSION = 2


def rule_at(step: int) -> str:
    """The file of the rule that was validated at this meta-step."""
    return f"{RULE_HISTORY}/step_{step}.npz"


@contextlib.contextmanager
def claim(directory: Path) -> Iterator[None]:
    """Makes the directory and keeps other runs out. The system frees the lock of a killed run."""
    if directory.exists() and not directory.is_dir():
        raise InputError(f"the work directory {directory} is a file")
    if not is_leader():
        yield
        return
    directory.mkdir(parents=True, exist_ok=True)
    try:
        lock = filelock.FileLock(directory / _LOCK).acquire(blocking=False)
    except filelock.Timeout as error:
        raise InputError(f"another run is using {directory}") from error
    with lock:
        for leftover in [
            *directory.glob(".*.partial"),
            *directory.glob(f"{RULE_HISTORY}/.*.partial"),
        ]:
            leftover.unlink()
        yield


def remove(directory: Path, names: Sequence[str]) -> None:
    for path in (directory / name for name in names):
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        else:
            path.unlink(missing_ok=True)


def write_config(directory: Path, config: Mapping[str, Any]) -> None:
    write_json(directory / CONFIG, {"format_version": CONFIG_VERSION, **config})


def holds_language_model(directory: Path) -> bool:
    """Whether `train_lm` wrote it. Its config and metrics are then no discovery's."""
    return (directory / CONFIG).is_file() and WARMUP in read_config(directory / CONFIG)


def read_config(path: Path) -> dict[str, Any]:
    return upgraded_language_config(upgraded_config(read_object(path, CONFIG_VERSION)))
