"""A language model's run learns only from what it should, and never mixes two sets of inputs."""

import json
import shutil
import signal
from pathlib import Path

import pytest
from builders import KEY
from safetensors.numpy import load_file, save_file
from tiny_models import needs_sandbox, read_model, script, write_model

import disco
from disco import InputError
from disco.__main__ import main
from disco._src.language.learning import LanguageLearner
from disco._src.language.pretrained import weights as pretrained
from disco._src.runs.metrics_log import read_metrics

pytestmark = needs_sandbox
TRAIN = {"prompt": "Say x.", "check": {"answer": "x"}, "solution": ["x"]}
TEST = {"prompt": "Now say x.", "check": {"answer": "x"}}
CHAT = {"prompt": "Hi.", "completion": "y"}
CONFIG = {
    "model": {"name": "base"},
    "tasks": {"train": "train.jsonl", "test": "test.jsonl"},
    "episodes": {"system": "", "max_turns": 1, "max_turn_tokens": 2},
    "warmup": {"steps": 1, "batch_size": 2},
    "steps": 0,
    "num_groups": 1,
    "group_size": 2,
}
REWARDS = """
PAY = 1
def first(task, answer, files):
    return PAY
def second(task, answer, files):
    return 10
"""


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("model"), num_hidden_layers=1)


@pytest.fixture(autouse=True)
def inputs(original, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(original, "base")
    write("train.jsonl", TRAIN)
    write("test.jsonl", TEST)
    write("chats.jsonl", CHAT)
    Path("rewards.py").write_text(REWARDS)


@pytest.fixture
def learned(monkeypatch):
    """The answers that updates are made on."""
    answers, update = [], LanguageLearner.update

    def recording(self, state, episodes, *rest):
        answers.extend((x.conversation.task, x.conversation.messages[-1].content) for x in episodes)
        return update(self, state, episodes, *rest)

    monkeypatch.setattr(LanguageLearner, "update", recording)
    return answers


def write(name, *rows):
    Path(name).write_text("\n".join(map(json.dumps, rows)))


def replace(name, old, new):
    text = Path(name).read_text()
    assert old in text
    Path(name).write_text(text.replace(old, new))


def train(changes=None, workdir="run", **options):
    return disco.train_lm(CONFIG, workdir, overrides=changes, **{"writers": "none"} | options)


def negate(pattern):
    path = min(Path().glob(pattern))
    save_file({name: -x for name, x in load_file(path).items()}, path)


@pytest.mark.parametrize("method", ["imitation", "awr"])
def test_a_rejected_answer_is_not_learned(learned, method):
    pair = {"prompt": "Hi.", "chosen": "a", "rejected": "b"}
    write("chats.jsonl", pair, CHAT | {"label": False}, CHAT | {"kto_tag": 0})
    with pytest.warns(match="preferences become"):
        train({"warmup.data": "chats.jsonl", "warmup.method": method})
    assert learned == [("Hi.", "a")] * 2


def test_a_runs_folder_gives_its_training_and_never_its_test(learned):
    train({"steps": 1}, "teacher")
    played = sorted(learned[2:])
    for sources in (["teacher"], ["teacher", str(Path("teacher/traces").resolve())]):
        learned.clear()
        train({"warmup.data": sources}, overwrite=True)
        assert sorted(learned) == played
    assert main(["convert", "teacher", "--output=all.jsonl", "--training_step=all", "--bare"]) == 0
    assert TEST["prompt"] not in Path("all.jsonl").read_text()
    assert main(["convert", "teacher/test_traces", "--output=exported.jsonl"]) == 0
    for source in ("teacher/test_traces", "exported.jsonl"):
        with pytest.raises(InputError, match="A test's episodes"):
            train({"warmup.data": source}, overwrite=True)
    with pytest.raises(InputError, match=r"inside warmup\.data"):
        train({"warmup.data": "teacher"}, "teacher/student")


IMAGE = [{"role": "user", "content": [{"type": "image"}]}, {"role": "assistant", "content": "y"}]
WEIGHED = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "y", "weight": 0.1}]
LONG = {"check": {"answer": "b" * 19}, "solution": None}
SHORT_REPLIES = {"episodes.max_reply_tokens": 12}
SHORT_CHATS = {"warmup.max_tokens": 1024}
DATA = {"warmup.data": "chats.jsonl"}


@pytest.mark.parametrize(
    ("files", "changes", "message"),
    [
        ({}, {"tasks.test": "train.jsonl"}, "would not be held out"),
        ({"test": TEST | {"prompt": " Say  x.", "family": "b"}}, {}, "'Say x.' is in both"),
        ({}, {"tasks.train": "shell/test/copy_file", "tasks.test": "shell/test"}, "both drawn"),
        ({"chats": CHAT | {"prompt": TEST["prompt"]}}, DATA, "in both chats.jsonl and test"),
        ({"test": TEST | LONG}, {}, "write --config.episodes.max_turn_tokens=20, or"),
        ({"test": TEST | LONG | {"files": {"a": "b" * 19}}}, SHORT_REPLIES, "reply_tokens=19"),
        ({"test": TEST | {"check": {"answer": "$ 18"}}}, {}, "would be run as a command"),
        ({"train": TRAIN | {"solution": ["$ ls", "x"]}}, {}, "max_turns=2 .*max_turn_tokens=5"),
        ({"train": TRAIN | {"solution": ["y"]}}, {}, "solution of 'Say x.' .* earns 0"),
        ({"chats": CHAT | {"completion": "b" * 1100}}, DATA | SHORT_CHATS, "max_tokens=1108,"),
        ({"chats": CHAT | {"completion": "b" * 2100}}, DATA, "the model reads 2,048"),
        ({"chats": {"messages": WEIGHED}}, DATA, "has the weight 0.1"),
        ({"chats": {"messages": IMAGE}}, DATA, "line 1 .* an image"),
        ({"chats": CHAT | {"label": "bad"}}, DATA, "line 1 .* its label cannot be read"),
        ({"chats": CHAT | {"chat_template_kwargs": {"a": 1}}}, DATA, "chat_template_kwargs"),
        ({}, {"warmup.teacher": "base"}, "has no effect"),
        ({}, {"warmup.teacher_accuracy": 0.5}, "has no effect"),
        ({}, {"rule.clip": 0.5}, "every ratio is 1"),
        *(
            ({}, {key: "~typo_of_a_name/a"}, "no user's home")
            for key in ("model.name", "model.adapter", "tasks.test", "warmup.data")
        ),
    ],
)
def test_what_would_give_a_wrong_score_is_refused_before_any_update(files, changes, message):
    for name, row in files.items():
        write(f"{name}.jsonl", row)
    with pytest.raises(InputError, match=message):
        train(changes)
    assert not Path("run/config.json").exists()


@pytest.mark.parametrize("answer", ["b" * 20, "$18"])
def test_a_right_answer_scores_under_the_default_limits(answer, monkeypatch):
    write("test.jsonl", TEST | {"check": {"answer": answer}})
    script(monkeypatch, Path("base"), answer)
    changes = {"model.name": "base", "tasks": CONFIG["tasks"], "steps": 0, "warmup.steps": 0}
    [record] = disco.train_lm("shell", overrides=changes, writers="none")
    assert record["score"] == 1


def test_a_tuned_rules_setting_is_not_replaced_by_the_configs():
    stored = disco.load_rule("grpo").updated({"entropy_cost": 0.07}, {})
    disco.save_rule("tuned.npz", stored)
    with pytest.raises(InputError, match=r"choose with --config\.rule\.entropy_cost=0\.07"):
        disco.train_lm("shell", overrides={"init_rule": "tuned.npz", "model.name": "./nowhere"})


def test_half_a_character_in_a_chat_is_imported_and_trained_on(learned):
    write("chats.jsonl", {"prompt": "Hi \ud83d", "completion": "y\ud83d"})
    assert main(["convert", "chats.jsonl", "--output=imported"]) == 0
    train({"warmup.data": ["chats.jsonl", "imported"]})
    assert [answer[0] for _, answer in learned] == ["y", "y"]


def test_cut_episodes_are_counted_marked_and_not_exported_as_answers(monkeypatch, capsys):
    script(monkeypatch, Path("base"), "bbb")
    records = train({"steps": 1})
    assert [x["cut_episodes"] for x in records] == [1, 1]
    printed = capsys.readouterr().err
    assert "cut off 1 of 1 episodes" in printed and "cut off 100% of the episodes" in printed
    assert read_metrics(Path("run"))[0]["cut_episodes"] == 1
    for trace in disco.read_traces("run/traces"):
        assert trace.rollout.truncated[:, 0].tolist() == [False, True]
        assert not trace.rollout.terminated.any()
    assert main(["convert", "run/traces", "--output=exported.jsonl"]) == 0
    chat = json.loads(Path("exported.jsonl").read_text().splitlines()[0])
    assert chat["messages"][-1] == {"role": "assistant", "content": "bb", "weight": 0}


@pytest.mark.parametrize(
    "given", ["rewards.py:first,rewards.py:second", ["rewards.py:first", "rewards.py:second"]]
)
def test_several_rewards_are_summed(given):
    [record] = train({"tasks.reward": given, "warmup.steps": 0})
    assert record["score"] == 11


@pytest.mark.parametrize(
    ("key", "values"),
    [("tasks.reward", ["rewards.py:first", "rewards.py:second"]), ("warmup.data", ["a", "b"])],
)
def test_a_repeated_flag_is_refused_with_what_to_write(key, values, capsys):
    flags = ["--config.model.name=./nowhere", *(f"--config.{key}={x}" for x in values)]
    assert main(["train_lm", "--workdir=run", *flags]) == 2
    assert f"--config.{key}=" in capsys.readouterr().err


def test_commas_part_the_warm_ups_files(learned):
    write("more.jsonl", CHAT | {"completion": "z"})
    train({"warmup.data": "chats.jsonl,more.jsonl"})
    assert sorted(learned) == [("Hi.", "y"), ("Hi.", "z")]


EDITS = {
    "weights": ("model.name", lambda: negate("base/model*.safetensors")),
    "config": ("model.name", lambda: replace("base/config.json", "1e-06", "1e-02")),
    "template": ("model.name", lambda: replace("base/chat_template.jinja", ";", ":")),
    "tokenizer": ("model.name", lambda: replace("base/tokenizer_config.json", "top", "end")),
    "train": ("tasks.train", lambda: replace("train.jsonl", "Say", "Write")),
    "test": ("tasks.test", lambda: replace("test.jsonl", '"x"', '"y"')),
    "chats": ("warmup.data", lambda: replace("chats.jsonl", '"y"', '"z"')),
    "traces": ("warmup.data", lambda: main(["convert", "more.jsonl", "--output=imported"])),
    "global": ("tasks.reward", lambda: replace("rewards.py", "PAY = 1", "PAY = 100")),
    "code": ("tasks.reward", lambda: replace("rewards.py", "return PAY", "return -PAY")),
}


@pytest.mark.parametrize("finished", [False, True])
def test_no_input_may_change_between_two_starts(finished, tmp_path, monkeypatch):
    class Stopper:
        def write_scalars(self, step, scalars):
            signal.raise_signal(signal.SIGTERM)

    write("more.jsonl", CHAT | {"completion": "z"})
    assert main(["convert", "chats.jsonl", "--output=imported"]) == 0
    changes = {"warmup.data": ["chats.jsonl", "imported"], "tasks.reward": "rewards.py:first"}
    changes["warmup.steps"] = 2
    if finished:
        train(changes)
    else:
        with pytest.raises(KeyboardInterrupt):
            train(changes, writers=Stopper())
    for name, (key, edit) in EDITS.items():
        ignored = shutil.ignore_patterns("copy_*")
        monkeypatch.chdir(shutil.copytree(tmp_path, tmp_path / f"copy_{name}", ignore=ignored))
        edit()
        with pytest.raises(InputError, match=rf"\({key}\) has changed"):
            train(changes)
    monkeypatch.chdir(tmp_path)
    replace("rewards.py", "PAY = 1", "# A comment.\nPAY = 1")
    replace("test.jsonl", ": ", ":  ")
    assert [x["score"] for x in train(changes)] == [1]


@pytest.mark.parametrize(
    "changes",
    [{"model.adapter": "start"}, {"warmup.teacher": "start", "warmup.method": "distillation"}],
)
def test_an_adapter_may_not_change_between_two_starts(changes):
    model = read_model(Path("base"))
    pretrained.write_trained(Path("start"), model, model.init(KEY), Path("base"))
    train(changes)
    negate("start/*.safetensors")
    with pytest.raises(InputError, match=rf"\({next(iter(changes))}\) has changed"):
        train(changes)


def test_a_live_function_counts_by_the_globals_that_it_reads():
    scope = {"__name__": "__main__"}
    exec(REWARDS, scope)
    changes = {"tasks.reward": scope["first"], "warmup.steps": 0}
    assert [x["score"] for x in train(changes)] == [1]
    scope["PAY"] = 100
    with pytest.raises(InputError, match=r"has changed|differs in tasks\.reward"):
        train(changes)
    assert [x["score"] for x in train(changes, overwrite=True)] == [100]


def test_keep_results_excuses_a_change_of_code_and_none_of_data():
    records = train(changes := {"tasks.reward": "rewards.py:first", "warmup.steps": 0})
    replace("rewards.py", "return PAY", "return PAY + 0")
    assert train(changes, keep_results=True) == records
    replace("test.jsonl", "Now", "Then")
    with pytest.raises(InputError, match="has changed"):
        train(changes, keep_results=True)


def test_a_reward_that_crashed_before_anything_was_kept_may_be_mended():
    replace("rewards.py", "return PAY", "return PAY / 0")
    with pytest.raises(InputError, match="ZeroDivisionError"):
        train(changes := {"tasks.reward": "rewards.py:first", "warmup.steps": 0})
    Path("rewards.py").write_text(REWARDS)
    assert [x["score"] for x in train(changes)] == [1]


def test_the_hubs_commit_is_recorded_and_resumes_a_run_whose_model_moved_on(monkeypatch):
    hub = pytest.importorskip("huggingface_hub")
    errors = pytest.importorskip("huggingface_hub.errors")
    commits = ["abc"]

    def download(name, file, revision=None):
        if not (path := Path("hub", revision or commits[-1], file)).exists():
            raise errors.EntryNotFoundError(f"no {file}")
        return str(path)

    monkeypatch.setattr(hub, "hf_hub_download", download)
    for commit in ("abc", "def"):
        shutil.copytree("base", f"hub/{commit}")
    negate("hub/def/model*.safetensors")
    [record] = train(changes := {"model.name": "some/model"})
    adapter = json.loads(Path("run/warmup/adapter/adapter_config.json").read_text())
    assert record["model_revision"] == adapter["revision"] == "abc"
    commits.append("def")
    with pytest.raises(InputError, match=r"resume with --config\.model\.revision=abc"):
        train(changes)
    assert train(changes | {"model.revision": "abc"}) == [record]


def test_a_task_file_of_an_older_releases_run_may_not_change(monkeypatch):
    released = (Path(__file__).parents[1] / "released") / "0.2.0" / "language"
    monkeypatch.chdir(shutil.copytree(released, Path("old").resolve()))
    replace("tasks.jsonl", "Read", "Show")
    with pytest.raises(InputError, match=r"tasks\.jsonl has changed"):
        disco.train_lm("run/config.json", "run")
