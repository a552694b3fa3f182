"""Discovers a rule from nothing by meta-gradients, in about a minute on two cores.

`./run.sh` then evolves it. laptop.py has both stages, at ten times the size.
"""

from ml_collections import ConfigDict


def get_config() -> ConfigDict:
    config = ConfigDict()
    config.seed = 0
    config.meta_steps = 1200
    config.envs = ("graded/train",)
    config.tuned_on = ("gymnax/CartPole-v1", "gymnax/Acrobot-v1", "gymnax/Breakout-MinAtar")
    # These are that kind's defaults. They stand here for a kind that a flag names.
    config.rule = {
        "kind": "broad",
        "prediction_size": 8,
        "num_bins": 1,
        "reward_size": 0.25,
        "value_cost": 15.0,
        "discount": 0.98,
        "trace_decay": 0.8,
        "target_decay": 0.8,
        "embedding_size": 8,
        "action_channels": (8,),
        "policy_channels": 8,
        "trajectory_size": 16,
        "lifetime_network": False,
        "aux_policy": False,
        "residual_policy": True,
        "policy_deviation": 0.0,
        "y_cost": 0.1,
        "z_cost": 0.1,
        "target_kl_penalty": 0.03,
    }
    config.agent = {
        "network": {
            "image_encoder": "flat",
            "torso": (64, 64),
            "layer_norm": "all",
            "dueling": 0.2,
        },
        "learning_rate": 5e-3,
        "final_rate_share": 0.0,
        "num_envs": 8,
        "rollout_length": 32,
        "batch_size": 4,
        "fresh_share": 0.25,
        "updates_per_rollout": 8,
    }
    # More updates help an agent, and would only slow the meta-gradient down.
    config.evaluation_agent = {"updates_per_rollout": 16}
    config.population = {"size": 4, "lifetimes": (6144, 12_288, 24_576)}
    config.meta_gradient = {"rollouts": 1, "entropy_cost": 0.03}
    config.meta_optimizer = {"learning_rate": 8e-3, "final_rate_share": 0.05}
    config.validation = {"envs": ("graded/validation",), "every": 200, "steps": 8192, "seeds": 2}
    return config.lock()
