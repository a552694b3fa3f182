"""Evolves the numbers of a function under `disco.loss_for`, on the agent of the rule that it names.

Give your own as --config.rule.kind=my_file.py:my_loss.
"""

import jax
from ml_collections import ConfigDict

import disco


@disco.loss_for("ppo")
def penalised_ppo(base_loss: jax.Array, ratio: jax.Array, penalty: float = 0.5) -> jax.Array:
    return base_loss + penalty * (ratio - 1) ** 2


def get_config() -> ConfigDict:
    config = ConfigDict()
    config.seed = 0
    config.meta_steps = 40
    config.envs = ("generated/train",)
    config.rule = {"kind": f"{__file__}:penalised_ppo"}
    config.estimator = "evolution"
    config.population = {"size": 32, "lifetimes": (8192,)}  # Too short for PPO to master.
    # On a log scale, a step of 0.1 changes a number by about a tenth.
    config.evolution = {"deviation": 0.3, "lateness": 3.0, "fitness_shaping": "pair_ranks"}
    config.meta_optimizer = {"per_agent": "none", "learning_rate": 0.1, "final_rate_share": 0.1}
    config.validation = {"every": 20, "steps": 8192, "seeds": 4}
    return config.lock()
