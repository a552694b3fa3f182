"""Long episodes: their logits, their sampling, and the memory that they take."""

import jax
import numpy as np
import pytest
import scipy.special
from builders import KEY, assert_close
from tiny_models import VOCABULARY, peers, read_model, sampler_of, write_model

import disco
from disco import InputError, Message
from disco._src.language import decoding, llama
from disco._src.language import model as language_model
from disco._src.language.choices import NUM_CHOICES, log_probs_of
from disco._src.language.forest import ROOT, Forest, Place, PrefixTree
from disco._src.language.learning import LanguageLearner, forests_of
from disco._src.language.tasks.base import Task
from disco._src.runtime import limits

# The first is read in two pieces, and both span several blocks of attention.
TASKS = [Task((Message("user", "Count. " * x),), {}) for x in (30, 9)]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("model"), num_hidden_layers=2)


@pytest.fixture(scope="module")
def model(folder):
    return read_model(folder, trained_layers=1)


def play(model, folder, **settings):
    sampler = sampler_of(model, folder, max_turn_tokens=150, temperature=2.0, **settings)
    sampler.chat.ends = set(range(1, VOCABULARY, 50))
    episodes = sampler.play(model.init(KEY), TASKS, 6, [0])
    for number, episode in enumerate(episodes):
        episode.score.total = number % 5
    return episodes


@pytest.fixture(scope="module")
def episodes(model, folder):
    return play(model, folder)


def tokens_of(episode):
    return [int(choice.tokens[0]) for choice in episode.choices]


def test_every_sampled_token_has_the_probability_that_transformers_gives_it(folder, episodes):
    torch, transformers, _ = peers()
    theirs = transformers.AutoModelForCausalLM.from_pretrained(folder)
    lengths = [len(x.nodes) for x in episodes]
    assert min(lengths) < 20 and max(lengths) > 100
    for episode in episodes:
        prompt = [episode.tree.tokens[x] for x in episode.tree.path(episode.nodes[0])]
        *said, last = tokens_of(episode)
        assert all(x % 50 != 1 for x in said) and (last % 50 == 1) != episode.is_cut
        logits = theirs(torch.tensor([prompt + said])).logits[0, len(prompt) - 1 :].numpy()
        wanted = scipy.special.log_softmax(logits / 2, axis=1)[range(len(logits)), [*said, last]]
        np.testing.assert_allclose([x.log_probs[0] for x in episode.choices], wanted, atol=2e-4)


def test_a_test_takes_the_tokens_that_transformers_generates(model, folder):
    torch, transformers, _ = peers()
    sampler = sampler_of(model, folder, max_turn_tokens=150)
    [episode] = sampler.play(model.init(KEY), TASKS[:1], 1, None)
    prompt = sampler.chat.between(TASKS[0].prompt, None, None)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(folder)
    wanted = theirs.generate(torch.tensor([prompt]), do_sample=False, max_new_tokens=150)
    assert tokens_of(episode) == wanted[0, len(prompt) :].tolist()


def test_a_turn_is_one_call_and_an_episode_does_not_depend_on_those_beside_it(
    model, folder, episodes, monkeypatch
):
    calls, sample = [], decoding.sample
    monkeypatch.setattr(decoding, "sample", lambda *given: calls.append(1) or sample(*given))
    in_fours = play(model, folder, at_once=4)
    assert len(calls) == 3
    assert list(map(tokens_of, in_fours)) == list(map(tokens_of, episodes))


def test_a_batch_that_is_split_gives_the_same_update(model, folder, episodes):
    split = read_model(folder, trained_layers=1, pass_tokens=384)
    assert len(forests_of(episodes, model)) == 1
    sizes = [len(its) for _, its in forests_of(episodes, split)]
    assert len(sizes) > 1 and sizes[0] != 6  # A part ends inside a group.
    rule, found = disco.load_rule("gspo").rule, []
    for each in (model, split):
        learner = LanguageLearner(each, rule, {}, 1e-3, None, 2.0)
        state, metrics = learner.update(learner.init(each.init(KEY)), episodes)
        found.append((state, metrics["gradient_norm"]))
    assert found[0][1] > 0.01
    assert_close(*found, 2e-5)


def test_the_devices_memory_decides_the_parts_and_refuses_an_episode_that_cannot_fit(
    model, episodes, monkeypatch
):
    monkeypatch.setattr(language_model, "device_memory", lambda _: 4 * 10**6)
    assert len(forests_of(episodes, model)) > 1
    monkeypatch.setattr(limits, "device_memory", lambda _: 10**6)
    with pytest.raises(InputError, match=r"learning from an episode of \d+ tokens would take"):
        forests_of(episodes, model)


QWEN3 = {"model_type": "qwen3", "hidden_act": "silu", "vocab_size": 151_936, "hidden_size": 1024}
QWEN3 |= {"intermediate_size": 3072, "num_hidden_layers": 1, "head_dim": 128, "rms_norm_eps": 1e-6}
QWEN3 |= {"num_attention_heads": 16, "num_key_value_heads": 8, "max_position_embeddings": 40_960}
QWEN3 |= {"tie_word_embeddings": False}
QWEN3 |= {"rope_parameters": {"rope_type": "default", "rope_theta": 1e6}}


def gradients_bytes(length):
    """Of a layer and the logits of Qwen3-0.6B, on 8 paths. It is compiled, and not run."""
    model, tree = llama.Architecture(**QWEN3), PrefixTree()
    forest = Forest(Place(tree, tree.extend(ROOT, [x] * length)) for x in range(8))
    tokens, layout = forest.lay_out()
    shapes = llama.shapes(model)
    layers = jax.tree.map(lambda x: x.update(shape=(1, *x.shape)), shapes["layers.0"])

    def loss(x, layers, output, choices):
        hidden = llama.read(model, layers, x, layout)
        return log_probs_of(model, output, hidden, choices, 1.0)[:, 0].sum()

    x = jax.ShapeDtypeStruct((len(tokens), model.hidden_size), np.float32)
    choices = np.zeros((len(tokens), NUM_CHOICES), np.int32)
    lowered = jax.jit(jax.grad(loss)).lower(x, layers, shapes["output"], choices)
    return lowered.compile().memory_analysis().temp_size_in_bytes


def test_four_times_the_tokens_take_at_most_five_times_the_memory():
    short, long = gradients_bytes(1024), gradients_bytes(4096)
    assert long < 5 * short
    every_score = 8 * 16 * 4096**2 * 4  # Of one attention. All logits would be over twice that.
    assert long < every_score
