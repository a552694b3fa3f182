"""For `train_lm`: SmolLM2-135M-Instruct learns nine kinds of file work on two cores."""

from ml_collections import ConfigDict


def get_config() -> ConfigDict:
    config = ConfigDict()
    config.seed = 0
    # With 8 layers, the model tells the families apart too slowly, and one takes another's command.
    config.model = {"name": "HuggingFaceTB/SmolLM2-135M-Instruct", "trained_layers": 16}
    config.episodes = {"max_turns": 3, "max_turn_tokens": 12, "max_reply_tokens": 12}
    config.episodes.temperature = 0.8
    # Turns this short have no room for a thought, or for a call in JSON.
    config.episodes.native_tools = False
    config.episodes.thinking = False
    # The teacher shows the commands without regard to the task, so RL must find which one to use.
    config.warmup = {"steps": 56, "batch_size": 9, "teacher_accuracy": 0.0}
    # A family learns nothing once its right command is never sampled. The KL brings that back.
    config.rule = {"entropy_cost": 0.04, "kl_cost": 0.2, "forward_kl": True}
    config.sample_deviation = False
    config.steps = 60
    config.num_groups, config.group_size = 9, 8
    config.learning_rate = 1e-3
    config.rate_warmup_steps = 4
    config.final_rate_share = 0.1
    return config.lock()
