"""An accelerator's path gives a CPU's results, and never waits for the host inside a rollout."""

import contextlib
import threading
import time

import gymnax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tiny

import disco
from disco._src.agents import rollout
from disco._src.core.trees import is_key
from disco._src.envs import batch, host_calls, spreading
from disco._src.envs.adapters import seaquest
from disco._src.envs.base import action_space_of
from disco._src.evaluation.lifetimes import scoring
from disco._src.maths import loops
from disco._src.runtime.gpu import cards, compiler

KEY = jax.random.key(0)
FIRST = jnp.int32(0)
RULE = tiny.Reinforce()
PARAMS = RULE.init_params(KEY)
AGENT = disco.AgentSettings.from_dict(tiny.get_config()["agent"])
slow = pytest.mark.slow


class Walk(disco.Environment):
    """Episodes of widely different lengths, with a costly reset and a branch on the task."""

    num_actions = 2
    costly_reset = True

    def sample_task(self, key):
        return jax.random.bernoulli(key)

    def reset(self, task, key):
        place = jax.random.randint(key, (), 1, 4)
        return place, place[None] / 4

    def step(self, task, state, action, key):
        place = state + action - jax.random.bernoulli(key, 0.6)
        reward = jax.lax.cond(task, jnp.sin, jnp.cos, place / 1)
        return disco.Step(place, place[None] / 4, reward, place == 0, place == 7)


def make(name):
    if name == "walk":
        return Walk()
    if not name.startswith(("gymnax/", "generated/")):
        pytest.importorskip(name.partition("/")[0])
    return disco.make_env(name)


def uniform(env):
    size = action_space_of(env).policy_size
    return lambda observation, first, memory: (jnp.zeros((len(first), size)), memory)


@contextlib.contextmanager
def on(backend):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(jax, "default_backend", lambda: backend)
        yield


@pytest.mark.parametrize(
    ("name", "length", "bytes_ahead"),
    [
        ("walk", 40, 2**20),
        ("walk", 40, 0),
        ("gymnax/Snake-misc", 40, 0),
        ("pgx/leduc_holdem", 20, 2**20),
        pytest.param("pgx/backgammon", 300, 0, marks=slow),
        pytest.param("gymnax/Asterix-MinAtar", 300, 0, marks=slow),
        pytest.param("jumanji/Game2048-v1", 200, 2**25, marks=slow),
    ],
)
def test_both_paths_play_the_same_steps(monkeypatch, name, length, bytes_ahead):
    monkeypatch.setattr(batch, "MOST_BYTES_AHEAD", bytes_ahead)
    env = make(name)

    def played(backend):
        def play(key):
            task = env.sample_task(key)
            actor = rollout.start(env, task, 16, key)
            return rollout.collect(env, task, uniform(env), actor, length, key)

        with on(backend):
            leaves = jax.tree.leaves(found := jax.jit(play)(KEY))
        assert found[2].number > 0
        return [jax.random.key_data(x) if is_key(x) else x for x in leaves]

    for found, expected in zip(played("gpu"), played("cpu"), strict=True):
        np.testing.assert_allclose(found, expected, rtol=1e-5)


@pytest.mark.parametrize("name", ["gymnax/Asterix-MinAtar", "jumanji/Game2048-v1", "pgx/go_9x9"])
def test_a_librarys_own_loop_gets_a_known_length(name):
    env = make(name)
    state, _ = jax.eval_shape(env.reset, None, KEY)

    def has_open_loop(backend):
        with on(backend):
            return "while[" in str(jax.make_jaxpr(lambda x: env.step(None, x, FIRST, KEY))(state))

    assert has_open_loop("cpu") and not has_open_loop("gpu")


def test_a_loop_is_bounded_wherever_it_is_nested():
    def halvings(x):
        def count(n):
            return jax.lax.while_loop(
                lambda c: c[0] > x[0], lambda c: (c[0] // 2, c[1] + 1), (n, 0)
            )

        inner = jax.jit(lambda n: jax.lax.cond(n > 0, lambda: count(n)[1], lambda: -1))
        return jax.lax.map(inner, x)

    x = jnp.array([1, 0, 2, 9, 255])
    with on("gpu"):
        assert loops.bounded(halvings, 7)(x).tolist() == [0, -1, 1, 3, 7]
        assert loops.bounded(halvings, 2)(x).tolist() == [0, -1, 1, 2, 2]


@pytest.mark.parametrize("max_steps", [5, 21, 1000])
def test_scores_are_those_of_one_step_after_another(max_steps):
    env, episodes = Walk(), 150

    def score(key):
        arguments = env, jnp.bool_(True), uniform(env), None, episodes, max_steps, key
        return scoring.score_episodes(*arguments)

    def obvious(key):
        start_key, play_key = jax.random.split(key)
        actor = rollout.start(env, True, episodes, start_key, None, 1)
        running, returns = np.ones(episodes, bool), np.zeros(episodes)
        for number in range(max_steps):
            actor, step, _ = one_step(actor, jax.random.fold_in(play_key, number))
            returns += running * np.asarray(step.reward[0])
            if not (running := running & np.asarray(step.continues[0])).any():
                break
        return returns.mean(), running.sum()

    @jax.jit
    def one_step(actor, key):
        return rollout.collect(env, True, uniform(env), actor, 1, key, group_size=1)

    keys = jax.random.split(KEY, 2)
    expected = np.transpose([obvious(key) for key in keys])
    assert (expected[1] > 0).all() == (max_steps < 1000)
    for backend in ("cpu", "gpu"):
        with on(backend):
            found = jax.jit(jax.vmap(lambda key: score(key)))(keys)
        np.testing.assert_allclose(found, expected, rtol=1e-5)


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="an accelerator steps all")
def test_a_cpu_does_not_step_the_episodes_that_have_ended():
    env, rows = Walk(), []

    def policy(observation, first, memory):
        jax.debug.callback(lambda: rows.append(len(first)))
        return jnp.zeros((len(first), 2)), memory

    jax.jit(lambda: scoring.score_episodes(env, True, policy, None, 1000, 1000, KEY))()
    jax.effects_barrier()
    in_blocks, _ = sum(rows), rows.clear()
    actor = rollout.start(env, True, 1000, jax.random.split(KEY)[0], None, 1)
    play_key = jax.random.split(KEY)[1]
    jax.jit(lambda: scoring.score_policy(env, True, policy, actor, 1000, play_key, False, 1))()
    jax.effects_barrier()
    assert in_blocks < sum(rows) / 3


@pytest.mark.skipif(not compiler.is_installed(), reason="needs the extra cards")
@pytest.mark.parametrize(
    ("name", "size"),
    [
        ("walk", 1),
        pytest.param("pgx/tic_tac_toe", 2, marks=slow),
        pytest.param("gymnax/Snake-misc", 1, marks=slow),
        pytest.param("generated/train", 2, marks=slow),
    ],
)
def test_no_lifetime_waits_inside_a_rollout(name, size):
    with cards.absent("h100"):
        evaluator = disco.Evaluator(make(name), RULE, AGENT)
        _, *calls = evaluator.calls(PARAMS, size, shares_weights=True)
        training, scored = (x.program.cost(*x.arguments).launches for x in calls)
    # One look after each rollout, and one after each stretch of scoring.
    for launches in (training, scored):
        assert [(x.kind, x.times, x.in_rollout) for x in launches.waits] == [("loop", 1, False)]


@pytest.mark.parametrize("overlap", [False, True])
def test_a_batch_steps_its_host_environments_in_one_call(monkeypatch, overlap):
    def run(backend):
        agent = AGENT.updated({"overlap": overlap})
        with on(backend):
            scoring_settings = disco.ScoringSettings(episodes=3)
            evaluator = disco.Evaluator(env, RULE, agent, scoring_settings)
            results = evaluator.run(PARAMS, range(3), 160)
        return [[x.score, *x.curve_returns] for x in results]

    def counted(function, items):
        sizes.append(len(items))
        return spread(function, items)

    env, sizes = disco.make_env("gymnasium/CartPole-v1"), []
    expected = run("cpu")
    spread = env.spreader.map
    monkeypatch.setattr(env.spreader, "map", counted)
    np.testing.assert_allclose(run("gpu"), expected)
    assert len(np.unique(np.nan_to_num(expected), axis=0)) == 3
    assert set(sizes) == {3} and len(sizes) > 160 // AGENT.num_envs
    assert not env.running


def test_nested_batches_make_one_call():
    calls = []

    def add(agents):
        calls.append(len(agents))
        return [x + y for x, y in agents]

    def one(x, y):
        return host_calls.call(add, jax.ShapeDtypeStruct((), jnp.int32), x, y)

    table = jax.vmap(jax.vmap(one, (None, 0)), (0, None))(10 * jnp.arange(2), jnp.arange(3))
    assert (table.tolist(), calls) == ([[0, 1, 2], [10, 11, 12]], [6])


@pytest.mark.parametrize("seconds_in_threads", [0, 2])
def test_environments_step_in_threads_only_where_that_is_faster(monkeypatch, seconds_in_threads):
    clock = []

    def step(item):
        is_in_turn = threading.current_thread() is threading.main_thread()
        clock.append(1 if is_in_turn else seconds_in_threads)
        return item, is_in_turn

    monkeypatch.setattr(time, "perf_counter", lambda: sum(clock))
    spreader = spreading.Spreader()
    *_, last = (spreader.map(step, "abc") for _ in range(40))
    assert last == [(item, seconds_in_threads > 1) for item in "abc"]


def test_seaquests_hits_are_gymnaxs():
    rng = np.random.default_rng(0)
    bullets, targets = (rng.integers(-1, 11, (200, 100, width)) for width in (3, 5))
    counts = rng.integers(0, 101, (2, 200))
    arguments = bullets, counts[0], targets, counts[1]
    theirs = gymnax.environments.minatar.seaquest_helpers.collide_bullets
    expected, found = (jax.jit(jax.vmap(x))(*arguments) for x in (theirs, seaquest.collide))
    assert expected[-1].max() > 10
    jax.tree.map(np.testing.assert_array_equal, found, expected)

    def compares_all_pairs(env, step):
        state, _ = env.reset(None, KEY)
        return "[100,100]" in str(jax.make_jaxpr(step)(state))

    env = disco.make_env("gymnax/Seaquest-MinAtar")
    plain, params = gymnax.make("Seaquest-MinAtar")
    assert not compares_all_pairs(env, lambda state: env.step(None, state, 0, KEY))
    assert compares_all_pairs(env, lambda state: plain.step_env(KEY, state, 0, params))
