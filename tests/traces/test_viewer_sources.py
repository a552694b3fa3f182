"""Which episodes the viewer's page holds, read from its data."""

import json
import re
import shutil

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import disco
from disco._src.core.conversation import Conversation, Message
from disco._src.traces import store as trace_store
from disco._src.traces.store import write_traces
from disco._src.traces.trace import Origin, Trace
from disco._src.traces.viewer import page as viewer
from experiments import convert, view


def trace(group=0, step=0, answer="So.", **fields):
    question = f"Question {group}?"
    chat = Conversation((Message("user", question), Message("assistant", answer)))
    return Trace(
        Origin("run", seed=3, digest="1"), str(group), step, question, 1, None, chat, **fields
    )


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def shown(*arguments):
    assert view.main(list(map(str, arguments))) == 0
    with open("rollouts.html", encoding="utf-8") as page:
        return json.loads(re.search(r'application/json">(.*?)</script>', page.read())[1])


def counts(runs):
    return [[step["episodes"] for step in run["steps"]] for run in runs]


@pytest.mark.parametrize(
    "sources", ["a a/b", "a {}/a", "a link", "a copy", ".", "all.jsonl a", "last.jsonl all.jsonl"]
)
def test_overlapping_sources_count_each_episode_once(tmp_path, sources):
    write_traces("a/b", [trace(), trace(), trace(step=1)])
    shutil.copytree("a", "copy")
    (tmp_path / "link").symlink_to("a/b")
    assert convert.main(["a", "--output=all.jsonl"]) == 0
    assert convert.main(["a", "--output=last.jsonl", "--training_step=last"]) == 0
    assert counts(shown(*sources.format(tmp_path).split())) == [[2, 1]]


def test_a_copied_shard_is_read_once_but_equal_episodes_all_count(monkeypatch):
    monkeypatch.setattr(trace_store, "_SHARD_TRACES", 2)
    write_traces("a/b", [trace()] * 4)
    shutil.copytree("a/b", "a/copy")
    assert len(list(disco.read_traces("a"))) == 4


@pytest.mark.parametrize("run", [{"run": "mine"}, {"run_id": "mine"}])
def test_two_files_of_one_run_are_one_run(tmp_path, run):
    for name, answers in (("a", "xy"), ("b", "xz")):
        records = ({"prompt": "Why?", "completion": x, **run} for x in answers)
        (tmp_path / name).write_text("\n".join(map(json.dumps, records)))
    runs = shown("a", "b")
    assert (counts(runs), runs[0]["name"]) == ([[4]], "mine")


@pytest.mark.parametrize(("flags", "each"), [([], 3), (["--groups=8"], 3), (["--groups=1"], 1)])
def test_every_family_is_shown(flags, each):
    write_traces("a", [trace(group, family=f"f{group // 3}") for group in range(27)])
    [step] = shown("a", *flags)[0]["steps"]
    assert [x["family"] for x in step["groups"]] == [f"f{i // each}" for i in range(9 * each)]


@pytest.mark.parametrize(("flags", "expected"), [(["--groups=5"], 5), ([], 2)])
def test_size_limits_only_the_groups_that_nobody_asked_for(flags, expected):
    write_traces("a", [trace(group, answer="x" * 600_000) for group in range(6)])
    [step] = shown("a", *flags)[0]["steps"]
    assert (len(step["groups"]), step["num_groups"]) == (expected, 6)


def test_a_path_under_no_users_home_is_refused(capsys):
    assert view.main(["~no-such-user/traces"]) == 2
    assert "no user's home directory" in capsys.readouterr().err


@settings(max_examples=50)
@given(st.permutations(range(12)), st.permutations(range(12)), st.integers(1, 5))
def test_in_any_order_a_later_step_shows_the_first_steps_tasks(first, second, limit):
    orders = enumerate((first, second))
    traces = [trace(x, step, family=str(x % 3)) for step, order in orders for x in order]
    steps = viewer.gather(traces, limit)[0]["steps"]
    expected = {x for family in range(3) for x in [y for y in first if y % 3 == family][:limit]}
    assert [{int(x["name"]) for x in step["groups"]} for step in steps] == [expected] * 2
