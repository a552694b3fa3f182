"""Whatever a model's, a tokenizer's or an adapter's files say is done as their libraries do it."""

import dataclasses
import json
import shutil
import warnings

import jax
import numpy as np
import pytest
from builders import KEY
from safetensors.numpy import load_file, save_file
from tiny_models import VOCABULARY, our_logits, peers, read_model, their_logits, write_model

from disco import InputError, Message
from disco._src.language.llama import PROJECTIONS
from disco._src.language.model import ModelSettings
from disco._src.language.pretrained import weights as pretrained
from disco._src.runtime import limits

TOKENS = np.random.default_rng(0).integers(VOCABULARY, size=40).tolist()
GONE = object()
LLAMA_3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}
EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    kinds = ("llama", "qwen2", "qwen3")
    return {x: write_model(tmp_path_factory.mktemp(x), x, num_hidden_layers=2) for x in kinds}


@pytest.fixture
def folder(originals, tmp_path):
    return shutil.copytree(originals["llama"], tmp_path / "model")


def edit(path, changes):
    values = (json.loads(path.read_text()) if path.exists() else {}) | changes
    path.write_text(json.dumps({key: x for key, x in values.items() if x is not GONE}))


def take_weights(folder):
    """Removes the shards and their index."""
    arrays = {k: x for path in folder.glob("*.safetensors") for k, x in load_file(path).items()}
    for path in folder.glob("model*"):
        path.unlink()
    return arrays


def assert_as_transformers(folder):
    model = read_model(folder)
    found = our_logits(model, model.init(KEY), TOKENS)
    np.testing.assert_allclose(found, their_logits(folder, TOKENS), atol=2e-4)


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("llama", {"rope_parameters": {"rope_type": "default"}, "rope_theta": 5.0}),
        ("llama", {"rope_theta": 5.0}),
        ("llama", {"rope_scaling": LLAMA_3, "max_position_embeddings": 64}),
        ("llama", {"rope_parameters": LLAMA_3, "original_max_position_embeddings": 32}),
        ("llama", {"unsloth_fixed": True, "_name_or_path": "a", "rope_interleaved": False}),
        ("qwen2", {"attention_bias": True, "mlp_bias": True, "sliding_window": 4}),
        ("qwen2", {"use_sliding_window": True, "sliding_window": 4, "layer_types": GONE}),
    ],
)
def test_a_config_means_what_it_does_in_transformers(originals, tmp_path, kind, changes):
    edit(shutil.copytree(originals[kind], tmp_path / "model") / "config.json", changes)
    assert_as_transformers(tmp_path / "model")


@pytest.mark.parametrize(
    ("kind", "name", "changes", "message"),
    [
        ("llama", "config", {"rope_scaling": YARN}, "rope_type"),
        ("llama", "config", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("llama", "config", {"is_causal": False}, "is_causal"),
        ("llama", "config", {"sliding_window": 4}, "sliding_window"),
        ("llama", "config", {"transformers_weights": "a.safetensors"}, "transformers_weights"),
        ("llama", "config", {"auto_map": {"AutoModelForCausalLM": "a.B"}}, "auto_map"),
        ("llama", "config", {"final_logit_softcapping": 30}, "final_logit_softcapping"),
        ("llama", "config", {"num_hidden_layers": 1}, r"layers\.1\..* should be absent"),
        ("llama", "config", {"num_hidden_layers": 10**9}, "num_hidden_layers"),
        ("qwen3", "config", {"layer_types": ["sliding_attention"] * 2}, "layer_types"),
        ("qwen3", "config", {"head_dim": GONE}, r"should be \[128\]"),
        ("llama", "generation_config", {"suppress_tokens": [7]}, "suppress_tokens"),
        ("llama", "generation_config", {"forced_bos_token_id": 0}, "forced_bos_token_id"),
        ("llama", "generation_config", {"stop_strings": ["a"]}, "stop_strings"),
        ("llama", "tokenizer_config", {"auto_map": {"AutoTokenizer": ["a.B"]}}, "auto_map"),
        ("llama", "adapter_config", {"peft_type": "LORA"}, "give it as model.adapter"),
        ("llama", "model.safetensors.index", {"weight_map": {"a": "../a.safetensors"}}, "beside"),
    ],
)
def test_a_key_that_is_not_honoured_is_refused(originals, tmp_path, kind, name, changes, message):
    folder = shutil.copytree(originals[kind], tmp_path / "model")
    edit(folder / f"{name}.json", changes)
    with pytest.raises(InputError, match=message):
        pretrained.read_chat_format(folder)
        read_model(folder)


@pytest.mark.parametrize("stored", ["different", "equal", "only the head"])
def test_tied_embeddings_are_read_and_written_as_in_transformers(folder, tmp_path, stored):
    arrays = take_weights(folder)
    if stored == "equal":
        arrays[HEAD] = arrays[EMBEDDING]
    if stored == "only the head":
        del arrays[EMBEDDING]
    save_file(arrays, folder / "model.safetensors", {"format": "pt"})
    edit(folder / "config.json", {"tie_word_embeddings": True})
    assert_as_transformers(folder)
    model = read_model(folder, lora_rank=0)
    pretrained.write_trained(tmp_path / "saved", model, model.init(KEY), folder)
    both = (their_logits(x, TOKENS) for x in (folder, tmp_path / "saved"))
    np.testing.assert_allclose(*both, atol=1e-5)


@pytest.mark.parametrize("name", ["model_old.safetensors", "model.safetensors"])
def test_the_files_of_weights_are_those_that_transformers_takes(originals, folder, tmp_path, name):
    arrays = take_weights(shutil.copytree(folder, tmp_path / "copy"))
    save_file({key: -x for key, x in arrays.items()}, folder / name, {"format": "pt"})
    assert_as_transformers(folder)


def test_a_tensor_that_is_stored_twice_or_has_no_place_is_refused(folder):
    first, second, *_ = sorted(folder.glob("model-*"))
    arrays, others = load_file(first), load_file(second)
    save_file(arrays | {"model.layers.0.self_attn.rotary_emb.inv_freq": np.ones(4)}, first)
    read_model(folder)
    for more, message in (
        (others, "in another file"),
        ({"lm_head.bias": np.ones(VOCABULARY, np.float32)}, r"lm_head\.bias .* should be absent"),
    ):
        save_file(arrays | more, first)
        with pytest.raises(InputError, match=message):
            read_model(folder)


def test_a_token_that_the_model_lacks_is_refused(folder):
    model = read_model(folder)
    with pytest.raises(InputError, match=f"gives the token {VOCABULARY}"):
        our_logits(model, model.init(KEY), [VOCABULARY])


def test_a_model_must_fit_the_machine_however_many_cores_it_has(folder, monkeypatch):
    size = sum(x.nbytes for path in folder.glob("*.safetensors") for x in load_file(path).values())
    monkeypatch.setattr(jax, "device_count", lambda: 16)
    monkeypatch.setattr(limits, "device_memory", lambda devices=1: (size - 1) // devices)
    for devices in (None, 16):
        with pytest.raises(InputError, match="would take at least"):
            read_model(folder, devices=devices)
    monkeypatch.setattr(limits, "device_memory", lambda devices=1: size // devices)
    read_model(folder)
    with pytest.raises(InputError, match="would take at least"):  # Adam's moments count too.
        read_model(folder, lora_rank=0)


TURNS = "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}<|end|>{% endfor %}<|assistant|>"
CAT = {"content": "d a", "normalized": False, "special": False}


@pytest.mark.parametrize(
    ("opening", "files"),
    [
        ("{{ bos_token }}", {"tokenizer_config": {"bos_token": None}}),
        ("{{ add_bos_token }}", {"tokenizer_config": {"add_bos_token": True}}),
        (
            "{{ bos_token }}",
            {
                "tokenizer_config": {"bos_token": GONE},
                "special_tokens_map": {"bos_token": "<|top|>"},
            },
        ),
        ("{{ bos_token }}", {"special_tokens_map": {"bos_token": {"content": "<|system|>"}}}),
        ("{{ my_token }}", {"tokenizer_config": {"extra_special_tokens": {"my_token": "<|top|>"}}}),
        ("{% if tools is not none or documents is not none %}Tools.{% endif %}", {}),
        ("{{ {'b': 'é<', 'a': 1} | tojson }}{{ [1] | tojson(indent=1) }}", {}),
        ("", {"added_tokens": {"d a": VOCABULARY}}),
        ("", {"tokenizer_config": {"added_tokens_decoder": {str(VOCABULARY): CAT}}}),
        ("", {"tokenizer_config": {"split_special_tokens": True}}),
        ("", {"tokenizer_config": {"tokenizer_class": "GPT2Tokenizer", "add_prefix_space": True}}),
    ],
)
def test_a_prompt_has_the_tokens_that_transformers_gives_it(folder, opening, files):
    (folder / "chat_template.jinja").write_text(opening + TURNS)
    for name, changes in files.items():
        edit(folder / f"{name}.json", changes)
    theirs = peers()[1].AutoTokenizer.from_pretrained(folder)
    wanted = theirs.apply_chat_template([{"role": "user", "content": "Read a."}])["input_ids"]
    chat = pretrained.read_chat_format(folder)
    assert chat.between([Message("user", "Read a.")], None, None) == wanted


def test_without_a_generation_config_the_configs_tokens_end_a_turn(folder):
    (folder / "generation_config.json").unlink()
    edit(folder / "config.json", {"eos_token_id": [1, 4]})
    assert pretrained.read_chat_format(folder).ends == {1, 4}


def test_a_template_that_drops_earlier_answers_is_refused(folder):
    (folder / "chat_template.jinja").write_text("<|user|>{{ messages[-1].content }}<|assistant|>")
    with pytest.raises(InputError, match="drops, repeats or rewrites"):
        pretrained.read_chat_format(folder)


def write_adapter(base, folder, **options):
    torch, transformers, peft = peers()
    config = peft.LoraConfig(
        **{"r": 8, "lora_alpha": 16, "target_modules": "all-linear", "task_type": "CAUSAL_LM"}
        | options
    )
    with warnings.catch_warnings(action="ignore"):
        model = transformers.AutoModelForCausalLM.from_pretrained(base)
        model = peft.get_peft_model(model, config)
        for name, weight in model.named_parameters():
            if "lora_" in name:
                weight += 0.1 * torch.randn_like(weight)
        model.save_pretrained(folder)
    return folder


@pytest.mark.parametrize(
    "options",
    [
        {"init_lora_weights": "gaussian", "lora_dropout": 0.1},
        {"init_lora_weights": "orthogonal"},
        {"target_modules": r".*mlp.*_proj", "use_rslora": True},
        {"target_modules": None, "r": 4},  # PEFT's default: q_proj and v_proj.
        {
            "target_modules": ["k_proj", "down_proj"],
            "layers_to_transform": [0, 1],
            "rank_pattern": {"1.mlp.down_proj": 3},
            "alpha_pattern": {"k_proj": 5},
        },
        {"target_modules": ["v_proj"], "layers_to_transform": 0},
        {"target_modules": ["embed_tokens", "lm_head", "o_proj"]},
    ],
)
def test_a_plain_adapter_matches_peft(folder, tmp_path, options):
    adapter = write_adapter(folder, tmp_path / "adapter", **options)
    model = read_model(folder, adapter=str(adapter))
    params = pretrained.read_adapter(adapter, model)
    wanted = their_logits(folder, TOKENS, adapter)
    np.testing.assert_allclose(our_logits(model, params, TOKENS), wanted, atol=2e-4)
    pretrained.write_trained(tmp_path / "ours", model, params, folder)
    np.testing.assert_allclose(their_logits(folder, TOKENS, tmp_path / "ours"), wanted, atol=1e-6)


@pytest.mark.parametrize(
    "options",
    [{"init_lora_weights": x} for x in ("pissa", "olora")] + [{"alora_invocation_tokens": [7]}],
)
def test_an_adapter_that_is_no_plain_lora_is_refused(folder, tmp_path, options):
    adapter = write_adapter(folder, tmp_path / "adapter", **options)
    with pytest.raises(InputError, match=next(iter(options))):
        pretrained.read_adapter(adapter, read_model(folder))


def test_every_option_of_pefts_is_refused_unless_it_is_known_to_change_no_output(folder, tmp_path):
    adapter, model = write_adapter(folder, tmp_path / "adapter"), read_model(folder)
    written = (path := adapter / "adapter_config.json").read_text()
    harmless = {"auto_mapping", "peft_version", "inference_mode", "lora_dropout", "megatron_core"}
    harmless |= {"fan_in_fan_out", "eva_config", "qalora_group_size", "runtime_config"}
    harmless |= {"ensure_weight_tying", "rank_pattern", "alpha_pattern"}
    keys = {x.name for x in dataclasses.fields(peers()[2].LoraConfig)} | {"a_later_option"}
    changes = [{key: {"a": 1}} for key in sorted(keys - harmless)]
    changes += [{"target_modules": ["q_proj"]}, {"exclude_modules": ["up_proj"]}]
    changes += [{"layers_to_transform": 1, "target_modules": list(PROJECTIONS)}]
    changes += [{"target_modules": ".*mlp.*"}]
    for change in changes:
        path.write_text(json.dumps(json.loads(written) | change))
        with pytest.raises(InputError, match=next(iter(change))):
            pretrained.read_adapter(adapter, model)


@pytest.mark.parametrize("writer", ["peft", "disco"])
def test_an_adapter_fits_a_copy_of_its_base_and_no_other_model(folder, tmp_path, writer):
    adapter, model = tmp_path / "adapter", read_model(folder)
    if writer == "peft":
        write_adapter(folder, adapter)
    else:
        pretrained.write_trained(adapter, model, model.init(KEY), folder)
    arrays = take_weights(other := shutil.copytree(folder, tmp_path / "other"))
    save_file(arrays, other / "model.safetensors")
    pretrained.read_adapter(adapter, read_model(other))
    save_file(arrays | {HEAD: -arrays[HEAD]}, other / "model.safetensors")
    with pytest.raises(InputError, match="another base model"):
        pretrained.read_adapter(adapter, read_model(other))


def test_an_adapter_of_a_model_on_the_hub_or_with_its_own_template_is_refused(folder, tmp_path):
    adapter, model = write_adapter(folder, tmp_path / "adapter"), read_model(folder)
    peers()[1].AutoTokenizer.from_pretrained(folder).save_pretrained(adapter)
    pretrained.read_adapter(adapter, model)
    (adapter / "chat_template.jinja").write_text(TURNS)
    with pytest.raises(InputError, match="another tokenizer or chat template"):
        pretrained.read_adapter(adapter, model)
    edit(adapter / "adapter_config.json", {"base_model_name_or_path": ModelSettings().name})
    with pytest.raises(InputError, match="is an adapter of HuggingFaceTB"):
        pretrained.read_adapter(adapter, model)
