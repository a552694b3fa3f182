"""`analyze` finds what a hand-built rule is known to do."""

import base64
import json
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from builders import spell

from disco import Head, Rule
from disco._src.analysis import probes
from disco._src.analysis.terms import explain
from disco._src.maths import categorical
from disco._src.rules.optional import Advantages
from experiments import analyze, report

KNOWN = {"policy_gradient": 0.7, "q_values": 0.2, "entropy": 0.05, "target_pull": 1.5}


class HandBuilt(Rule):
    """An advantage is the reward two steps on. q and y learn the reward, and z learns nothing."""

    target_decay = 0.9

    def heads(self, num_actions):
        return {"q": Head(per_action=True), "y": Head(), "z": Head((3,))}

    def targets(self, params, state, rollout, outputs):
        later = jnp.concatenate([rollout.reward[2:], jnp.zeros_like(rollout.reward[:2])])
        return (Advantages(later, outputs.online["q"][:-1]), outputs.target["logits"][:-1]), state

    def advantages(self, targets):
        return targets[0]

    def loss(self, params, targets, rollout, heads):
        (advantage, q), slow_logits = targets
        logits = heads["logits"]
        return (
            -KNOWN["policy_gradient"] * advantage * categorical.log_prob(logits, rollout.action)
            - KNOWN["q_values"] * jnp.sum(jax.nn.softmax(logits) * q, axis=-1)
            - KNOWN["entropy"] * categorical.entropy(logits)
            + KNOWN["target_pull"] * categorical.kl(slow_logits, logits)
            + (heads["q"] - rollout.reward) ** 2
            + (heads["y"] - rollout.reward) ** 2
        )


def flags(directory, *more):
    sizes = ["--steps=8000", "--config.snapshots=2", "--config.probe_length=32"]
    sizes += ["--config.agent.rollout_length=8", "--config.agent.network.torso=16"]
    return [
        f"--rule={__file__}:HandBuilt",
        "--env=catch/3x3",
        f"--workdir={directory}",
        *sizes,
        *more,
    ]


@pytest.fixture(scope="module")
def analysed(tmp_path_factory):
    directory = tmp_path_factory.mktemp("analysis")
    assert analyze.main(flags(directory)) == 0
    return directory


def snapshots(directory):
    return json.loads((directory / "analysis.json").read_text())["analyses"][-1]["snapshots"]


def test_it_recovers_a_rules_coefficients_its_horizon_and_its_predictions(analysed):
    assert [snapshot["steps"] for snapshot in snapshots(analysed)] == [3968, 8000]
    early = snapshots(analysed)[0]
    assert early["terms"]["coefficients"] == pytest.approx(KNOWN, rel=2e-3)
    assert early["terms"]["explained"] == pytest.approx(1, abs=1e-6)

    sensitivity = early["sensitivity"]["logits"]
    moved = {name: np.array(x) > 1e-5 for name, x in sensitivity.items()}  # Beyond rounding.
    reads = {name: np.flatnonzero(x).tolist() for name, x in moved.items() if any(x)}
    assert reads == {"reward": [2], "q": [0], "target logits": [0]}
    assert early["probes"]["q"]["reward 1"] > 0.4 + early["probes"]["q at birth"]["reward 1"]


def test_a_second_call_shows_what_is_there_and_other_settings_are_refused(analysed, capsys):
    before = (analysed / "analysis.json").read_bytes()
    assert analyze.main(flags(analysed)) == 0
    assert "0.700" in capsys.readouterr().out
    assert analyze.main(flags(analysed, "--config.seed=1")) == 2
    assert "seed (0 there, 1 here)" in capsys.readouterr().err
    assert analyze.main(flags(analysed, "--steps=64")) == 2
    assert "2 snapshots need --steps=128 or more" in capsys.readouterr().err
    assert (analysed / "analysis.json").read_bytes() == before


def test_the_report_shows_it_and_a_rules_name_cannot_choose_where_a_figure_goes(analysed, tmp_path):
    page, figures = tmp_path / "page.html", tmp_path / "figures"
    assert report.main([str(analysed), f"--output={page}", f"--export={figures}"]) == 0
    assert "HandBuilt on catch/3x3" in page.read_text()
    assert "<td>1.500</td>" in page.read_text()
    svg = base64.b64decode(re.search(r"svg\+xml;base64,([\w+/=]+)", page.read_text())[1])
    assert b"<!-- 0.001 -->" in svg  # A tick of the log scale, as a number and not as markup.
    assert [path.parent for path in tmp_path.rglob("*.pdf")] == [figures]


@pytest.mark.slow
def test_ppos_first_step_is_a_policy_gradient_with_an_entropy_bonus(tmp_path):
    assert analyze.main(flags(tmp_path, "--rule=ppo", "--steps=256")) == 0
    expected = {"policy_gradient": 1.0, "entropy": 0.01}
    assert snapshots(tmp_path)[-1]["terms"]["coefficients"] == pytest.approx(expected, rel=0.01)


@pytest.mark.slow
def test_a_return_is_given_for_episodes_that_outlast_the_probes(tmp_path):
    # Nothing but luck reaches MountainCar's goal so soon, so each episode pays -1 for 200 steps.
    more = ["--env=gymnax/MountainCar-v0", "--steps=1024", "--config.agent.num_envs=2"]
    assert analyze.main(flags(tmp_path, *more)) == 0
    assert [snapshot["mean_return"] for snapshot in snapshots(tmp_path)] == [-200, -200]


def test_the_share_explained_leaves_out_fillers_and_what_no_term_holds():
    update = np.array([[[3.0, 4.0]], [[99.0, 99.0]]])
    found = explain(
        update, {"term": np.array([[[2.0, 0.0]], [[1.0, 1.0]]])}, np.array([[True], [False]])
    )
    assert (found.coefficients["term"], found.explained) == pytest.approx((1.5, 9 / 25))
    assert explain(0 * update, {"term": update}, np.ones((2, 1), bool)).explained is None


def test_a_future_stops_at_a_termination_and_is_unknown_past_a_truncation():
    rollout = spell("..T.C_.", reward=[1, 2, 4, 8, 16, 0, 32])
    futures = probes.futures(rollout, np.arange(7.0)[:, None])
    unknown = np.nan
    np.testing.assert_array_equal(futures["reward 1"][:, 0], [1, 2, 4, 8, 16, unknown, 32])
    np.testing.assert_array_equal(futures["reward 5"][:, 0], [7, 6, 4, *[unknown] * 4])
    np.testing.assert_array_equal(futures["entropy 1"][:, 0], [1, 2, unknown, 4, *[unknown] * 3])


def test_a_probe_scores_the_share_of_variance_that_is_there_and_no_more():
    signal, noise, *_ = many = np.random.default_rng(0).normal(size=(200, 100, 40))
    assert probes.probe(signal, signal + noise) == pytest.approx(0.5, abs=0.04)
    assert probes.probe(np.moveaxis(many[2:], 0, -1), noise) < 0
    assert probes.probe(signal, np.ones_like(signal)) is None
