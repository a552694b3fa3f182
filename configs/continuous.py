"""Evolves the controller's constants for sampled actions, on real-valued and discrete tasks."""

from ml_collections import ConfigDict


def get_config() -> ConfigDict:
    config = ConfigDict()
    config.seed = 0
    config.meta_steps = 24
    config.envs = ("motion/train:continuous=True", "physics/train:continuous=True", "graded/train")
    config.tuned_on = ("transfer/validation", "motion/validation")  # The start was.
    config.rule = {"kind": "controller"}
    # What minidisco2 trains on real-valued actions.
    config.agent = {
        "network": {
            "torso": (64, 64),
            "layer_norm": "all",
            "dueling": 0.2,
            "normalize_observations": True,
            "action_lstm_size": 64,
        },
        "learning_rate": 2e-3,
        "final_rate_share": 0.0,
        "num_envs": 8,
        "rollout_length": 32,
        "batch_size": 4,
        "fresh_share": 0.25,
        "updates_per_rollout": 8,
    }
    config.estimator = "evolution"
    config.trained = ("controller/constants",)
    config.population = {"size": 12, "shares": (7, 4, 1), "lifetimes": (16_384,)}
    config.evolution = {"deviation": 0.45, "lateness": 3.0, "fitness_shaping": "pair_ranks"}
    config.meta_optimizer = {
        "per_agent": "none",
        "kind": "sgd",
        "learning_rate": 0.3,
        "final_rate_share": 0.1,
    }
    config.validation = {"envs": (), "every": 10}
    return config.lock()
