"""On an accelerator's path, all lifetimes that share a program train in one batch."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import hypothesis
import hypothesis.strategies as st
import jax
import numpy as np
import pytest
import tiny

import disco
from disco._src.evaluation.evaluate import EvaluationRun
from disco._src.evaluation.lifetimes import batches, resuming, training
from disco._src.runs.rule_file import StoredRule
from disco._src.search.tuning.search import Search, TrialRun
from disco._src.search.tuning.space import Choices

AGENT = disco.AgentSettings.from_dict(tiny.get_config()["agent"])
SMALL = {"steps": 160, "config": {"episodes": 20}, "writers": ()}


def rule_with(weight, rate=0.1):
    params = {"weight": np.float32(weight), "offset": np.float32(0)}
    return StoredRule(tiny.RULE, tiny.Reinforce(), params, AGENT.updated({"learning_rate": rate}))


RULES = {"good": rule_with(1), "bad": rule_with(-1), "idle": rule_with(1, rate=0.0)}


def use_accelerator(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")


@pytest.fixture
def calls(monkeypatch):
    """The agents, whether they share weights, and the rollouts, of each span of training."""
    found, advance = [], training.Training.advance

    def counted(self, weights, specs, states, span, *rest):
        found.append((len(specs.init_key), specs.rule_params is None, span.start, span.stop))
        return advance(self, weights, specs, states, span, *rest)

    monkeypatch.setattr(training.Training, "advance", counted)
    monkeypatch.setattr(resuming, "_SECONDS_PER_CALL", 0)
    return found


def births(calls):
    return [(size, shares) for size, shares, start, _ in calls if start == 0]


def curves(result):
    return np.array([[x["score"], *x["curve_returns"]] for x in result.records])


@pytest.fixture(scope="module")
def one_by_one():
    return curves(disco.evaluate(RULES, "catch/3x3", seeds=3, **SMALL))


def test_rule_files_of_one_design_are_one_batch(monkeypatch, one_by_one, calls):
    use_accelerator(monkeypatch)
    found = curves(disco.evaluate(RULES, "catch/3x3", seeds=3, **SMALL))
    assert births(calls) == [(9, False)]
    assert len(np.unique(one_by_one, axis=0)) == 9
    np.testing.assert_allclose(found, one_by_one, atol=1e-5)


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="it goes on one by one")
def test_a_stopped_batch_goes_on_in_any_other(monkeypatch, tmp_path, one_by_one, calls):
    advance = training.Training.advance

    def stopping(self, weights, specs, states, span, *rest):
        if span.start == 3:
            os.kill(os.getpid(), signal.SIGTERM)
        return advance(self, weights, specs, states, span, *rest)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        use_accelerator(patch)
        patch.setattr(training.Training, "advance", stopping)
        disco.evaluate({"good": RULES["good"]}, "catch/3x3", seeds=2, workdir=tmp_path, **SMALL)
    assert births(calls) == [(2, True)]
    calls.clear()
    found = curves(disco.evaluate(RULES, "catch/3x3", seeds=3, workdir=tmp_path, **SMALL))
    assert sum(stop - start for *_, start, stop in calls) == 9 * 10 - 2 * 4
    np.testing.assert_allclose(found, one_by_one, atol=1e-5)
    assert not (tmp_path / "lifetimes").exists()


def test_a_tuning_keeps_its_rounds_on_another_machine(monkeypatch, tmp_path, calls):
    def tune(trials):
        budget = {"trials": trials, "test_seeds": 0, "workdir": tmp_path}
        return disco.tune({"good": RULES["good"]}, "catch/3x3", **budget, **SMALL).searches[0]

    with monkeypatch.context() as patch:
        patch.setattr("disco._src.search.tuning.plan._ACCELERATOR_ROUND", 4)
        tune(1)
    use_accelerator(monkeypatch)
    calls.clear()
    assert tune(11).trials_at_once == 4
    assert births(calls) == [(6, True), (8, True), (6, True)]


def test_a_batch_leaves_room_for_its_scoring(monkeypatch):
    use_accelerator(monkeypatch)
    monkeypatch.setattr("disco._src.evaluation.lifetimes.programs.device_memory", lambda _: 2**30)

    def size(episodes):
        scoring = disco.ScoringSettings(episodes=episodes)
        env = disco.make_env("catch/10x10")
        return disco.Evaluator(env, tiny.Reinforce(), AGENT, scoring).laid_out(1000)[1]

    assert size(10) == 1000
    assert 1 < size(10_000) < 2**30 / (10_000 * 100 * 4)  # Their observations alone would fill it.


@hypothesis.given(st.integers(1, 40), st.integers(1, 12))
@hypothesis.settings(max_examples=10)
def test_no_setting_is_trained_twice(at_once, budget):
    about = {"rule": "a", "envs": ["b"], "seeds": [0], "objective": "score", "fixed": {}}
    space = {"x": Choices((1, 2, 3))}
    search = Search(**about, space=space, trials_at_once=at_once, max_trials=budget)
    trained = []
    while waiting := search.waiting({"x": 1}):
        for trial in waiting.values():
            trained.append(x := trial.values["x"])
            run = TrialRun(env="b", seed=0, score=x, area=x, normalized=False, seconds=1)
            trial.runs.append(run)
    assert len(trained) == len(set(trained))
    assert [x.runs[0].score for x in search.trials] == [x.values["x"] for x in search.trials]
    assert len(search.counted) == budget


@pytest.mark.slow
def test_on_eight_devices():
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "8", "JAX_PLATFORMS": "cpu"}
    environment["PYTHONPATH"] = os.pathsep.join(sys.path)
    probe = Path(__file__).with_name("batch_probe.py")
    done = subprocess.run([sys.executable, probe], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    found = json.loads(done.stdout)

    assert found["tuning"] == found["planned"] == [[64, list(range(8))]]
    assert found["distinct_trials"] == 32
    # Three lifetimes of each design leave no device with only a repeat, and train side by side.
    assert sorted(found["designs"]) == [[3, [0, 1, 2]], [3, [3, 4, 5]]]
    np.testing.assert_allclose(found["scores"], found["scores_one_by_one"], atol=1e-5)
    for total, (size, width) in enumerate(found["layouts"], 1):
        on_each = -(-total // 8)
        assert size == on_each * width and total <= size < total + on_each


def test_each_wave_of_environments_has_all_its_seeds_before_the_next_begins(monkeypatch):
    monkeypatch.setattr(batches, "_WAVE", 2)
    run = EvaluationRun(rule_with(1), [f"catch/{rows}x3" for rows in range(2, 7)], 160, 3)
    envs = [job.env for job in run.jobs]
    order = [
        (envs.index(batch.programs.env), life.seed)
        for batch in run.comparison.batches()
        for life in batch.lives
    ]
    waves = (0, 1), (2, 3), (4,)
    assert order == [(env, seed) for wave in waves for seed in range(3) for env in wave]
