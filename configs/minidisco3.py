"""The discovery of minidisco3: minidisco2 gains a memory and a table, and evolves further."""

from ml_collections import ConfigDict

# By environment: the pairs of agents in a meta-step, and their lifetimes.
_TASKS = {
    "graded/train": (5, (8192, 24_576, 65_536)),
    "tolls/train": (2, (16_384, 32_768, 65_536)),
    "hidden/train": (4, (16_384, 32_768, 65_536)),
    "hills/train": (2, (16_384, 32_768, 65_536)),
    "motion/train": (3, (12_288, 32_768, 65_536)),
    "race/train": (2, (16_384, 32_768, 65_536)),
    "arcade/train": (1, (24_576, 49_152)),
    "bins/train": (1, (4096, 12_288, 32_768)),
    "quiz/train": (2, (6144, 12_288, 32_768, 65_536)),
}
# The new terms were designed, and their starting values set by hand, with these in view.
_IN_VIEW = (
    *(f"gymnax/{game}-bsuite" for game in ("DeepSea", "MemoryChain", "UmbrellaChain")),
    *(f"gymnax/{game}-bsuite" for game in ("DiscountingChain", "SimpleBandit", "Catch")),
    *("gymnax/CartPole-v1", "gymnax/Acrobot-v1", "gymnax/MountainCar-v0"),
    *("gymnax/Breakout-MinAtar", "gymnax/FourRooms-misc"),
    *(f"minigrid/MiniGrid-{game}-v0" for game in ("LavaGapS6", "MultiRoom-N2-S4")),
    *(f"gymnasium/{robot}-v5" for robot in ("Ant", "InvertedDoublePendulum", "Reacher", "Swimmer")),
    *(f"{tasks}/validation" for tasks in ("hidden", "arcade", "motion", "race", "physics")),
)


def get_config() -> ConfigDict:
    shares, lifetimes = zip(*_TASKS.values(), strict=True)
    config = ConfigDict()
    config.seed = 0
    config.meta_steps = 24
    config.envs = tuple(_TASKS)
    config.population = {"size": sum(shares), "shares": shares, "env_lifetimes": lifetimes}
    config.init_rule = "minidisco2"
    config.rule = {
        "trace_decay": 0.8,
        "patience": 0.8,
        "history_step": 0.15,
        "frontier_weight": 10.0,
        "exact_weight": 14.0,
        "settling": 1500.0,
        "wide": ("bonus", "history_step"),
    }
    config.agent = {
        "network": {
            "image_encoder": "flat",
            "torso": (64, 64),
            "layer_norm": "all",
            "dueling": 0.2,
            "history": (0.3, 0.9, 0.995),
            "normalize_observations": "soft",
            "remove_reward_offset": True,
        },
        "learning_rate": 8e-3,
        "final_rate_share": 0.0,
        "num_envs": 8,
        "rollout_length": 32,
        "batch_size": 4,
        "fresh_share": 0.25,
        "updates_per_rollout": 16,
        "replay_capacity": 2048,
    }
    config.estimator = "evolution"
    config.trained = ("controller/*",)
    config.evolution = {
        "deviation": 0.2,
        "lateness": 2.0,
        "fitness_shaping": "pair_ranks",
        "tie_width": 0.12,
    }
    config.meta_optimizer = {
        "per_agent": "none",
        "kind": "sgd",
        "learning_rate": 0.12,
        "final_rate_share": 0.2,
    }
    # Evolution fits the horizon to our tasks, where a short one is enough. Other games need more.
    horizon = ("discount", "trace_decay", "correction")
    config.averaging = {"seeds": 2, "reset": horizon, "tuned_on": _IN_VIEW}
    config.validation = {"envs": (), "every": 10}
    return config.lock()
