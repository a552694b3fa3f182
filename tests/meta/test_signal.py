"""Signal, noise and conflict: as they are logged, and as the report shows them."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import disco
from disco._src.meta.signal import Halves, signal_metrics
from disco._src.report import inside
from disco._src.runs.metrics_log import product_key
from experiments import report

TRUE = np.array([[1.0, 0, 0], [-0.6, 0.8, 0], [1.0, 0, 0]])  # Each environment's gradient.


def simulated(rng, sizes, deviation, steps, true=TRUE):
    """The rows that agents would log whose gradients are `true` plus noise."""
    rows = []
    for step in range(1, steps + 1):
        agents = [x + deviation * rng.normal(size=(n, 3)) for x, n in zip(true, sizes, strict=True)]
        parts = [own[first::2] for own in agents for first in (0, 1)]
        sums = np.array([part.sum(axis=0) for part in parts])
        found = Halves(sums @ sums.T, np.array([len(part) for part in parts]))
        rows.append({"step": step, **signal_metrics(list("abc"), found, step)})
    return rows


def test_noise_biases_neither_the_signal_nor_the_cosines():
    sizes = np.array([3, 4, 2])
    rows = simulated(np.random.default_rng(0), sizes, 1.0, 4000)
    mean = {key: np.mean([row[key] for row in rows]) for key in rows[0]}
    assert mean["gradient_signal"] == pytest.approx(np.sum((sizes @ TRUE / 9) ** 2), abs=0.02)
    assert mean["gradient_noise"] == pytest.approx(3 / 9, abs=0.02)
    assert mean["gradient_noise/c"] == pytest.approx(3 / 2, abs=0.08)
    pairs = inside.pairs_of(rows)
    assert [float(x.cosine.value) for x in pairs] == pytest.approx([-0.6, 1, -0.6], abs=0.05)
    assert [x.is_conflict for x in pairs] == [True, False, True]


def test_an_environment_with_one_agent_or_none_has_no_signal_of_its_own():
    rows = simulated(np.random.default_rng(0), [1, 0, 1], 0.5, 2000)
    assert {row["gradient_signal/a"] for row in rows} == {None}
    assert {row[product_key("a", "b")] for row in rows} == {None}
    assert np.mean([row["gradient_signal"] for row in rows]) == pytest.approx(1, abs=0.06)
    assert [x.cosine for x in inside.pairs_of(rows)] == [None] * 3


def test_unrelated_environments_seldom_conflict_and_intervals_hold_the_truth():
    rng = np.random.default_rng(0)
    runs = [inside.pairs_of(simulated(rng, [4, 4, 4], 1.0, 40, np.eye(3))) for _ in range(100)]
    assert np.mean([any(x.is_conflict for x in pairs) for pairs in runs]) <= 0.07
    cosines = [x.cosine for x in itertools.chain(*runs) if x.cosine]
    assert len(cosines) > 250
    assert np.mean([x.low <= 0 <= x.high for x in cosines]) > 0.9


def test_many_environments_log_their_pairs_only_every_few_steps():
    envs, found = list(map(str, range(57))), Halves(np.ones((114, 114)), np.ones(114))
    logged = [product_key("0", "56") in signal_metrics(envs, found, x) for x in range(1, 101)]
    assert sum(logged) == 4  # There are 1,596 pairs.


class Arms(disco.Environment):
    """Only the `good` arm pays, and noisily."""

    num_actions = 2

    def __init__(self, good):
        self.good = good

    def reset(self, task, key):
        return 0, jax.random.normal(key, (2,))

    def step(self, task, state, action, key):
        reward = (action == self.good) + 0.5 * jax.random.normal(key)
        return disco.Step(state, jnp.zeros(2), reward, True)


class Push(disco.Rule):
    """Moves every agent toward the second arm, by its first weight. The others add only noise."""

    def heads(self, num_actions):
        return {}

    def init_params(self, key):
        return {"push": jnp.zeros(3)}

    def targets(self, params, state, rollout, outputs):
        push = params["push"]
        return push[0] + 4 * rollout.observation[:-1] @ push[1:], state

    def loss(self, params, targets, rollout, heads):
        return -targets * (heads["logits"][..., 1] - heads["logits"][..., 0])


_ESTIMATORS = {
    "meta_gradient": {"rollouts": 1, "validation_length": 2, "critic": {"torso": ()}},
    "evolution": {"deviation": 0.1},
}


@pytest.mark.slow
@pytest.mark.parametrize("estimator", _ESTIMATORS)
@pytest.mark.parametrize("other_arm", [0, 1], ids=["opposite", "copies"])
def test_the_report_shows_a_conflict_only_where_there_is_one(tmp_path, estimator, other_arm):
    config = {
        "meta_steps": 150,
        "envs": {"one": Arms(1), "<other>": Arms(other_arm)},
        "rule": Push(),
        "agent": {
            "network": {"torso": ()},
            "optimizer": "sgd",
            "learning_rate": 0.3,
            "rollout_length": 2,
            "num_envs": 4,
        },
        "population": {"size": 24, "lifetimes": 32},
        "estimator": estimator,
        estimator: _ESTIMATORS[estimator],
        "validation": {"envs": ()},
    }
    result = disco.discover(config, tmp_path / "run", writers=())
    [pair] = inside.pairs_of(result.records)
    assert pair.cosine.value == pytest.approx(2 * other_arm - 1, abs=0.25)
    assert np.mean([row.get("gradient_noise", 0) for row in result.records]) > 0.01

    assert report.main([str(tmp_path / "run"), f"--output={tmp_path / 'page.html'}"]) == 0
    page = (tmp_path / "page.html").read_text()
    conflict = "In run, one and &lt;other&gt; pull the rule opposite ways."
    shown = conflict in page, "No two environments clearly conflict." in page
    assert shown == (not other_arm, bool(other_arm))
    for title in ("Returns in discovery", "Meta-gradient norms", "Signal and noise"):
        assert f'<img alt="{title}"' in page
