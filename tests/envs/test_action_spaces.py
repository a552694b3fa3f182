"""Wide boxes, composite actions, bytes, a policy's mode, diverged agents and cut groups."""

import json

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from builders import KEY, assert_close
from gymnasium import spaces
from scipy import special, stats

import disco
from disco import InputError, make_env
from disco._src.core import spaces as ours
from experiments import play

AGENT = {"network": {"torso": ()}, "num_envs": 16, "rollout_length": 8, "learning_rate": 0.1}
ONE = np.ones(1, np.float32)


class OneStep(gymnasium.Env):
    observation_space = spaces.Box(0, 1, (1,))

    def reset(self, seed=None, options=None):
        return ONE, {}

    def step(self, action):
        assert self.action_space.contains(action), f"it was sent {action}"
        return ONE, self.pay(action), True, False, {}


class Wide(OneStep):
    action_space = spaces.Box(0, 5e6, (1,))

    def pay(self, action):
        return 1 - abs(action[0] - 4e6) / 4e6


class Hybrid(OneStep):
    action_space = spaces.Tuple([spaces.Discrete(3), spaces.Dict(push=spaces.Box(0, 4, (1,)))])

    def pay(self, action):
        return (action[0] == 2) - abs(action[1]["push"][0] - 3) / 2


class Pair(OneStep):
    action_space = spaces.Tuple([spaces.Discrete(3), spaces.Discrete(2, start=5)])

    def pay(self, action):
        return float(action == (2, 5))


class Plain(OneStep):
    action_space = spaces.Box(-1, 1, (1,))

    def pay(self, action):
        return -abs(action[0])


def evaluated(name, folder=None, rule="actor_critic", steps=12_800, agent=AGENT, **scoring):
    kept = {"save_agents": folder / "agents", "save_traces": folder / "traces"} if folder else {}
    config = {"agent": agent, "traces": {"ages": (1.0,), "num_groups": 1}, **scoring}
    options = {"steps": steps, "seeds": 1, "config": config, "writers": ()}
    return disco.evaluate(rule, f"{__name__}:{name}", **options, **kept).records[0]["score"]


def played(folder, capsys, *flags):
    [path] = (folder / "agents").iterdir()
    assert play.main([str(path), "--allow_import", "--config.episodes=100", *flags]) == 0
    return float(capsys.readouterr().out.rpartition(": ")[2].split()[0])


def as_if_saved_by_0_2(folder, **changes):
    [path] = (folder / "agents").iterdir()
    with np.load(path) as file:
        arrays = dict(file)
    about = json.loads(arrays["metadata"].item()) | {"format_version": 3} | changes
    about.pop("byte_bounds")
    np.savez(path, **arrays | {"metadata": json.dumps(about)})
    return path


@pytest.mark.parametrize("width", [1e6, 5e6, 1e20, 1e36])
def test_draws_span_a_box_of_any_width(width):
    logits = jnp.zeros((1000, 2))
    policy = disco.policy_distribution({"logits": logits}, None, disco.Box(0, width))
    draws = policy.sample(KEY)
    np.testing.assert_allclose(np.quantile(draws, [0.1, 0.5, 0.9]) / width, [0, 0.5, 1], atol=0.05)
    assert np.isfinite(policy.log_prob(draws)).all()


@pytest.mark.parametrize("name", ["Wide", "Hybrid", "Pair"])
def test_it_is_learned_saved_and_recorded(name, tmp_path, capsys):
    score = evaluated(name, tmp_path, deterministic=True)
    assert score > 0.9
    assert played(tmp_path, capsys, "--config.deterministic=True") == pytest.approx(score, abs=1e-3)
    space = make_env(globals()[name]).action_space
    assert {x.rollout.action_space for x in disco.read_traces(tmp_path / "traces")} == {space}


@pytest.mark.slow
@pytest.mark.parametrize("rule", ["ppo", "minidisco2"])
def test_the_default_rules_learn_mixed_actions(rule):
    assert evaluated("Hybrid", rule=rule, steps=40_000, agent={}, deterministic=True) > 0.8


def test_a_mixed_policy_is_the_product_of_its_two_halves():
    space = ours.Mixed(disco.MultiDiscrete([2, 3]), disco.Box(-np.inf, np.inf))
    logits = np.float32([0, 1, 2, 0, 1, 0.5, np.log(2)])
    legal = np.array([1, 1, 0, 1, 1, 1, 1], bool)
    policy = disco.policy_distribution({"logits": logits}, legal, space)
    chances = special.softmax([0, 1])
    value = stats.norm(0.5, 2)
    assert_close(policy.log_prob(np.float32([0, 2, 3])), np.log(chances.prod()) + value.logpdf(3))
    assert_close(policy.entropy(), 2 * stats.entropy(chances) + value.entropy())
    assert policy.mode().tolist() == [1, 2, 0.5]
    uniform = disco.policy_distribution({"logits": logits * [0, 0, 0, 0, 0, 0, 1]}, legal, space)
    assert_close(policy.kl(uniform), 2 * stats.entropy(chances, [0.5, 0.5]) + 0.5**2 / 8)
    draws = np.asarray(jax.vmap(policy.sample_with)(policy.noise(KEY, (20_000,))))
    assert space.holds(draws)
    np.testing.assert_allclose(draws.mean(axis=0), [chances[1], 1 + chances[1], 0.5], atol=0.04)
    np.testing.assert_allclose(np.corrcoef(draws.T), np.eye(3), atol=0.03)


def test_the_mean_is_scored_on_request():
    """A new policy is a Gaussian of deviation 0.6 about 0, clipped to [-1, 1]."""
    drawn = -stats.norm(0, 0.6).expect(lambda x: min(abs(x), 1))
    assert evaluated("Plain", steps=0, episodes=1000) == pytest.approx(drawn, abs=0.04)
    assert evaluated("Plain", steps=0, deterministic=True) == pytest.approx(0, abs=0.03)


def test_an_agent_of_0_2_acts_in_a_wide_box_as_it_did(tmp_path, capsys):
    evaluated("Wide", tmp_path, steps=0)
    assert played(tmp_path, capsys, "--config.deterministic=True") == pytest.approx(
        2.5 / 4, abs=0.02
    )
    as_if_saved_by_0_2(tmp_path, action_space={"low": [0], "high": [5e6], "squashed": False})
    assert 0 < played(tmp_path, capsys) < 2 / 4e6


class Board(OneStep):
    """Pays for action 1."""

    action_space, observation_space = spaces.Discrete(2), spaces.Box(0, 1, (1,), np.uint8)

    def pay(self, action):
        return float(action)


def test_bytes_are_scaled_by_their_bounds_and_pixels_stay_bytes():
    class Mine(OneStep):
        action_space = spaces.Discrete(2)
        observation_space = spaces.Dict(
            screen=spaces.Box(0, 255, (2,), np.uint8),
            board=spaces.Box(np.uint8([0, 2, 7]), np.uint8([1, 6, 7]), dtype=np.uint8),
        )

        def reset(self, seed=None, options=None):
            return {"screen": np.uint8([3, 255]), "board": np.uint8([1, 3, 7])}, {}

        def step(self, action):
            return self.reset()[0], 0, False, False, {}

    seen = make_env(Mine).open(1).reset(0).observation
    assert seen["board"].tolist() == [[1, 0.25, 0]]
    assert (seen["screen"].tolist(), seen["screen"].dtype) == ([[3, 255]], np.uint8)


def test_an_agent_sees_bytes_as_it_did_in_training(tmp_path, capsys):
    """Its weights are set so that it takes action 1 if it sees over a half."""
    evaluated("Board", tmp_path, steps=0)
    [path] = (tmp_path / "agents").iterdir()
    weights = {"w": np.float32([[0, 100]]), "b": np.float32([50, 0])}
    with np.load(path) as file:
        arrays = dict(file) | {f"params/head_logits/{name}": x for name, x in weights.items()}
    np.savez(path, **arrays)
    assert played(tmp_path, capsys) == 1
    logits, _ = disco.load_agent(path).policy(np.uint8([[1]]), np.ones(1, bool), None)
    assert logits.tolist() == [[50, 100]]
    as_if_saved_by_0_2(tmp_path)
    assert played(tmp_path, capsys) == 0


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("atari/pong", "atari/pong:use_fire_reset=True"),
        ("atari/pong:use_fire_reset=False", "atari/pong:use_fire_reset=False"),
        ("xminigrid/Maze:view_size=5", "xminigrid/Maze:view_size=5,see_through_walls=True"),
    ],
)
def test_an_agent_of_0_2_names_the_game_that_it_learned_on(name, expected, tmp_path):
    evaluated("Board", tmp_path, steps=0)
    path = as_if_saved_by_0_2(tmp_path, origin={"name": "old", "env": name})
    assert disco.load_agent(path).design.origin.env == expected


def test_a_diverged_agent_sends_no_nan_and_the_others_go_on():
    agent = disco.AgentSettings().updated(AGENT)
    evaluator = disco.Evaluator(make_env(Plain), disco.make_rule("actor_critic"), agent)
    members = [({}, {"agent.learning_rate": rate}) for rate in (1e38, 0.01)]
    [diverged], [sound] = evaluator.run_population(members, [0], 1280)
    assert np.isnan(diverged.score)
    assert -0.6 < sound.score < 0


@pytest.mark.slow
def test_a_search_outlives_a_trial_that_diverges(tmp_path):
    found = disco.tune(
        "actor_critic",
        f"{__name__}:Plain",
        space={"agent.learning_rate": "0.01, 1e38"},
        trials=4,
        steps=1280,
        seeds=1,
        test_seeds=1,
        workdir=tmp_path,
        writers=(),
    )
    assert -0.6 < found.records[0]["score"] < 0


@pytest.mark.parametrize(("length", "whole"), [(64, False), (69, False), (70, True)])
def test_groups_are_whole_episodes_or_refused(length, whole):
    agent = AGENT | {"group_size": 4, "rollout_length": length}
    settings = disco.AgentSettings().updated(agent)
    env = make_env("games:Counter:truncate_at=70")
    evaluator = disco.Evaluator(env, disco.make_rule("grpo"), settings)
    if whole:
        assert evaluator.run({}, [0], 1)[0].curve_returns == [70]
    else:
        with pytest.raises(
            InputError, match=f"16 of 16 lasted over agent.rollout_length = {length}"
        ):
            evaluator.run({}, [0], 1)
