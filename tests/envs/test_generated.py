"""The generated tasks: their exact scores, their variety, and that the splits share none."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from builders import KEY, optimized

from disco import InputError, make_env
from disco._src.agents import rollout
from disco._src.envs.generated.families import FAMILIES
from disco._src.envs.generated.tabular import Process, exact_scores
from disco._src.evaluation.lifetimes.scoring import score_policy

split = functools.cache(lambda name: make_env(f"generated/{name}"))


def test_exact_scores_of_a_process_small_enough_to_add_up():
    # In state 0, action 0 pays 1 and ends. Action 1 leads to state 1, where the two pay 4 and 0.
    process = Process(
        next_state=np.array([[0, 1, 0], [0, 0, 0]]),
        reward=np.array([[1.0, 0.0, 99.0], [4.0, 0.0, 99.0]]),
        terminal=np.array([[True, False, True], [True, True, True]]),
        start=np.array([1.0, 0.0]),
        num_actions=2,
        horizon=2,
    )
    assert exact_scores(process) == (1.5, 4)
    assert exact_scores(process._replace(horizon=1)) == (0.5, 1)
    # Half of the time a random action is taken, so the chosen one is three times in four.
    assert exact_scores(process._replace(slip=0.5)) == (1.5, 0.75 * (0.75 * 4) + 0.25 * 1)


def best_actions(process):
    """[100, S]: an optimal action for each time and state, by plain loops."""
    states, actions = range(len(process.start)), range(process.num_actions)
    table, later = np.zeros((100, len(states)), int), np.zeros(len(states))
    for time in reversed(range(process.horizon)):
        now = np.zeros(len(states))
        for s in states:
            q = [
                process.reward[s, a]
                + (not process.terminal[s, a]) * later[process.next_state[s, a]]
                for a in actions
            ]
            table[time, s] = np.argmax(q)
            now[s] = (1 - process.slip) * max(q) + process.slip * np.mean(q)
        later = now
    return table


@optimized
def simulate(task, table, sharpness):
    """The mean return of a policy that reads `table`, and is uniform at sharpness 0."""

    def policy(observation, first, time):
        distances = jnp.sum((observation[:, None] - task.observation) ** 2, axis=-1)
        action = table[time, jnp.argmin(distances, axis=-1)]
        return sharpness * jax.nn.one_hot(action, 4), time + 1

    env = split("validation")
    actor = rollout.start(env, task, 4000, KEY, jnp.zeros(4000, int))
    return score_policy(env, task, policy, actor, 200, jax.random.key(1)).mean_return


@pytest.mark.parametrize("family", FAMILIES)
def test_playing_a_task_gives_its_exact_scores(family):
    for task in split(f"validation/{family}").tasks:
        table, (random, optimal) = best_actions(task.process), task.scores
        margin = 0.08 * (optimal - random)
        assert simulate(task, table, 0.0) == pytest.approx(random, abs=margin)
        assert simulate(task, table, 100.0) == pytest.approx(optimal, abs=margin)


def test_training_tasks_vary():
    env = split("train")
    processes = [task.process for task in env.tasks]
    assert {"bandit", "chain", "grid", "graph", "survival"} <= set(env.families)
    assert {task.family for task in env.tasks} == set(range(len(env.families)))
    assert {process.num_actions for process in processes} == {2, 3, 4}
    assert len({process.horizon for process in processes}) > 30
    assert 0.3 < np.mean([process.reward_noise > 0 for process in processes]) < 0.7
    scales = [task.process.reward.max() for task in split("train/chain").tasks]
    assert max(scales) > 5 * min(scales)


def test_every_task_is_worth_learning_and_tells_its_states_apart():
    for task in split("train").tasks:
        assert task.scores.optimal - task.scores.random > 0.08
        assert len(np.unique(task.observation, axis=0)) == len(task.observation)


def test_the_splits_share_no_task():
    def contents(name):
        return {task.process.reward.tobytes() for task in split(name).tasks}

    for a, b in itertools.combinations(["train", "validation", "test"], 2):
        assert not contents(a) & contents(b)


def test_a_family_alone_holds_the_tasks_that_it_has_in_the_whole_split():
    whole = split("test")
    grids = [task.scores for task in whole.tasks if whole.families[task.family] == "grid"]
    assert [task.scores for task in split("test/grid").tasks] == grids


def test_sampling_reaches_every_family_evenly():
    env = split("train")
    families = jax.vmap(lambda key: env.family(env.sample_task(key)))(jax.random.split(KEY, 3000))
    np.testing.assert_allclose(np.bincount(families) / 3000, 1 / len(FAMILIES), atol=0.03)


def test_a_number_of_families_takes_the_first_ones():
    assert make_env("generated/test:families=2").families == ("bandit", "chain")
    with pytest.raises(InputError, match="families is a number from 1 to 8, not 9"):
        make_env("generated/test:families=9")


def test_a_random_policy_seldom_opens_a_lock():
    chances = [np.mean(t.scores.random / t.scores.optimal) for t in split("train/lock").tasks]
    assert min(chances) == pytest.approx(1 / 1024)
    assert max(chances) < 0.25


def played(env, task, choose):
    """The normalised score of `choose(task, state)`, which sees the state and gives logits."""

    def episode(key):
        def advance(carry, key):
            (state, running), (action_key, key) = carry, jax.random.split(key)
            step = env.step(
                task, state, jax.random.categorical(action_key, choose(task, state)), key
            )
            return (step.state, running & ~step.terminated & ~step.truncated), running * step.reward

        keys = jax.random.split(key, 200)
        return jax.lax.scan(advance, (env.reset(task, key)[0], True), keys)[1].sum()

    random, best = env.reference_scores(task)
    return (jax.vmap(episode)(jax.random.split(KEY, 200)).mean() - random) / (best - random)


def steer(task, state):
    wanted = 6 * (task.goal * (task.goal_radius > 0) - state.position) - 3 * state.velocity
    return 1e3 * task.pushes @ (wanted - task.slope @ state.position)


def chase(task, state):
    reached = jnp.clip(state.player + task.moves, 0, 5)
    distance = jnp.abs(reached[:, None] - state.objects).sum(axis=-1)  # [A, O]
    nearest = jnp.min(distance, axis=-1, where=task.kind == 1, initial=99)
    deadly = ((distance == 0) & (task.kind == 2)).any(axis=-1) & (nearest > 0)
    waits = (reached == state.player).all(axis=-1)
    return -5.0 * nearest - 100 * deadly - 8 * waits


@pytest.mark.parametrize(
    ("name", "expert", "least"), [("physics", steer, 0.9), ("arcade", chase, 0.4)]
)
def test_a_scripted_expert_nears_the_reference_and_a_random_policy_scores_zero(name, expert, least):
    env = make_env(f"{name}/test")
    tasks = jax.tree.map(lambda *leaves: np.stack(leaves), *env.tasks)

    def scores(choose):
        return optimized(jax.vmap(lambda task: played(env, task, choose)))(tasks)

    assert least < min(scores(expert)) <= max(scores(expert)) < 1.15
    assert np.abs(scores(lambda *_: jnp.zeros(env.num_actions))).max() < 0.1


def test_an_arcade_board_shows_each_thing_in_its_channel():
    env = make_env("arcade/test")
    for task in env.tasks:
        state, board = jax.device_get(env.reset(task, KEY))
        things = [(state.player, 0), *zip(state.objects, task.kind, strict=True)]
        expected = {(*cell, list(task.channels).index(kind)) for cell, kind in things if kind < 3}
        assert set(map(tuple, np.argwhere(board))) == expected
