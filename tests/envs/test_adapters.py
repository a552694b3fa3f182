"""One contract, for the environments of every library."""

import functools
import itertools
import operator
import sys
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from builders import KEY, RULES, assert_close, assert_identical, play, uniform_policy

from disco import Agent, AgentSettings, InputError, make_env
from disco._src.agents import rollout
from disco._src.envs import suites
from disco._src.evaluation.lifetimes.scoring import score_policy

LIMIT, LENGTH, WIDTH = 5, 3, 4
ATARI = "noop_max=0,use_fire_reset=False,num_threads=1"
LIMITED = {
    "gymnax": f"gymnax/CartPole-v1:max_steps_in_episode={LIMIT}",
    "gymnasium": f"gymnasium/CartPole-v1:max_episode_steps={LIMIT}",
    "atari": f"atari/pong:max_num_frames_per_episode={4 * LIMIT},{ATARI}",
    "craftax": f"craftax/Craftax-Classic-Symbolic-v1:max_timesteps={LIMIT}",
    "jumanji": f"jumanji/Snake-v1:time_limit={LIMIT}",
}
PACKAGES = {"atari": "ale_py", "craftax": "craftax", "jumanji": "jumanji", "xminigrid": "xminigrid"}
PACKAGES |= {"pgx": "pgx", "playground": "mujoco_playground"}
AGENT = AgentSettings().updated(
    {
        "network": {"image_encoder": "flat", "torso": 4, "memory_size": 3, "head_deviation": 1.0},
        "num_envs": WIDTH,
        "rollout_length": LENGTH,
        "reward_scale": 0.01,
    }
)
every_library = pytest.mark.parametrize(
    "library", [pytest.param(x, marks=pytest.mark.slow) if x == "craftax" else x for x in LIMITED]
)


def load(name):
    if package := PACKAGES.get(name.partition("/")[0]):
        pytest.importorskip(package)
    return make_env(name)


class Life(NamedTuple):
    agent: Agent
    step: object
    states: list  # Before each rollout, and after the last.
    experiences: list
    whole: object  # The rollouts, joined.


@functools.cache
def life(library):
    """Four rollouts of a recurrent agent that learns as it goes: two episodes and their fillers."""
    agent = Agent(load(LIMITED[library]), RULES["ppo"], AGENT)
    step = jax.jit(functools.partial(agent.step, {}, None))
    states, experiences = [jax.device_get(jax.jit(agent.init)(None, KEY))], []
    for key in jax.random.split(KEY, 4):
        state, experience = jax.device_get(step(states[-1], key))
        states.append(state)
        experiences.append(experience)
    parts = [experience.rollout for experience in experiences]
    whole = jax.tree.map(lambda *xs: np.concatenate([x[:LENGTH] for x in xs]), *parts)
    return Life(agent, step, states, experiences, whole)


def in_every_column(pattern):
    return np.tile(np.array([step == "1" for step in pattern])[:, None], WIDTH)


@every_library
def test_a_time_limit_is_a_truncation_and_then_a_filler(library):
    whole = life(library).whole
    assert_identical(whole.truncated, in_every_column("000010000010"))
    assert_identical(whole.valid, in_every_column("111110111110"))
    assert_identical(whole.first, in_every_column("100000100000"))
    assert not whole.terminated.any()
    assert whole.reward.dtype == np.float32
    assert not whole.reward[~whole.valid].any()


def follows(library, before, after):
    """Whether the observations [B, ...] `after` can be one step on from those `before`."""
    if library == "atari":
        return np.array_equal(after[..., :-1], before[..., 1:]) and after[..., 0].any()
    if library == "craftax":
        return (after[:, -2] > before[:, -2]).all()  # The day is getting brighter.
    if library == "jumanji":
        heads = [np.argwhere(x["grid"][..., 1])[:, 1:] for x in (before, after)]
        return (np.abs(heads[1] - heads[0]).sum(axis=-1) == 1).all()
    return np.allclose(after[:, 0], before[:, 0] + 0.02 * before[:, 1], atol=1e-6)  # x += v dt


@every_library
def test_the_final_observation_is_kept(library):
    last, final, opening = (
        jax.tree.map(operator.itemgetter(row), life(library).whole.observation)
        for row in (LIMIT - 1, LIMIT, LIMIT + 1)
    )
    assert follows(library, last, final)
    assert not follows(library, last, opening)


@every_library
def test_each_rollout_starts_where_the_last_one_ended(library):
    parts = [experience.rollout for experience in life(library).experiences]
    for early, late in itertools.pairwise(parts):
        ends = jax.tree.map(lambda x: x[-1], (early.observation, early.first, early.action_mask))
        starts = jax.tree.map(lambda x: x[0], (late.observation, late.first, late.action_mask))
        assert_identical(ends, starts)


@every_library
def test_logged_returns_are_raw_span_rollouts_and_are_missing_until_an_episode_ends(library):
    _, _, _, experiences, whole = life(library)
    assert [experience.episodes.number for experience in experiences] == [0, WIDTH, 0, WIDTH]
    totals = [experience.episodes.total_return for experience in experiences]
    assert_close(totals, [0, whole.reward[:6].sum(), 0, whole.reward[6:].sum()])
    assert "CartPole" not in LIMITED[library] or totals[1] == LIMIT * WIDTH
    for experience in experiences:
        assert_close(experience.updates.batch.reward[0], 0.01 * experience.rollout.reward)


@every_library
def test_the_learner_sees_the_actors_logits_and_stays_finite(library):
    agent, _, states, experiences, whole = life(library)
    unroll = jax.jit(agent.network.unroll)
    for state, (batch, _, _) in zip(states, experiences, strict=False):
        logits = unroll(state.learner.params, batch.observation, batch.first, batch.memory)[
            "logits"
        ]
        legal = True if batch.action_mask is None else batch.legal_actions
        assert_close(np.where(legal, logits[:-1], -1e9), batch.behaviour_logits, 1e-4)
    before, after = (states[i].learner.params.unpack()["head_value"]["w"] for i in (0, -1))
    assert np.isfinite(after).all()
    assert (after != before).any()
    if whole.action_mask is not None:
        assert np.take_along_axis(whole.action_mask, whole.action[..., None], -1)[whole.valid].all()


# Craftax compiles for longer than the others together, and scoring has no case for it.
@pytest.mark.parametrize("library", [name for name in LIMITED if name != "craftax"])
def test_scoring_plays_one_episode_each_and_stops_at_the_cap(library):
    env = life(library).agent.env

    @jax.jit
    def score(actor, cap):
        return score_policy(env, None, uniform_policy(env), actor, cap, KEY)

    actor = life(library).states[0].actor
    (capped, unfinished), (whole, none) = score(actor, 3), score(actor, 100)
    assert (unfinished, none) == (WIDTH, 0)
    assert "CartPole" not in LIMITED[library] or (capped, whole) == (3, LIMIT)


def always_left(observation, first, memory):
    return jnp.tile(jnp.array([100.0, 0.0]), (len(first), 1)), memory


@pytest.mark.parametrize("library", ["gymnax", "gymnasium"])
def test_cartpole_left_to_fall_is_terminated_and_costs_no_step(library):
    _, batch, episodes = play(load(f"{library}/CartPole-v1"), 30, 4, always_left)
    assert episodes.number == batch.terminated.sum() >= 8
    assert batch.valid.all()
    assert (batch.reward == 1).all()
    assert_identical(batch.first[1:], batch.terminated)
    assert np.abs(batch.observation[batch.first]).max() <= 0.05


def test_death_in_craftax_is_a_termination_that_opens_a_new_world():
    _, step, states, _, _ = life("craftax")
    state = states[0]
    health = np.array([9, 0, 0, 9], np.int32)
    game = state.actor.env_state.replace(player_health=health)
    after, (batch, _, _) = step(state._replace(actor=state.actor._replace(env_state=game)), KEY)
    assert batch.terminated[0].tolist() == batch.first[1].tolist() == [False, True, True, False]
    assert batch.valid.all()
    assert after.actor.env_state.timestep.tolist() == [3, 2, 2, 3]
    assert (after.actor.env_state.map[1] != after.actor.env_state.map[2]).mean() > 0.1


def test_a_jumanji_game_ends_when_its_mask_says_so_and_never_by_an_illegal_move():
    _, batch, episodes = play(load("jumanji/TSP-v1"), 40, 2)
    assert np.flatnonzero(batch.terminated[:, 0]).tolist() == [19, 39]
    assert sorted(batch.action[:20, 0].tolist()) == list(range(20))
    assert batch.action_mask[:21, 0].sum(axis=-1).tolist() == [*range(20, 0, -1), 20]
    assert episodes.number == 4


def test_a_jumanji_action_of_several_parts_follows_its_mask():
    env = load("jumanji/Minesweeper-v0")
    step = jax.jit(lambda: env.step(None, env.reset(None, KEY)[0], 37, KEY))()
    assert np.argwhere(step.observation["board"] >= 0).tolist() == [[3, 7]]
    assert np.flatnonzero(~env.action_mask(None, step.state)).tolist() == [37]


def test_xminigrid_steps_as_the_library_does_and_tells_its_two_endings_apart():
    env = load("xminigrid/MiniGrid-Empty-5x5:view_size=3,max_steps=6")
    library, params = pytest.importorskip("xminigrid").make(
        "MiniGrid-Empty-5x5", view_size=3, max_steps=6
    )

    @jax.jit
    def both(actions):
        def advance(states, action):
            ours, theirs = (
                env.step(None, states[0], action, KEY),
                library.step(params, states[1], action),
            )
            return (ours.state, theirs), (ours, theirs)

        start = env.reset(None, KEY)[0], library.reset(params, KEY)
        return jax.lax.scan(advance, start, actions)[1]

    # From the top left corner, facing right: two ahead, a turn, and two ahead reach the goal.
    ours, theirs = both(np.array([0, 0, 1, 0, 0, 0]))
    assert ours.terminated[:5].tolist() == [False] * 4 + [True]
    assert_close(ours.reward[:5], [0, 0, 0, 0, 1 - 0.9 * 5 / 6])
    view = ours.observation["view"]
    kinds_and_colours = np.stack([view[..., :13].argmax(-1), view[..., 13:].argmax(-1)], axis=-1)
    assert np.array_equal(kinds_and_colours, theirs.observation)
    assert ours.observation["direction"].argmax(-1).tolist() == [1, 1, 2, 2, 2, 2]
    ours, _ = both(np.ones(6, int))
    assert (ours.truncated.tolist(), ours.terminated.any()) == ([False] * 5 + [True], False)


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("XLand-MiniGrid-R1-9x9", "pickles"),
        ("MiniGrid-Unlock:view_size=4", "must be odd"),
        ("MiniGrid-Unlock:max_steps=0", "whole number from 1"),
        ("DoorKey-8x8", "did you mean 'xminigrid/MiniGrid-DoorKey-8x8'"),
    ],
)
def test_what_xminigrid_cannot_do_is_refused(name, words):
    with pytest.raises(InputError, match=words):
        load(f"xminigrid/{name}")


def random_games(env, count, moves):
    """The openings [count], and the steps [count, moves] of a uniform policy, with no reset."""

    def advance(state, key):
        ours, theirs = jax.random.split(key)
        action = jax.random.categorical(ours, jnp.log(env.action_mask(None, state)))
        step = env.step(None, state, action, theirs)
        return step.state, step

    def game(key):
        first, rest = jax.random.split(key)
        opening = env.reset(None, first)[0]
        return opening, jax.lax.scan(advance, opening, jax.random.split(rest, moves))[1]

    return jax.device_get(jax.jit(jax.vmap(game))(jax.random.split(KEY, count)))


def test_random_tic_tac_toe_ends_as_often_as_it_should_in_each_seat():
    opening, steps = random_games(load("pgx/tic_tac_toe"), 20_000, 5)
    ours, theirs = opening.observation.sum((1, 2)).T
    assert (set(ours), set(theirs)) == ({0}, {0, 1})
    assert theirs.mean() == pytest.approx(0.5, abs=0.02)
    assert steps.terminated[:, -1].all()
    assert not steps.reward[~steps.terminated].any()
    # Of the 9! orders of moves, the opener wins 737 in 1,260, draws 160 and loses 363.
    for seat, sign in (0, 1), (1, -1):
        outcomes = sign * steps.reward.sum(1)[theirs == seat]
        shares = [np.mean(outcomes == x) for x in (1, 0, -1)]
        assert shares == pytest.approx(np.array([737, 160, 363]) / 1260, abs=0.02)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["backgammon", "sparrow_mahjong"])
def test_the_agent_moves_only_for_itself_with_long_turns_or_several_opponents(name):
    opening, steps = random_games(load(f"pgx/{name}"), 2048, 8)
    assert not opening.terminated.any()
    assert not opening.current_player.any()
    assert not steps.state.current_player[~steps.terminated].any()


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("2048", "use jumanji/Game2048-v1"),
        ("minatar-freeway", "gymnax's MinAtar"),
        ("hex:size=5", "leave out size"),
        ("connect4", "did you mean 'pgx/connect_four'"),
    ],
)
def test_what_pgx_cannot_do_is_refused(name, words):
    with pytest.raises(InputError, match=words):
        load(f"pgx/{name}")


def test_an_atari_game_has_raw_scores_and_a_filler_after_its_end():
    env = load("atari/asterix:num_threads=1")
    actor, batch, episodes = play(env, 450)
    rollout.stop(env, actor)
    assert (batch.observation.shape, batch.observation.dtype) == ((451, 1, 84, 84, 4), np.uint8)
    assert {0, 50} <= set(np.unique(batch.reward).tolist()) <= {0, 50, 100}
    end = np.flatnonzero(batch.terminated)[0]
    assert batch.valid[end : end + 3, 0].tolist() == [True, False, True]
    assert batch.first[end : end + 3, 0].tolist() == [False, False, True]
    last_end = np.flatnonzero(batch.terminated)[-1]
    assert episodes.total_return == batch.reward[: last_end + 1].sum() > 0


def test_gymnasium_knows_the_atari_ids():
    pytest.importorskip("ale_py")
    assert make_env("gymnasium/PongNoFrameskip-v4").num_actions == 6


def test_every_game_of_the_suites_exists():
    pytest.importorskip("ale_py")
    from disco._src.envs.adapters import atari as atari_adapter

    games = [name.removeprefix("atari/") for name in suites.expand(["atari"])]
    assert len(games) == 57
    assert set(games) <= set(atari_adapter.names())


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("atari/Pong", "did you mean 'atari/pong'"),
        ("atari/warlords", "unknown environment"),
        ("atari/pong:reward_clipping=True", "unknown option 'reward_clipping'"),
        ("craftax/Craftax-Classic-v1", "did you mean 'craftax/Craftax-Classic-Symbolic-v1'"),
        ("craftax/Craftax-Classic-Symbolic-v1:max_timestep=1", "did you mean 'max_timesteps'"),
        ("jumanji/Snake", "did you mean 'jumanji/Snake-v1'"),
        ("jumanji/Cleaner-v0", "it moves several agents"),
    ],
)
def test_a_wrong_game_is_explained(name, message):
    with pytest.raises(InputError, match=message):
        load(name)


@pytest.mark.parametrize(("library", "package"), PACKAGES.items())
def test_a_missing_extra_gives_its_install_command(monkeypatch, library, package):
    for module in [name for name in sys.modules if name.startswith(f"{package}.")] + [package]:
        monkeypatch.setitem(sys.modules, module, None)
    monkeypatch.delitem(sys.modules, f"disco._src.envs.adapters.{library}", raising=False)
    with pytest.raises(InputError, match=rf"-m pip install '\.\[{library}\]'"):
        make_env(f"{library}/any")


def test_atari_leaves_fire_to_the_agent():
    """Breakout serves no ball until FIRE is pressed, so nothing moves."""

    def moves(name):
        copies = load(f"atari/breakout:num_threads=1,noop_max=0{name}").open(1)
        copies.reset(0)
        screens = [copies.step(np.zeros(1, np.int32)).view.observation.copy() for _ in range(12)]
        return (screens[-1] != screens[-2]).any()

    assert not moves("")
    assert moves(",use_fire_reset=True")


def test_walls_hide_what_the_librarys_minigrid_view_hides():
    env = load("xminigrid/MiniGrid-FourRooms")
    from xminigrid.core.constants import NUM_TILES
    from xminigrid.core.observation import minigrid_field_of_view, transparent_field_of_view

    def views(key):
        state, seen = env.reset(None, key)
        whole = transparent_field_of_view(state.grid, state.agent, 7, 7)
        hidden = minigrid_field_of_view(state.grid, state.agent, 7, 7)
        return seen["view"][..., :NUM_TILES].argmax(axis=-1), hidden[..., 0], whole[..., 0]

    ours, hidden, whole = jax.jit(jax.vmap(views))(jax.random.split(KEY, 300))
    assert (ours == hidden).all()
    assert (ours != whole).any(axis=(1, 2)).mean() > 0.2


def test_a_pgx_game_that_reaches_its_move_limit_is_truncated():
    env = load("pgx/animal_shogi")
    limit = pytest.importorskip("pgx.animal_shogi").MAX_TERMINATION_STEPS

    def move(key, moves_made):
        state, _ = env.reset(None, key)
        state = state.replace(_step_count=jnp.int32(moves_made))
        return env.step(None, state, state.legal_action_mask.argmax(), key)

    moves = jax.jit(jax.vmap(move, (None, 0)))(KEY, np.array([0, limit - 2, limit - 1]))
    assert moves.truncated.tolist() == [False, True, True]
    assert not moves.terminated.any()
    assert (moves.observation[..., :12] == moves.observation[0, ..., :12]).all(axis=(1, 2, 3))[1]


def test_the_move_limits_are_pgxs_own():
    load("pgx/animal_shogi")
    from disco._src.envs.adapters.pgx import _MOVE_LIMITS

    for name, limit in _MOVE_LIMITS.items():
        module = f"pgx._src.games.{name}" if name in ("chess", "shogi") else f"pgx.{name}"
        assert limit == pytest.importorskip(module).MAX_TERMINATION_STEPS
