"""A stopped evaluation or validation goes on to the result that it would have had."""

import itertools
import json
import os
import shutil
import signal

import hypothesis
import hypothesis.strategies as st
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tiny

import disco
from disco._src.agents.lifetime import curve_edges
from disco._src.evaluation.lifetimes import resuming, training

AGENT = tiny.get_config()["agent"]
ROLLOUTS = 60  # Three between each two points of the curve.


class ThreeTasks(disco.Environment):
    """Its state holds a random key and a type that NumPy lacks."""

    num_actions = 2

    def sample_task(self, key):
        return np.int32(0)

    def evaluation_tasks(self, key):
        return [np.int32(x) for x in (0, 1, 1)]

    def reset(self, task, key):
        return (key, jnp.zeros((), jnp.bfloat16)), np.ones(2, np.float32)

    def step(self, task, state, action, key):
        reward = (action == task).astype(float)
        return disco.Step((key, state[1] + 1), np.ones(2, np.float32), reward, state[1] > 1, False)


@pytest.fixture(scope="module", autouse=True)
def short_calls(shared_runs):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(training, "_STEPS_PER_CALL", 32)  # Two rollouts: stops fall between points.
        patch.setattr(resuming, "_SECONDS_PER_CALL", 0)  # So that the calls can be counted.
        yield


def evaluate(directory, **options):
    options = {"steps": 16 * ROLLOUTS, "seeds": 2, "writers": ()} | options
    config = {"agent": AGENT, "episodes": 10} | options.pop("config", {})
    env = options.pop("env", ThreeTasks())
    result = disco.evaluate("actor_critic", env, workdir=directory, config=config, **options)
    return json.dumps([record | {"seconds": None} for record in result.records], sort_keys=True)


def after_calls(monkeypatch, count, action):
    """Calls `action` after each `count` calls of the training program. Gives the list of calls."""
    calls, numbers, advance = [], itertools.count(1), training.Training.advance

    def counted(self, algorithm, lives, states, span, so_far, should_pause):
        def tell(rollouts):
            calls.append(rollouts)
            if next(numbers) % count == 0:
                action()
            return should_pause(rollouts)

        return advance(self, algorithm, lives, states, span, so_far, tell)

    monkeypatch.setattr(training.Training, "advance", counted)
    return calls


def terminate():
    assert signal.getsignal(signal.SIGTERM) != signal.SIG_DFL
    os.kill(os.getpid(), signal.SIGTERM)


def until_done(start):
    for stops in range(40):
        try:
            return start(), stops
        except KeyboardInterrupt:
            continue
    pytest.fail("it makes no progress")


def contents(folder):
    files = {str(x.relative_to(folder)): dict(np.load(x)) for x in folder.rglob("*.npz")}
    return {name: {k: x.tobytes() for k, x in file.items()} for name, file in files.items()}


@pytest.fixture(scope="module")
def uninterrupted(short_calls):
    return evaluate(None)


def test_stops_lose_no_rollout_and_change_no_result_trace_or_agent(tmp_path, monkeypatch):
    def start(name):
        kept = {"save_traces": tmp_path / name / "kept", "save_agents": tmp_path / name / "kept"}
        return evaluate(tmp_path / name, config={"traces": {"ages": (0, 0.5)}}, **kept)

    expected = start("alone")
    calls = after_calls(monkeypatch, 55, terminate)
    found, stops = until_done(lambda: start("stopped"))
    assert found == expected and stops >= 3
    assert sum(calls) == 2 * 3 * ROLLOUTS
    assert contents(tmp_path / "stopped") == contents(tmp_path / "alone") != {}
    assert not (tmp_path / "stopped" / "lifetimes").exists()


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="an accelerator has other batches")
def test_batches_of_small_agents_go_on_to_the_same_results_and_agents(tmp_path, monkeypatch):
    def start(name):
        return evaluate(tmp_path / name, seeds=8, save_agents=tmp_path / name / "kept")

    monkeypatch.setattr("disco._src.evaluation.lifetimes.programs.num_cores", lambda: 1)
    expected = start("alone")
    calls = after_calls(monkeypatch, 55, terminate)
    found, stops = until_done(lambda: start("stopped"))
    assert found == expected and stops >= 3
    assert sum(calls) == 8 * 3 // 4 * ROLLOUTS  # Each call trained four.
    assert contents(tmp_path / "stopped") == contents(tmp_path / "alone") != {}

    sizing = "disco._src.evaluation.lifetimes.programs.Programs.small_batch"
    monkeypatch.setattr(sizing, lambda *_: pytest.fail("a finished run has no batch to size"))
    assert start("stopped") == expected


@pytest.mark.parametrize("rollouts", [7, 23])
def test_quick_calls_span_several_points_and_change_no_result(tmp_path, monkeypatch, rollouts):
    expected = evaluate(None, steps=16 * rollouts)
    assert len(json.loads(expected)[0]["curve_returns"]) == min(rollouts, 20)
    monkeypatch.setattr(resuming, "_SECONDS_PER_CALL", 1e6)
    calls = after_calls(monkeypatch, 11, terminate)
    found, stops = until_done(lambda: evaluate(tmp_path, steps=16 * rollouts))
    assert found == expected and stops
    assert sum(calls) == 2 * 3 * rollouts and len(calls) < 2 * 3 * min(rollouts, 20)


@hypothesis.given(
    st.integers(1, 500), st.sets(st.integers(0, 20)), st.integers(1, 99), st.floats(0, 1)
)
def test_calls_end_at_edges_and_pass_none_that_is_watched(lifetime, watched, per_call, pace):
    edges = [lifetime * part // 20 for part in range(21)]
    schedule, stops = resuming.Schedule(lifetime, {edges[x] for x in watched}, per_call), [0]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(resuming, "_SECONDS_PER_CALL", 0.25)
        while stops[-1] < lifetime:
            stops.append(schedule.next_stop(stops[-1], pace * stops[-1]))
    assert schedule.watched <= set(stops) <= set(edges)
    for start, stop in itertools.pairwise(stops):
        if any(start < edge < stop for edge in edges):
            assert stop - start <= per_call and (stop - start) * pace <= 0.2501


def test_the_edges_of_the_longest_lifetime_do_not_overflow():
    most = 2**31 - 1
    assert curve_edges(jnp.int32(most)).tolist() == [most * part // 20 for part in range(21)]


def test_a_kill_loses_only_what_came_after_the_last_checkpoint(
    tmp_path, monkeypatch, uninterrupted
):
    """A kill leaves what is on the disk at that moment."""
    monkeypatch.setattr("disco._src.evaluation.lifetimes.programs.num_cores", lambda: 1)
    killed = tmp_path / "killed"
    calls = after_calls(monkeypatch, 72, lambda: killed.exists() or copy(tmp_path / "a", killed))
    copy = shutil.copytree
    evaluate(tmp_path / "a", checkpoint_seconds=0)
    saved, _ = sum(calls[:71]), calls.clear()
    (killed / "lifetimes" / ".half.partial").touch()
    assert evaluate(killed) == uninterrupted
    assert sum(calls) == 2 * 3 * ROLLOUTS - saved
    assert not (killed / "lifetimes").exists()


@pytest.fixture
def stopped(tmp_path, monkeypatch):
    (tmp_path / "results.json").write_text("an earlier run's")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        after_calls(patch, 10, terminate)
        evaluate(tmp_path, overwrite=True)
    return min(tmp_path.glob("lifetimes/*"))


@pytest.mark.parametrize("change", [{"overwrite": True}, {"config": {"episodes": 10, "seed": 2}}])
def test_other_settings_and_overwrite_start_afresh(tmp_path, monkeypatch, stopped, change):
    calls = after_calls(monkeypatch, 10**9, None)
    evaluate(tmp_path, **change)
    assert sum(calls) == 2 * 3 * ROLLOUTS
    assert stopped.exists() != ("overwrite" in change)


def test_a_bad_checkpoint_is_named(tmp_path, stopped, uninterrupted):
    whole, arrays = stopped.read_bytes(), dict(np.load(stopped))
    assert json.loads(arrays["metadata"].item())["format_version"] == 2
    newer = np.array('{"format": "disco.lifetimes", "format_version": 3}')
    flipped = whole.replace(text := "disco".encode("utf-32-le"), text.upper())
    for message, spoil in {
        "cut short": lambda: stopped.write_bytes(whole[:-99]),
        "damaged": lambda: stopped.write_bytes(flipped),
        "newer version": lambda: np.savez(stopped, **arrays | {"metadata": newer}),
        "does not fit": lambda: np.savez(stopped, **dict(list(arrays.items())[:-1])),
    }.items():
        spoil()
        with pytest.raises(disco.InputError, match=f"{stopped.name}.*{message}.*delete it"):
            evaluate(tmp_path)
    stopped.unlink()
    assert evaluate(tmp_path) == uninterrupted


def test_overlapped_host_games_go_on_with_new_episodes(tmp_path, monkeypatch):
    calls = after_calls(monkeypatch, 31, terminate)
    options = {"env": "gymnasium/CartPole-v1", "config": {"agent": AGENT | {"overlap": True}}}
    found, stops = until_done(lambda: evaluate(tmp_path, seeds=1, **options))
    assert (stops, sum(calls), len(json.loads(found)[0]["curve_returns"])) == (1, ROLLOUTS, 20)


def test_a_validation_that_outlasts_each_start_still_ends(tmp_path, monkeypatch):
    def discover(name):
        changes = {"meta_steps": 1, "validation.envs": "catch/3x3", "validation.seeds": 1}
        changes["validation.steps"] = 16 * 20
        result = disco.discover(tiny.get_config(), tmp_path / name, overrides=changes, writers=())
        return [row | {"seconds": None} for row in result.records]

    expected = discover("alone")
    calls = after_calls(monkeypatch, 15, terminate)
    assert until_done(lambda: discover("stopped")) == (expected, 2)
    assert sum(calls) == 2 * 20
    assert not (tmp_path / "stopped" / "validation_lifetimes").exists()
