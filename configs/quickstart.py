"""Discovers a small rule in a few minutes on two cores, on generated tasks alone."""

from ml_collections import ConfigDict


def get_config() -> ConfigDict:
    config = ConfigDict()
    config.seed = 0
    config.meta_steps = 600
    config.envs = ("generated/train",)
    config.tuned_on = ("gymnax/Catch-bsuite", "gymnax/CartPole-v1")
    config.rule = {
        "prediction_size": 8,
        "num_bins": 21,
        "value_limit": 15.0,
        "discount": 0.99,
        "embedding_size": 8,
        "action_channels": (16, 8),
        "trajectory_size": 32,
        "lifetime_size": 16,
        "lifetime_input_size": 8,
        "lifetime_encoder": False,
        # The rule starts as one that leaves the policy alone, which is easy to improve on. Any
        # random output, however small, Adam would scale up into a policy gradient of either sign.
        "residual_policy": True,
        "policy_deviation": 0.0,
        "gate_deviation": 0.1,
        "gate_bias": 1.0,
        # At full weight these crowd the policy out of a small agent's torso.
        "y_cost": 0.1,
        "z_cost": 0.1,
        "aux_policy_cost": 0.1,
        "target_kl_penalty": 1.0,
    }
    config.agent = {
        "network": {"torso": (64, 64), "layer_norm": True},
        "learning_rate": 3e-3,
        "num_envs": 16,
        "rollout_length": 16,
    }
    # One wide layer keeps states apart, so a young policy does not fix on one action for all.
    config.evaluation_agent = {
        "network": {"torso": (128,)},
        "num_envs": 8,
        "rollout_length": 32,
        "updates_per_rollout": 2,
        "learning_rate": 6e-3,
        "final_rate_share": 0.0,
    }
    config.population = {"size": 8, "lifetimes": (16_384, 32_768, 49_152, 65_536)}
    config.meta_gradient = {"rollouts": 3, "entropy_cost": 0.06}
    config.meta_optimizer = {
        "per_agent": "unit_norm",
        "learning_rate": 3e-3,
        "final_rate_share": 0.1,
    }
    config.validation = {"envs": ("generated/validation",), "every": 100, "steps": 20_000}
    return config.lock()
