from ml_collections import ConfigDict


def get_config(rung: str = "controller") -> ConfigDict:
    config = ConfigDict()
    config.seed = 0
    config.meta_steps = 240
    config.envs = ("graded/train", "motion/train", "arcade/train", "bins/train")
    config.tuned_on = ("transfer/validation",)
    config.rule = {"kind": "controller"}
    config.agent = {
        "network": {
            "image_encoder": "flat",
            "torso": (64, 64),
            "layer_norm": "all",
            "dueling": 0.2,
        },
        "learning_rate": 8e-3,
        "final_rate_share": 0.0,
        "num_envs": 8,
        "rollout_length": 32,
        "batch_size": 4,
        "fresh_share": 0.25,
        "updates_per_rollout": 8,
    }
    config.estimator = "evolution"
    config.trained = ("controller/*",)
    config.population = {
        "size": 20,
        "shares": (8, 6, 3, 3),
        "lifetimes": (8192, 16_384, 16_384, 32_768, 32_768, 65_536),
    }
    config.evolution = {"deviation": 0.2, "lateness": 3.0, "fitness_shaping": "pair_ranks"}
    config.meta_optimizer = {
        "per_agent": "none",
        "kind": "sgd",
        "learning_rate": 0.16,
        "final_rate_share": 0.1,
    }
    config.validation = {"envs": (), "every": 10}
    if rung == "constants":
        config.trained = ("controller/constants",)
        config.evolution.deviation = 0.45
        config.meta_optimizer.learning_rate = 0.3
    return config.lock()
