"""One list of runs, whatever their programs, goes through one pool."""

import concurrent.futures

import jax
import pytest
import tiny

import disco
from disco._src.evaluation.lifetimes.executor import execute
from disco._src.evaluation.lifetimes.runs import Runs
from disco._src.evaluation.lifetimes.training import Algorithm

AGENT = disco.AgentSettings().updated(
    {"network": {"torso": ()}, "num_envs": 2, "rollout_length": 4}
)
RULE = tiny.Reinforce()


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="an accelerator has no threads")
def test_mixed_runs_share_one_pool_and_score_as_each_does_alone(monkeypatch):
    monkeypatch.setattr("disco._src.evaluation.lifetimes.programs.num_cores", lambda: 3)
    params = RULE.init_params(jax.random.key(0))
    scoring = disco.ScoringSettings(episodes=50)
    catch, bandit = (
        disco.Evaluator(disco.make_env(name), RULE, AGENT, scoring)
        for name in ("catch/3x3", "generated/validation/bandit")
    )
    rates = [Algorithm(params, {"agent.learning_rate": rate}) for rate in (0.0, 0.3)]
    work = [
        Runs(bandit, rates, [3, 1], 80),
        Runs(catch, rates, [2], 40),
        Runs(bandit, rates, [0], 0),
    ]
    alone = [
        [
            [x.run(p, [seed], steps, hyperparameters=h)[0].task_scores for seed in seeds]
            for p, h in rates
        ]
        for x, _, seeds, steps, *_ in work
    ]
    assert alone[0][0] != alone[0][1] and alone[0][1][0] != alone[0][1][1]

    pools, updates = [], []

    class Counted(concurrent.futures.ThreadPoolExecutor):
        def __init__(self, threads):
            super().__init__(threads)
            pools.append(threads)

    monkeypatch.setattr(concurrent.futures, "ThreadPoolExecutor", Counted)
    found = dict(execute(work, updates.append))
    assert pools == [1, 3]  # The first only compiles.
    assert [[[x.task_scores for x in row] for row in found[i]] for i in range(3)] == alone
    assert sum(updates) == 2 * 2 * bandit.num_tasks * 10 + 2 * 5


def test_no_runs_give_no_results():
    assert not list(execute([], pytest.fail))
