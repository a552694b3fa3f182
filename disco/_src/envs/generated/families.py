"""Generators of tabular tasks. Each draws one process, with rewards of about 1 in size."""

import itertools
from collections.abc import Callable

import numpy as np

from disco._src.envs.generated.tabular import Process

NUM_STATES = 36
NUM_ACTIONS = 4


def _tables() -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Blank next-state, reward and terminal tables, each [S, A]."""
    shape = (NUM_STATES, NUM_ACTIONS)
    return np.zeros(shape, np.int32), np.zeros(shape), np.zeros(shape, bool)


def _uniform_over(states: np.ndarray | list[int]) -> np.ndarray:
    """[S]: a start distribution."""
    start = np.zeros(NUM_STATES)
    start[states] = 1 / len(states)
    return start


def _between(rng: np.random.Generator, low: int, high: int) -> int:
    return int(rng.integers(low, high, endpoint=True))


def bandit(rng: np.random.Generator) -> Process:
    """One step: see one of up to 12 contexts, and pull an arm."""
    next_state, reward, terminal = _tables()
    contexts, num_actions = _between(rng, 1, 12), _between(rng, 2, NUM_ACTIONS)
    reward[:contexts] = rng.uniform(-1, 1, (contexts, NUM_ACTIONS))
    start = _uniform_over(np.arange(contexts))
    return Process(next_state, reward, ~terminal, start, num_actions, horizon=1)


def chain(rng: np.random.Generator) -> Process:
    """The first action picks one of two corridors, whose end pays 1 or -1.

    Later actions change nothing but, in half of the tasks, a small distracting reward.
    """
    next_state, reward, terminal = _tables()
    length, num_actions = _between(rng, 2, 12), _between(rng, 2, NUM_ACTIONS)
    contexts = _between(rng, 1, 4)
    good, bad = contexts + np.arange(2 * length).reshape(2, length)
    next_state[:contexts] = bad[0]
    next_state[np.arange(contexts), rng.integers(num_actions, size=contexts)] = good[0]
    distraction = rng.choice([0.0, 0.05]) * rng.normal(size=(length, NUM_ACTIONS))
    for corridor, prize in ((good, 1.0), (bad, -1.0)):
        next_state[corridor[:-1]] = corridor[1:, None]
        reward[corridor] = distraction
        reward[corridor[-1]], terminal[corridor[-1]] = prize, True
    start = _uniform_over(np.arange(contexts))
    return Process(next_state, reward, terminal, start, num_actions, horizon=length + 1)


def grid(rng: np.random.Generator) -> Process:
    """Walk round walls and pits to a goal, on up to 6 by 6 cells."""
    next_state, reward, terminal = _tables()
    height, width = _between(rng, 3, 6), _between(rng, 3, 6)
    cells = rng.permutation(height * width)
    num_pits, num_walls = _between(rng, 0, len(cells) // 10), _between(rng, 0, len(cells) // 6)
    goal, pits, walls, free = np.split(cells, np.cumsum([1, num_pits, num_walls]))
    step_cost = rng.choice([0.0, 0.02])
    for action, (down, right) in enumerate(rng.permutation([(0, 1), (1, 0), (0, -1), (-1, 0)])):
        row = np.clip(free // width + down, 0, height - 1)
        column = np.clip(free % width + right, 0, width - 1)
        reached = np.where(np.isin(row * width + column, walls), free, row * width + column)
        at_goal, in_pit = np.isin(reached, goal), np.isin(reached, pits)
        next_state[free, action] = reached
        reward[free, action] = np.select([at_goal, in_pit], [1.0, -1.0], -step_cost)
        terminal[free, action] = at_goal | in_pit
    horizon = _between(rng, height + width, 2 * (height + width))
    slip = rng.choice([0.0, 0.1])
    return Process(next_state, reward, terminal, _uniform_over(free), NUM_ACTIONS, horizon, slip)


def graph(rng: np.random.Generator) -> Process:
    """Roam a random directed graph, a few of whose edges pay or cost."""
    next_state, reward, terminal = _tables()
    size, num_actions = _between(rng, 6, NUM_STATES), _between(rng, 2, NUM_ACTIONS)
    edges = (size, NUM_ACTIONS)
    next_state[:size] = rng.integers(size, size=edges)
    reward[:size] = rng.normal(size=edges) * (rng.random(edges) < rng.uniform(0.1, 0.5))
    terminal[:size] = rng.random(edges) < rng.choice([0.0, 0.05])
    start = _uniform_over(np.arange(_between(rng, 1, size)))
    horizon, slip = _between(rng, 10, 40), rng.choice([0.0, 0.1])
    return Process(next_state, reward, terminal, start, num_actions, horizon, slip)


def survival(rng: np.random.Generator) -> Process:
    """Every step pays, until a fall off either end of a ledge.

    No action stands still, and which way each one pushes differs from place to place, so a
    policy that fixes on one action seldom survives.
    """
    next_state, reward, terminal = _tables()
    width, num_actions = _between(rng, 4, 9), _between(rng, 2, NUM_ACTIONS)
    lanes = _between(rng, 1, NUM_STATES // width)
    for state in range(lanes * width):
        place = state % width
        outward = 1 if 2 * place >= width else -1
        push = np.full(NUM_ACTIONS, outward * _between(rng, 1, 2))
        push[rng.integers(num_actions)] = -outward
        reached = place + push
        terminal[state] = (reached < 0) | (reached >= width)
        lane = rng.integers(lanes, size=NUM_ACTIONS)
        next_state[state] = lane * width + np.clip(reached, 0, width - 1)
    reward[: lanes * width] = rng.uniform(0.1, 0.5)
    start = _uniform_over(np.arange(lanes) * width + width // 2)
    horizon, slip = _between(rng, 20, 100), rng.choice([0.0, 0.05])
    return Process(next_state, reward, terminal, start, num_actions, horizon, slip)


def ladder(rng: np.random.Generator) -> Process:
    """Climb random layers of states to an exit. One exit pays 1 and the others -1.

    Most of the choices matter a little and none decides alone, so the signal is weak.
    """
    next_state, reward, terminal = _tables()
    width, num_actions = _between(rng, 4, 7), _between(rng, 2, NUM_ACTIONS)
    layers = np.arange(_between(rng, 3, NUM_STATES // width) * width).reshape(-1, width)
    for layer, above in itertools.pairwise(layers):
        next_state[layer] = rng.choice(above, (width, NUM_ACTIONS))
    reward[layers[-1]], terminal[layers[-1]] = -1.0, True
    reward[rng.choice(layers[-1])] = 1.0
    start = _uniform_over(layers[0])
    return Process(next_state, reward, terminal, start, num_actions, horizon=len(layers))


def whisper(rng: np.random.Generator) -> Process:
    """One early choice is worth a little, and every step after it pays or costs by chance.

    Two corridors differ only in their last reward, which the coin flips along them drown.
    """
    next_state, reward, terminal = _tables()
    length, num_actions = _between(rng, 1, 14), _between(rng, 2, NUM_ACTIONS)
    contexts = _between(rng, 2, 6)
    good, bad = contexts + np.arange(2 * length).reshape(2, length)
    next_state[:contexts] = bad[0]
    next_state[np.arange(contexts), rng.integers(num_actions, size=contexts)] = good[0]
    for corridor, prize in ((good, 0.4), (bad, -0.4)):
        next_state[corridor[:-1]] = corridor[1:, None]
        reward[corridor] = 1e-3  # Only a reward that is not 0 is noisy.
        reward[corridor[-1]], terminal[corridor[-1]] = prize, True
    start, noise = _uniform_over(np.arange(contexts)), rng.uniform(0.5, 1.5) / np.sqrt(length)
    return Process(next_state, reward, terminal, start, num_actions, length + 1, reward_noise=noise)


def lock(rng: np.random.Generator) -> Process:
    """Only one long run of right actions pays 1, and a wrong one ends the episode.

    A random policy opens it once in 16 to 1,024 tries. In half of the tasks giving up pays a
    little, which draws a greedy agent away before it has ever succeeded.
    """
    next_state, reward, terminal = _tables()
    num_actions = _between(rng, 2, NUM_ACTIONS)
    length = int(_between(rng, 5, 10) / np.log2(num_actions))
    states, right = np.arange(length), rng.integers(num_actions, size=length)
    terminal[states] = True
    reward[0] = rng.choice([0.0, 0.02])
    next_state[states, right], reward[states, right] = states + 1, 0.0
    terminal[states[:-1], right[:-1]] = False
    reward[states[-1], right[-1]] = 1.0
    return Process(next_state, reward, terminal, _uniform_over([0]), num_actions, horizon=length)


FAMILIES: dict[str, Callable[[np.random.Generator], Process]] = {
    generate.__name__: generate
    for generate in (bandit, chain, grid, graph, survival, ladder, whisper, lock)
}
