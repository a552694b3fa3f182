"""The keys of a model's and an adapter's JSON files. One that is not listed here must be off.

So a key that a later library adds, or that only a publisher's own code reads, is refused.
"""

import fnmatch
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from disco._src.core.errors import InputError
from disco._src.language.llama import Architecture
from disco._src.language.lora import AdapterConfig

# Notes, and options for speed, for what a call returns, and for where a text is padded.
_NOTES = """
    _* *_version unsloth* name_or_path model_name use_cache *_token_id output_*
    return_dict* torchscript use_bfloat16 tf_legacy_loss
"""
# A run's `episodes` settings decide how tokens are drawn, as RL needs the model's own distribution.
_SAMPLING = """
    do_sample temperature top_k top_p top_h min_p typical_p epsilon_cutoff eta_cutoff
    repetition_penalty presence_penalty frequency_penalty length_penalty max_length max_new_tokens
    max_time num_beams num_beam_groups early_stopping num_return_sequences
"""
_GENERATION_SPEED = """
    cache_implementation cache_config max_cache_len compile_config disable_compile low_memory
    prefill_chunk_size continuous_batching_config *assistant* target_lookbehind prompt_lookup_*
    max_matching_ngram_size renormalize_logits remove_invalid_values chat_format trust_remote_code
"""
# transformers turns these into the fields of an Architecture.
_OLD_SPELLINGS = "rope_theta rope_scaling original_max_position_embeddings"
# No dropout is applied, so that an update sees the probabilities that were sampled from.
_MODEL_NOTES = """
    architectures dtype torch_dtype initializer_range pretraining_tp attention_dropout id2label
    label2id num_labels problem_type tokenizer_class is_llama_config transformers.js_config
    attn_implementation gradient_checkpointing chunk_size_feed_forward max_window_layers
    use_sliding_window tokenizer_model_max_length tokenizer_padding_side max_sequence_length
"""
_ADAPTER_NOTES = """
    auto_mapping peft_version inference_mode lora_dropout fan_in_fan_out megatron_core eva_config
    qalora_group_size runtime_config
"""
# These are off at 1, and not at 0 or false.
_OFF_AT_ONE = ("is_causal", "partial_rotary_factor", "guidance_scale", "encoder_repetition_penalty")
_FORCED = ("forced_bos_token_id", "forced_eos_token_id")


def _check_off(values: Mapping[str, Any], known: Iterable[str], path: Path) -> None:
    """`known` are patterns of keys, several to a string."""
    patterns = " ".join(known).split()
    for key, value in values.items():
        is_known = key not in _FORCED and any(fnmatch.fnmatchcase(key, x) for x in patterns)
        if key in _OFF_AT_ONE:
            is_off = value in (None, 1)
        else:
            is_off = value is None if key in _FORCED else not value
        if not (is_known or is_off):
            raise InputError(
                f"{path} sets {key} to {value!r:.60}, which is not supported; if that changes no "
                "output, remove it from a copy of the folder"
            )


def check_model_keys(config: Mapping[str, Any], path: Path) -> None:
    known = (*Architecture.model_fields, _OLD_SPELLINGS, _MODEL_NOTES, _NOTES)
    _check_off(config, (*known, _SAMPLING, _GENERATION_SPEED), path)


def check_generation_keys(config: Mapping[str, Any], path: Path) -> None:
    _check_off(config, (_NOTES, _SAMPLING, _GENERATION_SPEED), path)


def check_tokenizer_keys(config: Mapping[str, Any], path: Path) -> None:
    """transformers reads the others. These name code, or a file that is not fetched."""
    outside = ("auto_map", "fast_tokenizer_files", "gguf_file")
    _check_off({key: config.get(key) for key in outside}, (), path)


def check_adapter_keys(config: Mapping[str, Any], path: Path) -> None:
    _check_off(config, (*AdapterConfig.model_fields, _ADAPTER_NOTES), path)
