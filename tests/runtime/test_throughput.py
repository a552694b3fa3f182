"""Work spreads over cores and batches, and that changes no result beyond rounding."""

import os
import subprocess
import sys
import threading

import jax
import numpy as np
import pytest
from builders import agents_of
from jax.experimental import io_callback
from tiny import Reinforce

import disco
from disco._src.agents.batching import is_small
from disco._src.evaluation.comparison import Comparison, EvaluationJob
from disco._src.evaluation.lifetimes.training import Training
from disco._src.runtime.cpu import small_batch
from disco._src.runtime.threads import is_only_job, num_cores, side_by_side

AGENT = disco.AgentSettings().updated(
    {"network": {"torso": (4,)}, "num_envs": 2, "rollout_length": 4, "optimizer": "sgd"}
)
IN_MINIBATCHES = AGENT.updated({"epochs": 4, "minibatches": 2})
ONLY_ON_CPU = pytest.mark.skipif(jax.default_backend() != "cpu", reason="an accelerator is used")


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
    monkeypatch.setattr(
        "disco._src.evaluation.lifetimes.resuming._SECONDS_PER_CALL", 0
    )  # One point a call.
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


@pytest.mark.parametrize(
    ("lifetimes", "cores", "size"), [(8, 2, 1), (16, 2, 4), (18, 2, 1), (16, 8, 1), (64, 8, 4)]
)
def test_small_agents_are_batched_only_where_no_core_then_ends_later(lifetimes, cores, size):
    assert small_batch(lifetimes, cores) == size


@pytest.mark.parametrize(
    ("env", "changes", "expected"),
    [
        ("catch/5x5", {}, True),
        ("catch/5x5", {"network": {"torso": (128, 128)}}, False),
        ("catch/5x5", {"num_envs": 1024}, False),
        ("catch/5x5", {"network": {"image_encoder": "conv"}}, False),
        ("gymnasium/CartPole-v1", {}, False),
    ],
)
def test_which_agents_are_small(env, changes, expected):
    agent = disco.Agent(disco.make_env(env), Reinforce(), AGENT.updated(changes))
    assert is_small(agent) == expected


@ONLY_ON_CPU
def test_many_small_lifetimes_go_in_fours_and_score_as_they_do_alone(monkeypatch):
    monkeypatch.setattr("disco._src.evaluation.lifetimes.programs.num_cores", lambda: 1)
    params, reported = Reinforce().init_params(jax.random.key(0)), []
    env, scoring = disco.make_env("catch/3x3"), disco.ScoringSettings(episodes=9)
    evaluator = disco.Evaluator(env, Reinforce(), AGENT, scoring)
    together = evaluator.run(params, range(19), 8, reported.append)
    assert reported == [4, 4, 4, 4, 3]
    alone = [evaluator.run(params, [seed], 8)[0].score for seed in range(19)]
    assert len(set(alone)) > 3
    np.testing.assert_allclose([x.score for x in together], alone)

    job = EvaluationJob("rule", "catch/3x3", Reinforce(), params, env, AGENT, 8, scoring, {})
    shared = {("catch/3x3", evaluator.design): evaluator}
    arrived = list(Comparison([job], range(19), evaluators=shared).run(int))
    assert sorted(np.diff([0, *map(len, arrived)])) == [3, 4, 4, 4, 4]
    assert [x["score"] for x in arrived[-1]] == [x.score for x in together]


@pytest.mark.parametrize(
    "call",
    [
        lambda x: jax.pure_callback(np.sign, x, x),
        lambda x: io_callback(np.sign, x, x, ordered=True),
        lambda x: jax.debug.print("{}", x) or x,
    ],
)
def test_an_agent_that_calls_back_to_python_is_not_batched(call):
    class Calling(Reinforce):
        def targets(self, params, state, rollout, outputs):
            return call(rollout.reward), state

    assert not is_small(disco.Agent(disco.make_env("catch/3x3"), Calling(), AGENT))


def test_an_evolutions_pair_learns_alike_in_one_batch_and_in_turn():
    def change(at_once):
        population = {"size": 2, "lifetimes": 64, "agents_at_once": at_once}
        settings = {
            "estimator": "evolution",
            "evolution": {"rollouts": 4},
            "population": population,
        }
        envs, settings = {"": disco.make_env("catch/3x3")}, disco.DiscoverySettings(**settings)
        discovery = disco.Discovery(Reinforce(), envs, AGENT, settings, jax.devices()[:1])
        state, _ = discovery.step(discovery.init(jax.random.key(0)))
        [members], [cohort] = agents_of(discovery, state), discovery._cohorts
        pair = members["agent"], members["estimator"].agent
        return cohort.estimator._batches_pair, [x.learner.params.vector for x in pair]

    (is_batched, together), (also_batched, in_turn) = change(None), change(1)
    assert (is_batched, also_batched) == (True, jax.default_backend() != "cpu")
    assert np.abs(together[0] - together[1]).max() > 1e-6
    np.testing.assert_allclose(together, in_turn, atol=1e-7, rtol=1e-6)


@pytest.mark.parametrize("threads", [1, 2])
def test_only_a_runs_one_job_may_take_every_core(threads):
    def asked(jobs, job=lambda report: is_only_job()):
        return [answer for _, answer in side_by_side([job] * jobs, threads, print)]

    assert (asked(1), asked(2)) == ([True], [False, False])
    assert asked(2, lambda report: asked(1)) == [[False], [False]]
    assert is_only_job()


@pytest.fixture
def threaded(monkeypatch):
    """For each call of a training program, whether it was the one that threads its kernels."""
    monkeypatch.setattr("disco._src.evaluation.lifetimes.training.LARGE", 2)
    monkeypatch.setattr("disco._src.runtime.cpu.is_brief", lambda steps: False)
    decide, answers = Training._gains_from_threads, []

    def spy(*arguments):
        answers.append(decide(*arguments))
        return answers[-1]

    monkeypatch.setattr(Training, "_gains_from_threads", spy)
    return answers


@ONLY_ON_CPU
def test_the_last_seed_of_a_resumed_comparison_runs_the_program_that_it_would_have(threaded):
    rule, agent, evaluators = Reinforce(), IN_MINIBATCHES, {}
    given = rule.init_params(jax.random.key(0)), disco.make_env("catch/3x3"), agent, 8
    job = EvaluationJob("rule", "catch/3x3", rule, *given, disco.ScoringSettings(episodes=9), {})

    def run(seeds, earlier=()):
        return list(Comparison([job], seeds, evaluators=evaluators).run(int, earlier))[-1]

    lone = run([0])
    run([0, 1], lone)
    assert threaded == [True, False]


@ONLY_ON_CPU
def test_a_profile_and_a_rounds_last_trial_run_the_program_that_the_others_do(threaded, tmp_path):
    config = {"agent": IN_MINIBATCHES.model_dump(), "episodes": 9}
    given, small = ("actor_critic", "catch/3x3"), {"steps": 8, "config": config, "writers": ()}
    disco.evaluate(*given, seeds=2, workdir=tmp_path, profile=True, **small)
    assert threaded == [False] * 3
    disco.tune(*given, trials=1, seeds=1, test_seeds=0, **small)
    assert threaded == [False] * 4


@ONLY_ON_CPU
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
        "from disco._src.runs.process import prepare_process; prepare_process();"
        "import jax; print(jax.device_count())"
    )
    inherited = {k: x for k, x in os.environ.items() if k != "JAX_NUM_CPU_DEVICES"}
    found = subprocess.check_output([sys.executable, "-c", code], env=inherited | variables)
    assert int(found) == (expected or num_cores())
