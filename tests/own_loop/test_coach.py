"""A Coach trains a user's network exactly as an Agent trains the built-in one."""

import dataclasses
import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from builders import KEY, assert_close, assert_identical, disco103_path, randomized, spell

import disco
from disco._src.core.packing import packed_like
from disco._src.envs.base import action_space_of
from disco._src.own_loop.coach import _cut_before_resets, _keys

SMALL = {"network": {"torso": (6,), "layer_norm": False}, "num_envs": 4, "rollout_length": 5}
REPLAYED = SMALL | {"updates_per_rollout": 2, "replay_capacity": 8}
ROLLOUTS = 3


class Offset(disco.Environment):
    """Its observations and rewards need their units corrected. It truncates, and it masks."""

    num_actions = 3

    def reset(self, task, key):
        return 0, 1000 + 50 * jax.random.normal(key, (2,))

    def step(self, task, time, action, key):
        observation = self.reset(task, key)[1]
        return disco.Step(time + 1, observation, 500.0 * action, action == 0, time >= 2)

    def action_mask(self, task, time):
        return jnp.array([True, time != 1, True])


class Slider(Offset):
    action_space = disco.Box([-1.0], [3.0])
    action_mask = disco.Environment.action_mask

    def step(self, task, time, action, key):
        return disco.Step(time + 1, self.reset(task, key)[1], action[0], time >= 2)


def layer_of(output):
    return "action_cell" if output == "action_features" else f"head_{output}"


def restated(sizes, params, x):
    """The built-in network of SMALL, on its own layers."""

    def linear(name, x):
        return x @ params[name]["w"] + params[name]["b"]

    hidden = {name: jax.nn.relu(linear(name, x)) for name in params if "torso" in name}
    of_policy = hidden.get("policy_torso_0", hidden["torso_0"])
    return {
        name: linear(layer_of(name), of_policy if name == "logits" else hidden["torso_0"])
        for name in sizes
    }


@disco.loss_for("ppo")
def penalised(ratio, advantage, value, value_target, penalty=0.5):
    return penalty * (ratio - 1) ** 2 - ratio * advantage + (value - value_target) ** 2


def small(rule, agent):
    return disco.load_rule(rule).updated({}, agent)


def small_disco103():
    stored = disco.load_rule(disco103_path()).updated({"num_bins": 5}, {})
    return stored.updated({}, REPLAYED | {"batch_size": 4, "fresh_share": 0.5, "replay_warmup": 8})


CASES = {
    "minidisco2": lambda: (small("minidisco2", REPLAYED), Offset()),
    "minidisco2 on a box": lambda: (small("minidisco2", REPLAYED), Slider()),
    "minidisco": lambda: (small("minidisco", REPLAYED), Offset()),
    "disco103": lambda: (small_disco103(), Offset()),
    "a function on a box": lambda: (
        small(f"{__name__}:penalised", SMALL | {"epochs": 2, "minibatches": 2}),
        Slider(),
    ),
    "grpo": lambda: (small("grpo", SMALL | {"group_size": 2}), Offset()),
}
SLOW = ("minidisco2 on a box", "minidisco", "disco103")


@pytest.mark.parametrize(
    "case", [pytest.param(x, marks=[pytest.mark.slow] * (x in SLOW)) for x in CASES]
)
def test_it_makes_the_updates_of_the_rules_own_agent(case):
    stored, env = CASES[case]()
    # Adam would blow the rounding of a gradient that is 0 up to a whole step.
    stored = stored.updated({}, {"adam_epsilon": 1e-3, "learning_rate": 0.01})
    stored = stored.updated({}, {"network": {"activation": "relu"}})
    settled = stored.for_env("mine", env)
    agent = disco.Agent(env, settled.rule, settled.agent)
    theirs = jax.jit(agent.init)(None, KEY)
    start = theirs.learner.params.unpack()

    coach = disco.Coach(stored, action_space_of(env), ROLLOUTS * 20)
    names = [*map(layer_of, coach.output_sizes), *(name for name in start if "torso" in name)]
    own = {name: start[name] for name in names}
    legal = env.action_mask(None, 0)
    apply = functools.partial(restated, coach.output_sizes)
    ours = coach.init(KEY, theirs.actor.observation, apply, own, legal=legal, keep_heads=True)
    # The layers that read an action are the coach's, and it has drawn others.
    params = ours.learner.params
    params = packed_like(params, {k: start.get(k, x) for k, x in params.unpack().items()})
    learner = coach._learning(ours.wiring).learner.start(params)
    ours = dataclasses.replace(ours, learner=learner)

    act, learn = jax.jit(agent.act), jax.jit(agent.learn)
    actor, learner, replay = theirs.actor, theirs.learner, theirs.replay
    for number in range(ROLLOUTS):
        age = number / ROLLOUTS
        actor, rollout, _ = act(learner.params, None, actor, jax.random.key(number), age)
        masks = None if legal is None else rollout.action_mask[0]
        acted = coach.act(ours, rollout.observation[0], 0, legal=masks)
        assert_close(acted.logits, rollout.behaviour_logits[0], 1e-4)

        key = jax.random.fold_in(_keys(ours)[1], number)
        learner, replay, _ = learn(stored.params, learner, replay, rollout, key, age)
        ours, metrics = coach.learn(ours, dataclasses.replace(rollout, extras=None))
        assert metrics["rate_share"] == pytest.approx(1 - age)

    end = learner.params.unpack()
    assert np.abs(end["torso_0"]["w"] - start["torso_0"]["w"]).max() > 1e-3
    assert_close(coach.params(ours), {name: end[name] for name in own}, 1e-4)
    assert np.abs(coach.inputs(ours, actor.observation)).max() < 5  # They were about 1,000.
    with pytest.raises(disco.InputError, match="the schedules ended after 3 rollouts"):
        coach.learn(ours, rollout)


class Net(nn.Module):
    sizes: dict

    @nn.compact
    def __call__(self, x):
        x = nn.relu(nn.Dense(300, name="hidden")(x))
        ones = nn.initializers.ones
        return {k: nn.Dense(size, bias_init=ones, name=k)(x) for k, size in self.sizes.items()}


OBSERVATION = np.zeros((4, 2), np.float32)


@functools.cache
def started(rule="minidisco2"):
    coach = disco.Coach(small(rule, {"num_envs": 4, "rollout_length": 5}), 3, 1000)
    network = Net(coach.output_sizes)
    params = jax.jit(network.init)(KEY, OBSERVATION)
    return coach, params, coach.init(0, OBSERVATION, network.apply, params)


def test_the_heads_start_near_zero_and_the_torso_as_it_was_given():
    coach, given, state = started()
    layers = coach.params(state)["params"]
    assert coach.output_sizes == {
        "logits": 3,
        "q": 3,
        "novelty": 3,
        "q_shared": 1,
        "novelty_shared": 1,
    }
    assert_identical(layers.pop("hidden"), given["params"]["hidden"])
    assert not any(layer["bias"].any() for layer in layers.values())
    weights = np.concatenate([layer["kernel"].ravel() for layer in layers.values()])
    assert weights.std() == pytest.approx(0.01 * 0.88, rel=0.05)  # Cut at two deviations.


def test_a_rule_explores_while_it_trains_and_not_when_it_is_scored():
    coach, _, state = started("q_lambda")
    same = np.ones((600, 2), np.float32)
    explored = coach.act(state, same, 0).action
    assert np.bincount(explored) == pytest.approx([200] * 3, abs=45)  # Its ε starts at 1.
    assert (explored != coach.act(state, same, 1).action).any()
    scored = coach.act(state, same, KEY, training=False)
    assert (scored.action == scored.logits[0].argmax()).all()


def test_an_episode_whose_last_observation_was_dropped_is_truncated_a_step_earlier():
    given = spell("..C..", "C.TC.", ".C_..", reward=1.0)
    first = given.first.copy()
    first[3, 0] = first[1, 1] = first[4, 1] = True  # The first two reset at once.
    expected = spell(".C_..", "_.T_.", ".C_..")
    found = _cut_before_resets(dataclasses.replace(given, first=first))
    for name in ("terminated", "truncated", "valid"):
        np.testing.assert_array_equal(getattr(found, name), getattr(expected, name))


def test_a_network_with_memory_learns_what_only_memory_can_tell():
    """An episode shows a cue, then nothing, and pays for naming the cue at that second step."""

    class Recurrent(nn.Module):
        sizes: dict

        @nn.compact
        def __call__(self, x, memory):
            memory = jnp.tanh(nn.Dense(8)(jnp.concatenate([x, memory], axis=-1)))
            return {name: nn.Dense(size)(memory) for name, size in self.sizes.items()}, memory

    stored = small("actor_critic", {"num_envs": 32, "rollout_length": 2, "learning_rate": 0.03})
    coach = disco.Coach(stored, 2, 64 * 60)
    network, memory = Recurrent(coach.output_sizes), np.ones((32, 8), np.float32)
    blank = np.zeros((32, 2), np.float32)
    params = jax.jit(network.init)(KEY, blank, memory)
    state = coach.init(0, blank, network.apply, params, memory=memory)
    rng, first = np.random.default_rng(0), np.tile([[True], [False], [True]], 32)
    for number in range(coach.num_rollouts):
        cue = rng.integers(2, size=32)
        seen = np.stack([np.eye(2)[cue], blank, blank])
        one = coach.act(state, seen[0], 2 * number, first=first[0], memory=memory)
        two = coach.act(state, seen[1], 2 * number + 1, first=first[1], memory=one.memory)
        action, logits = np.stack([one.action, two.action]), np.stack([one.logits, two.logits])
        reward = first[1:] * (action == cue)
        flags = first[1:], np.zeros((2, 32)), np.ones((2, 32))
        rollout = disco.Rollout(seen, first, action, reward, *flags, logits, memory=memory)
        state, _ = coach.learn(state, rollout)
        memory = two.memory
    assert reward[1].mean() > 0.9
    afresh = coach.act(state, seen[0], 0, first=first[0], memory=0 * memory)
    assert_close(coach.act(state, seen[0], 0, first=first[0], memory=memory), afresh)
    with pytest.raises(disco.InputError, match="needs `first`"):
        coach.act(state, blank, 0, memory=memory)


def blank_rollout(**changes):
    rollout = spell(*["....."] * 4, num_actions=3)
    return dataclasses.replace(rollout, **{"observation": np.zeros((6, 4, 2))} | changes)


@pytest.mark.parametrize("rule", ["minidisco2", "control2", f"{__name__}:penalised"])
def test_a_coach_can_be_made_inside_a_compiled_function(rule):
    def rollouts():
        return jnp.zeros(disco.Coach(rule, disco.Box([0.0], [1.0]), 2048).num_rollouts)

    assert jax.eval_shape(rollouts).size == 2048 // disco.load_rule(rule).agent.steps_per_rollout


def test_a_named_environment_brings_its_suites_settings_over_those_for_a_box():
    def settings(**named):
        coach = disco.Coach("ppo", disco.Box([0.0], [1.0]), 1000, **named)
        return coach.rollout_length, coach._stored.agent.network.normalize_observations

    assert settings() == (64, True)
    assert settings(env_name="gymnasium/Hopper-v5") == (128, True)


def test_seeds_train_side_by_side_under_vmap():
    coach = disco.Coach(small("actor_critic", SMALL), 3, 1000)
    rollout = randomized(blank_rollout(), np.random.default_rng(0))

    def trained(seed):
        state = coach.init(
            seed,
            OBSERVATION,
            lambda p, x: {k: x @ p[k] + p["b"] for k in WEIGHTS},
            WEIGHTS | {"b": 0.0},
        )
        return coach.params(coach.learn(state, rollout)[0])

    both = jax.jit(jax.vmap(trained))(jnp.arange(2))
    assert (both["logits"][0] != both["logits"][1]).all()
    assert_close(jax.tree.map(lambda x: x[1], both), trained(1))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"reward": np.zeros((4, 5))}, r"\[5, 4\], and are \[4, 5\].*StoredRule.updated"),
        ({"observation": np.zeros((5, 4, 2))}, r"observation must be float32\[6, 4, 2\].*5, 4, 2"),
        ({"observation": np.zeros((6, 4, 2), np.uint8)}, "and is uint8"),
        ({"first": np.zeros((5, 4))}, r"first must be bool\[6, 4\]"),
        ({"behaviour_logits": None}, "behaviour_logits must be float32"),
        ({"action_mask": np.ones((6, 4, 3), bool)}, "action_mask must be None.*init was given"),
    ],
)
def test_a_rollout_that_does_not_fit_is_refused(changes, message):
    coach, _, state = started()
    with pytest.raises(disco.InputError, match=message):
        coach.learn(state, blank_rollout(**changes))


WEIGHTS = {"logits": np.ones((2, 3)), "value": np.ones((2, 1))}


@pytest.mark.parametrize(
    ("network", "params", "message"),
    [
        (lambda p, x: {"logits": x @ p["logits"]}, WEIGHTS, r"\['logits', 'value'\], and gave"),
        (lambda p, x: x @ p["logits"], WEIGHTS, "must give a dictionary"),
        (lambda p, x: dict.fromkeys(p, x @ p["logits"]), WEIGHTS, r"'value' must be \[N, 1\]"),
        (lambda p, x: p["missing"], WEIGHTS, "your network failed: KeyError"),
        (lambda p, x: {k: x[:, :1] * w[0] for k, w in p.items()}, WEIGHTS, "keep_heads=True"),
        (lambda p, x: p, {"count": np.zeros((), int)}, "'count' cannot be int32"),
        (lambda p, x: p, None, "a JAX function and its params"),
    ],
)
def test_a_network_that_does_not_fit_is_refused(network, params, message):
    with pytest.raises(disco.InputError, match=message):
        disco.Coach("ppo", 3, 1000).init(0, OBSERVATION, network, params)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("ppo", 0, 1000), "actions is their number"),
        (("ppo", "three", 1000), "actions is their number"),
        (("ppo", 3, 0), "steps = 0"),
        (("q_lambda", disco.Box([0.0], [1.0]), 1000), "cannot train"),
        (("minidisko2", 3, 1000), "did you mean 'minidisco2'"),
    ],
)
def test_bad_arguments_are_refused(arguments, message):
    with pytest.raises(disco.InputError, match=message):
        disco.Coach(*arguments)
