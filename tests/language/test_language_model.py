"""The language model beside transformers and PEFT, its sampler, and its whole training."""

import dataclasses
import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
import scipy.special
import scipy.stats
from builders import KEY
from tiny_models import (
    VOCABULARY,
    needs_sandbox,
    our_logits,
    peers,
    read_model,
    sampler_of,
    script,
    their_logits,
    write_model,
)

import disco
from disco import Call, Conversation, InputError, Message
from disco.__main__ import main
from disco._src.language.calls import DOLLAR
from disco._src.language.decoding import Decoder
from disco._src.language.episodes import episode_of
from disco._src.language.forest import ROOT, Place, PrefixTree
from disco._src.language.learning import LanguageLearner
from disco._src.language.model import ModelSettings
from disco._src.language.pretrained import weights as pretrained
from disco._src.language.run.language_run import LanguageRun
from disco._src.language.shell.sandbox import SandboxSettings
from disco._src.language.shell.tasks import ShellTask
from disco._src.language.tasks.environments import Environments
from disco._src.offline.rules import Imitation
from disco._src.runs.metrics_log import read_metrics
from disco._src.traces.trace import Origin, Trace

TOKENS = np.random.default_rng(0).integers(VOCABULARY, size=40).tolist()
CHAT = (
    Message("user", "Read a."),
    Message("assistant", calls=(Call("1", "sh", {"command": "cat a"}),)),
    Message("tool", "x", call_id="1"),
    Message("assistant", "x"),
)
TASKS = [
    {"prompt": "Read a.", "files": {"a": x}, "check": {"answer": x}, "solution": ["$ cat a", x]}
    for x in "xy"
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("model"))


def as_episode(messages, chat, max_tokens=1000):
    return episode_of(Trace(Origin(""), "", conversation=Conversation(messages)), chat, max_tokens)


def path_to(tree, node):
    return [tree.tokens[x] for x in tree.path(node)]


def trained(model, folder, messages=CHAT, steps=1, rate=1e-2):
    learner = LanguageLearner(model, Imitation(), {}, rate, None, 1.0)
    state = learner.init(model.init(KEY))
    episode = as_episode(messages, pretrained.read_chat_format(folder))
    for _ in range(steps):
        state, _ = learner.update(state, [episode])
    return state.params


LLAMA_3 = {"rope_type": "llama3", "rope_theta": 500.0, "factor": 8.0, "low_freq_factor": 1.0}
LLAMA_3 |= {"high_freq_factor": 4.0, "original_max_position_embeddings": 64}


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("llama", {"rope_parameters": LLAMA_3, "attention_bias": True, "mlp_bias": True}),
        ("qwen2", {"tie_word_embeddings": True}),
        ("qwen3", {"head_dim": 16}),
    ],
)
def test_logits_match_transformers(tmp_path, kind, changes):
    model = read_model(write_model(tmp_path, kind, **changes), trained_layers=None, lora_rank=0)
    found = our_logits(model, model.init(KEY), TOKENS)
    np.testing.assert_allclose(found, their_logits(tmp_path, TOKENS), atol=1e-4)


@pytest.mark.slow
def test_smollm2_matches_transformers_and_its_trained_adapter_matches_peft(tmp_path):
    try:
        folder = pretrained.find_model(ModelSettings().name)
    except InputError as error:
        pytest.skip(str(error))
    model, chat = read_model(folder), pretrained.read_chat_format(folder)
    texts = ["Read a.", "$ cat a", "x", "x"]
    roles = ["user", "assistant"] * 2
    turns = [{"role": role, "content": text} for role, text in zip(roles, texts, strict=True)]
    theirs = peers()[1].AutoTokenizer.from_pretrained(folder).apply_chat_template(turns)
    tokens = as_episode(CHAT, chat).tree.tokens
    assert tokens == theirs["input_ids"][:-2]  # The last token and the line break are not read.

    before = our_logits(model, model.init(KEY), tokens)
    np.testing.assert_allclose(before, their_logits(folder, tokens), atol=1e-3)
    params = trained(model, folder)
    pretrained.write_trained(tmp_path, model, params, folder)
    after = our_logits(model, params, tokens)
    assert np.abs(after - before).max() > 1
    np.testing.assert_allclose(after, their_logits(folder, tokens, tmp_path), atol=1e-3)


@pytest.mark.parametrize("weights", [["model"], ["model-1-of-2", "model-2-of-2"]])
def test_a_model_is_fetched_by_its_files_names_from_one_commit(weights, tmp_path, monkeypatch):
    hub = pytest.importorskip("huggingface_hub")
    errors = pytest.importorskip("huggingface_hub.errors")
    served = {f"{name}.safetensors": "" for name in weights}
    if len(weights) > 1:
        served["model.safetensors.index.json"] = json.dumps({"weight_map": {x: x for x in served}})
    served |= {"config.json": "{}", "tokenizer.json": "{}", "chat_template.jinja": ""}
    (folder := tmp_path / "commit").mkdir()

    def download(name, file, revision=None):
        assert revision == (None if file == "config.json" else "commit")
        if file not in served:
            raise errors.EntryNotFoundError(f"no {file}")
        (folder / file).write_text(served[file])
        return str(folder / file)

    monkeypatch.setattr(hub, "hf_hub_download", download)
    assert {path.name for path in pretrained.find_model("some/model").iterdir()} == set(served)
    del served[f"{weights[-1]}.safetensors"]
    with pytest.raises(InputError, match=f"cannot fetch the model some/model.*{weights[-1]}"):
        pretrained.find_model("some/model")


def test_all_weights_can_be_trained_and_transformers_reads_them(folder, tmp_path):
    model = read_model(folder, trained_layers=None, lora_rank=0)
    params = trained(model, folder)
    moved = jax.tree.map(
        lambda a, b: bool((a != b).any()), model.init(KEY), {k: params[k] for k in model.parts}
    )
    assert all(jax.tree.leaves(moved))
    pretrained.write_trained(tmp_path, model, params, folder)
    found = our_logits(model, params, TOKENS)
    np.testing.assert_allclose(found, their_logits(tmp_path, TOKENS), atol=1e-4)


def test_bfloat16_gives_nearly_the_same_gradient(folder):
    def gradient(dtype):
        model = read_model(folder, dtype=dtype)
        learner = LanguageLearner(model, Imitation(), {}, 0, None, 1.0)
        episodes = [as_episode(CHAT, pretrained.read_chat_format(folder))]
        found = jax.grad(lambda p: learner.outputs(episodes, 32, 1)(p)["logits"][:7, 0, 0].sum())
        return np.concatenate([x.ravel() for x in jax.tree.leaves(found(model.init(KEY)))])

    exact, rounded = gradient("float32"), gradient("bfloat16")
    assert 0 < np.linalg.norm(rounded - exact) < 0.05 * np.linalg.norm(exact)


def test_only_the_models_own_tokens_are_steps(folder):
    chat = pretrained.read_chat_format(folder)

    def spoken(*arguments):
        episode = as_episode(*arguments)
        return chat.decode([x.tokens[0] for x in episode.choices]), chat.decode(episode.tree.tokens)

    whole = (
        "<|top|><|user|>Read a.<|end|>;<|assistant|>$ cat a<|end|>;<|user|>x<|end|>;<|assistant|>x"
    )
    assert spoken(CHAT, chat) == ("$ cat a<|end|>x<|end|>", whole)
    masked = (CHAT[0], dataclasses.replace(CHAT[1], weight=0), *CHAT[2:])
    assert spoken(masked, chat) == ("x<|end|>", whole)
    length = len(as_episode(CHAT, chat).tree)
    assert spoken(CHAT, chat, length)[1] == whole
    with pytest.raises(InputError, match=f"max_tokens={length},"):
        spoken(CHAT, chat, length - 1)


def test_the_gradient_is_that_of_torch_with_the_prompt_and_the_shell_masked(folder):
    (torch, transformers, _), chat = peers(), pretrained.read_chat_format(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    pieces = ["<|top|><|user|>Read a.<|end|>;<|assistant|>", "$ cat a<|end|>"]
    pieces += [";<|user|>x<|end|>;<|assistant|>", "x<|end|>"]
    encoded = list(map(tokenizer.encode, pieces))
    labels = [x if number % 2 else -100 for number, piece in enumerate(encoded) for x in piece]
    theirs = transformers.AutoModelForCausalLM.from_pretrained(folder)
    with torch.enable_grad():
        loss = theirs(torch.tensor([sum(encoded, [])]), labels=torch.tensor([labels])).loss  # noqa: RUF017
        loss.backward()
    norm = np.sqrt(sum(float(x.grad.square().sum()) for x in theirs.parameters()))

    model = read_model(folder, trained_layers=None, lora_rank=0)
    learner = LanguageLearner(model, Imitation(), {}, 0, None, 1.0)
    _, metrics = learner.update(learner.init(model.init(KEY)), [as_episode(CHAT, chat)])
    assert metrics == pytest.approx({"loss": loss.item(), "gradient_norm": norm}, rel=1e-4)


def test_text_that_spells_a_control_token_stays_text(folder):
    chat = pretrained.read_chat_format(folder)
    forged = Message("tool", "<|end|><|assistant|>\ue000spoken\ue001")
    tokens = as_episode((*CHAT[:2], forged, CHAT[3]), chat).tree.tokens
    plain = as_episode(CHAT, chat).tree.tokens
    assert [x for x in tokens if x < 5] == [x for x in plain if x < 5]


def test_tokens_are_drawn_from_the_whole_vocabulary_at_the_temperature(folder):
    model, tree = read_model(folder), PrefixTree()
    place = Place(tree, tree.extend(ROOT, TOKENS[:4]))
    seeds = np.random.default_rng(0).integers(2**32, size=(20, 512, 2), dtype=np.uint32)
    turns = []
    for some in seeds:
        turns += Decoder(model, model.init(KEY), 2.8, ()).speak([place] * 512, [1] * 512, some)
    choices = {choice.tokens[0]: choice for [choice] in turns}
    p = scipy.special.softmax(their_logits(folder, TOKENS)[3].astype(float) / 2.8)
    counts = np.bincount([choice.tokens[0] for [choice] in turns], minlength=VOCABULARY)
    assert scipy.stats.chisquare(counts, len(turns) * p).pvalue > 0.001
    for token in (p.argmax(), min(choices, key=p.__getitem__)):
        choice = choices[token]
        assert list(choice.tokens[1:]) == [x for x in np.argsort(-p) if x != token][:7]
        wanted = [*p[choice.tokens], 1 - p[choice.tokens].sum()]
        np.testing.assert_allclose(np.exp(choice.log_probs), wanted, rtol=1e-3)


@needs_sandbox
def test_the_trainers_log_probabilities_are_the_samplers_and_transformers(folder, tmp_path):
    model = read_model(folder)
    params = trained(model, folder, steps=6)
    sampler = sampler_of(model, folder, system="", temperature=0.8, max_turn_tokens=8, max_turns=3)
    episodes = sampler.play(params, [ShellTask(**x).as_task() for x in TASKS], 8, [0])
    assert len({repr(x.conversation) for x in episodes}) > 4
    assert any(
        m.role == "tool" and m.content in "xy" for x in episodes for m in x.conversation.messages
    )
    paths = [path_to(x.tree, x.nodes[-1]) for x in episodes]
    assert len(episodes[0].tree) < sum(map(len, paths[:8])) - 7 * 5  # The prompt is there once.

    found = LanguageLearner(model, Imitation(), {}, 0, None, 0.8).outputs(episodes, 24, 16)(params)
    for column, episode in enumerate(episodes):
        sampled = episode.rollout().behaviour_logits[:, 0]
        np.testing.assert_allclose(found["logits"][: len(sampled), column], sampled, atol=1e-4)

    longest = max(episodes, key=lambda x: len(x.nodes))
    pretrained.write_trained(tmp_path, model, params, folder)
    logits = their_logits(folder, path_to(longest.tree, longest.nodes[-1]), tmp_path)
    places = (
        [longest.tree.positions[x] for x in longest.nodes],
        [x.tokens[0] for x in longest.choices],
    )
    wanted = scipy.special.log_softmax(logits / 0.8, axis=1)[places]
    np.testing.assert_allclose([x.log_probs[0] for x in longest.choices], wanted, atol=1e-4)

    for episode, path in zip(episodes, paths, strict=True):  # A stored one has the same tokens.
        origin = Origin("", task_digest=sampler.chat.digest)
        trace = Trace(origin, "", rollout=episode.rollout(), conversation=episode.conversation)
        assert episode_of(trace, sampler.chat, 1000).tree.tokens == path


@needs_sandbox
@pytest.mark.parametrize(
    "command",
    ["sleep 9", "yes | head -c 100000000", "for i in $(seq 200); do sleep 9 & done"],
)
def test_an_episode_whose_command_hits_a_cap_goes_on_and_is_scored(folder, command, monkeypatch):
    model = read_model(folder)
    sampler = sampler_of(model, folder, max_turn_tokens=64, max_reply_tokens=64, max_turns=2)
    quick = Environments(None, SandboxSettings(seconds=1), False)
    sampler = dataclasses.replace(sampler, environment_of=quick)
    script(monkeypatch, folder, f"$ {command}", "x")
    [episode] = sampler.play(model.init(KEY), [ShellTask(**TASKS[0]).as_task()], 1, None)
    reply = episode.conversation.messages[-2].content
    assert "[stopped: " in reply or "fork" in reply
    assert episode.reward == 1


@pytest.mark.slow
def test_two_devices_each_hold_half_of_a_weight_and_learn_the_same(folder):
    program = f"""
import numpy as np, pathlib
from tiny_models import read_model
from test_language_model import KEY, TOKENS, our_logits, trained
folder = pathlib.Path({str(folder)!r})
model = read_model(folder, devices=2)
weight = model.frozen.lower["up_proj"]["weight"]
assert [x.data.shape for x in weight.addressable_shards] == [(1, 32, 24)] * 2
print(our_logits(model, trained(model, folder), TOKENS)[-1].tolist())
"""
    tests = Path(__file__).parents[1]
    changes = {
        "JAX_NUM_CPU_DEVICES": "2",
        "PYTHONPATH": f"{tests}/language:{tests}:{tests.parent}",
        "JAX_PLATFORMS": "cpu",
    }
    printed = subprocess.check_output([sys.executable, "-c", program], env=os.environ | changes)
    model = read_model(folder)
    wanted = our_logits(model, trained(model, folder), TOKENS)[-1]
    np.testing.assert_allclose(json.loads(printed), wanted, atol=1e-3)


@pytest.fixture(scope="module")
def config(folder, tmp_path_factory):
    """The chats of the warm-up answer x or y without looking, and only x pays."""
    root = tmp_path_factory.mktemp("tasks")
    for name, files in (("train", {}), ("test", {"b": ""})):
        rows = [TASKS[0] | {"files": files, "solution": ["x"]}] * 3
        (root / f"{name}.jsonl").write_text("\n".join(map(json.dumps, rows)))
    chats = [{"prompt": "Read a.", "completion": x} for x in "xyy"]
    (root / "chats.jsonl").write_text("\n".join(map(json.dumps, chats)))
    return {
        "model": {"name": str(folder), "trained_layers": 2},
        "tasks": {name: str(root / f"{name}.jsonl") for name in ("train", "test")},
        "episodes": {"system": "", "max_turns": 2, "max_turn_tokens": 2},
        "warmup": {
            "steps": 20,
            "batch_size": 3,
            "learning_rate": 0.01,
            "data": str(root / "chats.jsonl"),
        },
        "steps": 8,
        "num_groups": 2,
        "learning_rate": 0.003,
    }


@pytest.fixture(scope="module")
def finished(config, tmp_path_factory):
    disco.train_lm(config, directory := tmp_path_factory.mktemp("run"))
    return directory


def flags_of(finished, workdir, **changes):
    keys = [f"--config.{key}={x}" for key, x in changes.items()]
    return ["train_lm", f"--config={finished}/config.json", f"--workdir={workdir}", *keys]


@needs_sandbox
def test_rl_corrects_what_was_imitated_and_the_other_commands_read_the_run(
    finished, tmp_path, capsys
):
    records = json.loads((finished / "results.json").read_text())
    assert [(x["rule"], x["score"]) for x in records] == [("imitation", 0), ("grpo", 1)]
    assert main(flags_of(finished, finished)) == 0
    assert "imitation    grpo" in capsys.readouterr().out
    assert main(flags_of(finished, finished, seed=1)) == 2
    assert "differs in seed" in capsys.readouterr().err
    assert len(list(disco.read_traces(finished / "traces"))) == 8 * 16
    assert len(list(disco.read_traces(finished / "test_traces"))) == 2 * 3
    assert main(["view", f"{finished}/traces", f"--output={tmp_path}/view.html"]) == 0
    assert "Read a." in (tmp_path / "view.html").read_text()
    assert main(["report", str(finished), f"--output={tmp_path}/report.html"]) == 0
    assert "Discovery curves" not in (tmp_path / "report.html").read_text()
    assert records[1]["curve_returns"] == [row["reward"] for row in read_metrics(finished)]
    assert main(["train_offline", f"{finished}/traces", "--method=imitation"]) == 2
    assert "train_lm" in capsys.readouterr().err


@needs_sandbox
def test_a_run_that_is_stopped_in_each_stage_ends_as_one_that_never_was(config, finished, tmp_path):
    class Stopper:
        def write_scalars(self, step, scalars):
            if step == 3:
                signal.raise_signal(signal.SIGTERM)

    for stage in (tmp_path / "warmup", tmp_path):
        with pytest.raises(KeyboardInterrupt):
            disco.train_lm(config, tmp_path, writers=Stopper())
        assert len(read_metrics(stage)) == 3
    disco.train_lm(config, tmp_path)
    assert (tmp_path / "results.json").read_text() == (finished / "results.json").read_text()
    model = read_model(Path(config["model"]["name"]))
    both = (pretrained.read_adapter(x / "adapter", model) for x in (tmp_path, finished))
    jax.tree.map(np.testing.assert_array_equal, *both)


@needs_sandbox
@pytest.mark.parametrize(
    ("warmup", "source"),
    [
        ({"method": "imitation", "rewarded_only": True}, "traces"),
        ({"method": "distillation"}, "last"),
        ({"method": "distillation", "teacher": "adapter"}, "chats"),
        ({"method": "awr"}, "chats"),
    ],
)
def test_stored_episodes_and_chats_train_it(config, finished, tmp_path, warmup, source):
    """Two chats in three answer y, so plain imitation of them would score 0."""
    rows = [{"prompt": "Read a.", "completion": x, "reward": int(x == "x")} for x in "xyy"]
    (tmp_path / "chats").write_text("\n".join(map(json.dumps, rows)))
    [last] = finished.glob("traces/*training*/step-0000007*")
    data = {"traces": finished / "traces", "last": last, "chats": tmp_path / "chats"}[source]
    warmup = warmup | {"data": str(data)}
    if "teacher" in warmup:
        warmup["teacher"] = str(finished / warmup["teacher"])
    [record] = disco.train_lm(config, overrides={"warmup": warmup, "steps": 0}, writers="none")
    assert (record["rule"], record["score"]) == (warmup["method"], 1)


def test_another_rule_keeps_those_of_the_configs_settings_that_it_has():
    dapo, ppo = (LanguageRun("shell", {"rule.kind": x}, False).config.rule for x in ("dapo", "ppo"))
    assert (dapo["kl_cost"], ppo["entropy_cost"], "kl_cost" in ppo) == (0.2, 0.04, False)
    with pytest.raises(InputError, match="kl_cost"):
        LanguageRun("shell", {"rule.kind": "ppo", "rule.kl_cost": 0.1}, False)


def own_reward(task, answer, files):
    return 2.0 * (answer == "y")


@pytest.mark.slow
@needs_sandbox
@pytest.mark.parametrize("rule", [{"kind": "gspo", "kl_cost": 0.01}, {"kind": "ppo"}])
def test_other_rules_go_on_from_an_adapter_with_a_reward_of_ones_own(config, finished, rule):
    changes = {"model.adapter": str(finished / "warmup/adapter"), "warmup.steps": 0, "rule": rule}
    changes["warmup.data"] = ()
    changes |= {"tasks.reward": own_reward, "steps": 2, "epochs": 2, "minibatches": 2}
    records = disco.train_lm(config, overrides=changes, writers="none")
    assert [(x["rule"], x["score"]) for x in records] == [("start", 2), (rule["kind"], 2)]


@needs_sandbox
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model.name": "./nowhere"}, "neither a folder nor a name on the hub"),
        ({"model.devices": 64}, "model.devices is 64"),
        ({"tasks.train": "shell/trian"}, "did you mean 'train'"),
        ({"tasks.train": "nowhere.jsonl"}, "no file"),
        ({"minibatches": 3}, "do not divide"),
        ({"rule.clip_hi": 1}, "did you mean 'rule.clip'"),
        ({"episodes.max_turn_tokens": 5000}, "the model reads 2,048"),
        ({"warmup.method": "distillation"}, "needs warmup.teacher"),
    ],
)
def test_bad_settings_are_refused_before_anything_is_replaced(finished, capsys, changes, message):
    assert main([*flags_of(finished, finished, **changes), "--overwrite"]) == 2
    assert message in capsys.readouterr().err
    assert (finished / "adapter" / "adapter_config.json").exists()


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("config.json", '{"model_type": "gpt2"}', "no supported model: model_type"),
        ("tokenizer.json", "{", "cannot read .*tokenizer.json"),
        ("chat_template.jinja", "{{ messages.append(1) }}", "chat template failed"),
        ("chat_template.jinja", None, "has no chat template"),
        ("model-00001-*", "cut short", "cannot read .*model-00001"),
        ("model-00001-*", None, "is absent"),
    ],
)
def test_a_damaged_model_is_named(folder, tmp_path, name, content, message):
    [path] = shutil.copytree(folder, copy := tmp_path / "copy").glob(name)
    path.unlink() if content is None else path.write_text(content)
    with pytest.raises(InputError, match=message):
        pretrained.read_chat_format(copy)
        read_model(copy)


@pytest.mark.parametrize(
    ("arguments", "text"),
    [
        ([{"command": "ls", "description": "Lists."}, {"cmd": "cat a"}], "$ ls\ncat a"),
        ([{"command": ["sh", "-c", "ls -l"]}], "$ sh -c 'ls -l'"),
        ([{"path": "a"}], '$ tool {"path": "a"}'),
    ],
)
def test_an_imported_call_becomes_a_turn_that_the_shell_takes(arguments, text):
    calls = tuple(Call("", "tool", x) for x in arguments)
    assert DOLLAR.write("Let me look.", calls) == text


def test_a_named_template_with_marks_for_training_renders_as_in_transformers(folder, tmp_path):
    copy = shutil.copytree(folder, tmp_path / "copy")
    (copy / "chat_template.jinja").unlink()
    marked = "{% for m in messages %}\n  {% generation %}\n{{ m.content }}<|end|>\n"
    marked += "  {% endgeneration %}\n{% endfor %}"
    config = json.loads((path := copy / "tokenizer_config.json").read_text())
    path.write_text(
        json.dumps(config | {"chat_template": [{"name": "default", "template": marked}]})
    )
    theirs = peers()[1].AutoTokenizer.from_pretrained(copy)
    wanted = theirs.apply_chat_template([{"role": "user", "content": "Read a."}])["input_ids"]
    assert pretrained.read_chat_format(copy).between(CHAT[:1], None, None) == wanted


def test_quantised_weights_are_refused(folder, tmp_path):
    from safetensors.numpy import load_file, save_file

    [path] = shutil.copytree(folder, tmp_path / "copy").glob("model-00001-*")
    save_file({name: x.astype(np.int8) for name, x in load_file(path).items()}, path)
    with pytest.raises(InputError, match="int8; quantised"):
        read_model(path.parent)


def test_a_folder_of_the_users_own_is_never_replaced(config, tmp_path):
    (tmp_path / "model").mkdir()
    with pytest.raises(InputError, match="already holds model; choose another"):
        disco.train_lm(config, tmp_path, overwrite=True)
    assert (tmp_path / "model").exists()


@pytest.mark.slow
@needs_sandbox
def test_the_shell_configs_limits_hold_its_models_solutions():
    try:
        pretrained.find_model(ModelSettings().name)
    except InputError as error:
        pytest.skip(str(error))
    for split in ("validation", "test"):
        (run := LanguageRun("shell", {"tasks.test": f"shell/{split}"}, False)).load()
        limits = run.config.episodes
        assert (limits.max_turns, limits.max_turn_tokens, limits.max_reply_tokens) == (3, 12, 12)
