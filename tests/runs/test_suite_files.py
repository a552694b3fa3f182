"""Suite files decide budgets and scales in every command, and their test split stays unseen."""

import itertools
import math
from pathlib import Path

import numpy as np
import pytest
import tiny

import disco
from disco._src.envs.names import same_environment
from disco._src.evaluation.summary import scores as summary
from disco._src.evaluation.summary.statistics import area_under_curve, mean_curve
from disco._src.meta.run.config import load_discovery_config
from disco._src.runs.objects import as_env, named_envs
from disco._src.runs.suite_file import read_suite

pytestmark = pytest.mark.usefixtures("shared_runs")
SUITE = """
steps = 64
seeds = 3
episodes = 10
train = ["catch/3x3"]
agent.network.torso = []
agent.num_envs = 4
agent.rollout_length = 4

[[validation]]
env = "catch/4x3"
steps = 32
random = -3
reference = 7

[[test]]
env = "catch/5x3"
random = -1
reference = 3
tags = "small"

[[test]]
env = "gymnax/DeepSea-bsuite:size=3"
steps = 128
"""


@pytest.fixture(autouse=True)
def suite(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("mine.toml").write_text(SUITE)


@pytest.mark.parametrize(
    ("name", "envs"),
    [
        ("mine.toml", ["catch/5x3", "gymnax/DeepSea-bsuite:size=3"]),
        (Path("mine.toml"), ["catch/5x3", "gymnax/DeepSea-bsuite:size=3"]),
        ("mine.toml/train", ["catch/3x3"]),
        (" ./mine.toml:validation", ["catch/4x3"]),
        ("mine.toml/test/small", ["catch/5x3"]),
    ],
)
def test_the_names_of_a_suites_parts(name, envs):
    assert list(named_envs(name)) == envs


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_from_windows_says_the_same(encoding):
    Path("other.TOML").write_text(SUITE, encoding=encoding, newline="\r\n")
    assert read_suite("other.TOML").splits == read_suite("mine.toml").splits


def test_code_is_found_beside_the_file():
    Path("lab").mkdir()
    Path("lab/s.toml").write_text(
        'test = ["envs.py:Shop:days=3", "classic"]\nagent.optimizer = "o.py:f"'
    )
    assert read_suite("lab/s.toml").splits["test"][0].agent == {"optimizer": "lab/o.py:f"}
    assert list(named_envs("lab/s.toml"))[:2] == ["lab/envs.py:Shop:days=3", "gymnax/CartPole-v1"]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("test = [catch]", "not valid TOML"),
        ('tset = ["catch"]', "did you mean 'test'"),
        ('train = ["catch"]', "has no test split"),
        ('format_version = 2\ntest = ["catch"]', "newer version"),
        ('test = ["catch", " catch"]', "entry 2 of test: catch is listed twice"),
        ("[[test]]\nsteps = 3", "needs a name"),
        ('[[test]]\nenv = "catch"\nseeds = 3', "seeds must stand at the top"),
        ('[[test]]\nenv = "catch"\nrandom = 0', "both random and reference"),
        ('[[test]]\nenv = "catch"\nrandom = 1\nreference = 1', "higher than random"),
        ('[[test]]\nenv = "catch"\nrandom = nan\nreference = 1', "finite"),
        ('[[test]]\nenv = "classic"\nrandom = 0\nreference = 1', "several environments"),
        ('test = ["catch"]\nagent.torso = 4', "agent.network.torso"),
        ('train = ["catch:rows=4,columns=3"]\ntest = ["catch:columns=3, rows=4"]', "test split"),
        ('train = "generated/test/bandit"\ntest = "generated/test"', "test split"),
        (f"test = {['catch'] * 1001}", "limit of 1,000"),
    ],
    ids=lambda text: text[:30],
)
def test_a_mistake_in_the_file_is_named(text, words):
    Path("bad.toml").write_text(text)
    with pytest.raises(disco.InputError, match=words):
        named_envs("bad.toml")


def test_evaluate_takes_its_budget_seeds_agent_and_scale_and_never_mixes_scales():
    records = disco.evaluate("actor_critic", "mine.toml/test/small", workdir="run").records
    assert [(x["seed"], x["steps"], x["episodes"]) for x in records] == [
        (seed, 64, 10) for seed in range(3)
    ]
    for x in records:
        assert not x["agent"]["network"]["torso"]
        assert x["normalized_score"] == pytest.approx((x["score"] + 1) / 4)
        assert x["area"] == pytest.approx(np.mean(x["curve_returns"]))
        assert x["normalized_area"] == pytest.approx((x["area"] + 1) / 4)
    assert summary.has_references(records)
    assert not summary.has_references([*records, records[0] | {"reference_scores": [0, 1]}])
    Path("mine.toml").write_text(SUITE.replace("reference = 3", "reference = 4"))
    with pytest.raises(disco.InputError, match="differs in reference_scores"):
        disco.evaluate("actor_critic", "mine.toml/test/small", workdir="run")


def test_tune_searches_on_validation_and_scores_on_test():
    Path("mine.toml").write_text(SUITE.partition('[[test]]\nenv = "gymnax')[0])
    result = disco.tune("actor_critic", "mine.toml", trials=2)
    [search] = result.searches
    assert (search.envs, search.fixed["catch/4x3"]["steps"]) == (["catch/4x3"], 32)
    assert "agent.num_envs" not in search.space  # The file has decided it.
    assert [(x["env"], x["seed"]) for x in result.records] == [("catch/5x3", i) for i in range(3)]
    with pytest.raises(disco.InputError, match="since the suite file sets it"):
        disco.tune("ppo", "mine.toml", space={"agent.num_envs": [2, 8]})
    for envs in ("mine.toml/test", "graded/test/delay"):
        with pytest.raises(disco.InputError, match=r"test split.*cannot be used for tuning"):
            disco.tune("ppo", envs)
    with pytest.raises(disco.InputError, match=r"test split.*cannot be used for tuning"):
        disco.tune("ppo", "catch/5x3", test_envs="mine.toml")


def test_a_discovery_takes_both_splits_from_the_file():
    changes = {"envs": "mine.toml", "meta_steps": 1}
    result = disco.discover(tiny.get_config(), overrides=changes, writers=())
    assert result.rule.provenance["training_envs"] == ["catch/3x3"]
    assert result.config["validation"]["steps"] is None
    # Returns lie from -1 to 1, which the file's scale makes 0.2 to 0.4.
    assert 0.2 <= result.records[-1]["validation_score/catch/4x3"] <= 0.4
    again = load_discovery_config(result.config)
    assert (again.config.model_dump(), list(again.envs)) == (result.config, ["catch/3x3"])
    assert (
        load_discovery_config("smoke", changes | {"validation.steps": 7})[0].validation.steps == 7
    )
    loaded = load_discovery_config("smoke", changes | {"validation.episodes": 100})
    assert (
        loaded.config.validation.scoring_on(read_suite("mine.toml").splits["test"][0]).episodes
        == 100
    )


def test_a_frozen_environment_in_a_folder_called_transfer_gets_its_references():
    Path("transfer").mkdir()
    Path("transfer/e.py").write_text(
        "from disco._src.envs.catch import Catch\n"
        "def Frozen():\n"
        "    env = Catch()\n"
        "    env.__class__ = type('Frozen', (Catch,), {'__setattr__': None})\n"
        "    return env\n"
    )
    Path("transfer/s.toml").write_text('test = {env = "e.py:Frozen", random = 1, reference = 2}')
    [game] = named_envs("transfer/s.toml").values()
    assert as_env(game).reference_scores(None) == (1, 2)


def test_areas_that_cannot_be_normalised_like_their_scores_are_left_out():
    run = {"score": 1, "normalized_score": 0.5, "curve_steps": [1], "curve_returns": [14.2]}
    old = [run | {"env": env} for env in ("generated/test", "gymnax/Breakout-MinAtar")]
    [area] = summary.by_area(old)
    assert (area["score"], area["normalized_score"]) == (14.2, pytest.approx(13.8 / 27.6))


@pytest.mark.parametrize(
    "changes",
    [
        {"envs": "mine.toml/test"},
        {"envs": "mine.toml/train,catch/5x3"},
        {"envs": "mine.toml", "validation.envs": "mine.toml/test/small"},
        {"envs": "gymnax/DeepSea-bsuite:size=9", "validation.envs": "mine.toml"},
        {"envs": "transfer/test"},
        {"envs": "minatar", "validation.envs": "transfer/validation"},
    ],
    ids=str,
)
def test_a_discovery_refuses_the_test_split(changes):
    with pytest.raises(disco.InputError, match="is in the test split of"):
        load_discovery_config("smoke", changes)


def test_no_test_game_of_the_benchmark_has_been_seen_in_any_size():
    splits = read_suite("transfer").splits
    for one, other in itertools.product(splits["test"], splits["train"] + splits["validation"]):
        assert not same_environment(one.env, other.env)
    assert not any(disco.load_rule("minidisco").has_seen(game.env) for game in splits["test"])
    assert len(splits["test"]) >= 12
    assert len({game.env.split("/")[0] for game in splits["test"]}) >= 3
    assert same_environment("xminigrid/MiniGrid-EmptyRandom-5x5", "xminigrid/MiniGrid-Empty-16x16")
    assert same_environment("pgx/go_9x9", "pgx/go_19x19")
    assert not same_environment("xminigrid/MiniGrid-Unlock", "xminigrid/MiniGrid-UnlockPickUp")


def test_the_area_weighs_stretches_by_length_and_fills_those_without_an_ending():
    nan = math.nan
    assert area_under_curve([10, 40], [1, 5]) == (10 * 1 + 30 * 5) / 40
    assert area_under_curve([1, 2, 3, 4, 5], [nan, 2, nan, 6, nan]) == (2 + 2 + 6 + 6 + 6) / 5
    assert math.isnan(area_under_curve([1], [nan]))
    assert math.isnan(area_under_curve([], []))


def test_a_task_with_long_episodes_leaves_no_gap_in_the_curve_of_many():
    nan = math.nan
    returns = np.array([[1, nan], [3, 10], [nan, nan], [nan, 20], [7, nan]])
    np.testing.assert_array_equal(mean_curve(returns), [5.5, 6.5, nan, 13.5, 13.5])
    np.testing.assert_array_equal(mean_curve(returns[:, :1]), returns[:, 0])
    assert mean_curve(np.zeros((0, 2))).shape == (0,)


def test_a_users_file_cannot_cover_other_environments(tmp_path):
    (path := tmp_path / "wide.toml").write_text('covers = "catch.*"\ntest = ["catch"]')
    with pytest.raises(disco.InputError, match="only a built-in suite may set covers"):
        read_suite(str(path))
