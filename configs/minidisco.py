"""The discovery of the shipped rule. docs/results.md has its scores.

`minidisco.py` is the first stage, by meta-gradients. `minidisco.py:evolution` goes on from its
result, and tunes ten weights on whole lifetimes.
"""

from ml_collections import ConfigDict

_STAGES = ("meta_gradient", "evolution")


def get_config(stage: str = "meta_gradient") -> ConfigDict:
    if stage not in _STAGES:
        raise ValueError(f"the stage is one of {', '.join(_STAGES)}")
    config = _first_stage()
    if stage == "evolution":
        _evolve(config)
    return config.lock()


def _first_stage() -> ConfigDict:
    config = ConfigDict()
    config.seed = 0
    config.meta_steps = 800
    config.envs = ("generated/train", "physics/train", "gymnax/Breakout-MinAtar")
    config.tuned_on = ("gymnax/Catch-bsuite", "gymnax/CartPole-v1", "gymnax/Acrobot-v1")
    config.rule = {
        "prediction_size": 8,
        # A small agent learns one number for each action far sooner than a distribution.
        "num_bins": 1,
        "reward_size": 0.25,
        "value_cost": 15.0,
        "discount": 0.99,
        "trace_decay": 0.9,
        "embedding_size": 8,
        "action_channels": (8, 4),
        "policy_channels": 8,
        "trajectory_size": 16,
        "lifetime_size": 8,
        "lifetime_input_size": 8,
        "lifetime_encoder": False,
        # The rule starts as one that leaves the policy alone, which is easy to improve on.
        "residual_policy": True,
        "known_terms": True,
        "policy_deviation": 0.0,
        "gate_deviation": 0.1,
        "gate_bias": 1.0,
        # At full weight these crowd the policy out of a small agent's torso.
        "y_cost": 0.1,
        "z_cost": 0.1,
        "aux_policy_cost": 0.1,
        "target_kl_penalty": 0.3,
    }
    config.agent = {
        "network": {
            "image_encoder": "flat",
            "torso": (64, 64),
            "layer_norm": "all",
            "dueling": 0.2,
        },
        "learning_rate": 2e-3,
        "final_rate_share": 0.0,
        "num_envs": 8,
        "rollout_length": 16,
        "batch_size": 8,
        "fresh_share": 0.25,
        "updates_per_rollout": 4,
    }
    config.evaluation_agent = {"rollout_length": 32, "batch_size": 4, "updates_per_rollout": 8}
    config.population = {"size": 6, "lifetimes": (16_384, 32_768, 131_072)}
    config.meta_gradient = {
        "rollouts": 2,
        "entropy_cost": 0.03,
        "critic": {"image_encoder": "flat"},
    }
    config.meta_optimizer = {"learning_rate": 3e-3, "final_rate_share": 0.1}
    config.validation = {
        "envs": ("generated/validation", "physics/validation"),
        "every": 400,
        "steps": 30_000,
    }
    return config


def _evolve(config: ConfigDict) -> None:
    del config.rule  # It comes with --config.init_rule.
    config.estimator = "evolution"
    config.trained = ("mixture/*",)
    config.meta_steps = 40
    # Tasks that a rule which is sure of itself too early does badly on.
    config.envs = ("arcade/train/forage", "arcade/train/rain", "gymnax/Breakout-MinAtar")
    config.agent.update(config.evaluation_agent)
    config.population = {"size": 3, "lifetimes": (131_072,)}
    config.evolution = {"deviation": 0.2, "lateness": 3.0}
    # At unit length a pair counts by the sign of its gap, so Breakout's noise drowns nothing.
    config.meta_optimizer = {"learning_rate": 0.1, "final_rate_share": 0.1}
    config.validation = {"envs": ("arcade/validation",), "every": 10, "steps": 131_072}
