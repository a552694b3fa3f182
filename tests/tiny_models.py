"""Tiny language models, written by transformers, for the tests of ours."""

import functools
import itertools
import json
import shutil
import warnings
from pathlib import Path

import numpy as np
import pytest

from disco._src.language import llama
from disco._src.language.choices import Choice
from disco._src.language.decoding import Decoder
from disco._src.language.forest import ROOT, Forest, Place, PrefixTree
from disco._src.language.model import ModelSettings
from disco._src.language.pretrained import weights as pretrained
from disco._src.language.sampling import EpisodeSettings, Sampler
from disco._src.language.shell.sandbox import SandboxSettings
from disco._src.language.tasks.environments import Environments
from disco._src.language.tasks.rewards import Rewards

needs_sandbox = pytest.mark.skipif(not shutil.which("bwrap"), reason="bubblewrap is not installed")
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<|{{ m.role }}|>{{ m.content }}<|end|>;{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)
VOCABULARY = 265
_logits = llama.compiled(llama.logits)


@functools.cache
def peers():
    with warnings.catch_warnings(action="ignore"):
        torch = pytest.importorskip("torch")
        import peft
        import transformers
    torch.set_grad_enabled(False)
    return torch, transformers, peft


def write_model(folder, kind="llama", **changes):
    import tokenizers

    torch, transformers, _ = peers()
    special = ["<|top|>", "<|end|>", "<|user|>", "<|assistant|>", "<|system|>"]
    merges = [("Ġ", "a"), ("a", "t"), ("c", "at"), ("Ġ", "cat")]
    pieces = [*special, *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())]
    pieces += map("".join, merges)
    words = tokenizers.Tokenizer(
        tokenizers.models.BPE({x: i for i, x in enumerate(pieces)}, merges)
    )
    words.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    words.decoder = tokenizers.decoders.ByteLevel()
    words.add_special_tokens(special)
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, bos_token="<|top|>", eos_token="<|end|>", chat_template=TEMPLATE
    ).save_pretrained(folder)

    sizes = {"vocab_size": VOCABULARY, "hidden_size": 32, "intermediate_size": 48, "head_dim": 8}
    sizes |= {"num_hidden_layers": 3, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.AutoConfig.for_model(kind, eos_token_id=1, **sizes | changes)
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for weight in model.parameters():  # Biases and scales too, so that a mix-up shows.
        weight += 0.15 * torch.randn_like(weight)
    model.model.norm.weight *= 4  # Or no adapter could make it sure of a token.
    model.save_pretrained(folder, max_shard_size="60KB")
    return folder


def read_model(folder, **settings):
    settings = ModelSettings(name=str(folder), **{"trained_layers": 2} | settings)
    return pretrained.read_model(folder, settings)


def sampler_of(model, folder, **settings):
    chat = pretrained.read_chat_format(folder)
    environments = Environments(None, SandboxSettings(), False)
    return Sampler(model, chat, environments, EpisodeSettings(**settings), Rewards())


def script(monkeypatch, folder, *turns):
    """The model says these in turn, to one speaker after another, as far as its limit allows."""
    chat, turns = pretrained.read_chat_format(folder), itertools.cycle(turns)

    def speak(self, places, limits, seeds):
        return [list(map(Choice.certain, chat.turn(next(turns))[:limit])) for limit in limits]

    monkeypatch.setattr(Decoder, "speak", speak)


def write_rows(name, *rows):
    Path(name).write_text("\n".join(map(json.dumps, rows)))


def tool_call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def our_logits(model, params, tokens):
    tree, weights = PrefixTree(), model.weights(params)
    reading = model.prepare(Forest([Place(tree, tree.extend(ROOT, tokens))]))
    hidden = model.read(weights, reading)
    return np.asarray(_logits(model.architecture, weights.output, hidden))[: len(tokens)]


def their_logits(folder, tokens, adapter=None):
    torch, transformers, peft = peers()
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    if adapter is not None:
        model = peft.PeftModel.from_pretrained(model, adapter)
    return model(torch.tensor([tokens])).logits[0].numpy()
