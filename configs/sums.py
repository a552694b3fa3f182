"""For `train_lm`: SmolLM2-135M-Instruct gets better at reasoning-gym's sums, with no teacher."""

from ml_collections import ConfigDict


def get_config() -> ConfigDict:
    config = ConfigDict()
    config.seed = 0
    config.tasks = {
        "train": "reasoning_gym/chain_sum:min_terms=2,max_terms=2,min_digits=2,max_digits=2",
        "test_size": 200,
    }
    config.episodes = {"max_turn_tokens": 20, "temperature": 0.8}
    config.steps = 40
    config.learning_rate = 2e-3
    config.rate_warmup_steps = 3
    config.final_rate_share = 0.1
    return config.lock()
