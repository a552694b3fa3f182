"""Work spreads over cores and batches, and that changes no result beyond rounding."""

import os
import subprocess
import sys
import threading

import hypothesis
import jax
import numpy as np
import pytest
from hypothesis import strategies as st
from tiny import Reinforce

import disco
from disco._src.meta.placement import place
from disco._src.runtime.threads import num_cores, side_by_side

AGENT = disco.AgentSettings().updated(
    {"network": {"torso": (4,)}, "num_envs": 2, "rollout_length": 4, "optimizer": "sgd"}
)


def test_unequal_cohorts_fill_their_batches():
    assert [x.at_once for x in place([42, 43, 43], [16] * 3, 1)] == [14, 15, 15]


def test_a_pod_computes_no_padding_and_no_device_has_two_environments():
    placements = place([2] * 57, [114] * 57, 128)
    assert [x.computed for x in placements] == [2] * 57
    assert len({(x.first_device + i) % 128 for x in placements for i in (0, 1)}) == 114


def test_odd_cohorts_take_turns_at_the_core_with_more_agents():
    assert [x.first_device for x in place([3, 3], [1, 1], 2)] == [0, 1]


@hypothesis.given(st.lists(st.integers(1, 99), min_size=1), st.integers(1, 99), st.integers(1, 9))
def test_every_agent_has_a_slot_and_padding_is_less_than_one_batch(sizes, limit, devices):
    for size, x in zip(sizes, place(sizes, [limit] * len(sizes), devices), strict=True):
        assert x.at_once <= limit
        assert x.per_device % x.at_once == 0
        assert size <= x.computed < size + x.at_once
        assert x.computed <= x.per_device * devices


def test_a_failing_job_stops_the_one_beside_it():
    started = threading.Event()

    def endless(report):
        started.set()
        while True:
            report(1)

    def failing(report):
        started.wait()
        raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        list(side_by_side([endless, failing], 2, lambda amount: None))


@pytest.mark.slow
def test_a_population_scores_alike_in_one_batch_and_one_by_one(monkeypatch):
    monkeypatch.setattr("disco._src.evaluation.resuming._SECONDS_PER_CALL", 0)  # One point a call.
    env, scoring = disco.make_env("generated/validation/bandit"), disco.ScoringSettings(episodes=9)
    params = Reinforce().init_params(jax.random.key(0))
    rates = [{"agent.learning_rate": rate} for rate in (3.0, 0.0, 3.0)]
    members = list(zip([params, params, jax.tree.map(np.negative, params)], rates, strict=True))
    looped, batched = (
        disco.Evaluator(env, Reinforce(), AGENT, scoring, agents_at_once=n) for n in (1, 99)
    )
    alone = [[looped.run(x, [s], 160, hyperparameters=y)[0] for s in (3, 4)] for x, y in members]
    reported = []
    together = batched.run_population(members, [3, 4], 160, reported.append)
    expected, found = ([[x.task_scores for x in row] for row in rows] for rows in (alone, together))
    assert len({str(row) for row in expected}) == 3
    np.testing.assert_allclose(found, expected, atol=1e-4)
    assert reported == [3 * 2 * 2] * 20  # Members, tasks and seeds take each update together.


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="an accelerator is used instead")
@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({}, None),
        ({"JAX_NUM_CPU_DEVICES": "3"}, 3),
        ({"XLA_FLAGS": "--xla_force_host_platform_device_count=5"}, 5),
    ],
)
def test_a_run_has_a_device_for_each_core_unless_the_user_chose(variables, expected):
    code = (
        "from disco._src.runs.directory import prepare_process; prepare_process();"
        "import jax; print(jax.device_count())"
    )
    inherited = {k: x for k, x in os.environ.items() if k != "JAX_NUM_CPU_DEVICES"}
    found = subprocess.check_output([sys.executable, "-c", code], env=inherited | variables)
    assert int(found) == (expected or num_cores())
