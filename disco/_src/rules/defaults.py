"""The hyperparameters that the built-in rules train agents with, in general and on each suite.

Each is the best of a few learning rates and sizes on its `tuned_on`. Those for craftax, jumanji,
atari, mujoco and playground are the usual values for each method, and are not tuned. Disco103's
agent keeps only the value bins that a suite's returns can reach: its meta-network never sees them.
"""

from typing import Any, NamedTuple


class Defaults(NamedTuple):
    agent: dict[str, Any]  # Changes to the library's agent settings.
    suites: dict[str, dict[str, Any]]  # By suite, further changes under "agent" and "rule".
    tuned_on: tuple[str, ...]


# Settings under "box" hold for real-valued actions, and a suite's own are laid over them.
_BOX_TUNED_ON = "motion/validation:continuous=True"
_TUNED_ON = ("gymnax/CartPole-v1", "gymnax/Acrobot-v1", "gymnax/Breakout-MinAtar")
# The published baselines read MinAtar's board as a flat vector, which costs a CPU a third as much.
_MINATAR_NETWORK = {"image_encoder": "flat", "torso": (128, 128)}
_WIDE_NETWORK = {"torso": (256, 256)}
_ATARI_NETWORK = {"image_encoder": "conv", "torso": (512,)}
# Whole episodes in groups, for a small recurrent network.
_TOOL_AGENT = {
    "network": {"torso": (128, 64), "layer_norm": True, "memory_size": 32},
    "group_size": 8,
    "num_envs": 128,
    "rollout_length": 7,
}
_GAUSSIAN_NETWORK = {
    "torso": (64, 64),
    "activation": "tanh",
    "layer_norm": False,
    "separate_policy": True,
    "normalize_observations": True,
    "normalize_rewards": True,
}
_GAUSSIAN_AGENT = {"network": _GAUSSIAN_NETWORK, "reward_scale": 0.1}
_GAUSSIAN_RULE = {"discount": 0.97, "trace_decay": 0.9}
_ROBOT_RULE = {"discount": 0.99, "trace_decay": 0.95, "entropy_cost": 0.0}
_PPO_ON_ROBOTS = {
    "agent": {"learning_rate": 3e-4, "rollout_length": 128, "epochs": 10, "minibatches": 32},
    "rule": _ROBOT_RULE,
}
_ACTOR_CRITIC_ON_ROBOTS = {"agent": {"learning_rate": 7e-4}, "rule": _ROBOT_RULE}
_SAMPLING_NETWORK = {"normalize_observations": True, "action_lstm_size": 64}

PPO = Defaults(
    agent={
        "network": {"torso": (64, 64), "layer_norm": True},
        "learning_rate": 1e-3,
        "final_rate_share": 0.0,
        "max_gradient_norm": 0.5,
        "num_envs": 16,
        "rollout_length": 64,
        "epochs": 4,
        "minibatches": 8,
    },
    suites={
        "box": {"agent": _GAUSSIAN_AGENT | {"epochs": 8}, "rule": _GAUSSIAN_RULE},
        "mujoco": _PPO_ON_ROBOTS,
        "playground": _PPO_ON_ROBOTS,
        "minatar": {"agent": {"network": _MINATAR_NETWORK, "num_envs": 32}},
        "craftax": {
            "agent": {"network": _WIDE_NETWORK, "learning_rate": 5e-4, "num_envs": 64},
            "rule": {"trace_decay": 0.8},
        },
        "jumanji": {"agent": {"network": {"torso": (128, 128)}, "num_envs": 32}},
        "atari": {
            "agent": {
                "network": _ATARI_NETWORK,
                "learning_rate": 2.5e-4,
                "num_envs": 8,
                "rollout_length": 128,
                "minibatches": 4,
                "reward_limit": 1.0,
            },
            "rule": {"clip": 0.1},
        },
    },
    tuned_on=(*_TUNED_ON, _BOX_TUNED_ON),
)

PPO_RND = PPO._replace(tuned_on=(*PPO.tuned_on, "gymnax/MountainCar-v0"))

# PPO's agents. It has no clip to set.
DPO = PPO._replace(suites=PPO.suites | {"atari": {"agent": PPO.suites["atari"]["agent"]}})

GRPO = Defaults(
    agent={
        "network": {"torso": (64, 64), "layer_norm": True},
        "learning_rate": 3e-3,
        "final_rate_share": 0.0,
        "max_gradient_norm": 0.5,
        "group_size": 8,
        "num_envs": 32,
        "rollout_length": 64,
        "epochs": 2,
    },
    suites={
        # With the usual entropy bonus, most seeds stall at a score of 0.83.
        "tools": {"agent": _TOOL_AGENT, "rule": {"entropy_cost": 0.04}},
        "classic": {"agent": {"num_envs": 8, "rollout_length": 500, "epochs": 4}},
    },
    tuned_on=("tools/longest_file",),
)

ACTOR_CRITIC = Defaults(
    agent={
        "network": {"torso": (128,), "layer_norm": True},
        "learning_rate": 6e-3,
        "final_rate_share": 0.0,
        "num_envs": 8,
        "rollout_length": 32,
        "updates_per_rollout": 2,
    },
    suites={
        "box": {"agent": _GAUSSIAN_AGENT | {"learning_rate": 3e-3}, "rule": _GAUSSIAN_RULE},
        "mujoco": _ACTOR_CRITIC_ON_ROBOTS,
        "playground": _ACTOR_CRITIC_ON_ROBOTS,
        "minatar": {"agent": {"network": _MINATAR_NETWORK, "learning_rate": 1e-3, "num_envs": 16}},
        "craftax": {"agent": {"network": _WIDE_NETWORK, "learning_rate": 1e-3, "num_envs": 16}},
        "jumanji": {
            "agent": {"network": {"torso": (128, 128)}, "learning_rate": 1e-3, "num_envs": 16}
        },
        "atari": {
            "agent": {
                "network": _ATARI_NETWORK,
                "learning_rate": 6e-4,
                "num_envs": 32,
                "rollout_length": 20,
                "updates_per_rollout": 1,
                "reward_limit": 1.0,
            }
        },
    },
    tuned_on=(*_TUNED_ON, "gymnax/Catch-bsuite", "generated/validation", _BOX_TUNED_ON),
)

Q_LAMBDA = Defaults(
    agent={
        "network": {"torso": (128, 128), "layer_norm": "all"},
        "learning_rate": 1e-3,
        "final_rate_share": 0.0,
        "max_gradient_norm": 10.0,
        "num_envs": 32,
        "rollout_length": 32,
        "epochs": 4,
        "minibatches": 8,
    },
    suites={
        "classic": {
            "agent": {"network": {"torso": (64, 64)}, "reward_scale": 0.1},
            "rule": {"trace_decay": 0.95},
        },
        "minatar": {"agent": {"network": _MINATAR_NETWORK, "learning_rate": 3e-3}},
        "craftax": {"agent": {"network": _WIDE_NETWORK, "learning_rate": 3e-4}},
        "atari": {
            "agent": {
                "network": _ATARI_NETWORK,
                "learning_rate": 2.5e-4,
                "final_rate_share": 1.0,
                "num_envs": 128,
                "epochs": 2,
                "minibatches": 32,
                "reward_limit": 1.0,
            },
            "rule": {"final_epsilon": 0.001},
        },
    },
    tuned_on=_TUNED_ON,
)

# The published bins, cut to those that values up to 900 can reach. No meta-parameter changes.
_FEW_BINS = {"num_bins": 61, "value_limit": 30.0}
_MORE_BINS = {"num_bins": 121, "value_limit": 60.0}

DISCO103 = Defaults(
    # Each step is learned from 8 times, in a batch of which an eighth is fresh.
    agent={
        "network": {"torso": (64, 64), "layer_norm": True},
        "learning_rate": 1.5e-3,
        "final_rate_share": 0.0,
        "num_envs": 2,
        "rollout_length": 28,
        "batch_size": 16,
        "fresh_share": 0.125,
        "replay_warmup": 16,
    },
    suites={
        "box": {"agent": {"network": _SAMPLING_NETWORK}},
        "mujoco": {"rule": _MORE_BINS},
        "playground": {"rule": _FEW_BINS},
        "classic": {"rule": _MORE_BINS},  # Pendulum's reach -2,200.
        "bsuite": {"rule": _FEW_BINS},
        "minatar": {
            "agent": {
                "network": {"image_encoder": "flat", "torso": (128, 64)},
                "learning_rate": 2e-3,
                "weight_decay": 0.1,
            },
            "rule": _FEW_BINS,
        },
        "craftax": {
            "agent": {"network": {"torso": (256, 64)}, "learning_rate": 1e-3},
            "rule": _FEW_BINS,
        },
        "jumanji": {"agent": {"network": {"torso": (128, 64)}}},
        # The paper's kind of agent, for an accelerator. Replay takes 3.4 GB for each seed.
        "atari": {
            "agent": {
                "network": _ATARI_NETWORK
                | {"image_encoder": "resnet", "layer_norm": False, "action_heads": "lstm"},
                "learning_rate": 3e-4,
                "final_rate_share": 1.0,
                "weight_decay": 0.1,
                "batch_size": 32,
                "fresh_share": 1 / 32,
                # One update for each trajectory. 16 games share each trip to the host.
                "num_envs": 16,
                "updates_per_rollout": 16,
                "overlap": True,
                "replay_capacity": 4096,
                "replay_warmup": 32,
            }
        },
    },
    tuned_on=_TUNED_ON,
)

# Its file holds the rest of its agent's settings.
MINIDISCO_SUITES: dict[str, dict[str, Any]] = {
    "box": {"agent": {"network": _SAMPLING_NETWORK, "learning_rate": 2e-3}},
    "mujoco": {"agent": {"learning_rate": 1e-3}},
    "playground": {"agent": {"learning_rate": 1e-3}},
    "minatar": {"agent": {"network": _MINATAR_NETWORK}},
    "craftax": {"agent": {"network": _WIDE_NETWORK, "learning_rate": 1e-3}},
    "jumanji": {"agent": {"network": {"torso": (128, 128)}}},
    "atari": {"agent": {"network": _ATARI_NETWORK, "learning_rate": 3e-4}},
}

# It standardises all observations already, and robots need no other rate than any box.
_NARROWING_NETWORK = {"action_lstm_size": 64, "state_dependent_std": True, "min_std": 0.1}
MINIDISCO3_SUITES = {
    name: x for name, x in MINIDISCO_SUITES.items() if name not in ("mujoco", "playground")
} | {"box": {"agent": {"network": _NARROWING_NETWORK, "learning_rate": 4e-3}}}
