"""laptop.py for a GPU, with 80 times the work in the first stage and 64 times in the second.

It has never been run. A GPU takes many agents at little more cost than few, so most of the growth
is in the populations.
"""

from ml_collections import ConfigDict


def get_config() -> ConfigDict:
    config = ConfigDict()
    config.seed = 0
    config.tuned_on = ("gymnax/CartPole-v1", "gymnax/Acrobot-v1", "gymnax/Breakout-MinAtar")
    config.rule = {"kind": "broad"}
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
        "updates_per_rollout": 16,
    }
    config.earlier_stage = {
        "meta_steps": 20_000,
        "envs": ("graded/train",),
        "estimator": "meta_gradient",
        "trained": ("*",),
        "agent": {"updates_per_rollout": 8},
        "evaluation_agent": {"updates_per_rollout": 16},
        "population": {"size": 192},
        "meta_gradient": {"rollouts": 1, "entropy_cost": 0.03},
        "meta_optimizer": {"per_agent": "unit_norm", "kind": "adam", "learning_rate": 8e-3},
        # The defaults, as that stage evolves nothing.
        "evolution": {
            "deviation": 0.03,
            "lateness": 1.0,
            "fitness_shaping": "none",
            "tie_width": 0.15,
        },
        "validation": {"every": 2000},
    }

    config.meta_steps = 200
    config.envs = ("graded/train", "motion/train")
    config.estimator = "evolution"
    config.trained = ("coefficients/*",)
    config.population = {"size": 512, "lifetimes": (6144, 12_288, 24_576)}
    config.evolution = {
        "deviation": 0.3,
        "lateness": 3.0,
        "fitness_shaping": "pair_ranks",
        "tie_width": 0.12,
    }
    # Adam would move the coefficients that have no signal as far as those that have one.
    config.meta_optimizer = {
        "per_agent": "none",
        "kind": "sgd",
        "learning_rate": 0.18,
        "final_rate_share": 0.05,
    }
    config.validation = {"envs": ("graded/validation",), "every": 20, "steps": 8192, "seeds": 8}
    return config.lock()
