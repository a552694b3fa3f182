"""Language models and their adapters, in the formats of transformers and PEFT."""

import contextlib
import functools
import re
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

import jax
import numpy as np
import pydantic

from disco._src.core.errors import InputError, describe
from disco._src.core.imports import import_extra
from disco._src.core.trees import named_leaves
from disco._src.core.types import Tree
from disco._src.language.chat import ChatFormat
from disco._src.language.model import LanguageModel, ModelSettings
from disco._src.networks import llama
from disco._src.networks.llama import Adapter, Architecture
from disco._src.runtime.limits import check_fits
from disco._src.storage import files

FORMAT_VERSION = 1  # In the metadata of each .safetensors file that is written.
ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_WEIGHTS, _SHARDS = "model.safetensors", "model.safetensors.index.json"
_OPTIONAL_TEXTS = ("generation_config.json", "tokenizer_config.json", "chat_template.jinja")
_MAX_JSON_BYTES = 2**24
_OWNERS = llama.PROJECTIONS | {"q_norm": "self_attn", "k_norm": "self_attn"}


class _AdapterConfig(pydantic.BaseModel):
    """What is read of PEFT's. The options that would change the arithmetic must be off."""

    peft_type: Literal["LORA"]
    base_model_name_or_path: str | None = None
    r: pydantic.PositiveInt
    lora_alpha: pydantic.PositiveFloat
    layers_to_transform: list[int] | None = None
    use_rslora: Literal[False] = False
    use_dora: Literal[False] = False
    alpha_pattern: dict[str, Any] = pydantic.Field({}, max_length=0)


def _extra(module: str) -> Any:
    return import_extra(module, "lm", "language models")


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[None]:
    """The readers of these formats raise errors of their own, which name no file."""
    try:
        yield
    except (InputError, MemoryError):
        raise
    except Exception as error:
        raise InputError(f"cannot read {path}: {describe(error)}") from error


def find_model(name: str) -> Path:
    """A folder, or the hub's copy of the model of that name. No pickle is fetched."""
    if (folder := Path(name).expanduser()).is_dir():
        return folder
    if not re.fullmatch(r"\w[\w.-]*/[\w.-]+", name) or folder.parent.exists():
        raise InputError(f"the model {name} is neither a folder nor a name on the hub")
    hub = _extra("huggingface_hub")
    try:
        return _download(hub, name)
    except Exception as error:
        raise InputError(f"cannot fetch the model {name}: {describe(error)}") from error


def _download(hub: Any, name: str) -> Path:
    """File by file, as transformers does, since some mirrors of the hub list no repository."""
    folder = Path(hub.hf_hub_download(name, "config.json")).parent  # Named after its commit.
    fetch = functools.partial(hub.hf_hub_download, name, revision=folder.name)
    for file in (*_OPTIONAL_TEXTS, _SHARDS):
        with contextlib.suppress(_extra("huggingface_hub.errors").EntryNotFoundError):
            fetch(file)
    shards = _read_json(folder / _SHARDS, optional=True).get("weight_map", {}).values()
    weights = sorted({x for x in shards if x.endswith(".safetensors")}) or [_WEIGHTS]
    for file in ("tokenizer.json", *weights):
        fetch(file)
    return folder


def _read_json(path: Path, optional: bool = False) -> dict[str, Any]:
    if not path.exists():
        if optional:
            return {}
        raise InputError(f"{path.parent} has no {path.name}")
    return files.read_object(path, 1, _MAX_JSON_BYTES)


def read_chat_format(folder: Path) -> ChatFormat:
    tokenizers = _extra("tokenizers")
    with _reading(path := folder / "tokenizer.json"):
        tokenizer = tokenizers.Tokenizer.from_file(str(path))
    tokenizer.no_truncation()
    tokenizer.no_padding()
    config = _read_json(folder / "tokenizer_config.json")
    own = folder / "chat_template.jinja"
    template = files.read_text(own) if own.exists() else config.get("chat_template")
    if isinstance(template, list):
        template = {x.get("name"): x.get("template") for x in template}.get("default")
    if not isinstance(template, str):
        raise InputError(f"{folder} has no chat template; choose a model that was tuned for chat")
    named = {key: x for key, x in config.items() if key.endswith("_token")}
    texts = {key: x.get("content") if isinstance(x, dict) else x for key, x in named.items()}
    ends: Any = _read_json(folder / "generation_config.json", optional=True).get("eos_token_id")
    ends = [*np.ravel(ends), tokenizer.token_to_id(str(texts.get("eos_token")))]
    return ChatFormat(tokenizer, template, texts, {int(x) for x in ends if x is not None})


def _stored_names(params: Tree) -> dict[str, Any]:
    """Each leaf, in the tree's order, by its name in a checkpoint or an adapter."""
    found = {}
    for path, leaf in named_leaves(params).items():
        part, module, name = path.split("/")
        words = ["model", part] if part.startswith("layers") else ["model"] * (module != "lm_head")
        text = ".".join(filter(None, [*words, _OWNERS.get(module), module, name]))
        found[f"base_model.model.{text}.weight" if name.startswith("lora") else text] = leaf
    return found


def _read_like(shapes: Tree, paths: list[Path], exactly: bool) -> Tree:
    arrays: dict[str, np.ndarray] = {}
    for path in paths:
        with _reading(path), _extra("safetensors").safe_open(path, "numpy") as file:
            version = (file.metadata() or {}).get("disco_format_version", "1")
            files.check_version(int(version), FORMAT_VERSION, path)
            arrays |= {name: file.get_tensor(name).T for name in file.keys()}  # noqa: SIM118
    wanted = _stored_names(shapes)
    for name in wanted | (arrays if exactly else {}):
        found, shape = (
            list(x[name].shape)[::-1] if name in x else "absent" for x in (arrays, wanted)
        )
        if found != shape:
            raise InputError(f"{name} is {found} in {paths[0].parent}, and should be {shape}")
        if arrays[name].dtype.name not in ("float32", "float16", "bfloat16"):
            raise InputError(f"{name} is {arrays[name].dtype}; quantised weights are not read")
    return jax.tree.unflatten(jax.tree.structure(shapes), [arrays[name] for name in wanted])


def read_model(folder: Path, settings: ModelSettings) -> LanguageModel:
    path = folder / "config.json"
    model = files.validated(Architecture, _read_json(path), path, "is of no supported model")
    if not (paths := sorted(folder.glob("model*.safetensors"))):
        raise InputError(f"{folder} has no model.safetensors, and other formats are not read")
    table = {"weight": jax.ShapeDtypeStruct((model.hidden_size, model.vocab_size), float)}
    layer = jax.eval_shape(lambda key: llama.init_layer(model, Adapter(), key), jax.random.key(0))
    shapes = {f"layers.{number}": layer for number in range(model.num_hidden_layers)}
    shapes["embedding"] = {"embed_tokens": table}
    shapes["output"] = {"norm": layer["input_layernorm"]}
    shapes["output"] |= {} if model.tie_word_embeddings else {"lm_head": table}
    size = sum(x.size for x in jax.tree.leaves(shapes)) * np.dtype(settings.dtype).itemsize
    check_fits(size // jax.device_count(), f"the model {settings.name}")
    return LanguageModel(model, _read_like(shapes, paths, exactly=False), settings)


def adapter_settings(folder: Path) -> dict[str, Any]:
    """The keys of ModelSettings that an adapter implies."""
    path = folder / ADAPTER_CONFIG
    config = files.validated(_AdapterConfig, _read_json(path), path, "is of no plain LoRA")
    layers = config.layers_to_transform and len(config.layers_to_transform)
    settings = {"lora_rank": config.r, "lora_alpha": config.lora_alpha, "trained_layers": layers}
    return settings | {"name": config.base_model_name_or_path}


def read_adapter(folder: Path, model: LanguageModel) -> Tree:
    stored = adapter_settings(folder)
    for key in ("lora_rank", "lora_alpha"):
        if stored[key] != (own := getattr(model.settings, key)):
            raise InputError(f"{folder} needs model.{key}={stored[key]}, and that is {own}")
    shapes = model.init(jax.random.key(0))
    return model.place(_read_like(shapes, [folder / ADAPTER_WEIGHTS], exactly=True))


def write_trained(folder: Path, model: LanguageModel, params: Tree, source: Path) -> None:
    """An adapter for PEFT, or else a whole model like the one in `source`."""
    settings, params = model.settings, {k: x for k, x in params.items() if k in model.parts}
    folder.mkdir(parents=True, exist_ok=True)
    if settings.lora_rank:
        config = {
            "peft_type": "LORA",
            "task_type": "CAUSAL_LM",
            "base_model_name_or_path": settings.name,
            "r": settings.lora_rank,
            "lora_alpha": settings.lora_alpha,
            "target_modules": list(llama.PROJECTIONS),
            "layers_to_transform": list(range(model.lowest_trained, model.depth)),
        }
        files.write_json(folder / ADAPTER_CONFIG, config)
    else:
        params = model.frozen | params
        for text in (x for x in ("tokenizer.json", *_OPTIONAL_TEXTS) if (source / x).exists()):
            shutil.copyfile(source / text, folder / text)
        config = _read_json(source / "config.json")  # Or transformers would round the weights.
        config = {key: x for key, x in config.items() if key != "torch_dtype"} | {
            "dtype": "float32"
        }
        files.write_json(folder / "config.json", config)
    arrays = {
        name: np.asarray(x).T.astype(np.float32, order="C")
        for name, x in _stored_names(params).items()
    }
    metadata = {"format": "pt", "disco_format_version": str(FORMAT_VERSION)}
    name = ADAPTER_WEIGHTS if settings.lora_rank else _WEIGHTS
    with files.replacing(folder / name) as file:
        file.write(_extra("safetensors.numpy").save(arrays, metadata))
