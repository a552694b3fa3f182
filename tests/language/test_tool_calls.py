"""Calls and thoughts in real models' chat templates, which TRL ships."""

import importlib.util
import shutil
from pathlib import Path

import pytest
from builders import KEY
from tiny_models import needs_sandbox, peers, read_model, script, write_model, write_rows

import disco
from disco import Call, InputError, Message
from disco._src.language.calls import DOLLAR, TAGGED_JSON
from disco._src.language.pretrained import weights as pretrained
from disco._src.language.sampling import EpisodeSettings, Sampler
from disco._src.language.tasks.base import Task
from disco._src.language.tasks.own_class import OwnClass
from disco._src.language.tasks.rewards import Rewards

CALL = Call("", "repeat", {"word": "12", "times": 2})


class Parrot:
    def reset(self):
        pass

    def repeat(self, word: str, times: int) -> str:
        """Says a word again.

        Args:
            word: The word.
            times: How often.
        """
        return word * times


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    return write_model(folder, num_hidden_layers=1, max_position_embeddings=8192)


def with_template(original, folder, name):
    """Its end of a turn is the tiny tokenizer's."""
    templates = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"
    text = (templates / f"{name}.jinja").read_text("utf-8")
    for end in ("<|im_end|>", "<|eot_id|>"):
        text = text.replace(end, "<|end|>")
    shutil.copytree(original, folder)
    (folder / "chat_template.jinja").write_text(text, "utf-8")
    return folder


def play(folder):
    chat, model = (
        pretrained.read_chat_format(folder).speaking(True, False, True),
        read_model(folder),
    )
    task = Task((Message("user", "Say 12 twice."),), {})
    sampler = Sampler(model, chat, lambda x: OwnClass(Parrot, "", x), EpisodeSettings(), Rewards())
    [episode] = sampler.play(model.init(KEY), [task], 1, None)
    return episode, chat.decode(episode.tree.tokens)


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3", "qwen3_coder", "llama3_1"])
def test_an_episode_is_what_transformers_renders_of_its_calls(
    original, tmp_path, monkeypatch, name
):
    folder = with_template(original, tmp_path / "model", name)
    transformers = peers()[1]
    tools = [transformers.utils.get_json_schema(Parrot().repeat)]
    thought = {"reasoning_content": "Hm."} if name == "qwen3" else {}
    calls = [{"type": "function", "function": {"name": CALL.name, "arguments": CALL.arguments}}]
    turns = [{"role": "user", "content": "Say 12 twice."}]
    turns += [{"role": "assistant", "content": "", "tool_calls": calls, **thought}]
    turns += [{"role": "tool", "content": "1212"}]
    render = transformers.AutoTokenizer.from_pretrained(folder).apply_chat_template
    opening, whole = (
        render(x, tools, add_generation_prompt=True, tokenize=False) for x in (turns[:1], turns)
    )
    said = whole.removeprefix(opening).partition("<|end|>")[0]

    script(monkeypatch, folder, said, "Done.")
    episode, text = play(folder)
    assert text == whole + "Done."
    spoken = episode.conversation.messages[1]
    assert [(x.name, x.arguments) for x in spoken.calls] == [(CALL.name, CALL.arguments)]
    assert spoken.thought == thought.get("reasoning_content", "")
    chat = pretrained.read_chat_format(folder).speaking(True, False, True)
    assert chat.spoken_text(spoken) == said  # As a warm-up would imitate it.


def test_a_template_without_tools_gets_them_in_its_system_prompt(original, tmp_path, monkeypatch):
    folder = with_template(original, tmp_path / "model", "smollm2")
    script(monkeypatch, folder, TAGGED_JSON.write("", [CALL]), "Done.")
    _, text = play(folder)
    system, _, rest = text.partition("<|end|>")
    assert "Says a word again." in system and "<tool_call>" in system
    assert "<|im_start|>user\n1212<|end|>" in rest


def test_a_syntax_that_is_not_known_is_refused_with_what_to_write(original, tmp_path):
    chat = pretrained.read_chat_format(with_template(original, tmp_path / "model", "glm4moe"))
    with pytest.raises(InputError, match=r"write --config\.episodes\.native_tools=False"):
        chat.speaking(True, False, True)
    assert chat.speaking(False, True, True).syntax is DOLLAR


def test_thinking_can_be_turned_off(original, tmp_path):
    chat = pretrained.read_chat_format(with_template(original, tmp_path / "model", "qwen3"))
    for thinks in (True, False):
        tokens = chat.speaking(False, False, thinks).between([Message("user", "a")], None, None)
        assert chat.decode(tokens).endswith("</think>\n\n") != thinks


@needs_sandbox
def test_the_shell_is_a_tool_of_the_template_and_a_solution_is_imitated_so(
    original, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    folder = with_template(original, Path("base"), "qwen2_5")
    task = {"files": {"a": "7"}, "check": {"answer": "7"}, "solution": ["$ cat a", "{output}"]}
    for name in ("train", "test"):
        write_rows(f"{name}.jsonl", task | {"prompt": name})
    script(monkeypatch, folder, TAGGED_JSON.write("", [Call("", "sh", {"command": "cat a"})]), "7")
    config = {"model": {"name": "base"}, "tasks": {"train": "train.jsonl", "test": "test.jsonl"}}
    config |= {"warmup": {"steps": 1, "batch_size": 1}, "steps": 0}
    [record] = disco.train_lm(config, "run", writers="none")  # It refuses a solution that fails.
    [trace] = disco.read_traces("run/test_traces")
    assert (record["score"], trace.conversation.messages[-2].content) == (1, "7")


@pytest.mark.parametrize(
    ("text", "thought", "words"),
    [
        ("<think>\na b\n</think>\n\nc", "a b", "c"),
        ("a</think>c</think>", "a", "c</think>"),  # The template opened it.
        ("<think> </think> ", "", ""),
        ("<think>a", "", "<think>a"),
        ("\n" * 5000 + "c", "", "c"),
    ],
    ids=range(5),
)
def test_a_thought_is_parted_from_the_words(text, thought, words):
    message = TAGGED_JSON.read(text, ())
    assert (message.thought, message.content) == (thought, words)
    if message.thought_place:
        assert message.thought_place.replace("{}", thought) + words == text
