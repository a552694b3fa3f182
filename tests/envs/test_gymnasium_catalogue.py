"""Every space and stock wrapper of the installed Gymnasium is served rightly, or refused."""

import functools
import importlib.util
import inspect

import gymnasium
import gymnax
import jax
import numpy as np
import pytest
from builders import KEY, uniform_policy
from gymnasium import spaces, wrappers
from gymnax.wrappers import GymnaxToGymWrapper, purerl

from disco import InputError, make_env
from disco._src.agents import rollout
from disco._src.envs.base import action_space_of
from disco._src.evaluation.lifetimes.scoring import score_episodes

UNIT = spaces.Box(-1, 1, (2,))
NO_SHAPE = "which has no set shape"
# For each class: examples, and the words of its refusal if it has one.
SPACES = {
    "Box": [
        UNIT,
        spaces.Box(0, 5e6, ()),
        spaces.Box(-np.inf, np.inf, (2, 2), np.float64),
        spaces.Box(-1, 2, (2,), np.int64),
        spaces.Box(0, 1, (2,), np.uint8),
        spaces.Box(0, 1, (2,), bool),
    ],
    "Discrete": [spaces.Discrete(3, start=-1)],
    "MultiBinary": [spaces.MultiBinary([2, 2]), spaces.MultiBinary(13)],
    "MultiDiscrete": [spaces.MultiDiscrete([[2, 3]], start=[[1, -1]])],
    "Tuple": [
        spaces.Tuple([spaces.Discrete(2), spaces.Discrete(3, start=4)]),
        spaces.Tuple([UNIT, spaces.Box(5, 6, ())]),
        spaces.Tuple([UNIT, spaces.Discrete(3)]),
    ],
    "Dict": [
        spaces.Dict(
            z=spaces.Tuple([spaces.MultiBinary(2), spaces.Box(5, 6, (1, 2))]),
            a=spaces.Dict(speed=UNIT, gear=spaces.MultiDiscrete([2, 3])),
        )
    ],
    "OneOf": [spaces.OneOf([spaces.Discrete(2), UNIT])],
    "Text": [spaces.Text(3)],
    "Sequence": [spaces.Sequence(UNIT), spaces.Tuple([UNIT, spaces.Sequence(UNIT)])],
    "Graph": [spaces.Graph(UNIT, None)],
    "Space": [spaces.Space()],
}
REFUSED_SPACES = {"Text", "Sequence", "Graph", "Space"}
EXAMPLES = [(name, space) for name, examples in SPACES.items() for space in examples]
every_space = pytest.mark.parametrize(("name", "space"), EXAMPLES, ids=[x for x, _ in EXAMPLES])


class Echo(gymnasium.Env):
    """Shows `shown`, and keeps the actions that it is given."""

    def __init__(self, observation_space, action_space, shown, taken):
        self.observation_space = observation_space
        self.action_space = action_space
        self.shown = shown
        self.taken = taken

    def reset(self, seed=None, options=None):
        return self.shown[-1], {}

    def step(self, action):
        self.taken.append(action)
        return self.shown[-1], 0.0, False, False, {}


def test_the_tables_decide_everything_that_gymnasium_has():
    members = vars(spaces).items()
    classes = {x for x, kind in members if inspect.isclass(kind) and issubclass(kind, spaces.Space)}
    assert classes <= SPACES.keys()
    assert {*wrappers.__all__} - {"vector"} <= WRAPPERS.keys() | REFUSED_WRAPPERS.keys()


@every_space
def test_a_space_of_actions_is_explored_whole_or_refused(name, space):
    taken = []

    def build():
        return Echo(spaces.Discrete(1), space, [0], taken)

    if name in REFUSED_SPACES:
        with pytest.raises(InputError, match=NO_SHAPE):
            make_env(build)
        return
    env = make_env(build)
    taken.clear()
    width = action_space_of(env).policy_size
    actor = rollout.start(env, None, 200, KEY)

    def policy(observation, first, memory):
        return np.zeros((200, width), np.float32), None

    jax.block_until_ready(jax.jit(lambda: rollout.collect(env, None, policy, actor, 1, KEY))())
    assert len(taken) == 200
    assert all(map(space.contains, taken))
    flat = np.array([spaces.flatten(space, action) for action in taken], float)
    whole = spaces.flatten_space(space)
    if whole.is_bounded():
        assert (flat.min(axis=0) == whole.low).all()
        assert (flat.max(axis=0) == whole.high).all()
    assert (flat.std(axis=0) > 0).all()


@every_space
def test_a_space_of_observations_loses_nothing_or_is_refused(name, space):
    if name in REFUSED_SPACES:
        with pytest.raises(InputError, match=NO_SHAPE):
            make_env(lambda: Echo(space, spaces.Discrete(2), [None], []))
        return
    space.seed(0)
    shown = [space.sample()]
    copies = make_env(lambda: Echo(space, spaces.Discrete(2), shown, [])).open(1)
    pairs = set()
    for _ in range(30):
        shown.append(space.sample())
        seen = np.concatenate([x.ravel() for x in jax.tree.leaves(copies.reset(0).observation)])
        pairs.add((spaces.flatten(space, shown[-1]).tobytes(), seen.tobytes()))
    assert 1 < len(pairs) == len({x for x, _ in pairs}) == len({x for _, x in pairs})


class Game(gymnasium.Env):
    """Pays 5 at each of its 4 steps, so that every episode scores 20."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 30}  # noqa: RUF012
    render_mode = "rgb_array"

    def __init__(self, observation_space=UNIT, action_space=UNIT):
        self.observation_space = observation_space
        self.action_space = action_space

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(int(self.np_random.integers(1000)))
        self.time = 0
        return self.observation_space.sample(), {}

    def step(self, action):
        assert self.action_space.contains(action)
        self.time += 1
        return self.observation_space.sample(), 5.0, self.time == 4, False, {}

    def render(self):
        return np.full((8, 8, 3), self.time, np.uint8)


def screen():
    return Game(spaces.Box(0, 255, (8, 8, 3), np.uint8))


def pong(**options):
    pytest.importorskip("ale_py")
    game = gymnasium.make("ale_py:ALE/Pong-v5", frameskip=1, max_episode_steps=50)
    return wrappers.AtariPreprocessing(game, **options)


def bare(name, **attributes):
    """The wrapper without its constructor, which may need a library that is not installed."""
    kind = vars(wrappers).get(name) or type(name, (gymnasium.Wrapper,), {})
    wrapper = kind.__new__(kind)
    gymnasium.Wrapper.__init__(wrapper, Game())
    vars(wrapper).update(attributes)
    return wrapper


# Each makes a game that scores 20, unless SCORES says otherwise.
WRAPPERS = {
    "AddRenderObservation": lambda kind: kind(Game(), render_only=False),
    "AddWhiteNoise": lambda kind: wrappers.AddRenderObservation(kind(Game(), 0.5)),
    "ArrayConversion": lambda kind: kind(Game(), np, np),
    "AtariPreprocessing": lambda kind: pong(),
    "Autoreset": lambda kind: kind(Game()),
    "ClipAction": lambda kind: kind(Game()),
    "ClipReward": lambda kind: kind(Game(), -1, 1),
    "DelayObservation": lambda kind: kind(Game(), 2),
    "DiscretizeAction": lambda kind: kind(Game(), 3),
    "DiscretizeObservation": lambda kind: kind(Game(), 3),
    "DtypeObservation": lambda kind: kind(screen(), np.float32),
    "FilterObservation": lambda kind: kind(Game(spaces.Dict(a=UNIT, b=spaces.Text(2))), ["a"]),
    "FlattenObservation": lambda kind: kind(screen()),
    "FrameStackObservation": lambda kind: kind(screen(), 3),
    "GrayscaleObservation": lambda kind: kind(screen()),
    "JaxToNumpy": lambda kind: kind(wrappers.ArrayConversion(Game(), np, jax.numpy)),
    "MaxAndSkipObservation": lambda kind: kind(wrappers.ClipReward(Game(), 0, 1), 3),
    "NormalizeObservation": lambda kind: kind(Game()),
    "NormalizeReward": lambda kind: kind(Game()),
    "ObstructView": lambda kind: wrappers.AddRenderObservation(kind(Game(), 0.5, 2)),
    "OrderEnforcing": lambda kind: kind(Game()),
    "PassiveEnvChecker": lambda kind: kind(Game()),
    "RecordEpisodeStatistics": lambda kind: kind(wrappers.NormalizeReward(Game())),
    "RenderCollection": lambda kind: kind(Game()),
    "RepeatAction": lambda kind: kind(Game(), 3),
    "RescaleAction": lambda kind: kind(Game(), np.float32([0, 0]), np.float32([4, 4])),
    "RescaleObservation": lambda kind: kind(Game(), np.float32([0, 0]), np.float32([4, 4])),
    "ReshapeObservation": lambda kind: kind(Game(), (1, 2)),
    "ResizeObservation": lambda kind: kind(screen(), (6, 6)),
    "StickyAction": lambda kind: kind(Game(), 0.5),
    "TimeAwareObservation": lambda kind: kind(wrappers.TimeLimit(Game(), 9)),
    "TimeLimit": lambda kind: kind(Game(), 3),
    "TransformAction": lambda kind: kind(Game(), np.negative, None),
    "TransformObservation": lambda kind: kind(Game(), np.negative, None),
    "TransformReward": lambda kind: kind(Game(), lambda reward: reward / 100),
}
SCORES = {"TimeLimit": 15, "AtariPreprocessing": 0}
NEEDS = {
    "ArrayConversion": "array_api_compat",
    "JaxToNumpy": "array_api_compat",
    "AtariPreprocessing": "cv2",
    "ResizeObservation": "cv2",
}
REFUSED_WRAPPERS = {
    "HumanRendering": "a window for every copy",
    "RecordVideo": "write the same files",
    "JaxToTorch": "PyTorch's tensors",
    "NumpyToTorch": "PyTorch's tensors",
}


def score_of(env, episodes=3):
    width = action_space_of(env).policy_size

    def policy(observation, first, memory):
        return np.zeros((episodes, width), np.float32), None

    score = jax.jit(lambda: score_episodes(env, None, policy, None, episodes, 100, KEY))()
    score = jax.device_get(score)
    env.raise_if_failed()
    return score


@pytest.mark.parametrize("name", WRAPPERS)
def test_a_wrapper_leaves_the_score_the_games_own(name):
    if name in NEEDS and not importlib.util.find_spec(NEEDS[name]):
        pytest.skip(f"Gymnasium needs {NEEDS[name]} for it")
    env = make_env(lambda: WRAPPERS[name](getattr(wrappers, name)))
    assert score_of(env) == (SCORES.get(name, 20), 0)
    assert env.needs_statistics == (name == "NormalizeObservation")


@pytest.mark.parametrize(
    ("name", "attributes", "words"),
    [
        *[(name, {"recorded_frames": []}, words) for name, words in REFUSED_WRAPPERS.items()],
        ("AtariPreprocessing", {"terminal_on_life_loss": True}, "that of one life"),
        ("EpisodicLifeEnv", {}, "that of one life"),
    ],
)
def test_a_wrapper_that_cannot_be_served_is_refused(name, attributes, words):
    with pytest.raises(InputError, match=words):
        make_env(lambda: bare(name, window=None, recording=False, **attributes))


def test_every_wrapper_of_a_vector_is_refused_with_it():
    for name in wrappers.vector.__all__:
        if kind := vars(wrappers.vector).get(name):
            assert issubclass(kind, gymnasium.vector.VectorEnv)
    with pytest.raises(InputError, match="give a single one"):
        make_env(lambda: wrappers.vector.NormalizeObservation(gymnasium.make_vec("CartPole-v1")))


def test_a_reward_wrapper_is_what_the_rule_sees_and_may_be_what_is_scored():
    def build():
        return wrappers.ClipReward(Game(action_space=spaces.Discrete(2)), -1, 1)

    env = make_env(build)
    actor = rollout.start(env, None, 1, KEY)
    _, seen, episodes = rollout.collect(env, None, uniform_policy(env), actor, 4, KEY)
    assert seen.reward.ravel().tolist() == [1] * 4
    assert episodes == (20, 1)
    assert score_of(make_env(build, score_wrapped=True)) == (4, 0)
    normalized = make_env(lambda: wrappers.NormalizeReward(build()), score_wrapped=True)
    assert score_of(normalized) == (4, 0)


def test_clip_action_does_not_hide_the_bounds():
    env = make_env(lambda: wrappers.ClipAction(Game(action_space=spaces.Box(10, 20, (1,)))))
    assert (env.action_space.low, env.action_space.high) == ((10,), (20,))


def test_gymnaxs_wrappers_are_never_bypassed_and_the_one_for_gymnasium_serves():
    game, params = gymnax.make("CartPole-v1")
    for kind in (purerl.FlattenObservationWrapper, purerl.LogWrapper, purerl.StickyActionWrapper):
        with pytest.raises(InputError, match="it is gymnax's"):
            make_env(functools.partial(kind, game))
    short = params.replace(max_steps_in_episode=3)
    assert score_of(make_env(lambda: GymnaxToGymWrapper(game, short)), 1) == (3, 0)
