"""The discovery of minidisco2: the mean of three evolutions, each in two stages.

`minidisco2.py:gpu` is one larger discovery, which has never been run. Meta-gradients first train
DiscoRL's meta-network beside the controller.
"""

from typing import Any

from ml_collections import ConfigDict

# Evolution fits these to our tasks, where a short horizon is enough. Some other games need more.
_HORIZON = ("discount", "trace_decay", "correction")

# By environment: the pairs of agents in a meta-step, and their lifetimes.
# Some tasks need a large bonus and it harms others. All stay below their ceilings.
_FIRST_TASKS = {
    "graded/train": (4, (6144, 8192, 16_384, 65_536)),
    "tolls/train": (2, (8192, 16_384, 32_768, 65_536)),
    "hills/train": (3, (6144, 16_384, 32_768, 65_536)),
    "motion/train": (5, (6144, 8192, 16_384, 32_768, 98_304)),
    "bins/train": (2, (4096, 8192, 32_768)),
    "arcade/train": (2, (24_576, 49_152, 98_304)),
    "quiz/train": (4, (6144, 12_288, 24_576, 98_304)),
}
# Longer lifetimes, and tasks where a short horizon is ruinous.
_SECOND_TASKS = {
    "graded/train": (3, (8192, 24_576, 65_536)),
    "tolls/train": (2, (16_384, 32_768, 65_536)),
    "hills/train": (2, (16_384, 32_768, 65_536)),
    "motion/train": (4, (12_288, 32_768, 65_536, 131_072)),
    "race/train": (4, (16_384, 32_768, 65_536)),
    "juggle/train": (2, (24_576, 49_152, 98_304)),
    "bins/train": (1, (12_288, 32_768, 65_536)),
    "arcade/train": (1, (49_152, 98_304)),
    "quiz/train": (3, (12_288, 32_768, 131_072)),
}


def get_config(variant: str = "cpu") -> ConfigDict:
    if variant not in ("cpu", "gpu"):
        raise ValueError("the variant is cpu or gpu")
    config = _second_stage()
    if variant == "gpu":
        _scale_up(config)
        return config.lock()
    config.earlier_stage = {
        "meta_steps": 120,
        **_training_on(_FIRST_TASKS),
        # A small gap on a steady task then counts as much as a large one on a task of luck.
        "evolution": {"tie_width": 0.05},
        "rule": {"patience": None},
    }
    config.averaging = {
        "seeds": 3,
        "reset": _HORIZON,
        "tuned_on": (
            "gymnasium/Hopper-v5",
            "gymnasium/HalfCheetah-v5",
            "gymnasium/LunarLander-v3",
            "gymnasium/CliffWalking-v1",
            "jumanji/Snake-v1",
        ),
    }
    return config.lock()


def _second_stage() -> ConfigDict:
    config = ConfigDict(_training_on(_SECOND_TASKS))
    config.seed = 0
    config.meta_steps = 70
    # They chose the starting coefficients, the updates per rollout and the tasks.
    config.tuned_on = (
        "transfer/validation",
        "graded/validation",
        "motion/validation",
        "arcade/validation",
        "bins/validation",
        "gymnax/Snake-misc",
        "gymnax/Catch-bsuite",
        "xminigrid/MiniGrid-Unlock",
        "gymnax/MountainCarContinuous-v0",
        "gymnax/CartPole-v1",
        "gymnax/Asterix-MinAtar",
        "gymnax/PointRobot-misc",
        "gymnax/MetaMaze-misc",
        "jumanji/Knapsack-v1",
    )
    config.rule = {
        "kind": "controller",
        "advantage_weight": 0.5,
        "q_weight": 0.65,
        "entropy_weight": 0.5,
        "final_entropy_weight": 0.03,
        "target_pull_weight": 0.65,
        "negative_weight": 0.95,
        "advantage_floor": 0.022,
        "discount": 0.972,
        "trace_decay": 0.7,
        "correction": 0.7,
        "greed": 0.2,
        "optimism": 0.48,
        "centring": 0.3,
        "reward_size": 0.43,
        "value_cost": 22.0,
        "bonus": 0.8,
        "novelty_discount": 0.92,
        "novelty_cost": 0.22,
        "step_size": 0.85,
        "policy_step": 2.1,
        "value_step": 1.05,
        "shrinkage": 2.5,
        "whitening": 33.0,
        "freshness": 0.5,
        "patience": 0.6,
        "wide": ("bonus",),
        "reads_length": True,
        "target_decay": 0.8,
    }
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
        "updates_per_rollout": 16,
    }
    config.estimator = "evolution"
    config.trained = ("controller/*",)
    config.evolution = {
        "deviation": 0.2,
        "lateness": 5.0,
        "fitness_shaping": "pair_ranks",
        # By signs alone, many small gains from a short horizon would outvote its few large losses.
        "tie_width": 0.12,
    }
    # Adam would move the many weights that have no signal as far as the few that have one.
    config.meta_optimizer = {
        "per_agent": "none",
        "kind": "sgd",
        "learning_rate": 0.16,
        "final_rate_share": 0.05,
    }
    config.validation = {"envs": (), "every": 10}
    return config


def _training_on(tasks: dict[str, tuple[int, tuple[int, ...]]]) -> dict[str, Any]:
    shares, lifetimes = zip(*tasks.values(), strict=True)
    population = {"size": sum(shares), "shares": shares, "env_lifetimes": lifetimes}
    return {"envs": tuple(tasks), "population": population}


def _scale_up(config: ConfigDict) -> None:
    """A million lifetimes of up to four times the length. Evolution leaves the horizon alone."""
    population = config.population
    config.earlier_stage = {
        "meta_steps": 5000,
        "estimator": "meta_gradient",
        "trained": ("encoder*", "trajectory*", "policy*", "?_target*"),
        "population": {"size": 12 * population.size, "lockstep": False},
        "meta_gradient": {"rollouts": 1, "entropy_cost": 0.03, "critic": {"image_encoder": "flat"}},
        "meta_optimizer": {"per_agent": "unit_norm", "kind": "adam", "learning_rate": 2e-3},
        # The defaults, as that stage evolves nothing.
        "evolution": {
            "deviation": 0.03,
            "lateness": 1.0,
            "fitness_shaping": "none",
            "tie_width": 0.15,
        },
    }
    config.rule.update(kind="disco_controller", hidden_size=16, constant=_HORIZON)
    config.meta_steps = 500
    population.size *= 46
    population.lockstep = True
    population.env_lifetimes = tuple((*x, 4 * max(x)) for x in population.env_lifetimes)
    config.meta_optimizer.learning_rate = 0.5
    config.validation = {"envs": ("transfer/validation",), "every": 100, "seeds": 16}
