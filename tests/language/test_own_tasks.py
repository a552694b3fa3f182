"""Tasks and rewards as the users of TRL and verl write them."""

import asyncio
import functools
import json
import math
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest
from builders import KEY
from safetensors.numpy import load_file
from tiny_models import needs_sandbox, peers, script, write_model, write_rows

import disco
from disco import InputError
from disco.__main__ import main
from disco._src.language.calls import TAGGED_JSON
from disco._src.language.shell import bubblewrap
from disco._src.language.tasks import answers
from disco._src.language.tasks.base import NoTools, Task
from disco._src.language.tasks.rewards import Progress, Rewards
from disco._src.language.tasks.session import Session
from disco._src.language.tasks.sources import TaskSource
from disco._src.language.tasks.task_file import Uses
from disco._src.rules.groups.group_objective import GroupObjective
from disco._src.runs.metrics_log import read_metrics

ASKED = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "6 + 6?"}]
GSM8K = {"question": "6 + 6?", "answer": "6 + 6 = <<6+6=12>>12\n#### 12"}
VERL = {"prompt": ASKED, "data_source": "sums", "reward_model": {"ground_truth": "12"}}
CONFIG = {
    "model": {"name": "base"},
    "tasks": {"train": "train.jsonl", "test": "test.jsonl"},
    "episodes": {"max_turn_tokens": 4, "temperature": 3.0},  # So that no group ties.
    "steps": 1,
    "num_groups": 1,
    "group_size": 4,
}


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("model"), num_hidden_layers=1)


@pytest.fixture(autouse=True)
def inputs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_rows("train.jsonl", GSM8K)
    write_rows("test.jsonl", GSM8K | {"question": "5 + 7?"})


@pytest.fixture
def base(original, inputs):
    return shutil.copytree(original, Path("base"))


def train(changes=None, workdir="run"):
    return disco.train_lm(CONFIG, workdir, overrides=changes, writers="none")


def scores(row, said, *functions, weights=(), name="train.jsonl"):
    """Of an episode for each of `said`."""
    if row:
        write_rows(name, row)
    [task] = TaskSource(name, Uses(rewards=bool(functions))).all(1)
    sessions = [Session(task, NoTools(), TAGGED_JSON) for _ in said]
    for session, text in zip(sessions, said, strict=True):
        session.begin("")
        session.take_turn(text)
        session.finish()
    return Rewards([("", x) for x in functions], weights).score(sessions, Progress(3, 10))


def totals(*arguments, **options):
    return [score.total for score in scores(*arguments, **options)]


@pytest.mark.parametrize(
    "row",
    [
        GSM8K,
        VERL,
        {"prompt": ASKED, "answer": 12},
        {"messages": ASKED, "ground_truth": "12"},
        {"problem": "6 + 6?", "answer": "\\boxed{12}", "solution": "Add.", "family": 3},
        {"prompt": "6 + 6?", "answer": "12", "check": True, "files": ["a.pdf"]},
    ],
)
@pytest.mark.parametrize("suffix", ["jsonl", "parquet"])
def test_a_question_is_graded_under_its_usual_columns(row, suffix):
    if suffix == "parquet":
        table = pytest.importorskip("pyarrow").Table.from_pylist([row])
        pytest.importorskip("pyarrow.parquet").write_table(table, "train.parquet")
        row = None
    said = ["It is 12.", "12, or rather 13", "<think>13?</think> \\boxed{12}", "112"]
    assert totals(row, said, name=f"train.{suffix}") == [1, 0, 1, 0]


@pytest.mark.parametrize(
    ("right", "words", "paid"),
    [
        ("1,200", "So $1200.00.", 1),
        ("-3", "x = −3", 1),
        ("3", "x = -3", 0),
        ("3", "pages 1-3", 1),
        ("2", "It is 1/2", 0),
        ("7", "<answer>7</answer> in 2 steps", 1),
        ("\\frac{1}{2}", "So \\boxed{\\frac{1}{2}}.", 1),
        ("Paris", " paris.", 1),
        ("Paris", "Not Paris", 0),
    ],
)
def test_what_counts_as_the_answer(right, words, paid):
    task = Task((), {}, grade=functools.partial(answers.grade, right))
    ended, cut = (Session(task, NoTools(), TAGGED_JSON) for _ in range(2))
    ended.take_turn(words)
    cut.cut_short(words)
    ended.finish()
    cut.finish()
    assert (ended.own_rewards, cut.own_rewards) == ({"answer": paid}, {"answer": 0})


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"text": "a", "answer": "b"}, "name that column prompt or question. It has text, answer"),
        ({"question": "a", "problem": "a", "answer": "b"}, "name the one to use prompt"),
        ({"prompt": "a", "solution": "b"}, "column named answer, or write --config.tasks.reward"),
        ({"prompt": 7, "answer": "b"}, "write text, or a list of messages"),
        ({"prompt": [*ASKED, {"role": "assistant", "content": "12"}]}, "ends with an answer"),
        ({"prompt": "a", "answer": "b", "image": "a.png"}, "only text"),
    ],
)
def test_a_row_that_cannot_be_used_is_refused_with_what_to_write(row, message):
    with pytest.raises(InputError, match=f"line 1 of .*{message}"):
        scores(row, [])


@pytest.mark.parametrize("prompt", ["6 + 6?", ASKED])
def test_a_reward_gets_every_column_and_the_completions_in_the_prompts_form(prompt):
    def reward(prompts, completions, **others):
        given.update(others, prompts=prompts, completions=completions)
        return [0]

    given, columns = {}, {"solution": "Add.", "check": 3, "family": [1], "files": "a.pdf"}
    text = "<think>\nSix twice.\n</think>\n<answer>12</answer>"
    scores({"prompt": prompt, **columns}, [text], reward)
    assert {key: given[key] for key in columns} == {key: [x] for key, x in columns.items()}
    assert given["prompts"] == [prompt]
    as_messages = [{"role": "assistant", "content": text}]
    assert given["completions"] == [text if isinstance(prompt, str) else as_messages]
    assert (given["trainer_state"].global_step, given["trainer_state"].max_steps) == (3, 10)


def test_trls_own_reward_for_a_thought_works():
    peers()
    reward = pytest.importorskip("trl.rewards").think_format_reward
    said = ["<think>\nHm.\n</think>\n12", "<think></think>12", "12", "Hm.</think>12"]
    assert totals(VERL, said, reward) == [1, 1, 0, 0]


def test_rewards_are_weighted_and_none_or_nan_means_that_one_does_not_apply():
    def first(completions, **_):
        return [1, None, math.nan, None]

    async def second(completions):
        await asyncio.sleep(0)
        return np.array([10, 20, 30, math.nan])

    found = scores(GSM8K, "abcd", first, second, weights=(2, 0.5))
    assert [x.total for x in found] == [2 + 5, 10, 15, None]
    assert found[1].parts == {"first": None, "second": 20}


@pytest.mark.parametrize("is_async", [False, True])
def test_an_exception_leaves_out_only_its_own_episode(is_async):
    def plain(completions):
        return list(map(float, completions))

    async def awaited(completions):
        return plain(completions)

    def one(completions):
        return [1] * len(completions)

    found = scores(GSM8K, ["2", "x", "3"], awaited if is_async else plain, one)
    assert [x.total for x in found] == [3, None, 4]
    assert ["ValueError" in x.fault for x in found] == [False, True, False]


def test_verls_function_may_give_a_dictionary():
    def compute_score(data_source, solution_str, ground_truth, extra_info=None):
        return {"score": 2 * (solution_str == ground_truth), "source": len(data_source), "a": "b"}

    right, wrong = scores(VERL, ["12", "13"], compute_score)
    assert (right.total, wrong.total) == (2, 0)
    assert right.parts == {"compute_score": 2, "compute_score/source": 4}


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (1.0, "return a list with a number or None for each"),
        ([1], "for 2 completions"),
        (["1", "2"], "not None or a number"),
        ([1, math.inf], "not None or a number"),
        ([{"right": 1}] * 2, 'under the key "score"'),
    ],
)
def test_a_reward_that_is_no_number_is_refused(given, message):
    with pytest.raises(InputError, match=message):
        scores(GSM8K, "ab", lambda completions: given)


def test_shell_tasks_keep_their_shell_under_a_reward_of_trls():
    write_rows("train.jsonl", {"prompt": "Read a.", "files": {"a": "x"}, "check": "true"})
    assert TaskSource("train.jsonl", Uses(rewards=True)).example.shell.files == {"a": "x"}
    write_rows("train.jsonl", {"prompt": "Read a."})
    assert TaskSource("train.jsonl", Uses(shell=True, rewards=True)).example.shell


def as_number(completions):
    return [None if text == "?" else float(text) for text in completions]


def test_a_run_counts_what_it_leaves_out_and_needs_no_sandbox(base, monkeypatch, capsys):
    monkeypatch.delattr(bubblewrap, "command")
    script(monkeypatch, base, "1", "3", "?", "x", "5")
    records = train({"tasks.reward": as_number, "tasks.reward_weights": [2]})
    assert [x["score"] for x in records] == [2, 2]
    [row] = read_metrics(Path("run"))
    assert (row["reward"], row["rewards/as_number"]) == (8, 4)
    assert (row["left_out_episodes"], row["failed_rewards"]) == (0.5, 0.25)
    assert "left out, as the reward as_number failed: ValueError" in capsys.readouterr().err
    assert [x.reward for x in disco.read_traces("run/traces")] == [6, None, None, 10]


def test_a_run_stops_once_nothing_has_a_reward(base, monkeypatch):
    def only_the_test(completions, question):
        return [1 if x == "5 + 7?" else None for x in question]

    script(monkeypatch, base, "1")
    with pytest.raises(InputError, match="no episode of the last 10 steps"):
        train({"tasks.reward": only_the_test, "steps": 40})


def test_a_turn_has_512_tokens_by_default(base, monkeypatch):
    script(monkeypatch, base, "b" * 509 + "12", "b" * 510 + "12")
    write_rows("test.jsonl", *[GSM8K | {"question": x} for x in "ab"])
    [record] = disco.train_lm({key: CONFIG[key] for key in ("model", "tasks")} | {"steps": 0})
    assert (record["score"], record["cut_episodes"]) == (0.5, 1)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"tasks.reward": lambda completions, level: 0}, "needs level, .* gives it prompts"),
        ({"tasks.reward": as_number, "tasks.reward_weights": [1, 2]}, "do not fit 1 rewards"),
        ({"tasks.test": "shell/test"}, "only one of .* has a shell"),
        ({"tasks.test": "train.jsonl"}, "would not be held out"),
        ({"tasks.environment": "Counter"}, "a class as in my_file.py:Name"),
    ],
)
def test_settings_that_do_not_fit_the_tasks_are_refused(base, changes, message):
    with pytest.raises(InputError, match=message):
        train(changes)


def test_a_file_needs_held_out_tasks(capsys):
    assert main(["train_lm", "--config.tasks.train=train.jsonl", "--workdir=run"]) == 2
    assert "write --config.tasks.test=FILE" in capsys.readouterr().err


def token_sum(completion_ids):
    return list(map(sum, completion_ids))


def adapter_of(run):
    return load_file(f"{run}/adapter/adapter_model.safetensors")


def test_a_finished_run_that_is_given_more_steps_ends_as_a_longer_one(base):
    changes = {"tasks.reward": token_sum}
    train(changes)
    short = adapter_of("run")
    records = train(changes | {"steps": 3})
    assert records == train(changes | {"steps": 3}, "long")
    assert [x["steps"] for x in records] == [0, 12]
    jax.tree.map(np.testing.assert_array_equal, adapter_of("run"), adapter_of("long"))
    assert all((x != short[name]).any() for name, x in adapter_of("run").items())
    assert len(list(disco.read_traces("run/traces"))) == 12
    with pytest.raises(InputError, match="differs in steps"):
        train(changes | {"steps": 2})


@needs_sandbox
@pytest.mark.filterwarnings("ignore:.*not held out")
def test_an_older_releases_run_is_given_more_steps_as_it_was_configured(monkeypatch):
    released = Path(__file__).parents[1] / "released" / "0.2.0" / "language"
    monkeypatch.chdir(shutil.copytree(released, Path("old").resolve()))
    records = disco.train_lm("run/config.json", "run", overrides={"steps": 2}, writers="none")
    assert [x["steps"] for x in records] == [0, 4]
    with pytest.raises(InputError, match="differs in sample_deviation"):
        disco.train_lm("run/config.json", "run", overrides={"sample_deviation": True})


def test_an_adapter_with_pefts_defaults_trains_on(base):
    _, transformers, peft = peers()
    model = transformers.AutoModelForCausalLM.from_pretrained("base")
    peft.get_peft_model(model, peft.LoraConfig()).save_pretrained("theirs/adapter")
    train(changes := {"model.adapter": "theirs/adapter", "tasks.reward": token_sum})
    before, after = adapter_of("theirs"), adapter_of("run")
    assert {name.split(".")[-3] for name in after} == {"q_proj", "v_proj"}
    for name, weight in before.items():  # B starts at 0, so A has no gradient in the first step.
        assert (after[name] == weight).all() == ("lora_A" in name)
    with pytest.raises(InputError, match=r"has model\.lora_rank=8; leave that key out"):
        train(changes | {"model.lora_rank": 4}, "other")


def test_the_flag_rule_takes_a_discovered_objectives_file(base):
    rule, cispo = GroupObjective(GroupObjective.settings_type()), disco.load_rule("cispo")
    params = jax.tree.map(lambda x: jax.random.normal(KEY, x.shape), rule.init_params(KEY))
    disco.save_rule("found.npz", disco.StoredRule("group_objective", rule, params, cispo.agent))
    config = CONFIG | {"tasks": CONFIG["tasks"] | {"reward": f"{__file__}:token_sum"}}
    Path("config.json").write_text(json.dumps(config))
    norms = []
    for number, name in enumerate(("found.npz", "cispo")):  # With weights of 0 they are one.
        flags = ["--config=config.json", f"--rule={name}", f"--workdir={number}", "--writers=none"]
        assert main(["train_lm", *flags]) == 0
        norms.append(read_metrics(Path(str(number)))[0]["gradient_norm"])
    assert norms[0] != pytest.approx(norms[1], rel=0.01)  # Both saw the same episodes.
    assert main(["train_lm", *flags, "--config.rule.kind=dapo"]) == 2
