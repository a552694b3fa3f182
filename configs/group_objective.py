"""Evolves an objective for groups on two tool tasks. The third task stays unseen."""

from ml_collections import ConfigDict


def get_config() -> ConfigDict:
    config = ConfigDict()
    config.seed = 0
    config.meta_steps = 60
    config.envs = ("tools/longest_file", "tools/find_word")
    config.estimator = "evolution"
    # These and the learning rate are what tuning chose for CISPO, which the objective starts as.
    config.rule = {"kind": "group_objective", "entropy_cost": 0.08, "max_ratio": 3.0}
    # Each batch is a rollout old, and gives eight steps. On a fresh one, every ratio would be 1.
    config.agent = {
        "network": {"torso": (64,), "layer_norm": True},
        "learning_rate": 7e-3,
        "final_rate_share": 0.0,
        "max_gradient_norm": 0.5,
        "group_size": 8,
        "num_envs": 64,
        "rollout_length": 7,
        "overlap": True,
        "epochs": 4,
        "minibatches": 2,
    }
    config.population = {"size": 16, "lifetimes": (67_200,)}
    config.evolution = {"deviation": 0.3, "lateness": 3.0, "fitness_shaping": "ranks"}
    config.meta_optimizer = {
        "per_agent": "none",
        "kind": "sgd",
        "learning_rate": 0.5,
        "final_rate_share": 0.1,
    }
    config.validation = {"envs": config.envs, "every": 20, "steps": 67_200, "seeds": 8}
    return config.lock()
