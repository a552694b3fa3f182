"""The published scores of other agents on each of bsuite's experiments."""

SOURCE = "Hafner et al., arXiv 2301.04104v2, Table 13"
_AGENTS = ("Random", "PPO", "AC-RNN", "DQN", "Boot DQN", "DreamerV3")
_BY_EXPERIMENT = {
    "bandit": (0.00, 0.38, 1.00, 0.93, 0.98, 0.96),
    "bandit_noise": (0.00, 0.61, 0.63, 0.71, 0.80, 0.75),
    "bandit_scale": (0.00, 0.39, 0.60, 0.74, 0.83, 0.78),
    "cartpole": (0.04, 0.84, 0.40, 0.85, 0.69, 0.93),
    "cartpole_noise": (0.04, 0.77, 0.20, 0.82, 0.69, 0.93),
    "cartpole_scale": (0.04, 0.83, 0.12, 0.72, 0.65, 0.92),
    "cartpole_swingup": (0.00, 0.00, 0.00, 0.00, 0.15, 0.03),
    "catch": (0.00, 0.91, 0.87, 0.92, 0.99, 0.96),
    "catch_noise": (0.00, 0.54, 0.27, 0.58, 0.68, 0.53),
    "catch_scale": (0.00, 0.90, 0.17, 0.85, 0.65, 0.94),
    "deep_sea": (0.00, 0.00, 0.00, 0.00, 1.00, 0.00),
    "deep_sea_stochastic": (0.00, 0.00, 0.00, 0.00, 0.90, 0.00),
    "discounting_chain": (0.20, 0.24, 0.39, 0.25, 0.22, 0.40),
    "memory_len": (0.00, 0.17, 0.70, 0.04, 0.04, 0.65),
    "memory_size": (0.00, 0.47, 0.29, 0.00, 0.00, 0.59),
    "mnist": (0.05, 0.77, 0.56, 0.85, 0.85, 0.61),
    "mnist_noise": (0.05, 0.41, 0.22, 0.38, 0.34, 0.34),
    "mnist_scale": (0.05, 0.76, 0.09, 0.49, 0.31, 0.55),
    "mountain_car": (0.10, 0.10, 0.10, 0.93, 0.93, 0.92),
    "mountain_car_noise": (0.10, 0.10, 0.10, 0.89, 0.82, 0.87),
    "mountain_car_scale": (0.10, 0.10, 0.10, 0.85, 0.56, 0.90),
    "umbrella_distract": (0.00, 1.00, 0.09, 0.30, 0.26, 0.74),
    "umbrella_length": (0.00, 0.87, 0.43, 0.39, 0.39, 0.78),
}
# By agent, and then by experiment.
PUBLISHED = {
    agent: {experiment: scores[column] for experiment, scores in _BY_EXPERIMENT.items()}
    for column, agent in enumerate(_AGENTS)
}
