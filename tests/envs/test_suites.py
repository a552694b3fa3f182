"""Named suites: their budgets, their reference scores, and each rule's settings for them."""

import json

import numpy as np
import pytest
from builders import play

import disco
from disco import AgentSettings, InputError, StoredRule, load_rule, make_env, make_rule, save_rule
from disco._src.envs import suites
from disco._src.envs.names import same_environment
from disco._src.evaluation.jobs import EvaluateConfig, make_jobs
from disco._src.maths.transforms import squash
from disco._src.rules import defaults
from disco._src.rules.table import BASELINES
from experiments import evaluate

BREAKOUT, CARTPOLE = "gymnax/Breakout-MinAtar", "gymnax/CartPole-v1"


def test_a_suite_stands_for_its_games_once_each_and_passes_on_its_options():
    assert suites.expand([BREAKOUT, "catch", " minatar"])[:3] == [
        BREAKOUT,
        "catch",
        "gymnax/SpaceInvaders-MinAtar",
    ]
    assert len(suites.expand(["minatar", BREAKOUT])) == 4
    assert suites.expand(["atari:noop_max=0"])[0] == "atari/alien:noop_max=0"
    assert suites.expand(["bsuite:a=1"])[-1].endswith(":terminal_time_limit=True,a=1")
    assert suites.expand(["atari:MyEnv"]) == ["atari:MyEnv"]


def test_every_game_belongs_to_its_suite_and_its_scores_span_0_to_1():
    for name, suite in suites.SUITES.items():
        for game, (low, high) in suite.games.items():
            assert (suites.suite_of(game), low < high) == (name, True)
            assert (suites.normalize(game, low), suites.normalize(game, high)) == (0, 1)
    assert suites.suite_of("gymnasium/Ant-v4") == "mujoco" != suites.suite_of("gymnasium/MyAnt-v4")
    assert {x.stem for x in suites.FOLDER.glob("*.toml")} == {*suites.SUITES, "transfer", "zoo"}
    assert suites.suite_of("gymnax/Seaquest-MinAtar") == "minatar"
    assert (
        suites.suite_of("gymnax/FourRooms-misc") is suites.suite_of("gymnasium/CartPole-v1") is None
    )
    assert suites.normalize(f"{CARTPOLE}:max_steps_in_episode=200", 200) is None


@pytest.mark.parametrize(
    ("name", "length", "tolerance"),
    [(CARTPOLE, 150, 0.005), *((name, 100, 0.12) for name in suites.SUITES["bsuite"].games)],
)
def test_the_random_policy_scores_0(name, length, tolerance):
    _, batch, _ = play(make_env(name), length, 2500)
    in_first_episode = np.cumsum(batch.first[:-1], axis=0) == 1
    score = np.sum(batch.reward * in_first_episode, axis=0).mean()
    assert abs(suites.normalize(name, score)) < tolerance


def test_what_is_asked_for_beats_the_suites_defaults_which_beat_the_general_ones():
    config = EvaluateConfig.from_dict({"agent": {"num_envs": 5}, "episodes": 7})
    rules, steps = {"ppo": load_rule("ppo")}, {BREAKOUT: None, CARTPOLE: 9, "catch": None}
    plain, changed = make_jobs(rules, steps), make_jobs(rules, steps, config)
    assert [match.steps for match in plain] == [1_500_000, 9, 300_000]
    assert [match.agent.num_envs for match in plain] == [32, 16, 16]
    assert {(match.agent.num_envs, match.scoring.episodes) for match in changed} == {(5, 7)}
    assert changed[0].agent.network == plain[0].agent.network != plain[1].agent.network
    assert changed[0].notes == {"seen": "tuning", "changes": {"episodes": 7, "agent.num_envs": 5}}
    assert rules["ppo"].updated({}, {"num_envs": 5}).for_env(BREAKOUT).agent == changed[0].agent


@pytest.mark.parametrize(
    ("kind", "own"),
    [*((x, row.defaults) for x, row in BASELINES.items()), ("disco", defaults.DISCO103)],
)
def test_every_default_is_valid_and_none_was_tuned_on_a_test_game(kind, own):
    for suite, changes in own.suites.items():
        assert suite in (*suites.SUITES, "box")
        assert changes.keys() <= {"agent", "rule"}
        disco.AgentSettings.from_dict(own.agent).updated(changes.get("agent", {}))
        make_rule(kind, changes.get("rule"))
    tuned_on_minatar = set(own.tuned_on) & set(suites.expand(["minatar"]))
    assert tuned_on_minatar == ({BREAKOUT} if "minatar" in own.suites else set())


@pytest.mark.parametrize(
    ("one", "other", "same"),
    [
        (CARTPOLE, "gymnasium/CartPole-v0:max_episode_steps=5", True),
        ("catch/8x8", "gymnax/Catch-bsuite", True),
        ("atari/space_invaders", "gymnasium/ALE/SpaceInvaders-v5", True),
        ("atari/pong", "gymnasium/ale_py:PongNoFrameskip-v4", True),
        ("gymnax/FrozenLake-misc", "gymnasium/FrozenLake-v1", True),
        (BREAKOUT, "gymnasium/MinAtar/Breakout-v1", True),
        ("generated/train", "generated/train/grid", True),
        ("generated/train", "generated/test", False),
        ("generated/train/chain", "generated/train/grid", False),
        ("atari/breakout", BREAKOUT, False),
        ("atari/pong", "gymnax/Pong-misc", False),
    ],
)
def test_a_game_is_known_under_any_of_its_names(one, other, same):
    assert same_environment(one, other) == same_environment(other, one) == same


@pytest.mark.slow
def test_the_table_marks_what_a_rule_has_seen_and_sums_up(tmp_path, capsys):
    provenance = {"validation_envs": ["bsuite"], "init_rule": {"training_envs": ["catch/5x5"]}}
    agent = AgentSettings().updated({"network": {"torso": ()}, "learning_rate": 0.1})
    own = {"bsuite": {"agent": {"num_envs": 3}, "rule": {"discount": 0.5}}}
    path = tmp_path / "rule.npz"
    save_rule(
        path, StoredRule("actor_critic", make_rule("actor_critic"), {}, agent, provenance, own)
    )
    idle = tmp_path / "idle.npz"
    save_rule(idle, StoredRule("actor_critic", make_rule("actor_critic"), {}, agent))
    flags = [
        f"--rule={path}",
        f"--rule={idle}",
        "--env=catch/3x3",
        "--env=gymnax/MemoryChain-bsuite",
    ]
    assert evaluate.main([*flags, "--steps=0", "--seeds=2", f"--workdir={tmp_path}"]) == 0

    records = json.loads((tmp_path / "results.json").read_text())
    assert [r["seen"] for r in records[::2]] == ["training", "tuning", None, None]
    assert [r["rule_settings"]["discount"] for r in records[::2]] == [0.99, 0.5, 0.99, 0.99]
    assert records[2]["normalized_score"] == records[2]["score"]  # Its references are 0 and 1.
    table = capsys.readouterr().out
    for text in (
        f"{path} *",
        f"{path} †",
        "* The rule was discovered on",
        "over catch/3x3 and gymnax/Mem",
    ):
        assert text in table
    assert f"{idle} *" not in table
    assert f"a run of {idle} beats one of {path} with probability 0.500" in table.splitlines()[-1]


def test_disco103s_bins_reach_the_values_of_every_classic_game():
    _, batch, _ = play(make_env("gymnax/Pendulum-v1:discretize=3"), 200, 50)
    settings = make_rule("disco", defaults.DISCO103.suites["classic"]["rule"]).settings
    value = batch.reward.mean() / (1 - settings.discount)
    assert 30 < -squash(value) < settings.value_limit


def test_a_suites_wrong_default_is_explained():
    stored = StoredRule(
        "ppo", make_rule("ppo"), {}, AgentSettings(), {}, {"minatar": {"rule": {"clp": 1}}}
    )
    with pytest.raises(InputError, match=r"did you mean 'rule\.clip'"):
        stored.for_env(BREAKOUT)
