"""A stored rule trains a PyTorch network on Gymnasium, in a loop of plain Python."""

import itertools
from typing import Any

import gymnasium
import numpy as np
import torch
from torch import nn

import disco


class Network(nn.Module):
    def __init__(self, inputs: int, sizes: dict[str, int]):
        super().__init__()
        layers = [(nn.Linear(size, 64), nn.LayerNorm(64), nn.ReLU()) for size in (inputs, 64)]
        self.torso = nn.Sequential(*itertools.chain(*layers))
        self.heads = nn.ModuleDict({name: nn.Linear(64, size) for name, size in sizes.items()})

    def forward(self, x: torch.Tensor) -> dict[str, torch.Tensor]:
        x = self.torso(x)
        return {name: head(x) for name, head in self.heads.items()}


def train(name: str, steps: int, seed: int, rule: str = "minidisco2") -> float:
    """The trained network's mean return over 100 episodes."""
    torch.manual_seed(seed)
    tests: Any = gymnasium.make_vec(name, 100)
    coach = disco.Coach(rule, tests.single_action_space.n, steps)
    envs = gymnasium.make_vec(name, coach.num_envs)
    observation, _ = envs.reset(seed=1000 * seed)
    network = Network(observation.shape[1], coach.output_sizes)
    state = coach.init(seed, observation, network)

    first = valid = np.ones(coach.num_envs, bool)
    numbers = itertools.count()
    for _ in range(coach.num_rollouts):
        observations, firsts, rows = [observation], [first], []
        for _ in range(coach.rollout_length):
            action, logits, _ = coach.act(state, observation, next(numbers))
            observation, reward, terminated, truncated, _ = envs.step(np.asarray(action))
            rows.append((action, reward, terminated, truncated, valid, logits))
            # Gymnasium spends the step after an episode's end on the reset.
            first, valid = ~valid, ~(terminated | truncated)
            observations.append(observation)
            firsts.append(first)
        columns: Any = map(np.stack, [observations, firsts, *zip(*rows, strict=True)])
        state, _ = coach.learn(state, disco.Rollout(*columns))

    network.load_state_dict(coach.params(state))  # From here on, PyTorch acts.
    observation, _ = tests.reset(seed=1000 * seed + 500)
    returns, running = np.zeros(100), np.ones(100, bool)
    while running.any():
        logits = network(torch.tensor(np.asarray(coach.inputs(state, observation))))["logits"]
        action = torch.distributions.Categorical(logits=logits).sample()
        observation, reward, terminated, truncated, _ = tests.step(action.numpy())
        returns += reward * running
        running &= ~(terminated | truncated)
    return returns.mean()


if __name__ == "__main__":
    torch.set_num_threads(1)  # So small a network gains nothing from more.
    print(train("CartPole-v1", steps=100_000, seed=0))
