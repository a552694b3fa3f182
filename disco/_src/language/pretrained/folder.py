"""Finds a language model's folder, on disk or on the hub, and reads its JSON and its tensors."""

import contextlib
import functools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pydantic

from disco._src.core.errors import InputError, describe
from disco._src.core.imports import import_extra
from disco._src.core.paths import user_path
from disco._src.storage import files

FORMAT_VERSION = 2  # In the metadata of each .safetensors file that is written.
ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
CONFIG, GENERATION_CONFIG = "config.json", "generation_config.json"
TOKENIZER, TOKENIZER_CONFIG = "tokenizer.json", "tokenizer_config.json"
WEIGHTS, _INDEX = "model.safetensors", "model.safetensors.index.json"
OPTIONAL_TEXTS = (
    GENERATION_CONFIG,
    TOKENIZER_CONFIG,
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
)
_MAX_JSON_BYTES = 2**24


class _Index(pydantic.BaseModel):
    weight_map: dict[str, str]


def extra(module: str) -> Any:
    return import_extra(module, "lm", "language models")


@contextlib.contextmanager
def reading(path: object) -> Iterator[None]:
    """The readers of these formats raise errors of their own, which name no file."""
    try:
        yield
    except (InputError, MemoryError):
        raise
    except Exception as error:
        raise InputError(f"cannot read {path}: {describe(error)}") from error


def find_model(name: str, revision: str | None = None) -> Path:
    """A folder, or the hub's copy of the model of that name. No pickle is fetched."""
    if (folder := user_path(name)).is_dir():
        return folder
    if not re.fullmatch(r"\w[\w.-]*/[\w.-]+", name) or folder.parent.exists():
        raise InputError(f"the model {name} is neither a folder nor a name on the hub")
    hub = extra("huggingface_hub")
    try:
        return _download(hub, name, revision)
    except Exception as error:
        raise InputError(f"cannot fetch the model {name}: {describe(error)}") from error


def commit_of(name: str, folder: Path) -> str | None:
    """The hub's commit that `find_model` gave for `name`, or None for a folder of the user's."""
    return None if user_path(name).is_dir() else folder.name


def _download(hub: Any, name: str, revision: str | None) -> Path:
    """File by file, as transformers does, since some mirrors of the hub list no repository."""
    folder = Path(hub.hf_hub_download(name, CONFIG, revision=revision)).parent
    fetch = functools.partial(hub.hf_hub_download, name, revision=folder.name)  # Its commit.
    for file in (*OPTIONAL_TEXTS, ADAPTER_CONFIG, _INDEX, WEIGHTS):
        with contextlib.suppress(extra("huggingface_hub.errors").EntryNotFoundError):
            fetch(file)
    for path in (folder / TOKENIZER, *weight_files(folder)):
        fetch(path.name)
    return folder


def read_json(path: Path, optional: bool = False) -> dict[str, Any]:
    if not path.exists():
        if optional:
            return {}
        raise InputError(f"{path.parent} has no {path.name}")
    return files.read_object(path, 1, _MAX_JSON_BYTES)


def weight_files(folder: Path) -> list[Path]:
    """As transformers chooses them: the single file, or else those that the index names."""
    if (folder / WEIGHTS).exists():
        return [folder / WEIGHTS]
    if not (index := folder / _INDEX).exists():
        raise InputError(f"{folder} has no {WEIGHTS} or {_INDEX}, and other formats are not read")
    names = sorted(set(files.validated(_Index, read_json(index), index).weight_map.values()))
    for name in names:
        if Path(name).name != name or not name.endswith(".safetensors"):
            raise InputError(f"{index} names {name!r:.80}, which is no .safetensors file beside it")
    return [folder / name for name in names]


def read_tensors(paths: list[Path]) -> tuple[dict[str, np.ndarray], dict[str, str]]:
    """By name, and the files' metadata."""
    arrays: dict[str, np.ndarray] = {}
    metadata: dict[str, str] = {}
    for path in paths:
        if not path.exists():
            raise InputError(f"{path} is absent")
        with reading(path), extra("safetensors").safe_open(path, "numpy") as file:
            metadata |= file.metadata() or {}
            files.check_version(int(metadata.get("disco_format_version", 1)), FORMAT_VERSION, path)
            for name in file.keys():  # noqa: SIM118
                if name in arrays:
                    raise InputError(f"{name} is in {path} and in another file; keep only one")
                arrays[name] = file.get_tensor(name)
    return arrays, metadata
