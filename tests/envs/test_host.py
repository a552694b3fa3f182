"""Host environments: the same rollouts as jittable ones, in evaluation and in discovery."""

import json
import threading
from unittest import mock

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tiny
from builders import KEY, RULES, assert_close, assert_identical, play, uniform_policy
from games import HostCounter
from gymnasium import spaces

from disco import (
    AgentSettings,
    Discovery,
    Evaluator,
    InputError,
    ScoringSettings,
    load_rule,
    make_env,
)
from disco._src.agents import rollout
from disco._src.agents.agent import AgentState
from disco._src.agents.learner import LearnerState
from disco._src.envs.adapters.gymnasium.adapter import Gymnasium
from disco._src.evaluation.lifetimes.overlap import train_overlapped
from disco._src.evaluation.lifetimes.scoring import score_policy
from disco._src.meta.run.config import MetaTrainConfig
from experiments import meta_train

AGENT = AgentSettings().updated({"network": {"torso": ()}, "num_envs": 2, "rollout_length": 2})


def evaluate(name, steps, seeds=(0,), agent=AGENT, **scoring):
    evaluator = Evaluator(make_env(name), RULES["actor_critic"], agent, ScoringSettings(**scoring))
    return evaluator.run({}, seeds, steps)


@pytest.mark.parametrize("twin", ["HostCounter", "CostlyCounter"])
@pytest.mark.parametrize(
    "options",
    [
        "terminate_at=1",
        "terminate_at=3,legal=(1,0,1)",
        "truncate_at=3,terminate_at=4",
        "truncate_at=2,terminate_at=2",
    ],
)
def test_one_game_gives_identical_rollouts_however_it_is_run(twin, options):
    theirs, ours = (make_env(f"games:{game}:bonus=10,{options}") for game in ("Counter", twin))
    assert_identical(play(ours, 9, 3)[1:], play(theirs, 9, 3)[1:])


def test_a_hosts_time_limit_can_be_made_terminal():
    _, batch, _ = play(make_env("games:HostCounter:truncate_at=2,terminal_time_limit=True"), 5)
    assert np.flatnonzero(batch.terminated).tolist() == [1, 4]
    assert np.flatnonzero(batch.first).tolist() == [0, 3]
    assert not batch.truncated.any()


def test_games_that_are_gone_start_afresh_and_their_episodes_are_not_counted():
    actor, _, _ = play(make_env("games:HostCounter:terminate_at=3"), 2)
    _, batch, episodes = play(make_env("games:HostCounter:terminate_at=3"), 3, actor=actor)
    assert batch.observation[:, 0, 0].tolist() == [0, 1, 2, 0]
    assert batch.first[0].all()
    assert (episodes.total_return, episodes.number) == (3, 1)


class Echo(gymnasium.Env):
    """Shows samples of its observation space, and keeps the actions that it is given."""

    def __init__(self, observation_space, action_space, taken):
        self.observation_space, self.action_space, self.taken = (
            observation_space,
            action_space,
            taken,
        )

    def reset(self, seed=None, options=None):
        return self.observation_space.sample(), {}

    def step(self, action):
        self.taken.append(action)
        return self.observation_space.sample(), 1, False, False, {}


def echo(observations=None, actions=None, **options):
    taken, two = [], spaces.Discrete(2)
    observations, actions = (two if x is None else x for x in (observations, actions))
    return Gymnasium("echo", lambda: Echo(observations, actions, taken), **options), taken


def test_every_kind_of_observation_becomes_arrays():
    space = spaces.Dict(
        cell=spaces.Discrete(5, start=-2),
        pair=spaces.Tuple([spaces.MultiDiscrete([2, 3]), spaces.MultiBinary(4)]),
        frames=spaces.Box(0, 255, (2, 8, 9), np.uint8),
        counts=spaces.Box(0, 9, (3,), np.int64),
        level=spaces.Box(0, 1, (), np.float64),
    )
    observation = play(echo(space)[0], 1, 3)[1].observation
    assert jax.tree.map(lambda x: f"{x.dtype}{list(x.shape[2:])}", observation) == {
        "cell": "bool[5]",
        "pair": ("bool[5]", "int8[4]"),
        "frames": "uint8[8, 9, 2]",
        "counts": "int32[3]",
        "level": "float32[]",
    }
    assert (observation["cell"].sum(axis=-1) == 1).all()
    assert (observation["pair"][0].sum(axis=-1) == 2).all()


@pytest.mark.parametrize(
    ("space", "discretize", "expected"),
    [
        (spaces.Discrete(3, start=-1), None, [-1, 0, 1]),
        (spaces.Box(-1, 1, (1,), np.int8), None, [[-1], [0], [1]]),
        (spaces.MultiBinary(2), None, [[0, 0], [0, 1], [1, 0], [1, 1]]),
        (spaces.MultiDiscrete([1, 2], start=[5, 1]), None, [[5, 1], [5, 2]]),
        (
            spaces.Box(np.float32([0, -2]), np.float32([1, 2])),
            2,
            [[0, -2], [0, 2], [1, -2], [1, 2]],
        ),
    ],
)
def test_every_kind_of_action_is_numbered(space, discretize, expected):
    env, taken = echo(actions=space, discretize=discretize)
    games = env.open(env.num_actions)
    games.reset(0)
    taken.clear()
    games.step(np.arange(env.num_actions))
    assert np.array(taken).tolist() == expected
    assert all(map(space.contains, taken))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"observations": spaces.Text(5)}, "hold a Text, which has no set shape"),
        ({"actions": spaces.Dict(a=spaces.Text(2))}, "actions hold a Text"),
        ({"actions": spaces.Box(-np.inf, np.inf, (1,)), "discretize": 3}, "unbounded"),
        ({"actions": spaces.MultiBinary(100), "factored": False}, "over a trillion actions"),
    ],
)
def test_spaces_that_cannot_be_used_are_refused(arguments, message):
    with pytest.raises(InputError, match=message):
        echo(**arguments)


def test_a_mask_is_used_or_refused_and_never_ignored_unasked():
    assert make_env("games:HostCounter:legal=[[1,0,1]]").view_shapes.action_mask.shape == (3,)
    for legal in ("(1,0)", "([1,0],[1])"):
        with pytest.raises(InputError, match="must hold one flag for each of the 3 actions"):
            make_env(f"games:HostCounter:legal={legal}")
    ignoring = make_env("games:HostCounter:legal=(1,0),use_action_mask=False")
    assert ignoring.view_shapes.action_mask is None


def test_scores_are_raw_and_missing_until_an_episode_ends_and_the_games_are_closed():
    before, agent = HostCounter.open_games, AGENT.updated({"reward_limit": 1.0})
    [result] = evaluate("games:HostCounter:terminate_at=3,reward=1000", 12, agent=agent)
    np.testing.assert_array_equal(result.curve_returns, [np.nan, 3000, 3000])
    assert (result.score, result.unfinished_episodes) == (3000, 0)
    assert HostCounter.open_games <= before


def test_each_episode_counts_once_whatever_its_length():
    def one_after_another(*games):
        supply = iter([{}, {}, *games])  # The first two are looked at and closed.
        return Gymnasium("scripted", lambda: HostCounter(**next(supply)), check_state=False)

    env = one_after_another({"terminate_at": 1}, {"terminate_at": 9})
    actor = rollout.start(env, None, 2, KEY)
    assert score_policy(env, None, uniform_policy(env), actor, 100, KEY) == (5, 0)

    env = one_after_another(
        *[{"terminate_at": 2, "reward": 0}] * 3, {"terminate_at": 3, "reward": 8 / 3}
    )
    episodes = play(env, 3, 4)[2]
    assert_close(episodes.total_return / episodes.number, 2)


def test_a_seed_decides_a_run_and_the_agent_learns():
    agent = AGENT.updated({"num_envs": 8, "rollout_length": 8, "learning_rate": 0.1})
    lake = "gymnasium/FrozenLake-v1:desc=['SF','HG'],max_episode_steps=4,success_rate=0.9"
    first, other, again = evaluate(lake, 2000, [0, 1, 0], agent)
    assert first.curve_returns == again.curve_returns != other.curve_returns
    assert first.score > 0.75 > 0.4 > first.curve_returns[0]


def test_a_failure_inside_a_game_is_one_line_that_names_it(capfd):
    name = "games:HostCounter:fail_at=10,check_state=False"
    with pytest.raises(InputError, match="HostCounter failed: RuntimeError: the joystick fell off"):
        evaluate(name, 10**9)  # It must not wait for the end of a twentieth of that.
    assert "Traceback" not in capfd.readouterr().err
    assert jnp.isnan(play(make_env(name), 11)[1].reward[:, 0]).tolist() == [False] * 9 + [True] * 2


def test_an_interrupt_inside_a_game_stays_an_interrupt():
    evaluator = Evaluator(make_env("games:HostCounter"), RULES["actor_critic"], AGENT)
    interrupting = mock.patch.object(HostCounter, "step", side_effect=KeyboardInterrupt)
    with interrupting, pytest.raises(KeyboardInterrupt):
        evaluator.run({}, [0], 4)


@pytest.mark.slow
def test_a_discovery_on_both_kinds_of_environment_learns_resumes_and_leaks_no_games(tmp_path):
    host = "games:HostCounter:terminate_at=2,reward=-1,bonus=1"
    flags = [
        f"--config={tiny.__file__}",
        f"--config.envs=games:KeyKeeper,{host}",
        f"--workdir={tmp_path}",
    ]
    flags += ["--config.population.size=4", "--config.population.lifetimes=64"]
    before = HostCounter.open_games
    assert meta_train.main([*flags, "--config.meta_steps=15"]) == 0
    # Each of the two agents has 4 games to learn in and 16 to validate in, over 7 lives.
    assert HostCounter.open_games - before <= 2 * 20
    assert meta_train.main([*flags, "--config.meta_steps=30"]) == 0

    rows = [json.loads(line) for line in (tmp_path / "metrics.jsonl").read_text().splitlines()]
    assert [row["step"] for row in rows] == list(range(31))
    for row in rows[1:]:
        assert row["non_finite_agents"] == 0
        assert row[f"gradient_norm/{host}"] > 0
        assert -2 <= row[f"episode_return/{host}"] <= 2
    stored = load_rule(tmp_path / "rule.npz", allow_import=True)
    assert stored.params["weight"] > 0
    assert stored.has_seen("games:HostCounter") == "training"


@pytest.mark.slow
@pytest.mark.parametrize("estimator", ["meta_gradient", "evolution"])
def test_a_discovery_batches_its_host_agents_alike_and_its_padding_leaks_no_games(estimator):
    def discover(at_once):
        population = {"size": 3, "lifetimes": (32, 64), "agents_at_once": at_once}
        changes = {"estimator": estimator, "population": population}
        config = MetaTrainConfig.from_dict(tiny.get_config()).updated(changes)
        env = make_env("games:HostCounter:terminate_at=2,reward=-1,bonus=1")
        discovery = Discovery(tiny.Reinforce(), {"": env}, config.agent, config)
        state = discovery.init(jax.random.key(0))
        for _ in range(5):
            state, _ = discovery.step(state)
        return jax.device_get(state.rule_params), len(env.running)

    (together, games), (in_turn, expected) = discover(2), discover(1)
    assert games == expected
    assert abs(together["weight"] + 0.3) > 0.01
    assert together["weight"] == pytest.approx(in_turn["weight"], abs=1e-4)


@pytest.mark.slow
def test_overlapped_games_give_what_one_program_gives_for_the_same_game():
    lagging = AGENT.updated({"overlap": True, "learning_rate": 0.3, "fresh_share": 0.5})
    options = "terminate_at=3,bonus=1"
    [host], [jitted], [prompt] = (
        evaluate(f"games:{game}:{options}", 320, agent=agent)
        for game, agent in [
            ("HostCounter", lagging),
            ("Counter", lagging),
            ("Counter", lagging.updated({"overlap": False})),
        ]
    )
    assert_close(host.curve_returns, jitted.curve_returns)
    assert host.score == jitted.score
    assert jitted.curve_returns != prompt.curve_returns


@pytest.mark.slow
def test_overlapped_games_are_played_while_the_agent_learns():
    playing = [threading.Event() for _ in range(3)]

    def act(number, params, actor):
        playing[number].set()
        return actor, (number, params)

    def learn(number, learner, replay, fresh):
        assert number == 2 or playing[number + 1].wait(10)
        return learner._replace(params=learner.params + 1), [*replay, fresh], None

    start = AgentState(LearnerState(0, None, None, None), None, [], 0)
    state, _ = train_overlapped(act, learn, start, range(3))
    assert (state.replay, state.lagged_params) == ([(0, 0), (1, 0), (2, 1)], 2)


def test_a_failure_inside_an_overlapped_game_ends_the_run():
    with pytest.raises(InputError, match="the joystick fell off"):
        evaluate(
            "games:HostCounter:fail_at=10,check_state=False",
            10**9,
            agent=AGENT.updated({"overlap": True}),
        )
