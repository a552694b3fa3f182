"""Language models and their adapters, in the formats of transformers and PEFT.

transformers itself reads the config and the tokenizer. Their files spell one thing in several
ways, and it decides which one counts.
"""

import hashlib
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from disco._src.core.errors import InputError
from disco._src.core.paths import user_path
from disco._src.core.trees import named_leaves
from disco._src.core.types import Tree
from disco._src.language import llama
from disco._src.language.chat import ChatFormat
from disco._src.language.llama import Architecture
from disco._src.language.lora import AdapterConfig, module_name
from disco._src.language.model import LanguageModel, ModelSettings, check_memory, new_adapter
from disco._src.language.pretrained import folder as stored
from disco._src.language.pretrained import keys as model_keys
from disco._src.language.pretrained.folder import find_model, read_json
from disco._src.storage import files

_EMBEDDING, _HEAD = "model.embed_tokens.weight", "lm_head.weight"
_ADAPTER_PREFIX = "base_model.model."
_BASE_DIGEST = "disco_base_digest"  # In the metadata of an adapter's weights.


def _from_pretrained(reader: str, folder: Path, **options: Any) -> Any:
    load = getattr(stored.extra("transformers"), reader).from_pretrained
    return load(folder, local_files_only=True, trust_remote_code=False, **options)


def _read_config(folder: Path) -> Any:
    """transformers' own object, once every key is known."""
    if (folder / stored.ADAPTER_CONFIG).exists():
        raise InputError(
            f"{folder} holds an adapter; give it as model.adapter, and its base as model.name"
        )
    given = read_json(path := folder / stored.CONFIG)
    if (kind := given.get("model_type")) not in llama.MODEL_TYPES:
        kinds = ", ".join(llama.MODEL_TYPES)
        raise InputError(f"{path} is of no supported model: model_type is {kind!r}, not {kinds}")
    model_keys.check_model_keys(given, path)
    with stored.reading(path):
        config = _from_pretrained("AutoConfig", folder)
        config.standardize_rope_params()  # As its models do. Only now are the outer keys seen.
    return config


def read_chat_format(folder: Path, tokenizer_folder: Path | None = None) -> ChatFormat:
    """Of the model in `folder`, which also holds the tokenizer unless another folder is given."""
    config, source = _read_config(folder), tokenizer_folder or folder
    path = source / stored.TOKENIZER_CONFIG
    model_keys.check_tokenizer_keys(read_json(path), path)
    if not (path := source / stored.TOKENIZER).exists():
        raise InputError(f"{source} has no {path.name}; save its tokenizer with transformers")
    with stored.reading(f"{path}, or a file beside it"):
        theirs = _from_pretrained("AutoTokenizer", source, config=config)
        tokenizer = theirs.backend_tokenizer
    tokenizer.no_truncation()
    tokenizer.no_padding()
    template = theirs.chat_template
    if isinstance(template, dict):
        template = template.get("default")
    if not isinstance(template, str):
        raise InputError(f"{source} has no chat template; choose a model that was tuned for chat")

    generation = read_json(path := folder / stored.GENERATION_CONFIG, optional=True)
    model_keys.check_generation_keys(generation, path)
    with stored.reading(path):
        listed: Any = generation.get("eos_token_id") if path.exists() else config.eos_token_id
        ends = {int(x) for x in (*np.ravel(listed), theirs.eos_token_id) if x is not None}
    return ChatFormat(tokenizer, template, theirs.special_tokens_map, ends)


def _stored_names(params: Tree) -> dict[str, Any]:
    """Each leaf, in the tree's order, by its name in a checkpoint or an adapter."""
    found = {}
    for path, leaf in named_leaves(params).items():
        part, module, name = path.split("/")
        text = module_name(part, module)
        if not name.startswith("lora"):
            found[f"{text}.{name}"] = leaf
        elif part == "embedding":
            found[f"{_ADAPTER_PREFIX}{text}.lora_embedding_{name[-1]}"] = leaf
        else:
            found[f"{_ADAPTER_PREFIX}{text}.{name}.weight"] = leaf
    return found


def _arranged_like(shapes: Tree, arrays: Mapping[str, np.ndarray], folder: Path) -> Tree:
    """Every array must have its place, and every place its array. Matrices are transposed."""
    wanted = {name: list(x.shape)[::-1] for name, x in _stored_names(shapes).items()}
    for name in wanted | dict(arrays):
        found = list(arrays[name].shape) if name in arrays else "absent"
        if found != (shape := wanted.get(name, "absent")):
            raise InputError(f"{name} is {found} in {folder}, and should be {shape}")
        if arrays[name].dtype.name not in ("float32", "float16", "bfloat16"):
            raise InputError(f"{name} is {arrays[name].dtype}; quantised weights are not read")
    return jax.tree.unflatten(jax.tree.structure(shapes), [arrays[name].T for name in wanted])


def _read_architecture(folder: Path) -> Architecture:
    config, path = _read_config(folder).to_dict(), folder / stored.CONFIG
    return files.validated(Architecture, config, path, "is of no supported model")


def _read_weights(folder: Path, model: Architecture) -> tuple[Architecture, dict[str, np.ndarray]]:
    """As in transformers, tied embeddings may have either name, and two that differ are untied."""
    arrays, _ = stored.read_tensors(stored.weight_files(folder))
    arrays = {name: x for name, x in arrays.items() if not name.endswith("rotary_emb.inv_freq")}
    if model.tie_word_embeddings and _HEAD in arrays:
        if np.array_equal(arrays.setdefault(_EMBEDDING, arrays[_HEAD]), arrays[_HEAD]):
            del arrays[_HEAD]
        else:
            model = model.model_copy(update={"tie_word_embeddings": False})
    return model, arrays


def _digest(model: Architecture, arrays: Mapping[str, np.ndarray]) -> str:
    """Of what the model computes, however its weights are split into files."""
    rope = sorted(model.rope_parameters.model_dump().items())
    digest = hashlib.sha256(repr((model.head_dim, model.rms_norm_eps, rope)).encode())
    for name, array in sorted(arrays.items()):
        digest.update(f"{name} {array.dtype} {array.shape}".encode())
        digest.update(array.reshape(-1).view(np.uint8).data)
    return digest.hexdigest()[:16]


def read_model(folder: Path, settings: ModelSettings) -> LanguageModel:
    """With the shape of `settings.adapter`, whose weights `read_adapter` gives."""
    model = _read_architecture(folder)
    check_memory(llama.shapes(model), settings)
    adapter = new_adapter(settings, model.num_hidden_layers) if settings.lora_rank else None
    if settings.adapter:
        adapter = _read_adapter_config(user_path(settings.adapter))
    model, arrays = _read_weights(folder, model)
    weights = _arranged_like(llama.shapes(model), arrays, folder)
    return LanguageModel(model, weights, settings, _digest(model, arrays), adapter)


def _read_adapter_config(folder: Path) -> AdapterConfig:
    given = read_json(path := folder / stored.ADAPTER_CONFIG)
    given = {key: x for key, x in given.items() if x is not None}
    config = files.validated(AdapterConfig, given, path, "is of no plain LoRA")
    model_keys.check_adapter_keys(given, path)
    return config


def adapter_settings(folder: Path) -> dict[str, Any]:
    """The keys of ModelSettings that an adapter implies."""
    config = _read_adapter_config(folder)
    return {
        "adapter": str(folder),
        "name": config.base_model_name_or_path,
        "revision": config.revision,
        "lora_rank": config.r,
        "lora_alpha": config.lora_alpha,
        "trained_layers": len(config.layers) or None,
    }


def read_adapter(folder: Path, model: LanguageModel) -> Tree:
    config = _read_adapter_config(folder)
    if config.loras(model.architecture) != model.loras or not model.loras:
        raise InputError(
            f"{folder} does not fit {model.settings.name}; correct target_modules, "
            f"exclude_modules or layers_to_transform in its {stored.ADAPTER_CONFIG}"
        )
    if config.ensure_weight_tying and {"embedding", "output"} & {part for part, _ in model.loras}:
        raise InputError(f"{folder} sets ensure_weight_tying, which is not supported")
    arrays, metadata = stored.read_tensors([folder / stored.ADAPTER_WEIGHTS])
    arrays = _without_base(arrays, model, folder)
    for name in arrays:
        module = name.removeprefix(_ADAPTER_PREFIX).partition(".lora_")[0]
        if not config.applies_to(module):
            raise InputError(
                f"{folder} has weights for {module}, which its {stored.ADAPTER_CONFIG} leaves "
                "out; correct target_modules, exclude_modules or layers_to_transform there"
            )
    params = _arranged_like(model.init(jax.random.key(0)), arrays, folder)
    _check_base(folder, config, metadata.get(_BASE_DIGEST), model)
    if (folder / stored.TOKENIZER_CONFIG).exists():
        base = find_model(model.settings.name, model.settings.revision)
        if not read_chat_format(base, folder).reads_like(read_chat_format(base)):
            raise InputError(
                f"{folder} has another tokenizer or chat template than {model.settings.name}; copy "
                "those files into a copy of that model, and give the copy as model.name"
            )
    return model.place(params)


def _without_base(
    arrays: Mapping[str, np.ndarray], model: LanguageModel, folder: Path
) -> dict[str, np.ndarray]:
    """Beside a LoRA of the embeddings or the head, PEFT stores their weights, and loads them."""
    kept = dict(arrays)
    for name in arrays:
        own = name.removeprefix(_ADAPTER_PREFIX).replace(".base_layer", "")
        if own in (_EMBEDDING, _HEAD):
            base = _stored_names(model.frozen_parts())
            weight = base.get(own, base[_EMBEDDING]).T
            if not np.array_equal(kept.pop(name).astype(weight.dtype), weight):
                raise InputError(
                    f"{folder} changes the base model's {own}; merge the adapter into its base "
                    "with PEFT, and give the result as model.name"
                )
    return kept


def _check_base(
    folder: Path, config: AdapterConfig, digest: str | None, model: LanguageModel
) -> None:
    """By the digest that our adapters hold. PEFT's only name their base."""
    name, own = config.base_model_name_or_path, model.settings.name
    if digest is None:
        if name == own and config.revision in (None, model.settings.revision):
            return
        if not name or not (name == own or user_path(name).is_dir()):
            raise InputError(
                f"{folder} is an adapter of {name or 'an unnamed model'}, and model.name is {own}; "
                f"if they are one model, write {own!r} as base_model_name_or_path in its "
                f"{stored.ADAPTER_CONFIG}"
            )
        base = find_model(name, config.revision)
        digest = _digest(*_read_weights(base, _read_architecture(base)))
    if digest != model.digest:
        pinned = f" and model.revision={config.revision}" * bool(config.revision)
        raise InputError(
            f"{folder} is an adapter of another base model than {own} now holds; its own was "
            f"model.name={name}{pinned}"
        )


def write_trained(folder: Path, model: LanguageModel, params: Tree, source: Path) -> None:
    """An adapter for PEFT, or else a whole model like the one in `source`."""
    settings, params = model.settings, {k: x for k, x in params.items() if k in model.parts}
    folder.mkdir(parents=True, exist_ok=True)
    metadata = {"format": "pt", "disco_format_version": str(stored.FORMAT_VERSION)}
    if model.adapter:
        config = model.adapter.model_dump(mode="json", exclude_unset=True) | {
            "task_type": "CAUSAL_LM",
            "base_model_name_or_path": settings.name,
            "revision": stored.commit_of(settings.name, source),
        }
        files.write_json(folder / stored.ADAPTER_CONFIG, config)
        metadata[_BASE_DIGEST] = model.digest
    else:
        params = model.frozen_parts() | params
        for text in (stored.TOKENIZER, *stored.OPTIONAL_TEXTS):
            if (source / text).exists():
                shutil.copyfile(source / text, folder / text)
        config = read_json(source / stored.CONFIG)
        config.pop("torch_dtype", None)
        config["dtype"] = "float32"  # Or transformers would round the weights.
        config["tie_word_embeddings"] = model.architecture.tie_word_embeddings
        files.write_json(folder / stored.CONFIG, config)
    arrays = {
        name: np.asarray(x).T.astype(np.float32, order="C")
        for name, x in _stored_names(params).items()
    }
    name = stored.ADAPTER_WEIGHTS if model.adapter else stored.WEIGHTS
    with files.replacing(folder / name) as file:
        file.write(stored.extra("safetensors.numpy").save(arrays, metadata))
