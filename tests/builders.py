"""Rollouts, network outputs and small rules for tests."""

import functools
import os
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import disco
from disco._src.agents import rollout
from disco._src.maths.categorical import at_action

KEY = jax.random.key(0)

REFERENCE = Path(
    os.environ.get("DISCO_REFERENCE_DIR") or Path(__file__).parents[2] / "shared" / "disco103"
)
HAVE_REFERENCE = REFERENCE.is_dir() or bool(os.environ.get("DISCO_REFERENCE_DIR"))
NO_REFERENCE = "set DISCO_REFERENCE_DIR to a folder with disco_103.npz and golden_*.npz"

SMALL_DISCO = {
    "prediction_size": 4,
    "num_bins": 11,
    "value_limit": 5.0,
    "discount": 0.9,
    "embedding_size": 3,
    "action_channels": (4, 3),
    "trajectory_size": 6,
    "policy_channels": 4,
    "lifetime_size": 4,
    "lifetime_input_size": 3,
    "gate_bias": 1.0,
}
RULES = {
    "actor_critic": disco.make_rule("actor_critic"),
    "ppo": disco.make_rule("ppo"),
    "q_lambda": disco.make_rule("q_lambda"),
    "disco": disco.make_rule("disco", SMALL_DISCO),
    "residual_disco": disco.make_rule(
        "disco", SMALL_DISCO | {"residual_policy": True, "lifetime_encoder": False}
    ),
    "mixed_disco": disco.make_rule(
        "disco",
        SMALL_DISCO
        | {"residual_policy": True, "known_terms": True, "num_bins": 1, "reward_size": 0.25}
        | {"value_limit": 300.0}
        | {"predictions": False, "aux_policy": False, "lifetime_network": False},
    ),
}
# Variants that the rules' own tests cover, and that an agent treats as it does one of the above.
MORE_RULES = {
    "dpo": disco.make_rule("dpo"),
    "lpo": disco.make_rule("lpo", {"hidden_size": 4}),
    "lpg": disco.make_rule("lpg", {"trajectory_size": 4, "policy_deviation": 0.3}),
    "no_values": disco.make_rule("disco", SMALL_DISCO | {"action_values": False}),
    "control": disco.make_rule("disco", SMALL_DISCO | {"hand_written_policy": True}),
    "broad": disco.make_rule("broad", {"policy_deviation": 0.3}),
    "controller": disco.make_rule(
        "disco_controller",
        {"policy_deviation": 0.3, "hidden_size": 2}
        | {"policy_step": 2, "value_step": 0.5, "shrinkage": 2, "whitening": 30}
        | {"freshness": 0.5, "reads_length": True},
    ),
}


def disco103_path():
    if not HAVE_REFERENCE:
        pytest.skip(NO_REFERENCE)
    return REFERENCE / "disco_103.npz"


@functools.cache
def initial_params(rule):
    """Made once, and apart: inside a larger program, their many draws are slow to compile."""
    with jax.enable_x64(False):
        return jax.jit(rule.init_params)(KEY)


def optimized(function):
    """`jax.jit` for a program that runs for longer than it compiles. Others are not optimised."""
    return jax.jit(function, compiler_options={"xla_backend_optimization_level": 1})


def pages(root):
    return sorted([*root.glob("*.md"), *root.glob("docs/**/*.md"), *root.glob("benchmarks/*/*.md")])


def spell(*trajectories, reward=0.0, num_actions=2):
    """A rollout from one string for each trajectory, with a letter for each step.

    "." goes on, "T" terminates, "C" is cut short, and "_" is a filler.
    """
    steps = np.array([list(trajectory) for trajectory in trajectories]).T  # [T, B]
    later = np.concatenate([steps[1:], np.full_like(steps[:1], ".")])
    opens = np.isin(steps, ["T", "_"]) & (later != "_")
    return disco.Rollout(
        observation=None,
        first=np.concatenate([steps[:1] != "_", opens]),
        action=np.zeros(steps.shape, np.int32),
        reward=np.broadcast_to(np.reshape(reward, (-1, 1)), steps.shape).astype(np.float32),
        terminated=steps == "T",
        truncated=steps == "C",
        valid=steps != "_",
        behaviour_logits=np.zeros((*steps.shape, num_actions), np.float32),
    )


def randomized(batch, rng, action_mask=None):
    """`batch` with random legal actions, rewards and behaviour logits."""
    shape = batch.behaviour_logits.shape
    legal = True if action_mask is None else action_mask[:-1]
    return disco.Rollout(
        **vars(batch)
        | {
            "action": np.argmax(rng.random(shape) * legal, axis=-1).astype(np.int32),
            "reward": rng.normal(size=shape[:2]).astype(np.float32),
            "behaviour_logits": rng.normal(size=shape).astype(np.float32),
            "action_mask": action_mask,
        }
    )


def random_outputs(rule, batch, rng):
    length, size, num_actions = batch.behaviour_logits.shape

    def draw():
        return {
            name: rng.normal(size=(length + 1, size, *shape)).astype(np.float32)
            for name, shape in rule.output_shapes(num_actions).items()
        }

    return disco.Outputs(draw(), None if rule.target_decay is None else draw())


def taken_heads(rule, batch, heads):
    """What `Rule.loss` reads, from every step's and every action's `heads`."""
    declared = rule.heads(batch.behaviour_logits.shape[-1])
    return {
        name: at_action(head[:-1], batch.action)
        if name in declared and declared[name].per_action
        else head[:-1]
        for name, head in heads.items()
    }


def uniform_policy(env):
    return lambda observation, first, memory: (jnp.zeros((len(first), env.num_actions)), memory)


def play(env, length, num_envs=1, policy=None, task=None, actor=None, key=KEY):
    """`rollout.collect` from the start of an episode, by default with random actions."""
    actor = rollout.start(env, task, num_envs, key) if actor is None else actor
    policy = policy or uniform_policy(env)
    return jax.jit(lambda task, actor: rollout.collect(env, task, policy, actor, length, key))(
        task, actor
    )


def agents_of(discovery, state):
    """For each environment, its agents' fields by name, each [N, ...]."""
    every = [map(rows.get, rows.numbers) for rows in discovery.agents(state)]
    return [jax.tree.map(lambda *x: np.stack(x), *agents) for agents in every]


def assert_close(actual, expected, tolerance=1e-5):
    """For any two pytrees of one structure. NaN equals nothing."""
    jax.tree.map(
        lambda a, b: np.testing.assert_allclose(a, b, tolerance, tolerance, equal_nan=False),
        actual,
        expected,
    )


def assert_identical(actual, expected):
    jax.tree.map(lambda a, b: np.testing.assert_array_equal(a, b, strict=True), actual, expected)
