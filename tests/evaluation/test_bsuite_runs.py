"""`evaluate` on bsuite's settings: their budgets, their shared programs, and resuming."""

import itertools
import json
import os
import signal

import bsuite_peer
import numpy as np
import pytest

import disco
from disco.__main__ import main
from disco._src.evaluation import comparison
from disco._src.evaluation.evaluate import EvaluationRun
from disco._src.evaluation.lifetimes import training
from disco._src.evaluation.results import read_results

# A rollout holds 1,024 of the bandit's episodes, so it skips points of the curve.
AGENT = {"network": {"torso": ()}, "learning_rate": 0.3, "num_envs": 32, "rollout_length": 32}
BANDITS = ["bsuite/bandit/0", "bsuite/bandit_scale/8", "bsuite/bandit_scale/16"]


@pytest.fixture(scope="module", autouse=True)
def shared_programs():
    """Each test would otherwise trace them again."""
    evaluators, init = {}, comparison.Comparison.__init__
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            comparison.Comparison,
            "__init__",
            lambda *x, **options: init(*x, **options | {"evaluators": evaluators}),
        )
        yield


def evaluate(envs, directory=None, **options):
    config = {"agent": AGENT, "traces": {"ages": (0.5,), "num_groups": 1}}
    return disco.evaluate(
        "actor_critic", envs, workdir=directory, config=config, writers=(), **options
    )


def comparable(records):
    return json.dumps([record | {"seconds": None} for record in records], sort_keys=True)


def test_each_setting_has_its_own_task_and_luck_whatever_shares_its_program():
    plain, same, scaled = records = evaluate(BANDITS).records
    for record in records:
        assert (record["episode_budget"], record["steps"]) == (10_000, 10_240)
        assert record["curve_steps"] == [1024 * x for x in range(1, 11)]
        assert record["curve_episodes"] == [1024] * 10
        assert record["curve_returns"][0] == pytest.approx(0.5, abs=0.05)  # Not scaled by 1,000.
        first_thousand = record["episode_log"]["total_return"][35]
        assert first_thousand == pytest.approx(1000 * record["curve_returns"][0], abs=12)
        assert 0.8 < record["score"] <= 1
    # These two are one task.
    assert plain["env_identity"] == same["env_identity"] != scaled["env_identity"]
    assert plain["episode_log"] != same["episode_log"]
    assert comparable(evaluate(BANDITS[2]).records) == comparable([scaled])


def test_all_408_settings_take_67_programs_and_the_progress_adds_up():
    run = EvaluationRun("actor_critic", "bsuite/all")
    batches = run.comparison.batches()
    lives = [life for batch in batches for life in batch.lives]
    assert (len(lives), len({id(life.runs.programs) for life in lives})) == (408, 67)
    ends = (life.runs.updates(life.runs.schedule.lifetime) for life in lives)
    assert sum(ends) == run.comparison.updates_left()


def test_stops_change_no_result_or_trace_and_a_saved_agent_plays(tmp_path, monkeypatch, capsys):
    def start(name):
        kept = dict.fromkeys(("save_traces", "save_agents"), tmp_path / name / "kept")
        return comparable(evaluate(BANDITS[:2], tmp_path / name, **kept).records)

    def shards(name):
        return sorted(x.name for x in (tmp_path / name).rglob("*.traces.npz"))

    expected = start("alone")
    calls, advance = itertools.count(1), training.Training.advance

    def stopping(*arguments):
        if next(calls) % 13 == 0:
            os.kill(os.getpid(), signal.SIGTERM)
        return advance(*arguments)

    monkeypatch.setattr(training.Training, "advance", stopping)
    for stops in range(10):  # noqa: B007
        try:
            found = start("stopped")
            break
        except KeyboardInterrupt:
            assert list((tmp_path / "stopped" / "lifetimes").iterdir())
    assert found == expected and stops >= 2
    assert shards("stopped") == shards("alone")
    assert {int(x[4:14]) for x in shards("alone")} == {5120, 10_240}
    assert (tmp_path / "stopped" / "bsuite.png").is_file()

    monkeypatch.setattr(training.Training, "advance", lambda *_: pytest.fail("all are done"))
    assert start("stopped") == expected
    # One setting of each of two experiments, whose score is twice the mean return less 1.
    means = [x["episode_log"]["total_return"][-1] / 10_000 for x in json.loads(expected)]
    for_a_sweep = EvaluationRun("actor_critic", BANDITS[:2]).scores(tmp_path / "alone")
    assert for_a_sweep == {"bsuite total": pytest.approx(sum(means) - 1)}
    agent = next((tmp_path / "alone" / "kept").glob("*.npz"))
    assert main(["play", str(agent)]) == 0
    assert "score on bsuite/bandit" in capsys.readouterr().out


def test_runs_that_wait_for_a_slow_write_survive_a_stop(tmp_path, monkeypatch):
    expected = comparable(evaluate(BANDITS).records)
    monkeypatch.setattr(comparison, "_MANY_RECORDS", 1)
    monkeypatch.setattr(comparison, "_WRITING_SHARE", 1e-9)
    starts, advance = [], training.Training.advance

    def stopping(self, weights, specs, states, span, *more):
        starts.extend([span] * (span.start == 0))
        if len(starts) == 3 and span.start == 0:
            os.kill(os.getpid(), signal.SIGTERM)
        return advance(self, weights, specs, states, span, *more)

    monkeypatch.setattr(training.Training, "advance", stopping)
    monkeypatch.setattr("disco._src.evaluation.lifetimes.programs.num_cores", lambda: 1)
    with pytest.raises(KeyboardInterrupt):
        evaluate(BANDITS, tmp_path)
    assert len(read_results(tmp_path)) == 1  # The second has ended, and is only in its checkpoint.
    assert comparable(evaluate(BANDITS, tmp_path).records) == expected
    assert len(starts) == 3 == len(read_results(tmp_path))
    assert not (tmp_path / "lifetimes").exists()


def test_settings_of_unequal_lengths_train_in_one_batch_as_on_an_accelerator(monkeypatch):
    names = [f"bsuite/memory_len/{x}" for x in (0, 4, 2)]
    monkeypatch.setattr("disco._src.evaluation.lifetimes.programs.alone_on_cpu", lambda: False)
    monkeypatch.setattr("disco._src.runtime.cpu.batch_size", lambda count: count)
    [batch] = EvaluationRun("actor_critic", names, config={"agent": AGENT}).comparison.batches()
    assert batch.size == 3
    records = evaluate(names).records
    # Episodes of 2, 6 and 4 steps, rounded up to rollouts of 1,024.
    assert [x["steps"] for x in records] == [20_480, 60_416, 40_960]
    # Without memory, only the bit that is still in view can be recalled.
    assert [round(x["episode_log"]["total_return"][-1] / 10_000) for x in records] == [1, 0, 0]


def test_the_command_learns_mnist_from_a_folder_beside_another_environment(tmp_path, capsys):
    folder = bsuite_peer.write_mnist(tmp_path)
    (suite := tmp_path / "mine.toml").write_text('seeds = 1\nsteps = 256\ntest = ["catch/3x3"]')
    envs = [f"--env=bsuite/mnist/0:mnist={folder}", f"--env={suite}"]
    flags = ["--rule=actor_critic", "--config.agent.network.torso=()", f"--workdir={tmp_path}/run"]
    assert main(["evaluate", *envs, *flags]) == 0
    printed = capsys.readouterr().out
    assert "catch/3x3" in printed and "on 1 of bsuite's 468 settings" in printed
    [log] = [x["episode_log"] for x in read_results(tmp_path / "run") if "bsuite_id" in x]
    assert np.diff(log["total_return"])[-1] / 1000 > -0.5  # Guessing gives -0.8.


def test_a_budget_in_steps_and_a_group_that_cuts_every_episode_are_refused():
    with pytest.raises(disco.InputError, match="budget of 10,000 episodes, so it takes no steps"):
        EvaluationRun("ppo", "bsuite/catch/0", steps=100)
    with pytest.raises(disco.InputError, match="last up to 1,000 steps; raise agent"):
        EvaluationRun("grpo", "bsuite/mountain_car/0")
