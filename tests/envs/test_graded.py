"""The tasks that disagree about hyperparameters: their dynamics and their references."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from builders import KEY, optimized

from disco import make_env
from disco._src.agents import rollout
from disco._src.envs.generated.bins import BinsState
from disco._src.envs.generated.hills import HillsState
from disco._src.envs.generated.juggle import JuggleState
from disco._src.envs.generated.motion import MotionState
from disco._src.envs.generated.quiz import QuizState
from disco._src.envs.generated.race import RaceState
from disco._src.evaluation.lifetimes.scoring import score_policy


def stacked(env):
    return jax.tree.map(lambda *leaves: np.stack(leaves), *env.tasks)


@pytest.mark.parametrize(
    "name", ["graded", "tolls", "hidden", "motion", "hills", "race", "juggle", "bins", "quiz"]
)
def test_the_librarys_random_policy_scores_zero_and_the_reference_lies_above(name):
    env = make_env(f"{name}/test")

    def scores(task):
        def uniform(observation, first, memory):
            return jnp.zeros((len(first), env.num_actions)), memory

        actor = rollout.start(env, task, 1000, KEY, None, 1)
        played = score_policy(env, task, uniform, actor, 500, jax.random.key(1), group_size=1)
        return played, env.reference_scores(task)

    (played, unfinished), (random, best) = optimized(jax.vmap(scores))(stacked(env))
    assert not unfinished.any()
    assert (best > random).all()
    assert np.abs((played - random) / (best - random)).max() < (0.4 if name == "bins" else 0.25)
    assert np.abs((played - random) / (best - random)).mean() < 0.1


def test_vaults_run_from_easy_to_out_of_a_random_policys_reach():
    unpaid = [x for x in make_env("graded/train/vault").tasks if x.process.reward.sum() == 1]
    chances = [task.scores.random for task in unpaid]
    assert min(chances) < 1e-5 < 3e-3 < max(chances)
    assert {task.scores.optimal for task in unpaid} == {1}


def test_distractors_are_coin_flips_after_the_states_code():
    env = make_env("graded/test/delay")
    task = max(env.tasks, key=lambda task: task.distraction.sum())
    task, keys = jax.tree.map(jnp.asarray, task), jax.random.split(KEY, 2000)
    state, seen = jax.vmap(lambda key: env.reset(task, key))(keys)
    np.testing.assert_array_equal(seen[:, :24], task.observation[state.position])
    assert task.distraction.any()
    np.testing.assert_allclose(
        seen[state.position == 0, 24:].mean(0), task.distraction / 2, atol=0.1
    )


def test_a_bin_that_fills_is_emptied_and_an_item_with_no_room_ends_the_episode():
    env = make_env("bins/test/ship")
    task = env.tasks[0]._replace(
        is_open=np.arange(6) < 2,
        capacity=6,
        sizes=1.0 * (np.arange(1, 9) >= 3),
        pay=np.array([1, 10]),
    )
    state = BinsState(jnp.array([4, 2, 0, 0, 0, 0]), jnp.int32(2), jnp.int32(0))
    filled, stuck = (env.step(task, state, action, KEY) for action in (0, 1))
    assert (filled.reward, filled.terminated, filled.state.item) == (11, False, 3)
    assert filled.state.loads[:2].tolist() == [0, 2]
    assert (stuck.reward, stuck.terminated) == (1, True)


def test_a_push_is_turned_by_the_swirl_and_a_wall_stops_the_mass():
    env = make_env("motion/test/track")
    still = {"stiffness": 0.0, "drag": 0.0, "gusts": 0.0, "pushes": np.tile([2.0, 0.0], (9, 1))}
    task = env.tasks[0]._replace(
        **still, swirl=np.array([np.pi, 0]), pay=np.eye(6)[1], time_step=0.1
    )
    state = MotionState(jnp.array([0.5, 0.0]), jnp.zeros(2), jnp.array([0.5, 1.0]), 0)
    step = env.step(task, state, 0, KEY)
    np.testing.assert_allclose([*step.state.velocity, step.reward], [0, 0.2, 0.98], atol=1e-6)
    step = env.step(task, state._replace(velocity=jnp.array([9.0, 0])), 0, KEY)
    assert (step.state.position[0], step.state.velocity[0], step.terminated) == (1, 0, False)


def test_a_toll_spares_one_action_and_costs_less_than_the_prize_is_worth():
    for task in make_env("tolls/test/toll_vault").tasks:
        process = task.process
        unreached = process.reward[-1, : process.num_actions]
        assert (unreached == 0).sum() == 1
        assert -0.2 <= process.horizon * unreached.min() < 0
        assert task.scores.optimal > 0.8


def test_a_cart_rolls_back_is_stopped_by_the_wall_and_pays_only_for_pushes():
    env = make_env("hills/test/toll")
    task = env.tasks[0]._replace(
        ripple=np.zeros(3),
        pushes=np.array([-0.2, 0, 0.2]),
        drag=0.0,
        pay=np.array([0, -0.01, 1]),
        time_step=0.1,
        sensors=np.array([2, 10]),
    )

    def after(position, velocity, action):
        step = env.step(task, HillsState(jnp.array(position), jnp.array(velocity), 0), action, KEY)
        return [*step.observation, step.reward, step.terminated]

    np.testing.assert_allclose(after(0.5, 0.0, 1), [0.99, -0.5, 0, False], atol=1e-6)
    np.testing.assert_allclose(after(-0.99, -1.0, 0), [-2, 0, -0.01, False], atol=1e-6)
    np.testing.assert_allclose(after(0.89, 1.069, 2), [1.98, 10, 0.99, True], atol=1e-5)


def test_pumping_takes_every_cart_to_its_goal():
    env = make_env("hills/train/summit")
    assert (optimized(jax.vmap(env.reference_scores))(stacked(env)).optimal == 1).all()


def test_a_quiz_grades_its_legal_actions_from_minus_one_to_one_and_the_worst_can_be_fatal():
    env = make_env("quiz/test/savings")
    task = env.tasks[0]._replace(
        is_open=np.arange(12) < 3, leak=0.25, pay=np.array([1, 4, 0]), hazard=0.5
    )
    state = QuizState(env.reset(task, KEY)[0].cues, jnp.array(1 / 3), 0)
    keys = jax.random.split(KEY, 2000)
    steps = jax.vmap(jax.vmap(env.step, (None, None, None, 0)), (None, None, 0, None))(
        task, state, jnp.arange(3), keys
    )
    worst, _, best = np.argsort(steps.reward[:, 0])
    # The balance keeps 3/4 of its 1/3, and takes 1/4 of the grade.
    np.testing.assert_allclose(steps.reward[[worst, best], 0], [1, 3], atol=1e-5)
    np.testing.assert_allclose(steps.terminated[[worst, best], :].mean(1), [0.5, 0], atol=0.04)


def test_a_bend_pulls_a_car_by_the_square_of_its_speed_until_it_leaves_the_road():
    env = make_env("race/test/gates")
    task = env.tasks[0]._replace(
        waves=np.array([1.0, 1.0]),
        controls=np.array([(0.0, 1.0), (1.0, -1.0)]),
        grip=2.0,
        power=1.0,
        top_speed=2.0,
        gate_gap=1.7,
        pay=np.array([100, 10, 1]),
        time_step=0.1,
    )

    def after(speed, offset, action):
        state = RaceState(*jnp.array([np.pi / 2, speed, offset, 0]), 0)  # At the sharpest bend.
        step = env.step(task, state, action, KEY)
        return [step.state.speed, step.state.offset, step.reward, step.terminated]

    # Drag cancels the pedal at top speed, the pull is 2 × 2², and the gate is 0.13 ahead.
    np.testing.assert_allclose(after(2, 0, 0), [2, -0.08, 103, False], atol=1e-4)
    np.testing.assert_allclose(after(2, -0.95, 0), [2, -1.03, 103, True], atol=1e-4)
    np.testing.assert_allclose(after(0, 0, 1), [0, 0.02, 100, False], atol=1e-4)


def test_full_pedal_pays_most_at_first_and_always_crashes():
    env = make_env("race/train/sprint")

    def drive(task, pedal):
        def advance(state, _):
            steer = jnp.sign(-state.offset - state.drift)
            action = jnp.argmax((task.controls == jnp.stack([steer, pedal])).all(axis=-1))
            step = env.step(task, state, action, KEY)
            return step.state, (step.reward, step.terminated)

        rewards, crashed = jax.lax.scan(advance, env.reset(task, KEY)[0], length=300)[1]
        return rewards[:5].sum(), crashed.any()

    hasty, coasting = (optimized(jax.vmap(drive, (0, None)))(stacked(env), x) for x in (1.0, 0.0))
    assert (hasty[0] > coasting[0]).all()
    assert (hasty[1].all(), coasting[1].any()) == (True, False)


def test_a_ball_pays_for_a_lit_lamp_and_must_be_caught():
    env = make_env("juggle/test/solo")
    task = env.tasks[0]._replace(moves=np.arange(-1, 2), width=5, height=6, spared=1, prize=2.0)

    def after(flight, lamps=(0, 1, 3), hand=2, move=0):
        # Its next place is 5 on a ring of 8, so it has bounced back from column 4 to 3.
        lit = jnp.isin(jnp.arange(8), jnp.array(lamps))
        state = JuggleState(hand, jnp.array([4, 0]), jnp.array([flight, 5]), lit, 0)
        return env.step(task, state, move + 1, KEY)

    for lamps, reward, left in (
        ((0, 1, 3), 2, [0, 1]),
        ((0, 1, 2), 0, [0, 1, 2]),
        ((0, 3), 2, [0, 1, 2, 3, 4]),
    ):
        step = after(5, lamps)
        assert (step.reward, np.flatnonzero(step.state.lamps).tolist()) == (reward, left)
    assert [after(11, move=x).terminated for x in (-1, 0, 1)] == [True, True, False]
    assert (after(11, hand=3).state.courses[0], after(11, move=1).state.courses[0]) == (5, 6)
    rising = after(2)
    shown = [(0, 2, 0), (2, 4, 1), (3, 3, 0), (7, 0, 1), (7, 1, 1), (7, 3, 1)]
    assert (rising.reward, rising.terminated) == (0, False)
    np.testing.assert_array_equal(np.argwhere(rising.observation), shown)


def test_only_the_sign_tells_a_signposts_roads_apart():
    for task in make_env("hidden/train/signpost").tasks:
        ways = task.process.num_actions
        length = task.process.horizon // (2 * ways)
        roads = task.observation[: ways * length].reshape(ways, length, -1)
        [sign] = np.flatnonzero((roads != roads[0]).any(axis=(0, 2)))
        assert sign < length - 1
        assert task.scores.optimal == pytest.approx(1)


def test_a_harvests_episodes_end_by_themselves_and_a_short_horizon_often_chooses_wrongly():
    wrong = 0
    for task in (tasks := make_env("hidden/train/harvest").tasks):
        process, paid = task.process, []
        for crop in range(process.num_actions):
            state, rewards, ended = 0, [], False
            while not ended:
                rewards.append(process.reward[state, crop])
                ended, state = process.terminal[state, crop], process.next_state[state, crop]
                assert len(rewards) <= process.horizon
            paid.append((sum(rewards), np.dot(rewards, 0.97 ** np.arange(len(rewards)))))
        assert max(paid)[0] <= task.scores.optimal + 1e-5
        wrong += len({*np.argmax(paid, axis=0)}) > 1
    assert wrong > len(tasks) / 2
