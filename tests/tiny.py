"""A learned rule and a config that compile in seconds, for tests that start many runs."""

import jax.numpy as jnp

from disco import Rule
from disco._src.maths import categorical

RULE = f"{__file__}:Reinforce"
# In place of the quickstart's second stage.
EVOLUTION = {
    "meta_steps": 2,
    "envs": "catch/3x3",
    "population.size": 2,
    "population.lifetimes": 512,
}


class Reinforce(Rule):
    """Weighs log π by a learned line in the reward. It starts with the wrong sign."""

    def heads(self, num_actions):
        return {}

    def init_params(self, key):
        return {"weight": jnp.array(-0.3), "offset": jnp.array(0.0)}

    def targets(self, params, state, rollout, outputs):
        return params["weight"] * rollout.reward + params["offset"], state

    def loss(self, params, targets, rollout, heads):
        return -targets * categorical.log_prob(heads["logits"], rollout.action)


def get_config():
    """It has replay, Adam, rebirths and a population that neither two nor four divides."""
    return {
        "meta_steps": 6,
        "envs": "catch/3x3",
        "rule": {"kind": RULE},
        "agent": {
            "network": {"torso": ()},
            "learning_rate": 0.1,
            "num_envs": 4,
            "rollout_length": 4,
            "fresh_share": 0.5,
            "replay_capacity": 16,
        },
        "population": {"size": 7, "lifetimes": 128},
        "meta_gradient": {"rollouts": 2, "validation_length": 4, "critic": {"torso": ()}},
        "meta_optimizer": {"learning_rate": 0.05},
        "validation": {"envs": (), "every": 3, "steps": 64, "episodes": 10},
    }
