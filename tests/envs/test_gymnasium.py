"""Gymnasium environments as people write them: each habit is honoured, or refused with advice."""

import itertools

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces, wrappers

import disco
from disco import InputError, make_env
from experiments import evaluate, play

THREE, PAIR, UNEVEN = spaces.Discrete(3), spaces.MultiDiscrete([2, 2]), spaces.MultiDiscrete([2, 3])
ZERO = np.zeros(1, np.float32)


def written(**members):
    """An environment class that repeats `observation` and `info`, and records its actions."""

    class Mine(gymnasium.Env):
        action_space, observation_space = THREE, spaces.Box(0, 1, (1,))
        observation, info, outcome, taken = ZERO, {}, (0.0, False, False), []

        def reset(self, seed=None, options=None):
            return self.observation, self.info

        def step(self, action):
            self.taken.append(tuple(np.ravel(action).tolist()))
            return self.observation, *self.outcome, self.info

    return type("Mine", (Mine,), members)


def opened(build, count=1, **options):
    """`count` running copies, and what the agent first sees of them."""
    copies = make_env(build, **options).open(count)
    return copies, copies.reset(0)


def allowed(build, **options):
    """The actions that reach the environment when the agent tries all that it may."""
    env = make_env(build, **options)
    copies, taken = env.open(1), build().unwrapped.taken
    mask = copies.reset(0).action_mask
    taken.clear()
    for action in range(env.num_actions) if mask is None else np.flatnonzero(mask):
        copies.step(np.array([action]))
    return [action if len(action) > 1 else action[0] for action in taken]


def in_info(mask, name="action_mask", **members):
    return written(info={name: mask}, **members)


def in_method(mask, name="action_masks", **members):
    return written(**{name: lambda self: mask}, **members)


def in_observation(mask, name="action_mask", **members):
    space = spaces.Dict({"obs": spaces.Box(0, 1, (1,)), name: spaces.Box(0, 1, (len(mask),))})
    return written(observation_space=space, observation={"obs": ZERO, name: mask}, **members)


class Masker(gymnasium.Wrapper):
    def action_masks(self):
        return [True, False, True]


class Reversed(gymnasium.ActionWrapper):
    def action(self, action):
        return 2 - action


def test_an_agent_never_takes_an_action_that_action_masks_forbids():
    mine = in_method([True, False, True])
    settings = {"network": {"torso": ()}, "num_envs": 4, "rollout_length": 8}
    rule, scoring = disco.make_rule("actor_critic"), disco.ScoringSettings(max_episode_steps=1)
    agent = disco.AgentSettings().updated(settings)
    disco.Evaluator(make_env(mine), rule, agent, scoring).run({}, [0], 32)
    assert set(mine.taken) == {(0,), (2,)}


@pytest.mark.parametrize(
    "build",
    [
        in_method(np.int8([1, 0, 1])),
        lambda mine=in_method([1, 0, 1]): wrappers.TimeLimit(mine(), 9),  # noqa: B008
        lambda mine=written(): wrappers.TimeLimit(Masker(mine()), 9),  # noqa: B008
        in_method([1, 0, 1], "valid_action_mask"),
        in_method([2, 0], "legal_actions"),
        written(action_mask=np.array([True, False, True])),
        in_observation(np.float32([1, 0, 1])),
        in_observation([1, 0, 1], "mask"),
        in_info([1, 0, 1], "action_masks"),
        in_info([1, 0, 1], "avail_actions"),
        in_info({0, 2}, "valid_actions"),
        in_info([1, 1, 1], action_masks=lambda self: [1, 0, 1]),
    ],
)
def test_a_mask_is_found_wherever_a_library_puts_it(build):
    assert allowed(build) == [0, 2]
    assert allowed(build, use_action_mask=False) == [0, 1, 2]


@pytest.mark.parametrize(
    ("place", "space", "mask", "expected"),
    [
        (in_info, PAIR, ([1, 0], [1, 1]), [(0, 0), (0, 1)]),
        (in_info, UNEVEN, (np.int8([0, 1]), np.int8([1, 0, 1])), [(1, 0), (1, 2)]),
        (in_info, UNEVEN, ([0, 1], [0, 0, 0]), [(1, 0)]),
        (in_info, UNEVEN, np.array([[0, 0, 1], [1, 0, 0]]), [(0, 2), (1, 0)]),
        (in_method, PAIR, [1, 0, 1, 1], [(0, 0), (0, 1)]),
        (in_method, spaces.MultiBinary(3), [1, 1, 1, 0, 0, 1], [(0, 0, 1), (1, 0, 1)]),
        (in_observation, UNEVEN, [0, 1, 1, 0, 1], [(1, 0), (1, 2)]),
        (in_method, spaces.Discrete(3, start=-1), [1, 0, 1], [-1, 1]),
    ],
)
def test_a_mask_is_read_in_the_form_of_its_space(place, space, mask, expected):
    assert allowed(place(mask, action_space=space)) == expected


def test_a_list_of_actions_counts_from_the_spaces_start():
    space = spaces.Discrete(3, start=1)
    assert allowed(in_info([1, 2], "legal_actions", action_space=space)) == [1, 2]


def test_factored_says_how_four_flags_for_two_pairs_are_read():
    mine = in_info(np.array([1, 0, 0, 1]), action_space=PAIR)
    assert allowed(mine, factored=False) == [(0, 0), (1, 1)]
    assert opened(mine, factored=True)[1].action_mask.tolist() == [[1, 0, 0, 1]]


NESTED = spaces.Dict(a=THREE, b=spaces.Tuple([spaces.Box(0, 1, (1,)), spaces.MultiBinary(1)]))


@pytest.mark.parametrize(
    ("mask", "expected"),
    [
        ({"a": [0, 1, 1], "b": (None, [1, 0])}, [0, 1, 1, 1, 0]),
        ({"a": [0, 1, 1]}, [0, 1, 1, 1, 1]),
        ({"a": None, "b": (None, [0, 1])}, [1, 1, 1, 0, 1]),
        ([0, 1, 1, 1, 0], [0, 1, 1, 1, 0]),
    ],
)
def test_a_composites_mask_is_nested_as_it_is_or_flat(mask, expected):
    mine = in_info(mask, action_space=NESTED, step=lambda self, _: (ZERO, 0, 0, 0, self.info))
    assert opened(mine)[1].action_mask.tolist() == [[*expected, 1, 1]]


def test_a_tuples_mask_holds_for_its_combinations():
    mine = in_info((None, [0, 0, 1]), action_space=spaces.Tuple([spaces.Discrete(2), THREE]))
    assert allowed(mine) == [(0, 2), (1, 2)]


def test_a_mask_that_goes_missing_late_ends_the_run():
    def step(self, action):
        self.time = getattr(self, "time", 0) + 1
        return ZERO, 0, False, False, {} if self.time > 50 else self.info

    copies, _ = opened(in_info([1, 0, 1], step=step), check_state=False)
    for _ in range(50):
        copies.step(np.zeros(1, int))
    with pytest.raises(InputError, match="missing from a later info"):
        copies.step(np.zeros(1, int))


def test_a_mask_can_be_named():
    assert allowed(written(free=[0, 2]), use_action_mask="free") == [0, 2]
    with pytest.raises(InputError, match="no key or attribute 'fre'"):
        make_env(written(free=[0, 2]), use_action_mask="fre")


@pytest.mark.parametrize("last", [lambda: [0, 0, 0], lambda: [][0]])
def test_a_truncated_episode_needs_no_last_mask(last):
    mine = written(
        outcome=(0, False, True), action_masks=lambda self: last() if self.taken else [1, 0, 1]
    )
    copies = make_env(mine, check_state=False).open(1)
    mine.taken.clear()
    copies.reset(0)
    assert copies.step(np.zeros(1, int)).view.action_mask.all()


def test_an_action_that_is_changed_in_place_is_new_each_time():
    def step(self, action):
        self.taken.append((action.item(),))
        action *= 2
        return ZERO, 0, False, False, {}

    mine = written(action_space=spaces.Box(-1, 1, (1,)), step=step)
    assert allowed(mine, discretize=3) == [-1, 0, 1]


def test_buffers_that_all_copies_share_are_read_before_the_next_writes():
    buffer, mask = np.zeros(1, np.float32), np.ones(3, bool)

    def step(self, action):
        buffer[:], mask[:] = action, np.arange(3) == action
        return buffer, 0, False, False, {"action_mask": mask}

    view = opened(in_info(mask, step=step), 3)[0].step(np.arange(3)).view
    assert view.observation.ravel().tolist() == [0, 1, 2]
    assert view.action_mask.tolist() == np.eye(3, dtype=bool).tolist()


def screen(*shape):
    pixels = np.random.default_rng(0).integers(0, 256, shape, np.uint8)
    return written(observation_space=spaces.Box(0, 255, shape, np.uint8), observation=pixels)


@pytest.mark.parametrize(
    ("shape", "options", "first"),
    [
        *[(shape, {}, True) for shape in [(9, 84, 84), (12, 8, 8), (12, 60, 80), (2, 3, 3)]],
        *[(shape, {}, False) for shape in [(84, 84, 9), (6, 6, 12), (210, 160, 3), (3, 3, 2)]],
        ((5, 6, 7), {"channels_at": "first"}, True),
        ((3, 8, 8), {"channels_at": "last"}, False),
        ((9, 8, 8), {"channels_at": "legacy"}, False),
        ((4, 4, 16), {"channels_at": "legacy"}, True),
    ],
)
def test_channels_are_moved_last(shape, options, first):
    mine = screen(*shape)
    expected = mine.observation.transpose(1, 2, 0) if first else mine.observation
    np.testing.assert_array_equal(opened(mine, **options)[1].observation[0], expected)


@pytest.mark.parametrize(("shape", "channels"), [((5, 6, 7), 5), ((4, 4, 16), 16), ((8, 8, 8), 8)])
def test_an_unclear_image_gives_a_warning(shape, channels):
    with pytest.warns(UserWarning, match=f"read as {channels} channels.*channels_at=first"):
        assert opened(screen(*shape))[1].observation.shape[-1] == channels


def test_categories_are_one_hot_and_a_boxs_bounds_are_not_enforced():
    space = spaces.Tuple([spaces.MultiDiscrete([2, 3], start=[1, -1]), spaces.Box(0, 1, (1,))])
    hot, box = opened(written(observation_space=space, observation=([2, 0], [7])))[1].observation
    assert (hot.tolist(), box.tolist()) == ([[0, 1, 0, 1, 0]], [[7]])


@pytest.mark.parametrize("shape", [(), (1,)])
def test_a_variation_that_float32_would_round_away_is_refused(shape):
    def step(self, action):
        return np.full(shape, 1e9 + action), 0, False, False, {}

    space = spaces.Box(-np.inf, np.inf, shape, np.float64)
    copies, _ = opened(written(observation_space=space, observation=np.zeros(shape), step=step), 2)
    assert copies.step(np.array([1, 1])).view.observation.ravel().tolist() == [1e9, 1e9]
    with pytest.raises(InputError, match=r"varies about 1e\+09 by less than float32"):
        copies.step(np.array([0, 1]))


def test_a_time_limit_and_a_last_observation_in_info_are_honoured():
    info = {"TimeLimit.truncated": True, "terminal_observation": ZERO + 1}
    step = opened(written(outcome=(np.ones(1), True, False), info=info))[0].step(np.zeros(1, int))
    assert (step.reward, step.terminated, step.truncated, step.view.observation) == (1, 0, 1, 1)


def test_options_become_the_dictionary_of_an_rllib_constructor():
    def init(self, env_config):
        self.action_space = spaces.Discrete(env_config.get("size", 2))

    assert make_env(written(__init__=init)).num_actions == 2
    assert make_env(written(__init__=init), size=5).num_actions == 5
    assert make_env(written(__init__=init), env_config={"size": 4}).num_actions == 4


def showing(value, space):
    return written(observation_space=space, observation=value)


ONE, SIZES = written()(), itertools.count(2)
OLD_RESET = written(reset=lambda self: ZERO)
OLD_STEP = written(step=lambda self, action: (ZERO, 0, False, {}))
RESET, STEP = r"def reset\(self, seed=None, options=None\)", "reward, terminated, truncated, info"
REFUSED = [
    (lambda: ONE, "the same Mine object"),
    (lambda: wrappers.TimeLimit(ONE, 5), "the same Mine object"),
    (written(__init__=lambda self: setattr(self, "inner", ONE)), "the same Mine object"),
    (ONE, r"write `lambda: MyEnv\(\)`"),
    (OLD_RESET, RESET),
    (written(reset=lambda self, seed: (ZERO, {})), RESET),
    (written(reset=lambda self, seed=None: ZERO), RESET),
    (lambda: wrappers.TimeLimit(written(reset=lambda self, seed=None: (ZERO, {}))(), 5), RESET),
    (OLD_STEP, STEP),
    (lambda: wrappers.TimeLimit(OLD_STEP(), 5), STEP),
    (lambda: gymnasium.make_vec("CartPole-v1", 2), "give a single one"),
    (type("ParallelEnv", (), {}), "several agents"),
    (type("MultiAgentEnv", (written(),), {}), "several agents"),
    (type("Env", (), {"step": None}), "shimmy"),
    (written(action_space=3), "from gymnasium.spaces"),
    (lambda: written(action_space=spaces.Discrete(next(SIZES)))(), "action space changes"),
    (written(outcome=(None, False, False)), "the reward must be one finite number, not None"),
    (written(outcome=(np.nan, False, False)), "the reward must be one finite number"),
    (written(outcome=(np.ones(2), False, False)), "the reward must be one finite number"),
    (written(outcome=(0, {"__all__": False}, False)), "terminated must be one"),
    (showing(-1, THREE), r"observation is -1, outside Discrete\(3\)"),
    (showing(0.5, THREE), "observation is 0.5, outside"),
    (showing([2, 0], UNEVEN), r"observation is \[2, 0\], outside"),
    (showing({"a": None}, spaces.Dict(a=THREE)), r"observation\['a'\] is None"),
    (showing({}, spaces.Dict(a=THREE)), r"must have its space's parts \['a'\]"),
    (showing([np.nan], spaces.Box(0, 1, (1,))), "holds NaN"),
    (showing(np.full((2, 2), 0.5), spaces.Box(0, 255, (2, 2), np.uint8)), "0.5, which does not"),
    (showing(np.array([-1]), spaces.Box(0, 255, (1,), np.uint8)), "-1, which does not fit"),
    (showing(np.array([2**40]), spaces.Box(0, 2**50, (1,), np.int64)), "does not fit in int32"),
    (in_info([1, 0, 0, 1], action_space=PAIR), "factored=False if it holds a flag for each"),
    (written(valid_actions=[0, 2]), "use_action_mask=valid_actions"),
    (in_info(["up"], "legal_moves"), "cannot be read as an action mask"),
    (in_info([1, 0, 1], step=lambda *_: (ZERO, 0, 0, 0, {})), "missing from a later info"),
    (written(step=lambda *_: (ZERO, 0, 0, 0, {"legal_moves": [0]})), "from reset on"),
    (lambda: Reversed(in_info([1, 1, 0])()), "Reversed changes the actions"),
    (written(action_space=spaces.Box(1e9, 1e9 + 1, (1,), np.float64)), "RescaleAction"),
    (in_info([0, -np.inf, 0]), "give mask == 0"),
    (in_info([0, 1, 2]), "call it legal_actions"),
    (in_info([0, 0, 0]), "allows no action"),
    (in_info(([1, 1, 1], [1, 0]), action_space=UNEVEN), r"masks of lengths \[2, 3\]"),
    (in_method([1, 0, 1], action_space=spaces.MultiBinary(3)), r"lengths \[2, 2, 2\]"),
    (written(step=lambda *_: (ZERO, 0, 0, 0, {"action_masks": [1, 0, 1]})), "from reset on"),
    (lambda: Reversed(in_method([1, 1, 0])()), "Reversed changes the actions"),
    (lambda: wrappers.FlattenObservation(in_observation([1, 0, 1])()), "a wrapper hides"),
]


@pytest.mark.parametrize(("build", "message"), REFUSED)
def test_what_cannot_be_honoured_is_refused_at_once_in_one_line(build, message):
    with pytest.raises(InputError, match=message) as refusal:
        make_env(build)
    assert "\n" not in str(refusal.value)


Tall = screen(5, 6, 6)


def test_an_agent_saved_with_the_old_image_layout_names_the_option_that_it_needs(tmp_path, capsys):
    name = "test_gymnasium:Tall"
    flags = ["--rule=actor_critic", "--steps=1", "--seeds=1", f"--workdir={tmp_path / 'run'}"]
    flags += ["--config.agent.network.image_encoder=flat", "--config.max_episode_steps=1"]
    flags += [f"--env={name}:channels_at=legacy", f"--save_agents={tmp_path / 'agents'}"]
    assert evaluate.main(flags) == 0
    [path] = (tmp_path / "agents").rglob("*.npz")
    agent = disco.load_agent(path)
    assert agent.design.observation == [(5, 6, 6)]
    with pytest.raises(InputError, match="channels_at=legacy"):
        agent.policy(opened(Tall)[1].observation, np.ones(1, bool), None)
    playing = [str(path), "--config.max_episode_steps=1"]
    assert play.main([*playing, f"--env={name}"]) == 2
    assert "channels_at=legacy" in capsys.readouterr().err
