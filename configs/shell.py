"""For `train_lm`: SmolLM2-135M-Instruct learns eight kinds of file work on two cores."""

from ml_collections import ConfigDict


def get_config() -> ConfigDict:
    config = ConfigDict()
    config.seed = 0
    config.model = {"name": "HuggingFaceTB/SmolLM2-135M-Instruct", "trained_layers": 8}
    # The teacher shows the commands without regard to the task, so RL must find which one to use.
    config.warmup = {"steps": 60, "teacher_accuracy": 0.0}
    config.steps = 60
    config.learning_rate = 5e-4
    return config.lock()
