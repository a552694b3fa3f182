"""The Zoo's suite, and the original MiniGrid."""

import warnings

import gymnasium
import numpy as np
import pytest

from disco import make_env
from disco._src.envs.names import same_environment
from disco._src.evaluation.evaluate import EvaluationRun
from disco._src.runs.objects import named_envs


def need(package):
    with warnings.catch_warnings(action="ignore"):  # pygame's and Box2D's, as they load.
        pytest.importorskip(package)


def test_the_zoo_gives_its_budgets_and_scoring_and_the_rule_its_general_settings():
    assert len(named_envs("zoo")) == 11
    run = EvaluationRun("minidisco2", "zoo/test/classic")
    assert [job.steps for job in run.jobs] == [50_000, 100_000, 120_000, 20_000, 50_000]
    assert run.comparison.num_runs == 5 * 5
    assert all(job.scoring.deterministic for job in run.jobs)
    assert run.jobs[0].notes["reference_scores"][1] == 500
    assert [job.notes["seen"] for job in run.jobs] == ["tuning", "tuning", "tuning", None, "tuning"]


@pytest.mark.parametrize(("tag", "package"), [("box2d", "Box2D"), ("minigrid", "minigrid")])
def test_the_zoos_other_environments_open(tag, package):
    need(package)
    jobs = EvaluationRun("ppo", f"zoo/test/{tag}").jobs
    assert [job.scoring.deterministic for job in jobs] == [tag == "box2d"] * 3


def test_minigrid_shows_its_view_and_each_episodes_mission_as_plain_numbers():
    need("minigrid")
    name = "MiniGrid-KeyCorridorS3R1-v0"
    ours, theirs = make_env(f"minigrid/{name}:max_steps=2").build(), gymnasium.make(name)
    missions = set()
    for seed in range(4):
        for env in (ours, theirs):
            env.reset(seed=seed)
        seen, expected = ours.step(1)[0], theirs.step(1)[0]
        assert (
            seen.dtype == np.float32 and seen[:147].tolist() == expected["image"].ravel().tolist()
        )
        letters = np.nonzero(seen[147:].reshape(96, 28))[1]
        assert "".join("abcdefghijklmnopqrstuvwxyz ,"[x] for x in letters) == expected["mission"]
        assert ours.step(1)[3]  # The option has reached the game, which truncates.
        missions.add(expected["mission"])
    assert len(missions) > 1


def test_minigrids_games_are_known_in_the_other_library():
    assert same_environment("minigrid/MiniGrid-Unlock-v0", "xminigrid/MiniGrid-Unlock")
    assert same_environment("minigrid/MiniGrid-DoorKey-5x5-v0", "xminigrid/MiniGrid-DoorKey-8x8")
