"""The trace store, what `evaluate` puts in it, and the formats that go in and out."""

import collections
import dataclasses
import json
import signal
import subprocess
import sys
import time
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from builders import assert_identical, randomized, spell
from hypothesis import given, settings
from hypothesis import strategies as st

import disco
from disco._src.evaluation.results import read_results
from disco._src.traces.store import find_shards, write_traces
from disco._src.traces.trace import Origin, Trace, episodes_of, padded_batch, traces_of
from experiments import convert, evaluate

pytestmark = pytest.mark.usefixtures("shared_runs")
ORIGIN = Origin("test")
SMALL = ["--seeds=1", "--steps=2000", "--config.episodes=4", "--config.agent.network.torso=8"]


def observed(batch, rng):
    """With two leaves, in an order that is not alphabetical."""
    rows = batch.first.shape
    leaves = {"z": rng.normal(size=(*rows, 3)), "a": rng.integers(9, size=rows, dtype=np.uint8)}
    mask = np.ones((*rows, 2), bool)
    return dataclasses.replace(
        randomized(batch, rng, mask), observation=collections.OrderedDict(leaves)
    )


EPISODE = st.tuples(st.integers(0, 3), st.sampled_from(["T", "T_", "C_", "T__"]))


@settings(max_examples=25)
@given(st.lists(EPISODE, min_size=1, max_size=5), st.integers(0, 2))
def test_episodes_come_back_from_the_store_as_they_were_cut(tmp_path_factory, episodes, tail):
    text = "".join("." * steps + end for steps, end in episodes) + "." * tail
    batch, folder = (
        observed(spell(text, text), np.random.default_rng(0)),
        tmp_path_factory.mktemp("x"),
    )
    traces = list(traces_of(batch, ORIGIN))
    lengths = [steps + 1 for steps, _ in episodes] + [tail] * (tail > 0)
    assert [len(trace.rollout.action) for trace in traces] == lengths * 2
    rewards = np.concatenate([trace.rollout.reward[:, 0] for trace in traces])
    assert rewards.tolist() == batch.reward.T[batch.valid.T].tolist()

    assert write_traces(folder, traces) == len(traces)
    for stored, trace in zip(disco.read_traces(folder), traces, strict=True):
        assert_identical(stored.rollout, trace.rollout)
        assert dataclasses.replace(stored, rollout=None) == dataclasses.replace(trace, rollout=None)
    again = episodes_of(padded_batch([trace.rollout for trace in traces], 5, 12))
    assert_identical([episode for _, episode in again], [trace.rollout for trace in traces])


def long_traces(count, length=500):
    batch = spell("." * (length - 1) + "T")
    batch = dataclasses.replace(batch, observation=np.zeros((length + 1, 1, 64), np.float32))
    return (Trace(ORIGIN, str(number), reward=1.0, rollout=batch) for number in range(count))


@pytest.mark.slow
def test_a_million_steps_are_read_in_flat_memory(tmp_path):
    def peak(count):
        write_traces(tmp_path / str(count), long_traces(count))
        tracemalloc.start()
        steps = sum(len(x.rollout.action) for x in disco.read_traces(tmp_path / str(count)))
        highest = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert steps == 500 * count
        return highest

    quarter, million = peak(500), peak(2000)  # The observations alone take 256 MB.
    assert million < min(1.05 * quarter, 50e6)


@pytest.mark.parametrize("kept", [0, 1, 0.5, -1])
def test_a_cut_shard_is_named_and_the_others_load(tmp_path, kept):
    for name in "abc":
        write_traces(tmp_path, long_traces(3, 5), name)
    cut = find_shards(tmp_path)[1]
    cut.write_bytes(cut.read_bytes()[: int(kept * cut.stat().st_size) if kept == 0.5 else kept])
    with pytest.warns(UserWarning, match="b-00000.traces.npz is cut short"):
        assert len(list(disco.read_traces(tmp_path))) == 6


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x: x.update(action=x["action"] + 2), "do not fit its index"),
        (lambda x: x.update(reward=x["reward"][1:]), "do not fit its index"),
        (lambda x: x.pop("first"), "do not fit its index"),
        (lambda x: x.update(metadata=x["metadata"].item().replace(b'n": 5', b'n": 9')), "newer"),
        (lambda x: x.update(reward=np.array([{}])), "pickled"),
    ],
)
def test_a_shard_that_is_not_what_it_says_is_named(tmp_path, change, message):
    write_traces(tmp_path, long_traces(2, 3))
    [path], reasons = find_shards(tmp_path), []
    with np.load(path) as archive:
        arrays = dict(archive)
    change(arrays)
    np.savez(path, **arrays)
    assert not list(disco.read_traces(tmp_path, reasons.append))
    assert path.name in reasons[0]
    assert message in reasons[0]


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    folder = tmp_path_factory.mktemp("recorded")
    flags = ["--rule=grpo", "--env=tools/longest_file", *SMALL, f"--workdir={folder}"]
    assert evaluate.main(flags) == 0
    [plain] = read_results(folder)
    saving = [
        f"--save_traces={folder / 'traces'}",
        "--config.traces.num_groups=3",
        "--config.traces.ages=0",
    ]
    assert evaluate.main([*flags, *saving]) == 0
    return folder, [*flags, *saving], plain


@pytest.mark.slow
def test_a_finished_run_is_done_again_for_its_traces_once_and_with_the_same_result(
    recorded, capsys
):
    folder, flags, plain = recorded
    [record] = read_results(folder)
    assert (record["score"], record["curve_returns"]) == (plain["score"], plain["curve_returns"])
    assert evaluate.main(flags) == 0
    assert "Evaluating" not in capsys.readouterr().err


def test_a_trace_has_its_task_group_step_probabilities_and_text(recorded):
    traces = list(disco.read_traces(recorded[0]))
    places = collections.Counter((trace.training_step, trace.group) for trace in traces)
    assert places == {(step, group): 8 for step in (0, 2688) for group in "012"}
    listings = {(trace.group, trace.conversation.messages[2].content) for trace in traces}
    assert len(listings) == len({text for _, text in listings}) == 3
    for trace in traces:
        steps, calls = trace.rollout, [c for m in trace.conversation.messages for c in m.calls]
        assert trace.task == "Find the .py file with the most lines."
        names = ["ls"] + ["wc"] * 5 + ["final_answer"] * 5
        assert [call.name for call in calls] == [names[action] for action in steps.action[:, 0]]
        assert (trace.reward, steps.terminated[-1, 0]) == (steps.reward[-1, 0], True)
        if trace.training_step == 0:  # A new agent is all but uniform over the legal actions.
            weights = np.exp(steps.behaviour_logits)
            np.testing.assert_allclose(weights, steps.legal_actions, atol=0.2)


def test_a_host_environments_episodes_are_recorded_and_a_long_one_is_cut(tmp_path):
    flags = ["--rule=q_lambda", "--env=gymnasium/CartPole-v1", *SMALL, "--steps=0"]
    flags += ["--config.traces.max_episode_steps=9", "--config.traces.num_groups=2"]
    assert evaluate.main([*flags, f"--workdir={tmp_path}", f"--save_traces={tmp_path}"]) == 0
    traces = list(disco.read_traces(tmp_path))
    assert (len(traces), traces[0].origin.shared_starts) == (16, False)
    for trace in traces:
        steps = trace.rollout
        assert trace.reward == len(steps.action) <= 9
        assert steps.continues[:, 0].tolist() == [True] * (len(steps.action) - 1) + [False]
        assert (steps.behaviour_logits.min(axis=-1) < -1e8).all()  # It acted greedily.
    assert any(trace.rollout.truncated.any() for trace in traces)


@pytest.mark.slow
def test_a_killed_recording_leaves_whole_shards_and_a_second_try_completes_it(tmp_path):
    flags = ["--rule=actor_critic", "--env=catch/3x3", *SMALL, "--config.traces.num_groups=800"]
    flags += ["--config.traces.ages=0", f"--workdir={tmp_path}", f"--save_traces={tmp_path}"]
    with subprocess.Popen(
        [sys.executable, "-m", "experiments.evaluate", *flags], cwd=Path(__file__).parents[2]
    ) as run:
        while not list(tmp_path.rglob("*.traces.npz")):
            assert run.poll() is None
            time.sleep(0.01)
        run.send_signal(signal.SIGKILL)
    assert 2048 <= len(list(disco.read_traces(tmp_path))) < 12_800
    assert evaluate.main(flags) == 0
    assert len(list(disco.read_traces(tmp_path))) == 12_800


@pytest.mark.parametrize("dialect", ["openai", "transformers"])
def test_chats_go_out_and_come_back_whole(recorded, tmp_path, dialect):
    chats, traces = tmp_path / "chats.jsonl", list(disco.read_traces(recorded[0]))
    assert convert.main([str(recorded[0]), f"--output={chats}", f"--dialect={dialect}"]) == 0
    first = json.loads(chats.read_text().splitlines()[0])
    arguments = "{}" if dialect == "openai" else {}
    call = {
        "id": "call_0000",
        "type": "function",
        "function": {"name": "ls", "arguments": arguments},
    }
    assert first["messages"][1] == {"role": "assistant", "content": "", "tool_calls": [call]}
    assert first["messages"][2]["tool_call_id"] == "call_0000"
    assert [tool["function"]["name"] for tool in first["tools"]] == ["ls", "wc", "final_answer"]

    for _ in range(2):  # The second time adds nothing.
        assert convert.main([str(chats), f"--output={tmp_path / 'back'}"]) == 0
    for back, trace in zip(disco.read_traces(tmp_path / "back"), traces, strict=True):
        assert (back.origin.name, back.origin.digest) == (trace.origin.name, trace.origin.digest)
        chat = back.conversation  # One dialect adds the tool's name to each reply.
        messages = tuple(dataclasses.replace(x, name="") for x in chat.messages)
        chat = dataclasses.replace(chat, messages=messages)
        assert dataclasses.replace(back, origin=trace.origin, conversation=chat) == (
            dataclasses.replace(trace, rollout=None)
        )


def test_an_export_can_be_chosen_and_bare_and_replaces_nothing(recorded, tmp_path, capsys):
    flags = [str(recorded[0]), f"--output={tmp_path / 'x'}", "--bare", "--rewarded_only"]
    assert convert.main([*flags, "--training_step=last"]) == 0
    lines = list(map(json.loads, (tmp_path / "x").read_text().splitlines()))
    assert len(lines) == sum(x.reward for x in disco.read_traces(recorded[0]) if x.training_step)
    assert lines[0].keys() == {"messages", "tools"}
    assert convert.main(flags) == 2
    assert convert.main([*flags, "--overwrite", "--training_step=5"]) == 2
    assert "they are from 0, 2688" in capsys.readouterr().err


def test_another_librarys_log_is_imported_by_its_convention(tmp_path, capsys):
    log = {
        "observation": [[0], [1], [2], [5], [6]],
        "action": [[1], [0], [0], [1]],
        "reward": [[0], [10], [20], [0], [30]],
        "terminated": [[0], [0], [1], [0], [0]],
        "truncated": np.zeros((5, 1)),
    }
    np.savez(tmp_path / "log.npz", **log)
    flags = [str(tmp_path / "log.npz"), f"--output={tmp_path}", "--final_observation=kept"]
    for more, message in [
        ([], "--reward is required"),
        (["--reward=with_observation"], "give --num_actions"),
        (["--reward=with_observation", "--num_actions=1"], "an action lies outside 0 to 0"),
        (["--reward=after_action", "--num_actions=2"], "reward has the shape (5, 1)"),
    ]:
        assert convert.main([*flags, *more]) == 2
        assert message in capsys.readouterr().err
    assert convert.main([*flags, "--reward=with_observation", "--num_actions=2"]) == 0
    whole, rest = disco.read_traces(tmp_path)
    assert (whole.reward, whole.origin.knows_policy) == (30, False)
    assert whole.rollout.observation.ravel().tolist() == [0, 1, 2]
    assert rest.rollout.observation.ravel().tolist() == [5, 6]


def test_any_flipped_bit_is_harmless_or_named(tmp_path):
    write_traces(tmp_path, long_traces(40))
    [path] = find_shards(tmp_path)
    content, reasons = path.read_bytes(), []
    start = content.index(b"observation.npy")
    for place in range(start, start + 200):
        path.write_bytes(content[:place] + bytes([content[place] ^ 4]) + content[place + 1 :])
        before, count = len(reasons), len(list(disco.read_traces(tmp_path, reasons.append)))
        assert (count, len(reasons) - before) in ((40, 0), (0, 1))
    assert len(reasons) > 100


def test_linked_folders_are_read_once_and_mixed_runs_share_few_shards(tmp_path):
    mixed = [
        dataclasses.replace(x, origin=Origin("ab"[i % 2])) for i, x in enumerate(long_traces(9, 2))
    ]
    write_traces(tmp_path / "far", mixed)
    (tmp_path / "store").mkdir()
    for name, target in (("one", "far"), ("two", "far"), ("loop", "store")):
        (tmp_path / "store" / name).symlink_to(tmp_path / target)
    assert len(find_shards(tmp_path / "store")) == 2
    assert len(list(disco.read_traces(tmp_path / "store"))) == 9
